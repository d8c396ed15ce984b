"""A GPU: CUDA IPC, and event timing that is held and flushed."""

import math
import time
from collections.abc import Callable

import torch
import triton

from tunepool.protocol import cuda
from tunepool.protocol.jobs import Device, Outcome, Place, Region, Status
from tunepool.worker.device.cpu import CpuBackend

_SHORT_BYTES, _SHORT_FRACTION = 2 << 30, 0.1
_CYCLES_PER_US = 2000  # a slower clock only holds for longer
_HOLD_SLACK_US, _LONGEST_HOLD_US = 20, 20_000
_TRIES = 3


class HeldEvents:
    """Times work between two events, on a cold L2 cache.

    A device-side sleep holds the stream until the host has queued everything, so that Python's launch
    cost is not measured. A sample for which the hold ran out is taken again with a longer one.
    """

    def __init__(self, work: Callable[[], object], flush: torch.Tensor) -> None:
        self._work = work
        self._flush = flush
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._queuing_us = math.inf
        self._waits_for_gpu = False

    def sample(self, reset: Callable[[], None]) -> float:
        hold_us = 200 if self._queuing_us == math.inf else 1.5 * self._queuing_us + _HOLD_SLACK_US
        for _ in range(_TRIES):
            reset()
            if self._held(0 if self._waits_for_gpu else hold_us) or self._waits_for_gpu:
                break
            hold_us = 4 * max(hold_us, self._queuing_us)
        else:
            self._waits_for_gpu = True  # the work synchronizes, so no hold can be long enough
        return float(self._start.elapsed_time(self._end)) * 1000

    def _held(self, hold_us: float) -> bool:
        stream = torch.cuda.current_stream()
        torch.cuda._sleep(int(min(hold_us, _LONGEST_HOLD_US) * _CYCLES_PER_US))
        began = time.perf_counter()
        self._flush.zero_()
        self._start.record(stream)
        self._work()
        self._end.record(stream)
        held = not self._start.query()
        self._queuing_us = min(self._queuing_us, (time.perf_counter() - began) * 1e6)
        cuda.synchronize()
        return held


class CudaBackend(CpuBackend):
    def __init__(self, device: Device) -> None:
        if (found := [gpu.id for gpu in cuda.visible_gpus()]) != [device.id]:
            raise RuntimeError(f"expected to see {device.id} alone, but saw {found}")
        self._device = device
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._flush = torch.empty(2 * cache_bytes // 4, dtype=torch.int32, device="cuda")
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
