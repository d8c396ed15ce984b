"""Where searches wait for earlier ones of their problem, unless those are far larger. It does no I/O.

So the same request from several clients is one search: the others find its trials in the store.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tunepool.coordinator.config import DaemonConfig
from tunepool.protocol import limits
from tunepool.protocol import messages as m
from tunepool.protocol.codec import ProtocolError
from tunepool.store.records import InFlight

_FAR_LARGER = 4
FromClient = m.AddJobs | m.FinishSearch | m.RegionContents


@dataclass(eq=False)
class Ticket:
    client: str
    request: m.OpenSearch
    since: float  # what was stored before this time is ignored
    opened_at: float
    admitted_on: float | None = None  # by the wall clock, as the store's times are
    held: list[FromClient] = field(default_factory=list)
    configs: int = 0
    finished: bool = False
    suspects: dict[str, InFlight] = field(default_factory=dict)  # the stored ones, when it was admitted

    def overtakes(self, earlier: "Ticket") -> bool:
        return self.finished and self.configs * _FAR_LARGER < earlier.configs


class Lobby:
    def __init__(self, terms: DaemonConfig | None) -> None:
        self.tickets: dict[str, Ticket] = {}  # by search
        self.queued_bytes = 0
        self._terms = terms
        self._lines: dict[str, list[Ticket]] = {}  # by problem
        self._charges: Counter[str] = Counter()

    def enter(self, client: str, request: m.OpenSearch, now: float) -> bool:
        """Return whether it has to wait for another."""
        if self._terms is not None and (mismatch := self._terms.versions.mismatch(request.versions, "client")):
            raise ProtocolError(mismatch)
        if request.search in self.tickets:
            raise ProtocolError("a search of that id is open")
        if not (request.timeout > 0 and request.compile_timeout > 0):
            raise ProtocolError("a search's timeouts must be positive")
        ticket = self.tickets[request.search] = Ticket(client, request, request.since, now)
        line = self._lines.setdefault(request.problem.id, [])
        line.append(ticket)
        return len(line) > 1

    def passes(self, client: str, message: FromClient) -> bool:
        """Whether it is for an admitted search. For one that waits, it is held."""
        if (ticket := self.tickets.get(message.search)) is None:
            return False  # it has failed meanwhile, and the client has been told
        if ticket.client != client:
            raise ProtocolError("that search is another client's")
        if isinstance(message, m.RegionContents):
            if len(message.contents) != len(ticket.request.regions):
                raise ProtocolError("a search's contents must be those of its regions")
        elif ticket.finished:
            raise ProtocolError("nothing can be added to a search after FinishSearch")
        ticket.finished |= isinstance(message, m.FinishSearch)
        ticket.configs += len(message.jobs) if isinstance(message, m.AddJobs) else 0
        if self._terms is not None and ticket.configs > limits.CONFIGS_PER_SEARCH:
            raise ProtocolError(limits.TOO_MANY_CONFIGS)
        if ticket.admitted_on is None:
            ticket.held.append(message)
        return ticket.admitted_on is not None

    def charge(self, client: str, size: int) -> None:
        """For all that it sends, until it leaves."""
        self.require_room(size)
        self._charges[client] += size
        self.queued_bytes += size

    def require_room(self, size: int) -> None:
        if self._terms is not None and self.queued_bytes + size > self._terms.queued_bytes:
            held, limit = map(limits.size_of, (self.queued_bytes, self._terms.queued_bytes))
            raise ProtocolError(
                f"{limits.size_of(size)} more, on top of the {held} that it holds for its clients, is over its "
                f"limit of {limit} (--max-queued-mib). An `args` function makes inputs in the worker, and sends none"
            )

    def admissible(self) -> Iterator[Ticket]:
        for line in self._lines.values():
            for place, ticket in enumerate(line):
                if ticket.admitted_on is None and all(map(ticket.overtakes, itertools.islice(line, place))):
                    yield ticket

    def companion(self, ticket: Ticket) -> Ticket | None:
        """A search of the same problem that is under way."""
        line = self._lines[ticket.request.problem.id]
        return next((other for other in line if other is not ticket and other.admitted_on is not None), None)

    def end(self, search: str, concluded: bool) -> None:
        if (ticket := self.tickets.pop(search, None)) is None:
            return
        line = self._lines[ticket.request.problem.id]
        line.remove(ticket)
        if not line:
            del self._lines[ticket.request.problem.id]
        if concluded and ticket.since > 0 and ticket.admitted_on is not None:
            for waiter in line:  # one forced search serves all that were forced together
                waiter.since = min(waiter.since, ticket.since, ticket.admitted_on)

    def leave(self, client: str) -> None:
        self.queued_bytes -= self._charges.pop(client, 0)
        for search in [search for search, ticket in self.tickets.items() if ticket.client == client]:
            self.end(search, concluded=False)
