"""A GPU: its memory, CUDA IPC, and the health of its context."""

from collections.abc import Callable, Sequence

import torch
import triton

from tunepool.protocol.types import Device, MemoryKind, Outcome, Region
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.host.files import temporary_files_end_with_the_worker
from tunepool.runtime.timers import HeldEvents, Stopwatch, flush_buffer
from tunepool.worker.device.cpu import CpuBackend
from tunepool.worker.device.cuda_pages import CudaPages, GpuMemory
from tunepool.worker.device.pages import HostPages, Pages
from tunepool.worker.device.streams import AllStreams, can_join_streams

_SHORT_BYTES, _SHORT_FRACTION = 2 << 30, 0.1


class CudaBackend(CpuBackend):
    def __init__(self, device: Device) -> None:
        if (found := [gpu.id for gpu in cuda_driver.visible_gpus()]) != [device.id]:
            raise RuntimeError(f"expected to see {device.id} alone, but saw {found}")
        self._device = device
        self._flush = flush_buffer()
        self._pages: dict[MemoryKind, Pages] = {MemoryKind.HOST: HostPages()}
        if not cuda_driver.is_under_mps():  # there a fault at a guard page would end the user's program too
            self._pages[MemoryKind.GPU] = CudaPages()
        with temporary_files_end_with_the_worker():
            triton.runtime.driver.active.get_current_target()  # builds Triton's driver module, if need be

    def allocate(self, place: MemoryKind, size: int) -> torch.Tensor:
        if place is MemoryKind.GPU:
            return torch.empty(size, dtype=torch.uint8, device="cuda")
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=place is MemoryKind.PINNED)

    def pages(self, place: MemoryKind) -> Pages | None:
        return self._pages.get(place)

    def copy_shared(self, region: Region, destination: torch.Tensor, pieces: Sequence[Piece]) -> bool:
        if region.ipc is None or region.ipc.device != self._device.id:
            return False
        cuda_driver.synchronize()  # torch may have just freed the destination, with work on it still queued
        try:
            cuda_driver.copy_shared(region.ipc, destination.data_ptr(), pieces)
        except cuda_driver.DriverError:
            return False  # another container, say: the bytes will come through the coordinator
        return True

    def write(self, destination: torch.Tensor, data: bytes) -> None:
        if destination.is_cuda:
            cuda_driver.write(destination.data_ptr(), data)
            cuda_driver.synchronize()  # the copy may return before it is done
        else:
            super().write(destination, data)

    def cuda_view(self, pinned: torch.Tensor) -> torch.Tensor:
        return GpuMemory(pinned.data_ptr(), len(pinned), owner=pinned).as_tensor()

    def synchronize(self) -> None:
        cuda_driver.synchronize()

    def stopwatch(self, work: Callable[[], object]) -> Stopwatch:
        return HeldEvents(work, self._flush)

    def stopwatch_of_all_streams(self, work: Callable[[], object]) -> Stopwatch:
        return AllStreams(work, self.stopwatch) if can_join_streams() else self.stopwatch(work)

    def stream_warnings(self) -> tuple[str, ...]:
        if can_join_streams():
            return ()
        return ("this NVIDIA driver is from before CUDA 12.5, so only work on the current stream is timed",)

    def probe(self) -> Outcome | None:
        try:
            cuda_driver.synchronize()
        except cuda_driver.DriverError as error:
            return Outcome(error.status, str(error))
        return None

    def state(self) -> object:
        return super().state(), torch.cuda.current_stream().cuda_stream

    def memory_short(self) -> bool:
        free, total = torch.cuda.mem_get_info()
        return free < max(_SHORT_BYTES, total * _SHORT_FRACTION)

    def give_memory_back(self) -> None:
        for pages in self._pages.values():
            pages.release()
        torch.cuda.empty_cache()
