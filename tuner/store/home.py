"""The database of a store's folder, as every reader and writer reaches it."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tunepool.protocol import settings
from tunepool.store import journal
from tunepool.store.database import FILE_NAME, Database
from tunepool.store.errors import StoreError
from tunepool.store.locks import during_turn
from tunepool.store.records import Change, Recollection

_ENTRIES = (FILE_NAME, f"{FILE_NAME}-journal", "journals", "locks", "winners")


def is_part_of_a_store(path: Path) -> bool:
    """Return whether writing there would damage a store: the one in use, or any other, such as a checkpoint's."""
    path = Path(os.path.realpath(path))
    in_use = Path(os.path.realpath(settings.home()))
    if path == Path(os.path.realpath(in_use / FILE_NAME)):
        return True
    stores = (folder for folder in path.parents if folder == in_use or os.path.exists(folder / FILE_NAME))
    return any(path.relative_to(store).parts[0] in _ENTRIES for store in stores)


class Home:
    """The file is opened for each use, so that it may be deleted or replaced under a running pool."""

    def __init__(self, folder: Path, complain: Callable[[str], None]) -> None:
        """`complain` hears of trouble that does not stop the work in hand. Other trouble is a StoreError."""
        self.folder = folder
        self._path = folder / FILE_NAME
        self._complain = complain

    def recall(self, problem: str, since: float = 0) -> Recollection:
        with self.up_to_date("read") as database:
            return database.recall(problem, since)

    def apply(self, changes: Sequence[Change]) -> None:
        with self._opened("write", create=True) as database:
            database.apply(changes)

    @contextmanager
    def up_to_date(self, verb: str, *, create: bool = False) -> Iterator[Database]:
        """With all that dead processes have left in their journals. A missing file reads as an empty one."""
        with self._opened(verb, create=create) as database:
            try:
                if journal.paths(self.folder):
                    # A journal that another reader is taking in would pass for a live one.
                    with during_turn(self.folder, "journals"):
                        for path in journal.orphans(self.folder):
                            self.apply(journal.changes_in(path, self._complain))
            except (OSError, StoreError) as error:
                self._complain(f"cannot take in what an interrupted process left in {self.folder}: {error}")
            yield database

    @contextmanager
    def _opened(self, verb: str, *, create: bool) -> Iterator[Database]:
        before = None
        try:
            with contextlib.suppress(FileNotFoundError):
                before = self._path.stat()
            if create := create or (before is None and bool(journal.paths(self.folder))):
                self.folder.mkdir(parents=True, exist_ok=True)
            with closing(Database(self._path if before or create else None)) as database:
                yield database
        except (sqlite3.Error, OSError, ValueError) as error:
            damaged = type(error) is sqlite3.DatabaseError  # its subclasses are about all else
            remedy = self._set_aside(before) if damaged and before else ""
            raise StoreError(f"cannot {verb} the store {self._path}: {error}{remedy}") from error

    def _set_aside(self, damaged: os.stat_result) -> str:
        aside = self._path.with_name(f"{FILE_NAME}.damaged-{time.time_ns()}")
        try:
            if not os.path.samestat(damaged, self._path.stat()):
                return ". Another process has replaced it"
            self._path.rename(aside)
        except OSError as error:
            return f". It cannot be set aside: {error.strerror}"
        return f". It is now {aside.name}, and a new one takes its place"
