"""Ray can place the nodes of a pool. That pool's daemon is a child process, so Ray is never imported here."""

import time
from collections.abc import Iterable
from pathlib import Path

from tunepool.pool.local import ProcessGroup, split_names
from tunepool.pool.remote import DaemonProvider
from tunepool.protocol import endpoints
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.errors import BadState
from tunepool.protocol.startup import RayPoolStartup, RayRequest
from tunepool.protocol.transport import Connection, Disconnected
from tunepool.protocol.types import Device
from tunepool.runtime.host.processes import POLL_SECONDS, ForkSafeLock

_ROLE = "daemon"


class RayProvider(DaemonProvider):
    """This provider runs a daemon of this process's own, whose nodes Ray places."""

    def __init__(self, request: RayRequest, home: Path) -> None:
        self._request = request
        self._lock = ForkSafeLock()
        self._child = ProcessGroup()
        super().__init__(Endpoint(self._child.address), home)
        self._start_daemon()

    def connect(self, name: str) -> Connection:
        """Return a new connection. Wait for a daemon that is starting, which gives up on Ray by itself."""
        give_up_at = time.monotonic() + self._patience
        while True:
            with self._lock:
                if self._child.is_ours:  # a fork shares its parent's daemon, since that holds the GPUs
                    self._restart_if_ended()
            try:
                connection = Connection(self._endpoint, name)
            except Disconnected:
                if not self._child.is_ours or time.monotonic() > give_up_at:
                    raise
                time.sleep(POLL_SECONDS)
            else:
                self._has_answered = True
                return connection

    def close(self) -> None:
        with self._lock:
            super().close()
        self._child.close()

    def _start_daemon(self) -> None:
        self._endpoint = Endpoint(self._child.address)
        self._has_answered = False
        self._child.start(
            {_ROLE: RayPoolStartup(self._child.owner, self._endpoint.address, str(self._home), self._request)}
        )

    def _restart_if_ended(self) -> None:
        """Replace a daemon that was killed. Report one that has failed, and replace it when it is next needed."""
        if self.closed:
            raise BadState("this pool is closed")
        if self._child.closed:
            self._child = ProcessGroup()
            self._start_daemon()
            return
        trouble = self._child.trouble()
        if trouble is not None:
            self._child.close()
            if self._child.has_failed or not self._has_answered:
                raise RuntimeError(trouble)
            self._restart_if_ended()

    def _wait_for_device(self, model: str | None) -> Device:
        try:
            return super()._wait_for_device(model)
        except RuntimeError as error:  # only the daemon's log says why no node has come
            raise RuntimeError(f"{error}\n{self._child.last_output(_ROLE)}".strip()) from None


def ray_request(address: object, devices: str | Iterable[object] | None) -> RayRequest:
    """Return what to ask of a Ray cluster. It is checked here, where Ray is not imported."""
    if not isinstance(address, str):
        raise TypeError(f"a Ray address must be a string, not {address!r}")
    if address != "auto":
        try:
            endpoints.check_address(f"tcp://{address}")
        except ValueError:
            raise ValueError(
                f"{address!r} is no Ray address for tunepool: on a host of the cluster, write 'auto' or the head's "
                "HOST:PORT"
            ) from None
    if devices is None or devices == "all":
        return RayRequest(address, None)
    if not isinstance(devices, Iterable):
        raise TypeError(f'devices must be "all" or a list such as ["cuda", "cuda"], not {devices!r}')
    names = tuple(split_names(devices))
    if not names:
        raise ValueError("the list of devices is empty")
    for name in names:
        if name not in ("cuda", "cpu"):
            raise ValueError(f"Ray chooses the devices, so write 'cuda' or 'cpu' once for each, not {name!r}")
    return RayRequest(address, names)
