"""A pool that is likely to be needed starts early, so that its imports run beside the program's own.

That is likely when a program declares an autotuned kernel, and the store has not met its command of `tunepool run`, or
the source under the decorator. Later runs mostly find their results stored, and start nothing. An early pool has no
workers, and so no memory on a GPU, until a search comes. Neither torch nor CUDA is touched here, since the program may
yet fork or choose its GPUs.

Both the program and its pool wait for this file's imports, so each function imports only what it needs.
"""

import os
import tempfile
from pathlib import Path

from tunepool.protocol.types import digest
from tunepool.runtime.host import env
from tunepool.store.store import SEEN_FOLDER

_FEWEST_CORES = 4  # with fewer, the pool's imports would hold up the program's
_NVIDIA_DRIVER = Path("/dev/nvidiactl")

_has_started = False


def is_worthwhile(home: Path | None, *names: str) -> bool:
    """Return whether to start a pool early for the command or kernel with these names, and note that it was seen.

    `home` is the store's folder, if that is not the default one.
    """
    if not _may_need_a_pool():
        return False
    chosen = env.early_start()
    if chosen is not None:
        return chosen
    has_devices = _is_for_cpus() or _NVIDIA_DRIVER.exists()
    has_cores = len(os.sched_getaffinity(0)) >= _FEWEST_CORES
    return has_devices and has_cores and _is_new(home or env.home(), digest(*names))


def start(job_id: str) -> None:
    """Start the pool of the job with this id, unless this process has started one early already."""
    global _has_started
    env.start_no_child_early()
    if _has_started or not _may_need_a_pool():
        return
    _has_started = True
    from tunepool.pool import job, local

    devices = (local.cpu(0),) if _is_for_cpus() else ()
    chosen_folder = tempfile.tempdir
    try:
        job.join_early(job_id, devices, env.home())
    except OSError as error:  # a search would meet it again, and the program may have none
        from tunepool.log import logger

        logger.warning("the pool could not start early: %s", error)
    finally:
        tempfile.tempdir = chosen_folder  # Python keeps its first choice, and the program may yet set TMPDIR


def _may_need_a_pool() -> bool:
    return not (env.in_worker() or env.disabled() or env.frozen() or env.table() or env.address())


def _is_for_cpus() -> bool:
    names = env.devices()
    if names is None:
        return env.interpreting()
    from tunepool.pool.local import split_names

    return set(split_names(names)) == {"cpu"}


def _is_new(home: Path, name: str) -> bool:
    """Return True to the first process that asks about this name. A store that cannot be written knows every name."""
    try:
        (home / SEEN_FOLDER).mkdir(parents=True, exist_ok=True)
        (home / SEEN_FOLDER / name).touch(exist_ok=False)
    except OSError:
        return False
    return True
