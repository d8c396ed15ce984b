"""The store as a coordinator uses it: written without delay to the search, and never the cause of a failed one."""

import collections
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tunepool.protocol.types import Problem
from tunepool.store.clearing import forget_trial
from tunepool.store.errors import StoreError
from tunepool.store.journal import Journal
from tunepool.store.records import Change, SaveInFlight, SaveRecord, StoredResults
from tunepool.store.store import Store

_LONGEST_JOURNAL = 64 << 20
_GATHERING_SECONDS = 0.25  # before a commit that nobody waits for


class AsyncWriter:
    """A change goes into a journal at once, and into the database on a thread, since each commit waits for the disk.

    In a private pool all changes, stored or not, also go into a journal in the pool's own folder. That one is for the
    coordinator that takes over if this one dies.
    """

    def __init__(self, home: Path, handover: Path | None) -> None:
        self._complaints: collections.deque[str] = collections.deque()
        self._home, self._journal = Store(home, self._complaints.append), Journal(home, self._complaints.append)
        self._handover = handover
        self._notes = None if handover is None else Journal(handover, self._complaints.append)
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._unwritten: collections.deque[Change] = collections.deque()
        self._writes: list[Future[None]] = []
        self._awaited = threading.Event()
        self._journal_bytes = 0
        self._failed = False

    def save(self, changes: Sequence[Change], lines: bytes) -> None:
        """`lines` are the changes, as a journal has them."""
        self._journal.append(lines)
        self._journal_bytes += len(lines)
        self._unwritten += changes
        if not self._writes or self._writes[-1].running() or self._writes[-1].done():
            self._writes.append(self._thread.submit(self._write))
        if self._journal_bytes > _LONGEST_JOURNAL:
            self._catch_up()

    def note(self, lines: bytes) -> None:
        """For a successor."""
        if self._notes is not None:
            self._notes.append(lines)

    def sync(self) -> None:
        self._journal.sync()

    def load(self, problem: str, since: float) -> StoredResults:
        self._finish_writes()
        return self._read(self._home, problem, since)

    def recall_handover(self, problem: str, since: float) -> StoredResults:
        if self._handover is None:
            return StoredResults()
        return self._read(Store(self._handover, self._complaints.append), problem, since)

    def forget(self, problems: Sequence[Problem], trial: str | None) -> None:
        """It takes no turn: a client that shares this home may hold it, and be waiting for the coordinator."""
        self._catch_up()
        for problem in problems:
            if trial is not None:
                forget_trial(self._home, problem, self._home.load(problem.id), trial)
                continue
            with self._home.up_to_date("write") as database:
                database.forget(problem.id)
        if trial is None:
            with self._home.up_to_date("shrink") as database:
                database.shrink()

    def flush(self) -> list[str]:
        """Wait until all is in the database. Return what has gone wrong since the last flush."""
        self._catch_up()
        return list(dict.fromkeys(self._complaints.popleft() for _ in range(len(self._complaints))))

    def drop_handover(self) -> None:
        """Once no search is open."""
        if self._notes is not None:
            self._notes.close(keep=False)

    def _catch_up(self) -> None:
        self._finish_writes()
        self._journal.close(keep=self._failed)
        self._failed, self._journal_bytes = False, 0

    def _finish_writes(self) -> None:
        self._awaited.set()
        while self._writes:
            self._writes.pop().result()
        self._awaited.clear()

    def _write(self) -> None:
        """All that has arrived since the last commit is one batch."""
        failed_before, self._failed = self._failed, True
        self._awaited.wait(_GATHERING_SECONDS)
        try:
            if batch := _latest([self._unwritten.popleft() for _ in range(len(self._unwritten))]):
                self._home.apply(batch)
            self._failed = failed_before
        except StoreError as error:
            self._complaints.append(str(error))

    def _read(self, home: Store, problem: str, since: float) -> StoredResults:
        try:
            return home.load(problem, since)
        except StoreError as error:
            self._complaints.append(str(error))
            return StoredResults()


def _latest(changes: list[Change]) -> list[Change]:
    """Without those that a later one undoes, as the end of a trial does its start."""
    kept: dict[object, Change] = {}
    for position, change in enumerate(changes):
        subject: object = position
        if isinstance(change, SaveInFlight):
            subject = change.problem.id, change.trial
        elif isinstance(change, SaveRecord):
            subject = change.problem.id, change.record.trial, change.record.launch, change.replaces
        kept.pop(subject, None)
        kept[subject] = change
    return list(kept.values())
