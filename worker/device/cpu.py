"""A `cpu` device: host memory and the wall clock."""

import ctypes
import time
from collections.abc import Callable

import torch

from tunepool.protocol.jobs import Outcome, Place, Region


class WallClock:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work

    def sample(self, reset: Callable[[], None]) -> float:
        reset()
        start = time.perf_counter_ns()
        self._work()
        return (time.perf_counter_ns() - start) / 1000


class CpuBackend:
    def allocate(self, place: Place, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def copy_shared(self, region: Region, destination: torch.Tensor) -> bool:
        return False

    def write(self, destination: torch.Tensor, data: bytes) -> None:
        ctypes.memmove(destination.data_ptr(), data, len(data))

    def synchronize(self) -> None:
        """Work on the host is done when it returns."""

    def stopwatch(self, work: Callable[[], object]) -> WallClock:
        return WallClock(work)

    def probe(self) -> Outcome | None:
        return None

    def memory_short(self) -> bool:
        return False

    def give_memory_back(self) -> None:
        """Host memory is given back as it is freed."""
