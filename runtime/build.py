"""What a `build` function is told, and what it can answer."""

import io
import pickle
import re
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import msgpack

from tunepool.protocol import tags
from tunepool.protocol.types import Blob, Target
from tunepool.runtime.payload.code import CannotSend, CodePickler

_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}")
_FILES = b"files"  # no pickle begins so, and the client can save them without running a user's code
_target: ContextVar[Target | None] = ContextVar("target")


class Files(dict[str, bytes]):
    """A result of `build` whose entries are saved as files in the winner's folder."""


class TooLarge(Exception):
    """Raised in `build` or `fn`, it gives the config the status `too_large`."""


def build_target() -> Target | None:
    """Inside `build`, the GPU that it is for, with `arch` and `shared_memory`. None for a cpu device."""
    try:
        return _target.get()
    except LookupError:
        raise RuntimeError("build_target() is for the thread in which tunepool calls build") from None


def pack_for_build(value: object, what: str) -> Blob:
    """With the text of the user's files: a kernel language's compiler reads it, and may be on another host."""
    return CodePickler(with_text=True).pack(value, what)


def call_build(build: Callable[[Any], object], request: tuple[object, Target | None]) -> Blob:
    config, target = request
    token = _target.set(target)
    try:
        built = build(config)
    finally:
        _target.reset(token)
    if type(built) is not Files:
        return _StoredPickler().pack(built, "the result of build")
    if not built:
        raise CannotSend("build returned Files without any file")
    for name, data in built.items():
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise CannotSend(
                f"build returned Files with the name {name!r}: use letters, digits and _.+-, and no folder"
            )
        if not isinstance(data, bytes):
            raise CannotSend(f"build returned Files in which {name} is {type(data).__name__}, not bytes")
    return Blob(_FILES + msgpack.packb(dict(built)))


def files_in(artifact: bytes) -> Files | None:
    return Files(msgpack.unpackb(artifact[len(_FILES) :])) if artifact.startswith(_FILES) else None


def result_of_build(artifact: bytes) -> Any:
    """Return what `build` returned, from the bytes that `call_build` made of it."""
    return files_in(artifact) or _StoredUnpickler(io.BytesIO(artifact)).load()


class _StoredPickler(CodePickler):
    """This pickler names tunepool's own classes and functions by their tags, since its pickles go into the store."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            tag = tags.TAGS.get(f"{value.__module__}.{value.__qualname__}")
            if tag is not None:
                return tags.find, (tag,)
        return super().reducer_override(value)


class _StoredUnpickler(pickle.Unpickler):
    """This unpickler also reads the pickles that name a tag as if it were a module path, as older stores have them."""

    def find_class(self, module: str, name: str) -> Any:
        package, _, path = module.partition(".")
        tag = f"{path}:{name}"
        if package == "tunepool" and tag in tags.LOCATIONS:
            return tags.find(tag)
        return super().find_class(module, name)


PICKLE_FILE, FILE_PREFIX = "build.pickle", "build-"


def build_to_files(artifact: bytes) -> dict[str, bytes]:
    files = files_in(artifact)
    return {PICKLE_FILE: artifact} if files is None else {FILE_PREFIX + name: data for name, data in files.items()}


def build_from_files(files: Mapping[str, bytes]) -> Any:
    if PICKLE_FILE in files:
        return result_of_build(files[PICKLE_FILE])
    return Files({name.removeprefix(FILE_PREFIX): data for name, data in files.items()}) or None


def build_files_in(folder: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: data for name, data in folder.items() if name == PICKLE_FILE or name.startswith(FILE_PREFIX)}
