"""Which of a search's outcomes are remembered, and which stored ones still hold."""

from collections.abc import Iterable

from tunepool.coordinator.effects import Effect
from tunepool.protocol.digest import digest
from tunepool.protocol.jobs import Job, Outcome, Status
from tunepool.protocol.messages import OpenSearch
from tunepool.store.records import ANY_LAUNCH, EraseRecord, Recollection, Record, SaveRecord, SaveWinner

_NEVER_REMEMBERED = (Status.ERROR, Status.OUT_OF_MEMORY)


class Ledger:
    def __init__(self, request: OpenSearch, stored: Recollection, effects: list[Effect]) -> None:
        self._problem = request.problem
        self._deadlines = {Status.TIMEOUT: request.timeout, Status.COMPILE_TIMEOUT: request.compile_timeout}
        self._stored = stored
        self._effects = effects
        self._launch_failures: list[SaveRecord] = []
        # Until one launch succeeds, a failure at launch may be the inputs' fault, and is held back.
        self._inputs_proven = False

    def recall(self, job: Job) -> Outcome | None:
        record = self._stored.about(job)
        if record is None or (record.deadline or 0) < self._deadlines.get(record.outcome.status, 0):
            return None
        return record.outcome

    def recall_winner(self, field: Iterable[Job]) -> str | None:
        if self._launch_failures and not self._inputs_proven:
            return None  # running the final again shows whether the inputs are sound
        return self._stored.winners.get(_field_id(field))

    def note(self, job: Job, outcome: Outcome, launched: bool) -> None:
        if self._problem is None or outcome.status in _NEVER_REMEMBERED:
            return
        failed_launch = launched and outcome.status is not Status.OK
        scope = job.launch if failed_launch else ANY_LAUNCH
        record = Record(job.id, scope, job.label, outcome, self._deadlines.get(outcome.status))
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
        elif self._stored.winners.get(field_id := _field_id(field)) != winner.id:
            self._effects.append(SaveWinner(self._problem, field_id, winner.id))


def _field_id(field: Iterable[Job]) -> str:
    return digest(*sorted({job.id for job in field}))
