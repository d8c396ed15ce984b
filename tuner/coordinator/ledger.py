"""Which of a search's outcomes are remembered, and which stored ones still hold."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from msgspec import structs

from tunepool.coordinator.effects import Effect, Remember
from tunepool.coordinator.race import are_times
from tunepool.protocol.messages import OpenSearch
from tunepool.protocol.types import CUT_SHORT, Checking, Job, Outcome, PoolKind, Status, TimingMode, digest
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

_FAULTS = Status.WRONG_RESULT, Status.OUT_OF_BOUNDS, Status.CRASHED
# Changing this has every stored result checked once more. Do so when the checks catch what a release let through.
_RULES = "rules 2"
_OTHER_LAUNCH = "That was on another launch of this key."


class Ledger:
    def __init__(self, request: OpenSearch, stored: StoredResults, effects: list[Effect]) -> None:
        self._request = request
        self._problem = request.problem
        self._checking = self._under_old_rules = request.checking
        if request.checking is not None:
            self._checking = replace(request.checking, id=digest(request.checking.id, _RULES))
        self._deadlines = {Status.TIMEOUT: request.timeout, Status.COMPILE_TIMEOUT: request.compile_timeout}
        self._stored = stored
        self._effects = effects
        self._launch_failures: list[SaveRecord] = []
        # Until one launch succeeds, a failure at launch may be the inputs' fault, and is kept out of the store.
        self._inputs_proven = False
        self._faults: defaultdict[str, list[Record]] = defaultdict(list)  # by the config's label
        for record in stored.records.values():
            if record.outcome.status in _FAULTS and record.launch != LaunchScope.IN_CALLER and self._holds(record):
                self._faults[record.label].append(record)

    def recall(self, job: Job) -> Outcome | None:
        if self._stored.gave_up_on(job.id):
            return GIVEN_UP
        if (verdict := self._verdict_on_any_launch(job)) is not None:
            return verdict
        record = self._stored.about(job.id, job.launch)
        if record is None or (record.deadline or 0) < self._deadlines.get(record.outcome.status, 0):
            return None
        outcome = record.outcome
        if outcome.status is Status.OK:
            is_checked = self._checking is None or record.check == self._check_of(outcome)
            return (
                outcome
                if is_checked and are_times(outcome.samples, self._request.timing is not TimingMode.USER_TIMER)
                else None
            )
        return outcome if outcome.status.is_config_fault and self._holds(record) else None

    def samples_under_old_rules(self, job: Job) -> tuple[float, ...]:
        """Return the job's stored timing, if it has passed this same check under the rules of an earlier release."""
        record, old = self._stored.about(job.id, job.launch), self._under_old_rules
        if record is None or old is None or record.check not in (old.id, digest(old.id, old.zeros)):
            return ()
        is_timed = record.outcome.status is Status.OK and are_times(
            record.outcome.samples, self._request.timing is not TimingMode.USER_TIMER
        )
        return record.outcome.samples if is_timed else ()

    def winner_under_old_rules(self, field: Iterable[Job]) -> str | None:
        return self._stored.winners.get(_field_id(field, self._under_old_rules))

    def _verdict_on_any_launch(self, job: Job) -> Outcome | None:
        """Return the config's fault on another launch of this key. It was stored only if another config was sound."""
        for record in self._faults.get(job.label, ()):
            # Another shape may be compiled otherwise, and is then another trial of the same config.
            is_same = record.trial == job.id or not job.label.endswith(CUT_SHORT)
            if record.launch != job.launch and is_same:
                return structs.replace(record.outcome, detail=f"{record.outcome.detail}\n{_OTHER_LAUNCH}")
        return None

    def _holds(self, record: Record) -> bool:
        """Return whether a failure stands under this search's check."""
        if record.outcome.status is not Status.WRONG_RESULT:
            return True
        return self._checking is not None and record.check == self._check_of(record.outcome)

    def _check_of(self, outcome: Outcome) -> str:
        if self._checking is None:
            return ""
        tells = outcome.status is not Status.OK or any(
            output_check.informative for output_check in outcome.output_checks.values()
        )
        return self._checking.id if tells else digest(self._checking.id, self._checking.zeros)

    def recall_winner(self, field: Iterable[Job]) -> str | None:
        if self._launch_failures and not self._inputs_proven:
            return None  # running the final again shows whether the inputs are sound
        winner = self._stored.winners.get(_field_id(field, self._checking))
        # A new folder takes a new final, but not in a daemon: its clients have stores of their own, and one answer.
        return winner if winner in self._request.published or self._request.pool is PoolKind.DAEMON else None

    def note(self, job: Job, outcome: Outcome, launched: bool) -> None:
        """An outcome that is no verdict is kept too, to be shown."""
        timed, condemned = outcome.status is Status.OK, outcome.status.is_config_fault
        scope = LaunchScope.ANY if timed or (condemned and not launched) else job.launch
        record = Record(job.id, scope, job.label, outcome, self._deadlines.get(outcome.status), self._check_of(outcome))
        forced = timed and self._request.since > 0
        change = SaveRecord(
            self._problem, record, replaces=(job.launch, LaunchScope.IN_CALLER) if forced else (job.launch,)
        )
        if timed and not self._inputs_proven:
            self._inputs_proven = True
            self._remember(*self._launch_failures)
        if condemned and launched:
            self._launch_failures.append(change)
        if self._inputs_proven or not (condemned and launched):
            self._remember(change)

    def close(self, field: Iterable[Job], winner: Job) -> None:
        self._remember(SaveWinner(self._problem, _field_id(field, self._checking), winner.id))

    def close_without_winner(self, jobs: Iterable[Job]) -> None:
        """The inputs were probably at fault, and so they were when a winner faulted in its caller."""
        doubtful = [saved.record for saved in self._launch_failures if self._inputs_proven]
        doubtful += filter(None, (self._stored.records.get((job.id, LaunchScope.IN_CALLER)) for job in jobs))
        self._remember(*(EraseRecord(self._problem, record.trial, record.launch) for record in doubtful))

    def _remember(self, *changes: Change) -> None:
        self._effects += [Remember(change, self._request.search, self._request.stored) for change in changes]


def _field_id(field: Iterable[Job], checking: Checking | None) -> str:
    members = {f"baseline {job.id}" if job.is_baseline else job.id for job in field}
    return digest(*sorted(members), *([checking.id] if checking else []))
