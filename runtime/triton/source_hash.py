"""Triton's hash of its own files, which a process needs for its first look into Triton's cache.

It takes longer than all the rest of replacing a worker. This file must import nothing that is slow.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tunepool.runtime.host.processes import die_with_parent

_PROGRAM = "from triton.runtime.cache import triton_key; print(triton_key())"


@contextmanager
def hashed_meanwhile() -> Iterator[None]:
    """Another process computes it during the block. A thread would spend its time waiting for the block's imports."""
    command, tie = [sys.executable, "-c", _PROGRAM], functools.partial(die_with_parent, os.getpid())
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=tie) as child:
        yield
        output = child.communicate()[0]
    if child.returncode:
        raise RuntimeError(f"the process that hashes Triton's files ended with status {child.returncode}")
    from triton.runtime import cache

    key = output.splitlines()[-1]
    cache.triton_key = lambda: key
