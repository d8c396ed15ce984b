"""Fingerprints are the same in every process and in every release, and differ for values that differ."""

import functools
import pathlib

import numpy
import pytest
import torch
import triton
import triton.language as tl
import triton.testing

import tunepool
from support import run_script
from tunepool.runtime.payload.entries import UserTimer
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.torch_modes import TorchModes
from tunepool.runtime.triton.compile import StagesHook
from tunepool.runtime.triton.launch import Hooks, ZeroArguments

# Users' stores are keyed by such hashes, so they would lose their results if one of these changed.
PINNED = {
    "9fac7f10f421692e98a41fce0481eb1e": (1, 1.5, "a", None, b"b", range(3)),
    "46353aabd2111f62f3aee03fa8f0cb61": {"B": 64, "A": [1, 2]},
    "9ffa4e3923f08655d0e05cf97a784378": torch.zeros(4, 8, dtype=torch.float16).T,
    "92b6890f9d035a95133fa3c869438298": numpy.zeros((2, 3), numpy.float32),
    "03e96b0e6ca1172ae2b34cf835606a6c": tunepool.Check(rtol=0.01, ignore=["scratch"]),
    "6a900ebb96aa5c547ce74a55e111a38e": Hooks((ZeroArguments(("out",)),)),
    "935fc629d18e2131cfa7bc6f46651439": TorchModes(True, torch.float32, False, False, {"cuda": torch.bfloat16}),
    "8c0555d6f333e31126682ba7f8e9dd40": UserTimer(triton.testing.do_bench, True),
    "9678cc7e9071c4db44d7c77546a5af5f": functools.partial(StagesHook(max, "id").call_with, min),
    "280a447307dea16d9cef3357b685abfb": (
        torch.nn.functional.softmax,
        torch.relu,
        torch.nn.Linear,
        tl.float16,
        pathlib,
        numpy.sum,
    ),
}


@pytest.mark.parametrize("expected", PINNED)
def test_released_fingerprints_have_not_changed(expected, monkeypatch):
    for package, version in {torch: "2.13.0", triton: "3.9.0", numpy: "2.0.0"}.items():
        monkeypatch.setattr(package, "__version__", version)
    assert fingerprint(PINNED[expected]) == expected


def test_released_fingerprints_of_elements_have_not_changed():
    transposed = torch.arange(6).view(2, 3).T
    expanded = torch.ones(3, dtype=torch.bfloat16).expand(2, 3)
    assert fingerprint(transposed, contents=True) == "f53783c2ace208194c99ebfc73480b15"
    assert fingerprint(expanded, contents=True) == "bbc1eae4c2939ca4d1b013236f3e7de5"


def test_released_fingerprints_of_a_space_have_not_changed():
    space = tunepool.Space({"a": [2, 1], "b": range(3)})
    assert fingerprint(space) == "7e446c7367be661ee623177b525b09d5"
    space.neighbours({"a": 1, "b": 0})  # from now on, the space holds its axes
    assert fingerprint(space) == "69225f3314abc5512fe1144383cf528c"


def test_fingerprints_are_the_same_in_every_process(tmp_path):
    source = """
    import abc, collections, dataclasses, enum, functools, logging, pathlib, re, typing
    import numpy, torch, triton, triton.language as tl
    from tunepool.runtime.payload.fingerprint import fingerprint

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
    first, _ = run_script(tmp_path, source, env={"PYTHONHASHSEED": "1"})
    second, _ = run_script(tmp_path, source, env={"PYTHONHASHSEED": "2"})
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


def test_an_autotuners_past_searches_do_not_count():
    @triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])
    @triton.jit
    def kernel(x):
        pass

    launch = closure(kernel)
    before = fingerprint(launch)
    kernel.bench_time = 1.5
    kernel.cache[()] = kernel.configs[0]
    assert fingerprint(launch) == before


def test_a_functions_attributes_count():
    function = closure(1)
    before = fingerprint(function)
    function.table = [1]
    assert fingerprint(function) != before
