"""The `cuda` backend uses one NVIDIA GPU: its memory, CUDA IPC, events, and the health of its context."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
import triton

from tunepool.protocol.types import Device, MemoryKind, Outcome, Region
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.backends.base import Backend, PageAllocator
from tunepool.runtime.backends.cpu import HostPageAllocator
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.backends.cuda_pages import CudaPageAllocator, GpuMemory
from tunepool.runtime.host.files import temporary_files_end_with_the_worker
from tunepool.runtime.timers import (
    FIRST_KERNEL_HOLD_US,
    AllStreamsTimer,
    EventTimer,
    LaunchTimer,
    can_join_streams,
    flush_buffer,
)

# Memory is short if less than either of these is free.
_SHORT_BYTES = 2 << 30
_SHORT_FRACTION = 0.1


class CudaBackend(Backend):
    """A CudaBackend runs work on the only GPU that its process can see. Making one creates the CUDA context."""

    loads_kernels_lazily = True
    own_memory = MemoryKind.GPU

    def __init__(self, device: Device) -> None:
        visible = [gpu.id for gpu in cuda_driver.visible_gpus()]
        if visible != [device.id]:
            raise RuntimeError(f"expected to see {device.id} alone, but saw {visible}")
        self._device = device
        self._flush = flush_buffer()
        self._page_allocators: dict[MemoryKind, PageAllocator] = {MemoryKind.HOST: HostPageAllocator()}
        if not cuda_driver.is_under_mps():  # there a fault at a guard page would end the user's program too
            self._page_allocators[MemoryKind.GPU] = CudaPageAllocator()
        with temporary_files_end_with_the_worker():
            triton.runtime.driver.active.get_current_target()  # builds Triton's driver module, if need be

    def allocate(self, kind: MemoryKind, size: int) -> torch.Tensor:
        if kind is MemoryKind.GPU:
            return torch.empty(size, dtype=torch.uint8, device="cuda")
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=kind is MemoryKind.PINNED)

    def page_allocator(self, kind: MemoryKind) -> PageAllocator | None:
        return self._page_allocators.get(kind)

    def copy_shared(self, region: Region, destination: torch.Tensor, pieces: Sequence[Piece]) -> bool:
        if region.ipc is None or region.ipc.device != self._device.id:
            return False
        cuda_driver.synchronize()  # torch may have just freed the destination, with work on it still queued
        try:
            cuda_driver.copy_shared(region.ipc, destination.data_ptr(), pieces)
        except cuda_driver.DriverError:
            return False  # the caller may be in another container; the bytes will come through the coordinator
        return True

    def write(self, destination: torch.Tensor, data: bytes) -> None:
        if destination.is_cuda:
            cuda_driver.write(destination.data_ptr(), data)
            cuda_driver.synchronize()  # the copy may return before it is done
        else:
            ctypes.memmove(destination.data_ptr(), data, len(data))

    def cuda_view(self, pinned: torch.Tensor) -> torch.Tensor:
        return GpuMemory(pinned.data_ptr(), len(pinned), owner=pinned).as_tensor()

    def is_memory_short(self) -> bool:
        free, total = torch.cuda.mem_get_info()
        return free < max(_SHORT_BYTES, total * _SHORT_FRACTION)

    def release_memory(self) -> None:
        for allocator in self._page_allocators.values():
            allocator.release()
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        cuda_driver.synchronize()

    def timer(self, work: Callable[[], object]) -> LaunchTimer:
        return EventTimer(work, self._flush, FIRST_KERNEL_HOLD_US)

    def all_streams_timer(self, work: Callable[[], object]) -> LaunchTimer:
        make_timer = functools.partial(EventTimer, flush=self._flush)
        if can_join_streams():
            return AllStreamsTimer(work, make_timer)
        return make_timer(work)

    def stream_warnings(self) -> tuple[str, ...]:
        if can_join_streams():
            return ()
        return ("this NVIDIA driver is from before CUDA 12.5, so only work on the current stream is timed",)

    def fault(self) -> Outcome | None:
        try:
            cuda_driver.synchronize()
        except cuda_driver.DriverError as error:
            return Outcome(error.status, str(error))
        return None

    def global_state(self) -> object:
        return torch.get_num_threads(), torch.cuda.current_stream(0).cuda_stream  # naming the GPU is quicker
