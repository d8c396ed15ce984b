"""A `Search` takes a workload to its result. Every front end goes through it."""

import json
import math
import numbers
from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from tunepool.log import Progress, log_failures, logger
from tunepool.options import Options
from tunepool.pool.base import PoolHandle
from tunepool.pool.pool import current_home, handle_for
from tunepool.protocol.errors import BadState
from tunepool.protocol.messages import SearchDone
from tunepool.protocol.types import Blob, Device, Outcome
from tunepool.results import NoValidConfig, Result, label, no_valid_config
from tunepool.runtime.build import build_files_in
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import cached_attribute
from tunepool.search import fallback
from tunepool.search.crashes import CrashRecorder
from tunepool.search.in_process import InProcessSearch
from tunepool.search.sampled import SampledSelection
from tunepool.search.session import Cancelled, Session
from tunepool.search.steered import SteeredSelection
from tunepool.search.sweep import Selection, Sweep
from tunepool.store.records import Description, StoredResults, unless_all
from tunepool.store.store import ProblemStore
from tunepool.store.winners import LAUNCH, RESULT, SOURCE, FolderContents, Winner
from tunepool.strategies.space import Space, plain_parameters
from tunepool.tables.loader import plain
from tunepool.workloads.base import Fallback, FallbackReason, PreparedWorkload, RecordedLaunch, Workload
from tunepool.workloads.kernel import KernelWorkload

_DEEPEST_DESCRIBED = 5
_MOST_ITEMS_DESCRIBED = 256


@dataclass(frozen=True)
class Case:
    """A case is one search's place in a sweep of several, with what they share."""

    index: int
    sweep: Sweep
    pool: PoolHandle
    progress: Progress


@dataclass(frozen=True)
class _Preparation:
    """A preparation is what a search has made ready for one list of planned configs."""

    planned: list[int]
    prepared: PreparedWorkload
    session: Session


