"""This front end tunes the launches of a recording, side by side. `tunepool tune` calls it."""

import functools
import gc
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import psutil
from triton.runtime.cache import triton_key

from tunepool.api.buckets import Bucketing
from tunepool.api.settings import KernelSettings, with_overrides
from tunepool.log import Progress, ProgressPart, log_failures, logger
from tunepool.options import Options
from tunepool.pool import local
from tunepool.pool.base import PoolHandle
from tunepool.pool.pool import Pool, handle_for
from tunepool.protocol.errors import BadValue, PoolKeepsDying
from tunepool.recordings import kept
from tunepool.recordings.compiling import add_to_winners
from tunepool.recordings.folder import Recording, SavedLaunch
from tunepool.recordings.loading import LoadedLaunch, import_lock, load
from tunepool.recordings.saving import id_of
from tunepool.results import NoValidConfig, NoWorker, Result
from tunepool.runtime.host import env
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.triton.compile import reread_compiler_settings
from tunepool.search.cases import run_on_threads
from tunepool.search.search import Case, Search
from tunepool.search.sweep import Sweep
from tunepool.store.errors import StoreError
from tunepool.workloads.base import CannotIsolate

# A launch's inputs are in this process, the coordinator and the workers at once, and more than once in each.
_SHARE_OF_FREE_MEMORY = 1 / 8
_WORTH_A_COLLECTION = 1 / 64  # of that share


def tune_recording(
    recording: Recording, launches: Sequence[SavedLaunch], pool: Pool, gpu: str | None
) -> list[Result | None]:
    """Return a result for each launch, or None for a variant, and for one that the settings leave to Triton.

    A launch that cannot be tuned has a result without a winner. This process takes on the launches' compiler settings.
    """
    sys.path.insert(0, str(recording.modules))
    results: dict[int, Result | None] = {}
    with closing(
        Progress(recording.path.name, sum(launch.configs for launch in launches if not launch.is_variant))
    ) as progress:
        for group in in_groups(launches):
            env.adopt_recorded(launches[group[0]].variables)
            reread_compiler_settings()
            members = {index: launches[index] for index in group}
            searches = _Searches(recording, members, devices_for(launches[group[0]], pool, gpu), progress)
            tasks = {index: functools.partial(searches.tune, index) for index in group}
            results |= run_on_threads(tasks, searches.cancelled)
            results |= searches.tune_postponed()
    if any(launch.is_variant for launch in launches):
        gc.collect()  # Triton would report the objects of their compiles as leaked at the exit
    return [results[index] for index in range(len(launches))]


def in_groups(launches: Sequence[SavedLaunch]) -> list[list[int]]:
    """Return the indices of the launches that can run side by side, since their compiler settings are the same.

    An edited kernel's earlier versions come first, since an export takes the version that was used last.
    """
    latest = {(launch.module, launch.name): launch.source for launch in launches}
    groups: dict[tuple[bool, str], list[int]] = {}
    # A variant waits for its key's searches, so those must get their threads first.
    for index, launch in sorted(enumerate(launches), key=lambda item: item[1].is_variant):
        is_latest = launch.source == latest[launch.module, launch.name]
        groups.setdefault((is_latest, repr(sorted(launch.variables.items()))), []).append(index)
    return [groups[key] for key in sorted(groups)]


def devices_for(launch: SavedLaunch, pool: Pool, gpu: str | None) -> PoolHandle:
    """Return the pool's devices on which a launch can run, once its compiler settings are adopted."""
    if env.interpreting():
        return handle_for(pool, gpu or local.cpu(0).model)
    handle = handle_for(pool, gpu)
    if handle.devices[0].target is None:
        raise BadValue(f"{launch.title} was recorded on {launch.model}, and needs a GPU. This pool has none")
    return handle


def settings_of(loaded: LoadedLaunch) -> KernelSettings:
    """Return the settings that a launch's kernel had in the program, with this process's own laid over them."""
    own = KernelSettings(loaded.options, loaded.buckets)
    with import_lock:  # the functions that a settings file names are imported here
        return with_overrides(own, loaded.kernel.fn, loaded.kernel.arg_names, loaded.call.key.names)


