"""The database of a store's folder, as every reader and writer reaches it."""

import contextlib
import functools
import logging
import os
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tunepool.protocol.types import Device, Problem, digest
from tunepool.runtime.host import env
from tunepool.runtime.host.env import own_versions
from tunepool.runtime.host.files import Lock
from tunepool.store import journal, winners
from tunepool.store.database import FILE_NAME, Database
from tunepool.store.errors import StoreError, UnknownFormat
from tunepool.store.records import Change, StoredResults
from tunepool.store.winners import FolderContents, errors_named

logger = logging.getLogger("tunepool")
_ENTRIES = (FILE_NAME, f"{FILE_NAME}-journal", "journals", "locks", "winners")


def is_part_of_a_store(path: Path) -> bool:
    """Return whether writing there would damage a store: the one in use, or any other, such as a checkpoint's."""
    path = Path(os.path.realpath(path))
    in_use = Path(os.path.realpath(env.home()))
    if path == Path(os.path.realpath(in_use / FILE_NAME)):
        return True
    stores = (folder for folder in path.parents if folder == in_use or os.path.exists(folder / FILE_NAME))
    return any(path.relative_to(store).parts[0] in _ENTRIES for store in stores)


class Store:
    """The file is opened for each use, so that it may be deleted or replaced under a running pool."""

    def __init__(self, folder: Path, on_error: Callable[[str], None]) -> None:
        """`on_error` hears of trouble that does not stop the work in hand. Other trouble is a StoreError."""
        self.folder = folder
        self._path = folder / FILE_NAME
        self._on_error = on_error

    def load(self, problem: str, since: float = 0) -> StoredResults:
        with self.up_to_date("read") as database:
            return database.load(problem, since)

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
                    with locked(self.folder, "journals"):
                        for path in journal.orphans(self.folder):
                            self.apply(journal.changes_in(path, self._on_error))
            except (OSError, StoreError) as error:
                self._on_error(f"cannot take in what an interrupted process left in {self.folder}: {error}")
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


@contextlib.contextmanager
def locked(home: Path, name: str, on_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    lock = Lock(home / "locks" / name)
    with errors_named("take a turn in", lock.path.parent):
        if not lock.acquire(wait=False):
            on_waiting()
            lock.acquire(wait=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # the lock is let go all the same, and its file serves again
            lock.release()


def problem_on(device: Device, identity: str | None, name: str, key: str, origin: str) -> Problem:
    """`identity` is that of all but the config and the device. Without one the problem is like no other."""
    identity = uuid.uuid4().hex if identity is None else identity
    problem_id = digest(identity, device.model, device.timing_method)
    return Problem(problem_id, name, key, device.model, origin, own_versions().triton)


class ProblemStore:
    def __init__(self, home: Path, problem: Problem, in_use: bool = True, title: str | None = None) -> None:
        self.home, self.problem = home, problem
        self.title = title or problem.name  # for messages
        self.in_use = in_use  # False: nothing is read or written
        self._home = Store(home, self.log_error)
        self._winners = winners.Winners(home, problem.id)
        self._complaints: set[str] = set()

    def log_error(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            logger.error("%s: %s", self.title, text)

    def load(self, since: float) -> StoredResults:
        """Call it first: it finds out whether the store is one to leave alone."""
        with self._trouble_logged():
            if self.in_use:
                return self._home.load(self.problem.id, since)
        return StoredResults()

    def save(self, *changes: Change) -> bool:
        """Return whether that was done."""
        with self._trouble_logged():
            if self.in_use and changes:
                self._home.apply(changes)
                return True
        return False

    def published(self) -> dict[str, winners.Winner]:
        with self._trouble_logged():
            if self.in_use:
                return self._winners.intact(self.log_error)
        return {}

    def note_use(self) -> None:
        if self.in_use:
            self._winners.note_use()

    def publish(self, trial: str, files: FolderContents) -> None:
        """Only during this process's turn."""
        with self._trouble_logged():
            if self.in_use:
                self._winners.publish(trial, files)
                self._winners.prune(keep={trial, *self._home.load(self.problem.id).winners.values()})

    @contextmanager
    def locked(self, purpose: str = "") -> Iterator[None]:
        """Wait until no other process or thread that shares the store searches this problem."""
        say = functools.partial(logger.info, "%s: waiting for another search of the same key", self.title)
        with ExitStack() as stack:
            with self._trouble_logged():
                if self.in_use:
                    stack.enter_context(locked(self.home, self.problem.id + purpose, say))
            yield

    @contextmanager
    def _trouble_logged(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.in_use &= not isinstance(error, UnknownFormat)
            self.log_error(str(error))
