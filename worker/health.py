"""Two watchdogs notice when the code being tuned has left its worker unfit for the next config."""

import mmap
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tunepool.protocol.messages import Load, Message, Release, Run

# Libraries open files and start threads as they are first used, and CUDA does both.
_SPARE_DESCRIPTORS = 256
_SPARE_THREADS = 64


class MemoryWatchdog:
    """A MemoryWatchdog notices when a worker has kept so much host memory that it should be replaced.

    The memory that a search takes to load, and for its first run, does not count until that search is released.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)  # psutil is too slow to ask after every request
        self._bytes_at_start = self._private_bytes()
        self._latest_bytes = self._bytes_at_start
        self._allowances: dict[str, int] = {}  # by search
        self._not_yet_run: set[str] = set()

    def is_over_limit_after(self, request: Message) -> bool:
        now = self._private_bytes()
        grown = max(0, now - self._latest_bytes)
        self._latest_bytes = now
        if isinstance(request, Load):
            self._allowances[request.search] = grown
            self._not_yet_run.add(request.search)
        elif isinstance(request, Run) and request.search in self._not_yet_run:
            self._allowances[request.search] += grown
            self._not_yet_run.remove(request.search)
        elif isinstance(request, Release):
            self._allowances.pop(request.search, None)
            self._not_yet_run.discard(request.search)
        return now - self._bytes_at_start - sum(self._allowances.values()) > self._limit

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """Treat any growth within the block as part of the worker's start."""
        before = self._private_bytes()
        yield
        grown = self._private_bytes() - before
        self._bytes_at_start += grown
        self._latest_bytes += grown

    def _private_bytes(self) -> int:
        _, resident, shared, *_ = os.pread(self._statm, 256, 0).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE


class _Snapshot(NamedTuple):
    """A _Snapshot is the state of the process that a StateWatchdog expects."""

    settings: object
    descriptors: int
    threads: int


class StateWatchdog:
    """A StateWatchdog notices when a worker's process-wide settings change, or when it leaks files or threads.

    The settings that an `args` function makes are meant for its search, so they stand until that search is released.
    """

    def __init__(self, device_state: Callable[[], object]) -> None:
        self._device_state = device_state
        self._descriptor_limit = _descriptor_limit()
        self._at_start = _Snapshot(self._settings(), _open_descriptors(), threading.active_count())
        self._expected = self._at_start

    def has_changed_after(self, request: Message) -> bool:
        try:
            settings = self._settings()
            needs_count = isinstance(request, Load | Release) or self._may_have_leaked()
            descriptors = _open_descriptors() if needs_count else self._expected.descriptors
        except (OSError, ValueError, AttributeError):  # no descriptor is left, or a stream is closed or is no file
            return not isinstance(request, Load)
        threads = threading.active_count()
        if isinstance(request, Load):
            self._expected = _Snapshot(settings, descriptors, threads)
            return False
        if isinstance(request, Release):
            self._expected = self._at_start
        return (
            settings != self._expected.settings
            or descriptors > self._expected.descriptors + _SPARE_DESCRIPTORS
            or threads > self._expected.threads + _SPARE_THREADS
            or _descriptor_limit() < self._descriptor_limit
        )

    def _may_have_leaked(self) -> bool:
        """Look at one descriptor, since counting all is slow. The lowest free number is always the next to be used."""
        first_excessive = min(self._expected.descriptors + _SPARE_DESCRIPTORS, self._descriptor_limit - 1)
        return os.path.lexists(f"/proc/self/fd/{first_excessive}")

    def _settings(self) -> object:
        # Streams are compared by their files, since a library may harmlessly wrap one when it is imported.
        descriptors = [stream.fileno() for stream in (sys.stdin, sys.stdout, sys.stderr)]
        streams = [(os.fstat(each).st_ino, os.get_blocking(each)) for each in descriptors]
        return streams, self._device_state()


def _open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
