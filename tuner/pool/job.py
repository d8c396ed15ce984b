"""Under `tunepool run`, the processes of the command on one host share their default pool. This is a process's side.

They find each other at an abstract Unix socket, on which `job_supervisor.py` listens. Such a socket has no file that a
cleaner could remove or a kill could leave behind, and only one process can bind it, which then starts the supervisor.
"""

import atexit
import contextlib
import errno
import json
import multiprocessing.util
import os
import re
import resource
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from tunepool.pool.base import WAS_CLOSED
from tunepool.pool.job_supervisor import REQUEST, PoolReport, peer_is_this_user
from tunepool.pool.local import SILENT_SECONDS, PrivatePoolProvider, connect_to_private_pool
from tunepool.protocol.startup import JobSupervisorStartup
from tunepool.protocol.types import Device, digest
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import (
    FROZEN_SECONDS,
    POLL_SECONDS,
    ConditionTimer,
    ForkSafeLock,
    command_of,
    describe_exit,
    environment_of,
    import_path,
    is_stopped,
    kill_unless_ended,
)

if TYPE_CHECKING:
    from tunepool.protocol.transport import Connection

_JOIN_ATTEMPTS = 10  # a supervisor may be just ending, or be killed with the process that is starting it
_RETRY_SECONDS = 0.01
_REPORT_BYTES = 1 << 16
# Workers import these packages before they take over a client's import path.
_PRELOADED_PACKAGES = ("tunepool", "torch", "triton", "numpy", "cloudpickle")
# Workers inherit these limits, under which a config can fail that would otherwise run.
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE, resource.RLIMIT_STACK)
# This runs the command that follows it as an orphan. Without `site`, Python starts in a few milliseconds.
_DETACHED = (sys.executable, "-I", "-S", "-c", "import os, sys; os.fork() or os.execv(sys.argv[1], sys.argv[1:])")

_sockets: "weakref.WeakSet[JobSocket]" = weakref.WeakSet()
_joined_early: list["Membership"] = []


class JobPoolProvider(PrivatePoolProvider):
    """This provider joins the job's pool when a search first needs it, and starts that pool if nobody has."""

    def __init__(self, job: str, names: str | None, home: Path) -> None:
        super().__init__(names, home)
        self._job = job
        self._membership: Membership | None = None

    def close(self) -> None:
        super().close()
        if self._membership is not None:
            self._membership.leave()

    def _running_pool(self) -> "SharedPool":
        for _ in range(_JOIN_ATTEMPTS):
            if self._membership is None or not self._membership.is_open:
                self._membership = _join(self._job, self._devices, self._home, _start_supervisor)
            pool = self._membership.ask_for_pool()
            if pool is not None:
                leave_the_early_pool()  # it ends now, unless it is this one
                return pool
        raise ConnectionError(f"the pool's supervisor has ended {_JOIN_ATTEMPTS} times without an answer")


def join_early(job: str, devices: tuple[Device, ...], home: Path) -> None:
    """Start the job's pool, or keep it running, until this process's first search joins it or the process ends.

    This waits for nothing. If the supervisor fails, the first search starts another, and reports that one's error.
    """
    membership = _join(job, devices, home, _start_supervisor_in_the_background)
    membership.send_request()
    _joined_early.append(membership)


def leave_the_early_pool() -> None:
    """Stop keeping the pool of `join_early` running."""
    while _joined_early:
        _joined_early.pop().leave()


def _join(
    job: str, devices: tuple[Device, ...], home: Path, start: Callable[[JobSupervisorStartup, socket.socket], None]
) -> "Membership":
    def start_supervisor(listener: socket.socket) -> None:
        start(JobSupervisorStartup(devices, str(home), _cores_of(job), import_path(), tempfile.gettempdir()), listener)

    return Membership(_connect(_socket_name(job, home), start_supervisor))


def _start_supervisor(startup: JobSupervisorStartup, listener: socket.socket) -> None:
    """Start the supervisor, and wait until it has detached itself from this process."""
    started = _run_on_socket(command_of(startup), startup, listener, stderr=subprocess.PIPE)
    if started.returncode != 0:
        output = started.stderr.decode(errors="replace")
        raise ConnectionError(f"the pool's supervisor {describe_exit(started.returncode)}\n{output}".strip())


def _start_supervisor_in_the_background(startup: JobSupervisorStartup, listener: socket.socket) -> None:
    _run_on_socket([*_DETACHED, *command_of(startup)], startup, listener, stderr=subprocess.DEVNULL)


