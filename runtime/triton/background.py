"""This file does the work that Triton repeats in each new process or cache, while a fork server imports torch.

Triton hashes its own files in order to look into its cache, which takes longer than all the rest of replacing a worker.
With an empty cache, it also builds its driver module with the C compiler. This file must import nothing that is slow.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tunepool.runtime.host.processes import die_with_parent

# Building the module calls no CUDA function. If it fails, a device worker meets the same error, and reports it.
_PROGRAM = """
import contextlib, os
from triton.backends.nvidia.driver import CudaUtils
from triton.runtime.cache import triton_key
os.environ["TMPDIR"] = os.getcwd()
with contextlib.suppress(Exception):
    CudaUtils()
print(triton_key())
"""


@contextmanager
def preparing_triton() -> Iterator[None]:
    """Build the module and compute the hash in another process while the block runs, and give the hash to Triton.

    A thread would spend its time waiting for the block's imports. Temporary files go into the working folder.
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
