"""An archive carries results from one store to another. It is a zip file of a database, winners and a manifest."""

import lzma
import os
import re
import sqlite3
import tempfile
import uuid
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from tunepool.protocol.types import Problem
from tunepool.store import winners
from tunepool.store.database import FILE_NAME, Database
from tunepool.store.errors import StoreError, UnknownFormat
from tunepool.store.store import Store, is_part_of_a_store
from tunepool.store.winners import FolderContents, Winners

_ID = "[0-9a-f]{32}"
_WINNER_FILE = re.compile(rf"{winners.FOLDER}/(?P<problem>{_ID})/(?P<trial>{_ID})/(?P<name>[^/.\0][^/\0]*)")
# The error that `zipfile` raises depends on which byte is wrong.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, RuntimeError, ValueError)


def write(store: Store, problems: Sequence[Problem], path: Path, on_error: Callable[[str], None]) -> None:
    """Write the problems' results to an archive, which appears whole or not at all."""
    if is_part_of_a_store(path):
        raise StoreError(f"cannot write {path}: it is part of a store. Give the export another name")
    files: FolderContents = {}
    for problem in problems:
        for trial, winner in Winners(store.folder, problem.id).intact(on_error).items():
            for name, data in winner.files.items():
                files[f"{winners.FOLDER}/{problem.id}/{trial}/{name}"] = data
    try:
        files[FILE_NAME] = _database_file_of(store, problems)
        _write_zip(path, {winners.MANIFEST: winners.manifest_of(files), **files})
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror or error}") from error


def _database_file_of(store: Store, problems: Sequence[Problem]) -> bytes:
    """Return the contents of a new SQLite file that holds only these problems, and their audits."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, FILE_NAME)
        with store.opened("export") as source, closing(Database(path)) as copy:
            # Without its kernel's audits, a winner that they have ruled out would be used again.
            audits = [each.audit for name in {problem.name for problem in problems} for each in source.ruled_out(name)]
            copy.copy_from(source, {problem.id for problem in (*problems, *audits)})
        return path.read_bytes()


def _write_zip(path: Path, files: FolderContents) -> None:
    draft = path.parent / f".tunepool-{uuid.uuid4().hex}"
    with draft.open("xb") as file:
        try:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, data in files.items():
                    archive.writestr(name, data)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def read_into(store: Store, path: Path) -> list[Problem]:
    """Add an archive's results to the store, and return their problems.

    The whole archive is checked before anything is written, and every folder is written before anything takes effect.
    """
    files = _read_zip(path)
    with ExitStack() as stack:
        source, problems = _open_database(path, files.pop(FILE_NAME, b""), stack)
        folders = _winners_folders(path, files, {problem.id for problem in problems})
        database = stack.enter_context(store.opened("write", create=True))
        # The problems are not locked, since there may be thousands. A search that prunes one meanwhile can do no worse
        # than fail the import.
        commits = [
            stack.enter_context(Winners(store.folder, problem).staged(trial, contents))
            for (problem, trial), contents in folders.items()
        ]
        database.copy_from(source, (problem.id for problem in problems))
        for commit in commits:
            commit()
    return problems


def _read_zip(path: Path) -> FolderContents:
    """Return the archive's files, once they have been verified against its manifest."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {entry.filename for entry in archive.infolist() if not entry.is_dir()}
            return winners.verified_files(f"the archive {path}", names, archive.read)
    except StoreError:
        raise  # It is a RuntimeError, which the last clause would catch.
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror or error}") from error
    except _ZIP_ERRORS as error:
        raise StoreError(f"{path} is damaged, or is no archive of `tunepool results export`: {error}") from error


def _open_database(path: Path, contents: bytes, stack: ExitStack) -> tuple[Database, list[Problem]]:
    """Open a temporary copy of the archive's database until `stack` closes, and return it with its problems."""
    if not contents:
        raise StoreError(f"the archive {path} is damaged: it lacks {FILE_NAME}")
    try:
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), FILE_NAME)
        copy.write_bytes(contents)
        database = stack.enter_context(closing(Database(copy)))
        problems = database.problems()
        for problem in problems:
            database.load(problem.id)  # This raises if a row is malformed.
            database.description(problem.id)
            if not re.fullmatch(_ID, problem.id):  # The id will become the name of a folder.
                raise ValueError(f"{problem.id!r} is no id")
    except UnknownFormat as error:
        raise UnknownFormat(f"the store in the archive {path}", error.found, error.known) from None
    except OSError as error:
        raise StoreError(f"cannot unpack {path}: {error}") from error
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise StoreError(f"the archive {path} is damaged: {error}") from error
    return database, problems


def _winners_folders(path: Path, files: FolderContents, problems: set[str]) -> dict[tuple[str, str], FolderContents]:
    """Group the archive's files by problem and trial, and refuse any file that is not a winner's of these problems."""
    folders: defaultdict[tuple[str, str], FolderContents] = defaultdict(dict)
    for name, data in files.items():
        parts = _WINNER_FILE.fullmatch(name)
        if parts is None or parts["problem"] not in problems:
            raise StoreError(f"the archive {path} is damaged: {name!r} does not belong in it")
        folder = folders[parts["problem"], parts["trial"]]
        folder[parts["name"]] = data
    return folders
