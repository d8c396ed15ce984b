"""What differs between kinds of device."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from tunepool.protocol.types import MemoryKind, Outcome, Region
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.timers import Stopwatch
from tunepool.worker.device.pages import Pages


class Backend(Protocol):
    def allocate(self, place: MemoryKind, size: int) -> torch.Tensor:
        """Uninitialized bytes, as near to the caller's `place` as this device has."""

    def pages(self, place: MemoryKind) -> Pages | None:
        """Return the source of such memory between guard pages, if it can have any."""

    def copy_shared(self, region: Region, destination: torch.Tensor, pieces: Sequence[Piece]) -> bool:
        """Copy pieces of the region straight out of the caller's memory, if that is possible."""

    def write(self, destination: torch.Tensor, data: bytes) -> None: ...

    def cuda_view(self, pinned: torch.Tensor) -> torch.Tensor:
        """Return the same bytes as a CUDA tensor, if this device has those."""

    def synchronize(self) -> None: ...

    def stopwatch(self, work: Callable[[], object]) -> Stopwatch:
        """Return a stopwatch for work that stays on the current stream, as one kernel's launch does."""

    def stopwatch_of_all_streams(self, work: Callable[[], object]) -> Stopwatch:
        """Return a stopwatch for work that may use any stream, as a user's function may."""

    def stream_warnings(self) -> tuple[str, ...]:
        """Return what the user must be told if that stopwatch cannot see every stream."""

    def probe(self) -> Outcome | None:
        """What killed the context, or None if it is healthy."""

    def state(self) -> object:
        """Return the process-wide settings that would change how the next config runs."""

    def memory_short(self) -> bool: ...

    def give_memory_back(self) -> None: ...
