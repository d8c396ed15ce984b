"""How the result of `build` lies in a winner's folder."""

from collections.abc import Mapping
from typing import Any

from tunepool.protocol.payload.building import Files, files_in, result_of_build

_PICKLE, _PREFIX = "build.pickle", "build-"


def to_files(artifact: bytes) -> dict[str, bytes]:
    files = files_in(artifact)
    return {_PICKLE: artifact} if files is None else {_PREFIX + name: data for name, data in files.items()}


def among(folder: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: data for name, data in folder.items() if name == _PICKLE or name.startswith(_PREFIX)}


def from_files(files: Mapping[str, bytes]) -> Any:
    if _PICKLE in files:
        return result_of_build(files[_PICKLE])
    return Files({name.removeprefix(_PREFIX): data for name, data in files.items()}) or None
