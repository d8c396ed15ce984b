"""A worker records its progress in shared memory, so that its template can read it after the worker has died."""

import ctypes
import mmap


class _Fields(ctypes.Structure):
    _fields_ = (("runs", ctypes.c_int64), ("edge", ctypes.c_wchar * 512))


class SharedState:
    """A template makes this state before it forks the worker, whose fault could come before any message is sent."""

    def __init__(self) -> None:
        self._fields = _Fields.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Fields)))

    def count_run(self) -> None:
        self._fields.runs += 1

    @property
    def runs(self) -> int:
        """Return how many Run orders the worker has begun."""
        return int(self._fields.runs)

    @property
    def edge(self) -> str:
        """Return where the present launch has a guard page, or an empty text."""
        return str(self._fields.edge)

    @edge.setter
    def edge(self, name: str) -> None:
        self._fields.edge = name
