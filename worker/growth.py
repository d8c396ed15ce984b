"""Whether a worker has kept so much memory that it should be replaced."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tunepool.protocol.messages import Load, Message, Release, Run


class Growth:
    """What a search takes to load and for its first run is its due, until it is released."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)  # psutil is too slow to ask after every order
        self._at_start = self._before = self._private_bytes()
        self._dues: dict[str, int] = {}
        self._unrun: set[str] = set()

    def is_excessive_after(self, order: Message) -> bool:
        before, self._before = self._before, self._private_bytes()
        grown = max(0, self._before - before)
        if isinstance(order, Load):
            self._dues[order.search] = grown
            self._unrun.add(order.search)
        elif isinstance(order, Run) and order.search in self._unrun:
            self._dues[order.search] += grown
            self._unrun.remove(order.search)
        elif isinstance(order, Release):
            self._dues.pop(order.search, None)
            self._unrun.discard(order.search)
        return self._before - self._at_start - sum(self._dues.values()) > self._limit

    @contextmanager
    def excused(self) -> Iterator[None]:
        """What it grows by in the block is part of its start."""
        before = self._private_bytes()
        yield
        grown = self._private_bytes() - before
        self._at_start, self._before = self._at_start + grown, self._before + grown

    def _private_bytes(self) -> int:
        _, resident, shared, *_ = os.pread(self._statm, 256, 0).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
