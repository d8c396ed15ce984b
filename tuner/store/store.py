"""A store is a folder with a database of trials, journals, winners' folders, kept inputs and lock files.

`Store` opens the database, and raises if it cannot. `ProblemStore` is the view that a search has of its one problem,
and it only logs errors, because a search must not fail on account of the store.
"""

import functools
import logging
import os
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from msgspec import structs

from tunepool.protocol.types import Device, Problem, digest
from tunepool.runtime.host import env
from tunepool.runtime.host.files import Lock
from tunepool.store import journal, winners
from tunepool.store.database import FILE_NAME, Database
from tunepool.store.errors import StoreError, UnknownFormat
from tunepool.store.records import Change, Description, Record, RuledOut, StoredResults
from tunepool.store.winners import FolderContents, Winner, Winners, as_store_error

logger = logging.getLogger("tunepool")
INPUTS_FOLDER = "inputs"
SEEN_FOLDER = "seen"
_LOCKS_FOLDER = "locks"
_NAMES_IN_A_STORE = (
    FILE_NAME,
    f"{FILE_NAME}-journal",
    journal.FOLDER,
    _LOCKS_FOLDER,
    winners.FOLDER,
    INPUTS_FOLDER,
    SEEN_FOLDER,
)


class Store:
    """A Store reads and writes the database in a store's folder.

    It opens the file anew for each use, so that the file may be deleted or replaced under a running pool.
    """

    def __init__(self, folder: Path, on_error: Callable[[str], None]) -> None:
        """Errors that do not stop an operation go to `on_error`. All others are raised as a StoreError."""
        self.folder = folder
        self._path = folder / FILE_NAME
        self._on_error = on_error

    def load(self, problem: str, since: float = 0) -> StoredResults:
        """Return what was saved about a problem at the time `since` or later."""
        if self.is_empty():
            return StoredResults()
        with self.opened("read") as database:
            return database.load(problem, since)

    def is_empty(self) -> bool:
        """Return True if nothing has been written yet. That is quicker to ask than to make an empty database."""
        try:
            with suppress(FileNotFoundError):
                self._path.stat()
                return False
            return not journal.paths(self.folder)
        except OSError:
            return False  # opening the store meets the same error, and raises it as a StoreError

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all of the changes, or none."""
        with self._open("write", create=True) as database:
            database.apply(changes)

    @contextmanager
    def opened(self, verb: str, *, create: bool = False) -> Iterator[Database]:
        """Open the database, and first move the journals of dead processes into it.

        A missing file reads as an empty database, unless `create` is set. An error says "cannot <verb> the store".
        """
        with self._open(verb, create=create) as database:
            try:
                self._recover_journals()
            except (OSError, StoreError) as error:
                self._on_error(f"cannot take in what an interrupted process left in {self.folder}: {error}")
            yield database

    def _recover_journals(self) -> None:
        if not journal.paths(self.folder):
            return
        # Readers do this one at a time. A journal that another reader has locked would look like a live writer's.
        with locked(self.folder, "journals"):
            for path in journal.orphans(self.folder):
                self.apply(journal.changes_in(path, self._on_error))

    @contextmanager
    def _open(self, verb: str, *, create: bool) -> Iterator[Database]:
        existing = None
        try:
            with suppress(FileNotFoundError):
                existing = self._path.stat()
            if not create and existing is None:
                create = bool(journal.paths(self.folder))  # Their changes need a file to go into.
            if create:
                self.folder.mkdir(parents=True, exist_ok=True)
            path = self._path if existing or create else None
            with closing(Database(path)) as database:
                yield database
        except (sqlite3.Error, OSError, ValueError) as error:
            message = f"cannot {verb} the store {self._path}: {error}"
            # SQLite raises this very class for a damaged file, and its subclasses for all other errors.
            if type(error) is sqlite3.DatabaseError and existing:
                message += f". {self._set_aside(existing)}"
            raise StoreError(message) from error

    def _set_aside(self, damaged: os.stat_result) -> str:
        """Rename a damaged database so that a new one can be made, and return a sentence that says what happened."""
        new_path = self._path.with_name(f"{FILE_NAME}.damaged-{time.time_ns()}")
        try:
            if not os.path.samestat(damaged, self._path.stat()):
                return "Another process has replaced it"
            self._path.rename(new_path)
        except OSError as error:
            return f"It cannot be set aside: {error.strerror}"
        return f"It is now {new_path.name}, and a new one takes its place"


class ProblemStore:
    """A ProblemStore reads and writes the trials and winners of one problem. It logs errors instead of raising them."""

    def __init__(self, home: Path, problem: Problem, in_use: bool = True, title: str | None = None) -> None:
        self.home = home
        self.problem = problem
        self.in_use = in_use  # If this is False, nothing is read or written.
        self.title = title or problem.name  # Log messages begin with this.
        self._store = Store(home, self.log_error)
        self._winners = Winners(home, problem.id)
        self._logged_errors: set[str] = set()

    def load(self, since: float = 0) -> StoredResults:
        """Return what was saved at the time `since` or later.

        Call this before any other method. It clears `in_use` if the store has a newer format and must be left alone.
        """
        if self.in_use:
            with self._logging_errors():
                return self._store.load(self.problem.id, since)
        return StoredResults()

    def save(self, *changes: Change) -> bool:
        """Write the changes to the database, and return whether they were written."""
        if self.in_use and changes:
            with self._logging_errors():
                self._store.apply(changes)
                return True
        return False

    def description(self) -> Description | None:
        """Return the problem's description, if it has one."""
        if self.in_use:
            with self._logging_errors(), self._store.opened("read") as database:
                return database.description(self.problem.id)
        return None

    def describe(self, description: Description) -> None:
        """Store a description, with the configs of the earlier one added. Nothing is written if nothing is new."""
        earlier = self.description()
        if earlier is not None:
            # Buckets give one problem several keys. It keeps its first, by which the exports know it.
            kept = description if description.key == earlier.key else earlier
            description = structs.replace(kept, configs=earlier.configs | description.configs)
        is_writable = os.access(self.home / FILE_NAME, os.W_OK) and os.access(self.home, os.W_OK)
        if self.in_use and is_writable and description != earlier:  # a read-only store still serves hits
            with self._logging_errors(), self._store.opened("write") as database:
                database.describe(self.problem, description)

    def save_audit(self, problem: Problem, records: Sequence[Record], description: Description) -> None:
        """Store an audit of this problem, in place of any earlier one. `problem` says whether it is a clean one."""
        if self.in_use:
            with self._logging_errors(), self._store.opened("write", create=True) as database:
                database.save_audit(problem, records, description)

    def forget_overruled_audits(self, passed: Sequence[object], before: float) -> list[str]:
        """Delete this launch's audits from before that time whose bad configs have now passed. Return their ids.

        Such an audit is another problem than this one if it had another grid or list of configs.
        """
        overruled = []
        if self.in_use:
            with self._logging_errors(), self._store.opened("write") as database:
                ruled_out = database.ruled_out(self.problem.name)
                found = [each for each in ruled_out if each.audit.origin == self.problem.origin]
                still_bad = {each.audit for each in found if each.config not in passed}
                for audit in {each.audit for each in found} - still_bad:
                    if audit.model == self.problem.model and database.saved_at(audit.id) < before:
                        database.forget(audit.id)
                        overruled.append(audit.id)
        return overruled

    def ruled_out(self, build: Callable[[], str]) -> list[RuledOut]:
        """Return the configs that audits have ruled out for this kernel. `build` is called only if there may be any."""
        found = []
        if self.in_use and not self._store.is_empty():
            with self._logging_errors(), self._store.opened("read") as database:
                found = database.ruled_out(self.problem.name)
        own_build = build() if found else ""
        return [each for each in found if each.applies_to(own_build, self.problem.model)]

    def winner_folders(self) -> dict[str, Winner]:
        """Return the winners whose folders are intact, by trial."""
        if self.in_use:
            with self._logging_errors():
                return self._winners.intact(self.log_error)
        return {}

    def save_winner_folder(self, trial: str, files: FolderContents) -> None:
        """Write a winner's folder, and remove those of trials that no longer win. Call this only inside `locked`."""
        if self.in_use:
            with self._logging_errors():
                self._winners.publish(trial, files)
                stored = self._store.load(self.problem.id)
                self._winners.prune(keep={trial, *stored.winners.values()})

    def note_use(self) -> None:
        """Record a cache hit, so that `tunepool results clear --older-than` keeps the problem."""
        if self.in_use:
            self._winners.note_use()

    @contextmanager
    def locked(self, purpose: str = "") -> Iterator[None]:
        """Hold the problem's lock, after waiting for any process or thread that is searching the same problem.

        Each `purpose` has a lock of its own.
        """
        log_waiting = functools.partial(logger.info, "%s: waiting for another search of the same key", self.title)
        with ExitStack() as stack:
            if self.in_use:
                with self._logging_errors():
                    stack.enter_context(locked(self.home, self.problem.id + purpose, log_waiting))
            yield

    def log_error(self, text: str) -> None:
        """Log an error, unless the same text was logged before."""
        if text not in self._logged_errors:
            self._logged_errors.add(text)
            logger.error("%s: %s", self.title, text)

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if isinstance(error, UnknownFormat):
                self.in_use = False
            self.log_error(str(error))


