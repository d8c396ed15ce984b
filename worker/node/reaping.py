"""Making sure that nothing a worker started outlives it."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Container

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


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


def kill_group(leader: int) -> None:
    """Kill a child that has not been reaped, so that its id cannot be another's, and its process group."""
    os.kill(leader, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):  # it has not made its group yet
        os.killpg(leader, signal.SIGKILL)


def end_children(keep: Container[int] = ()) -> None:
    """Kill and reap this process's children, and then the orphans that they leave to it."""
    while doomed := [child.pid for child in psutil.Process().children() if child.pid not in keep]:
        for pid in doomed:
            os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            os.waitpid(pid, 0)
