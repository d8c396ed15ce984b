"""A miss is a key that has no result in a frozen process. One summary lists them all when the process ends."""

import multiprocessing.util
import os

from tunepool.log import logger
from tunepool.protocol.errors import BadState
from tunepool.runtime.host import env

_MOST_LISTED = 50  # for each kernel
_misses: dict[str, dict[str, str]] = {}  # what was done about each key, by kernel
os.register_at_fork(after_in_child=_misses.clear)


def note(kernel: str, key: str, remedy: str) -> None:
    """Add a miss to the summary, with what was done about it. Under TUNEPOOL_STRICT, raise instead."""
    if env.strict():
        raise BadState(f"{kernel} has no result for {key}, and this process is frozen with TUNEPOOL_STRICT set")
    logger.info("%s has no result for %s: %s", kernel, key, remedy)  # a process that is killed gives no summary
    if not _misses:
        # Unlike `atexit`, this also runs at the end of a process that `multiprocessing` has forked.
        multiprocessing.util.Finalize(None, summarize, exitpriority=0)
    _misses.setdefault(kernel, {})[key] = remedy


def summarize() -> None:
    """Log the misses so far, if there are any, and forget them."""
    count = sum(map(len, _misses.values()))
    if not count:
        return
    lines = [f"{count} {'key' if count == 1 else 'keys'} had no result in this frozen process:"]
    for kernel, keys in _misses.items():
        lines += [f"  {kernel} ({key}): {remedy}" for key, remedy in list(keys.items())[:_MOST_LISTED]]
        if len(keys) > _MOST_LISTED:
            lines.append(f"  {kernel}: and {len(keys) - _MOST_LISTED} more")
    recording = env.recording()
    if recording is None:
        lines.append("To tune them, run the program under `tunepool run --record DIR`, and then `tunepool tune DIR`.")
    else:
        lines.append(f"To tune the recorded ones, run `tunepool tune` on {recording}.")
    _misses.clear()
    logger.warning("%s", "\n".join(lines))
