"""`tune`: its arguments, what the workers see, and its result."""

import collections
import dataclasses
import functools
import importlib
import io
import os
import pickle
import sys
import textwrap
import threading

import numpy
import pytest
import torch

import tunepool
from support import Journal, act, statuses


def test_the_result_holds_the_callers_own_configs(cpu_pool):
    @dataclasses.dataclass
    class Tile:
        milliseconds: int

    space = [Tile(30), Tile(2), Tile(30), Tile(60)]
    result = tunepool.tune(lambda tile: act(tile.milliseconds), space, pool=cpu_pool)
    assert all(trial.config is config for trial, config in zip(result.trials, space, strict=True))
    assert result.best is result.trials[1]
    assert result.best.time_us >= 2000
    assert len(result.best.samples) > len(result.trials[3].samples)
    assert result.best.status == "ok"
    assert f"{result.best.status}" == "ok"
    assert result.best.detail == ""
    assert result.cache_hit is False


@pytest.mark.parametrize(
    ("space", "configs"),
    [
        (iter([1, 2]), [1, 2]),
        (lambda: (n for n in (None, "a")), [None, "a"]),
        ({"a": [1, 2], "b": range(1)}, [{"a": 1, "b": 0}, {"a": 2, "b": 0}]),
    ],
)
def test_a_space_may_be_an_iterator_a_function_or_a_dict_of_axes(cpu_pool, space, configs):
    assert [trial.config for trial in tunepool.tune(repr, space, pool=cpu_pool).trials] == configs


def test_fn_and_build_run_in_different_processes_and_never_in_the_caller(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def build(config):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        return config, os.getpid(), bytes(5_000_000)

    def fn(built, caller):
        config, builder, bulk = built
        assert len({builder, os.getpid(), caller}) == 3
        journal.add((config, len(bulk)))

    result = tunepool.tune(fn, ["a", "b"], (os.getpid(),), build=build, pool=cpu_pool)
    assert statuses(result) == ["ok", "ok"]
    assert set(journal.read()) == {"('a', 5000000)", "('b', 5000000)"}


def test_every_call_sees_pristine_inputs_and_the_callers_are_untouched(cpu_pool):
    tensor = torch.ones(5)
    array = numpy.ones(5)
    captured = torch.ones(5)

    def fn(config, tensor, array):
        for each in (tensor, array, captured):
            each += 1
            assert each.tolist() == [2] * 5

    assert statuses(tunepool.tune(fn, [1, 2, 3], (tensor, array), pool=cpu_pool)) == ["ok"] * 3
    assert tensor.tolist() == array.tolist() == captured.tolist() == [1] * 5


def test_values_layouts_and_aliasing_are_kept(cpu_pool):
    whole = torch.arange(120.0)
    array = numpy.arange(24, dtype=numpy.int16)
    Pair = collections.namedtuple("Pair", "left right")
    views = {
        "strided": whole[3::7],
        "transposed": whole[1:109].view(9, 12).T,
        "stride 0": whole[5:6].expand(4, 3),
        "another dtype": whole.view(torch.int8)[3:],
        "fp8": torch.arange(8.0).to(torch.float8_e4m3fn),
        "odd address": torch.frombuffer(bytearray(range(31)), dtype=torch.uint8, offset=3),
        "of an array": torch.from_numpy(array[5:]),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(7),
        "parameter": torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
        "not a leaf": torch.ones(2, requires_grad=True) * 2,
    }

    def describe(t):
        return (
            t.tolist(),
            t.dtype,
            t.shape,
            t.stride(),
            t.storage_offset(),
            t.data_ptr() % 256,
            type(t),
            t.requires_grad,
        )

    expected = {name: describe(view) for name, view in views.items()}

    def fn(config, views, pair, reversed_array):
        assert {name: describe(view) for name, view in views.items()} == expected
        assert pair.left is views["strided"]
        pair.right[0].fill_(-1)
        assert views["stride 0"].unique().tolist() == [-1]
        assert reversed_array.tolist() == list(range(23, -1, -1))
        reversed_array[0] = 100
        assert views["of an array"][-1] == 100

    result = tunepool.tune(fn, [1, 2], (views, Pair(views["strided"], [whole]), array[::-1]), pool=cpu_pool)
    assert statuses(result) == ["ok", "ok"]


def test_large_inputs_are_sent_without_shared_memory(cpu_pool):
    x = torch.arange(10_000_000)
    before = set(os.listdir("/dev/shm"))

    def fn(config, x):
        assert set(os.listdir("/dev/shm")) <= before
        assert not x.is_shared()
        assert x[::999_999].tolist() == list(range(0, 10_000_000, 999_999))

    assert statuses(tunepool.tune(fn, [1], (x,), pool=cpu_pool)) == ["ok"]


def test_arguments_made_in_the_worker_are_seeded_and_restored(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def make():
        x = torch.rand(4)
        return {"x": x, "view": x[2:]}, numpy.random.rand(), torch.nn.Linear(1, 1), threading.Lock()

    def fn(config, tensors, number, layer, lock):
        journal.add((tensors["x"].tolist(), number, layer.bias.item()))
        tensors["x"].zero_()
        layer.bias.data.add_(1)
        assert not tensors["view"].any()
        if config == "crash":
            os.abort()

    assert statuses(tunepool.tune(fn, [1, "crash", 2], make, pool=cpu_pool)) == ["ok", "crashed", "ok"]
    assert len(set(journal.read())) == 1


def test_a_config_may_hold_a_tensor(cpu_pool):
    def fn(config):
        assert config.item() == 1

    for _ in range(2):
        result = tunepool.tune(fn, [torch.ones(1), torch.zeros(1)], key="tensors", pool=cpu_pool)
        assert statuses(result) == ["ok", "error"]


def test_local_modules_are_sent_by_value_and_are_never_stale(cpu_pool, tmp_path, monkeypatch):
    journal = Journal(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def fn(config):
        import imported_late

        journal.add((helpers.value(), imported_late.VALUE))

    for value in (1, 22):
        source = f"print('import', file=open({journal.path!r}, 'a'), flush=True)\n"
        source += f"import functools\n@functools.cache\ndef value(): return {value}"
        (tmp_path / "helpers.py").write_text(source)
        (tmp_path / "imported_late.py").write_text(f"VALUE = {value}")
        monkeypatch.delitem(sys.modules, "helpers", raising=False)
        helpers = importlib.import_module("helpers")
        assert not tunepool.tune(fn, [0], key="modules", pool=cpu_pool).cache_hit
        assert journal.read()[-1] == str((value, value))
    assert journal.read().count("import") == 2


def test_other_compiler_settings_get_another_worker(cpu_pool, tmp_path, monkeypatch):
    journal = Journal(tmp_path)

    def fn(config):
        journal.add((os.getpid(), os.environ["TRITON_DISABLE_LINE_INFO"]))

    for setting in ("0", "0", "1"):
        monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", setting)
        tunepool.tune(fn, [0], pool=cpu_pool)
    workers = dict(map(eval, set(journal.read())))
    assert sorted(workers.values()) == ["0", "1"]


def test_tuned_code_cannot_start_a_search(cpu_pool):
    with pytest.raises(tunepool.NoValidConfig, match="cannot start a search or a pool of its own") as caught:
        tunepool.tune(lambda _: tunepool.tune(abs, [1]), [0], pool=cpu_pool)
    assert pickle.loads(pickle.dumps(caught.value)).trials == caught.value.trials


@pytest.mark.parametrize(
    ("make", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: 1, "must return a tuple"), (os.abort, "SIGABRT")],
)
def test_an_args_function_that_fails_is_named(cpu_pool, make, words):
    with pytest.raises(RuntimeError, match=f"(?s)cannot load the inputs.*{words}"):
        tunepool.tune(act, [0], make, pool=cpu_pool)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"space": []}, ValueError, "the search space is empty"),
        ({"space": {}}, ValueError, "the search space is empty"),
        ({"space": {"BM": [1], "BN": []}}, ValueError, "the axis 'BN' is empty"),
        ({"space": {"BM": 64}}, TypeError, "the axis 'BM' must be a list"),
        ({"space": "abc"}, TypeError, "the search space must be a list"),
        ({"space": [1, threading.Lock()]}, TypeError, "the config <unlocked.*cannot be pickled"),
        ({"fn": 3}, TypeError, "fn must be callable"),
        ({"fn": functools.partial(act, threading.Lock())}, TypeError, "fn .partial. cannot be pickled.*lock"),
        ({"args": (1, threading.Lock())}, TypeError, r"args\[1\] cannot be pickled.*lock"),
        ({"args": torch.ones(2)}, TypeError, "args must be a tuple"),
        ({"build": threading.Lock().acquire}, TypeError, "build cannot be pickled"),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"compile_timeout": "9"}, TypeError, "compile_timeout must be a number"),
        ({"pool": ["cpu"]}, TypeError, "pool must be a tunepool.Pool"),
        ({"gpu": "Z9000"}, ValueError, "'Z9000' matches no device"),
    ],
)
def test_bad_arguments_are_named(cpu_pool, changes, error, words):
    with pytest.raises(error, match=words):
        tunepool.tune(**{"fn": act, "space": [0], "pool": cpu_pool} | changes)


