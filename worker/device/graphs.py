"""`timer="graph"`: timing the replay of a CUDA graph, on a warm L2 cache."""

import warnings
from collections.abc import Callable

import torch

from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.timers import HeldEvents

_EMPTY = "The CUDA Graph is empty"  # torch's warning


class SpoiledCapture(RuntimeError):
    """The driver has refused to end a capture, which leaves torch's allocator and generators in the middle of it."""


class Graphs:
    """A graph holds one call, since a second would not find its inputs pristine."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # the default one cannot be captured
        self._nothing_to_flush = torch.empty(0, device="cuda")
        # Graphs are replayed one at a time, so they share their memory. A pool lasts only as long as a graph in it.
        self._latest: torch.cuda.CUDAGraph | None = None

    def replayed(self, work: Callable[[], object], reset: Callable[[], None]) -> tuple[HeldEvents, object]:
        """Capture the work and replay it once. Return a stopwatch, and what the work has returned."""
        try:
            graph, returned = self._captured(work)
        except RuntimeError as error:
            if not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            torch.cuda.empty_cache()  # which torch cannot do during a capture
            graph, returned = self._captured(work)
        stopwatch = HeldEvents(graph.replay, self._nothing_to_flush)
        stopwatch.sample(reset)  # the first replay uploads the graph
        return stopwatch, returned

    def _captured(self, work: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph, object]:
        cuda_driver.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            returned = self._capture(graph, work)
        if any(_EMPTY in str(each.message) for each in caught):
            raise RuntimeError("the CUDA graph is empty: the work must be launched on torch's current stream")
        self._latest = graph
        cuda_driver.synchronize()
        return graph, returned

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> object:
        graph.capture_begin(pool=None if self._latest is None else self._latest.pool())
        try:
            torch.cuda.set_sync_debug_mode("error")  # torch then raises before a wait can spoil the capture
            return work()
        except Exception as error:
            raise RuntimeError("it cannot be captured in a CUDA graph") from error
        finally:
            torch.cuda.set_sync_debug_mode("default")
            try:
                graph.capture_end()
            except RuntimeError as error:
                raise SpoiledCapture("it cannot be captured in a CUDA graph") from error
