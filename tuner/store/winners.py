"""The winners' folders: `winners/<problem>/<trial>.<generation>/`.

A folder cannot be renamed over another, so each save has a new name, and removes the older ones afterwards.
Whoever changes a problem's folders holds its turn.
"""

import contextlib
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tunepool.runtime.host.files import sync_folder, write_synced
from tunepool.store.errors import StoreError, UnknownFormat

FOLDER = "winners"
RESULT = "result.json"
MANIFEST = "manifest.json"
MANIFEST_FORMAT = 1
_STAGING = ".staging-"
FolderContents = dict[str, bytes]  # by name


@dataclass(frozen=True)
class Winner:
    folder: Path
    files: FolderContents


class Winners:
    """Those of one problem."""

    def __init__(self, home: Path, problem: str) -> None:
        self._folder = home / FOLDER / problem

    def intact(self, on_error: Callable[[str], None]) -> dict[str, Winner]:
        """By trial."""
        found = {}
        for folder in self._published():
            try:
                found[_trial(folder)] = Winner(folder, _read(folder))
            except StoreError as error:
                if folder.exists():  # else it was replaced while it was read
                    on_error(str(error))
        return found

    def note_use(self) -> None:
        """Record a cache hit as the time of the problem's folder. A write to the database would wait for the disk."""
        with contextlib.suppress(OSError):  # a read-only store serves hits all the same
            os.utime(self._folder)

    def used_at(self) -> float:
        """Return when a winner was last saved, imported or used, or 0 if there is none."""
        with errors_named("read", self._folder), contextlib.suppress(FileNotFoundError):
            return self._folder.stat().st_mtime
        return 0

    def publish(self, trial: str, files: Mapping[str, bytes]) -> None:
        with self.staged(trial, files) as commit:
            commit()

    @contextlib.contextmanager
    def staged(self, trial: str, files: Mapping[str, bytes]) -> Iterator[Callable[[], None]]:
        """Write the folder out of sight, and give the function that puts it in place."""

        def commit() -> None:
            older = [folder for folder in self._published() if _trial(folder) == trial]
            staging.rename(self._folder / f"{trial}.{time.time_ns()}")
            for folder in (self._folder, self._folder.parent):
                sync_folder(folder)
            for folder in older:
                self._remove(folder)

        staging = self._staging_name()
        with errors_named("save a winner in", self._folder):
            try:
                staging.mkdir(parents=True)
                for name, data in {**files, MANIFEST: manifest_of(files)}.items():
                    write_synced(staging / name, data)
                sync_folder(staging)
                _read(staging)
                yield commit
            finally:
                shutil.rmtree(staging, ignore_errors=True)  # what resists is left to `prune`
                self._remove_if_empty()

    def prune(self, keep: Container[str] = ()) -> None:
        """Remove the folders of all other trials, and what a killed process has left."""
        with errors_named("clear", self._folder):
            for leftover in self._folder.glob(f"{_STAGING}*"):
                shutil.rmtree(leftover)
            for folder in self._published():
                if _trial(folder) not in keep:
                    self._remove(folder)
            self._remove_if_empty()

    def _published(self) -> list[Path]:
        """Oldest first."""
        with errors_named("read", self._folder), contextlib.suppress(FileNotFoundError):
            return sorted(folder for folder in self._folder.iterdir() if not folder.name.startswith("."))
        return []

    def _staging_name(self) -> Path:
        return self._folder / f"{_STAGING}{uuid.uuid4().hex}"

    def _remove(self, folder: Path) -> None:
        try:
            _read(folder)
        except StoreError as error:
            if isinstance(error, UnknownFormat):
                return
        if folder.is_dir():
            shutil.rmtree(folder.rename(self._staging_name()))  # so that no reader sees half of it
        else:
            folder.unlink()

    def _remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):  # mostly because it is not
            self._folder.rmdir()


def _trial(folder: Path) -> str:
    return folder.name.partition(".")[0]


def _read(folder: Path) -> FolderContents:
    try:
        names = {name for name in os.listdir(folder) if not name.startswith(".")}  # file systems add hidden ones
        return verified_files(f"the winner's folder {folder}", names, lambda name: (folder / name).read_bytes())
    except OSError as error:
        raise StoreError(f"cannot read the winner's folder {folder}: {error}") from error


def manifest_of(files: Mapping[str, bytes]) -> bytes:
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return json.dumps({"format": MANIFEST_FORMAT, "sha256": sums}, indent=2).encode()


def verified_files(what: str, names: set[str], read: Callable[[str], bytes]) -> FolderContents:
    """The files that are there, if they are just those that their manifest lists."""

    def damaged(how: str) -> StoreError:
        return StoreError(f"{what} is damaged: {how}")

    if MANIFEST not in names:
        raise damaged(f"it lacks {MANIFEST}")
    try:
        manifest = json.loads(read(MANIFEST))
        if manifest["format"] > MANIFEST_FORMAT:
            raise UnknownFormat(what, manifest["format"], MANIFEST_FORMAT)
        sums = dict(manifest["sha256"])
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from error
    for name in sorted(sums.keys() ^ (names - {MANIFEST})):
        raise damaged(f"it lacks {name}" if name in sums else f"{name} does not belong in it")
    files = {name: read(name) for name in sums}
    for name, data in files.items():
        if hashlib.sha256(data).hexdigest() != sums[name]:
            raise damaged(f"{name} does not match its checksum")
    return files


@contextlib.contextmanager
def errors_named(verb: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot {verb} {folder}: {error}") from error
