"""Writing down what is in flight, so that a config that takes down the pool or the host is known afterwards.

A job has one more strike for as long as it is in flight. Only a death makes that last.
"""

from collections.abc import Iterable

from tunepool.coordinator.effects import Effect, Remember
from tunepool.protocol.messages import OpenSearch
from tunepool.protocol.types import Job
from tunepool.store.records import MAX_CRASH_COUNT, WHOLE_SEARCH, InFlight, SaveInFlight, StoredResults


class Suspects:
    def __init__(self, request: OpenSearch, stored: StoredResults, effects: list[Effect]) -> None:
        self._request, self._stored, self._effects = request, stored, effects
        self._in_flight: dict[str, InFlight] = {}  # by trial
        self._begun = False

    def crash_count(self, job: Job) -> int:
        return self._stored.crash_count(job.id)

    def in_flight(self, jobs: Iterable[Job], alone: bool = True) -> None:
        """Say all that is in flight now. Beside another search's work, no job gets its last strike."""
        most = MAX_CRASH_COUNT if alone else MAX_CRASH_COUNT - 1
        before, self._in_flight = self._in_flight, {}
        for job in jobs:
            crash_count, known = min(self._stored.crash_count(job.id) + 1, most), before.get(job.id)
            self._in_flight[job.id] = (
                known if known and known.crash_count == crash_count else InFlight(job.label, crash_count)
            )
        # Waiting for the disk before every launch would double a search's time. So it waits before the first,
        # and at each change only once a search of this problem has gone down.
        wary = WHOLE_SEARCH in self._stored.in_flight
        for trial in before.keys() - self._in_flight.keys():
            self._save(trial, before[trial].label, self._stored.crash_count(trial), synced=wary)
        if self._in_flight and not self._begun:
            self._begun = True
            self._save(WHOLE_SEARCH, "", 1, synced=True)
        for trial, suspect in self._in_flight.items():
            if suspect is not before.get(trial):
                self._save(trial, suspect.label, suspect.crash_count, synced=wary)

    def cancel(self) -> None:
        self.in_flight(())
        if self._begun:
            self._save(WHOLE_SEARCH, "", self._stored.crash_count(WHOLE_SEARCH))

    def acquit(self, jobs: Iterable[Job]) -> None:
        """The search has come to its end with them."""
        self.in_flight(())
        for job in jobs:
            if self.crash_count(job) and not self._stored.gave_up_on(job.id):
                self._save(job.id, job.label, 0)
        if self._begun or WHOLE_SEARCH in self._stored.in_flight:
            self._save(WHOLE_SEARCH, "", 0)
        self._begun = False

    def _save(self, trial: str, label: str, crash_count: int, synced: bool = False) -> None:
        change = SaveInFlight(self._request.problem, trial, InFlight(label, crash_count))
        self._effects.append(Remember(change, self._request.search, self._request.stored, synced))
