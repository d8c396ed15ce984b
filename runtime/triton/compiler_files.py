"""Triton's compiler reads files that a launch names: libdevice, other `extern_libs`, and an `ir_override`.

A path means nothing on another host, so these files travel as bytes, each under an alias of its path. A worker puts
them into Triton's cache, and has Triton's options point there.
"""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime.cache import get_cache_manager

from tunepool.protocol.types import Blob, digest

LIBDEVICE = "libdevice"  # the name of this library in `extern_libs`, and the alias of a client's default one
SUFFIXES = (".bc", ".ll", ".llir", ".ptx", ".ttgir", ".ttir")

_received: dict[str, Blob] = {}  # by alias


def alias_of(path: str) -> str:
    """Return the name under which a file travels. It keeps the suffix, from which Triton tells the stage of an IR."""
    return digest(os.path.normpath(path)) + Path(path).suffix


def read(path: str) -> Blob:
    """Return a file's contents. They are read and hashed again only if the file has changed."""
    found = os.stat(path)
    return _read(path, (found.st_ino, found.st_size, found.st_mtime_ns))


@functools.lru_cache(maxsize=256)
def _read(path: str, version: object) -> Blob:
    return Blob(Path(path).read_bytes())


def receive(files: Mapping[str, Blob]) -> None:
    """Have Triton in this worker use these files, given by alias, in place of those at their paths."""
    if files:
        _redirect_options()
        _received.update(files)


@functools.cache
def _redirect_options() -> None:
    """Patch the one place through which all of Triton's options pass, for the rest of the process."""
    tritons_post_init = CUDAOptions.__post_init__

    def post_init(options: Any) -> None:
        libraries = dict(options.extern_libs or {})
        if not libraries.get(LIBDEVICE) and LIBDEVICE in _received:
            libraries[LIBDEVICE] = LIBDEVICE
        object.__setattr__(options, "extern_libs", {name: _local_path(path) for name, path in libraries.items()})
        object.__setattr__(options, "ir_override", _local_path(options.ir_override))
        tritons_post_init(options)

    CUDAOptions.__post_init__ = post_init


def _local_path(path: str | None) -> str | None:
    """Return where this host has the file with that path or alias."""
    if not path:
        return path
    contents = _received.get(path) or _received.get(alias_of(path))
    if contents is None:
        if LIBDEVICE in _received and path.endswith(SUFFIXES) and not os.path.exists(path):
            raise FileNotFoundError(
                f"{path} is not on this host, and the client has not sent it. If the client has this file, compute its "
                "path there, and keep that in a global, an argument or a config"
            )
        return path
    cache = get_cache_manager(contents.name)
    name = f"file{Path(path).suffix}"
    return str(cache.get_file(name) or cache.put(contents.data, name))
