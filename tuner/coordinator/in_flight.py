"""Running configs are logged ahead, so that one which takes down the pool or the host is known afterwards.

A job's stored crash count is raised by one for as long as it is in flight, and is put back when it returns. So the
higher count lasts only if the coordinator dies meanwhile. A job with a count is a *suspect*, and is run alone. At
MAX_CRASH_COUNT it is given up.
"""

from collections.abc import Iterable

from tunepool.coordinator.effects import Effect, Persist
from tunepool.protocol.messages import OpenSearch
from tunepool.protocol.types import Job
from tunepool.store.records import MAX_CRASH_COUNT, WHOLE_SEARCH, InFlight, SaveInFlight, StoredResults


class InFlightLog:
    """An InFlightLog keeps the stored crash counts of one search's jobs in step with what the workers hold."""

    def __init__(self, request: OpenSearch, stored: StoredResults, effects: list[Effect]) -> None:
        self._request = request
        self._stored = stored
        self._effects = effects
        self._in_flight: dict[str, InFlight] = {}  # by the job's id
        self._search_is_logged = False  # the log says that the search as a whole is under way

    def crash_count(self, job: Job) -> int:
        """Return how often the job had been in flight when a pool went down, before this search began."""
        return self._stored.crash_count(job.id)

    def is_on_last_attempt(self, job: Job) -> bool:
        """Return whether the job will be given up if the pool goes down with it once more."""
        return self.crash_count(job) >= MAX_CRASH_COUNT - 1

    def update(self, jobs: Iterable[Job], alone: bool = True) -> None:
        """Log that exactly these jobs are in flight now.

        If they are not `alone`, because another search's work is in flight too, no job's count reaches the maximum.
        """
        highest = MAX_CRASH_COUNT if alone else MAX_CRASH_COUNT - 1
        before = self._in_flight
        self._in_flight = {}
        for job in jobs:
            crash_count = min(self.crash_count(job) + 1, highest)
            entry = before.get(job.id)
            if entry is None or entry.crash_count != crash_count:
                entry = InFlight(job.label, crash_count)
            self._in_flight[job.id] = entry

        # Waiting for the disk before every launch would double a search's time. So it waits before the first,
        # and at each change only once a search of this problem has gone down.
        has_gone_down = WHOLE_SEARCH in self._stored.in_flight
        for trial in before.keys() - self._in_flight.keys():
            self._save(trial, before[trial].label, self._stored.crash_count(trial), synced=has_gone_down)
        if self._in_flight and not self._search_is_logged:
            self._search_is_logged = True
            self._save(WHOLE_SEARCH, "", 1, synced=True)
        for trial, entry in self._in_flight.items():
            if entry is not before.get(trial):
                self._save(trial, entry.label, entry.crash_count, synced=has_gone_down)

    def cancel(self) -> None:
        """Put every count back to what it was before the search."""
        self.update(())
        if self._search_is_logged:
            self._save(WHOLE_SEARCH, "", self._stored.crash_count(WHOLE_SEARCH))

    def clear(self, jobs: Iterable[Job]) -> None:
        """Reset the counts of the jobs with which the search has come to its end, but for those that are given up."""
        self.update(())
        for job in jobs:
            if self.crash_count(job) and not self._stored.gave_up_on(job.id):
                self._save(job.id, job.label, 0)
        if self._search_is_logged or WHOLE_SEARCH in self._stored.in_flight:
            self._save(WHOLE_SEARCH, "", 0)
        self._search_is_logged = False

    def _save(self, trial: str, label: str, crash_count: int, synced: bool = False) -> None:
        change = SaveInFlight(self._request.problem, trial, InFlight(label, crash_count))
        self._effects.append(Persist(change, self._request.search, self._request.stored, synced))
