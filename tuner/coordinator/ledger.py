"""Which of a search's outcomes are remembered, and which stored ones still hold."""

from collections.abc import Iterable

from tunepool.coordinator.effects import Effect
from tunepool.protocol.digest import digest
from tunepool.protocol.jobs import Job, Outcome, Status
from tunepool.protocol.messages import OpenSearch
from tunepool.store.records import ANY_LAUNCH, EraseRecord, Recollection, Record, SaveRecord, SaveWinner


class Ledger:
    def __init__(self, request: OpenSearch, stored: Recollection, effects: list[Effect]) -> None:
        self._problem = request.problem
        self._checking = request.checking
        self._deadlines = {Status.TIMEOUT: request.timeout, Status.COMPILE_TIMEOUT: request.compile_timeout}
        self._stored = stored
        self._effects = effects
        self._launch_failures: list[SaveRecord] = []
        # Until one launch succeeds, a failure at launch may be the inputs' fault, and is held back.
        self._inputs_proven = False

    def recall(self, job: Job) -> Outcome | None:
        record = self._stored.about(job.id, job.launch)
        if record is None or (record.deadline or 0) < self._deadlines.get(record.outcome.status, 0):
            return None
        outcome, checking = record.outcome, self._checking
        same_check = record.check == self._check_of(outcome)
        if outcome.status is Status.WRONG_RESULT:
            # A majority's verdict only has the config heard again: another field may vote otherwise.
            return outcome if checking is not None and checking.by_reference and same_check else None
        return outcome if outcome.status is not Status.OK or checking is None or same_check else None

    def _check_of(self, outcome: Outcome) -> str:
        if self._checking is None:
            return ""
        tells = outcome.status is not Status.OK or any(finding.telling for finding in outcome.findings.values())
        return self._checking.id if tells else digest(self._checking.id, self._checking.zeros)

    def recall_winner(self, field: Iterable[Job]) -> str | None:
        if self._launch_failures and not self._inputs_proven:
            return None  # running the final again shows whether the inputs are sound
        return self._stored.winners.get(self._field_id(field))

    def note(self, job: Job, outcome: Outcome, launched: bool) -> None:
        if self._problem is None or not (outcome.status is Status.OK or outcome.status.condemns):
            return
        failed_launch = launched and outcome.status is not Status.OK
        scope = job.launch if failed_launch else ANY_LAUNCH
        record = Record(job.id, scope, job.label, outcome, self._deadlines.get(outcome.status), self._check_of(outcome))
        change = SaveRecord(self._problem, record, replaces=job.launch)
        if failed_launch:
            self._launch_failures.append(change)
        elif launched and not self._inputs_proven:
            self._inputs_proven = True
            self._effects += self._launch_failures
        if self._inputs_proven or not failed_launch:
            self._effects.append(change)

    def close(self, field: Iterable[Job], winner: Job | None) -> None:
        if self._problem is None:
            return
        if winner is None:
            if self._inputs_proven:
                self._effects += [EraseRecord(self._problem, saved.record) for saved in self._launch_failures]
        elif self._stored.winners.get(field_id := self._field_id(field)) != winner.id:
            self._effects.append(SaveWinner(self._problem, field_id, winner.id))

    def _field_id(self, field: Iterable[Job]) -> str:
        return digest(*sorted({job.id for job in field}), *([self._checking.id] if self._checking else []))