def test_arrays_made_in_the_worker_are_restored(cpu_pool):
    def fn(config, array):
        assert array.tolist() == [3, 1, 2]
        array.sort()

    assert statuses(tunepool.tune(fn, [1, 2], lambda: (numpy.array([3, 1, 2]),), pool=cpu_pool)) == ["ok", "ok"]


def test_the_callers_torch_modes_and_variables_apply_to_that_search_alone(cpu_pool, tmp_path, monkeypatch):
    journal = Journal(tmp_path)

    def fn(config):
        product = torch.ones(1, 1) @ torch.ones(1, 1)
        journal.add(f"{torch.is_grad_enabled()} {product.dtype} {os.environ.get('SET_LATE')}")

    def meddle(config):
        torch.set_default_dtype(torch.float64)
        sys.stderr = io.StringIO()

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), monkeypatch.context() as patch:
        patch.setenv("SET_LATE", "yes")
        tunepool.tune(fn, [0], key=0, pool=cpu_pool)
    assert statuses(tunepool.tune(meddle, [0, 1], pool=cpu_pool)) == ["ok", "ok"]
    tunepool.tune(fn, [0], key=0, pool=cpu_pool)
    assert list(dict.fromkeys(journal.read())) == ["False torch.bfloat16 yes", "True torch.float32 None"]


def test_only_the_parts_of_a_module_that_are_used_need_to_pickle(cpu_pool, tmp_path, monkeypatch):
    source = """
    import threading, with_a_lock
    lock = threading.Lock()
    def locked(): return lock
    def inner(): return bytes(100_000)
    def outer(): return with_a_lock.inner()
    """
    (tmp_path / "with_a_lock.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("with_a_lock")
    result = tunepool.tune(lambda *_: module.outer(), [0], (bytes(100_000), "tail"), key=0, pool=cpu_pool)
    assert statuses(result) == ["ok"]
    with pytest.raises(TypeError, match=r"cannot be pickled.*lock"):
        tunepool.tune(lambda _: module.locked(), [0], pool=cpu_pool)
