"""This module collects what a child process prints, and cuts it down to what explains the child's death."""

import os
import re
import tempfile
from typing import IO

import tunepool.protocol
import tunepool.runtime
import tunepool.worker

_TAIL_BYTES = 32 << 10
_PIPE_BYTES = 64 << 10
_LINES = 25
_OWN_PACKAGES = (tunepool.worker, tunepool.runtime, tunepool.protocol)
_OWN_FOLDERS = "|".join(re.escape(package.__path__[0]) for package in _OWN_PACKAGES)
# This matches faulthandler's headings, its list of extension modules, and the frames of the worker itself.
_NOISE = re.compile(
    rf'Extension modules:|Fatal Python error|Stack \(most recent|\s+File "({_OWN_FOLDERS}|.*runpy).*, line \d+ in'
)
# A worker prints this before each request, so that its death is reported with the output of the last one only.
REQUEST_MARK = b"\0tunepool: next request\0"


class WorkerOutput:
    """A WorkerOutput keeps the end of what a worker prints. It reads a pipe into memory, so it takes no disk."""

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
        self._tail = (self._tail + printed).rpartition(REQUEST_MARK)[2][-_TAIL_BYTES:]
        return self.is_open

    def finish(self) -> str:
        """Close the pipe, once the worker and all that it started are dead, and return a summary of its output."""
        while self.read():
            pass
        os.close(self.reader)
        return _summary(self._tail)


def new_log(folder: str) -> IO[bytes]:
    """Return a nameless file for a fork server's output."""
    return tempfile.TemporaryFile("a+b", dir=folder)


def summarize_log(log: IO[bytes]) -> str:
    """Return a summary of the end of a file from `new_log`."""
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    return _summary(os.pread(log.fileno(), _TAIL_BYTES, start))


def _summary(tail: bytes) -> str:
    """Return the distinct lines that are not noise, without the middle ones if there are many."""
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
