"""Each kind of device implements this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch

from tunepool.protocol.types import MemoryKind, Outcome, Region
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.timers import LaunchTimer

# The size of the guard on each side. A tile that overhangs a matrix reaches whole rows past its end, so one page would
# not do.
UNMAPPED_BYTES = 64 << 20


class PageAllocator(ABC):
    """A PageAllocator provides memory between unmapped guard pages, so that any access out of bounds faults."""

    @abstractmethod
    def allocate(self, size: int, guards_are_mapped: bool, ends_only: bool) -> torch.Tensor:
        """Return at least `size` bytes, with guard pages on both sides.

        If `ends_only` is set, just the first and last `UNMAPPED_BYTES` of any `size` bytes in them need to hold what is
        written, and the rest starts as zeros.
        """

    @abstractmethod
    def release(self) -> None:
        """Free the pages that no tensor uses any more."""


class Backend(ABC):
    """A Backend is one kind of device, as a device worker uses it: its memory, IPC, timers and faults."""

    # The device loads each of torch's kernels at its first launch, so an idle worker gains by launching them early.
    loads_kernels_lazily: ClassVar[bool]
    own_memory: ClassVar[MemoryKind]  # copies within it stay in order with the device's launches

    @abstractmethod
    def allocate(self, kind: MemoryKind, size: int) -> torch.Tensor:
        """Return uninitialized bytes, in the closest thing to that kind of memory that this device has."""

    @abstractmethod
    def page_allocator(self, kind: MemoryKind) -> PageAllocator | None:
        """Return the allocator of such memory between guard pages, or None if it cannot have guard pages."""

    @abstractmethod
    def copy_shared(self, region: Region, destination: torch.Tensor, pieces: Sequence[Piece]) -> bool:
        """Copy pieces of the region straight out of the caller's memory. Return False if that is not possible."""

    @abstractmethod
    def write(self, destination: torch.Tensor, data: bytes) -> None:
        """Copy the bytes to the start of the tensor, and wait until they have arrived."""

    @abstractmethod
    def cuda_view(self, pinned: torch.Tensor) -> torch.Tensor:
        """Return the same bytes as a CUDA tensor, if this device has those."""

    @abstractmethod
    def is_memory_short(self) -> bool:
        """Return whether the device has so little free memory that an idle worker should not hold any."""

    @abstractmethod
    def release_memory(self) -> None:
        """Give the memory that no tensor uses back to the device."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work on the device."""

    @abstractmethod
    def timer(self, work: Callable[[], object]) -> LaunchTimer:
        """Return a timer for work that stays on the current stream, as one kernel's launch does."""

    @abstractmethod
    def all_streams_timer(self, work: Callable[[], object]) -> LaunchTimer:
        """Return a timer for work that may use any stream, as a user's function may."""

    @abstractmethod
    def stream_warnings(self) -> tuple[str, ...]:
        """Return what the user must be told if `all_streams_timer` cannot see every stream."""

    @abstractmethod
    def fault(self) -> Outcome | None:
        """Wait for all work, and return the fault that has killed the context, or None if it is healthy."""

    @abstractmethod
    def global_state(self) -> object:
        """Return the process-wide settings that would change how the next config runs."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
