"""A Timer says how one sample is taken: with events, from a CUDA graph, by the wall clock, or by a user's `do_bench`.

Workers use these, and so does a caller that has to tune in its own process.
"""

import ctypes
import enum
import functools
import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy
import torch

from tunepool.protocol.types import quantiles_ms
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.host.processes import was_paused
from tunepool.runtime.payload.entries import UserTimer
from tunepool.runtime.triton.launch import call_timer

Launch = Callable[[], object]  # does the work once
Reset = Callable[[], None]  # restores the inputs before a launch
CheckReplay = Callable[[object], None]  # is given what the work returned when it was captured in a graph
TakeSamples = Callable[[], list[float]]  # times the work once more, and returns microseconds


class Timer(ABC):
    """A Timer takes the samples of one piece of work."""

    @abstractmethod
    def prepare(self, reset: Reset, check_replay: CheckReplay) -> TakeSamples:
        """Get ready for one batch of samples, and return the function that takes them.

        A timer that replays the work instead of running it calls `check_replay` after the first replay.
        """


class LaunchTimer(Timer):
    """A LaunchTimer takes each sample from a single launch, and needs no preparation."""

    @abstractmethod
    def sample(self, reset: Reset) -> float:
        """Call `reset`, untimed; then do the work once, and return the microseconds that it took."""

    def burst(self, reset: Reset, count: int) -> list[float]:
        """Take several samples in a row. `reset` may be called while the last launch still runs on the device."""
        return [self.sample(reset) for _ in range(count)]

    def prepare(self, reset: Reset, check_replay: CheckReplay) -> TakeSamples:
        return lambda: [self.sample(reset)]


# The wall clock.


class WallClockTimer(LaunchTimer):
    """A WallClockTimer times work that is done when it returns."""

    def __init__(self, work: Launch) -> None:
        self._work = work

    def sample(self, reset: Reset) -> float:
        microseconds = self._time_once(reset)
        if was_paused():  # a pause of the whole job is not the config's time
            return self._time_once(reset)
        return microseconds

    def _time_once(self, reset: Reset) -> float:
        reset()
        start = time.perf_counter_ns()
        self._work()
        return (time.perf_counter_ns() - start) / 1000


# Events.

_CYCLES_PER_US = 2000  # a slower clock only holds for longer
# A hold lasts this many times the host's queuing time. That can be tight, since the L2 flush delays the launch too.
_HOLD_MARGIN = 1.25
_SHORTEST_HOLD_US = 50
_FIRST_HOLD_US = 300
FIRST_KERNEL_HOLD_US = 100  # a single kernel takes less time to queue than most Python functions do
_LONGEST_HOLD_US = 20_000
_FLUSH_US = 10  # emptying the L2 cache takes at least this long


class _Events:
    """These are the two events of one sample."""

    def __init__(self) -> None:
        self.start = torch.cuda.Event(enable_timing=True)
        self.end = torch.cuda.Event(enable_timing=True)

    def microseconds(self) -> float:
        return float(self.start.elapsed_time(self.end)) * 1000


@functools.cache
def _events_of_a_burst(count: int) -> list[_Events]:
    """Return events that all timers share. Only a worker takes bursts, and it has one GPU."""
    return [_Events() for _ in range(count)]


