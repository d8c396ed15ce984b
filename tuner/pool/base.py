"""Where one search runs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tunepool.protocol.transport import Connection
from tunepool.protocol.types import Device


class Coordinator(Protocol):
    """A coordinator, as its client knows it."""

    closed: bool

    def connect(self, name: str) -> Connection: ...

    def trouble(self) -> str | None:
        """How it has ended, if that is known other than from a connection."""


@dataclass(frozen=True)
class PoolHandle:
    daemon: Callable[[], Coordinator]  # starts one if need be, or waits for one that has such devices
    devices: tuple[Device, ...]  # all of one model
    home: Path
    shared: bool = False  # a daemon: it chooses among its devices of that model, and has a store of its own
