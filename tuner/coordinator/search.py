"""This module decides which of one search's batches run next, and what their results and failures mean.

A suspect is a job that was running when a whole pool went down. It is run with no other batch beside it.

`parking.py` says which jobs the race may go on without, while their compiles run.

This module knows no worker. The dispatchers take batches from `ActiveSearch.ready`, and report back through
its `on_` methods.
"""

import enum
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from tunepool.coordinator import spills
from tunepool.coordinator.artifacts import Artifacts, KnownKernels
from tunepool.coordinator.blame import MAX_ATTEMPTS, WorkerFailure
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.guard_pages import GuardPageCheck
from tunepool.coordinator.in_flight import InFlightLog
from tunepool.coordinator.packages import Requirements
from tunepool.coordinator.parking import Parking
from tunepool.coordinator.race import FIRST_ROUND, STORE, Batch, Race, Reading, contenders
from tunepool.coordinator.result_cache import ResultCache
from tunepool.coordinator.trials import ActiveTrial, output_groups
from tunepool.coordinator.vote import (
    CHECK_ONCE,
    WINNER_CHECKS,
    CrossCheck,
    MajorityVote,
    OutputGroups,
    with_variation,
)
from tunepool.protocol.messages import (
    Built,
    CompileWanted,
    Message,
    Notice,
    OpenSearch,
    Run,
    SearchDone,
    Straggling,
    Task,
    Timed,
    TrialDone,
)
from tunepool.protocol.types import (
    ActivityKind,
    Compile,
    Job,
    Outcome,
    OutputChecks,
    PoolKind,
    SamplingPlan,
    Status,
    TimingMode,
)
from tunepool.store.records import MAX_CRASH_COUNT, StoredResults

_CACHE_PROBE = SamplingPlan(samples=0, at_least=1, seconds=0, probes=True)
_STORE_PROBE = SamplingPlan(samples=0, at_least=1, seconds=0, probes_stores=True)
# These say how many other jobs run beside a probed one.
_CACHE_PROBE_PEERS = 2
_STORE_PROBE_PEERS = 9


class SearchPhase(enum.Enum):
    """An admitted search is in one of these phases."""

    ADDING = enum.auto()  # the client may add jobs, and each has its first round as it comes
    RUNNING_SUSPECT = enum.auto()  # the client may add jobs, but they are deferred while a suspect runs alone
    SCREENING = enum.auto()  # all jobs are added, and some have not had their first round and are not parked
    RACING = enum.auto()  # the vote, the later rounds and the winner's checks follow one another
    DONE = enum.auto()  # it has its result
    CLOSED = enum.auto()  # the scheduler has dropped it, with or without a result


_TRANSITIONS = {
    SearchPhase.ADDING: (SearchPhase.RUNNING_SUSPECT, SearchPhase.SCREENING, SearchPhase.CLOSED),
    SearchPhase.RUNNING_SUSPECT: (SearchPhase.ADDING, SearchPhase.SCREENING, SearchPhase.CLOSED),
    SearchPhase.SCREENING: (SearchPhase.RACING, SearchPhase.CLOSED),
    SearchPhase.RACING: (SearchPhase.DONE, SearchPhase.CLOSED),
    SearchPhase.DONE: (SearchPhase.CLOSED,),
    SearchPhase.CLOSED: (),
}
_ADDING_PHASES = (SearchPhase.ADDING, SearchPhase.RUNNING_SUSPECT)


@dataclass(frozen=True)
class _SoloRetry(Batch):
    """A _SoloRetry runs one job of a batch whose worker has died. Its samples are not comparable, and do not count."""


@dataclass(frozen=True)
class _Probe(Batch):
    """A _Probe runs the job that is about to win on altered inputs, to see that it relies on no earlier result.

    The other jobs show what should become of those inputs. A sound config may crash or hang on inputs that it was never
    meant for, so no job is blamed for that.
    """


