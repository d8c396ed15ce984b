"""What a dead process printed, cut down to what explains its death."""

import os
import re
import tempfile
from typing import IO

import tunepool.protocol
import tunepool.worker

_TAIL_BYTES = 32 << 10
_LINES = 25
_OWN_FOLDERS = "|".join(re.escape(package.__path__[0]) for package in (tunepool.worker, tunepool.protocol))
# faulthandler's headings, its list of extension modules, and the frames of the worker itself.
_NOISE = re.compile(
    rf'Extension modules:|Fatal Python error|Stack \(most recent|\s+File "({_OWN_FOLDERS}|.*runpy).*, line \d+ in'
)


def new_log(folder: str) -> IO[bytes]:
    return tempfile.TemporaryFile("a+b", dir=folder)


def last_words(log: IO[bytes]) -> str:
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    lines = os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").splitlines()
    # A failed device assertion is printed once by every thread.
    distinct: dict[str, str] = {}
    for line in lines[1 if start else 0 :]:
        if line.strip() and not _NOISE.match(line):
            distinct.setdefault(re.sub(r"\[[\d, ]+\]", "", line), line)
    kept = list(distinct.values())
    if len(kept) > _LINES:
        kept[_LINES // 2 : -_LINES // 2] = ["..."]
    return "\n".join(kept)
