"""Launches in the caller's own process: a config that faults there is marked bad, and the next run avoids it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tunepool.api.fatal_signals import on_fault
from tunepool.client.progress import logger
from tunepool.client.shelf import Shelf
from tunepool.protocol import cuda, settings
from tunepool.protocol.jobs import Outcome, Status
from tunepool.protocol.lifetime import FAULT_SIGNALS, describe_exit
from tunepool.store import journal
from tunepool.store.records import IN_CALLER, Change, Record, SaveRecord

_STDERR = 2


@dataclass(frozen=True)
class Names:
    """What the store calls one config."""

    trial: str
    launch: str
    label: str


@dataclass(frozen=True)
class Docket:
    shelf: Shelf
    on_gpu: bool
    names: dict[int, Names] = field(default_factory=dict)  # by the config's index

    @contextmanager
    def watching(self, index: int) -> Iterator[None]:
        """Whatever faults in the block is that config's doing. The fault still takes its course."""
        if (names := self.names.get(index)) is None:
            yield
            return
        self._wait_for_stream()  # so that an earlier kernel's fault is not this one's
        lines: dict[int, bytes] = {
            number: journal.line_of(self._verdict(names, f"it {describe_exit(-number)}")) for number in FAULT_SIGNALS
        }
        news = f"{self.shelf.problem.name}: {names.label} faulted in this process, and is marked bad for later runs"
        encoded_news = f"tunepool: {news}\n".encode(errors="backslashreplace")
        last_words, report = journal.LastWords(self.shelf.home), settings.fault_report()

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
                self.report(verdict := self._verdict(names, fault))
                if self.shelf.save(verdict):
                    logger.error("%s", news)
            raise

    def report(self, change: Change) -> None:
        """Tell `tunepool run`, if it is listening. It stores the change before it launches the command again."""
        if (report := settings.fault_report()) is not None:
            try:
                journal.append_to(report, journal.line_of(change))
            except OSError as error:
                self.shelf.complain(f"cannot report to `tunepool run`: {error}")

    def _wait_for_stream(self) -> None:
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()

    def _verdict(self, names: Names, cause: str) -> SaveRecord:
        outcome = Outcome(Status.CRASHED, f"faulted in the caller's own process: {cause}")
        return SaveRecord(self.shelf.problem, Record(names.trial, IN_CALLER, names.label, outcome))


def _kernel_fault() -> str | None:
    """The driver's words, if a kernel has killed this context."""
    try:
        cuda.synchronize()
    except cuda.DriverError as error:
        if error.code in cuda.KERNEL_FAULTS:
            return str(error)
    return None
