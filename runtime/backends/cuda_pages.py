"""This module allocates GPU memory between guard pages, with the driver's virtual memory calls."""

import ctypes
import functools
import weakref
from collections import deque
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64
from dataclasses import dataclass

import torch

from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.backends.base import UNMAPPED_BYTES, PageAllocator, round_up

# These values are from cuda.h.
_OUT_OF_MEMORY = 2
_PINNED_ALLOCATION = 1
_DEVICE_LOCATION = 1
_READ_AND_WRITE = 3
_MINIMUM_GRANULARITY = 0
_NO_FLAGS = c_uint64(0)

_MOST_UNUSED_BYTES = 256 << 20  # freeing waits for the GPU, so it is put off until there is this much to free


class _Location(ctypes.Structure):
    """This is the driver's `CUmemLocation`."""

    _fields_ = (("type", ctypes.c_int), ("id", ctypes.c_int))


class _AllocationProperties(ctypes.Structure):
    """This is the driver's `CUmemAllocationProp`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location", _Location),
        ("windows_metadata", ctypes.c_void_p),
        ("flags", ctypes.c_ubyte * 8),
    )


class _Access(ctypes.Structure):
    """This is the driver's `CUmemAccessDesc`."""

    _fields_ = (("location", _Location), ("flags", ctypes.c_int))


_THIS_GPU = _Location(_DEVICE_LOCATION, 0)  # a worker sees only one
_PROPERTIES = _AllocationProperties(type=_PINNED_ALLOCATION, location=_THIS_GPU)


@dataclass(frozen=True)
class _Mapping:
    """A _Mapping is one allocation, with the driver calls that undo it."""

    size: int
    undo: ExitStack


class GpuMemory:
    """A GpuMemory describes bytes that a kernel can reach, for torch to import. A tensor of them keeps it alive."""

    def __init__(self, address: int, size: int, owner: object = None) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "version": 2, "data": (address, False)}

    def as_tensor(self) -> torch.Tensor:
        return torch.as_tensor(self, device="cuda")


class CudaPageAllocator(PageAllocator):
    """A CudaPageAllocator reserves a range of addresses, and maps memory to all but the guards at its ends."""

    def __init__(self) -> None:
        # A tensor may be dropped on any thread, and with kernels still queued on it. Its pages wait here.
        self._unused: deque[_Mapping] = deque()
        self._filler: c_uint64 | None = None  # physical memory that is mapped wherever the contents do not matter

    @functools.cached_property
    def _page_bytes(self) -> int:
        granularity = c_size_t()
        cuda_driver.call("cuMemGetAllocationGranularity", byref(granularity), byref(_PROPERTIES), _MINIMUM_GRANULARITY)
        return granularity.value

    def allocate(self, size: int, guards_are_mapped: bool, ends_only: bool) -> torch.Tensor:
        if sum(mapping.size for mapping in list(self._unused)) > _MOST_UNUSED_BYTES:
            self._unmap_unused()
        size = round_up(size, self._page_bytes)
        with ExitStack() as undo:
            start = _reserve(size + 2 * UNMAPPED_BYTES, undo) + UNMAPPED_BYTES
            if ends_only:
                self._map_ends(start, size, undo)
            else:
                self._map_new(start, size, undo)
            if guards_are_mapped:
                self._map_filler(start - UNMAPPED_BYTES, undo)
                self._map_filler(start + size, undo)
            memory = GpuMemory(start, size)
            weakref.finalize(memory, self._unused.append, _Mapping(size, undo.pop_all()))
        return memory.as_tensor()

    def release(self) -> None:
        self._unmap_unused()
        if self._filler is not None:
            filler = self._filler
            self._filler = None
            cuda_driver.call("cuMemRelease", filler)

    def _unmap_unused(self) -> None:
        unused = [self._unused.popleft() for _ in range(len(self._unused))]
        if unused:
            torch.cuda.synchronize()
        for mapping in unused:
            mapping.undo.close()

    def _map_ends(self, start: int, size: int, undo: ExitStack) -> None:
        """Give memory of their own to both ends of a range, and the filler to all that lies between."""
        end_bytes = UNMAPPED_BYTES + 2 * self._page_bytes  # the contents may begin over a page into the range
        fillers = (size - 2 * end_bytes) // UNMAPPED_BYTES
        middle = range(start + end_bytes, start + end_bytes + fillers * UNMAPPED_BYTES, UNMAPPED_BYTES)
        self._map_new(start, end_bytes, undo)
        for address in middle:
            self._map_filler(address, undo)
        self._map_new(middle.stop, start + size - middle.stop, undo)
        _zero(start, end_bytes)
        _zero(middle.start, UNMAPPED_BYTES)
        _zero(middle.stop, start + size - middle.stop)
        cuda_driver.synchronize()  # the caller may fill the ends on another stream

    def _map_new(self, address: int, size: int, undo: ExitStack) -> None:
        handle = self._create(size)
        try:
            _map(address, size, handle, undo)
        finally:
            cuda_driver.call("cuMemRelease", handle)  # the memory lasts for as long as it is mapped

    def _map_filler(self, address: int, undo: ExitStack) -> None:
        if self._filler is None:
            self._filler = self._create(UNMAPPED_BYTES)
        _map(address, UNMAPPED_BYTES, self._filler, undo)

    def _create(self, size: int) -> c_uint64:
        """Allocate physical memory. If there is none, free what is unused and try once more."""
        handle = c_uint64()

        def create() -> None:
            cuda_driver.call("cuMemCreate", byref(handle), c_size_t(size), byref(_PROPERTIES), _NO_FLAGS)

        try:
            create()
        except cuda_driver.DriverError as error:
            if error.code != _OUT_OF_MEMORY:
                raise
            self._unmap_unused()
            torch.cuda.empty_cache()
            create()
        return handle


def _reserve(size: int, undo: ExitStack) -> int:
    address = c_uint64()
    any_alignment = c_size_t(0)
    anywhere = c_uint64(0)
    cuda_driver.call("cuMemAddressReserve", byref(address), c_size_t(size), any_alignment, anywhere, _NO_FLAGS)
    undo.callback(cuda_driver.call, "cuMemAddressFree", address, c_size_t(size))
    return address.value


def _map(address: int, size: int, handle: c_uint64, undo: ExitStack) -> None:
    start = c_uint64(address)
    length = c_size_t(size)
    cuda_driver.call("cuMemMap", start, length, c_size_t(0), handle, _NO_FLAGS)
    undo.callback(cuda_driver.call, "cuMemUnmap", start, length)
    cuda_driver.call("cuMemSetAccess", start, length, byref(_Access(_THIS_GPU, _READ_AND_WRITE)), c_size_t(1))


def _zero(address: int, size: int) -> None:
    cuda_driver.call("cuMemsetD8_v2", c_uint64(address), ctypes.c_ubyte(0), c_size_t(size))
