"""A client answers a search from the store alone by running the coordinator's own logic, without a pool."""

from collections.abc import Iterable, Iterator

from tunepool.coordinator.artifacts import KnownKernels
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.packages import Requirements
from tunepool.coordinator.search import ActiveSearch
from tunepool.protocol.messages import Message, OpenSearch
from tunepool.protocol.types import Job, Outcome
from tunepool.store.records import LaunchScope, StoredResults


def answer_from_store(request: OpenSearch, jobs: Iterable[Job], stored: StoredResults) -> list[Message] | None:
    """Return the messages that a coordinator would send for this search, or None if it would have work to do."""
    effects: list[Effect] = []
    search = ActiveSearch(
        peer="",
        request=request,
        stored=stored,
        effects=effects,
        request_compile=lambda search, task, depth: None,
        known_kernels=KnownKernels(),
        requirements=Requirements({}),
    )
    for job in jobs:
        search.add(job)
        if search.open_batches:
            return None
    search.finish()
    if search.result is None or search.result.winner is None or not search.result.cache_hit:
        return None
    messages = [effect.message for effect in effects if isinstance(effect, Send)]
    return [*messages, search.result]


def with_failures_settled(
    jobs: Iterable[tuple[int, Job | Outcome]], stored: StoredResults
) -> Iterator[tuple[int, Job | Outcome]]:
    """Put its stored failure in place of each job that has one, whether or not that would hold by itself."""
    at_any_launch = {record.trial: record for record in stored.records.values() if record.launch != LaunchScope.RETRIED}
    for index, job in jobs:
        record = None
        if isinstance(job, Job):
            record = stored.record_for(job.id, job.launch) or at_any_launch.get(job.id)
        if record is not None and record.outcome.status.is_failure:
            yield index, record.outcome
        else:
            yield index, job
