"""This file helps to start a pool's programs, to watch them, and to tell how they ended.

It also has what must stay usable in a forked child: a lock, a cached attribute, and the garbage collector's threshold.
"""

import contextlib
import ctypes
import gc
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

import msgspec

from tunepool.protocol.startup import Startup
from tunepool.runtime.host import env

POLL_SECONDS = 0.1
LOG_FORMAT = "%(asctime)s tunepool: %(message)s"
# A worker that exits with this status has hit a bug of tunepool's own, which says nothing about a config.
INTERNAL_ERROR = 70
FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)
# A process counts as frozen after this long. Pausing or resuming all of a job's processes takes less.
FROZEN_SECONDS = 8
LONGEST_GAP = 1.0  # seconds; see ConditionTimer

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Some builds of Python, such as conda's, lack the functions for these system calls.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
# This is the collector's third threshold while full collections are put off. It is finite, since another thread may
# save it and set it again later.
_RAISED_THRESHOLD = 4999
_MOST_NEW_OBJECTS = 10_000  # with a higher first threshold, a program has few collections of any kind
_Value = TypeVar("_Value")
_Startup = TypeVar("_Startup", bound=Startup)

_programs_threshold = _RAISED_THRESHOLD
_putting_off = threading.Lock()


def command_of(startup: Startup) -> list[str]:
    """Return the command line that starts one of a pool's programs."""
    return [sys.executable, "-m", startup.module]


def environment_of(startup: Startup) -> dict[str, str]:
    """Return the variables with which to start one of a pool's programs. They include its startup settings."""
    return env.for_program(json.dumps(msgspec.to_builtins(startup)), import_path())


def take_startup(kind: type[_Startup]) -> _Startup:
    """Return this program's startup settings, and hide them from the program's children."""
    return msgspec.convert(json.loads(env.take_startup()), kind)


def import_path() -> tuple[str, ...]:
    """Return this process's `sys.path`, in a form that holds in any working folder."""
    return tuple(os.path.abspath(entry) for entry in sys.path)


class Lifetime:
    """A Lifetime tells a program's loop when to end: on SIGTERM or SIGINT, or once its owner process is gone.

    It watches the parent's pid. PR_SET_PDEATHSIG would fire when the starting *thread* ends, and a pipe would be kept
    open by the owner's forks.
    """

    def __init__(self, owner: int | None) -> None:
        self._owner = owner
        self._signals = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._count_signal)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored SIGCHLD is inherited, and loses exit statuses
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    @property
    def orphaned(self) -> bool:
        """Return whether the program had an owner, which is gone."""
        return self._owner not in (None, os.getppid())

    @property
    def over(self) -> bool:
        """Return whether the program should end."""
        return self._signals > 0 or self.orphaned

    @property
    def urgent(self) -> bool:
        """Return whether the program should end without finishing its current work."""
        return self._signals > 1 or self.orphaned

    def wakeup_descriptor(self) -> int:
        """Return a descriptor that stays readable once a signal has come, for a loop that is to end at once then."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        return reader

    def _count_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals += 1


def _prctl(option: int, value: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    unused = ctypes.c_ulong(0)
    if libc.prctl(option, ctypes.c_ulong(value), unused, unused, unused):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent ends. The parent must have forked from its main thread."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def is_stopped(pid: int) -> bool:
    """Return whether a signal or a debugger has stopped the process."""
    try:
        description = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):  # it has just been reaped
        return False
    after_name = description.rpartition(b") ")[2]
    return after_name.startswith((b"T", b"t"))


def kill_unless_ended(pid: int, has_ended: Callable[[], bool]) -> None:
    """Kill a process that is not a child of this one, and never another that has taken over its pid.

    `has_ended` must know of that process's end by other means than its pid. This raises OSError before Linux 5.3.
    """
    with contextlib.suppress(ProcessLookupError):
        pidfd = _system_call(_PIDFD_OPEN, pid, 0)
        try:
            if not has_ended():  # so it still had the pid when the pidfd was opened
                _system_call(_PIDFD_SEND_SIGNAL, pidfd, signal.SIGKILL, 0, 0)
        finally:
            os.close(pidfd)


def _system_call(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def is_crash(returncode: int) -> bool:
    """Return whether a process was ended by the code that it ran, and not from outside or by a bug of tunepool's."""
    if returncode >= 0:
        return returncode != INTERNAL_ERROR
    return -returncode in FAULT_SIGNALS


def describe_exit(returncode: int) -> str:
    """Return how a process ended, such as "died of SIGSEGV (Segmentation fault)"."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    number = -returncode
    try:
        name = signal.Signals(number).name
    except ValueError:
        name = f"signal {number}"
    return f"died of {name} ({signal.strsignal(number)})"


def watch_for_pauses() -> None:
    """Keep SIGCONT pending for `was_paused`. Call it before any thread starts. The signal still resumes the process."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])


def was_paused() -> bool:
    """Return whether this process has been stopped and resumed since the last call."""
    return signal.sigtimedwait([signal.SIGCONT], 0) is not None


class ConditionTimer:
    """A ConditionTimer measures for how long a condition has held, such as a process being stopped or silent.

    The gap between two calls counts for at most `LONGEST_GAP`, since the whole job may have been paused.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._looked_at = time.monotonic()

    def seconds(self, holds: bool) -> float:
        """Note whether the condition holds now, and return for how long it has held without a break."""
        now = time.monotonic()
        gap = min(now - self._looked_at, LONGEST_GAP)
        self._looked_at = now
        self._seconds = self._seconds + gap if holds else 0
        return self._seconds


class ForkSafeLock:
    """A ForkSafeLock is a reentrant lock between threads, which a forked child always finds unlocked."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._by_process[os.getpid()].release()


class cached_attribute(Generic[_Value]):
    """This decorator is `functools.cached_property` without its lock.

    Before Python 3.12 all instances of a class share that lock. One thread that waits for the GPU inside the property
    would stall every other thread's search, and a child that is forked meanwhile would hang.
    """

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@contextlib.contextmanager
def full_collections_put_off() -> Iterator[None]:
    """Have a full garbage collection that falls due within the block run at its end. Younger collections go on.

    With torch imported, one takes 0.1 s or more. The collector is the program's, so none is added or dropped.
    """
    global _programs_threshold
    young, middle, _ = gc.get_threshold()
    if young > _MOST_NEW_OBJECTS or not _putting_off.acquire(blocking=False):
        yield
        return
    try:
        _restore_threshold()  # another thread may have saved the raised one, and set it again since the last block
        *_, _programs_threshold = gc.get_threshold()
        gc.set_threshold(young, middle, max(_programs_threshold, _RAISED_THRESHOLD))
        yield
    finally:
        _restore_threshold()
        _putting_off.release()
    # Python asks whether a collection is due only after so many new objects.
    new_objects = [set[None]() for _ in range(young + 1)]
    del new_objects


def _restore_threshold() -> None:
    """Put the program's threshold back, unless it has set another meanwhile."""
    young, middle, old = gc.get_threshold()
    if old == _RAISED_THRESHOLD:
        gc.set_threshold(young, middle, _programs_threshold)


os.register_at_fork(after_in_child=_restore_threshold)
