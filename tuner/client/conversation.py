"""Seeing a search through with a pool, however often its coordinator or node dies."""

import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import structs

from tunepool.client.plan import Plan
from tunepool.client.transcript import Transcript
from tunepool.log import Progress, logger
from tunepool.pool.base import Coordinator, PoolHandle
from tunepool.protocol import limits
from tunepool.protocol import messages as m
from tunepool.protocol.errors import BadState, PoolKeepsDying
from tunepool.protocol.transport import Connection, Disconnected
from tunepool.protocol.types import Activity, Job, Outcome
from tunepool.runtime.host.processes import POLL_SECONDS
from tunepool.store.records import MAX_CRASH_COUNT
from tunepool.store.sync import StoreSync

_GOODBYE_SECONDS = 10  # it may be queued behind the inputs
_FRUITLESS_DEATHS = 10
_STEERING_SECONDS = 0.02  # another case's news, or the time, may change what this one should do
Jobs = Callable[[Iterable[int]], Iterable[tuple[int, Job | Outcome]]]


class NoWorker(BadState):
    """No worker could start, take the inputs or run the check. It is no config's doing."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"cannot tune {self.args[0]}: {self.reason}"


class Cancelled(Exception):
    """The sweep that this search belongs to is being ended."""


class Conversation:
    def __init__(self, plan: Plan, jobs: Jobs, progress: Progress) -> None:
        self.transcript = Transcript(plan)  # of the last attempt
        self.timeline: list[Activity] = []
        self._plan, self._course, self._jobs, self._progress = plan, plan.course, jobs, progress
        self._mirror: StoreSync | None = None
        self._name = plan.shelf.title

    def hold(self, venue: PoolHandle, request: m.OpenSearch, mirror: StoreSync | None) -> m.SearchDone:
        """There is a mirror if the pool is a daemon."""
        began, settled, fruitless = time.time(), set[int](), 0
        daemon, self._mirror = venue.daemon(), mirror
        while True:
            self.transcript, known = Transcript(self._plan), mirror.known if mirror else None
            ending = self._attempt(daemon, structs.replace(request, search=uuid.uuid4().hex, known=known))
            if isinstance(ending, m.SearchDone):
                return ending
            fruitless = fruitless + 1 if self.transcript.trials.keys() <= settled else 0
            settled |= self.transcript.trials.keys()
            if daemon.closed:
                raise BadState(f"cannot tune {self._name}: {ending}")
            # Each other case may have to give up on a config first.
            if fruitless == _FRUITLESS_DEATHS + MAX_CRASH_COUNT * (self._course.campaign.cases - 1):
                raise PoolKeepsDying(f"cannot tune {self._name}: {fruitless} times without a new trial, {ending}")
            renewed = "connection" if venue.shared else "pool"
            logger.warning("%s: the search goes on with a new %s, since %s", self._name, renewed, ending)
            request, daemon = structs.replace(request, resumes=began), daemon if venue.shared else venue.daemon()

    def _attempt(self, daemon: Coordinator, request: m.OpenSearch) -> m.SearchDone | str:
        """The result, or how the pool died."""
        connection = daemon.connect(f"client-{request.search}")
        try:
            return self._converse(daemon, connection, request)
        except Disconnected as error:
            return str(error)
        finally:
            # After a goodbye, a coordinator that has outlived its node would suspect nobody.
            if alive := daemon.trouble() is None and not connection.broken:
                with suppress(Disconnected):  # which says as much
                    connection.send(m.Goodbye())
            connection.close(_GOODBYE_SECONDS if alive else 0)
            self._course.pause()
            if self._mirror is not None:
                self._mirror.save()

    def _converse(self, daemon: Coordinator, connection: Connection, request: m.OpenSearch) -> m.SearchDone | str:
        def add(positions: Iterable[int]) -> None:
            for job in self.transcript.enter(self._jobs(positions)):
                self._end_if_cancelled()
                connection.send(m.AddJobs(request.search, (job,)))

        connection.send(request)
        add(self._course.ready)
        adding, message = True, None
        while not isinstance(message, m.SearchDone):
            self._end_if_cancelled()
            if adding and message is None:  # so that the strategy has heard all that there is
                while chosen := self._course.more(limits.CONFIGS_PER_SEARCH if self._mirror else None):
                    add(chosen)
                if not (adding := chosen is not None):
                    connection.send(m.FinishSearch(request.search, drop_pending=request.steered))
            message = connection.receive(POLL_SECONDS if not adding else 0 if message else _STEERING_SECONDS)
            if isinstance(message, m.ContentsWanted):
                connection.send(m.RegionContents(request.search, self._plan.inputs.contents()))
            elif isinstance(message, m.WorkerCount):
                add(self._course.staff(message.workers))
            elif message is None and (trouble := daemon.trouble()) is not None:
                return trouble
            self._hear(message)
        return message

    def _hear(self, message: m.Message | None) -> None:
        if isinstance(message, m.StoreUpdates) and self._mirror is not None:
            self._mirror.learn(message.lines)
        elif isinstance(message, m.Timeline):
            self.timeline += message.activities
        elif isinstance(message, m.SearchFailed):
            raise NoWorker(self._name, message.reason)
        self.transcript.hear(message)
        self._progress.update(self._course.case, len(self.transcript.trials), len(self.transcript.failed))

    def _end_if_cancelled(self) -> None:
        if self._course.campaign.cancelled.is_set():
            raise Cancelled
