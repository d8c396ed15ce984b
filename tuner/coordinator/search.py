"""One search: which batches should run next, and what their results and deaths mean. It knows no worker."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from msgspec import structs

from tunepool.coordinator.artifacts import Artifacts, Needs
from tunepool.coordinator.blame import ATTEMPTS, Death
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.jury import AUDIT, HEARING, PROBE, Hearing, Jury, Probe, with_unsteadiness
from tunepool.coordinator.ledger import Ledger
from tunepool.coordinator.race import FULL, SCREENING, SINGLE, STORE, Batch, Race, Reading
from tunepool.coordinator.strays import Strays
from tunepool.coordinator.suspects import Suspects
from tunepool.coordinator.trails import Trails
from tunepool.coordinator.vote import Ballots
from tunepool.protocol.messages import (
    CompileWanted,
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
    Blob,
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

_PEERS = 2  # of a probed job


@dataclass
class _Trial(Needs):
    outcome: Outcome | None = None
    device: str = STORE
    workers_lost: int = 0
    audited: bool = False
    probed: bool = False
    straggles: bool = False
    kept_samples: tuple[float, ...] = ()  # stored under an earlier release's rules, so that it is only checked

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome.status is not Status.OK


@dataclass(frozen=True)
class _Retrial(Batch):
    """One suspect of a batch that died, alone. Its samples are not comparable, so they do not count."""


class Search:
    def __init__(
        self,
        client: str,
        request: OpenSearch,
        stored: StoredResults,
        effects: list[Effect],
        want_compile: Callable[["Search", Compile, int], None],
        trails: Trails,
    ) -> None:
        self.client = client
        self.request = request
        self.ready: deque[Batch] = deque()
        self.unfinished = 0  # batches that are blocked, ready or running
        self.result: SearchDone | None = None
        self.closed = False
        self.reference_us: float | None = None
        # How often a node or a coordinator has gone down with its work, and perhaps with another client's.
        self.outages = max(
            (each.crash_count for each in stored.in_flight.values() if each.crash_count < MAX_CRASH_COUNT), default=0
        )
        self._effects = effects
        self._want_compile, self._artifacts = want_compile, Artifacts(trails)
        self._is_new = not stored.records
        self._ledger = Ledger(request, stored, effects)
        self._suspects = Suspects(request, stored, effects)
        self._solitary: deque[Batch] = deque()  # each waits until nothing else of this search runs
        self._held: list[Batch] | None = None  # while one of them runs before all are added: what is added meanwhile
        self._trials: list[_Trial] = []
        self._all_added = self._drop_pending = False
        self._anything_ran = False
        self._blocked: defaultdict[str, list[Batch]] = defaultdict(list)
        self._race = Race(self.request.timing is TimingMode.FULL)
        self._racing: set[int] = set()  # the field for which the race began
        trials = self._trials  # not through `self`: a cycle would keep a closed search's inputs until a collection
        self._jury = Jury(request.checking, lambda index: trials[index].job)
        self._strays = Strays(checks_all=request.timing is TimingMode.FULL)
        self._batch_deaths: list[Death] = []  # those of this round
        self._failed_this_round = False
        self._unexplained_rounds = 0
        self._probe_attempts_left = ATTEMPTS

    @property
    def statuses(self) -> list[Status]:
        """Of the jobs that have one by now."""
        return [trial.outcome.status for trial in self._trials if trial.outcome is not None]

    @property
    def wants_a_device(self) -> bool:
        """A search of which nothing is stored has its inputs loaded while its first job is being made."""
        return self.unfinished > 0 or (self._is_new and not self._trials and not self._all_added)

    @property
    def waits_for_a_compile(self) -> bool:
        """Apart from its batches', that can only be the winner's."""
        return bool(self._blocked) or (self._all_added and not (self.unfinished or self._solitary or self.result))

    @property
    def wants_the_floor(self) -> bool:
        """Its next job is up for its last strike, which it must earn apart from the client's other searches too."""
        if self.unfinished or not self._solitary or not (self._all_added or self.request.steered):
            return False
        return self._suspects.crash_count(self._trials[self._solitary[0].jobs[0]].job) >= MAX_CRASH_COUNT - 1

    def take_the_floor(self) -> None:
        self._submit_solitary()
        self._advance()

    def add(self, job: Job) -> None:
        index = len(self._trials)
        trial = _Trial(job, {task.id: task for task in job.compiles}, outcome=self._ledger.recall(job))
        self._trials.append(trial)
        if trial.outcome is None:
            trial.kept_samples = self._ledger.samples_under_old_rules(job)
            batch = Batch((index,), self._first_effort(trial))
            if self._suspects.crash_count(job):
                self._solitary.append(batch)
                self._advance()
            elif self._held is not None:
                self._held.append(batch)
            else:
                self._submit(batch)
        else:
            self._tell(index, trial.outcome, stored=True)

    def _first_effort(self, trial: _Trial) -> SamplingPlan:
        if trial.kept_samples:
            return HEARING
        if self.request.timing is TimingMode.USER_TIMER:
            return SINGLE
        return FULL if self.request.timing is TimingMode.FULL else SCREENING

    def finish(self, drop_pending: bool = False) -> None:
        self._all_added, self._drop_pending = True, drop_pending and Status.OK in self.statuses
        if self._drop_pending:
            waiting = [*self.ready, *(batch for batches in self._blocked.values() for batch in batches)]
            self.ready.clear()
            self._blocked.clear()
            for batch in waiting:
                self._replace(batch)
        self._advance()

    def close(self) -> None:
        self.closed = True
        self._suspects.cancel()

    def note_in_flight(self, batches: Iterable[Batch], compile_ids: Iterable[str], alone: bool) -> None:
        """Say all that workers hold for this search, and whether they hold nothing else."""
        held = [*batches, *(batch for compile_id in compile_ids for batch in self._blocked.get(compile_id, ()))]
        self._suspects.in_flight((self._trials[index].job for batch in held for index in batch.jobs), alone)

    def order(self, batch: Batch) -> Run:
        trials = {index: self._trials[index] for index in batch.jobs}
        tasks = (Task(index, trial.job.entry, self._artifacts.to_run(trial)) for index, trial in trials.items())
        return Run(self.request.search, tuple(tasks), batch.sampling)

    def follow_trails(self) -> None:
        """The next batch waits for the kernels that another case has found its config to need."""
        while self.ready and self._on_the_trail(self.ready[0]):
            self._end(self.ready.popleft())

    def describe(self, batch: Batch) -> tuple[ActivityKind, str]:
        first, *others = (self._trials[index] for index in batch.jobs)
        doing = ActivityKind.TRIAL if first.outcome is None else ActivityKind.RACE
        return doing, f"{len(batch.jobs)} configs" if others else first.job.label

    def waiting_for(self, compile_id: str) -> str:
        """The label of a job that is, if any."""
        jobs = (self._trials[index] for batch in self._blocked.get(compile_id, ()) for index in batch.jobs)
        return next((trial.job.label for trial in jobs if compile_id in trial.compiles), "")

    def on_still_compiling(self, compile_id: str, seconds: float) -> None:
        jobs = (index for batch in self._blocked.get(compile_id, ()) for index in batch.jobs)
        if self.request.steered and self._artifacts.is_straggling(seconds):
            for index in (index for index in jobs if not self._trials[index].straggles):
                self._trials[index].straggles = True
                self._effects.append(Send(self.client, Straggling(self.request.search, index)))

    def on_compiled(self, compile_id: str, result: Blob | Outcome, seconds: float) -> None:
        self._artifacts.add(compile_id, result, seconds)
        for batch in self._blocked.pop(compile_id, []):
            self._replace(batch)
        self._advance()

    def on_compile_wanted(self, batch: Batch, wanted: CompileWanted) -> None:
        if self._artifacts.note_wanted(self._trials[wanted.job], wanted):
            self._end(batch)
        else:
            self.on_failed(batch, wanted.job, Outcome(Status.ERROR, "it needs another kernel compiled on every call"))

    def on_timed(self, batch: Batch, device: str, timed: Timed) -> None:
        for index, launched in zip(batch.jobs, timed.launched, strict=False):
            self._artifacts.note_launched(self._trials[index], launched)
        self._effects += [Send(self.client, Notice(text, once=True)) for text in timed.warnings]
        found = dict(zip(batch.jobs, timed.output_checks, strict=True))
        if isinstance(batch, Hearing):
            for index, output_checks in self._jury.heard(batch, self._ballots(), found).items():
                self._revise(index, output_checks)
        elif isinstance(batch, Probe):
            self._trials[batch.jobs[0]].probed = True
        elif batch.sampling.guard_pages is not None:
            self._end(*self._strays.on_passed(batch, timed.untested_edges))
            return
        elif not isinstance(batch, _Retrial):
            for index, samples in zip(batch.jobs, timed.samples, strict=True):
                trial = self._trials[index]
                trial.audited |= batch.sampling.checks >= AUDIT.checks
                # This worker's names for the groups may not be those that the vote was taken in.
                output_checks = (
                    found[index]
                    if trial.outcome is None
                    else with_unsteadiness(trial.outcome.output_checks, found[index])
                )
                if samples:
                    trial.device = device
                    self._settle(index, Outcome(Status.OK, samples=samples, output_checks=output_checks))
                elif trial.outcome is None:
                    self._settle(index, Outcome(Status.OK, samples=trial.kept_samples, output_checks=output_checks))
                else:
                    self._revise(index, output_checks)
        self._end()

    def on_failed(self, batch: Batch, index: int, outcome: Outcome) -> None:
        self._settle(index, outcome)
        self._end(batch)

    def on_death(self, batch: Batch, death: Death) -> None:
        if isinstance(batch, Probe):
            self._lose_a_probe(death)
            return
        if batch.sampling.guard_pages is not None and (death.edge or death.from_outside):
            self._end(*self._strays.on_death(batch, death))
            return
        if len(batch.jobs) > 1:
            self._batch_deaths.append(death)
            self._end(*(_Retrial((index,), batch.sampling) for index in batch.jobs))
            return
        (index,) = batch.jobs
        if death.from_outside:
            self._trials[index].workers_lost += death.counts
            if self._trials[index].workers_lost == ATTEMPTS:
                self._settle(index, death.given_up())
        else:
            self._settle(index, death.outcome)
        self._end(batch)

    def _lose_a_probe(self, death: Death) -> None:
        self._probe_attempts_left = self._probe_attempts_left - 1 if death.from_outside else 0
        if not self._probe_attempts_left:
            cause = death.outcome.detail.partition("\n")[0]
            text = f"a launch on scaled inputs failed, so a result that is kept from an earlier call may pass: {cause}"
            self._effects.append(Send(self.client, Notice(text)))
        self._end()

    def _end(self, *successors: Batch) -> None:
        """A batch has left its worker."""
        self._replace(*successors)
        self._advance()

    def _replace(self, *successors: Batch) -> None:
        self.unfinished -= 1
        for batch in successors:
            self._submit(batch)

    def _submit(self, batch: Batch) -> None:
        """Queue the batch, less its failed jobs, for as soon as their artifacts are here."""
        trials = (self._trials[index] for index in batch.jobs)
        if self._drop_pending and any(trial.outcome is None and not trial.job.is_baseline for trial in trials):
            return
        missing = [task for index in batch.jobs for task in self._missing(index)]
        for task in self._on_the_trail(batch):
            self._want_compile(self, task, 0)  # the case that has met it has given it its place
            missing.append(task)
        if len(jobs := tuple(index for index in batch.jobs if not self._trials[index].failed)) < len(batch.jobs):
            batch = replace(batch, jobs=jobs)
        if batch.jobs:
            self.unfinished += 1
            (self._blocked[missing[0].id] if missing else self.ready).append(batch)

    def _missing(self, index: int) -> list[Compile]:
        """Ask for the artifacts that a job lacks, or fail it if one cannot be had."""
        trial = self._trials[index]
        if not trial.failed and (failure := self._artifacts.failure(trial)) is not None:
            self._settle(index, failure, launched=False)
        missing = [] if trial.failed else self._artifacts.missing(trial)
        for task in missing:
            self._want_compile(self, task, len(trial.launched))
        return missing

    def _on_the_trail(self, batch: Batch) -> list[Compile]:
        """What untried jobs are likely to need, and this search does not have."""
        untried = (self._trials[index] for index in batch.jobs if self._trials[index].outcome is None)
        return [task for trial in untried for task in self._artifacts.missing_on_the_trail(trial)]

    def _settle(self, index: int, outcome: Outcome, launched: bool = True) -> None:
        trial = self._trials[index]
        trial.outcome = outcome
        self._anything_ran = True
        self._failed_this_round |= trial.failed
        self._ledger.note(trial.job, outcome, launched)
        self._tell(index, outcome)

    def _revise(self, index: int, output_checks: OutputChecks) -> None:
        """They are stored, and are nothing to the client."""
        trial = self._trials[index]
        assert trial.outcome is not None
        if output_checks != trial.outcome.output_checks:
            trial.outcome = structs.replace(trial.outcome, output_checks=output_checks)
            self._ledger.note(trial.job, trial.outcome, launched=True)
        self._anything_ran = True

    def _ballots(self) -> Ballots:
        timed = {index: trial.outcome for index, trial in enumerate(self._trials) if trial.outcome and not trial.failed}
        return {
            index: timed[index].output_checks for index in sorted(timed, key=lambda index: timed[index].time_us or 0)
        }

    def _tell(self, index: int, outcome: Outcome, stored: bool = False) -> None:
        seconds = self._artifacts.compile_seconds(self._trials[index])
        self._effects.append(Send(self.client, TrialDone(self.request.search, index, outcome, seconds, stored)))

    def _advance(self) -> None:
        """Once nothing is left to wait for, start the race's next round or name the winner."""
        if not self.unfinished and self._held is not None:
            held, self._held = self._held, None
            for batch in held:
                self._submit(batch)
        # A client that steers waits for a suspect's result before it says that all are added.
        while not self.unfinished and self.result is None and not self.wants_the_floor:
            if self._solitary and (self._all_added or self.request.steered):
                self._submit_solitary()
                continue
            if not self._all_added:
                return
            self._review_round()
            ballots = self._ballots()
            outvoted = self._jury.outvoted(ballots)
            field = {index: self._trials[index] for index in sorted(ballots) if index not in outvoted}
            step = self._next_step(field, ballots)
            if isinstance(step, list):
                for batch in step:
                    self._start_round(batch)
                continue
            if step is not None and self._needs_artifacts(step):
                if self._missing(step):
                    return
                if self._trials[step].failed:
                    continue
            self._conclude(field, ballots, step)

    def _submit_solitary(self) -> None:
        self._submit(self._solitary.popleft())
        self._held = [] if self.unfinished and not self._all_added else None

    def _needs_artifacts(self, winner: int) -> bool:
        trial = self._trials[winner]
        # A folder that was published under the old rules says that they have verified it.
        is_published = trial.device == STORE and trial.job.id in self.request.published and not trial.kept_samples
        return self.request.wants_artifacts and not is_published

    def _review_round(self) -> None:
        deaths, self._batch_deaths = self._batch_deaths, []
        if deaths and not self._failed_this_round:
            self._unexplained_rounds += 1
            for death in deaths:
                if death.job is not None and not death.from_outside:
                    # Too doubtful to remember, and too doubtful to launch in the caller.
                    detail = f"faulted among other configs, but not alone: {death.outcome.detail}"
                    self._settle(death.job, Outcome(Status.ERROR, detail))
        if deaths:
            self._race = Race(self.request.timing is TimingMode.FULL)
        self._failed_this_round = False

    def _next_step(self, field: dict[int, _Trial], ballots: Ballots) -> list[Batch] | int | None:
        if not field:
            return None
        if all(trial.device == STORE for trial in field.values()):
            winner = self._ledger.recall_winner(trial.job for trial in field.values())
            for index, trial in field.items():
                if trial.job.id == winner:
                    return index
        if self._unexplained_rounds < ATTEMPTS and (hearing := self._jury.hearing(ballots)):
            return [hearing]
        field = {index: field[index] for index in sorted(self._strays.in_the_race(self._jury.eligible(ballots)))}
        if field.keys() != self._racing:
            # Those that a bad job had beaten get their chance back.
            self._race, self._racing = Race(self.request.timing is TimingMode.FULL), set(field)
        readings = {i: Reading(trial.outcome.samples, trial.device) for i, trial in field.items() if trial.outcome}
        step: list[Batch] | int | None
        if (earlier_winner := self._winner_under_old_rules(field)) is not None:
            step = earlier_winner
        elif self.request.timing is not TimingMode.USER_TIMER:
            step = self._race.next_round(readings, next((i for i in field if field[i].job.is_baseline), None))
        else:
            step = min(readings, key=lambda index: readings[index].median)
        if not isinstance(step, int):
            return step
        others = sorted(readings.keys() - {step}, key=lambda index: (readings[index].median, index))
        if (guarded := self._strays.next_round([step, *others])) is not None:
            return guarded
        if self._jury.wants_audit(ballots, step):
            if not field[step].audited:
                return [Batch((step,), AUDIT)]
            if field[step].job.is_callable and not field[step].probed and self._probe_attempts_left:
                return [Probe((step, *self._peers(step, field, readings)), PROBE)]
        return step

    def _peers(self, winner: int, field: dict[int, _Trial], readings: dict[int, Reading]) -> list[int]:
        """Return the jobs that are likeliest to compute anew: the slowest, and first those that need no new build."""
        others = [index for index in readings if index != winner]
        others.sort(key=lambda index: (field[index].device == STORE, -readings[index].median))
        return others[:_PEERS]

    def _winner_under_old_rules(self, field: dict[int, _Trial]) -> int | None:
        """Return the winner of the stored race, if the new checks have left the same configs in it."""
        if not all(trial.kept_samples and trial.device == STORE for trial in field.values()):
            return None
        winner = self._ledger.winner_under_old_rules(trial.job for trial in field.values())
        return next((index for index, trial in field.items() if trial.job.id == winner), None)

    def _start_round(self, batch: Batch) -> None:
        if isinstance(batch, Probe):
            self._submit(batch)
            return
        if not isinstance(batch, Hearing):  # a last strike is earned alone
            alone = [i for i in batch.jobs if self._suspects.crash_count(self._trials[i].job) >= MAX_CRASH_COUNT - 1]
            self._solitary += (Batch((index,), batch.sampling) for index in alone)
            batch = replace(batch, jobs=tuple(index for index in batch.jobs if index not in alone))
        if self._unexplained_rounds < ATTEMPTS:
            self._submit(batch)
        else:  # these jobs die whenever they are together, so they are timed apart
            for index in batch.jobs:
                self._submit(Batch((index,), batch.sampling))

    def _conclude(self, field: dict[int, _Trial], ballots: Ballots, winner: int | None) -> None:
        # Strays keep their votes until now, since their outputs may well be right.
        strays = self._strays.rejected(self._jury.eligible(ballots))
        field = {index: trial for index, trial in field.items() if index not in strays}
        for index, outcome in strays.items():
            self._settle(index, outcome)
        for index, reason in self._jury.outvoted(ballots).items():
            self._settle(index, Outcome(Status.WRONG_RESULT, reason))
        self._effects += [Send(self.client, notice) for notice in self._jury.warnings(ballots)]
        jobs = [trial.job for trial in self._trials]
        self._suspects.acquit(jobs)
        if winner is None:
            self._ledger.close_without_winner(jobs)
            artifacts, unverified_reason = None, "there is none"
        else:
            self._ledger.close((trial.job for trial in field.values()), field[winner].job)
            artifacts = self._artifacts.used_by(field[winner]) if self._needs_artifacts(winner) else None
            unverified_reason = self._jury.unverified_reason(ballots, winner)
            self._effects += [Send(self.client, notice) for notice in self._strays.warnings(winner)]
        hit = not self._anything_ran and (artifacts is None or self.request.pool is PoolKind.DAEMON)
        self.result = SearchDone(self.request.search, winner, hit, artifacts, unverified_reason, self.reference_us)
