"""A pool of this process's own."""

from collections.abc import Iterable
from pathlib import Path

from tunepool.client import devices as inventory
from tunepool.client.daemon import Daemon
from tunepool.client.forks import ForkSafeLock
from tunepool.client.venue import Venue
from tunepool.protocol import cuda, settings
from tunepool.protocol.errors import BadState


class Embedded:
    def __init__(self, names: str | Iterable[object] | None, home: Path) -> None:
        self._follows_caller = names is None
        if names is not None:
            self._devices = inventory.resolve(names)
        else:
            self._devices = (() if settings.interpreting() else inventory.gpus()) or (inventory.cpu(0),)
        self._home = home
        self._lock = ForkSafeLock()
        self._closed = False
        self._daemon: Daemon | None = None

    def start(self) -> Daemon:
        """Unless it is running."""
        with self._lock:
            if self._closed:
                raise BadState("this pool is closed")
            if self._daemon is None or not self._daemon.is_ours or self._daemon.trouble() is not None:
                if any(device.target is not None for device in self._devices):
                    cuda.warn_if_under_mps()
                self._daemon = Daemon(self._devices, self._home, self._daemon)
            return self._daemon

    def venue(self, model: str | None) -> Venue:
        devices = self._devices
        if self._follows_caller and (current := inventory.current_gpu()) in devices:
            if model is None or model.lower() in current.model.lower():
                devices = (current,)
            else:
                devices = inventory.of_one_model(devices, model)[:1]
        return Venue(self.start, inventory.of_one_model(devices, model), self._home)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._daemon is not None:
            self._daemon.close()
