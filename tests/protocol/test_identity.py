import pytest
import torch
import triton

from support import run_script
from tunepool.protocol.identity import fingerprint


def test_fingerprints_are_the_same_in_every_process(tmp_path):
    source = """
    import abc, collections, dataclasses, enum, functools, logging, pathlib, re, typing
    import numpy, torch, triton, triton.language as tl
    from tunepool.protocol.identity import fingerprint

    class Color(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True)
    class Tile(abc.ABC):
        rows: int
        names: typing.Optional[frozenset] = frozenset("abcdef")

        @property
        def area(self): return self.rows in {"a", "b", "c"}

    @triton.jit
    def kernel(x, N: tl.constexpr): tl.store(x, tl.cdiv(N, 2))

    @functools.cache
    def recursive(n): return recursive(n - 1), kernel, Color.RED, logging.getLogger("x")

    Pair = collections.namedtuple("Pair", "a b")
    values = [Tile(1), Pair(1, 2), recursive, lambda: torch.relu, functools.partial(max, 1), pathlib.Path("a"),
              re.compile("a"), numpy.float32(1), torch.nn.Linear(2, 2), triton.Config({"A": tl.float16}),
              Tile(1).__eq__]
    print([fingerprint(value) for value in values])
    """
    first, second = (run_script(tmp_path, source, env={"PYTHONHASHSEED": seed})[0] for seed in "12")
    assert first == second


def closure(value):
    return lambda: value


def test_different_values_and_code_differ():
    x = torch.zeros(4, 4)
    values = [1, 1.0, True, "1", (1,), [1], {1}, {1: 1}, x, x.T, x[1:], x.half(), closure(1), closure(2)]
    values += [
        lambda: 1,
        lambda: 2,
        lambda a=1: a,
        lambda a=2: a,
        torch.relu,
        torch.sigmoid,
        [].append,
        [1].append,
    ]
    assert len(set(map(fingerprint, values))) == len(values)


@pytest.mark.parametrize(
    ("one", "other"),
    [({"a": 1, "b": 2}, {"b": 2, "a": 1}), (torch.zeros(2), torch.ones(2)), (closure(1), closure(1))],
)
def test_order_and_elements_do_not_count(one, other):
    assert fingerprint(one) == fingerprint(other)


def test_a_functions_attributes_count_and_an_autotuners_history_does_not():
    @triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])
    @triton.jit
    def kernel(x):
        pass

    launch = closure(kernel)
    before = fingerprint(launch)
    kernel.bench_time, kernel.cache[()] = 1.5, kernel.configs[0]
    assert fingerprint(launch) == before
    launch.table = [1]
    assert fingerprint(launch) != before
