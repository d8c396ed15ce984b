"""A launch that is not searched gets its config from what is known. A miss is recorded, and noted for the summary."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunepool.log import logger
from tunepool.pool.pool import current_home
from tunepool.recordings.saving import CannotRecord, UnsavedLaunch, save
from tunepool.results import NoValidConfig, label
from tunepool.runtime.host import env
from tunepool.runtime.torch_modes import is_capturing
from tunepool.search import fallback, misses
from tunepool.search.earlier import labels_with_faults
from tunepool.search.frozen import Choice, Chooser
from tunepool.search.search import Search
from tunepool.workloads.triton import RecordedTritonKernel


@dataclass
class RecordedKey:
    """A recorded key is one whose later launches are watched, since they may be specialized otherwise."""

    configs: list[Any]
    position: int  # of the config that it has got
    has_its_winner: bool  # so a launch for which this process has a binary needs nothing more
    constants: set[str]  # the names of the kernel's `tl.constexpr` arguments
    outlines: set[int] = field(default_factory=set)  # of the launches that have been seen
    jit_keys: set[str] = field(default_factory=set)  # and of their specializations


def choice_for(launch: UnsavedLaunch) -> tuple[Choice | None, RecordedKey | None]:
    """Return the config to use without a search, and the key to watch if this process records.

    A frozen process always gets a choice. Any other gets one only if the table has a pick for this key.
    """
    workload = launch.workload
    chooser = Chooser(workload, launch.space, current_home(launch.options.pool), launch.buckets)
    folder = env.recording()
    try:
        choice = chooser.choose() if env.frozen() else chooser.from_the_table()
    except NoValidConfig:
        if folder is not None:  # a search may find that a config which has failed on other keys is sound on this one
            _record(folder, launch)
        raise
    if choice is None:
        return None, None
    origin = choice.guess or ("the table's pick" if choice.is_from_the_table else "its stored winner")
    remedy = f"used {origin} ({label(launch.space.at(choice.position))})"
    watched = None
    if folder is not None:
        if not _needs_a_search(launch, choice):
            if not choice.is_from_the_table:
                watched = _watch(launch, choice, has_its_winner=True)
        elif _record(folder, launch):
            remedy += ", recorded"
            watched = _watch(launch, choice, has_its_winner=False)
        else:
            remedy += ", NOT recorded"
    if choice.guess and launch.space.size > 1:
        misses.note(workload.title, chooser.key, remedy)
    else:
        logger.info("%s (%s): %s", workload.title, chooser.key, remedy)
    return choice, watched


def last_resort(name: str, key: object, configs: list[Any]) -> Any:
    """Return the first config that has never failed, for a frozen process in which `choice_for` itself has failed."""
    with_faults = labels_with_faults(current_home(), name)
    for config in configs:
        if label(config) not in with_faults:
            misses.note(name, label(key), f"used the first config that has never failed ({label(config)})")
            return config
    raise NoValidConfig(f"No valid config for {name}: each has failed on some key. `tunepool results show` says how")


def record_if_a_variant(launch: UnsavedLaunch, key: RecordedKey) -> None:
    """Save a later launch of a key if it is specialized in a new way, so that tuning compiles the winner for it too."""
    folder = env.recording()
    if folder is not None and _is_a_new_variant(launch, key):
        _record(folder, launch, is_variant=True)


def _watch(launch: UnsavedLaunch, choice: Choice, has_its_winner: bool) -> RecordedKey | None:
    """Begin to watch a key's launches, unless its kernel has no specializations."""
    workload = launch.workload
    if workload.is_interpreted or workload.convention.autotuner_key is None:
        return None
    constants = {parameter.name for parameter in workload.kernel.params if parameter.is_constexpr}
    key = RecordedKey(list(launch.space), choice.position, has_its_winner, constants)
    _is_a_new_variant(launch, key)  # so that this launch is not taken for one
    return key


def _is_a_new_variant(launch: UnsavedLaunch, key: RecordedKey) -> bool:
    """Note the launch's specialization, and return whether it is new and needs a binary."""
    if is_capturing():
        return False
    try:
        recorded = launch.prepare([key.position]).record(key.position)
    except Exception as error:
        fallback.raise_unless_recoverable(error, ())
        return True  # saving the launch meets the same trouble, and names it
    if not isinstance(recorded, RecordedTritonKernel) or recorded.jit_key in key.jit_keys:
        return False
    key.jit_keys.add(recorded.jit_key)
    return not (key.has_its_winner and recorded.is_compiled())


def _needs_a_search(launch: UnsavedLaunch, choice: Choice) -> bool:
    """Return whether a process that is not frozen would search. A key's result may lack new configs, for example."""
    if choice.guess or env.force():
        return True
    if choice.is_from_the_table or is_capturing():
        return False
    try:
        return Search(launch.workload, launch.space, replace(launch.options, quiet=True)).look_up() is None
    except Exception as error:
        fallback.raise_unless_recoverable(error, ())
        return True  # saving the launch meets the same trouble, and names it


def _record(folder: Path, launch: UnsavedLaunch, is_variant: bool = False) -> bool:
    """Save the launch, and return whether it is saved. The program goes on if it cannot be saved."""
    try:
        save(folder, launch, is_variant)
    except CannotRecord as error:
        cause = str(error)
    except Exception as error:
        fallback.raise_unless_recoverable(error, ())
        cause = fallback.describe(error)
    else:
        return True
    workload = launch.workload
    key = workload.convention.autotuner_key
    shown = label(workload.key) if key is None else key.text
    logger.warning("%s (%s) is not recorded: %s", workload.title, shown, cause)
    return False
