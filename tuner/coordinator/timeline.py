"""What each worker has done for the searches of a sweep, for its report."""

import time
from collections import defaultdict

from tunepool.coordinator.blame import Death
from tunepool.coordinator.compiles import CompileTask
from tunepool.coordinator.devices import DeviceWork
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.roster import Worker
from tunepool.coordinator.search import Search
from tunepool.protocol import messages as m
from tunepool.protocol.types import Activity, ActivityKind

_SENT_AT_ONCE = 256


class Timelines:
    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._epoch = time.time() - time.monotonic()
        self._unsent: defaultdict[Search, list[Activity]] = defaultdict(list)

    def note(self, worker: Worker, ending: m.Message | Death, now: float) -> None:
        """Before its search hears of it."""
        if isinstance(work := worker.work, DeviceWork):
            search = work.placement.search
        elif isinstance(work, CompileTask) and work.wanted_by:
            search = work.wanted_by[0]
        else:
            return
        if not search.request.wants_timeline or search.closed:
            return
        if isinstance(work, CompileTask):
            doing, subject = ActivityKind.COMPILE, search.waiting_for(work.order.compile.id)
        elif work.batch is None:
            doing, subject = ActivityKind.LOAD, "the arguments"
        else:
            doing, subject = search.describe(work.batch)
            doing = ActivityKind.LOAD if isinstance(ending, m.CompileWanted) else doing
        failure = ending.outcome.status.value if isinstance(ending, m.Failed | Death) else ""
        who, ended, unsent = (worker.crew.name, worker.name), self._epoch + now, self._unsent[search]
        unsent.append(Activity(doing, *who, self._epoch + worker.given_at, ended, subject, failure))
        if isinstance(ending, Death):
            unsent.append(Activity(ActivityKind.RESTART, *who, ended, ended, subject, failure))
        if len(unsent) >= _SENT_AT_ONCE:
            self.send(search)

    def send(self, search: Search) -> None:
        if unsent := self._unsent.pop(search, None):
            self._effects.append(Send(search.client, m.Timeline(search.request.search, tuple(unsent))))
