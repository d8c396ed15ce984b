"""Ordinary code and options work wherever things are installed, and what cannot be sent to a worker is named."""

import collections
import functools
import importlib.util
import shutil
import sys
import threading
import types
from pathlib import Path

import numpy
import pytest
import torch

import tunepool
from support import run_script, statuses
from tunepool.runtime.payload.user_code import is_installed


@torch.library.custom_op("tunepool_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_autograd(lambda context, gradient: gradient * 2)


@torch.library.custom_op("tunepool_tests::double_in_place", mutates_args=["x"], device_types="cpu")
def double_in_place(x: torch.Tensor) -> None:
    x.copy_(double(x))


@torch.library.triton_op("tunepool_tests::double_with_triton", mutates_args=())
def double_with_triton(x: torch.Tensor) -> torch.Tensor:
    return x * 2


class Shape:
    @functools.cached_property
    def rows(self):
        return 2

    @functools.singledispatchmethod
    def scaled(self, x):
        raise NotImplementedError

    @scaled.register
    def _(self, x: torch.Tensor):
        return x * self.rows


@functools.singledispatch
def scale(x):
    return [scale(each) for each in x]


@scale.register
def _(x: torch.Tensor):
    return x * 2


def gradient_of_double(x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(double(leaf), leaf, x)[0]


def doubled_in_place(x):
    copy = x.clone()
    double_in_place(copy)
    return copy


NAMESPACE = torch.ops.tunepool_tests
PACKET = torch.ops.tunepool_tests.double
ADD = torch.ops.aten.add.Tensor
DOUBLERS = {
    "custom_op": lambda x: double(x),
    "its backward": gradient_of_double,
    "one that mutates": doubled_in_place,
    "triton_op": lambda x: double_with_triton(x),
    "a packet": lambda x: PACKET(x),
    "a namespace": lambda x: NAMESPACE.double(x),
    "torch.ops": lambda x: torch.ops.aten.add(x, x),
    "an overload": lambda x: ADD(x, x),
    "cached_property": lambda x: x * Shape().rows,
    "singledispatch": lambda x: scale([x])[0],
    "singledispatchmethod": lambda x: Shape().scaled(x),
}


@pytest.mark.parametrize("name", DOUBLERS)
def test_ordinary_code_runs_in_a_worker_and_its_result_is_found_again(cpu_pool, name):
    doubler = DOUBLERS[name]

    def search():
        check = tunepool.Check(lambda x: x + x)
        return tunepool.tune(lambda _, x: doubler(x), [1, 2], (torch.ones(4),), key=name, check=check, pool=cpu_pool)

    assert search().verified == "reference"
    doubler(torch.ones(4))
    assert search().cache_hit


def test_an_operator_that_is_called_by_name_is_sent_and_an_edit_of_it_is_a_miss(cpu_pool):
    def search(factor):
        @torch.library.custom_op("tunepool_tests::edited", mutates_args=())
        def edited(x: torch.Tensor) -> torch.Tensor:
            return x * factor

        def fn(config, x):
            assert torch.ops.tunepool_tests.edited(x).item() == config

        return statuses(tunepool.tune(fn, [2, 3], (torch.ones(1),), key="edited", pool=cpu_pool))

    assert [search(2), search(3)] == [["ok", "error"], ["error", "ok"]]


STATE = types.SimpleNamespace(locks={"main": threading.Lock()})


def helper():
    """Stand between the tuned function and a value that cannot be pickled."""
    return STATE


def test_a_value_that_cannot_be_pickled_is_named_by_its_path(cpu_pool):
    with pytest.raises(TypeError, match=r"it refers to helper -> STATE.locks\['main'\]: cannot pickle '_thread.lock'"):
        tunepool.tune(lambda config: helper(), [1, 2], pool=cpu_pool)


def test_the_path_to_such_a_value_leads_through_slots_and_deques(cpu_pool):
    class Queue:
        __slots__ = ("unassigned", "waiting")

    queue = Queue()
    queue.waiting = collections.deque([threading.Lock()])
    with pytest.raises(TypeError, match=r"it refers to queue.waiting\[0\]"):
        tunepool.tune(lambda config: queue, [1, 2], pool=cpu_pool)


def test_numpy_scalars_are_accepted_as_numbers(cpu_pool):
    check = tunepool.Check(rtol=numpy.float32(0.5), atol=numpy.int8(1), ignore=[numpy.int64(0)])
    assert check == tunepool.Check(rtol=0.5, atol=1, ignore=[0])
    options = {"max_trials": numpy.int64(2), "seed": numpy.uint8(1), "time_budget": numpy.float32(100)}
    deadlines = {"timeout": numpy.int32(30), "compile_timeout": numpy.float16(30)}
    result = tunepool.tune(abs, numpy.arange(5), strategy="random", pool=cpu_pool, key=1, **options, **deadlines)
    assert statuses(result) == ["ok", "ok"]
    assert tunepool.autotune([], ["n"], buckets={"n": numpy.array([16, 64])})
    with pytest.raises(TypeError, match="max_trials must be a whole number"):
        tunepool.tune(abs, [1], max_trials=numpy.float32(2))


@pytest.mark.parametrize("strategy", ["exhaustive", "random", "guided"])
def test_a_huge_range_is_not_listed(cpu_pool, strategy):
    space = range(10**15, 0, -2)
    result = tunepool.tune(abs, space, max_trials=4, strategy=strategy, baseline=6, check=None, key=1, pool=cpu_pool)
    assert len(result.trials) == 5
    assert all(trial.config in space for trial in result.trials)
    assert result.baseline.config == 6


def test_a_huge_range_needs_a_budget(cpu_pool, monkeypatch):
    monkeypatch.setattr("tunepool.search.sweep.MOST_LISTED", 10)
    with pytest.raises(ValueError, match="give max_trials or time_budget"):
        tunepool.tune(abs, range(10**15), pool=cpu_pool)
    with pytest.raises(ValueError, match="has over 9,223,372,036,854,775,807 values"):
        tunepool.tune(abs, range(10**30), max_trials=1, pool=cpu_pool)


async def coroutine(*args):
    pass


def generator(*args):
    yield


async def async_generator(*args):
    yield


class Awaitable:
    async def __call__(self, *args):
        pass


@pytest.mark.parametrize(
    "function", [coroutine, generator, async_generator, Awaitable(), functools.partial(generator, 1)]
)
def test_a_coroutine_or_generator_function_is_refused(cpu_pool, function):
    calls = {
        "fn": lambda: tunepool.tune(function, [1], pool=cpu_pool),
        "build": lambda: tunepool.tune(abs, [1], build=function, pool=cpu_pool),
        "reference": lambda: tunepool.Check(function),
        "compare": lambda: tunepool.Check(compare=function),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"{name} is a coroutine or generator function"):
            call()
    with pytest.raises(tunepool.NoValidConfig, match="whose body has not run"):
        tunepool.tune(lambda config: function(config), [1], pool=cpu_pool)
    with pytest.raises(RuntimeError, match="whose body has not run"):
        tunepool.tune(abs, [1], check=tunepool.Check(lambda: function(1)), pool=cpu_pool)


def test_a_package_from_pip_target_counts_as_installed_and_a_file_beside_it_does_not(tmp_path, monkeypatch):
    record = tmp_path / "tiles-1.0.dist-info" / "RECORD"
    record.parent.mkdir()
    record.write_text("tiles/__init__.py,sha256=abc,3\nsingle.py,,\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    files = ("tiles/more.py", "single.py", "mine.py")
    assert [is_installed(str(tmp_path / name)) for name in files] == [True, True, False]


def test_cloudpickle_may_be_anywhere_on_the_path(tmp_path):
    shutil.copytree(Path(importlib.util.find_spec("cloudpickle").origin).parent, tmp_path / "cloudpickle")
    source = """
    import cloudpickle, os, tunepool
    assert cloudpickle.__file__.startswith(os.getcwd())
    print(len(tunepool.tune(lambda config: 1, [1, 2], pool=tunepool.Pool(["cpu"])).trials))
    """
    assert run_script(tmp_path, source)[0] == "2\n"


def test_an_installed_module_that_cannot_be_imported_by_its_name_is_sent_by_value(cpu_pool, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages" / "library" / "backends"
    folder.mkdir(parents=True)
    (folder / "hopper_only.py").write_text("def size(config): return 2")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(folder)
        module = importlib.import_module("hopper_only")
    assert tunepool.tune(module.size, [1, 2], pool=cpu_pool).verified == "majority"