class ActiveSearch:
    """An ActiveSearch takes one admitted search from its first job to its result.

    Each job has its first round as soon as it is added and compiled. Once the client has added all and no batch is
    open, `_advance` decides on one round after another, until it can name the winner.
    """

    def __init__(
        self,
        peer: str,
        request: OpenSearch,
        stored: StoredResults,
        effects: list[Effect],
        request_compile: Callable[["ActiveSearch", Compile, int], None],
        known_kernels: KnownKernels,
        requirements: Requirements,
    ) -> None:
        self.peer = peer  # the connection that its messages go to
        self.client = request.environment.client  # the program behind that peer, which may have other searches
        self.request = request
        self.requirements = requirements
        self.phase = SearchPhase.ADDING
        self.result: SearchDone | None = None
        self.reference_us: float | None = None
        # This counts how often a node or a coordinator has gone down with its work, and perhaps with another client's.
        crash_counts = (entry.crash_count for entry in stored.in_flight.values())
        self.outages = max((count for count in crash_counts if count < MAX_CRASH_COUNT), default=0)

        # A batch is open while it is blocked, ready or with a worker. No job is in two open batches.
        self.open_batches: set[Batch] = set()
        self.ready: deque[Batch] = deque()
        self._blocked: defaultdict[str, list[Batch]] = defaultdict(list)  # by the compile; parked ones too
        # These batches are not open yet.
        self._suspect_queue: deque[Batch] = deque()  # suspects, each of which waits until no batch is open
        self._deferred: list[Batch] = []  # those that came while a suspect ran alone, or during a round of the race

        trials: list[ActiveTrial] = []
        self._trials = trials
        self._effects = effects
        self._request_compile = request_compile
        self._artifacts = Artifacts(known_kernels)
        self._cache = ResultCache(request, stored, effects)
        self._in_flight = InFlightLog(request, stored, effects)
        # The lambda does not go through `self`, since a cycle would keep a closed search's inputs until a collection.
        self._vote = MajorityVote(request.checking, lambda index: trials[index].job)
        self._parking = Parking(request, trials, self._artifacts, self._cache, self._vote, bool(self.outages))
        self._guard_pages = self._new_guard_page_check()
        self._race = Race(request.timing)
        self._racers: set[int] = set()  # the jobs for which the race began

        self._nothing_stored = not stored.records
        self._drop_pending = False
        self._anything_ran = False
        self._probe_attempts_left = MAX_ATTEMPTS

        # A round is unexplained if a batch of several jobs has lost its worker, and no job has then failed alone.
        self._batch_failures: list[WorkerFailure] = []  # those of this round
        self._job_failed_this_round = False
        self._unexplained_rounds = 0

    @property
    def statuses(self) -> list[Status]:
        """Return the statuses of the jobs that have one by now."""
        return [trial.outcome.status for trial in self._trials if trial.outcome is not None]

    @property
    def has_work(self) -> bool:
        """Return whether any worker holds work of this search, or is about to."""
        return bool(self.open_batches or self._parking.parked)

    @property
    def wants_a_device(self) -> bool:
        """Return whether it has a batch, or is sure to get one and can load its inputs while that is being made."""
        return bool(self.open_batches) or (self._nothing_stored and not self._trials and not self._all_added)

    @property
    def waits_for_a_compile(self) -> bool:
        """Return whether a batch is blocked, or only the winner's artifacts keep the search from its result."""
        if self._blocked:
            return True
        return self.phase is SearchPhase.RACING and not self.open_batches and not self._suspect_queue

    @property
    def wants_exclusive_run(self) -> bool:
        """Return whether its next job is on its last attempt, which must be apart from its owner's other searches."""
        if self.open_batches or not self._suspect_is_due:
            return False
        (index,) = self._suspect_queue[0].jobs
        return self._in_flight.is_on_last_attempt(self._trials[index].job)

    @property
    def _all_added(self) -> bool:
        return self.phase not in _ADDING_PHASES

    @property
    def _suspect_is_due(self) -> bool:
        """Return whether a suspect should run as soon as no batch is open.

        Suspects wait until all jobs are added. A client that steers, though, waits for their results before it says so.
        """
        return bool(self._suspect_queue) and (self._all_added or self.request.steered)

    def _first_round(self) -> SamplingPlan:
        return FIRST_ROUND[self.request.timing]

    def _new_guard_page_check(self) -> GuardPageCheck:
        return GuardPageCheck(self.request.timing)

    def _enter(self, phase: SearchPhase) -> None:
        assert phase in _TRANSITIONS[self.phase], f"a search cannot go from {self.phase} to {phase}"
        self.phase = phase

    # What the client asks

    def add(self, job: Job) -> None:
        """Add a job, and either report its stored outcome or queue its first round."""
        index = len(self._trials)
        trial = ActiveTrial(job, {task.id: task for task in job.compiles}, outcome=self._cache.lookup(job))
        self._trials.append(trial)
        if trial.outcome is not None:
            if trial.outcome.status is Status.LEFT_OUT:
                self._parking.left_out_earlier.append(index)
            self._report(index, trial.outcome, stored=True)
            return
        trial.old_samples = self._cache.samples_under_old_rules(job)
        batch = Batch((index,), CHECK_ONCE if trial.old_samples else self._first_round())
        if self._in_flight.crash_count(job):
            self._suspect_queue.append(batch)
            self._advance()
        elif self.phase is SearchPhase.RUNNING_SUSPECT:
            self._deferred.append(batch)
        else:
            self._submit(batch)

    def finish(self, drop_pending: bool = False) -> None:
        """Note that all jobs are added. With `drop_pending`, drop those that have not run, if any other has passed."""
        self._enter(SearchPhase.SCREENING)
        self._drop_pending = drop_pending and Status.OK in self.statuses
        if self._drop_pending:
            waiting = list(self.ready)
            for batches in self._blocked.values():
                waiting += batches
            self.ready.clear()
            self._blocked.clear()
            for batch in waiting:
                self._resubmit(batch)
        self._advance()

    # What the scheduler and its dispatchers ask

    def close(self) -> None:
        """End the search. The jobs that it still has in flight do not become suspects."""
        self._enter(SearchPhase.CLOSED)
        self._in_flight.cancel()

    def run_exclusively(self) -> None:
        """Start the batch for which `wants_exclusive_run` is true."""
        self._submit_suspect()
        self._advance()

    def log_in_flight(self, batches: Iterable[Batch], compile_ids: Iterable[str], alone: bool) -> None:
        """Log all the batches and compiles that workers hold for this search. It is `alone` if they hold no other."""
        indices = [index for batch in batches for index in batch.jobs]
        for compile_id in compile_ids:
            indices += self._jobs_blocked_by(compile_id)
        self._in_flight.update((self._trials[index].job for index in indices), alone)

    def run_order(self, batch: Batch) -> Run:
        """Return the order that has a worker run the batch."""
        tasks = []
        for index in batch.jobs:
            trial = self._trials[index]
            tasks.append(Task(index, trial.job.entry, self._artifacts.to_run(trial)))
        return Run(self.request.search, tuple(tasks), batch.sampling)

    def wait_for_known_kernels(self) -> None:
        """Block the next batch on the kernels that another case of the sweep has since found its config to need."""
        while self.ready and self._missing_known_kernels(self.ready[0]):
            self._resubmit(self.ready.popleft())
            self._advance()

    def describe(self, batch: Batch) -> tuple[ActivityKind, str]:
        """Return the kind and the subject under which a batch appears in the timeline."""
        first = self._trials[batch.jobs[0]]
        kind = ActivityKind.TRIAL if first.outcome is None else ActivityKind.RACE
        subject = f"{len(batch.jobs)} configs" if len(batch.jobs) > 1 else first.job.label
        return kind, subject

    def label_waiting_for(self, compile_id: str) -> str:
        """Return the label of a job that waits for this compile, or an empty string if none does."""
        for index in self._jobs_blocked_by(compile_id):
            trial = self._trials[index]
            if compile_id in trial.compiles:
                return trial.job.label
        return ""

    # What becomes of compiles and batches

    def on_still_compiling(self, compile_id: str, seconds: float) -> None:
        """Tell a client that steers, once for each job, if a compile is taking far longer than the others."""
        if not self.request.steered or not self._artifacts.is_straggling(seconds):
            return
        for index in self._jobs_blocked_by(compile_id):
            trial = self._trials[index]
            if not trial.reported_straggling:
                trial.reported_straggling = True
                self._send(Straggling(self.request.search, index))

    def on_lowered(self, compile_id: str, pressure: int, is_compiled: bool) -> None:
        """Take the register pressure of a kernel. If it `is_compiled` already, `on_compiled` is called next."""
        self._artifacts.pressures[compile_id] = pressure
        if spills.may_spill_heavily(pressure) and not is_compiled:
            self._advance()

    def on_compiled(self, compile_id: str, result: Built | Outcome, seconds: float) -> None:
        """Take a compile's artifact or failure, and unblock the batches that waited for it."""
        self._artifacts.add(compile_id, result, seconds)
        for batch in self._blocked.pop(compile_id, []):
            if batch in self._parking.parked:
                self._parking.parked.remove(batch)
                self._deferred.append(batch)
            else:
                self._resubmit(batch)
        self._advance()

    def on_compile_wanted(self, batch: Batch, wanted: CompileWanted) -> None:
        """Run a batch again once the kernel that one of its jobs has stopped at is compiled."""
        if self._artifacts.note_wanted(self._trials[wanted.job], wanted):
            self._end_batch(batch, then=[batch])
        else:
            self.on_failed(batch, wanted.job, Outcome(Status.ERROR, "it needs another kernel compiled on every call"))

    def on_timed(self, batch: Batch, device: str, timed: Timed) -> None:
        """Take the samples and checks of a batch that has run to its end."""
        for index, launched in zip(batch.jobs, timed.launched, strict=False):
            self._artifacts.note_launched(self._trials[index], launched)
        for text in timed.warnings:
            self._send(Notice(text, once=True))
        found = dict(zip(batch.jobs, timed.output_checks, strict=True))
        successors = []
        if isinstance(batch, CrossCheck):
            for index, checks in self._vote.apply_cross_check(batch, output_groups(self._trials), found).items():
                self._revise_checks(index, checks)
        elif isinstance(batch, _Probe):
            probed = self._trials[batch.jobs[0]]
            if timed.wants_peers and not probed.probe_wants_peers:
                probed.probe_wants_peers = True
            else:
                probed.passed_probes.add(batch.sampling)
        elif batch.sampling.guard_pages is not None:
            successors = self._guard_pages.on_passed(batch, timed.untested_edges)
        elif not isinstance(batch, _SoloRetry):
            for index, samples in zip(batch.jobs, timed.samples, strict=True):
                if batch.sampling.checks >= WINNER_CHECKS.checks:
                    self._trials[index].had_winner_checks = True
                self._on_job_passed(index, device, samples, found[index])
        self._end_batch(batch, then=successors)

    def _on_job_passed(self, index: int, device: str, samples: tuple[float, ...], checks: OutputChecks) -> None:
        trial = self._trials[index]
        if trial.outcome is not None:
            # This worker's names for the groups may not be those that the vote was taken in, so the old ones stay.
            checks = with_variation(trial.outcome.output_checks, checks)
        elif self.phase is SearchPhase.RACING:
            self._vote.forget_cross_checks()
        if samples:
            trial.device = device
            self._set_outcome(index, Outcome(Status.OK, samples=samples, output_checks=checks))
        elif trial.outcome is None:
            self._set_outcome(index, Outcome(Status.OK, samples=trial.old_samples, output_checks=checks))
        else:
            self._revise_checks(index, checks)

    def on_failed(self, batch: Batch, index: int, outcome: Outcome) -> None:
        """Fail one job of a batch, and run the others again."""
        self._set_outcome(index, outcome)
        self._end_batch(batch, then=[batch])

    def on_worker_failure(self, batch: Batch, failure: WorkerFailure) -> None:
        """Act on the end of the worker that held a batch. A job is blamed only if it ran alone."""
        if self.phase is SearchPhase.RACING:
            # What follows a fault in the race depends on which other jobs there are.
            self.open_batches |= self._parking.stop()
            self._retry_left_out()
        if isinstance(batch, _Probe):
            self._on_probe_lost(failure)
            successors = []
        elif batch.sampling.guard_pages is not None and (failure.guarded_edge or failure.is_external):
            successors = self._guard_pages.on_worker_failure(batch, failure)
        elif len(batch.jobs) > 1:
            self._batch_failures.append(failure)
            successors = [_SoloRetry((index,), batch.sampling) for index in batch.jobs]
        else:
            self._on_lone_job_lost(batch.jobs[0], failure)
            successors = [batch]  # it is dropped if the job has failed
        self._end_batch(batch, then=successors)

    def _on_lone_job_lost(self, index: int, failure: WorkerFailure) -> None:
        if not failure.is_external:
            self._set_outcome(index, failure.outcome)
            return
        trial = self._trials[index]
        if failure.uses_attempt:
            trial.workers_lost += 1
        if trial.workers_lost == MAX_ATTEMPTS:
            self._set_outcome(index, failure.given_up())

    def _on_probe_lost(self, failure: WorkerFailure) -> None:
        """Give up probing, with a warning, unless the cause was external and there are attempts left."""
        if failure.is_external:
            self._probe_attempts_left -= 1
        else:
            self._probe_attempts_left = 0
        if not self._probe_attempts_left:
            cause = failure.outcome.detail.partition("\n")[0]
            text = f"a launch on scaled inputs failed, so a result that is kept from an earlier call may pass: {cause}"
            self._send(Notice(text))

    # Opening and ending batches

    def _submit(self, batch: Batch) -> None:
        """Open the batch, less its failed jobs. It is ready as soon as their artifacts are here."""
        if self._drop_pending and any(self._can_be_dropped(index) for index in batch.jobs):
            return
        missing = [task for index in batch.jobs for task in self._request_artifacts(index)]
        for task in self._missing_known_kernels(batch):
            self._request_compile(self, task, 0)  # the case that has met this kernel has given it its priority
            missing.append(task)
        jobs = tuple(index for index in batch.jobs if not self._trials[index].failed)
        if not jobs:
            return
        if len(jobs) < len(batch.jobs):
            batch = replace(batch, jobs=jobs)
        self.open_batches.add(batch)
        if missing:
            self._blocked[missing[0].id].append(batch)
        else:
            self.ready.append(batch)

    def _resubmit(self, batch: Batch) -> None:
        """Submit an open batch afresh, after it has been taken out of its queue."""
        self.open_batches.remove(batch)
        self._submit(batch)

    def _end_batch(self, batch: Batch, then: Iterable[Batch]) -> None:
        """Close a batch that has left its worker, and submit those that take its place."""
        self.open_batches.remove(batch)
        for successor in then:
            self._submit(successor)
        self._advance()

    def _submit_suspect(self) -> None:
        """Submit the next suspect. No other batch is open, and none opens until it has ended."""
        self._submit(self._suspect_queue.popleft())
        if self.open_batches and self.phase is SearchPhase.ADDING:
            self._enter(SearchPhase.RUNNING_SUSPECT)

    def _submit_deferred(self) -> None:
        """Submit the jobs that have waited until no batch was open."""
        if self.phase is SearchPhase.RUNNING_SUSPECT:
            self._enter(SearchPhase.ADDING)
        for batch in self._deferred:
            self._submit(batch)
        self._deferred.clear()

    def _can_be_dropped(self, index: int) -> bool:
        trial = self._trials[index]
        return trial.outcome is None and not trial.job.is_baseline

    def _request_artifacts(self, index: int) -> list[Compile]:
        """Ask for the artifacts that a job lacks, and return their compiles. Fail the job if one cannot be had."""
        trial = self._trials[index]
        if trial.failed:
            return []
        failure = self._artifacts.failure(trial)
        if failure is not None:
            self._set_outcome(index, failure, launched=False)
            return []
        missing = self._artifacts.missing(trial)
        for task in missing:
            self._request_compile(self, task, len(trial.launched))
        return missing

    def _missing_known_kernels(self, batch: Batch) -> list[Compile]:
        """Return the compiles that the batch's untried jobs are likely to need, and that this search does not have."""
        untried = (self._trials[index] for index in batch.jobs if self._trials[index].outcome is None)
        return [task for trial in untried for task in self._artifacts.missing_known_kernels(trial)]

    def _jobs_blocked_by(self, compile_id: str) -> Iterator[int]:
        return (index for batch in self._blocked.get(compile_id, ()) for index in batch.jobs)

    # Outcomes

    def _set_outcome(self, index: int, outcome: Outcome, launched: bool = True) -> None:
        """Give a job a new outcome, store it, and tell the client."""
        trial = self._trials[index]
        if launched:
            # A stored trial may be outvoted without having been compiled in this search.
            stored_resources = None if trial.outcome is None else trial.outcome.resources
            outcome = structs.replace(outcome, resources=self._artifacts.resources(trial) or stored_resources)
        trial.outcome = outcome
        self._anything_ran = True
        if trial.failed:
            self._job_failed_this_round = True
        self._cache.save(trial.job, outcome, launched, compile_seconds=self._artifacts.compile_seconds(trial))
        self._report(index, outcome)

    def _revise_checks(self, index: int, checks: OutputChecks) -> None:
        """Change only the checks of a job's outcome. They are stored, but the client has no use for them."""
        trial = self._trials[index]
        assert trial.outcome is not None
        if checks != trial.outcome.output_checks:
            trial.outcome = structs.replace(trial.outcome, output_checks=checks)
            seconds = self._artifacts.compile_seconds(trial)
            self._cache.save(trial.job, trial.outcome, launched=True, compile_seconds=seconds)
        self._anything_ran = True

    def _report(self, index: int, outcome: Outcome, stored: bool = False) -> None:
        seconds = self._artifacts.compile_seconds(self._trials[index])
        self._send(TrialDone(self.request.search, index, outcome, seconds, stored))

    def _send(self, message: Message) -> None:
        self._effects.append(Send(self.peer, message))

    # From one round to the next

    def _advance(self) -> None:
        """Once no batch is open, start the next suspect or the next round, or name the winner."""
        self._park_the_last_compiles()
        if not self.open_batches:
            self._submit_deferred()
            self._park_the_last_compiles()  # a job may need more than one
        while not self.open_batches and self.result is None and not self.wants_exclusive_run:
            if self._suspect_is_due:
                self._submit_suspect()
                continue
            if not self._all_added:
                return
            if self.phase is SearchPhase.SCREENING:
                self._enter(SearchPhase.RACING)

            self._review_round()
            results = output_groups(self._trials)
            outvoted = self._vote.outvoted(results)
            candidates = {index: self._trials[index] for index in sorted(results) if index not in outvoted}
            if not candidates:
                if self._retry_left_out():
                    continue
                if not self._parking.parked:
                    self._conclude(candidates, results, winner=None)
                return
            step = self._next_step(candidates, results)
            if isinstance(step, list):
                for batch in step:
                    self._submit_for_round(batch)
                continue

            winner = step
            if self._retry_left_out(except_for=self._parking.still_left_out(winner, results)):
                continue
            if self._parking.parked and not self._parking.may_leave_out_the_parked(winner, results):
                return  # `on_lowered` and `on_compiled` come back here
            if self._must_send_artifacts(winner):
                if self._request_artifacts(winner):
                    return  # `on_compiled` comes back here
                if self._trials[winner].failed:
                    continue
            self._leave_out_the_parked(winner)
            self._conclude(candidates, results, winner)

    def _review_round(self) -> None:
        """Begin the race again if a batch of several jobs has lost its worker in the round that has just ended."""
        failures = self._batch_failures
        self._batch_failures = []
        if failures and not self._job_failed_this_round:
            self._unexplained_rounds += 1
            for failure in failures:
                if failure.job is not None and not failure.is_external:
                    # It is too doubtful to be stored as the config's fault, and too doubtful to launch in the caller.
                    detail = f"faulted among other configs, but not alone: {failure.outcome.detail}"
                    self._set_outcome(failure.job, Outcome(Status.ERROR, detail))
        if failures:
            self._race = Race(self.request.timing)
        self._job_failed_this_round = False

    def _next_step(self, candidates: dict[int, ActiveTrial], results: OutputGroups) -> list[Batch] | int:
        """Return the batches of the next round, or the winner.

        The steps come in this order: cross-checks for the vote, the race, guard pages, and the leader's own checks.
        """
        stored_winner = self._stored_winner(candidates)
        if stored_winner is not None:
            return stored_winner

        cross_check = self._next_cross_check(results)
        if cross_check is not None:
            return [cross_check]

        in_the_race = self._guard_pages.in_the_race(self._vote.eligible(results))
        racers = {index: candidates[index] for index in sorted(in_the_race)}
        readings = {
            index: Reading(trial.outcome.samples, trial.device) for index, trial in racers.items() if trial.outcome
        }
        step = self._next_race_step(racers, readings)
        if isinstance(step, list):
            return step

        others = sorted(readings.keys() - {step}, key=lambda index: (readings[index].median, index))
        ranking = [index for index in (step, *others) if not racers[index].job.is_reference]
        if not ranking:
            return step
        leader = ranking[0]
        guarded = self._guard_pages.next_round(ranking)
        if guarded is not None:
            return guarded

        # Only the leader gets the long series of checks, since no other config can win without leading first.
        if self._vote.wants_winner_checks(results, leader) and not self._trials[leader].had_winner_checks:
            return [Batch((leader,), WINNER_CHECKS)]
        for probe in self._probes_of(leader, results, {index: readings[index] for index in ranking}):
            if self._probe_attempts_left and probe.sampling not in self._trials[leader].passed_probes:
                return [probe]
        return leader

    def _probes_of(self, leader: int, results: OutputGroups, readings: dict[int, Reading]) -> Iterator[_Probe]:
        """Yield the probes that a leader needs because it could pass on a result that is left from an earlier call."""
        if self._trials[leader].job.is_callable and self._vote.wants_winner_checks(results, leader):
            yield _Probe((leader, *_slowest_others(leader, readings)), _CACHE_PROBE)
        unchanged = self._vote.others_that_change_nothing(results, leader)
        peers = [index for index in readings if index in unchanged]
        # Only memory that comes from the program may hold an answer from before the search.
        if not peers or not self.request.regions:
            return
        if self._trials[leader].probe_wants_peers:
            step = math.ceil(len(peers) / _STORE_PROBE_PEERS)  # they stand for all, from the slowest to the fastest
            yield _Probe((leader, *peers[::-step]), _STORE_PROBE)
        else:
            # A leader that writes its whole output needs no peers, and stored ones would have to be compiled again.
            yield _Probe((leader,), _STORE_PROBE)

    def _next_cross_check(self, results: OutputGroups) -> CrossCheck | None:
        """Return the vote's next cross-check, unless these jobs lose their worker whenever they are together."""
        return self._vote.next_cross_check(results) if self._unexplained_rounds < MAX_ATTEMPTS else None

    def _next_race_step(self, racers: dict[int, ActiveTrial], readings: dict[int, Reading]) -> list[Batch] | int:
        """Return the batches of the race's next round, or the fastest job."""
        newcomers = racers.keys() - self._racers
        has_new_contender = bool(newcomers) and not newcomers.isdisjoint(contenders(readings))
        # If a job has dropped out, those that it had beaten get their chance back.
        has_lost_a_racer = not self._racers.issubset(racers)
        if has_new_contender or has_lost_a_racer:
            self._race = Race(self.request.timing)
        self._racers = set(racers)
        earlier_winner = self._winner_under_old_rules(racers)
        if earlier_winner is not None:
            return earlier_winner
        if self.request.timing is TimingMode.USER_TIMER:
            return min(readings, key=lambda index: readings[index].median)
        baseline = next((index for index, trial in racers.items() if trial.job.is_baseline), None)
        return self._race.next_round(readings, baseline)

    def _stored_winner(self, candidates: dict[int, ActiveTrial]) -> int | None:
        """Return the winner of an earlier search of the same candidates, if none of them has been timed since."""
        if not all(trial.device == STORE for trial in candidates.values()):
            return None
        return _index_of(self._cache.lookup_winner(trial.job for trial in candidates.values()), candidates)

    def _winner_under_old_rules(self, racers: dict[int, ActiveTrial]) -> int | None:
        """Return the winner of an earlier release's race, if the new checks have left the same configs in it."""
        if not all(trial.old_samples and trial.device == STORE for trial in racers.values()):
            return None
        return _index_of(self._cache.winner_under_old_rules(trial.job for trial in racers.values()), racers)

    def _submit_for_round(self, batch: Batch) -> None:
        """Submit a batch of a later round, and split off the jobs that must not run together."""
        if isinstance(batch, _Probe):
            self._submit(batch)
            return
        if not isinstance(batch, CrossCheck):  # a job is given up only for what it has done alone
            alone = [index for index in batch.jobs if self._in_flight.is_on_last_attempt(self._trials[index].job)]
            self._suspect_queue.extend(Batch((index,), batch.sampling) for index in alone)
            batch = replace(batch, jobs=tuple(index for index in batch.jobs if index not in alone))
        if self._unexplained_rounds < MAX_ATTEMPTS:
            self._submit(batch)
        else:  # these jobs lose their worker whenever they are together, so they are timed apart
            for index in batch.jobs:
                self._submit(Batch((index,), batch.sampling))

    def _must_send_artifacts(self, winner: int) -> bool:
        """Return whether the client wants the winner's artifacts, and does not have them in a published folder."""
        trial = self._trials[winner]
        # A folder that was published under the old rules says that they have verified it, so it is written anew.
        is_published = trial.device == STORE and trial.job.id in self.request.published and not trial.old_samples
        return self.request.wants_artifacts and not is_published

    def _settle(self, candidates: dict[int, ActiveTrial], results: OutputGroups, winner: int | None) -> int | None:
        """Reject the jobs that the guard pages or the vote have gone against, and store and return the winner."""
        # Jobs that fault at guard pages keep their votes until now, since their outputs may well be right.
        faulted = self._guard_pages.rejected(self._vote.eligible(results))
        for index, outcome in faulted.items():
            self._set_outcome(index, outcome)
        for index, reason in self._vote.outvoted(results).items():
            self._set_outcome(index, Outcome(Status.WRONG_RESULT, reason))
        for notice in self._vote.warnings(results):
            self._send(notice)
        if winner is None:
            self._cache.erase_launch_failures(trial.job for trial in self._trials)
            return None
        sound = [trial.job for index, trial in candidates.items() if index not in faulted]
        self._cache.save_winner(sound, self._trials[winner].job)
        for notice in self._guard_pages.warnings(winner):
            self._send(notice)
        return winner

    def _conclude(self, candidates: dict[int, ActiveTrial], results: OutputGroups, winner: int | None) -> None:
        """Give the jobs their last outcomes, and set `result`."""
        winner = self._settle(candidates, results, winner)
        self._in_flight.clear([trial.job for trial in self._trials])
        artifacts = None
        if winner is not None and self._must_send_artifacts(winner):
            artifacts = self._artifacts.used_by(self._trials[winner])
        unverified_reason = "there is none" if winner is None else self._vote.unverified_reason(results, winner)

        self._enter(SearchPhase.DONE)
        self.result = SearchDone(
            search=self.request.search,
            winner=winner,
            cache_hit=not self._anything_ran and (artifacts is None or self.request.pool is PoolKind.DAEMON),
            artifacts=artifacts,
            unverified_reason=unverified_reason,
            reference_us=self.reference_us,
        )

    # Jobs that are parked or left out

    def _park_the_last_compiles(self) -> None:
        """Park all open batches, if the race can go on without them."""
        if not self._all_added or not self.open_batches or self._deferred:
            return
        if self._parking.may_park(self.open_batches, self._blocked):
            self._parking.parked |= self.open_batches
            self.open_batches.clear()

    def _leave_out_the_parked(self, winner: int) -> None:
        for index, outcome in self._parking.leave_out_the_parked(winner).items():
            self._report(index, outcome)
        self._blocked.clear()  # a compile's result may still come before the search is closed

    def _retry_left_out(self, except_for: Sequence[int] = ()) -> bool:
        """Submit the jobs that an earlier search has left out, and return whether there were any."""
        retried = [index for index in self._parking.left_out_earlier if index not in except_for]
        self._parking.left_out_earlier = list(except_for)
        for index in retried:
            self._trials[index].outcome = None
            self._submit(Batch((index,), self._first_round()))
        return bool(retried)


def _index_of(job_id: str | None, trials: dict[int, ActiveTrial]) -> int | None:
    return next((index for index, trial in trials.items() if trial.job.id == job_id), None)


def _slowest_others(leader: int, readings: dict[int, Reading]) -> list[int]:
    """Return the jobs that are likeliest to compute anew: the slowest, and first those that need no new build."""
    others = [index for index in readings if index != leader]
    others.sort(key=lambda index: (readings[index].device == STORE, -readings[index].median))
    return others[:_CACHE_PROBE_PEERS]
