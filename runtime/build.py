"""This file calls a user's `build` function, and turns its result into an artifact and into a winner's files."""

import pickle
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import msgpack

from tunepool.protocol.types import Blob, Target
from tunepool.runtime.payload.code import CannotSend, CodePickler

# A winner's folder holds the result of `build` as one pickle, or else as one prefixed file for each entry of a Files.
_PICKLE_FILE = "build.pickle"
_FILE_PREFIX = "build-"

_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}")
# An artifact that holds Files begins with these bytes, as no pickle does. The client saves it without unpickling.
_FILES_MARKER = b"files"

_target: ContextVar[Target | None] = ContextVar("target")


class Files(dict[str, bytes]):
    """`build` returns Files to have each entry saved as a file in the winner's folder."""


class TooLarge(Exception):
    """`build` or `fn` raises TooLarge to give the config the status `too_large`."""


def build_target() -> Target | None:
    """Return the GPU that the running `build` compiles for, or None for a cpu device.

    The result has the attributes `arch` and `shared_memory`.
    """
    try:
        return _target.get()
    except LookupError:
        raise RuntimeError("build_target() is for the thread in which tunepool calls build") from None


def pack_for_build(value: object, what: str) -> Blob:
    """Pickle a value with the source of the user's files, which a compiler on another host may need to read."""
    return CodePickler(with_text=True).pack(value, what)


def call_build(build: Callable[[Any], object], request: tuple[object, Target | None]) -> Blob:
    """Call `build` for a config and a target, and return its result as an artifact."""
    config, target = request
    token = _target.set(target)
    try:
        built = build(config)
    finally:
        _target.reset(token)
    if type(built) is Files:
        return _pack_files(built)
    return CodePickler(by_tags=True).pack(built, "the result of build")


def _pack_files(files: Files) -> Blob:
    if not files:
        raise CannotSend("build returned Files without any file")
    for name, data in files.items():
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise CannotSend(
                f"build returned Files with the name {name!r}: use letters, digits and _.+-, and no folder"
            )
        if not isinstance(data, bytes):
            raise CannotSend(f"build returned Files in which {name} is {type(data).__name__}, not bytes")
    return Blob(_FILES_MARKER + msgpack.packb(dict(files)))


def _files_in(artifact: bytes) -> Files | None:
    """Return the Files that an artifact holds, or None if it is a pickle."""
    if not artifact.startswith(_FILES_MARKER):
        return None
    return Files(msgpack.unpackb(artifact[len(_FILES_MARKER) :]))


def result_of_build(artifact: bytes) -> Any:
    """Return what `build` returned, from the bytes that `call_build` made of it."""
    return _files_in(artifact) or pickle.loads(artifact)


def build_to_files(artifact: bytes) -> dict[str, bytes]:
    """Return the files, by name, in which a winner's folder keeps an artifact of `build`."""
    files = _files_in(artifact)
    if files is None:
        return {_PICKLE_FILE: artifact}
    return {_FILE_PREFIX + name: data for name, data in files.items()}


def build_from_files(files: Mapping[str, bytes]) -> Any:
    """Return what `build` returned, from the files that `build_to_files` gave, or None if there are none."""
    if _PICKLE_FILE in files:
        return result_of_build(files[_PICKLE_FILE])
    return Files({name.removeprefix(_FILE_PREFIX): data for name, data in files.items()}) or None


def build_files_in(folder: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files of a winner's folder that `build_to_files` gave."""
    return {name: data for name, data in folder.items() if name == _PICKLE_FILE or name.startswith(_FILE_PREFIX)}
