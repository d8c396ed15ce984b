"""Tuned results as one file: a zip of a small store, with a manifest."""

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
from tunepool.store.winners import FolderContents

_ID = "[0-9a-f]{32}"
_WINNERS_FILE = re.compile(rf"{winners.FOLDER}/({_ID})/({_ID})/([^/.\0][^/\0]*)")
# What `zipfile` raises depends on which byte is wrong.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, RuntimeError, ValueError)


def write(home: Store, problems: Sequence[Problem], path: Path, on_error: Callable[[str], None]) -> None:
    """The file appears whole or not at all."""
    if is_part_of_a_store(path):
        raise StoreError(f"cannot write {path}: it is part of a store. Give the export another name")
    files: FolderContents = {}
    for problem in problems:
        for trial, winner in winners.Winners(home.folder, problem.id).intact(on_error).items():
            files |= {f"{winners.FOLDER}/{problem.id}/{trial}/{name}": data for name, data in winner.files.items()}
    draft = path.parent / f".tunepool-{uuid.uuid4().hex}"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            with home.up_to_date("export") as source, closing(Database(Path(scratch, FILE_NAME))) as copy:
                copy.copy_from(source, (problem.id for problem in problems))
            files[FILE_NAME] = Path(scratch, FILE_NAME).read_bytes()
        with draft.open("xb") as file:
            try:
                with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                    for name, data in {winners.MANIFEST: winners.manifest_of(files), **files}.items():
                        archive.writestr(name, data)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror or error}") from error


def read_into(home: Store, path: Path) -> list[Problem]:
    """All of the archive is checked before anything is written, and all is written before anything takes effect."""
    files = _unpacked(path)
    with ExitStack() as stack:
        source, problems = _opened(path, files.pop(FILE_NAME, b""), stack)
        folders = _folders(path, files, {problem.id for problem in problems})
        database = stack.enter_context(home.up_to_date("write", create=True))
        # No turn is taken for each of thousands of problems: a search that prunes meanwhile only fails the import.
        commits = [
            stack.enter_context(winners.Winners(home.folder, problem).staged(trial, contents))
            for (problem, trial), contents in folders.items()
        ]
        database.copy_from(source, (problem.id for problem in problems))
        for commit in commits:
            commit()
    return problems


def _unpacked(path: Path) -> FolderContents:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {entry.filename for entry in archive.infolist() if not entry.is_dir()}
            return winners.verified_files(f"the archive {path}", names, archive.read)
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror or error}") from error
    except _ZIP_ERRORS as error:
        raise StoreError(f"{path} is damaged, or is no archive of `tunepool results export`: {error}") from error


def _opened(path: Path, contents: bytes, stack: ExitStack) -> tuple[Database, list[Problem]]:
    if not contents:
        raise StoreError(f"the archive {path} is damaged: it lacks {FILE_NAME}")
    try:
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), FILE_NAME)
        copy.write_bytes(contents)
        source = stack.enter_context(closing(Database(copy)))
        for problem in (problems := source.problems()):
            source.load(problem.id)
            if not re.fullmatch(_ID, problem.id):  # it names a folder
                raise ValueError(f"{problem.id!r} is no id")
    except UnknownFormat as error:
        raise UnknownFormat(f"the store in the archive {path}", *error.formats) from None
    except OSError as error:
        raise StoreError(f"cannot unpack {path}: {error}") from error
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise StoreError(f"the archive {path} is damaged: {error}") from error
    return source, problems


def _folders(path: Path, files: FolderContents, problems: set[str]) -> dict[tuple[str, str], FolderContents]:
    folders: defaultdict[tuple[str, str], FolderContents] = defaultdict(dict)
    for name, data in files.items():
        if not (parts := _WINNERS_FILE.fullmatch(name)) or parts[1] not in problems:
            raise StoreError(f"the archive {path} is damaged: {name!r} does not belong in it")
        folders[parts[1], parts[2]][parts[3]] = data
    return folders
