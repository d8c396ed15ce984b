"""This module reads and writes the files of a recording. It imports neither torch nor Triton.

    recording.json       names the format
    launches/<id>.json   one `SavedLaunch`, which is written after all the files that it names
    data/<sha256>        a storage's bytes, or a launch's pickle
    modules/             the user's own modules that a hook or a check imports in its body

Writers hold a lock, and each file appears whole or not at all. So any number of processes may record into one folder,
and may be killed.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tunepool.protocol.errors import BadValue
from tunepool.protocol.limits import format_bytes
from tunepool.protocol.types import MemoryKind
from tunepool.recordings.callers import Caller
from tunepool.runtime.host.files import Lock, sync_folder

KIND = "tunepool.recording"
FORMAT = 1
ALIGNMENT = 1024  # a storage's address is kept modulo this, since Triton specializes on alignment
PIECE_BYTES = 64 << 20

_MARKER = "recording.json"
_LOCK = ".lock"
_DRAFT = ".draft"


class DoesNotFit(Exception):
    """A launch would take a recording over its limit."""


class Data(Struct, frozen=True):
    """Data names one file in `data/`."""

    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(ge=0)]


class SavedRegion(Struct, frozen=True):
    """A saved region is one storage, or several that overlap."""

    kind: MemoryKind
    offset: Annotated[int, Meta(ge=0, lt=ALIGNMENT)]
    size: Annotated[int, Meta(ge=0)]
    data: Data | None  # None in a variant


class SavedLaunch(Struct, frozen=True):
    """A saved launch has all that is known of one launch without loading its pickle."""

    id: str  # of the result that the program looks for
    problem: str  # the id of its kernel and key, as the program has it
    is_variant: bool  # it is a later launch of its key, which needs only the winner's binary
    name: str
    module: str
    source: str  # a hash of the kernel's source
    key: str  # for people
    configs: int
    model: str  # of the device on which it was recorded
    python: str
    triton: str
    recorded_at: float
    run: str  # the same for all the processes of one `tunepool run`
    variables: dict[str, str]  # the compiler's
    own_modules: list[str]  # the user's, whose code the pickle holds
    pickle: Data
    regions: list[SavedRegion]
    caller: Caller = Caller()

    @property
    def title(self) -> str:
        return f"{self.name} ({self.key})"

    @property
    def files(self) -> list[Data]:
        return [self.pickle, *(region.data for region in self.regions if region.data)]


@dataclass(frozen=True)
class Contents:
    """Contents are bytes that can be read in pieces, once for their hash and again to be written."""

    data: Data
    pieces: Callable[[], Iterable[bytes]]

    @classmethod
    def of(cls, pieces: Callable[[], Iterable[bytes]]) -> "Contents":
        return cls(_hashed(pieces()), pieces)


class Recording:
    """A Recording is a folder of saved launches with their inputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.modules = path / "modules"
        self._launches = path / "launches"
        self._data = path / "data"

    # Writing.

    def create(self) -> None:
        """Make the recording, unless it is there. Raise `BadValue` if the folder holds anything else."""
        marker = self.path / _MARKER
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # The marker is the first file that another process adds, so it is looked for after the listing.
            is_empty = all(name.startswith(".") for name in os.listdir(self.path))
            if is_empty:
                with self._locked():
                    self._write(marker, [json.dumps({"kind": KIND, "format": FORMAT}).encode() + b"\n"])
        except OSError as error:
            raise BadValue(f"cannot record into {self.path}: {error.strerror or error}") from error
        if not marker.exists():
            raise BadValue(f"cannot record into {self.path}: it holds other files. Name a new or empty folder")
        self._check_format()

    def has(self, launch_id: str, run: str) -> bool:
        """Return whether this run has saved the launch. An earlier run's is replaced, since it may have had a bug."""
        path = self.path_of(launch_id)
        return path.exists() and read_launch(path).run == run

    def remove_unused(self) -> None:
        """Remove the data of launches that have been replaced or deleted, or were never finished."""
        with self._locked():
            self._remove_unused(kept=())

    def add(self, launch: SavedLaunch, contents: list[Contents], modules: Mapping[str, bytes], limit: int) -> None:
        """Save a launch with the contents of its files, and with modules by their paths. Hold at most `limit` bytes."""
        with self._locked():
            if self.has(launch.id, launch.run):
                return
            new = {each.data: each for each in contents if not (self._data / each.data.sha256).exists()}
            needed = sum(data.size for data in new)
            if self._held() + needed > limit:
                self._remove_unused(kept=launch.files)
                if self._held() + needed > limit:
                    raise too_large(needed, limit, self._held())
            for data, each in new.items():
                self._write(self._data / data.sha256, each.pieces(), data)
            for path, text in modules.items():
                self._write(self.modules / path, [text])
            self._write(self.path_of(launch.id), [json.dumps(msgspec.to_builtins(launch), indent=2).encode() + b"\n"])

    def _held(self) -> int:
        return sum(file.stat().st_size for file in self._data.glob("*"))

    def _remove_unused(self, kept: Iterable[Data]) -> None:
        used = {data.sha256 for data in kept}
        used.update(data.sha256 for launch in self.launches().values() for data in launch.files)
        for file in self._data.glob("[0-9a-f]" * 64):
            if file.name not in used:
                file.unlink()

    def _locked(self) -> Lock:
        return Lock(self.path / _LOCK)

    def _write(self, path: Path, pieces: Iterable[bytes], expected: Data | None = None) -> None:
        """Write a file under the lock. The next writer overwrites the draft that a killed one has left."""
        draft = self.path / _DRAFT
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                written = _hashed(pieces, file.write)
                file.flush()
                os.fsync(file.fileno())
            if expected not in (None, written):
                raise OSError("one of its inputs changed while it was being saved")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(path.parent)

    # Reading.

    def launches(self) -> dict[Path, SavedLaunch]:
        """Return the launches by their files, in the order of their recording. Raise `BadValue` for any damage."""
        if not (self.path / _MARKER).is_file():
            reason = f"it has no {_MARKER}" if self.path.is_dir() else "there is no such folder"
            raise BadValue(f"{self.path} is no recording of `tunepool run --record`: {reason}")
        self._check_format()
        found = {path: read_launch(path) for path in sorted(self._launches.glob("[!.]*.json"))}
        return dict(sorted(found.items(), key=lambda item: item[1].recorded_at))

    def verify(self, launches: Mapping[Path, SavedLaunch]) -> None:
        """Raise `BadValue` unless every file of these launches matches its checksum."""
        users = {data: path for path, launch in launches.items() for data in launch.files}
        with ThreadPoolExecutor() as threads:
            for data, trouble in zip(users, threads.map(self._damage_to, users), strict=True):
                if trouble:
                    raise BadValue(
                        f"the recording is damaged: {self._data / data.sha256} {trouble}. "
                        f"To tune or record the rest, remove it and {users[data]}"
                    )

    def read_into(self, data: Data, buffer: Any) -> None:
        """Fill a buffer of the right size with a file's bytes."""
        with (self._data / data.sha256).open("rb") as file:
            if file.readinto(buffer) != data.size:
                raise BadValue(f"{file.name} has changed while it was being read")

    def _damage_to(self, data: Data) -> str:
        try:
            with (self._data / data.sha256).open("rb") as file:
                found = _hashed(iter(lambda: file.read(PIECE_BYTES), b""))
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        return "" if found == data else "does not match its checksum"

    def _check_format(self) -> None:
        path = self.path / _MARKER
        marker = _read_json(path)
        if not isinstance(marker, dict) or marker.get("kind") != KIND or type(marker.get("format")) is not int:
            raise BadValue(f'{path} is damaged, or is not tunepool\'s: it must have "kind": "{KIND}" and a "format"')
        if not 1 <= marker["format"] <= FORMAT:
            found = marker["format"]
            raise BadValue(f"{self.path} has format {found}, and this tunepool reads up to format {FORMAT}: upgrade it")

    def path_of(self, launch_id: str) -> Path:
        """Return the file that describes a launch."""
        return self._launches / f"{launch_id}.json"


def too_large(needed: int, limit: int, held: int = 0) -> DoesNotFit:
    """Return the error for a launch that needs so many bytes, in a recording that holds `held` already."""
    already = f" beside the {format_bytes(held)} that the recording holds" if held else ""
    return DoesNotFit(f"it needs {format_bytes(needed)}{already}, and --record-limit is {format_bytes(limit)}")


def _hashed(pieces: Iterable[bytes], write: Callable[[bytes], object] = len) -> Data:
    """Return the hash and the size of some bytes, and hand each piece to `write` on the way."""
    checksum = hashlib.sha256()
    size = 0
    for piece in pieces:
        checksum.update(piece)
        size += len(piece)
        write(piece)
    return Data(checksum.hexdigest(), size)


def read_launch(path: Path) -> SavedLaunch:
    """Return the launch that a file describes. Raise `BadValue` if it is damaged."""
    try:
        return msgspec.convert(_read_json(path), SavedLaunch)
    except msgspec.ValidationError as error:
        raise BadValue(f"{path} is damaged: {error}") from error


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{path} is damaged: {error}") from error
