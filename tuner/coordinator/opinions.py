"""Second opinions. A failure may be its host's doing, so the work is tried on another node before it counts.

Otherwise a node that lacks a package would fail most of a search: it fails faster than the others work.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from msgspec import structs

from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.roster import Node
from tunepool.protocol.messages import Notice
from tunepool.protocol.types import Outcome

Failures = dict[Node, Outcome]  # of one piece of work, in the order in which they came
_MOST_OPINIONS = 8
_Work = TypeVar("_Work")


class Lanes(Generic[_Work]):
    """A queue whose items may each have nodes to avoid. The most urgent come first, and then the oldest."""

    def __init__(self) -> None:
        self.queues: dict[frozenset[Node], list[tuple[float, int, _Work]]] = {}  # heaps
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return sum(map(len, self.queues.values()))

    def __iter__(self) -> Iterator[_Work]:
        return (work for queue in self.queues.values() for *_, work in sorted(queue))

    def add(self, work: _Work, avoiding: Collection[Node], urgency: float = 0) -> None:
        heapq.heappush(self.queues.setdefault(frozenset(avoiding), []), (-urgency, next(self._arrivals), work))

    def open_to(self, node: Node) -> list[frozenset[Node]]:
        """Those that fewest nodes can take come first."""
        return sorted((avoided for avoided in self.queues if node not in avoided), key=len, reverse=True)

    def take(self, node: Node) -> _Work:
        avoided = self.open_to(node)[0]
        *_, work = heapq.heappop(self.queues[avoided])
        if not self.queues[avoided]:
            del self.queues[avoided]
        return work

    def closed_to(self, nodes: Collection[Node]) -> Iterator[_Work]:
        """Take out what has failed on all of them."""
        for avoided in [avoided for avoided in self.queues if avoided and avoided.issuperset(nodes)]:
            yield from (work for *_, work in sorted(self.queues.pop(avoided)))


class Standing:
    """Which nodes have done well by one search, at one kind of work."""

    def __init__(self, client: str, effects: list[Effect]) -> None:
        self.proven: set[Node] = set()
        self._client, self._effects = client, effects
        self._reported: set[Node] = set()

    def note_success(self, node: Node, earlier: Failures) -> None:
        self.proven.add(node)
        for other in earlier.keys() - self._reported:
            self._reported.add(other)
            text = f"what fails on the node {other.name} works on another: {earlier[other].detail}"
            self._effects.append(Send(self._client, Notice(text)))

    def is_settled(self, failures: Failures) -> bool:
        return len(failures) >= _MOST_OPINIONS or (len(failures) > 1 and not self.proven.isdisjoint(failures))

    def verdict(self, failures: Failures, *, names_node: bool) -> Outcome:
        node = max(reversed(failures), key=self.proven.__contains__)
        if (outcome := failures[node]).status.is_config_fault or not names_node:
            return outcome
        return structs.replace(outcome, detail=f"{outcome.detail}\n(on the node {node.name})")
