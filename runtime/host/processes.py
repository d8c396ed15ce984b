"""Starting a pool's programs, watching them, and telling how they ended."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import TypeVar

import msgspec

from tunepool.protocol.startup import Startup
from tunepool.runtime.host import env

POLL_SECONDS = 0.1
LOG_FORMAT = "%(asctime)s tunepool: %(message)s"
# A worker that exits with this status hit a fault of tunepool's own, which is no verdict on a config.
INTERNAL_ERROR = 70
FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_Startup = TypeVar("_Startup", bound=Startup)


def command_of(startup: Startup) -> list[str]:
    """Return the command line that starts one of a pool's programs."""
    return [sys.executable, "-m", startup.module]


def environment_of(startup: Startup) -> dict[str, str]:
    """Return the variables with which to start that program. They hold what it is told."""
    return env.for_program(json.dumps(msgspec.to_builtins(startup)), import_path())


def take_startup(kind: type[_Startup]) -> _Startup:
    """Return what this program was told as it started, and hide it from the program's children."""
    return msgspec.convert(json.loads(env.take_startup()), kind)


def import_path() -> tuple[str, ...]:
    """Return this process's `sys.path`, in a form that holds in any working folder."""
    return tuple(os.path.abspath(entry) for entry in sys.path)


class Lifetime:
    """Tells a program's loop when to end: on SIGTERM or SIGINT, or once the process that owns it is gone.

    It watches the parent's pid. PR_SET_PDEATHSIG would fire when the starting *thread* ends, and a
    pipe would be kept open by the owner's forks.
    """

    def __init__(self, owner: int | None) -> None:
        self._owner = owner
        self._signals = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._terminate)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored SIGCHLD is inherited, and loses exit statuses
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    @property
    def orphaned(self) -> bool:
        return self._owner not in (None, os.getppid())

    @property
    def over(self) -> bool:
        return self._signals > 0 or self.orphaned

    @property
    def urgent(self) -> bool:
        """Whether to end without finishing the work in hand."""
        return self._signals > 1 or self.orphaned

    def _terminate(self, number: int, frame: FrameType | None) -> None:
        self._signals += 1


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *(ctypes.c_ulong(n) for n in (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int) -> None:
    """Only safe where the parent forks from its main thread."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def is_crash(returncode: int) -> bool:
    """Whether a process ended by its own code's doing, rather than from outside."""
    if returncode >= 0:
        return returncode != INTERNAL_ERROR
    return -returncode in FAULT_SIGNALS


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    name = next((each.name for each in signal.Signals if each == -returncode), f"signal {-returncode}")
    return f"died of {name} ({signal.strsignal(-returncode)})"


def watch_for_pauses() -> None:
    """Keep SIGCONT pending for `was_paused`, before any thread starts. The signal still resumes the process."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])


def was_paused() -> bool:
    """Return whether this process has been stopped and resumed since the last call."""
    return signal.sigtimedwait([signal.SIGCONT], 0) is not None


FROZEN_SECONDS = 8  # longer than it takes to pause or resume all of a job's processes
LONGEST_GAP = 1.0


class ConditionTimer:
    """A watch measures for how long a condition has held.

    A gap between two looks counts for at most `LONGEST_GAP`, since the watching process may have been paused too.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._looked_at = time.monotonic()

    def seconds(self, holds: bool) -> float:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._seconds = self._seconds + min(self._looked_at - before, LONGEST_GAP) if holds else 0
        return self._seconds


class ForkSafeLock:
    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._by_process[os.getpid()].release()
