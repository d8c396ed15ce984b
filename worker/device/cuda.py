"""A GPU: its memory, CUDA IPC, and the health of its context."""

from collections.abc import Callable

import torch
import triton

from tunepool.protocol import cuda
from tunepool.protocol.folders import temporary_files_end_with_the_worker
from tunepool.protocol.jobs import Device, Outcome, Place, Region, Status
from tunepool.protocol.stopwatch import HeldEvents, flush_buffer
from tunepool.worker.device.cpu import CpuBackend

_SHORT_BYTES, _SHORT_FRACTION = 2 << 30, 0.1


class CudaBackend(CpuBackend):
    def __init__(self, device: Device) -> None:
        if (found := [gpu.id for gpu in cuda.visible_gpus()]) != [device.id]:
            raise RuntimeError(f"expected to see {device.id} alone, but saw {found}")
        self._device = device
        self._flush = flush_buffer()
        with temporary_files_end_with_the_worker():
            triton.runtime.driver.active.get_current_target()  # builds Triton's driver module, if need be

    def allocate(self, place: Place, size: int) -> torch.Tensor:
        if place is Place.GPU:
            return torch.empty(size, dtype=torch.uint8, device="cuda")
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=place is Place.PINNED)

    def copy_shared(self, region: Region, destination: torch.Tensor) -> bool:
        if region.share is None or region.share.device != self._device.id:
            return False
        try:
            cuda.copy_shared(region.share, destination.data_ptr(), region.size)
        except cuda.DriverError:
            return False  # another container, say: the bytes will come through the coordinator
        return True

    def write(self, destination: torch.Tensor, data: bytes) -> None:
        if destination.is_cuda:
            cuda.write(destination.data_ptr(), data)
        else:
            super().write(destination, data)

    def synchronize(self) -> None:
        cuda.synchronize()

    def stopwatch(self, work: Callable[[], object]) -> HeldEvents:  # type: ignore[override]
        return HeldEvents(work, self._flush)

    def probe(self) -> Outcome | None:
        try:
            cuda.synchronize()
        except cuda.DriverError as error:
            return Outcome(Status.CRASHED if error.code in cuda.KERNEL_FAULTS else Status.ERROR, str(error))
        return None

    def memory_short(self) -> bool:
        free, total = torch.cuda.mem_get_info()
        return free < max(_SHORT_BYTES, total * _SHORT_FRACTION)

    def give_memory_back(self) -> None:
        torch.cuda.empty_cache()
