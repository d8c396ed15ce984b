"""This package writes each of its files through `write_export`, so that the file appears whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path

from tunepool.runtime.host.files import write_synced
from tunepool.store.store import is_part_of_a_store

AnyPath = str | os.PathLike[str]


def write_export(path: AnyPath, data: bytes) -> Path:
    """Write or replace a file atomically, and return its path. A symbolic link and the old file's mode are kept."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'no regular file'}")
    if is_part_of_a_store(path):
        raise ValueError(f"cannot write {path}: it is part of a store. Give the export another name")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".tunepool-{uuid.uuid4().hex}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_synced(draft, data)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        reason = f"{error.filename} is no folder" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(f"cannot write {path}: {reason}") from error
    return path
