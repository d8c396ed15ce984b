"""These functions make sure that nothing that a worker has started outlives it."""

import contextlib
import os
import signal
from collections.abc import Container

import psutil


def kill_group(leader: int) -> None:
    """Kill a child that has not been reaped, so that its id cannot be another's, and its process group."""
    os.kill(leader, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):  # it has not made its group yet
        os.killpg(leader, signal.SIGKILL)


def end_children(keep: Container[int] = ()) -> None:
    """Kill and reap this process's children, and then the orphans that they leave to it."""
    while children := [child.pid for child in psutil.Process().children() if child.pid not in keep]:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
