"""When a pool's programs end, and what their ends mean."""

import ctypes
import os
import signal
from types import FrameType

POLL_SECONDS = 0.1
LOG_FORMAT = "%(asctime)s tunepool: %(message)s"
# A worker that exits with this status hit a fault of tunepool's own, which is no verdict on a config.
INTERNAL_ERROR = 70
FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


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
