"""A journal is a write-ahead log for the database. It is a file with one change on each line, as `[tag, fields]`.

A writer holds the lock on its journal. The next reader of the store moves any journal that is not locked, and whose
writer is therefore gone, into the database.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tunepool.runtime.host.files import Lock, sync_folder
from tunepool.store.records import Change

FOLDER = "journals"
_SUFFIX = ".jsonl"
_CHANGE_TYPES: dict[object, type[Change]] = {kind.__struct_config__.tag: kind for kind in Change.__subclasses__()}
_PARSE_ERRORS = (ValueError, TypeError, LookupError, OverflowError, RecursionError, msgspec.ValidationError)


def line_of(change: Change) -> bytes:
    """Return a change as one line of a journal."""
    fields = msgspec.to_builtins(change)
    tag = fields.pop("type")
    # msgspec's own JSON would refuse a lone surrogate, and turn an infinite time into null.
    return json.dumps([tag, fields]).encode() + b"\n"


def changes_from(text: bytes, origin: object, on_error: Callable[[str], None]) -> list[Change]:
    """Parse the lines of a journal. A damaged line is skipped, and reported as a line of `origin`.

    A last line without a newline is ignored, since its writer died before it had finished.
    """
    *lines, _unfinished = text.split(b"\n")
    changes = []
    for number, line in enumerate(lines, 1):
        try:
            tag, fields = json.loads(line)
            changes.append(msgspec.convert(fields, _CHANGE_TYPES[tag]))
        except _PARSE_ERRORS as error:
            on_error(f"line {number} of {origin} is damaged, and is skipped: {error}")
    return changes


def changes_in(path: Path, on_error: Callable[[str], None]) -> list[Change]:
    """Read and parse a journal's file."""
    return changes_from(path.read_bytes(), path, on_error)


def new_path(home: Path) -> Path:
    """Return an unused path for a journal of the store in `home`. Such paths sort by their age."""
    return home / FOLDER / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{_SUFFIX}"


def paths(home: Path) -> list[Path]:
    """Return the paths of the store's journals, oldest first."""
    return sorted((home / FOLDER).glob(f"*{_SUFFIX}"))


def orphans(home: Path) -> Iterator[Path]:
    """Yield each journal whose writer is gone, and remove it once the loop's body has run without an error."""
    for path in paths(home):
        lock = Lock(path)
        try:
            with contextlib.suppress(FileNotFoundError):  # Its writer, or another reader, has just removed it.
                if lock.acquire(wait=False, create=False):
                    yield path
                    lock.release()
        finally:
            lock.abandon()


def append_to(path: str | bytes, line: bytes) -> None:
    """Append a line in a single write, so that several processes may share the file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, line)
    finally:
        os.close(descriptor)


class Journal:
    """A Journal appends lines to a locked file, which it creates for the first line.

    It never raises. It reports a failure to `on_error`, and then writes nothing until it has been closed.
    """

    def __init__(self, home: Path, on_error: Callable[[str], None]) -> None:
        self._home = home
        self._on_error = on_error
        self._lock: Lock | None = None  # Its descriptor is also the one that is written to.
        self._has_failed = False
        self._name_is_synced = False

    def append(self, lines: bytes) -> None:
        """Write the lines. They survive the death of this process at once, and a loss of power after `sync`."""
        if self._has_failed:
            return
        with self._stopping_on_error():
            if self._lock is None:
                self._lock = Lock(new_path(self._home))
                self._name_is_synced = False
                self._lock.acquire(wait=True)
            while lines:
                written = os.write(self._lock.descriptor, lines)
                lines = lines[written:]

    def sync(self) -> None:
        """Wait until the lines, and the file's name, are on the disk."""
        if self._lock is None:
            return
        with self._stopping_on_error():
            os.fdatasync(self._lock.descriptor)
            if not self._name_is_synced:
                sync_folder(self._lock.path.parent)
                sync_folder(self._home)
                self._name_is_synced = True

    def close(self, *, keep: bool) -> None:
        """Remove the file, or with `keep` leave it to the next reader. A later `append` starts a new file."""
        lock = self._lock
        self._lock = None
        self._has_failed = False
        if lock is None:
            return
        try:
            if keep:
                lock.abandon()
            else:
                lock.release()
        except OSError as error:
            self._on_error(f"cannot remove the journal {lock.path}: {error}")

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._on_error(f"cannot write a journal in {self._home / FOLDER}: {error.strerror or error}")
            # An incomplete journal would list trials as in flight that have long since finished.
            self.close(keep=False)
            self._has_failed = True


class CrashEntry:
    """A CrashEntry is a journal of one line that a signal handler can still write, since its paths are made ahead."""

    def __init__(self, home: Path) -> None:
        path = new_path(home)
        self._folder = os.fsencode(path.parent)
        self._path = os.fsencode(path)
        self._draft = os.fsencode(path.with_suffix(".draft"))

    def write(self, line: bytes) -> None:
        """Write the journal, which appears whole or not at all."""
        os.makedirs(self._folder, exist_ok=True)
        try:
            append_to(self._draft, line)
            os.rename(self._draft, self._path)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._draft)
            raise
