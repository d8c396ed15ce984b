"""A launch that is not searched gets its config from what is known. A miss is recorded, and noted for the summary."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunepool.log import logger
from tunepool.options import Options
from tunepool.pool.pool import current_home
from tunepool.recordings.saving import CannotRecord, save
from tunepool.results import NoValidConfig, label
from tunepool.runtime.host import env
from tunepool.runtime.torch_modes import is_capturing
from tunepool.search import fallback, misses
from tunepool.search.frozen import Choice, Chooser
from tunepool.search.search import Search
from tunepool.strategies.space import Listed
from tunepool.workloads.kernel import KernelWorkload

Buckets = Mapping[str, Callable[[Any], Any]]


def choice_for(workload: KernelWorkload, configs: list[Any], options: Options, buckets: Buckets) -> Choice | None:
    """Return a frozen process's choice. Any other process gets the table's pick for this very key, or None."""
    space = Listed(configs)
    chooser = Chooser(workload, space, current_home(options.pool), buckets)
    folder = env.recording()
    try:
        choice = chooser.choose() if env.frozen() else chooser.from_the_table()
    except NoValidConfig:
        if folder is not None:  # a search may find that a config which has failed on other keys is sound on this one
            _record(folder, workload, space, options, buckets, chooser.key)
        raise
    if choice is None:
        return None
    origin = choice.guess or ("the table's pick" if choice.is_from_the_table else "its stored winner")
    remedy = f"used {origin} ({label(configs[choice.position])})"
    if folder is not None and _needs_a_search(workload, space, options, choice):
        remedy += ", " + _record(folder, workload, space, options, buckets, chooser.key)
    if choice.guess and len(configs) > 1:
        misses.note(workload.title, chooser.key, remedy)
    else:
        logger.info("%s (%s): %s", workload.title, chooser.key, remedy)
    return choice


def _needs_a_search(workload: KernelWorkload, space: Listed, options: Options, choice: Choice) -> bool:
    """Return whether a process that is not frozen would search. A key's result may lack new configs, for example."""
    if choice.guess or env.force():
        return True
    if choice.is_from_the_table or is_capturing():
        return False
    try:
        return Search(workload, space, replace(options, quiet=True)).look_up() is None
    except Exception as error:
        fallback.raise_unless_recoverable(error, ())
        return True  # saving the launch meets the same trouble, and names it


def _record(folder: Path, workload: KernelWorkload, space: Listed, options: Options, buckets: Buckets, key: str) -> str:
    """Save the launch, and return what came of that. The program goes on if it cannot be saved."""
    try:
        save(folder, workload, space, options, buckets)
    except CannotRecord as error:
        cause = str(error)
    except Exception as error:
        fallback.raise_unless_recoverable(error, ())
        cause = fallback.describe(error)
    else:
        return "recorded"
    logger.warning("%s (%s) is not recorded: %s", workload.title, key, cause)
    return "NOT recorded"
