"""These rules say which of a search's outcomes are stored, and which stored ones can be used again."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from msgspec import structs

from tunepool.coordinator.effects import Effect, Persist
from tunepool.coordinator.race import are_valid_samples
from tunepool.protocol.messages import OpenSearch
from tunepool.protocol.types import CUT_SHORT, FAULTS_AT_LAUNCH, Checking, Job, Outcome, PoolKind, Status, digest
from tunepool.store.records import (
    GIVEN_UP,
    Change,
    EraseRecord,
    LaunchScope,
    Record,
    SaveRecord,
    SaveWinner,
    StoredResults,
)

# Changing this has every stored result checked once more. Do so when the checks catch what a release let through.
_RULES = "rules 2"
_OTHER_LAUNCH = "That was on another launch of this key."


class ResultCache:
    """A ResultCache decides which stored outcomes one search reuses, and which new ones it stores.

    A winner is stored for one *candidate set*: the jobs that it was chosen from, and the check that they had passed.
    """

    def __init__(self, request: OpenSearch, stored: StoredResults, effects: list[Effect]) -> None:
        self._request = request
        self._stored = stored
        self._effects = effects
        # The request's own id of the check is what earlier releases have stored. This one has _RULES in it too.
        self._checking = request.checking
        if request.checking is not None:
            self._checking = replace(request.checking, id=digest(request.checking.id, _RULES))
        self._timeouts = {Status.TIMEOUT: request.timeout, Status.COMPILE_TIMEOUT: request.compile_timeout}
        # Until one launch succeeds, a failure at launch may be the inputs' fault, and is kept out of the store.
        self._inputs_proven = False
        self._launch_failures: list[SaveRecord] = []
        # A config with one of these stored faults, by its label, is rejected on all other launches of the key too.
        self._faults: defaultdict[str, list[Record]] = defaultdict(list)
        for record in stored.records.values():
            is_fault = record.outcome.status in FAULTS_AT_LAUNCH and record.launch != LaunchScope.IN_CALLER
            if is_fault and self._failure_holds(record):
                self._faults[record.label].append(record)

    def lookup(self, job: Job) -> Outcome | None:
        """Return the job's stored outcome, or None if the job has to run."""
        if self._stored.gave_up_on(job.id):
            return GIVEN_UP
        fault = self._fault_on_another_launch(job)
        if fault is not None:
            return fault
        record = self._stored.record_for(job.id, job.launch)
        if record is None:
            return None
        outcome = record.outcome
        if (record.deadline or 0) < self._timeouts.get(outcome.status, 0):
            return None  # it timed out, and it is given more time now
        if outcome.status is Status.OK:
            is_checked = self._checking is None or record.check == self._check_id(outcome)
            holds = is_checked and are_valid_samples(outcome.samples, self._request.timing)
        elif outcome.status is Status.LEFT_OUT:
            holds = self._request.skips_spills and not job.is_baseline
        else:
            holds = outcome.status.is_config_fault and self._failure_holds(record)
        return outcome if holds else None

    def has_timed(self, job: Job) -> bool:
        """Return whether the store has a timing of the job, whether or not that holds for this search."""
        record = self._stored.record_for(job.id, job.launch)
        return record is not None and record.outcome.status is Status.OK

    def was_left_out_for(self, job: Job, winner: Job) -> bool:
        """Return whether an earlier search has left the job out because it could not beat this same winner."""
        record = self._stored.record_for(job.id, job.launch)
        return record is not None and record.check == winner.id

    def lookup_winner(self, candidates: Iterable[Job]) -> str | None:
        """Return the id of the stored winner among exactly these jobs, or None if they have to race."""
        if self._launch_failures and not self._inputs_proven:
            return None  # running the final again shows whether the inputs are sound
        winner = self._stored.winners.get(_candidate_set_id(candidates, self._checking))
        # A new folder takes a new final, but not in a daemon: its clients have stores of their own, and one answer.
        if self._request.pool is PoolKind.DAEMON or winner in self._request.published:
            return winner
        return None

    def samples_under_old_rules(self, job: Job) -> tuple[float, ...]:
        """Return the job's stored timing, if it has passed this same check under the rules of an earlier release."""
        record = self._stored.record_for(job.id, job.launch)
        old = self._request.checking
        if record is None or old is None or record.check not in (old.id, digest(old.id, old.zeros)):
            return ()
        outcome = record.outcome
        if outcome.status is Status.OK and are_valid_samples(outcome.samples, self._request.timing):
            return outcome.samples
        return ()

    def winner_under_old_rules(self, candidates: Iterable[Job]) -> str | None:
        """Return the id of the winner that an earlier release has stored for exactly these jobs."""
        return self._stored.winners.get(_candidate_set_id(candidates, self._request.checking))

    def save(self, job: Job, outcome: Outcome, launched: bool, compile_seconds: float = 0) -> None:
        """Store a job's outcome. One that says nothing about the config is stored too, but only to be shown."""
        timed = outcome.status is Status.OK
        failed_to_compile = outcome.status.is_config_fault and not launched
        failed_at_launch = outcome.status.is_config_fault and launched
        record = Record(
            trial=job.id,
            launch=LaunchScope.ANY if timed or failed_to_compile else job.launch,
            label=job.label,
            outcome=outcome,
            deadline=self._timeouts.get(outcome.status),
            check=self._check_id(outcome),
            compile_seconds=compile_seconds,
        )
        forced = self._request.since > 0
        replaces = (job.launch, LaunchScope.IN_CALLER) if timed and forced else (job.launch,)
        change = SaveRecord(self._request.problem, record, replaces=replaces)
        if timed and not self._inputs_proven:
            self._inputs_proven = True
            self._persist(*self._launch_failures)
        if failed_at_launch:
            self._launch_failures.append(change)
        if self._inputs_proven or not failed_at_launch:
            self._persist(change)

    def save_left_out(self, job: Job, outcome: Outcome, winner: Job) -> None:
        """Store that a job was left out, with the winner that it could not have beaten."""
        record = Record(job.id, LaunchScope.ANY, job.label, outcome, check=winner.id)
        self._persist(SaveRecord(self._request.problem, record, replaces=(job.launch,)))

    def save_winner(self, candidates: Iterable[Job], winner: Job) -> None:
        self._persist(SaveWinner(self._request.problem, _candidate_set_id(candidates, self._checking), winner.id))

    def erase_launch_failures(self, jobs: Iterable[Job]) -> None:
        """Erase the failures at launch of a search that has no winner, since the inputs were probably at fault.

        For the same reason, any fault that one of these jobs has had in its caller is erased too.
        """
        doubtful = [saved.record for saved in self._launch_failures] if self._inputs_proven else []
        for job in jobs:
            in_caller = self._stored.records.get((job.id, LaunchScope.IN_CALLER))
            if in_caller is not None:
                doubtful.append(in_caller)
        self._persist(*(EraseRecord(self._request.problem, record.trial, record.launch) for record in doubtful))

    def _fault_on_another_launch(self, job: Job) -> Outcome | None:
        """Return the config's fault on another launch of this key. It was stored only if another config was sound."""
        for record in self._faults.get(job.label, ()):
            # Another shape may be compiled otherwise, and is then another trial of the same config.
            is_same_config = record.trial == job.id or not job.label.endswith(CUT_SHORT)
            if record.launch != job.launch and is_same_config:
                detail = f"{record.outcome.detail}\n{_OTHER_LAUNCH}"
                resources = record.outcome.resources if record.trial == job.id else None
                return structs.replace(record.outcome, detail=detail, resources=resources)
        return None

    def _failure_holds(self, record: Record) -> bool:
        """Return whether a stored failure stands under this search's check."""
        if record.outcome.status is not Status.WRONG_RESULT:
            return True
        return self._checking is not None and record.check == self._check_id(record.outcome)

    def _check_id(self, outcome: Outcome) -> str:
        """Return the id of the check for which an outcome holds.

        A pass without any informative output holds only while the same inputs are all zeros.
        """
        if self._checking is None:
            return ""
        if outcome.status is not Status.OK or any(check.informative for check in outcome.output_checks.values()):
            return self._checking.id
        return digest(self._checking.id, self._checking.zeros)

    def _persist(self, *changes: Change) -> None:
        self._effects += [Persist(change, self._request.search, self._request.stored) for change in changes]


def _candidate_set_id(candidates: Iterable[Job], checking: Checking | None) -> str:
    parts = sorted({f"baseline {job.id}" if job.is_baseline else job.id for job in candidates})
    if checking is not None:
        parts.append(checking.id)
    return digest(*parts)
