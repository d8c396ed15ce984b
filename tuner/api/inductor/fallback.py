"""Whatever the adapter cannot do is left to Inductor, with one warning for each cause.

`install` loads this file, so it must not import torch.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tunepool.log import logger
from tunepool.results import NoValidConfig, NoWorker
from tunepool.search import fallback
from tunepool.workloads.base import CannotIsolate

_announced: set[str] = set()


def announce_once(name: str, cause: str) -> None:
    """Warn that Inductor tunes this itself, unless the cause has had its warning."""
    if cause not in _announced:
        _announced.add(cause)
        logger.warning("%s is left to Inductor, unprotected and unchecked: %s", name, cause)


@contextmanager
def left_to_inductor(name: str) -> Iterator[None]:
    """End the block with a warning on any error that is not the program's own. The caller goes on with Inductor."""
    try:
        yield
    except Exception as error:
        announce_once(name, _cause_or_raise(error))


def _cause_or_raise(error: Exception) -> str:
    # If no candidate runs in a worker, the cause may be the worker. Inductor then does what it would have done alone.
    if isinstance(error, CannotIsolate | NoValidConfig | sys.modules["torch"].OutOfMemoryError):
        return str(error)
    if isinstance(error, NoWorker):
        return fallback.without_frames(error.reason)
    if fallback.is_the_programs(error):
        raise error
    return fallback.describe(error)
