"""This file computes Triton's hash of its own files in the background. Triton needs it to look into its cache.

The hash takes longer than all the rest of replacing a worker. This file must import nothing that is slow.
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
def hashing_in_background() -> Iterator[None]:
    """Compute the hash in another process while the block runs, and then give it to Triton.

    A thread would spend its time waiting for the block's imports.
    """
    command = [sys.executable, "-c", _PROGRAM]
    die_with_us = functools.partial(die_with_parent, os.getpid())
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=die_with_us) as child:
        yield
        output, _ = child.communicate()
    if child.returncode:
        raise RuntimeError(f"the process that hashes Triton's files ended with status {child.returncode}")
    from triton.runtime import cache

    key = output.splitlines()[-1]
    cache.triton_key = lambda: key