class EventTimer(LaunchTimer):
    """An EventTimer times work between two events, after overwriting `flush` to empty the L2 cache.

    A device-side sleep holds the stream until the host has queued everything, so that Python's launch
    cost is not measured. A sample for which the hold ran out is taken again with a longer one.
    """

    def __init__(self, work: Launch, flush: torch.Tensor, first_hold_us: float = _FIRST_HOLD_US) -> None:
        self._work = work
        self._flush = flush
        self._first_hold_us = first_hold_us
        self._events = _Events()
        self._queuing_us = math.inf  # the least time that the host has taken to queue a sample
        self._work_us = 0.0  # the shortest sample of the last burst
        self._waits_for_gpu = False

    def sample(self, reset: Reset) -> float:
        self._waits_for_gpu = not any(self._launch_held(hold_us, reset) for hold_us in self._holds_to_try())
        return self._events.microseconds()

    def burst(self, reset: Reset, count: int) -> list[float]:
        stream = self._stream()
        queued = []
        gpu_behind_us = 0.0  # the sample before keeps the GPU busy for this long, which spares as much of a hold
        for events in _events_of_a_burst(count):
            hold_us = self._holds_to_try()[0] - gpu_behind_us
            queued.append((events, self._queue(hold_us, reset, events, stream)))
            gpu_behind_us = _FLUSH_US + self._work_us
        cuda_driver.synchronize()
        samples = [events.microseconds() if held else self.sample(reset) for events, held in queued]
        self._work_us = min(samples)
        return samples

    def _holds_to_try(self) -> tuple[float, ...]:
        if self._waits_for_gpu:
            # Work that synchronizes outlasts any hold, and is not worth retrying until one has lasted again.
            return (_FIRST_HOLD_US,)
        if self._queuing_us == math.inf:
            usual = self._first_hold_us
        else:
            usual = max(_HOLD_MARGIN * self._queuing_us, _SHORTEST_HOLD_US)
        return usual, 3 * usual, 15 * usual, _LONGEST_HOLD_US

    def _launch_held(self, hold_us: float, reset: Reset) -> bool:
        """Launch the work behind a hold and wait for it. Return whether the hold lasted until all was queued."""
        held = self._queue(hold_us, reset, self._events, self._stream())
        cuda_driver.synchronize()  # a late hold is seen at once, and each launch has its own deadline
        return held

    def _queue(self, hold_us: float, reset: Reset, events: _Events, stream: torch.cuda.Stream) -> bool:
        """Queue one sample behind a hold, and return whether the GPU has yet to begin it."""
        reset()
        if hold_us > 0:
            torch.cuda._sleep(int(min(hold_us, _LONGEST_HOLD_US) * _CYCLES_PER_US))
        began = time.perf_counter()
        self._flush.zero_()
        events.start.record(stream)
        self._work()
        events.end.record(stream)
        held = not events.start.query()
        self._queuing_us = min(self._queuing_us, (time.perf_counter() - began) * 1e6)
        return held

    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._flush.get_device())


