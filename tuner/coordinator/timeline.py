"""A timeline records what each worker has done for the searches of a sweep. The sweep's report shows it."""

import time
from collections import defaultdict
from dataclasses import replace

from tunepool.coordinator.blame import WorkerFailure
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.search import ActiveSearch, SearchPhase
from tunepool.coordinator.workers import CompileWork, LoadWork, Work, Worker
from tunepool.protocol import messages as m
from tunepool.protocol.types import Activity, ActivityKind

_ACTIVITIES_PER_MESSAGE = 256


class Timelines:
    """Timelines collect the workers' activities for each search that wants them, and send them to its client."""

    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._epoch = time.time() - time.monotonic()  # turns the scheduler's times into seconds since 1970
        self._unsent: defaultdict[ActiveSearch, list[Activity]] = defaultdict(list)

    def record(self, worker: Worker, ending: m.Message | WorkerFailure, now: float) -> None:
        """Record how a worker's current order has ended. Call this before the search hears of it."""
        work = worker.work
        if work is None:
            return
        search = _search_of(work)
        if search is None or not search.request.wants_timeline or search.phase is SearchPhase.CLOSED:
            return
        kind, subject = _describe(search, work, ending)
        ended = self._epoch + now
        activity = Activity(
            kind=kind,
            place=worker.group.name,
            worker=worker.name,
            began=self._epoch + worker.began_at,
            ended=ended,
            subject=subject,
            failure=ending.outcome.status.value if isinstance(ending, m.Failed | WorkerFailure) else "",
        )
        unsent = self._unsent[search]
        unsent.append(activity)
        if isinstance(ending, WorkerFailure):
            unsent.append(replace(activity, kind=ActivityKind.RESTART, began=ended))
        if len(unsent) >= _ACTIVITIES_PER_MESSAGE:
            self.flush(search)

    def flush(self, search: ActiveSearch) -> None:
        """Send the search's client the activities that it has not been sent yet."""
        unsent = self._unsent.pop(search, None)
        if unsent:
            self._effects.append(Send(search.peer, m.Timeline(search.request.search, tuple(unsent))))


def _search_of(work: Work) -> ActiveSearch | None:
    """Return the search whose timeline shows the work. A shared compile belongs to the first that wanted it."""
    if isinstance(work, CompileWork):
        return work.wanted_by[0] if work.wanted_by else None
    return work.search


def _describe(search: ActiveSearch, work: Work, ending: m.Message | WorkerFailure) -> tuple[ActivityKind, str]:
    """Return the kind of an activity and its subject."""
    if isinstance(work, CompileWork):
        return ActivityKind.COMPILE, search.label_waiting_for(work.order.compile.id)
    if isinstance(work, LoadWork):
        return ActivityKind.LOAD, "the arguments"
    kind, subject = search.describe(work.batch)
    if isinstance(ending, m.CompileWanted):
        kind = ActivityKind.LOAD
    return kind, subject
