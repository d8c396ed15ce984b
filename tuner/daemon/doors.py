"""The addresses that a daemon listens on, and who may come in."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import zmq

from tunepool.coordinator.listener import Listener
from tunepool.protocol import endpoints
from tunepool.protocol.endpoints import KeyPair, public_keys_in
from tunepool.runtime.host.files import Lock

logger = logging.getLogger(__name__)


@dataclass
class Guard:
    """Of TCP."""

    keys: KeyPair
    folder: Path | None  # it is read for each connection, so that a key is added or removed without a restart
    own_nodes: set[str] = field(default_factory=set)  # the public keys of those that the daemon starts
    _complaints: set[str] = field(default_factory=set)

    def allows(self, key: str) -> bool:
        return key in self.own_nodes or key in self.listed()

    def listed(self) -> set[str]:
        return set() if self.folder is None else public_keys_in(self.folder, self._complain)

    def _complain(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            logger.error("%s", text)


class Doors:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._claims: dict[str, Lock] = {}  # by the address of a Unix socket

    def open(self, address: str, guard: Guard | None = None) -> str:
        """Return the address, with the port that it has got."""
        try:
            if endpoints.is_tcp(address):
                assert guard is not None
                return self._listener.bind_tcp(address, guard.keys, guard.allows)
            self._claim(address)
            self._listener.bind(address)
            return address
        except (OSError, zmq.ZMQError) as error:
            raise OSError(f"cannot listen on {address}: {error}") from error

    def tend(self) -> None:
        """The temporary folder may be swept under a running daemon."""
        for address in [address for address in self._claims if not endpoints.socket_path(address).exists()]:
            logger.warning("%s has been removed, and is made again", address)
            self._claims.pop(address).abandon()
            try:
                self.open(address)
            except OSError as error:
                logger.error("%s", error)

    def close(self) -> None:
        for address, lock in self._claims.items():
            endpoints.socket_path(address).unlink(missing_ok=True)
            lock.release()

    def _claim(self, address: str) -> None:
        """ZeroMQ would take a path away from a live daemon, or from any other file."""
        path = endpoints.socket_path(address)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        endpoints.require_private_folder(address)
        if path.exists() and not path.is_socket():
            raise OSError("a file is there that is no socket")
        lock = Lock(path.with_name(f"{path.name}.lock"))
        if not lock.acquire(wait=False):
            raise OSError("another daemon is listening there")
        self._claims[address] = lock
