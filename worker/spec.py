"""A worker is given two things when it is forked: its WorkerSpec, and the state that it shares with its parent."""

import ctypes
import enum
import mmap
from dataclasses import dataclass

from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.types import Device


class WorkerKind(str, enum.Enum):
    """A worker's kind decides what it imports. A node has one fork server for each kind that it needs."""

    COMPILE = "compile"
    CPU = "cpu"
    GPU = "gpu"

    @classmethod
    def of(cls, device: Device | None) -> "WorkerKind":
        if device is None:
            return cls.COMPILE
        return cls.CPU if device.target is None else cls.GPU


@dataclass(frozen=True)
class WorkerSpec:
    """A WorkerSpec describes one worker. The node sends it to a fork server, which starts that worker."""

    name: str
    endpoint: Endpoint
    device: Device | None  # None for a compile worker
    visible_gpu: str
    locks: tuple[str, ...]  # the worker holds one of these files while it works
    scratch: str  # a folder that the worker may create, and that is removed when it ends
    growth_bytes: int  # a worker whose memory grows by more than this asks to be replaced


class _Fields(ctypes.Structure):
    """This is the layout of a SharedState in memory."""

    _fields_ = (("runs", ctypes.c_int64), ("edge", ctypes.c_wchar * 512))


class SharedState:
    """A SharedState holds a worker's progress in shared memory, where its fork server can read it after its death.

    Messages would not do, since a fault could end the worker before one is sent.
    """

    def __init__(self) -> None:
        self._fields = _Fields.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Fields)))

    def count_run(self) -> None:
        self._fields.runs += 1

    @property
    def runs(self) -> int:
        """Return how many Run requests the worker has begun."""
        return int(self._fields.runs)

    @property
    def edge(self) -> str:
        """Return where the present launch has a guard page, or an empty string."""
        return str(self._fields.edge)

    @edge.setter
    def edge(self, name: str) -> None:
        self._fields.edge = name
