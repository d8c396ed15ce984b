"""The coordinator uses the store through an AsyncWriter, so that the disk neither delays a search nor fails it."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tunepool.protocol.types import Problem
from tunepool.store.clearing import forget_trial
from tunepool.store.errors import StoreError
from tunepool.store.journal import Journal
from tunepool.store.records import Change, SaveInFlight, SaveRecord, StoredResults
from tunepool.store.store import Store

_MAX_JOURNAL_BYTES = 64 << 20
_BATCHING_SECONDS = 0.25  # A commit that nobody waits for is put off this long, so that it takes more changes.
_Item = TypeVar("_Item")


class AsyncWriter:
    """An AsyncWriter puts each change into a journal at once, and into the database later, on a thread.

    The thread is there because each commit waits for the disk.

    A private pool also has a handover journal, in the pool's own folder. It gets every change, even those of searches
    that are not stored, so that a new coordinator can resume from it if this one dies.
    """

    def __init__(self, home: Path, handover: Path | None) -> None:
        """Write to the store in `home`. `handover` is the folder of the handover journal, if there is to be one."""
        self._errors: deque[str] = deque()
        self._store = Store(home, self._errors.append)
        self._journal = Journal(home, self._errors.append)
        self._journal_bytes = 0
        self._handover_folder = handover
        self._handover_journal = None if handover is None else Journal(handover, self._errors.append)
        self._uncommitted: deque[Change] = deque()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._commits: list[Future[None]] = []
        self._commit_now = threading.Event()
        self._commit_failed = False  # If so, the journal has changes that the database lacks, and must be kept.

    def save(self, changes: Sequence[Change], lines: bytes) -> None:
        """Store the changes without waiting for the disk. `lines` are the same changes as journal lines."""
        self._journal.append(lines)
        self._journal_bytes += len(lines)
        self._uncommitted += changes
        # A commit that has not started yet will take these changes too.
        if not self._commits or self._commits[-1].running() or self._commits[-1].done():
            self._commits.append(self._thread.submit(self._commit))
        if self._journal_bytes > _MAX_JOURNAL_BYTES:
            self._checkpoint()

    def sync(self) -> None:
        """Wait until the saved changes would survive a loss of power."""
        self._journal.sync()

    def flush(self) -> list[str]:
        """Wait until every change is in the database, and return the distinct errors since the last flush."""
        self._checkpoint()
        return list(dict.fromkeys(_take_all(self._errors)))

    def load(self, problem: str, since: float) -> StoredResults:
        """Return what is stored about a problem, with all changes saved so far. After an error the result is empty."""
        self._wait_for_commits()
        return self._load_from(self._store, problem, since)

    def forget(self, problems: Sequence[Problem], trial: str | None) -> None:
        """Delete these problems' rows, or only those of one trial.

        The problems are not locked: a client that shares this store may hold the lock while it waits for the
        coordinator.
        """
        self._checkpoint()
        if trial is not None:
            for problem in problems:
                forget_trial(self._store, problem, self._store.load(problem.id), trial)
            return
        for problem in problems:
            with self._store.opened("write") as database:
                database.forget(problem.id)
        with self._store.opened("shrink") as database:
            database.shrink()

    def append_handover(self, lines: bytes) -> None:
        """Append lines to the handover journal, if there is one."""
        if self._handover_journal is not None:
            self._handover_journal.append(lines)

    def load_handover(self, problem: str, since: float) -> StoredResults:
        """Return what earlier coordinators of this pool left in their handover journals about a problem."""
        if self._handover_folder is None:
            return StoredResults()
        return self._load_from(Store(self._handover_folder, self._errors.append), problem, since)

    def drop_handover(self) -> None:
        """Remove the handover journal. Call this once no search is open."""
        if self._handover_journal is not None:
            self._handover_journal.close(keep=False)

    def _checkpoint(self) -> None:
        """Commit every change, and close the journal. It is removed unless a commit has failed."""
        self._wait_for_commits()
        self._journal.close(keep=self._commit_failed)
        self._journal_bytes = 0
        self._commit_failed = False

    def _wait_for_commits(self) -> None:
        self._commit_now.set()
        while self._commits:
            self._commits.pop().result()
        self._commit_now.clear()

    def _commit(self) -> None:
        """Write all changes that have arrived since the last commit, in one transaction. This runs on the thread."""
        failed_before = self._commit_failed
        self._commit_failed = True  # It stays set if anything below raises.
        self._commit_now.wait(_BATCHING_SECONDS)
        try:
            batch = _without_superseded(_take_all(self._uncommitted))
            if batch:
                self._store.apply(batch)
            self._commit_failed = failed_before
        except StoreError as error:
            self._errors.append(str(error))

    def _load_from(self, store: Store, problem: str, since: float) -> StoredResults:
        try:
            return store.load(problem, since)
        except StoreError as error:
            self._errors.append(str(error))
            return StoredResults()


def _take_all(queue: deque[_Item]) -> list[_Item]:
    """Remove and return the items of a queue to which another thread may be appending."""
    return [queue.popleft() for _ in range(len(queue))]


def _without_superseded(changes: list[Change]) -> list[Change]:
    """Drop each change that a later one overwrites, as the end of a trial overwrites its in-flight entry."""
    latest: dict[object, Change] = {}
    for position, change in enumerate(changes):
        key: object = position
        if isinstance(change, SaveInFlight):
            key = change.problem.id, change.trial
        elif isinstance(change, SaveRecord):
            key = change.problem.id, change.record.trial, change.record.launch, change.replaces
        latest.pop(key, None)  # The later change must also keep its later position.
        latest[key] = change
    return list(latest.values())