def _run_on_socket(
    command: list[str], startup: JobSupervisorStartup, listener: socket.socket, stderr: int
) -> subprocess.CompletedProcess[bytes]:
    """Run a command that starts the supervisor, with the listening socket for its standard input."""
    return subprocess.run(
        command,
        cwd="/",
        env=environment_of(startup),
        stdin=listener.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        start_new_session=True,  # signals to this process's group are not for the other members' pool
    )


class SharedPool:
    """A SharedPool is one coordinator of the job's pool, as a member knows it."""

    def __init__(self, membership: "Membership", address: str) -> None:
        self.closed = False
        self.address = address
        self.death: str | None = None
        self._membership = membership

    def connect(self, name: str) -> "Connection":
        return connect_to_private_pool(self.address, name)

    def trouble(self) -> str | None:
        """Return how the pool died, or None while it runs."""
        self._membership.read_reports()
        return self.death


class Membership:
    """A Membership is a process's connection to the supervisor. The job's pool lasts as long as any is open."""

    def __init__(self, connection: "JobSocket") -> None:
        self._connection = connection
        self._lock = ForkSafeLock()
        self._pool: SharedPool | None = None
        self._is_answered = False
        self._failure: str | None = None  # the error with which the supervisor has ended
        self._supervisor: int | None = None  # its pid, once it has answered
        self._frozen = ConditionTimer()
        atexit.register(self.leave)
        # A process that multiprocessing has forked runs these finalizers in place of atexit's.
        multiprocessing.util.Finalize(None, self._leave_unless_threads_run, exitpriority=0)

    @property
    def is_open(self) -> bool:
        """Return False once this process has left or the supervisor is gone, and in a forked child."""
        return self._connection.is_open

    def ask_for_pool(self) -> SharedPool | None:
        """Return the running pool, or None if the supervisor is gone. The supervisor replaces a pool that has died."""
        with self._lock:
            self.read_reports()
            self.send_request()
            if not self._wait_until(lambda: self._is_answered):
                raise ConnectionError(f"the pool's supervisor has not answered for {SILENT_SECONDS} s")
            if self._failure is not None:
                raise ConnectionError(self._failure)
            return self._pool if self.is_open else None

    def send_request(self) -> None:
        """Ask the supervisor for a running pool, without waiting for its answer."""
        self._is_answered = False
        if self.is_open:
            with contextlib.suppress(ConnectionError):  # the next read finds that it is gone
                self._connection.send(REQUEST, socket.MSG_NOSIGNAL)

    def read_reports(self) -> None:
        """Take in what the supervisor has sent, and notice if it has ended or is frozen."""
        with self._lock:
            while self.is_open and self._has_event(select.POLLIN):
                self._read_report()
            if not self.is_open or self._supervisor is None:
                return
            if self._frozen.seconds(is_stopped(self._supervisor)) > FROZEN_SECONDS:
                self._kill_frozen(self._supervisor)

    def leave(self) -> None:
        """Leave the pool. If this is its last member, wait until its processes and files are gone."""
        with self._lock:
            if not self.is_open:
                return
            if self._pool is not None:
                self._pool.closed = True
                self._pool.death = WAS_CLOSED
            self._connection.shutdown(socket.SHUT_WR)
            self._wait_until(lambda: False)
            self._close(WAS_CLOSED)

    def _kill_frozen(self, supervisor: int) -> None:
        """Kill the supervisor, which holds the socket's name that its successor needs."""
        ending = f"the pool's supervisor has been frozen for {FROZEN_SECONDS} s"
        try:
            kill_unless_ended(supervisor, has_ended=lambda: self._has_event(select.POLLHUP))
        except OSError as error:
            ending += f", and its process {supervisor} cannot be killed: {error}"
        self._close(ending)

    def _leave_unless_threads_run(self) -> None:
        """Leave the pool, unless a thread that the process still waits for may be searching in it."""
        if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
            self.leave()

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Read reports until the condition holds or the connection ends. Return False if that takes too long."""
        waiting = ConditionTimer()
        while self.is_open and not condition():
            if waiting.seconds(True) > SILENT_SECONDS:
                return False
            self._has_event(select.POLLIN, POLL_SECONDS)
            self.read_reports()
        return True

    def _has_event(self, event: int, within_seconds: float = 0) -> bool:
        poller = select.poll()  # `select` fails on descriptors from 1024 up
        poller.register(self._connection, event)
        return bool(poller.poll(within_seconds * 1000))

    def _read_report(self) -> None:
        try:
            received = self._connection.recv(_REPORT_BYTES)
        except ConnectionError:  # it has ended with a request unread
            received = b""
        if not received:
            self._close("the pool's supervisor has ended")
            return
        report = PoolReport(**json.loads(received))
        self._supervisor = report.supervisor
        if report.failure is not None:
            self._failure = report.failure
            self._close(report.failure)
        elif report.address is not None:
            self._is_answered = True
            if self._pool is None or self._pool.address != report.address:
                self._pool = SharedPool(self, report.address)
        elif self._pool is not None and self._pool.death is None:
            self._pool.death = report.trouble

    def _close(self, ending: str) -> None:
        if self._pool is not None:
            self._pool.death = self._pool.death or ending
        self._connection.close()
        atexit.unregister(self.leave)


class JobSocket(socket.socket):
    """A JobSocket is a Unix socket that keeps messages apart, and that a forked child does not inherit."""

    def __init__(self) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._file = os.fstat(self.fileno())
        _sockets.add(self)
        self.setblocking(True)  # the program may have set a default timeout

    @property
    def is_open(self) -> bool:
        """Return whether the socket is open. A program may close all descriptors, and use this one's number again."""
        with contextlib.suppress(OSError):  # the descriptor is closed
            if os.path.samestat(os.fstat(self.fileno()), self._file):
                return True
        self.detach()
        return False

    def close(self) -> None:
        if self.is_open:
            super().close()


