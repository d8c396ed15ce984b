"""Noticing that the code being tuned has left its worker unfit for the next config."""

import os
import resource
import sys
import threading
from collections.abc import Callable

from tunepool.protocol.messages import Load, Message, Release

# Libraries open files and start threads as they are first used, and CUDA does both.
_SPARE_DESCRIPTORS = 256
_SPARE_THREADS = 64


class Health:
    """Compares a worker's process-wide state with what it was at its start.

    What an `args` function sets is meant for its search, so it stands until that search is released.
    """

    def __init__(self, device_state: Callable[[], object]) -> None:
        self._device_state = device_state
        self._descriptor_limit = _descriptor_limit()
        self._at_start = self._expected = self._state()
        self._descriptors = self._expected_descriptors = _open_descriptors()
        self._threads = self._expected_threads = threading.active_count()

    def is_spoiled_after(self, order: Message) -> bool:
        try:
            state = self._state()
            needs_count = isinstance(order, Load | Release) or self._may_have_leaked()
            descriptors = _open_descriptors() if needs_count else self._expected_descriptors
        except (OSError, ValueError, AttributeError):  # no descriptor is left, or a stream is closed or is no file
            return not isinstance(order, Load)
        threads = threading.active_count()
        if isinstance(order, Load):
            self._expected, self._expected_descriptors, self._expected_threads = state, descriptors, threads
            return False
        if isinstance(order, Release):
            self._expected = self._at_start
            self._expected_descriptors, self._expected_threads = self._descriptors, self._threads
        return (
            state != self._expected
            or descriptors > self._expected_descriptors + _SPARE_DESCRIPTORS
            or threads > self._expected_threads + _SPARE_THREADS
            or _descriptor_limit() < self._descriptor_limit
        )

    def _may_have_leaked(self) -> bool:
        """Look at one descriptor, since counting all is slow. The lowest free number is always the next to be used."""
        first_excessive = min(self._expected_descriptors + _SPARE_DESCRIPTORS, self._descriptor_limit - 1)
        return os.path.lexists(f"/proc/self/fd/{first_excessive}")

    def _state(self) -> object:
        # By their files, since a library may harmlessly wrap a stream when it is imported.
        descriptors = [stream.fileno() for stream in (sys.stdin, sys.stdout, sys.stderr)]
        streams = [(os.fstat(each).st_ino, os.get_blocking(each)) for each in descriptors]
        return streams, self._device_state()


def _open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
