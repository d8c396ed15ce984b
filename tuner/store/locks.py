"""File locks that end with their holder, and leave no file behind.

Not `filelock`'s: a journal is locked through the descriptor that it is written to, and a forked child, such as a
data loader, must not keep a dead parent's lock.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tunepool.store.errors import errors_named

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


@contextlib.contextmanager
def during_turn(home: Path, name: str, on_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    lock = Lock(home / "locks" / name)
    with errors_named("take a turn in", lock.path.parent):
        if not lock.acquire(wait=False):
            on_waiting()
            lock.acquire(wait=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # the lock is let go all the same, and its file serves again
            lock.release()


def _abandon_all() -> None:
    for lock in list(_held):
        lock.abandon()


os.register_at_fork(after_in_child=_abandon_all)
