"""The shape of the caller's side: how much of it one search enters, and that a workload is a value."""

import functools
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from support import PATIENCE, run_script
from tunepool.options import Options, Timing
from tunepool.runtime.check import Check
from tunepool.runtime.payload.code import CodePickler
from tunepool.search.search import Search
from tunepool.strategies.space import Listed
from tunepool.workloads.callable import CallableWorkload
from tunepool.workloads.launch_spec import LaunchSpec
from tunepool.workloads.triton import TritonWorkload

MOST_FILES = 35
FRONT_ENDS = ("api/", "compat/")

TRACED_LAUNCH = """
import inspect, json, os, sys
import torch, triton, triton.language as tl
import tunepool

ROOT = os.path.dirname(tunepool.__file__) + "/"
calls = set()  # each of tunepool's files that is entered, with those that are on the stack at the time


def trace(frame, event, _):
    is_function = frame.f_code.co_flags & inspect.CO_NEWLOCALS
    if event == "call" and is_function and frame.f_code.co_filename.startswith(ROOT):
        stack = []
        while frame is not None:
            stack.append(frame.f_code.co_filename)
            frame = frame.f_back
        if not any(name.startswith("<frozen importlib") for name in stack):
            calls.add(tuple(name.removeprefix(ROOT) for name in stack if name.startswith(ROOT)))


@tunepool.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], key=["size"])
@triton.jit
def add_one(x, size, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.load(x + offsets, mask=offsets < size) + 1, mask=offsets < size)


x = torch.ones(16, device=sys.argv[1])
sys.setprofile(trace)
add_one[(1,)](x, 10)
sys.setprofile(None)
assert x.sum() == 26
print(json.dumps(list(calls)))
"""


def test_a_first_autotune_call_enters_few_files_and_never_calls_back_into_a_front_end(device, tmp_path):
    output, _ = run_script(tmp_path, TRACED_LAUNCH.replace("sys.argv[1]", repr(device)))
    stacks = json.loads(output)  # the innermost frame comes first
    entered = {stack[0] for stack in stacks}
    assert "search/session.py" in entered
    assert len(entered) <= MOST_FILES, sorted(entered)
    in_a_front_end = [stack for stack in stacks if stack[0].startswith(FRONT_ENDS)]
    assert [stack for stack in in_a_front_end if not all(name.startswith(FRONT_ENDS) for name in stack)] == []


def scale(factor, x):
    return x * factor / factor


def add_one(x, size, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.load(x + offsets, mask=offsets < size) + 1, mask=offsets < size)


def callable_workload(x):
    return CallableWorkload(fn=scale, args=(x,), key="a value", check=Check(), timing=Timing())


def kernel_workload(x):
    convention = LaunchSpec(grid_fn=lambda block: (1,), args_fn=lambda block: (x, 10, block))
    return TritonWorkload(
        fn=triton.jit(add_one), convention=convention, key="a value", origin="test", check=Check(), timing=Timing()
    )


@pytest.mark.parametrize("make_workload", [callable_workload, kernel_workload])
def test_a_workload_that_is_pickled_and_loaded_has_the_results_of_the_original(device, pool, make_workload):
    workload = make_workload(torch.ones(16, device=device))
    options = Options(pool=pool)
    first = Search(workload, Listed([16, 32]), options).run()
    loaded = pickle.loads(CodePickler().pack(workload, "the workload").data)
    again = Search(loaded, Listed([16, 32]), options).run()
    assert not first.cache_hit
    assert again.cache_hit
    assert again.best == first.best


def test_a_search_that_is_held_up_while_it_pickles_holds_up_no_other_thread(device, pool):
    is_pickling = threading.Event()
    other_has_finished = threading.Event()

    class SlowToPickle:
        def __call__(self, actual, expected):
            return True

        def __reduce__(self):
            is_pickling.set()
            assert other_has_finished.wait(PATIENCE)
            return functools.partial, (torch.equal,)

    x = torch.ones(16, device=device)
    held_up = replace(kernel_workload(x), key="held up", check=Check(compare=SlowToPickle()))
    with ThreadPoolExecutor(1) as thread:
        held_up_search = thread.submit(Search(held_up, Listed([16]), Options(pool=pool)).run)
        assert is_pickling.wait(PATIENCE)
        other = Search(replace(kernel_workload(x), key="other"), Listed([32]), Options(pool=pool)).run()
        other_has_finished.set()
        assert other.best.config == 32
        assert held_up_search.result().best.config == 16
