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
_HOLD_SLACK_US, _FIRST_HOLD_US, _LONGEST_HOLD_US = 20, 200, 20_000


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
        known = self._queuing_us < math.inf and not self._waits_for_gpu
        usual = 1.5 * self._queuing_us + _HOLD_SLACK_US if known else _FIRST_HOLD_US
        holds = (usual,) if self._waits_for_gpu else (usual, 3 * usual, 15 * usual, _LONGEST_HOLD_US)
        # Work that synchronizes outlasts any hold, and is not worth retrying until one has lasted again.
        self._waits_for_gpu = not any(self._held(hold_us, reset) for hold_us in holds)
        return float(self._start.elapsed_time(self._end)) * 1000

    def _held(self, hold_us: float, reset: Callable[[], None]) -> bool:
        reset()
        stream = torch.cuda.current_stream(0)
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
