"""Each winner has a folder, `winners/<problem>/<trial>.<generation>/`, with its binaries and a manifest of checksums.

A folder cannot be renamed over another, so each save has a new name, and removes the older ones afterwards.
Hold a problem's lock while you change its folders.
"""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunepool.runtime.host.files import sync_folder, write_synced
from tunepool.store.errors import StoreError, UnknownFormat

FOLDER = "winners"
RESULT = "result.json"
SOURCE = "source.py"
LAUNCH = "launch.json"
MANIFEST = "manifest.json"
MANIFEST_FORMAT = 1
_STAGING_PREFIX = ".staging-"  # Readers ignore such a folder, which is being written or removed.

FolderContents = dict[str, bytes]  # by file name


@dataclass(frozen=True)
class Winner:
    """A Winner is a folder that has been read and has matched its checksums."""

    folder: Path
    files: FolderContents

    @property
    def result(self) -> dict[str, Any]:
        """Return the summary of the search that the folder holds, which is empty if it holds none."""
        return dict(json.loads(self.files.get(RESULT, "{}")))


class Winners:
    """This class reads, writes and removes the winners' folders of one problem."""

    def __init__(self, home: Path, problem: str) -> None:
        self._folder = home / FOLDER / problem

    def intact(self, on_error: Callable[[str], None]) -> dict[str, Winner]:
        """Return each trial's newest intact folder, by trial, and report the damaged ones to `on_error`."""
        found = {}
        for folder in self._published():
            try:
                found[_trial_of(folder)] = Winner(folder, _read(folder))
            except StoreError as error:
                if folder.exists():  # Otherwise it was replaced while it was being read.
                    on_error(str(error))
        return found

    def note_use(self) -> None:
        """Record a cache hit as the time of the problem's folder. A write to the database would wait for the disk."""
        with suppress(OSError):  # A read-only store still serves hits.
            os.utime(self._folder)

    def used_at(self) -> float:
        """Return when a winner was last saved, imported or used, or 0 if there is none."""
        with as_store_error("read", self._folder), suppress(FileNotFoundError):
            return self._folder.stat().st_mtime
        return 0

    def is_unused_copy(self) -> bool:
        """Return whether `used_at` is only the time at which a tool such as `cp -r` has copied the folder.

        A copy fills a winner's folder after it has made it. `publish` and `note_use` change the parent last.
        """
        used_at = self.used_at()
        with as_store_error("read", self._folder), suppress(FileNotFoundError):
            return any(folder.stat().st_mtime >= used_at for folder in self._published())
        return False  # A winner was replaced just now.

    def publish(self, trial: str, files: Mapping[str, bytes]) -> None:
        """Write a trial's folder, in place of any that it had. A reader sees either the old files or the new."""
        with self.staged(trial, files) as commit:
            commit()

    @contextmanager
    def staged(self, trial: str, files: Mapping[str, bytes]) -> Iterator[Callable[[], None]]:
        """Write a trial's folder under a hidden name, and yield the function that publishes it."""
        staging = self._new_staging_path()

        def commit() -> None:
            older = [folder for folder in self._published() if _trial_of(folder) == trial]
            staging.rename(self._folder / f"{trial}.{time.time_ns()}")
            sync_folder(self._folder)
            sync_folder(self._folder.parent)
            for folder in older:
                self._remove(folder)

        with as_store_error("save a winner in", self._folder):
            try:
                staging.mkdir(parents=True)
                for name, data in {**files, MANIFEST: manifest_of(files)}.items():
                    write_synced(staging / name, data)
                sync_folder(staging)
                _read(staging)  # This raises unless the files read back intact.
                yield commit
            finally:
                shutil.rmtree(staging, ignore_errors=True)  # If this fails, `prune` removes the folder later.
                self._remove_if_empty()

    def prune(self, keep: Container[str] = ()) -> None:
        """Remove the folders of all trials that are not in `keep`, and any that a killed process has left staged."""
        with as_store_error("clear", self._folder):
            for leftover in self._folder.glob(f"{_STAGING_PREFIX}*"):
                shutil.rmtree(leftover)
            for folder in self._published():
                if _trial_of(folder) not in keep:
                    self._remove(folder)
            self._remove_if_empty()

    def _published(self) -> list[Path]:
        """Return the folders that are not hidden. Those of one trial come oldest first."""
        with as_store_error("read", self._folder), suppress(FileNotFoundError):
            return sorted(folder for folder in self._folder.iterdir() if not folder.name.startswith("."))
        return []

    def _new_staging_path(self) -> Path:
        return self._folder / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"

    def _remove(self, folder: Path) -> None:
        """Remove a winner's folder, unless a later version of tunepool wrote it."""
        try:
            _read(folder)
        except UnknownFormat:
            return
        except StoreError:
            pass  # A damaged folder is removed like any other.
        if folder.is_dir():
            hidden = folder.rename(self._new_staging_path())  # No reader may see half of it.
            shutil.rmtree(hidden)
        else:
            folder.unlink()

    def _remove_if_empty(self) -> None:
        with suppress(OSError):  # Usually the folder is not empty.
            self._folder.rmdir()


def _trial_of(folder: Path) -> str:
    return folder.name.partition(".")[0]


def read_folder(folder: Path) -> FolderContents:
    """Return the files of a winner's folder. Raise StoreError if it is damaged, and OSError if it cannot be read."""
    names = {name for name in os.listdir(folder) if not name.startswith(".")}  # Some file systems add hidden files.
    return verified_files(f"the winner's folder {folder}", names, lambda name: (folder / name).read_bytes())


def _read(folder: Path) -> FolderContents:
    """Return the files of a winner's folder, and raise StoreError whatever the trouble is."""
    try:
        return read_folder(folder)
    except OSError as error:
        raise StoreError(f"cannot read the winner's folder {folder}: {error}") from error


def manifest_of(files: Mapping[str, bytes]) -> bytes:
    """Return the contents of the manifest that lists these files with their checksums."""
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return json.dumps({"format": MANIFEST_FORMAT, "sha256": checksums}, indent=2).encode()


def verified_files(what: str, names: set[str], read: Callable[[str], bytes]) -> FolderContents:
    """Read the files of a folder or an archive, and raise StoreError unless they are just what its manifest lists.

    `names` are the files that exist, and `what` describes the folder or archive in an error.
    """

    def damaged(how: str) -> StoreError:
        return StoreError(f"{what} is damaged: {how}")

    if MANIFEST not in names:
        raise damaged(f"it lacks {MANIFEST}")
    try:
        manifest = json.loads(read(MANIFEST))
        if manifest["format"] > MANIFEST_FORMAT:
            raise UnknownFormat(what, manifest["format"], MANIFEST_FORMAT)
        checksums = dict(manifest["sha256"])
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from error
    missing_or_extra = checksums.keys() ^ (names - {MANIFEST})
    if missing_or_extra:
        name = min(missing_or_extra)
        raise damaged(f"it lacks {name}" if name in checksums else f"{name} does not belong in it")
    files = {name: read(name) for name in checksums}
    for name, data in files.items():
        if hashlib.sha256(data).hexdigest() != checksums[name]:
            raise damaged(f"{name} does not match its checksum")
    return files


@contextmanager
def as_store_error(verb: str, folder: Path) -> Iterator[None]:
    """Turn an OSError into a StoreError that says "cannot <verb> <folder>"."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot {verb} {folder}: {error}") from error
