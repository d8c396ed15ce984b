"""A `cpu` device: host memory and the wall clock."""

import ctypes
from collections.abc import Callable, Sequence

import torch

from tunepool.protocol.types import MemoryKind, Outcome, Region
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.timers import Stopwatch, WallClock
from tunepool.worker.device.pages import HostPages, Pages


class CpuBackend:
    def allocate(self, place: MemoryKind, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def pages(self, place: MemoryKind) -> Pages | None:
        return HostPages()

    def copy_shared(self, region: Region, destination: torch.Tensor, pieces: Sequence[Piece]) -> bool:
        return False

    def write(self, destination: torch.Tensor, data: bytes) -> None:
        ctypes.memmove(destination.data_ptr(), data, len(data))

    def cuda_view(self, pinned: torch.Tensor) -> torch.Tensor:
        return pinned

    def synchronize(self) -> None:
        """Work on the host is done when it returns."""

    def stopwatch(self, work: Callable[[], object]) -> Stopwatch:
        return WallClock(work)

    def stopwatch_of_all_streams(self, work: Callable[[], object]) -> Stopwatch:
        return self.stopwatch(work)

    def stream_warnings(self) -> tuple[str, ...]:
        return ()

    def probe(self) -> Outcome | None:
        return None

    def state(self) -> object:
        return torch.get_num_threads()

    def memory_short(self) -> bool:
        return False

    def give_memory_back(self) -> None:
        """Host memory is given back as it is freed."""