def problem_on(device: Device, identity: str | None, name: str, key: str, origin: str) -> Problem:
    """Return the problem under which a workload's trials on this model of device are stored.

    `identity` is a hash of all that a trial depends on, except the config and the device. If it is None, the problem
    gets an id that no other has.
    """
    if identity is None:
        identity = uuid.uuid4().hex
    problem_id = digest(identity, device.model, device.timing_method)
    return Problem(problem_id, name, key, device.model, origin, env.own_versions().triton)


@contextmanager
def locked(home: Path, name: str, on_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold one of the store's file locks. If another holds it, call `on_waiting` and wait."""
    lock = Lock(home / _LOCKS_FOLDER / name)
    with as_store_error("take a lock in", lock.path.parent):
        if not lock.acquire(wait=False):
            on_waiting()
            lock.acquire(wait=True)
    try:
        yield
    finally:
        with suppress(OSError):  # The lock is released even if its file cannot be removed, and that file is reused.
            lock.release()


def is_part_of_a_store(path: Path) -> bool:
    """Return whether writing there would damage a store: the one in use, or any other, such as a checkpoint's."""
    path = Path(os.path.realpath(path))
    home = Path(os.path.realpath(env.home()))
    if path == Path(os.path.realpath(home / FILE_NAME)):
        return True
    stores = (folder for folder in path.parents if folder == home or os.path.exists(folder / FILE_NAME))
    return any(path.relative_to(store).parts[0] in _NAMES_IN_A_STORE for store in stores)
