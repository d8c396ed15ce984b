"""Timing of a callable that may queue work on other streams than the current one."""

import ctypes
import math
import time
from collections.abc import Callable

import torch

from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.timers import Stopwatch

_RELATIVE_NOISE, _NOISE_US = 0.05, 3.0
_MOST_PAIRS, _EMPTY_SAMPLES = 3, 3

Launch = Callable[[], object]


def can_join_streams() -> bool:
    """Return whether the driver can make a whole context wait for an event, as those from CUDA 12.5 on can."""
    return cuda_driver.has("cuCtxWaitEvent") and cuda_driver.has("cuCtxRecordEvent")


def run_joined(work: Launch) -> float:
    """Queue work so that, on whichever stream, it starts after and ends before its neighbours on the current one.

    Return for how many microseconds the join may have kept the GPU waiting for the host.
    """
    context = ctypes.c_void_p()
    cuda_driver.call("cuCtxGetCurrent", ctypes.byref(context))
    stream, event = torch.cuda.current_stream(), torch.cuda.Event()
    event.record(stream)
    handle = ctypes.c_void_p(event.cuda_event)  # torch creates it at the first record
    cuda_driver.call("cuCtxWaitEvent", context, handle)
    work()
    began = time.perf_counter()
    gpu_has_caught_up = event.query()  # as after work that synchronizes
    cuda_driver.call("cuCtxRecordEvent", context, handle)
    stream.wait_event(event)
    return (time.perf_counter() - began) * 1e6 if gpu_has_caught_up else 0.0


class AllStreams:
    """A stopwatch that includes work on other streams.

    Joining the streams takes time on the GPU, which would blur the times of short kernels. So the first sample is
    taken with and without the join, and later ones are joined only if that has shown more work.
    """

    def __init__(
        self, work: Launch, stopwatch_of: Callable[[Launch], Stopwatch], joined: Callable[[Launch], float] = run_joined
    ) -> None:
        self._work, self._stopwatch_of, self._joined = work, stopwatch_of, joined
        # One stopwatch serves both ways, since it takes several launches to learn that work waits for the GPU.
        self._stopwatch = stopwatch_of(self._run)
        self._joins: bool | None = None
        self._join_us: float | None = None  # on the GPU
        self._host_us = 0.0  # what the host's part of the join has added to the last launch

    def sample(self, reset: Callable[[], None]) -> float:
        if self._joins is None:
            return self._first_sample(reset)
        microseconds = self._sample(self._joins, reset)
        return self._without_the_join(microseconds) if self._joins else microseconds

    def _first_sample(self, reset: Callable[[], None]) -> float:
        joined_us = plain_us = math.inf
        for _ in range(_MOST_PAIRS):  # one slow sample could feign work on another stream, or hide it
            joined_us = min(joined_us, self._sample(True, reset))
            plain_us = min(plain_us, self._sample(False, reset))
            if _are_close(plain_us, joined_us) or _are_close(plain_us, self._without_the_join(joined_us)):
                return plain_us
        all_streams_us = self._without_the_join(joined_us)
        self._joins = all_streams_us > plain_us
        return max(all_streams_us, plain_us)

    def _sample(self, joins: bool, reset: Callable[[], None]) -> float:
        self._joins, self._host_us = joins, 0.0
        microseconds = self._stopwatch.sample(reset)
        return microseconds - self._host_us

    def _run(self) -> None:
        if self._joins:
            self._host_us = self._joined(self._work)
        else:
            self._work()

    def _without_the_join(self, joined_us: float) -> float:
        if self._join_us is None:  # measured after the work has run, since it depends on how many streams there are
            empty_join_us = self._least_us(lambda: self._joined(lambda: None))
            self._join_us = max(0.0, empty_join_us - self._least_us(lambda: None))
        return max(0.0, joined_us - self._join_us)

    def _least_us(self, work: Launch) -> float:
        stopwatch = self._stopwatch_of(work)
        return min(stopwatch.sample(lambda: None) for _ in range(_EMPTY_SAMPLES))


def _are_close(first_us: float, second_us: float) -> bool:
    return math.isclose(first_us, second_us, rel_tol=_RELATIVE_NOISE, abs_tol=_NOISE_US)
