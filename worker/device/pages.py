"""Memory with unmapped addresses on both sides, in which any access out of bounds faults."""

import ctypes
import mmap
import os
from typing import Protocol

import torch

from tunepool.protocol.types import GuardPages

# A tile that overhangs a matrix reaches whole rows past its end, so one page would not do.
UNMAPPED_BYTES = 64 << 20
MOST_STORAGES = 256  # in one launch; on a GPU each takes a page of 2 MiB
_PROT_NONE = 0


class Pages(Protocol):
    def allocate(self, size: int, guards_are_mapped: bool, ends_only: bool) -> torch.Tensor:
        """Return at least `size` bytes, with guard pages on both sides.

        With `ends_only`, just the first and last `UNMAPPED_BYTES` of any `size` in them need hold what is written, and
        the rest starts as zeros.
        """

    def release(self) -> None:
        """Free the pages that no tensor uses any more."""


class HostPages:
    def allocate(self, size: int, guards_are_mapped: bool, ends_only: bool) -> torch.Tensor:
        size = rounded_up(size, mmap.PAGESIZE)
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


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def copy_to_edge(
    original: torch.Tensor, pages: Pages, at_end: bool, plan: GuardPages, ends_only: bool = False
) -> torch.UntypedStorage:
    """Return a copy of some bytes that lies as near to a guard page as its alignment allows."""
    size, misalignment = len(original), original.data_ptr() % plan.alignment
    room = pages.allocate(misalignment + size, bool(plan.control), ends_only)
    start = misalignment
    if at_end:
        start += (len(room) - misalignment - size) // plan.alignment * plan.alignment
    copy = room[start : start + size]
    parts = [slice(UNMAPPED_BYTES), slice(-UNMAPPED_BYTES, None)] if ends_only else [slice(None)]
    for part in parts:
        copy[part].copy_(original[part])
    storage: torch.UntypedStorage = room.untyped_storage()[start : start + size]
    return storage


def over_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a tensor with the same layout in another storage."""
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
