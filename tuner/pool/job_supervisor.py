"""This program supervises the private pool that the processes of one `tunepool run` command share on one host.

A process is a *member* for as long as it is connected to the supervisor's socket, so its death is seen at once. A
member sends `REQUEST` before each search, and gets `PoolReport`s. The supervisor ends with the last member.
"""

import contextlib
import json
import os
import select
import socket
import struct
import sys
import tempfile
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tunepool.pool.local import PrivatePoolProcesses
from tunepool.protocol.startup import JobSupervisorStartup
from tunepool.runtime.host.processes import POLL_SECONDS, Lifetime, take_startup

REQUEST = b"?"
_CREDENTIALS = struct.Struct("iII")  # the pid, uid and gid of a socket's peer
_FRAMES_SHOWN = 3
_STDIN = 0
_STDERR = 2


@dataclass(frozen=True)
class PoolReport:
    """A PoolReport tells a member where the pool listens, or how the pool that it was using has died."""

    supervisor: int = field(default_factory=os.getpid)
    address: str | None = None
    trouble: str | None = None
    failure: str | None = None  # an error of the supervisor's own, with which it ends


def peer_is_this_user(connection: socket.socket) -> bool:
    """Return whether the other end belongs to this user. An abstract socket has no permissions, so both ends ask."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _pid, uid, _gid = _CREDENTIALS.unpack(credentials)
    return bool(uid == os.geteuid())


class JobSupervisor:
    """A JobSupervisor owns a pool's coordinator and node, and replaces them when a member needs them after a death."""

    def __init__(self, startup: JobSupervisorStartup, listener: socket.socket) -> None:
        self._startup = startup
        self._listener = listener
        self._members: dict[int, socket.socket] = {}  # by descriptor
        self._users: set[socket.socket] = set()  # the members that have been given the current pool's address
        self._leaving: list[socket.socket] = []  # former members, which wait for their connections to be closed
        self._pool: PrivatePoolProcesses | None = None
        self._poller = select.poll()
        self._poller.register(listener, select.POLLIN)
        listener.setblocking(False)

    def serve(self, lifetime: Lifetime) -> None:
        """Answer the members until none is left, or until a signal ends the lifetime. Then end the pool."""
        try:
            self._accept_members()  # the first has connected before it started this program
            while self._members and not lifetime.over:
                while self._leaving:  # the pool goes on, so they need not wait for its end
                    self._leaving.pop().close()
                ready = self._poller.poll(POLL_SECONDS * 1000)
                self._report_death()
                for descriptor, _ in ready:
                    if descriptor in self._members:
                        self._read(self._members[descriptor])
                self._accept_members()
        except Exception:  # nobody reads this program's output
            failure = f"the pool's supervisor has failed:\n{traceback.format_exc(limit=-_FRAMES_SHOWN)}".strip()
            for member in self._members.values():
                _send(member, PoolReport(failure=failure))
        finally:
            self._listener.close()  # a process that joins from now on starts another supervisor
            if self._pool is not None:
                self._pool.close()

    def _accept_members(self) -> None:
        while True:
            try:
                member, _ = self._listener.accept()
            except BlockingIOError:
                return
            if peer_is_this_user(member):
                self._members[member.fileno()] = member
                self._poller.register(member, select.POLLIN)
            else:
                member.close()

    def _read(self, member: socket.socket) -> None:
        try:
            request = member.recv(len(REQUEST))
        except ConnectionError:  # it has died with a report unread
            request = b""
        if request:
            _send(member, PoolReport(address=self._running_pool().address))
            self._users.add(member)
        else:
            self._remove(member)

    def _remove(self, member: socket.socket) -> None:
        self._poller.unregister(member)
        del self._members[member.fileno()]
        self._users.discard(member)
        self._leaving.append(member)

    def _running_pool(self) -> PrivatePoolProcesses:
        if self._pool is None or self._report_death():
            self._pool = PrivatePoolProcesses(self._startup.devices, Path(self._startup.home), predecessor=self._pool)
        return self._pool

    def _report_death(self) -> bool:
        """Return whether the pool has died. If so, tell each member that was using it how."""
        trouble = None if self._pool is None else self._pool.trouble()
        if trouble is None:
            return False
        while self._users:
            _send(self._users.pop(), PoolReport(trouble=trouble))
        return True


def _send(member: socket.socket, report: PoolReport) -> None:
    with contextlib.suppress(ConnectionError):  # its death is dealt with when its connection is next read
        member.send(json.dumps(asdict(report)).encode())


def main() -> None:
    """Detach from the member that has started this program, and serve on the socket that is the standard input."""
    startup = take_startup(JobSupervisorStartup)
    sys.path[:] = startup.path  # the pool's programs inherit it, and `-m` has added the working folder
    tempfile.tempdir = startup.temporary_folder
    # A launcher may pin each rank to a few cores, but the pool compiles for all ranks.
    os.sched_setaffinity(0, os.sched_getaffinity(0).union(startup.cores))
    supervisor = JobSupervisor(startup, socket.socket(fileno=_STDIN))
    if os.fork():  # a launcher may kill a rank with all its descendants
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)  # the member reads errors up to here
    supervisor.serve(Lifetime(owner=None))
    os._exit(0)  # the last member waits for this process's descriptors to be closed, which must come last


if __name__ == "__main__":
    main()
