"""This file has temporary folders that do not outlast their owners for long, file locks, and durable writes.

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

_FOLDER_PREFIX = "tunepool-"
_LONGEST_PARENT = 70  # bytes; the path of a Unix socket is limited, and this leaves room for the socket's name

_held_locks: set["Lock"] = set()


class PrivateFolder:
    """A PrivateFolder is a temporary folder of mode 0700. Its lock tells `remove_abandoned` that it is in use."""

    def __init__(self) -> None:
        os.makedirs(_temporary_parent(), exist_ok=True)  # a cleaner may have removed the temporary folder itself
        self._owner = os.getpid()
        self.path = tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_temporary_parent())
        # The file gets its name only once it is locked, so that the folder never looks abandoned.
        unready = Path(self.path, "unready")
        self._lock = unready.open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        unready.rename(unready.with_name(_lock_name()))

    def close(self) -> None:
        """Remove the folder. A forked child only closes its copy of the lock, and leaves the folder to its parent."""
        if self._owner == os.getpid():
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def remove_abandoned() -> None:
    """Remove the private folders of this user's processes that were killed."""
    for folder in Path(_temporary_parent()).glob(f"{_FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is in use, has just been removed, or is not a private folder
            if folder.lstat().st_uid == os.geteuid():
                with (folder / _lock_name()).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


def own_folder(folder: Path) -> Path:
    """Create a folder if it is missing, as after a cleaner's visit, and check that it belongs to this user."""
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user; set TMPDIR to a folder of your own")
    return folder


def worker_folder() -> str | None:
    """Return a folder that is removed when this worker ends, or None outside a worker."""
    scratch = env.worker_scratch()
    if scratch is None:
        return None
    own_folder(scratch.parent)
    scratch.mkdir(exist_ok=True)
    return str(scratch)


@contextlib.contextmanager
def temporary_files_end_with_the_worker() -> Iterator[None]:
    """Put the temporary files of a block into the worker's folder.

    This is for compilers, which leave their files behind when they are killed. It does not apply to the whole worker,
    since a user's `build` may want to keep its own.
    """
    folder = worker_folder()
    if folder is None:
        yield
        return
    before = tempfile.tempdir
    tempfile.tempdir = folder
    try:
        with env.temporary_folder_of_programs(folder):
            yield
    finally:
        tempfile.tempdir = before


def _temporary_parent() -> str:
    """Return the folder in which private folders are made."""
    parent = tempfile.gettempdir()
    return parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp"


def _lock_name() -> str:
    """Return the name of a private folder's lock on this host. Hosts that share a folder may not see others' locks."""
    return f"lock-{boot_id()}"


def boot_id() -> str:
    """Return the id that the kernel has drawn at its start. A machine's containers all have the same."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Lock:
    """A Lock is an exclusive lock on a file, which `descriptor` can append to. A forked child does not inherit it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = -1

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *exception: object) -> None:
        self.release()

    def acquire(self, *, wait: bool, create: bool = True) -> bool:
        """Take the lock and return True. If it is held elsewhere and `wait` is False, return False."""
        flags = os.O_RDWR | os.O_APPEND
        if create:
            flags |= os.O_CREAT
            self.path.parent.mkdir(parents=True, exist_ok=True)
        operation = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
        while True:
            self.descriptor = os.open(self.path, flags, 0o666)
            _held_locks.add(self)
            try:
                fcntl.flock(self.descriptor, operation)
                if self._is_in_place():
                    return True
            except BaseException as error:
                self.abandon()
                if isinstance(error, BlockingIOError):
                    return False
                raise
            self.abandon()  # the last holder has removed this file, so try again with a new one

    def release(self) -> None:
        """Remove the file, and unlock it."""
        try:
            if self in _held_locks and self._is_in_place():
                self.path.unlink()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Unlock the file and leave it in place, as the death of this process would."""
        if self in _held_locks:
            _held_locks.remove(self)
            os.close(self.descriptor)

    def _is_in_place(self) -> bool:
        """Return whether the path still names the file that is open."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        return False


def lock_among_workers(name: str) -> Lock | None:
    """Return a lock that only the workers of this node share, or None outside a worker.

    Another pool's job may be suspended with a lock held, and that must not make a worker here miss its deadline.
    """
    scratch = env.worker_scratch()
    return None if scratch is None else Lock(own_folder(scratch.parent) / f"{name}.lock")


def _abandon_all() -> None:
    for lock in list(_held_locks):
        lock.abandon()


os.register_at_fork(after_in_child=_abandon_all)


def write_synced(path: Path, data: bytes) -> None:
    """Create a file, and wait until its contents would survive a loss of power."""
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Wait until the names in a folder would survive a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
