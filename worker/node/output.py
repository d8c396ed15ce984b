"""What a dead process printed, cut down to what explains its death."""

import os
import re
import tempfile
from typing import IO

import tunepool.protocol
import tunepool.worker

_TAIL_BYTES = 32 << 10
_PIPE_BYTES = 64 << 10
_LINES = 25
_OWN_FOLDERS = "|".join(re.escape(package.__path__[0]) for package in (tunepool.worker, tunepool.protocol))
# faulthandler's headings, its list of extension modules, and the frames of the worker itself.
_NOISE = re.compile(
    rf'Extension modules:|Fatal Python error|Stack \(most recent|\s+File "({_OWN_FOLDERS}|.*runpy).*, line \d+ in'
)
ORDER_MARK = b"\0tunepool: next order\0"  # a worker prints it, so that its death is reported with one order's output


class WorkerOutput:
    """The end of what a worker prints. It comes through a pipe and is kept in memory, so it takes no disk."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self.is_open = True  # False once nobody can write to it
        self._tail = b""

    def read(self) -> bool:
        """Take in what has been printed, and return whether there was any."""
        try:
            printed = os.read(self.reader, _PIPE_BYTES)
        except BlockingIOError:
            return False
        self.is_open = bool(printed)
        self._tail = (self._tail + printed).rpartition(ORDER_MARK)[2][-_TAIL_BYTES:]
        return self.is_open

    def finish(self) -> str:
        """Close the pipe, once the worker and all that it started are dead, and return its last words."""
        while self.read():
            pass
        os.close(self.reader)
        return _summary(self._tail)


def new_log(folder: str) -> IO[bytes]:
    return tempfile.TemporaryFile("a+b", dir=folder)


def last_words(log: IO[bytes]) -> str:
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    return _summary(os.pread(log.fileno(), _TAIL_BYTES, start))


def _summary(tail: bytes) -> str:
    lines = tail.decode(errors="replace").splitlines()
    if len(tail) == _TAIL_BYTES:
        del lines[0]  # its start is lost
    # A failed device assertion is printed once by every thread.
    distinct: dict[str, str] = {}
    for line in lines:
        if line.strip() and not _NOISE.match(line):
            distinct.setdefault(re.sub(r"\[[\d, ]+\]", "", line), line)
    kept = list(distinct.values())
    if len(kept) > _LINES:
        kept[_LINES // 2 : -_LINES // 2] = ["..."]
    return "\n".join(kept)
