"""A search waits in the admission queue for earlier searches of the same problem, unless those are far larger.

So the same request from several clients is run once, and the others find its trials in the store. This does no I/O.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.scheduler import SearchMessage
from tunepool.protocol import limits
from tunepool.protocol import messages as m
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.types import Status
from tunepool.store.records import InFlight

_FAR_LARGER = 4  # times as many configs


@dataclass(eq=False)
class PendingSearch:
    """A PendingSearch is a search's place in the queue, which it keeps after admission and until it has ended."""

    peer: str
    request: m.OpenSearch
    since: float  # what was stored before this time is ignored
    opened_at: float  # by the monotonic clock
    admitted_at: float | None = None  # by the wall clock, as the store's times are
    backlog: list[SearchMessage] = field(default_factory=list)  # what its client has sent while it waited
    configs: int = 0
    all_added: bool = False
    in_flight: dict[str, InFlight] = field(default_factory=dict)  # the stored crash counts when it was admitted
    warnings: dict[Status, str] = field(default_factory=dict)  # for its client, once a trial ends with that status

    def may_overtake(self, earlier: "PendingSearch") -> bool:
        return self.all_added and self.configs * _FAR_LARGER < earlier.configs


class AdmissionQueue:
    """An AdmissionQueue checks what clients send, and says when a search may begin."""

    def __init__(self, config: DaemonConfig | None) -> None:
        self.searches: dict[str, PendingSearch] = {}  # by id
        self._config = config
        self._by_problem: dict[str, list[PendingSearch]] = {}  # oldest first

    def add(self, client: str, request: m.OpenSearch, now: float) -> PendingSearch:
        """Queue a new search, and return its place."""
        if self._config is not None:
            self._config.require_same_versions(request.versions, "client")
        if request.search in self.searches:
            raise ProtocolError("a search of that id is open")
        if not (request.timeout > 0 and request.compile_timeout > 0):
            raise ProtocolError("a search's timeouts must be positive")
        pending = PendingSearch(client, request, since=request.since, opened_at=now)
        self.searches[request.search] = pending
        self._by_problem.setdefault(request.problem.id, []).append(pending)
        return pending

    def accept(self, client: str, message: SearchMessage) -> bool:
        """Check a client's message, and return whether its search is admitted. If it waits, the message is kept."""
        pending = self.searches.get(message.search)
        if pending is None:
            return False  # it has failed meanwhile, and the client has been told
        if pending.peer != client:
            raise ProtocolError("that search is another client's")
        if isinstance(message, m.RegionContents):
            if len(message.contents) != len(pending.request.regions):
                raise ProtocolError("a search's contents must be those of its regions")
        elif pending.all_added:
            raise ProtocolError("nothing can be added to a search after FinishSearch")
        elif isinstance(message, m.FinishSearch):
            pending.all_added = True
        else:
            pending.configs += len(message.jobs)
        if self._config is not None and pending.configs > limits.CONFIGS_PER_SEARCH:
            raise ProtocolError(limits.TOO_MANY_CONFIGS)
        if pending.admitted_at is None:
            pending.backlog.append(message)
            return False
        return True

    def count_ahead(self, pending: PendingSearch) -> int:
        """Return how many earlier searches of the same problem a search has to wait for."""
        return sum(not pending.may_overtake(each) for each in self._earlier_than(pending))

    def admissible(self) -> Iterator[PendingSearch]:
        """Yield the waiting searches that may begin now."""
        for pending in self.searches.values():
            if pending.admitted_at is None and all(map(pending.may_overtake, self._earlier_than(pending))):
                yield pending

    def running_beside(self, pending: PendingSearch) -> PendingSearch | None:
        """Return another search of the same problem that has been admitted, if there is one."""
        for other in self._by_problem[pending.request.problem.id]:
            if other is not pending and other.admitted_at is not None:
                return other
        return None

    def remove(self, search: str, completed: bool) -> None:
        """Take out a search that has ended. It is `completed` if it has neither failed nor been cancelled."""
        pending = self.searches.pop(search, None)
        if pending is None:
            return
        queue = self._by_problem[pending.request.problem.id]
        queue.remove(pending)
        if not queue:
            del self._by_problem[pending.request.problem.id]
        if completed and pending.since > 0 and pending.admitted_at is not None:
            for waiter in queue:  # one forced search serves all that were forced together
                waiter.since = min(waiter.since, pending.since, pending.admitted_at)

    def searches_of(self, client: str) -> list[PendingSearch]:
        return [pending for pending in self.searches.values() if pending.peer == client]

    def _earlier_than(self, pending: PendingSearch) -> Iterator[PendingSearch]:
        return itertools.takewhile(lambda each: each is not pending, self._by_problem[pending.request.problem.id])
