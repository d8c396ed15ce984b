"""The store as a coordinator uses it: written without delay to the search, and never the cause of a failed one."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tunepool.store.errors import StoreError
from tunepool.store.home import Home
from tunepool.store.journal import Journal, line_of
from tunepool.store.records import Change, Recollection


class Keeper:
    """A change goes into a journal at once, and into the database on a thread, since each commit waits for the disk.

    All changes, stored or not, also go into a journal in the pool's own folder. That one is for the coordinator that
    takes over if this one dies.
    """

    def __init__(self, home: Path, handover: Path) -> None:
        self._complaints: collections.deque[str] = collections.deque()
        self._home, self._handover = (Home(folder, self._complaints.append) for folder in (home, handover))
        self._journal, self._notes = (Journal(folder, self._complaints.append) for folder in (home, handover))
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._unwritten: collections.deque[Change] = collections.deque()
        self._writes: list[Future[bool]] = []

    def save(self, change: Change, *, stored: bool) -> None:
        self._notes.append(line := line_of(change))
        if stored:
            self._journal.append(line)
            self._unwritten.append(change)
            self._writes.append(self._thread.submit(self._write))

    def sync(self) -> None:
        self._journal.sync()

    def recall(self, problem: str, since: float) -> Recollection:
        return self._thread.submit(self._read, self._home, problem, since).result()

    def recall_handover(self, problem: str, since: float) -> Recollection:
        return self._read(self._handover, problem, since)

    def flush(self) -> list[str]:
        """Wait until all is in the database. Return what has gone wrong since the last flush."""
        writes, self._writes = self._writes, []
        outcomes = [write.result() for write in writes]
        self._journal.close(keep=not all(outcomes))
        return list(dict.fromkeys(self._complaints.popleft() for _ in range(len(self._complaints))))

    def drop_handover(self) -> None:
        """Once no search is open."""
        self._notes.close(keep=False)

    def _write(self) -> bool:
        """All that has arrived during the last commit is one batch."""
        try:
            if batch := [self._unwritten.popleft() for _ in range(len(self._unwritten))]:
                self._home.apply(batch)
        except StoreError as error:
            self._complaints.append(str(error))
            return False
        return True

    def _read(self, home: Home, problem: str, since: float) -> Recollection:
        try:
            return home.recall(problem, since)
        except StoreError as error:
            self._complaints.append(str(error))
            return Recollection()
