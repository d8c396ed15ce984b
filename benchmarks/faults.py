"""Every known way for a config to fail, and the status that it must get. The soak and `overheads.py` use these."""

import ctypes
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

import tunepool

FAR = 1 << 40
_calls = itertools.count(1)


class Fault(NamedTuple):
    """A Fault is one way to fail."""

    status: str  # of the config's trial
    cause: Callable[..., object]


def raise_error(error: Exception) -> None:
    raise error


def shell(command: str) -> None:
    subprocess.run(["sh", "-c", command], check=True)


def write_past_the_end(x: torch.Tensor, y: torch.Tensor) -> None:
    if y.is_cuda:
        store_at[(1,)](y, y.nbytes)
    else:
        ctypes.memset(y.data_ptr() + y.nbytes, 0, 4)


def zero_every_third_call(x: torch.Tensor, y: torch.Tensor) -> None:
    if next(_calls) % 3 == 0:
        y.zero_()


@triton.jit
def store_at(y, BYTES: tl.constexpr):
    tl.store((y.to(tl.int64, bitcast=True) + BYTES).to(tl.pointer_type(tl.float32), bitcast=True), 1.0)


@triton.jit(debug=True)
def assert_negative(y):
    tl.device_assert(tl.load(y) < 0, "planted")


@triton.jit
def spin(y, nanoseconds):
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        tl.store(y, 1.0)


# These are caused in `build`, and take no arguments.
BUILD_FAULTS = {
    "rejected": Fault("compile_error", lambda: raise_error(ValueError("planted"))),
    "too large": Fault("too_large", lambda: raise_error(tunepool.TooLarge("planted"))),
    "compiler aborts": Fault("compile_crash", os.abort),
    "tool crashes": Fault("compile_crash", lambda: shell("kill -SEGV $$")),
    "tool hangs": Fault("compile_timeout", lambda: shell("sleep 600")),
    "tool is missing": Fault("error", lambda: shell("no-such-tool")),
}
# These are caused in a launch, and take its input and its output.
ANY_DEVICE_FAULTS = {
    "segfault": Fault("crashed", lambda x, y: ctypes.memset(FAR, 0, 1)),
    "abort": Fault("crashed", lambda x, y: os.abort()),
    "exit": Fault("crashed", lambda x, y: os._exit(3)),
    "hang": Fault("timeout", lambda x, y: shell("sleep 600")),
    "kills itself": Fault("error", lambda x, y: os.kill(os.getpid(), signal.SIGKILL)),
    "raises": Fault("error", lambda x, y: raise_error(ValueError("planted"))),
    "SystemExit": Fault("error", lambda x, y: sys.exit()),
    "out of memory": Fault("out_of_memory", lambda x, y: x.new_empty(FAR << 10)),
    "past the end": Fault("out_of_bounds", write_past_the_end),
    "wrong": Fault("wrong_result", lambda x, y: y[-1:].neg_()),
    "NaN": Fault("wrong_result", lambda x, y: y[:1].fill_(torch.nan)),
    "wrong at times": Fault("wrong_result", zero_every_third_call),
}
GPU_ONLY_FAULTS = {
    "illegal access": Fault("crashed", lambda x, y: store_at[(1,)](y, FAR)),
    "misaligned": Fault("crashed", lambda x, y: store_at[(1,)](y, 1)),
    "assertion": Fault("crashed", lambda x, y: assert_negative[(1,)](y)),
    "spins": Fault("timeout", lambda x, y: spin[(1,)](y, 8_000_000_000)),
}
LAUNCH_FAULTS = ANY_DEVICE_FAULTS | GPU_ONLY_FAULTS
