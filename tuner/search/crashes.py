"""A config that faults in the caller's own process is recorded here, so that the next run avoids it."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tunepool.log import logger
from tunepool.protocol.types import SHORT_ID_LENGTH, Outcome, Status
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import FAULT_SIGNALS, describe_exit
from tunepool.store import journal
from tunepool.store.records import Change, EraseRecord, LaunchScope, Record, SaveRecord, StoredResults
from tunepool.store.store import ProblemStore
from tunepool.workloads.base import PreparedWorkload, TrialId

_STDERR = 2
_SA_SIGINFO = 4
_SECOND_TRY = Outcome(Status.ERROR, "faulted in the caller's own process, but on other inputs: it gets one more try")


class CrashRecorder:
    """A crash recorder watches launches in the caller's process, and marks a config bad in the store if it faults.

    The mark holds for every launch of the key, since a second try would cost the program again. The recorder keeps
    none of the caller's tensors alive.
    """

    def __init__(self, store: ProblemStore, on_gpu: bool, trial_ids: dict[int, TrialId]) -> None:
        self.store = store
        self.some_config_has_run = False  # a config has run well on them, so a fault is not their doing
        self.has_given_second_tries = False  # `review` has changed the store
        self._on_gpu = on_gpu
        self._trial_ids = trial_ids  # by position
        self._retried: set[str] = set()

    def review(self, prepared: PreparedWorkload) -> None:
        """Give one more try to each config that faulted on unproven inputs, if the inputs have changed since."""
        stored = self.store.load()
        records = stored.records
        self.note_second_tries(stored)
        signatures = {
            trial: record.check
            for (trial, launch), record in records.items()
            if launch == LaunchScope.IN_CALLER and record.check
        }
        if not signatures:
            return
        first_launched = env.first_launched_at()
        if first_launched is not None:  # a relaunch has mended nothing
            for trial, _ in self.store.load(first_launched).records:
                signatures.pop(trial, None)
        prepared.identify_all()
        for position, trial_id in self._trial_ids.items():
            faulted_on = signatures.get(trial_id.trial_hash)
            if faulted_on is not None and faulted_on != prepared.input_signature(position):
                self._allow_a_second_try(trial_id)

    def note_second_tries(self, stored: StoredResults) -> None:
        """Note which configs have had their second try, so that their next fault is final."""
        self._retried = {trial for trial, launch in stored.records if launch == LaunchScope.RETRIED}

    def may_blame_inputs(self, position: int) -> bool:
        """Return whether a fault of that config might be the inputs' doing, so that it could get a second try."""
        trial_id = self._trial_ids.get(position)
        return trial_id is not None and not self.some_config_has_run and trial_id.trial_hash not in self._retried

    @contextmanager
    def watching(self, position: int, input_signature: str) -> Iterator[None]:
        """Take any fault in the block for that config's doing. The fault still takes its course."""
        trial_id = self._trial_ids.get(position)
        if trial_id is None:
            yield
            return
        self._wait_for_stream()  # so that an earlier kernel's fault is not taken for this one's
        signature = input_signature if self.may_blame_inputs(position) else ""
        problem = self.store.problem
        notice = (
            f"{problem.name}: {trial_id.label} faulted in this process, and is marked bad for later runs. "
            f"`tunepool results clear {problem.id[:SHORT_ID_LENGTH]} "
            f"--trial {trial_id.trial_hash[:SHORT_ID_LENGTH]}` undoes that"
        )
        try:
            with _on_fatal_signal(self._signal_action(trial_id, signature, notice)):
                yield
                self._wait_for_stream()
        except Exception:
            fault = _kernel_fault() if self._on_gpu else None
            if fault is not None:
                verdict = self._verdict(trial_id, signature, str(fault), fault.status)
                self.report(verdict)
                if self.store.save(verdict):
                    logger.error("%s", notice)
            raise

    def report(self, change: Change) -> None:
        """Tell `tunepool run`, if it is listening. It stores the change before it launches the command again."""
        report = env.fault_report()
        if report is None:
            return
        try:
            journal.append_to(report, journal.line_of(change))
        except OSError as error:
            self.store.log_error(f"cannot report to `tunepool run`: {error}")

    def _allow_a_second_try(self, trial_id: TrialId) -> None:
        problem = self.store.problem
        self.store.save(
            EraseRecord(problem, trial_id.trial_hash, LaunchScope.IN_CALLER),
            # Without its timing, the config has to run in a worker first.
            EraseRecord(problem, trial_id.trial_hash, LaunchScope.ANY),
            SaveRecord(problem, Record(trial_id.trial_hash, LaunchScope.RETRIED, trial_id.label, _SECOND_TRY)),
        )
        self._retried.add(trial_id.trial_hash)
        self.has_given_second_tries = True

    def _verdict(self, trial_id: TrialId, signature: str, cause: str, status: Status = Status.CRASHED) -> SaveRecord:
        outcome = Outcome(status, f"faulted in the caller's own process: {cause}")
        deadline = sys.float_info.max if status is Status.TIMEOUT else None  # no `timeout` overrules the GPU's watchdog
        record = Record(trial_id.trial_hash, LaunchScope.IN_CALLER, trial_id.label, outcome, deadline, signature)
        return SaveRecord(self.store.problem, record)

    def _signal_action(self, trial_id: TrialId, signature: str, notice: str) -> Callable[[int], None]:
        """Return what to do on a fatal signal. All its bytes are made now, since the heap may be damaged by then."""
        lines: dict[int, bytes] = {
            number: journal.line_of(self._verdict(trial_id, signature, f"it {describe_exit(-number)}"))
            for number in FAULT_SIGNALS
        }
        encoded_notice = f"tunepool: {notice}\n".encode(errors="backslashreplace")
        entry = journal.CrashEntry(self.store.home)
        report = env.fault_report()

        def write_verdict(number: int) -> None:
            if report is not None:
                journal.append_to(report, lines[number])
            if self.store.in_use:
                entry.write(lines[number])
                os.write(_STDERR, encoded_notice)

        return write_verdict

    def _wait_for_stream(self) -> None:
        if self._on_gpu:
            # Waiting for the stream itself is an error under `torch.cuda.set_sync_debug_mode`.
            torch.cuda.current_stream().record_event().synchronize()


