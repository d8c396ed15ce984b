"""A pool's processes: a coordinator and a node, started as private children on a Unix socket."""

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tunepool.protocol.jobs import Device
from tunepool.protocol.lifetime import describe_exit
from tunepool.protocol.startup import Startup

_PROGRAMS = {"coordinator": "tunepool.coordinator", "node": "tunepool.worker.node"}
_LONGEST_PARENT = 70  # a socket's path holds 107 bytes
_STOP_SECONDS = 30


def import_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(entry) for entry in sys.path)


class Daemon:
    def __init__(self, devices: tuple[Device, ...], home: Path, predecessor: "Daemon | None" = None) -> None:
        self.closed = False  # as against dead
        parent = tempfile.gettempdir()
        folder = tempfile.mkdtemp(
            prefix="tunepool-", dir=parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp"
        )
        self.startup = Startup(os.getpid(), folder, str(home), devices)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._death: str | None = None
        atexit.register(self.close)
        if predecessor is not None:
            predecessor._hand_over(self.startup.handover)
        for role, module in _PROGRAMS.items():
            with Path(folder, f"{role}.log").open("wb") as log:
                self._processes[role] = subprocess.Popen(
                    self.startup.command(module),
                    cwd=folder,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path())},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the caller to deal with
                )

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which leaves its parent's pool alone."""
        return self.startup.owner == os.getpid()

    def trouble(self) -> str | None:
        """How the pool died, or None while it runs."""
        if self.closed:
            return "the pool was closed"
        for role, process in self._processes.items():
            if (returncode := process.poll()) is not None and self._death is None:
                words = ""
                with contextlib.suppress(FileNotFoundError):  # the temporary folder may have been swept
                    words = Path(self.startup.folder, f"{role}.log").read_text(errors="replace")[-2000:]
                self._death = f"the pool's {role} {describe_exit(returncode)}\n{words}".strip()
        return self._death

    def close(self) -> None:
        self.closed = True
        self._end()
        self._clean_up()

    def _hand_over(self, destination: str) -> None:
        if self.is_ours:
            self._processes["coordinator"].kill()  # at an orderly end it would forget what is in flight
            self._end()
            with contextlib.suppress(FileNotFoundError):  # it had nothing to leave
                shutil.move(self.startup.handover, destination)
        self._clean_up()

    def _end(self) -> None:
        processes = self._processes.values() if self.is_ours else ()
        for process in processes:
            process.terminate()
        for process in processes:
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _clean_up(self) -> None:
        atexit.unregister(self.close)
        if self.is_ours:
            shutil.rmtree(self.startup.folder, ignore_errors=True)
