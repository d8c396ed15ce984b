"""Doing one last thing when this process dies of a fault of its own.

Python's own handlers would run only after the faulting instruction has succeeded, and `faulthandler` cannot be given
back to a program that uses it. So this is a C handler, which passes the signal on to the one that it displaced.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tunepool.runtime.host.processes import FAULT_SIGNALS

_SA_SIGINFO = 4


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Info(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("number", "errno", "code", "padding", "sender"))


_libc = ctypes.PyDLL(None)  # keeps the GIL, so that no other thread gets to run in a dying process
_sigaction, _raise = _libc["sigaction"], _libc["raise"]
_lock = threading.Lock()
_last_acts: dict[int, Callable[[int], None]] = {}  # by thread
_displaced: dict[int, _Action] = {}


def _on_signal(number: int, info: Any, context: int) -> None:
    # The second time, a handler that has since displaced this one is passing it back.
    _sigaction(number, ctypes.byref(_displaced.pop(number, _Action())), None)
    was_sent = info.contents.code <= 0
    try:
        act = _last_acts.get(threading.get_ident())  # another thread's fault is its own
        if act is not None and not (was_sent and info.contents.sender != os.getpid()):
            act(number)
    finally:
        if was_sent or number == signal.SIGTRAP:  # any other comes again by itself
            _raise(number)


_handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Info), ctypes.c_void_p)(_on_signal)
_ours = _Action(handler=ctypes.cast(_handler, ctypes.c_void_p), flags=_SA_SIGINFO)


@contextmanager
def on_fault(act: Callable[[int], None]) -> Iterator[None]:
    """`act` gets the signal's number. The heap may be damaged by then, so it should allocate next to nothing."""
    thread = threading.get_ident()
    with _lock:
        outer = _last_acts.get(thread)
        _last_acts[thread] = act
        for number in FAULT_SIGNALS:
            if number not in _displaced:
                _sigaction(number, ctypes.byref(_ours), ctypes.byref(_displaced.setdefault(number, _Action())))
    try:
        yield
    finally:
        with _lock:
            _last_acts.pop(thread, None)
            if outer is not None:
                _last_acts[thread] = outer
            if not _last_acts:
                _withdraw()


def _withdraw() -> None:
    """Where another handler has come in on top, this one stays beneath it."""
    for number in list(_displaced):
        _sigaction(number, None, ctypes.byref(current := _Action()))
        if current.handler == _ours.handler:
            _sigaction(number, ctypes.byref(_displaced.pop(number)), None)


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _last_acts.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
