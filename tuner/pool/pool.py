"""This module has the public `Pool` and `connect`, and decides which pool a search uses."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tunepool.pool import early
from tunepool.pool.base import PoolHandle, PoolProvider
from tunepool.pool.job import JobPoolProvider, leave_the_early_pool
from tunepool.pool.local import PrivatePoolProvider
from tunepool.pool.ray import RayProvider, ray_request
from tunepool.pool.remote import PATIENCE, DaemonProvider
from tunepool.protocol.endpoints import Endpoint, FilePath
from tunepool.protocol.errors import BadState
from tunepool.protocol.types import Problem
from tunepool.runtime.host import env
from tunepool.runtime.host.addresses import endpoint_for
from tunepool.runtime.host.processes import ForkSafeLock
from tunepool.runtime.validation import check_seconds

_lock = ForkSafeLock()
# This is not kept for each thread, since a kernel may first be reached on one of autograd's.
_entered: list["Pool"] = []
_defaults: dict[tuple[object, ...], "Pool"] = {}
_own_jobs: dict[tuple[int, frozenset[int]], str] = {}  # by the process and its cores


class Pool:
    """A pool is a coordinator with workers for a set of devices. Inside a `with` block it is the default pool.

    `devices` is "all", or a list of "cuda:<n>", GPU UUIDs and "cpu". Without it, each search runs on the
    caller's current GPU, or on one cpu device where there is none.

    With `ray_address`, "auto" or the head's "HOST:PORT", that Ray cluster places the workers. Then `devices` is
    what to ask it for: a list of "cuda" and "cpu", or by default every GPU that it has.
    """

    _provider: PoolProvider

    def __init__(self, devices: str | Iterable[object] | None = None, *, ray_address: str | None = None) -> None:
        self._begin()
        leave_the_early_pool()  # the program has chosen another
        devices = env.devices() if devices is None else devices
        if ray_address is None:
            self._provider = PrivatePoolProvider(devices, self._home)
        else:
            self._provider = RayProvider(ray_request(ray_address, devices), self._home)
        try:
            if not env.frozen():
                self._provider.start()
        except BaseException:  # Ctrl-C too: nobody could close it, and it would keep its devices
            self.close()
            raise

    def __enter__(self) -> "Pool":
        _entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.remove(self)
        self.close()

    def close(self) -> None:
        """End the pool's processes, as the end of this process would. A daemon's go on."""
        self._closed = True
        self._provider.close()

    def _begin(self) -> None:
        if env.in_worker():
            raise BadState("code that is being tuned cannot start a search or a pool of its own")
        self._home = env.home()
        self._closed = False


class _LazyPool(Pool):
    """A lazy pool starts nothing and asks nobody until it must, since the store may have every answer."""

    def __init__(self, endpoint: Endpoint | None, patience: float = PATIENCE) -> None:
        self._begin()
        job = env.job() or _own_job()
        if endpoint is not None:
            self._provider = DaemonProvider(endpoint, self._home, patience)
        elif job is not None:
            self._provider = JobPoolProvider(job, env.devices(), self._home)
        else:
            self._provider = PrivatePoolProvider(env.devices(), self._home)


def connect(
    address: str | None = None,
    *,
    key: FilePath | None = None,
    server_key: FilePath | None = None,
    patience: float = PATIENCE,
) -> Pool:
    """Return the pool of a running `tunepool serve`. Inside a `with` block it is the default pool.

    Args:
        address: "tcp://HOST:PORT" or "ipc:///PATH". By default TUNEPOOL_ADDRESS, or where `tunepool serve` listens.
        key: for TCP, the file of your secret key. By default TUNEPOOL_KEY.
        server_key: for TCP, the file of the coordinator's public key. By default TUNEPOOL_SERVER_KEY.
        patience: seconds to wait for a coordinator that has gone away, or that has no device yet.

    Raises:
        ConnectionError: nothing answers there, the key is not allowed, or the versions differ.
    """
    check_seconds("patience", patience)
    pool = _LazyPool(endpoint_for(address, key, server_key), float(patience))
    if not env.frozen():
        pool._provider.start()
    return pool


def current_home(pool: Pool | None = None) -> Path:
    """Return the folder of the store that a search uses in this pool, or else in the default one."""
    if pool is not None:
        return pool._home
    return _entered[-1]._home if _entered else env.home()


@contextmanager
def also_in_daemon(problems: Sequence[Problem], trial: str | None = None) -> Iterator[None]:
    """Clear these results from the default pool's daemon, if any, once the block has cleared them from this store."""
    workers = _default()._provider if problems and (_entered or env.address()) else None
    if isinstance(workers, DaemonProvider):
        try:
            workers.start()
        except ConnectionError as error:
            hint = "Nothing is cleared. Unset TUNEPOOL_ADDRESS to clear only this store."
            raise ConnectionError(f"{error}\n{hint}") from error
    yield  # clearing them here waits for any search of them
    if isinstance(workers, DaemonProvider):
        workers.forget(problems, trial)


def expect_a_search(source: str) -> None:
    """Start the default pool now if the kernel with this source is new or edited, and so is likely to be searched."""
    if early.is_worthwhile(None, source):
        start_early()


def start_early() -> None:
    """Start the default pool now, unless the program has opened a pool or has begun to search."""
    if not _entered and not _defaults:
        # A job's pool is not among the process's children, for all of which the program may wait.
        early.start(env.job() or _own_jobs.setdefault(_this_process(), uuid.uuid4().hex))


def _own_job() -> str | None:
    """Return the id of the job that this process has made for an early start, if it has made one.

    A process that has forked or been pinned to other cores since then gets None, and leaves that job's pool.
    """
    job = _own_jobs.get(_this_process())
    if _own_jobs and job is None:
        leave_the_early_pool()
    return job


def _this_process() -> tuple[int, frozenset[int]]:
    return os.getpid(), frozenset(os.sched_getaffinity(0))


def handle_for(pool: Pool | None, model: str | None) -> PoolHandle:
    """Return where a search runs: in this pool or else the default one, on its devices of that model."""
    pool = _default() if pool is None else pool
    if pool._closed:
        raise BadState("this pool is closed")
    return pool._provider.handle(model)


def _default() -> Pool:
    with _lock:
        if _entered:
            return _entered[-1]
        daemon = env.address(), env.key(), env.server_key()
        key = *daemon, env.devices(), env.home(), env.interpreting()
        if key not in _defaults:
            _defaults[key] = _LazyPool(None if env.address() is None else endpoint_for(None))
        return _defaults[key]
