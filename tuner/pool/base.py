"""These interfaces are all that a search needs from a pool, wherever its processes run."""

import abc
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tunepool.protocol.types import Device, PoolKind

if TYPE_CHECKING:  # a job's first search waits while its supervisor imports this file
    from tunepool.protocol.transport import Connection

WAS_CLOSED = "the pool was closed"  # the trouble of a coordinator that its client has ended


class Coordinator(Protocol):
    """This is a running coordinator, as its client knows it."""

    closed: bool  # the client itself has ended the pool

    def connect(self, name: str) -> "Connection":
        """Return a new connection. Its name must never be used again."""

    def trouble(self) -> str | None:
        """Return how the coordinator has ended, if that is known other than from a connection."""


class PoolProvider(abc.ABC):
    """A provider supplies the processes behind a `Pool`: local children, a daemon's, or those that Ray places."""

    @abc.abstractmethod
    def start(self) -> object:
        """Start the processes, or make sure that they are there."""

    @abc.abstractmethod
    def handle(self, model: str | None) -> "PoolHandle":
        """Choose the devices of one search. Nothing is started, since the store may have its answer."""

    @abc.abstractmethod
    def coordinator_for(self, handle: "PoolHandle") -> Coordinator:
        """Return a coordinator that has the handle's devices. Start it or wait for it if need be."""

    def has_a_node_here(self) -> bool:
        """Return whether some of the pool's workers see this process's files. Call `coordinator_for` first."""
        return True

    @abc.abstractmethod
    def close(self) -> None:
        """End the processes that belong to this client."""


@dataclass(frozen=True)
class PoolHandle:
    """A pool handle says where one search runs, and where its results are stored."""

    provider: PoolProvider
    kind: PoolKind
    devices: tuple[Device, ...]  # all of one model; a daemon chooses among its own devices of that model
    home: Path
    is_confirmed: bool = True  # False until a daemon has been asked whether it has such a device
