"""Journals: changes that are written down at once, a line each, ahead of the database.

A writer holds its journal's lock. One whose writer is gone is put into the database by the next reader.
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

_FOLDER, _SUFFIX = "journals", ".jsonl"
_KINDS: dict[object, type[Change]] = {kind.__struct_config__.tag: kind for kind in Change.__subclasses__()}


def line_of(change: Change) -> bytes:
    fields = msgspec.to_builtins(change)
    tag = fields.pop("type")
    # msgspec's own JSON would refuse a lone surrogate, and turn an infinite time into null.
    return json.dumps([tag, fields]).encode() + b"\n"


def changes_in(path: Path, on_error: Callable[[str], None]) -> list[Change]:
    return changes_from(path.read_bytes(), path, on_error)


def changes_from(text: bytes, origin: object, on_error: Callable[[str], None]) -> list[Change]:
    *lines, _torn = text.split(b"\n")
    changes = []
    for number, line in enumerate(lines, 1):
        try:
            kind, fields = json.loads(line)
            changes.append(msgspec.convert(fields, _KINDS[kind]))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError, msgspec.ValidationError) as error:
            on_error(f"line {number} of {origin} is damaged, and is skipped: {error}")
    return changes


def new_path(home: Path) -> Path:
    return home / _FOLDER / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{_SUFFIX}"


class CrashEntry:
    """A journal of one line, which a dying process can still write: all else is done beforehand."""

    def __init__(self, home: Path) -> None:
        path = new_path(home)
        self._folder, self._path, self._draft = map(os.fsencode, (path.parent, path, path.with_suffix(".draft")))

    def leave(self, line: bytes) -> None:
        os.makedirs(self._folder, exist_ok=True)
        try:
            append_to(self._draft, line)
            os.rename(self._draft, self._path)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._draft)
            raise


def append_to(path: str | bytes, line: bytes) -> None:
    """In one write, so that processes may share the file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, line)
    finally:
        os.close(descriptor)


def paths(home: Path) -> list[Path]:
    """Oldest first."""
    return sorted((home / _FOLDER).glob(f"*{_SUFFIX}"))


def orphans(home: Path) -> Iterator[Path]:
    """Each journal whose writer is gone. It is removed once the loop's body has dealt with it."""
    for path in paths(home):
        lock = Lock(path)
        try:
            with contextlib.suppress(FileNotFoundError):  # its writer, or another reader, has just removed it
                if lock.acquire(wait=False, create=False):
                    yield path
                    lock.release()
        finally:
            lock.abandon()


class Journal:
    """Its file is made by the first change. It never raises: after a failure it writes nothing until it is closed."""

    def __init__(self, home: Path, on_error: Callable[[str], None]) -> None:
        self._home, self._on_error = home, on_error
        self._lock: Lock | None = None
        self._broken = self._name_is_synced = False

    def append(self, line: bytes) -> None:
        if self._broken:
            return
        with self._failure_noted():
            if self._lock is None:
                self._lock, self._name_is_synced = Lock(new_path(self._home)), False
                self._lock.acquire(wait=True)
            while line:
                line = line[os.write(self._lock.descriptor, line) :]

    def sync(self) -> None:
        """What is appended outlives this process at once, and the host only after this."""
        if self._lock is not None:
            with self._failure_noted():
                os.fdatasync(self._lock.descriptor)
                for folder in () if self._name_is_synced else (self._lock.path.parent, self._home):
                    sync_folder(folder)
                self._name_is_synced = True

    def close(self, *, keep: bool) -> None:
        lock, self._lock, self._broken = self._lock, None, False
        if lock is not None:
            try:
                lock.abandon() if keep else lock.release()
            except OSError as error:
                self._on_error(f"cannot remove the journal {lock.path}: {error}")

    @contextlib.contextmanager
    def _failure_noted(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._on_error(f"cannot write a journal in {self._home / _FOLDER}: {error.strerror or error}")
            self.close(keep=False)  # it would name as in flight what has long since finished
            self._broken = True
