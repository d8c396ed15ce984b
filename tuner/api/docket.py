"""Launches in the caller's own process: a config that faults there is marked bad, and the next run avoids it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tunepool.api.fatal_signals import on_fault
from tunepool.log import logger
from tunepool.protocol.types import Outcome, Status
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import FAULT_SIGNALS, describe_exit
from tunepool.store import journal
from tunepool.store.records import Change, EraseRecord, LaunchScope, Record, SaveRecord
from tunepool.store.store import ProblemStore

_STDERR = 2
_PARDON = Outcome(Status.ERROR, "faulted in the caller's own process, but on other inputs: it gets one more try")


@dataclass(frozen=True)
class Names:
    """What the store calls one config."""

    trial: str
    launch: str
    label: str


@dataclass
class Docket:
    shelf: ProblemStore
    on_gpu: bool
    imprint_of: Callable[[int], str]  # of the inputs that a config is launched on in this process
    names: dict[int, Names] = field(default_factory=dict)  # by the config's index
    inputs_proven: bool = False  # a config has run well on them, so a fault is not their doing
    _pardoned: set[str] = field(default_factory=set)

    def review(self, name_all: Callable[[], None]) -> None:
        """A config that faulted on unproven inputs gets one more try once they have changed."""
        records = self.shelf.load(0).records
        self._pardoned = {trial for trial, launch in records if launch == LaunchScope.RETRIED}
        doubtful = {
            trial: each.check
            for (trial, launch), each in records.items()
            if launch == LaunchScope.IN_CALLER and each.check
        }
        if not doubtful:
            return
        if (first_launched := env.first_launched_at()) is not None:  # a relaunch has mended nothing
            for trial, _ in self.shelf.load(first_launched).records:
                doubtful.pop(trial, None)
        name_all()
        for index, names in self.names.items():
            if names.trial in doubtful and doubtful[names.trial] != self.imprint_of(index):
                # Without its timing, it has to run in a worker first.
                erasures = (
                    EraseRecord(self.shelf.problem, names.trial, each)
                    for each in (LaunchScope.IN_CALLER, LaunchScope.ANY)
                )
                self.shelf.save(
                    *erasures,
                    SaveRecord(self.shelf.problem, Record(names.trial, LaunchScope.RETRIED, names.label, _PARDON)),
                )
                self._pardoned.add(names.trial)

    @contextmanager
    def watching(self, index: int) -> Iterator[None]:
        """Whatever faults in the block is that config's doing. The fault still takes its course."""
        if (names := self.names.get(index)) is None:
            yield
            return
        self._wait_for_stream()  # so that an earlier kernel's fault is not this one's
        inputs = "" if self.inputs_proven or names.trial in self._pardoned else self.imprint_of(index)

        def verdict_of(cause: str, status: Status = Status.CRASHED) -> SaveRecord:
            outcome = Outcome(status, f"faulted in the caller's own process: {cause}")
            deadline = sys.float_info.max if status is Status.TIMEOUT else None  # no `timeout` overrules the watchdog
            record = Record(names.trial, LaunchScope.IN_CALLER, names.label, outcome, deadline, inputs)
            return SaveRecord(self.shelf.problem, record)

        lines: dict[int, bytes] = {n: journal.line_of(verdict_of(f"it {describe_exit(-n)}")) for n in FAULT_SIGNALS}
        news = (
            f"{self.shelf.problem.name}: {names.label} faulted in this process, and is marked bad for later runs. "
            f"`tunepool results clear {self.shelf.problem.id[:8]} --trial {names.trial[:8]}` undoes that"
        )
        encoded_news = f"tunepool: {news}\n".encode(errors="backslashreplace")
        last_words, report = journal.CrashEntry(self.shelf.home), env.fault_report()

        def on_signal(number: int) -> None:
            if report is not None:
                journal.append_to(report, lines[number])
            if self.shelf.in_use:
                last_words.leave(lines[number])
                os.write(_STDERR, encoded_news)

        try:
            with on_fault(on_signal):
                yield
                self._wait_for_stream()
        except Exception:
            if self.on_gpu and (fault := _kernel_fault()) is not None:
                self.report(verdict := verdict_of(str(fault), fault.status))
                if self.shelf.save(verdict):
                    logger.error("%s", news)
            raise

    def report(self, change: Change) -> None:
        """Tell `tunepool run`, if it is listening. It stores the change before it launches the command again."""
        if (report := env.fault_report()) is not None:
            try:
                journal.append_to(report, journal.line_of(change))
            except OSError as error:
                self.shelf.log_error(f"cannot report to `tunepool run`: {error}")

    def _wait_for_stream(self) -> None:
        if self.on_gpu:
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