class _Searches:
    """These are the searches of launches that run side by side. They count as one sweep in the pool."""

    def __init__(
        self, recording: Recording, launches: Mapping[int, SavedLaunch], devices: PoolHandle, progress: Progress
    ) -> None:
        self.cancelled = threading.Event()
        self._id = uuid.uuid4().hex
        self._recording = recording
        self._launches = launches
        self._finished = {index: threading.Event() for index, launch in launches.items() if not launch.is_variant}
        self._postponed: list[int] | None = []  # None while they run
        self._devices = devices
        self._progress = progress
        self._memory = MemoryBudget()

    def tune(self, index: int) -> Result | None:
        """Load one launch once there is memory for it, and return its result. A variant has none unless it fails."""
        launch = self._launches[index]
        if launch.is_variant:
            triton_key()  # its compile needs this hash, which takes a while
            for other, finished in self._finished.items():
                if self._launches[other].problem == launch.problem:
                    finished.wait()
            if any(self._launches[other].problem == launch.problem for other in self._postponed or ()):
                return self._postpone(index)
        try:
            with self._memory.taking(sum(data.size for data in launch.files)):
                return self._load_and_tune(index, launch)
        finally:
            if index in self._finished:
                self._finished[index].set()

    def tune_postponed(self) -> dict[int, Result | None]:
        """Tune the launches with a time budget, one at a time, since it would run out while they wait for others."""
        postponed = self._postponed or []
        self._postponed = None
        self.cancelled = threading.Event()  # the end of the other searches has set it
        return {index: self.tune(index) for index in postponed}

    def _postpone(self, index: int) -> Result | None:
        assert self._postponed is not None
        self._postponed.append(index)
        return None

    def _load_and_tune(self, index: int, launch: SavedLaunch) -> Result | None:
        try:
            loaded = load(self._recording, launch)
            settings = settings_of(loaded)
            options = settings.options or loaded.options
            if settings.skip:
                logger.info("%s: the settings leave it to Triton", launch.title)
                return None
            search = self._new_search(index, loaded, options, settings.buckets)
            if launch.is_variant:
                add_to_winners(search, loaded.space)
                return None
        except Exception as error:  # unpickling runs the user's code, and imports packages
            reason = str(error) if isinstance(error, BadValue) else f"{type(error).__name__}: {error}"
            verb = "compile a variant of" if launch.is_variant else "load"
            logger.error("cannot %s %s: %s", verb, launch.title, reason)
            return Result(None, [], False, error=reason, name=launch.name, gpu=self._devices.devices[0].model)
        if options.policy.time_budget is not None and self._postponed is not None:
            return self._postpone(index)
        result = _result_of(search, launch)
        if any(trial.status.is_config_fault for trial in result.trials):
            _note_inputs(search, self._recording, launch)
        has_overrides = options is not loaded.options  # any override makes new options, even one of the buckets
        if result.best is not None and not has_overrides:
            _warn_if_the_program_would_miss(search, launch)
        return result

    def _new_search(
        self, index: int, loaded: LoadedLaunch, options: Options, buckets: Mapping[str, Bucketing]
    ) -> Search:
        workload = loaded.workload(options, buckets)
        sweep = Sweep(workload, loaded.space, options)
        sweep.id = self._id
        sweep.cancelled = self.cancelled
        case = Case(0, sweep, self._devices, ProgressPart(self._progress, index))
        return Search(workload, loaded.space, options, case=case)


def _result_of(search: Search, launch: SavedLaunch) -> Result:
    """Run a search. Its result has no winner if it has failed, or if the store has not kept the winner."""
    try:
        result = search.look_up() or search.run_in_pool()
        if not search.store.winner_folders():
            raise StoreError(f"its winner could not be saved in {search.store.home}")
    except (NoValidConfig, NoWorker, PoolKeepsDying) as error:
        logger.error("%s", error)
        return search.failure(error)
    except (CannotIsolate, CannotSend, StoreError) as error:
        logger.error("cannot tune %s: %s", launch.title, error)
        return search.failure(error)
    if not result.cache_hit:
        log_failures(launch.title, result.trials)
    return result


def _note_inputs(search: Search, recording: Recording, launch: SavedLaunch) -> None:
    try:
        kept.note(search.store.home, search.store.problem.id, recording, launch.id)
    except OSError as error:
        search.store.log_error(
            f"`tunepool results repro` will need --recording, since the store cannot note it: {error}"
        )


def _warn_if_the_program_would_miss(search: Search, launch: SavedLaunch) -> None:
    """Warn if a launch is stored under another id than in its program, although nothing was meant to differ."""
    problem = search.store.problem
    is_meant_to_differ = (problem.model, problem.triton) != (launch.model, launch.triton)
    if not is_meant_to_differ and id_of(problem, search.prepared) != launch.id:
        logger.warning(
            "%s: its code has another fingerprint here than in the program, as with another version of a package "
            "that it names. The program will use this winner if it is frozen, and will otherwise search again",
            launch.title,
        )


class MemoryBudget:
    """A budget lets threads take bytes up to a share of the free memory. One thread alone may take any amount."""

    def __init__(self) -> None:
        self._limit = int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY)
        self._taken = 0
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + size <= self._limit)
            self._taken += size
        try:
            yield
        finally:
            if size > self._limit * _WORTH_A_COLLECTION:
                gc.collect()  # a search's objects refer to each other
            with self._changed:
                self._taken -= size
                self._changed.notify_all()