def _cores_of(job: str) -> tuple[int, ...]:
    """Return the cores of the job's first process on this host. A launcher may pin each rank to a few of them."""
    if job != env.job():  # the job is this process alone
        return tuple(os.sched_getaffinity(0))
    process = psutil.Process()
    ancestors = [*reversed(process.parents()), process]
    for ancestor in ancestors:
        with contextlib.suppress(psutil.Error):  # it is another user's, or has just ended
            if env.job(ancestor.environ()) == job:
                return tuple(ancestor.cpu_affinity())
    return tuple(os.sched_getaffinity(os.getppid()))  # the job's variable was set after its processes had started


def _socket_name(job: str, home: Path) -> str:
    """Return the name of the supervisor's socket. Processes get different names if one's pool would not do for another.

    A pool inherits its user, its Python, its view of files and processes, its cgroup, its limits and its umask.
    """
    specs = [PathFinder.find_spec(name) for name in _PRELOADED_PACKAGES]
    packages = [spec and spec.origin for spec in specs]
    namespaces = [os.readlink(path) for kind in ("mnt", "pid") for path in Path("/proc/self/ns").glob(kind)]
    cgroups = [path.read_bytes() for path in Path("/proc/self").glob("cgroup")]
    limits = [resource.getrlimit(kind) for kind in _LIMITS]
    umask = re.findall(rb"^Umask:.*", Path("/proc/self/status").read_bytes(), re.MULTILINE)  # `os.umask` would set it
    python = sys.executable, packages, env.interpreting(), sorted(env.read_at_start().items())
    identity = job, os.geteuid(), str(home), python, namespaces, cgroups, limits, umask
    return f"\0tunepool-job-{digest(ascii(identity))}"


def _connect(name: str, start_supervisor: Callable[[socket.socket], None]) -> JobSocket:
    """Return a connection to the supervisor of that name. If there is none, start it on a socket that listens."""
    waiting = ConditionTimer()
    while waiting.seconds(True) < SILENT_SECONDS:
        with JobSocket() as listener, contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(JobSocket())
            is_first = _try_to_listen(listener, name)
            try:
                connection.connect(name)
            except ConnectionRefusedError:  # another process is about to listen there, or has just stopped
                time.sleep(_RETRY_SECONDS)
                continue
            if not peer_is_this_user(connection):
                raise PermissionError(f"another user listens on the socket of this job's pool, @{name[1:]}")
            if is_first:
                start_supervisor(listener)
            on_failure.pop_all()
            return connection
    raise ConnectionError(f"the socket of this job's pool, @{name[1:]}, is taken by a process that does not listen")


def _try_to_listen(listener: socket.socket, name: str) -> bool:
    try:
        listener.bind(name)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    listener.listen(socket.SOMAXCONN)
    return True


def _close_inherited_sockets() -> None:
    """Close a forked child's copies, so that a data loader does not keep the pool of a dead parent."""
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
