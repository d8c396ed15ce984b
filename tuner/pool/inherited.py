"""A private pool inherits much from the process that starts it, and so does not do for every other process."""

import os
import re
import resource
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from tunepool.protocol.types import digest
from tunepool.runtime.host import env

# Workers import these packages before they take over a client's import path.
_PRELOADED_PACKAGES = ("tunepool", "torch", "triton", "numpy", "cloudpickle")
# Workers inherit these limits, under which a config can fail that would otherwise run.
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE, resource.RLIMIT_STACK)


def inherited_by_a_pool(home: Path) -> str:
    """Return a hash of what a pool with this store would inherit now.

    That is its user, its Python, its view of files and processes, its cgroup, its limits and its umask.
    """
    specs = [PathFinder.find_spec(name) for name in _PRELOADED_PACKAGES]
    packages = [spec and spec.origin for spec in specs]
    namespaces = [os.readlink(path) for kind in ("mnt", "pid") for path in Path("/proc/self/ns").glob(kind)]
    cgroups = [path.read_bytes() for path in Path("/proc/self").glob("cgroup")]
    limits = [resource.getrlimit(kind) for kind in _LIMITS]
    umask = re.findall(rb"^Umask:.*", Path("/proc/self/status").read_bytes(), re.MULTILINE)  # `os.umask` would set it
    python = sys.executable, packages, env.interpreting(), sorted(env.read_at_start().items())
    return digest(ascii((os.geteuid(), str(home), python, namespaces, cgroups, limits, umask)))
