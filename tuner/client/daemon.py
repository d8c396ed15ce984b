"""A pool's processes, started as private children on a Unix socket."""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import psutil

from tunepool.protocol.folders import PrivateFolder
from tunepool.protocol.jobs import Device
from tunepool.protocol.lifetime import describe_exit
from tunepool.protocol.routes import Route, socket_path
from tunepool.protocol.startup import CoordinatorStartup, NodeStartup, Startup
from tunepool.protocol.transport import Connection
from tunepool.protocol.watch import FROZEN_SECONDS, Watch

_STOP_SECONDS = 30
_SILENT_SECONDS = 60  # longer than a coordinator waits for a locked store


class Children:
    """Programs that share a private folder, and end with this process."""

    def __init__(self) -> None:
        self.closed = False  # as against dead
        self._private = PrivateFolder()
        self.owner, self.folder = os.getpid(), self._private.path
        self.address = f"ipc://{self.folder}/socket"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._death: str | None = None
        self._frozen: defaultdict[str, Watch] = defaultdict(Watch)  # by role
        atexit.register(self.close)

    def start(self, programs: Mapping[str, Startup]) -> None:
        """By role."""
        for role, startup in programs.items():
            with Path(self.folder, f"{role}.log").open("wb") as log:
                self._processes[role] = subprocess.Popen(
                    startup.command,
                    cwd=self.folder,
                    env=startup.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the caller to deal with
                )

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which leaves its parent's pool alone."""
        return self.owner == os.getpid()

    @property
    def has_failed(self) -> bool:
        """Whether a program has been seen to end with an error of its own, as against a signal."""
        return any((process.returncode or 0) > 0 for process in self._processes.values())

    def trouble(self) -> str | None:
        """How the pool died, or None while it runs."""
        if self.closed:
            return "the pool was closed"
        self._death = self._death or self._diagnose()
        return self._death

    def _diagnose(self) -> str | None:
        if not os.path.isdir(self.folder):
            return f"the pool's temporary folder {self.folder} has been removed"
        for role, process in self._processes.items():
            if (returncode := process.poll()) is not None:
                return f"the pool's {role} {describe_exit(returncode)}\n{self.last_words(role)}".strip()
            if self._frozen[role].seconds(_is_stopped(process)) > FROZEN_SECONDS:
                return f"the pool's {role} has been frozen for {FROZEN_SECONDS} s"
        return None

    def last_words(self, role: str) -> str:
        with contextlib.suppress(FileNotFoundError):  # the temporary folder may have been swept
            return Path(self.folder, f"{role}.log").read_text(errors="replace")[-2000:]
        return ""

    def close(self) -> None:
        self.closed = True
        self._end()
        self._clean_up()

    def _end(self) -> None:
        processes = self._processes.values() if self.is_ours else ()
        for process in processes:
            process.terminate()
            process.send_signal(signal.SIGCONT)  # a frozen one would not act on the first
        for process in processes:
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _clean_up(self) -> None:
        atexit.unregister(self.close)
        self._private.close()


class Daemon(Children):
    """A coordinator and a node."""

    def __init__(self, devices: tuple[Device, ...], home: Path, predecessor: "Daemon | None" = None) -> None:
        super().__init__()
        self._route, self._handover = Route(self.address, private=True), f"{self.folder}/handover"
        self._touched_at: int | None = None
        self._silence = Watch()
        if predecessor is not None:
            predecessor._hand_over(self._handover)
        coordinator = CoordinatorStartup(self.owner, self.address, str(home), self._handover)
        self.start(
            {"coordinator": coordinator, "node": NodeStartup(self.owner, self._route, devices, folder=self.folder)}
        )

    def connect(self, name: str) -> Connection:
        return Connection(self._route, name)

    def _diagnose(self) -> str | None:
        before = self._touched_at
        with contextlib.suppress(FileNotFoundError):  # the coordinator is starting, or will end for that reason
            self._touched_at = socket_path(self.address).stat().st_mtime_ns
        if before is not None and self._silence.seconds(self._touched_at == before) > _SILENT_SECONDS:
            return f"the pool's coordinator has not run for {_SILENT_SECONDS} s"
        return super()._diagnose()

    def _hand_over(self, destination: str) -> None:
        if self.is_ours:
            self._processes["coordinator"].kill()  # at an orderly end it would forget what is in flight
            self._end()
            with contextlib.suppress(FileNotFoundError):  # it had nothing to leave
                shutil.move(self._handover, destination)
        self._clean_up()


def _is_stopped(process: "subprocess.Popen[bytes]") -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):  # another thread has just reaped it
        return psutil.Process(process.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
