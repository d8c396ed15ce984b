"""The timing methods, for workers and for a caller that has to tune in its own process."""

import functools
import math
import time
from collections.abc import Callable
from typing import Protocol

import torch

from tunepool.protocol.types import quantiles_ms
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.host.processes import was_paused

_CYCLES_PER_US = 2000  # a slower clock only holds for longer
_HOLD_SLACK_US, _FIRST_HOLD_US, _LONGEST_HOLD_US = 20, 300, 20_000


class Stopwatch(Protocol):
    def sample(self, reset: Callable[[], None]) -> float:
        """Call `reset`, untimed; then do the work once, and return the microseconds that it took."""


class WallClock:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work

    def sample(self, reset: Callable[[], None]) -> float:
        microseconds = self._once(reset)
        return self._once(reset) if was_paused() else microseconds  # a pause of the job is not the config's time

    def _once(self, reset: Callable[[], None]) -> float:
        reset()
        start = time.perf_counter_ns()
        self._work()
        return (time.perf_counter_ns() - start) / 1000


class HeldEvents:
    """Times work between two events, on a cold L2 cache.

    A device-side sleep holds the stream until the host has queued everything, so that Python's launch
    cost is not measured. A sample for which the hold ran out is taken again with a longer one.
    """

    def __init__(self, work: Callable[[], object], flush: torch.Tensor) -> None:
        self._work = work
        self._flush = flush
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._queuing_us = math.inf
        self._waits_for_gpu = False

    def sample(self, reset: Callable[[], None]) -> float:
        known = self._queuing_us < math.inf and not self._waits_for_gpu
        usual = 1.5 * self._queuing_us + _HOLD_SLACK_US if known else _FIRST_HOLD_US
        holds = (usual,) if self._waits_for_gpu else (usual, 3 * usual, 15 * usual, _LONGEST_HOLD_US)
        # Work that synchronizes outlasts any hold, and is not worth retrying until one has lasted again.
        self._waits_for_gpu = not any(self._held(hold_us, reset) for hold_us in holds)
        return float(self._start.elapsed_time(self._end)) * 1000

    def _held(self, hold_us: float, reset: Callable[[], None]) -> bool:
        reset()
        stream = torch.cuda.current_stream(self._flush.get_device())
        torch.cuda._sleep(int(min(hold_us, _LONGEST_HOLD_US) * _CYCLES_PER_US))
        began = time.perf_counter()
        self._flush.zero_()
        self._start.record(stream)
        self._work()
        self._end.record(stream)
        held = not self._start.query()
        self._queuing_us = min(self._queuing_us, (time.perf_counter() - began) * 1e6)
        cuda_driver.synchronize()
        return held


def flush_buffer(most_bytes: float = math.inf) -> torch.Tensor:
    """Memory on the current GPU, to overwrite in order to empty its L2 cache."""
    size = min(2 * torch.cuda.get_device_properties().L2_cache_size, most_bytes)
    return torch.empty(int(size) // 4, dtype=torch.int32, device="cuda")


_SAMPLES, _SECONDS = 30, 0.1


def low_memory_do_bench() -> Callable[..., list[float]]:
    """Triton's own timer needs a GPU with 256 MB to spare."""
    from triton import knobs  # a cpu worker must not import Triton before it knows whether its client interprets

    flush = None if knobs.runtime.interpret else flush_buffer(most_bytes=torch.cuda.mem_get_info()[0] // 2)
    return functools.partial(_do_bench, flush)


def _do_bench(flush: torch.Tensor | None, launch: Callable[[], object], quantiles: object = None) -> list[float]:
    launch()
    stopwatch = WallClock(launch) if flush is None else HeldEvents(launch, flush)
    samples: list[float] = []
    out_of_time = time.monotonic() + _SECONDS
    while len(samples) < _SAMPLES and (not samples or time.monotonic() < out_of_time):
        samples.append(stopwatch.sample(lambda: None))
    return quantiles_ms(tuple(samples))
