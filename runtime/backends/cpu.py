"""The `cpu` backend uses host memory and the wall clock."""

import ctypes
import mmap
import os
from collections.abc import Callable, Sequence

import torch

from tunepool.protocol.types import MemoryKind, Outcome, Region
from tunepool.runtime.backends.base import UNMAPPED_BYTES, Backend, PageAllocator, round_up
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.timers import LaunchTimer, WallClockTimer

_PROT_NONE = 0


class CpuBackend(Backend):
    """A CpuBackend runs work on the host. It keeps every kind of memory there, and has no IPC."""

    loads_kernels_lazily = False
    own_memory = MemoryKind.HOST

    def allocate(self, kind: MemoryKind, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def page_allocator(self, kind: MemoryKind) -> PageAllocator | None:
        return HostPageAllocator()

    def copy_shared(self, region: Region, destination: torch.Tensor, pieces: Sequence[Piece]) -> bool:
        return False

    def write(self, destination: torch.Tensor, data: bytes) -> None:
        ctypes.memmove(destination.data_ptr(), data, len(data))

    def cuda_view(self, pinned: torch.Tensor) -> torch.Tensor:
        return pinned

    def is_memory_short(self) -> bool:
        return False

    def release_memory(self) -> None:
        """Do nothing, since host memory is given back as it is freed."""

    def synchronize(self) -> None:
        """Do nothing, since work on the host is done when it returns."""

    def timer(self, work: Callable[[], object]) -> LaunchTimer:
        return WallClockTimer(work)

    def all_streams_timer(self, work: Callable[[], object]) -> LaunchTimer:
        return self.timer(work)

    def stream_warnings(self) -> tuple[str, ...]:
        return ()

    def fault(self) -> Outcome | None:
        return None  # a fault on the host ends the process

    def global_state(self) -> object:
        return torch.get_num_threads()


class HostPageAllocator(PageAllocator):
    """A HostPageAllocator makes its guard pages with `mprotect`."""

    def allocate(self, size: int, guards_are_mapped: bool, ends_only: bool) -> torch.Tensor:
        size = round_up(size, mmap.PAGESIZE)
        mapping = mmap.mmap(-1, size + 2 * UNMAPPED_BYTES, mmap.MAP_PRIVATE)
        pages = torch.frombuffer(mapping, dtype=torch.uint8, offset=UNMAPPED_BYTES, count=size)
        if not guards_are_mapped:
            _protect(pages.data_ptr() - UNMAPPED_BYTES)
            _protect(pages.data_ptr() + size)
        return pages

    def release(self) -> None:
        """Do nothing, since a mapping ends with its last tensor."""


def _protect(address: int) -> None:
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    if mprotect(ctypes.c_void_p(address), ctypes.c_size_t(UNMAPPED_BYTES), _PROT_NONE):
        raise OSError(ctypes.get_errno(), f"mprotect: {os.strerror(ctypes.get_errno())}")
