"""The store as a coordinator uses it: written in the background, and never the cause of a failed search."""

import collections
import sqlite3
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from tunepool.store.database import FILE_NAME, Database, UnknownFormat
from tunepool.store.records import Change, Recollection

_T = TypeVar("_T")


class Keeper:
    """Commits on a thread of its own, since each waits for the disk. What arrives meanwhile is the next batch."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._unwritten: collections.deque[Change] = collections.deque()
        self._writes: list[Future[None]] = []
        self._complaints: dict[str, None] = {}

    def save(self, change: Change) -> None:
        self._unwritten.append(change)
        self._writes.append(self._thread.submit(self._write))

    def recall(self, problem: str) -> Recollection:
        found = self._thread.submit(self._use, "read", lambda database: database.recall(problem)).result()
        return found or Recollection()

    def flush(self) -> list[str]:
        """Wait until all is written. Return what has gone wrong since the last flush."""
        writes, self._writes = self._writes, []
        for write in writes:
            write.result()
        complaints, self._complaints = self._complaints, {}
        return list(complaints)

    def _write(self) -> None:
        if batch := [self._unwritten.popleft() for _ in range(len(self._unwritten))]:
            self._use("write", lambda database: database.apply(batch))

    def _use(self, verb: str, action: Callable[[Database], _T]) -> _T | None:
        # Opened each time, so that the file may be deleted or replaced under a running pool.
        try:
            with closing(Database(self._home)) as database:
                return action(database)
        except (sqlite3.Error, OSError, UnknownFormat, ValueError) as error:
            self._complaints[f"cannot {verb} the store {self._home / FILE_NAME}: {error}"] = None
            return None