def flush_buffer(most_bytes: float = math.inf) -> torch.Tensor:
    """Return memory on the current GPU that empties its L2 cache when it is overwritten."""
    size = min(2 * torch.cuda.get_device_properties().L2_cache_size, most_bytes)
    return torch.empty(int(size) // 4, dtype=torch.int32, device="cuda")


# Events, for work that may use other streams than the current one.

# Two samples count as equal if they differ by no more than either of these.
_RELATIVE_NOISE = 0.05
_NOISE_US = 3.0
_MOST_PAIRS = 3
_EMPTY_SAMPLES = 3


def can_join_streams() -> bool:
    """Return whether the driver can make a whole context wait for an event, as those from CUDA 12.5 on can."""
    return cuda_driver.has("cuCtxWaitEvent") and cuda_driver.has("cuCtxRecordEvent")


def run_joined(work: Launch) -> float:
    """Queue work so that, on whichever stream, it starts after and ends before its neighbours on the current one.

    Return for how many microseconds the join may have kept the GPU waiting for the host.
    """
    context = ctypes.c_void_p()
    cuda_driver.call("cuCtxGetCurrent", ctypes.byref(context))
    stream = torch.cuda.current_stream()
    event = torch.cuda.Event()
    event.record(stream)
    handle = ctypes.c_void_p(event.cuda_event)  # torch creates it at the first record
    cuda_driver.call("cuCtxWaitEvent", context, handle)
    work()
    began = time.perf_counter()
    gpu_has_caught_up = event.query()  # as after work that synchronizes
    cuda_driver.call("cuCtxRecordEvent", context, handle)
    stream.wait_event(event)
    return (time.perf_counter() - began) * 1e6 if gpu_has_caught_up else 0.0


class _Streams(enum.Enum):
    """This says which streams an AllStreamsTimer times."""

    UNDECIDED = enum.auto()  # it has taken no sample yet
    CURRENT = enum.auto()
    ALL = enum.auto()


class AllStreamsTimer(LaunchTimer):
    """An AllStreamsTimer includes work on other streams, by joining them to the current one.

    Joining the streams takes time on the GPU, which would blur the times of short kernels. So the first sample is
    taken with and without the join, and later ones are joined only if that has shown more work.
    """

    def __init__(
        self, work: Launch, make_timer: Callable[[Launch], LaunchTimer], joined: Callable[[Launch], float] = run_joined
    ) -> None:
        self._work = work
        self._make_timer = make_timer
        self._joined = joined
        # One timer serves both ways, since it takes several launches to learn that work waits for the GPU.
        self._timer = make_timer(self._run)
        self._streams = _Streams.UNDECIDED
        self._join_us: float | None = None  # what a join takes on the GPU
        self._host_us = 0.0  # what the host's part of the join has added to the last launch

    def sample(self, reset: Reset) -> float:
        if self._streams is _Streams.UNDECIDED:
            return self._first_sample(reset)
        microseconds = self._sample(self._streams, reset)
        return self._without_the_join(microseconds) if self._streams is _Streams.ALL else microseconds

    def _first_sample(self, reset: Reset) -> float:
        """Take a sample both ways, and decide which streams the later ones need."""
        joined_us = plain_us = math.inf
        for _ in range(_MOST_PAIRS):  # one slow sample could look like work on another stream, or hide it
            joined_us = min(joined_us, self._sample(_Streams.ALL, reset))
            plain_us = min(plain_us, self._sample(_Streams.CURRENT, reset))
            if _are_close(plain_us, joined_us) or _are_close(plain_us, self._without_the_join(joined_us)):
                return plain_us
        all_streams_us = self._without_the_join(joined_us)
        self._streams = _Streams.ALL if all_streams_us > plain_us else _Streams.CURRENT
        return max(all_streams_us, plain_us)

    def _sample(self, streams: _Streams, reset: Reset) -> float:
        self._streams = streams
        self._host_us = 0.0
        microseconds = self._timer.sample(reset)
        return microseconds - self._host_us

    def _run(self) -> None:
        if self._streams is _Streams.ALL:
            self._host_us = self._joined(self._work)
        else:
            self._work()

    def _without_the_join(self, joined_us: float) -> float:
        if self._join_us is None:  # measured after the work has run, since it depends on how many streams there are
            empty_join_us = self._least_us(lambda: self._joined(lambda: None))
            self._join_us = max(0.0, empty_join_us - self._least_us(lambda: None))
        return max(0.0, joined_us - self._join_us)

    def _least_us(self, work: Launch) -> float:
        timer = self._make_timer(work)
        return min(timer.sample(lambda: None) for _ in range(_EMPTY_SAMPLES))


def _are_close(first_us: float, second_us: float) -> bool:
    return math.isclose(first_us, second_us, rel_tol=_RELATIVE_NOISE, abs_tol=_NOISE_US)


# CUDA graphs.

_EMPTY_GRAPH = "The CUDA Graph is empty"  # torch's warning


class BrokenCapture(RuntimeError):
    """The driver has refused to end a capture, which leaves torch's allocator and generators in the middle of it."""


class GraphCapturer:
    """A GraphCapturer captures the CUDA graphs of one search, on one stream and in one pool of memory."""

    def __init__(self) -> None:
        self.nothing_to_flush = torch.empty(0, device="cuda")  # for timing a replay on a warm L2 cache
        self._stream = torch.cuda.Stream()  # the default one cannot be captured
        # Graphs are replayed one at a time, so they share their memory. A pool lasts only as long as a graph in it.
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(self, work: Launch) -> tuple[torch.cuda.CUDAGraph, object]:
        """Return a graph of the work, and what the work has returned."""
        try:
            return self._try_capture(work)
        except RuntimeError as error:
            if not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            torch.cuda.empty_cache()  # which torch cannot do during a capture
            return self._try_capture(work)

    def _try_capture(self, work: Launch) -> tuple[torch.cuda.CUDAGraph, object]:
        cuda_driver.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            returned = self._capture_into(graph, work)
        if any(_EMPTY_GRAPH in str(each.message) for each in caught):
            raise RuntimeError("the CUDA graph is empty: the work must be launched on torch's current stream")
        self._latest = graph
        cuda_driver.synchronize()
        return graph, returned

    def _capture_into(self, graph: torch.cuda.CUDAGraph, work: Launch) -> object:
        graph.capture_begin(pool=None if self._latest is None else self._latest.pool())
        try:
            torch.cuda.set_sync_debug_mode("error")  # torch then raises before a wait can break the capture
            return work()
        except Exception as error:
            raise RuntimeError("it cannot be captured in a CUDA graph") from error
        finally:
            torch.cuda.set_sync_debug_mode("default")
            try:
                graph.capture_end()
            except RuntimeError as error:
                raise BrokenCapture("it cannot be captured in a CUDA graph") from error


class GraphTimer(Timer):
    """A GraphTimer times replays of a CUDA graph, on a warm L2 cache. It stands behind `timer="graph"`.

    A graph holds one call, since a second would not find its inputs pristine. It is captured anew for each batch and
    then dropped, since a search may have thousands of configs.
    """

    def __init__(self, work: Launch, capturer: GraphCapturer) -> None:
        self._work = work
        self._capturer = capturer

    def prepare(self, reset: Reset, check_replay: CheckReplay) -> TakeSamples:
        reset()
        graph, returned = self._capturer.capture(self._work)
        replays = EventTimer(graph.replay, self._capturer.nothing_to_flush)
        replays.sample(reset)  # the first replay uploads the graph
        check_replay(returned)
        return replays.prepare(reset, check_replay)


# Functions with the signature of Triton's `do_bench`.

_QUANTILES = (0.5, 0.2, 0.8)
_LOW_MEMORY_SAMPLES = 30
_LOW_MEMORY_SECONDS = 0.1


class DoBenchTimer(Timer):
    """A DoBenchTimer hands the work to a user's `do_bench`, and takes each time that it returns as a sample."""

    def __init__(
        self, work: Launch, user_timer: UserTimer, on_launch: Callable[[], None], synchronize: Callable[[], None]
    ) -> None:
        """Make a timer that calls `on_launch` before each launch for which it does not reset the inputs."""
        self._work = work
        self._user_timer = user_timer
        self._on_launch = on_launch
        self._synchronize = synchronize

    def prepare(self, reset: Reset, check_replay: CheckReplay) -> TakeSamples:
        return functools.partial(self._take_samples, reset)

    def _take_samples(self, reset: Reset) -> list[float]:
        before_each = reset if self._user_timer.restores else self._on_launch
        work = self._work

        def launch() -> None:
            before_each()
            work()

        reset()
        milliseconds = call_timer(self._user_timer.do_bench, launch, _QUANTILES)
        self._synchronize()
        try:
            times = milliseconds if numpy.iterable(milliseconds) else [milliseconds]
            samples = [float(each) * 1000 for each in times]
        except (TypeError, ValueError):
            samples = []
        if not samples or numpy.isnan(samples).any():
            raise TypeError(f"do_bench must return milliseconds, not {milliseconds!r}")
        return samples


def low_memory_do_bench() -> Callable[..., list[float]]:
    """Return a `do_bench` that works on a nearly full GPU. Triton's own needs 256 MB to spare."""
    from triton import knobs  # a cpu worker must not import Triton before it knows whether its client interprets

    if knobs.runtime.interpret:
        return functools.partial(_do_bench, None)
    free_bytes, _ = torch.cuda.mem_get_info()
    return functools.partial(_do_bench, flush_buffer(most_bytes=free_bytes // 2))


def _do_bench(flush: torch.Tensor | None, launch: Launch, quantiles: object = None) -> list[float]:
    launch()
    timer = WallClockTimer(launch) if flush is None else EventTimer(launch, flush)
    out_of_time = time.monotonic() + _LOW_MEMORY_SECONDS
    samples = [timer.sample(lambda: None)]
    while len(samples) < _LOW_MEMORY_SAMPLES and time.monotonic() < out_of_time:
        samples.append(timer.sample(lambda: None))
    return quantiles_ms(tuple(samples))
