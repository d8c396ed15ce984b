"""Pools, and which one a search uses."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tunepool.client import devices as inventory
from tunepool.client.daemon import Daemon
from tunepool.protocol import settings
from tunepool.protocol.jobs import Device

_lock = threading.RLock()
# Not per thread: a kernel may first be reached on one of autograd's.
_entered: list["Pool"] = []
_defaults: dict[tuple[str | None, Path, bool], "Pool"] = {}


@dataclass(frozen=True)
class Venue:
    """Where one search runs."""

    daemon: Callable[[], Daemon]  # starts one, unless one is running
    devices: tuple[Device, ...]  # all of one model
    home: Path


class Pool:
    """Worker processes for a set of devices. Inside a `with` block it is the default pool.

    `devices` is "all", or a list of "cuda:<n>", GPU UUIDs and "cpu". Without it, each search runs on the
    caller's current GPU, or on one cpu device where there is none.
    """

    _starts_at_once = True

    def __init__(self, devices: str | Iterable[object] | None = None) -> None:
        if settings.in_worker():
            raise RuntimeError("code that is being tuned cannot start a search or a pool of its own")
        names = settings.devices() if devices is None else devices
        self._follows_caller = names is None
        if names is not None:
            self._devices = inventory.resolve(names)
        else:
            self._devices = (() if settings.interpreting() else inventory.gpus()) or (inventory.cpu(0),)
        self._home = settings.home()
        self._closed = False
        self._daemon = Daemon(self._devices, self._home) if self._starts_at_once else None

    def __enter__(self) -> "Pool":
        _entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.remove(self)
        self.close()

    def close(self) -> None:
        """End the pool's processes. They also end when this process does."""
        with _lock:
            self._closed = True
        if self._daemon is not None:
            self._daemon.close()

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("this pool is closed")

    def _venue(self, model: str | None) -> Venue:
        self._require_open()
        devices = self._devices
        if self._follows_caller and (current := inventory.current_gpu()) in devices:
            if model is None or model.lower() in current.model.lower():
                devices = (current,)
            else:
                devices = inventory.of_one_model(devices, model)[:1]
        return Venue(self._running_daemon, inventory.of_one_model(devices, model), self._home)

    def _running_daemon(self) -> Daemon:
        with _lock:
            self._require_open()
            if self._daemon is None or not self._daemon.is_ours or self._daemon.trouble() is not None:
                self._daemon = Daemon(self._devices, self._home, self._daemon)
            return self._daemon


class _DefaultPool(Pool):
    _starts_at_once = False  # the store may have every answer


def current_home() -> Path:
    """That of a search which names no pool."""
    return _entered[-1]._home if _entered else settings.home()


def venue_for(pool: Pool | None, model: str | None) -> Venue:
    """Choose the pool and its devices."""
    with _lock:
        if pool is None and _entered:
            pool = _entered[-1]
        elif pool is None:
            key = settings.devices(), settings.home(), settings.interpreting()
            if key not in _defaults:
                _defaults[key] = _DefaultPool()
            pool = _defaults[key]
    return pool._venue(model)


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)
