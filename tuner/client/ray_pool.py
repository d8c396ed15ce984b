"""A pool of this process's own whose nodes Ray places. Its daemon is a child, so Ray is never imported here."""

import time
from pathlib import Path

from tunepool.client.daemon import Children
from tunepool.client.forks import ForkSafeLock
from tunepool.client.ray_request import RayPoolStartup, RayRequest
from tunepool.client.remote import Remote
from tunepool.protocol.errors import BadState
from tunepool.protocol.jobs import Device
from tunepool.protocol.lifetime import POLL_SECONDS
from tunepool.protocol.routes import Route
from tunepool.protocol.transport import Connection, Disconnected

_ROLE = "daemon"


class RayPool(Remote):
    def __init__(self, request: RayRequest, home: Path) -> None:
        self._request, self._lock = request, ForkSafeLock()
        self._child = Children()
        super().__init__(Route(self._child.address), home)
        self._launch()

    def connect(self, name: str) -> Connection:
        """It waits for a daemon that is starting, which gives up on Ray by itself."""
        give_up_at = time.monotonic() + self._patience
        while True:
            with self._lock:
                if self._child.is_ours:  # a fork shares its parent's daemon, since that holds the GPUs
                    self._revive()
            try:
                connection = Connection(self._route, name)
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

    def _launch(self) -> None:
        self._route, self._has_answered = Route(self._child.address), False
        self._child.start(
            {_ROLE: RayPoolStartup(self._child.owner, self._route.address, str(self._home), self._request)}
        )

    def _revive(self) -> None:
        """A daemon that was killed is replaced at once. One that failed is reported, and replaced when next needed."""
        if self.closed:
            raise BadState("this pool is closed")
        if self._child.closed:
            self._child = Children()
            self._launch()
        elif (trouble := self._child.trouble()) is not None:
            self._child.close()
            if self._child.has_failed or not self._has_answered:
                raise RuntimeError(trouble)
            self._revive()

    def _device(self, model: str | None) -> Device:
        try:
            return super()._device(model)
        except RuntimeError as error:  # only the daemon's log says why no node has come
            raise RuntimeError(f"{error}\n{self._child.last_words(_ROLE)}".strip()) from None
