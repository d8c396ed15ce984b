"""Files that appear whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path

from tunepool.runtime.host.files import write_synced
from tunepool.store.store import is_part_of_a_store

AnyPath = str | os.PathLike[str]


def publish(path: AnyPath, data: bytes) -> Path:
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'no regular file'}")
    if is_part_of_a_store(path):
        raise ValueError(f"cannot write {path}: it is part of a store. Give the export another name")
    target = Path(os.path.realpath(path))  # a link stays a link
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
