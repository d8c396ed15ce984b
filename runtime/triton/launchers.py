"""Triton 3.6 builds a launcher with the C compiler for each signature. A compile worker does that ahead of time.

Otherwise the device worker would build each kernel's launcher in turn, while the trials of all searches wait.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from triton.backends.nvidia import driver as nvidia
from triton.runtime.cache import get_cache_manager, triton_key

from tunepool.protocol.types import digest
from tunepool.runtime.host.files import lock_among_workers

BUILDS_LAUNCHERS = hasattr(nvidia, "make_launcher")  # later versions of Triton have one launcher for all kernels


@contextmanager
def building_launcher(source: Any) -> Iterator[None]:
    """Put this source's launcher into Triton's cache while the block runs, unless another compile does that."""
    if not (can_build_launchers() and _claim(source)):
        yield
        return
    thread = threading.Thread(target=_build, args=(source,))
    thread.start()
    try:
        yield
    finally:
        thread.join()


def wait_for_launcher(source: Any) -> None:
    """Wait until no compile worker of this node is building the source's launcher, which is sooner than building it."""
    if BUILDS_LAUNCHERS:
        with _locked(source):
            pass


def launcher_id(source: Any) -> str | None:
    """Return an id that all sources with the same launcher share.

    It is None for a kernel with a tensor descriptor, whose launcher depends on the compile's result.
    """
    signature = repr(list(source.signature.values()))
    return None if "tensordesc" in signature else digest(signature)


def _locked(source: Any) -> AbstractContextManager[None]:
    name = launcher_id(source)
    lock = None if name is None else lock_among_workers(name)
    return lock or nullcontext()


def can_build_launchers() -> bool:
    """Return whether Triton builds launchers, and finds the driver's library for them. The first call is slow."""
    return BUILDS_LAUNCHERS and _has_a_driver()


@functools.cache
def _has_a_driver() -> bool:
    try:
        nvidia.library_dirs()
    except (AssertionError, OSError):  # a node that only compiles needs no launcher
        return False
    return True


def _claim(source: Any) -> bool:
    """Return whether this is the first compile on this host to ask for the launcher of such a signature."""
    name = launcher_id(source)
    folder = getattr(get_cache_manager(digest(triton_key())), "cache_dir", None)
    if folder is None or name is None:
        return False
    try:
        Path(folder, f"{name}.launcher").touch(exist_ok=False)
    except OSError:
        return False
    return True


def _build(source: Any) -> None:
    # The launcher is cached before it asks for the compile's result. If it cannot be built, the device worker meets
    # the same error, and reports it.
    with suppress(Exception), _locked(source):
        nvidia.CudaLauncher(source, None)
