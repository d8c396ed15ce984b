"""This module is the fallback search, which times configs in the caller's own process and on its own tensors.

It is used when a launch cannot run in a worker. The ranks of a distributed program may then depend on each other,
through a hook or a peer's addresses. So no rank waits for the store's lock, or uses the timings of one that still runs.
"""

from dataclasses import replace
from typing import Any

import numpy

from tunepool.protocol.types import Outcome, Status, digest
from tunepool.results import Result, Trial, no_valid_config
from tunepool.runtime.host import env
from tunepool.search.crashes import CrashRecorder
from tunepool.search.sampled import SampledSelection
from tunepool.search.sweep import Selection
from tunepool.store.records import GIVEN_UP, EraseRecord, LaunchScope, Record, SaveRecord, StoredResults
from tunepool.workloads.base import InProcessTimer, PreparedWorkload, Workload


class InProcessSearch:
    """An in-process search times each selected config once, one after another, and checks no output."""

    def __init__(self, workload: Workload, selection: Selection, known_bad: dict[int, Outcome]) -> None:
        self.has_raised_in_a_launch = False
        self._workload = workload
        self._selection = selection
        self._known_bad = known_bad
        self._log: _CrashLog | None = None

    def record_crashes(self, crashes: CrashRecorder, prepared: PreparedWorkload, ignore_before: float) -> None:
        """Skip the configs that the store knows to be bad, and mark any that faults now."""
        prepared.identify_all()
        self._log = _CrashLog(crashes, prepared, ignore_before)
        self._known_bad = self._log.stored_failures() | self._known_bad

    def run(self) -> Result:
        selection = self._selection
        trials: dict[int, Trial] = {}
        with self._workload.timer_in_process(selection.sweep) as timer:
            for position in selection.one_at_a_time():
                trials[position] = self._run_trial(timer, position)
        in_order = [trials[position] for position in sorted(trials)]
        timed = [trial for trial in in_order if trial.time_us is not None]
        if not timed:
            if self._log is not None:
                self._log.blame_the_inputs()
            budgeted = selection.sweep.policy.has_budget and not isinstance(selection, SampledSelection)
            raise no_valid_config(self._workload.name, in_order, stored=False, budgeted=budgeted)
        return Result(min(timed, key=lambda trial: trial.time_us or 0), in_order, cache_hit=False)

    def _run_trial(self, timer: InProcessTimer, position: int) -> Trial:
        sweep = self._selection.sweep
        timing = self._known_bad.get(position) or self._time(timer, position)
        if isinstance(timing, Outcome):
            outcome = timing
            trial = sweep.trial_at(position, outcome)
        else:
            outcome = _outcome_of(timing)
            trial = replace(sweep.trial_at(position, outcome), reported=timing)
        self._selection.on_trial(outcome, trial)
        return trial

    def _time(self, timer: InProcessTimer, position: int) -> Any:
        if self._log is None:
            return self._launch(timer, position)
        earlier = self._log.timing_of_an_earlier_attempt(position)
        if earlier is not None:
            return earlier
        with self._log.watching(position):
            timing = self._launch(timer, position)
        return self._log.note_survival(position, timing)

    def _launch(self, timer: InProcessTimer, position: int) -> Any:
        try:
            return timer(self._selection.sweep.config_at(position))
        except Exception:
            self.has_raised_in_a_launch = True
            raise


class _CrashLog:
    """A crash log keeps the store up to date with trials in this process, any of which may be the process's last.

    Under `tunepool run --checkpoint-dir` it also keeps their timings, so that a relaunched command repeats none.
    """

    def __init__(self, crashes: CrashRecorder, prepared: PreparedWorkload, ignore_before: float) -> None:
        self._crashes = crashes
        self._store = crashes.store
        self._prepared = prepared
        self._ids = prepared.trial_ids
        self._ignore_before = ignore_before
        self._ignored = self._store.load() if ignore_before > 0 else StoredResults()
        first_launched = env.first_launched_at()
        self._earlier_attempts = StoredResults() if first_launched is None else self._store.load(first_launched)

    def stored_failures(self) -> dict[int, Outcome]:
        """Return the failures that the store has for these configs, by position."""
        stored = self._store.load(self._ignore_before)
        failures = {}
        for position, trial_id in self._ids.items():
            record = stored.record_for(trial_id.trial_hash, trial_id.launch_hash)
            if stored.gave_up_on(trial_id.trial_hash):
                failures[position] = GIVEN_UP
            elif record is not None and record.outcome.status.is_config_fault:
                failures[position] = record.outcome
        return failures

    def timing_of_an_earlier_attempt(self, position: int) -> list[float] | None:
        record = self._earlier_attempts.record_for(self._unchecked_id(position), self._ids[position].launch_hash)
        return None if record is None else _milliseconds(record.outcome)

    def watching(self, position: int) -> Any:
        """Return a context in which any fault is that config's doing."""
        signature = self._prepared.input_signature(position) if self._crashes.may_blame_inputs(position) else ""
        return self._crashes.watching(position, signature)

    def note_survival(self, position: int, timing: Any) -> Any:
        """Note that a config has not faulted. Return its timing, in the form in which a relaunch would find it."""
        trial_id = self._ids[position]
        has_run = not isinstance(timing, Outcome)
        self._crashes.some_config_has_run |= has_run
        if (trial_id.trial_hash, LaunchScope.IN_CALLER) in self._ignored.records:
            self._store.save(EraseRecord(self._store.problem, trial_id.trial_hash, LaunchScope.IN_CALLER))
        if env.fault_report() is None or not has_run:
            return timing
        outcome = _outcome_of(timing)
        record = Record(self._unchecked_id(position), trial_id.launch_hash, trial_id.label, outcome)
        self._crashes.report(SaveRecord(self._store.problem, record))
        return _milliseconds(outcome)

    def blame_the_inputs(self) -> None:
        """Erase the faults in the caller. Since every config has failed, the inputs were probably at fault."""
        problem = self._store.problem
        self._store.save(*(EraseRecord(problem, each.trial_hash, LaunchScope.IN_CALLER) for each in self._ids.values()))

    def _unchecked_id(self, position: int) -> str:
        """Return the id of a config's timing in this process, which must never pass for a pool's checked one."""
        return digest(self._ids[position].trial_hash, "in process")


def _outcome_of(timing_ms: Any) -> Outcome:
    times_ms = timing_ms if numpy.iterable(timing_ms) else [timing_ms]
    return Outcome(Status.OK, "timed in the caller's process", tuple(float(each) * 1000 for each in times_ms))


def _milliseconds(outcome: Outcome) -> list[float]:
    return [sample / 1000 for sample in outcome.samples]