def _kernel_fault() -> cuda_driver.DriverError | None:
    """Return the driver's error, if a kernel has killed this context."""
    try:
        cuda_driver.synchronize()
    except cuda_driver.DriverError as error:
        if error.status.is_config_fault:
            return error
    return None


# A fatal signal is caught by a C handler, which passes it on to the handler that it displaced. Python's own handlers
# would run only after the faulting instruction has succeeded, `faulthandler` cannot be given back to a program that
# uses it, and a marker file could not tell a fault from a kill.


class _SignalAction(ctypes.Structure):
    """This is C's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalInfo(ctypes.Structure):
    """This is the beginning of C's `siginfo_t`."""

    _fields_ = tuple((name, ctypes.c_int) for name in ("number", "errno", "code", "padding", "sender"))


_libc = ctypes.PyDLL(None)  # it keeps the GIL, so that no other thread gets to run in a dying process
_sigaction = _libc["sigaction"]
_raise = _libc["raise"]
_lock = threading.Lock()
_actions: dict[int, Callable[[int], None]] = {}  # by thread
_displaced: dict[int, _SignalAction] = {}  # by signal


def _handle_signal(number: int, info: Any, context: int) -> None:
    # If the displaced handler is gone already, one that has since displaced this handler is passing the signal back.
    _sigaction(number, ctypes.byref(_displaced.pop(number, _SignalAction())), None)
    was_sent = info.contents.code <= 0
    try:
        action = _actions.get(threading.get_ident())  # another thread's fault is its own
        is_from_outside = was_sent and info.contents.sender != os.getpid()
        if action is not None and not is_from_outside:
            action(number)
    finally:
        if was_sent or number == signal.SIGTRAP:  # any other signal comes again by itself
            _raise(number)


_handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)(_handle_signal)
_OURS = _SignalAction(handler=ctypes.cast(_handler, ctypes.c_void_p), flags=_SA_SIGINFO)


@contextmanager
def _on_fatal_signal(action: Callable[[int], None]) -> Iterator[None]:
    """Call `action` with the signal's number if this thread faults within the block."""
    thread = threading.get_ident()
    with _lock:
        outer = _actions.get(thread)
        _actions[thread] = action
        for number in FAULT_SIGNALS:
            if number not in _displaced:
                _displaced[number] = _SignalAction()
                _sigaction(number, ctypes.byref(_OURS), ctypes.byref(_displaced[number]))
    try:
        yield
    finally:
        with _lock:
            _actions.pop(thread, None)
            if outer is not None:
                _actions[thread] = outer
            if not _actions:
                _restore_handlers()


def _restore_handlers() -> None:
    """Put the displaced handlers back. Where another handler has come in on top, this one stays beneath it."""
    for number in list(_displaced):
        current = _SignalAction()
        _sigaction(number, None, ctypes.byref(current))
        if current.handler == _OURS.handler:
            _sigaction(number, ctypes.byref(_displaced.pop(number)), None)


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _actions.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
