"""Temporary folders, file locks, and writes that survive a loss of power.

The locks are plain `flock` and not `filelock`'s: a journal is locked through the descriptor that it is written to, and
a forked child, such as a data loader, must not keep a dead parent's lock.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tunepool.runtime.host import env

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
    if (scratch := env.worker_scratch()) is None:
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
        with env.temporary_folder_of_programs(folder):
            yield
    finally:
        tempfile.tempdir = before


def _parent() -> str:
    parent = tempfile.gettempdir()
    return parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp"


def _lock_name() -> str:
    """Hosts that share a folder may not see each other's locks."""
    return "lock-" + Path("/proc/sys/kernel/random/boot_id").read_text().strip()


_held: set["Lock"] = set()


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = -1

    def acquire(self, *, wait: bool, create: bool = True) -> bool:
        if create:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0), 0o666)
            _held.add(self)
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if self._is_in_place():
                    return True
            except BaseException as error:
                self.abandon()
                if isinstance(error, BlockingIOError):
                    return False
                raise
            self.abandon()  # the last holder has removed this file

    def release(self) -> None:
        """Remove the file."""
        try:
            if self in _held and self._is_in_place():
                self.path.unlink()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Leave the file, as a death would."""
        if self in _held:
            _held.remove(self)
            os.close(self.descriptor)

    def _is_in_place(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        return False


def _abandon_all() -> None:
    for lock in list(_held):
        lock.abandon()


os.register_at_fork(after_in_child=_abandon_all)


def write_synced(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in it last."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