class Search:
    """A search is the trials of one workload on one model of device. It ends in a `Result`, which names the winner.

    `run` looks in the store first. If that has no answer, it locks the workload's entry there and has a pool run the
    trials. If the workload cannot run in a pool and allows it, the trials run in this process.
    """

    def __init__(
        self,
        workload: Workload,
        space: Space,
        options: Options,
        *,
        prior_winners: Iterable[Any] = (),
        case: Case | None = None,
    ) -> None:
        """Set up a search, without doing anything yet. `prior_winners` are the configs that won for other keys."""
        self.workload = workload
        self.crashes: CrashRecorder | None = None  # the caller may watch its launch of the winner with this
        self.fallback_reason: FallbackReason | None = None
        self.winner_files: FolderContents = {}  # as in the winner's folder, once there is one
        self._space = space
        self._options = options
        self._prior_winners = tuple(prior_winners)
        self._case = case
        self._ignore_before = oldest_usable_time(options.force)
        self._chosen: Selection | None = None
        self._current: _Preparation | None = None
        self._in_process: InProcessSearch | None = None
        self._winner_folders: dict[str, Winner] = {}  # the intact folders in the store, by trial
        self._concluded_at: float | None = None  # when the store last named a winner, as of the last look

    def run(self) -> Result:
        """Return the result. Raise `NoValidConfig` if every config fails."""
        if self.workload.fallback is Fallback.NEVER:
            return self._run_isolated()
        if env.in_worker():  # this process is isolated already, and never opens a pool
            return self._run_in_process()
        try:
            return self._run_isolated()
        except Exception as error:
            reason = fallback.reason_or_raise(error, self.workload)
        return self.fall_back(reason)

    def fall_back(self, reason: FallbackReason) -> Result:
        """Tune in this process, and warn that the search is neither protected nor checked."""
        self._refuse_if_frozen()
        self.fallback_reason = reason
        if reason.error_if_wrong is not None:
            return self._try_falling_back(reason.cause, reason.error_if_wrong)
        fallback.announce_once(self.workload.owner, self.workload.name, reason.cause)
        return self._run_in_process()

    @property
    def known_bad(self) -> dict[int, Outcome]:
        """Return the failures of the configs that must not be launched in this process, by position."""
        if self.fallback_reason is not None and self.fallback_reason.known_bad is not None:
            failures = self.fallback_reason.known_bad
        else:
            outcomes = {} if self._current is None else self._session.outcomes
            failures = {position: outcome for position, outcome in outcomes.items() if outcome.status.is_config_fault}
        return self._ruled_out_for_the_fallback | failures

    @property
    def has_raised_in_a_launch(self) -> bool:
        """Return whether a trial in this process has raised, as it would have under the language's own tuner."""
        return self._in_process is not None and self._in_process.has_raised_in_a_launch

    def input_signature(self, position: int) -> str:
        """Return the hash of a config's inputs that `crashes` needs in order to watch its launch."""
        if self.crashes is None or self._current is None:
            return ""
        return self.prepared.input_signature(position)

    # The way through the store and the pool. A sweep takes these steps itself, for all its cases at once.

    def look_up(self) -> Result | None:
        """Prepare the workload, and return its stored result unless something has to run for that."""
        stored, another_process_finished = self._read_store()
        self._selection.resume(stored)
        self.prepare()
        if self.crashes is not None and self.crashes.has_given_second_tries:
            stored, _ = self._read_store()
        self._winner_folders = self.store.winner_folders() if stored.records else {}
        if not (self._winner_folders and self._selection.is_complete):
            return None
        accepts_failures = another_process_finished or self._selection.accepts_stored_failures
        done = self._session.look_up(stored, self._ignore_before, self._winner_folders, accepts_failures)
        return None if done is None else self._conclude(done)

    def run_in_pool(self) -> Result:
        """Lock the workload's entry in the store, so that other processes wait for its result, and run the trials.

        Call `look_up` first.
        """
        self._refuse_if_frozen()
        if self.workload.fallback is Fallback.NEVER:
            self.check_configs_can_be_pickled()
        # This waits for the GPU, whose work may be waiting for another rank. So it must come before the lock.
        self._session.locate_inputs()
        with self.store.locked():
            if self._selection.sweep.cancelled.is_set():
                raise Cancelled
            result = self.look_up()  # the process that held the lock may have left the answer
            if result is not None:
                return result
            self._selection.begin()
            while True:
                self.prepare()
                try:
                    return self._run_selected()
                except NoValidConfig as error:
                    self._selection.replace_after(error)

    def prepare(self) -> None:
        """Make the prepared workload, the session and the crash recorder for the selected configs, if they are new."""
        workload = self.workload
        selection = self._selection
        if self._current is not None and self._current.planned == selection.planned:
            return
        device = self._pool.devices[0]
        prepared = workload.prepare(device, selection.sweep, selection.planned)
        if self._case is None:
            progress = Progress(workload.title, selection.sweep.most_trials, self._options.quiet)
        else:
            progress = self._case.progress
        session = Session(
            workload, prepared, selection, self.store, self._pool, self._options, progress, self._ruled_out
        )
        self._current = _Preparation(list(selection.planned), prepared, session)
        if workload.fallback is not Fallback.NEVER:  # such a workload is also launched in the caller
            self.crashes = CrashRecorder(self.store, device.target is not None, prepared.trial_ids)
            self.crashes.review(prepared)

    def check_configs_can_be_pickled(self) -> None:
        """Raise now, before a pool starts, if one of the planned configs cannot be sent to a worker."""
        self._session.make_jobs(self._selection.planned)

    def failure(self, error: Exception) -> Result:
        """Return what a sweep shows for a case that has ended with this error."""
        return replace(self._result(winner=None, cache_hit=False), error=str(error))

    @cached_attribute
    def store(self) -> ProblemStore:
        """Return the workload's entry in the store."""
        workload = self.workload
        problem = workload.problem_on(self._pool.devices[0])
        return ProblemStore(self._pool.home, problem, workload.is_stored, workload.title)

    @cached_attribute
    def _ruled_out(self) -> dict[int, Outcome]:
        return self._ruled_out_in(self.store, self._pool.devices[0])

    @cached_attribute
    def _ruled_out_for_the_fallback(self) -> dict[int, Outcome]:
        """Return what `_ruled_out` does, also if the search has never found its pool."""
        workload = self.workload
        if self._current is not None or not isinstance(workload, KernelWorkload):
            return self._ruled_out
        try:
            device = workload.own_device()
            problem = workload.problem_on(device)
        except Exception as error:  # this is why it falls back, and no audit can have got further
            fallback.raise_unless_recoverable(error, ())
            return {}
        return self._ruled_out_in(ProblemStore(current_home(self._options.pool), problem), device)

    def _ruled_out_in(self, store: ProblemStore, device: Device) -> dict[int, Outcome]:
        """Return the failures of the configs that audits have ruled out, by position. They are never all of them."""
        found = store.ruled_out(lambda: self.workload.build_on(device))
        if not found:
            return {}
        configs = [plain_parameters(config) for config in self._space]
        if not unless_all(found, configs):
            logger.warning("%s: audits have found each config to be bad somewhere, so all are tried", store.title)
            return {}
        return {
            position: each.outcome for position, config in enumerate(configs) for each in found if each.config == config
        }

    @cached_attribute
    def _pool(self) -> PoolHandle:
        """Return the pool and the devices of this search. Choosing them starts nothing."""
        if self._case is not None:
            pool = self._case.pool
        else:
            pool = handle_for(self._options.pool, self.workload.required_model() or self._options.gpu)
        self.workload.timing.check_on(pool.devices[0])
        return pool

    @property
    def prepared(self) -> PreparedWorkload:
        """Return the workload as `prepare` has made it ready."""
        assert self._current is not None
        return self._current.prepared

    @property
    def _session(self) -> Session:
        assert self._current is not None
        return self._current.session

    @property
    def _selection(self) -> Selection:
        """Return the configs to try. They are chosen when they are first needed."""
        if self._chosen is None:
            if self._case is None:
                sweep = self._new_sweep()
                self._chosen = self._new_selection(sweep, 0, self.store)
            else:
                self._chosen = self._new_selection(self._case.sweep, self._case.index, self.store)
            self._chosen.start_with_the_costliest(self.workload)
        return self._chosen

    def _new_sweep(self) -> Sweep:
        options = self._options
        if self.workload.fallback is not Fallback.NEVER:
            # A kernel's strategy serves each of its keys, perhaps at once, and after a pool's search the fallback too.
            options = options.with_a_copy_of_the_strategy()
        return Sweep(self.workload, self._space, options, prior_winners=self._prior_winners)

    def _new_selection(self, sweep: Sweep, case: int, store: ProblemStore | None) -> Selection:
        if self._options.keeps_sample:
            return SampledSelection(sweep, self._options, store)
        if sweep.fixed is None:
            return SteeredSelection(sweep, case, store)
        return Selection(sweep, case, store)

    def _run_isolated(self) -> Result:
        """Return the result from the store or a pool, with the winner's binary ready for the caller's launch."""
        result = self.look_up() or self.run_in_pool()
        result = self._search_again_if_binary_is_stale(result)
        kernel = self._launch_of(result).load(self.winner_files)
        self.prepared.raise_if_isolation_failed(_in_order(self._session.outcomes), None)
        return replace(result, kernel=kernel)

    def _search_again_if_binary_is_stale(self, result: Result) -> Result:
        """Return the result, or a new one if its binary is not what this process would compile.

        That never happens with Triton. Other languages may read values that no fingerprint shows.
        """
        difference = self._launch_of(result).difference(self.winner_files)
        if not difference:
            return result
        logger.info("%s: searching again, since %s", self.workload.name, difference)
        self._ignore_before = oldest_usable_time(force=True)
        self._chosen = None
        self._current = None
        self._concluded_at = None
        result = self.look_up() or self.run_in_pool()
        difference = self._launch_of(result).difference(self.winner_files)
        if difference:
            self.prepared.on_stale_binary(difference)
        return result

    def _refuse_if_frozen(self) -> None:
        if env.frozen():
            raise BadState(f"{self.workload.title} has no stored result, and this process is frozen: it never searches")

    def _read_store(self) -> tuple[StoredResults, bool]:
        """Return what is stored, and whether another process has finished this search since the last look.

        All that waited for that process get its answer, even those that were told to ignore the store.
        """
        stored = self.store.load(self._ignore_before)
        has_looked_before = self._concluded_at is not None
        another_process_finished = has_looked_before and stored.concluded_at != self._concluded_at
        if another_process_finished:
            stored = self.store.load()
        self._concluded_at = stored.concluded_at
        return stored, another_process_finished

    def _run_selected(self) -> Result:
        prepared = self.prepared
        session = self._session
        with closing(session.progress) if self._case is None else nullcontext():
            done = session.run(self._ignore_before, self._winner_folders)
        if done.winner is not None:
            return self._conclude(done)
        self._describe()
        trials = list(_in_order(session.trials).values())
        is_from_the_store = done.cache_hit and bool(session.sent)
        error = no_valid_config(self.workload.title, trials, is_from_the_store, self._options.policy.has_budget)
        prepared.raise_if_isolation_failed(_in_order(session.outcomes), error)
        raise error

    def _conclude(self, done: SearchDone) -> Result:
        """Make the result from the coordinator's last message, report it, and save the winner's folder."""
        assert done.winner is not None
        prepared = self.prepared
        session = self._session
        winner, job = session.sent[done.winner]
        result = self._result(winner, done.cache_hit)
        if prepared.check is not None and not done.unverified_reason:
            result = replace(result, verified="majority" if prepared.check.reference is None else "reference")
        self._report(result, done.unverified_reason)
        self._describe()
        self._selection.conclude(_in_order(session.trials))
        if self.crashes is not None:
            self.crashes.some_config_has_run = done.artifacts is not None and not done.cache_hit
        if not prepared.has_winner_files:
            return result
        if done.artifacts is None:
            files = self._winner_folders[job.id].files
            self.store.note_use()
        else:
            files = self._winner_folder(result, done.artifacts, done.reference_us)
            self.store.save_winner_folder(job.id, files)
        self.winner_files = files
        return replace(result, built_files=build_files_in(files)) if job.is_callable else result

    def _describe(self) -> None:
        """Store the key and the tried configs as plain values, for the exports and for frozen programs."""
        if not self.store.in_use:
            return
        sweep = self._selection.sweep
        try:
            configs = {job.id: plain_parameters(sweep.config_at(position)) for position, job in self._session.sent}
            key, autotuner = self.workload.describe(self._pool.devices[0], self._space)
            description = Description(plain(key), configs, autotuner)
        except Exception as error:  # printing the user's values may raise anything, and the result stands without them
            if fallback.is_the_programs(error):
                raise
            self.store.log_error(f"its key and configs cannot be stored for exports: {error!r}")
        else:
            self.store.describe(description)

    def _result(self, winner: int | None, cache_hit: bool) -> Result:
        session = self._session
        trials = _in_order(session.trials)
        baseline = self._selection.sweep.baseline
        return Result(
            best=None if winner is None else trials[winner],
            trials=list(trials.values()),
            cache_hit=cache_hit,
            baseline=None if baseline is None else trials.get(baseline),
            name=self.store.problem.name,
            gpu=self.store.problem.model,
            timer=self.workload.timing.name_on(self._pool.devices[0]),
            timeline=tuple(session.timeline),
        )

    def _report(self, result: Result, unverified_reason: str) -> None:
        session = self._session
        selection = self._selection
        session.progress.update(selection.case, len(result.trials), len(session.failed), show=False)
        if self._options.quiet:
            return
        dropped = len(selection.positions) - len(result.trials)
        session.progress.summarize(self.workload.title, result, unverified_reason, dropped)
        if self._case is None and not result.cache_hit:  # a sweep lists the failures of all its cases together
            log_failures(self.workload.title, result.trials)

    def _launch_of(self, result: Result) -> RecordedLaunch:
        launch = self.prepared.record(result.best.position)
        assert not isinstance(launch, Outcome)
        return launch

    def _winner_folder(
        self, result: Result, artifacts: Mapping[str, Blob], reference_us: float | None
    ) -> FolderContents:
        launch = self._launch_of(result)
        source, parameters = launch.description()
        problem = self.store.problem
        summary = {
            "name": problem.name,
            "key": problem.key,
            "model": problem.model,
            "config": label(result.best.config),
            "time_us": result.best.time_us,
            "reference_us": reference_us,
            "verified": result.verified,
        }
        return {
            SOURCE: source.encode(errors="backslashreplace"),
            LAUNCH: json.dumps(_for_people(parameters), indent=2).encode(),
            **launch.binaries(artifacts),
            RESULT: json.dumps(summary, indent=2).encode(),
        }

    # The way through this process.

    def _try_falling_back(self, guessed_cause: str, error_if_wrong: NoValidConfig) -> Result:
        """Fall back on a guess, which is right if the launch works in this process."""
        if env.strict():
            raise error_if_wrong
        self.crashes = None  # the store's verdicts are the workers', and do not hold here
        try:
            result = self._run_in_process()
        except Exception as error:
            raise error_if_wrong from error
        fallback.announce_once(self.workload.owner, self.workload.name, guessed_cause)
        return result

    def _run_in_process(self) -> Result:
        sweep = self._new_sweep()
        selection = self._new_selection(sweep, 0, store=None)
        if self._options.keeps_sample and self._chosen is not None:
            selection = self._chosen
            selection.begin()
        self._in_process = InProcessSearch(self.workload, selection, self.known_bad)
        if self.crashes is not None and self._current is not None:
            self._in_process.record_crashes(self.crashes, self.prepared, self._ignore_before)
        return self._in_process.run()


def oldest_usable_time(force: bool) -> float:
    """Return the time before which stored results are ignored: 0 for none of them, and infinity for all."""
    if not (force or env.force()):
        return 0
    return env.first_launched_at() or math.inf  # a relaunched command must not forget what its last attempt found


def _in_order(by_position: Mapping[int, Any]) -> dict[int, Any]:
    return dict(sorted(by_position.items()))


def _for_people(value: Any, depth: int = _DEEPEST_DESCRIBED) -> object:
    """Return a launch's parameters in a form for JSON. A tensor's values are left out, since they may be private."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided and not value.is_nested else None
        return {"dtype": str(value.dtype), "shape": strides and list(value.shape), "strides": strides}
    if depth and isinstance(value, Mapping) and len(value) <= _MOST_ITEMS_DESCRIBED:
        return {str(name): _for_people(item, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS_DESCRIBED:
        return [_for_people(item, depth - 1) for item in value]
    if hasattr(value, "all_kwargs"):  # a triton.Config
        return _for_people(value.all_kwargs(), depth - 1)
    if isinstance(value, numbers.Number) or type(value).__module__ in ("torch", "triton.language.core"):
        return str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
