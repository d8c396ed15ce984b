"""Answering a search from the store alone, with the coordinator's own logic and no pool."""

from collections.abc import Iterable, Iterator

from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.search import Search
from tunepool.coordinator.trails import Trails
from tunepool.protocol.messages import Message, OpenSearch
from tunepool.protocol.types import Job, Outcome, Status
from tunepool.store.records import LaunchScope, StoredResults


def answer_from_store(request: OpenSearch, jobs: Iterable[Job], stored: StoredResults) -> list[Message] | None:
    """What a coordinator would say, or None if it would have work to do."""
    effects: list[Effect] = []
    search = Search("", request, stored, effects, lambda search, task, depth: None, Trails())
    for job in jobs:
        search.add(job)
        if search.unfinished:
            return None
    search.finish()
    if search.result is None or search.result.winner is None or not search.result.cache_hit:
        return None
    return [*(effect.message for effect in effects if isinstance(effect, Send)), search.result]


def with_failures_settled(
    jobs: Iterable[tuple[int, Job | Outcome]], stored: StoredResults
) -> Iterator[tuple[int, Job | Outcome]]:
    """Put its stored failure in place of each job that has one, whether or not that would hold by itself."""
    at_any_launch = {record.trial: record for record in stored.records.values() if record.launch != LaunchScope.RETRIED}
    for index, job in jobs:
        record = stored.about(job.id, job.launch) or at_any_launch.get(job.id) if isinstance(job, Job) else None
        yield index, record.outcome if record and record.outcome.status is not Status.OK else job
