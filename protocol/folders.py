"""Temporary folders that do not outlast their owners for long, however those end."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tunepool.protocol import settings

_PREFIX = "tunepool-"
_LONGEST_PARENT = 70  # bytes, which leaves room for a socket's name


class PrivateFolder:
    """Of mode 0700. It holds a lock, by which `remove_abandoned` knows that it is in use."""

    def __init__(self) -> None:
        os.makedirs(_parent(), exist_ok=True)  # a cleaner may have removed the temporary folder itself
        self._owner, self.path = os.getpid(), tempfile.mkdtemp(prefix=_PREFIX, dir=_parent())
        self._lock = (unready := Path(self.path, "unready")).open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        unready.rename(unready.with_name(_lock_name()))

    def close(self) -> None:
        """A fork leaves it to its parent."""
        if self._owner == os.getpid():
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def remove_abandoned() -> None:
    """The private folders of this user's processes that were killed."""
    for folder in Path(_parent()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # in use, gone meanwhile, or no such folder
            if folder.lstat().st_uid == os.geteuid():
                with (folder / _lock_name()).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


def own_folder(folder: Path) -> Path:
    """Made again if it has been swept away."""
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user; set TMPDIR to a folder of your own")
    return folder


def worker_folder() -> str | None:
    """In a worker, a folder that is removed when it ends."""
    if (scratch := settings.worker_scratch()) is None:
        return None
    own_folder(scratch.parent)
    scratch.mkdir(exist_ok=True)
    return str(scratch)


@contextlib.contextmanager
def temporary_files_end_with_the_worker() -> Iterator[None]:
    """For a compiler, which leaves its files behind when it is killed. A user's `build` may want to keep its own."""
    if (folder := worker_folder()) is None:
        yield
        return
    before, tempfile.tempdir = tempfile.tempdir, folder
    try:
        with settings.temporary_folder_of_programs(folder):
            yield
    finally:
        tempfile.tempdir = before


def _parent() -> str:
    parent = tempfile.gettempdir()
    return parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp"


def _lock_name() -> str:
    """Hosts that share a folder may not see each other's locks."""
    return "lock-" + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
