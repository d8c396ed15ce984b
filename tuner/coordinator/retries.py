"""A failure may be its host's doing, so the work is retried on other nodes before the failure counts.

Otherwise a node with a broken install would fail most of a search, since it fails faster than the others work.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator
from typing import Generic, NamedTuple, TypeVar

from msgspec import structs

from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.packages import Requirements
from tunepool.coordinator.workers import Node, NodeFailures
from tunepool.protocol.messages import Notice
from tunepool.protocol.types import Outcome

_MAX_NODES_TRIED = 8
_Item = TypeVar("_Item")


class Eligibility(NamedTuple):
    """An Eligibility says which nodes may take a piece of work."""

    failed_on: frozenset[Node]
    requirements: Requirements

    def includes(self, node: Node) -> bool:
        return node not in self.failed_on and self.requirements.allow(node)


class RetryQueue(Generic[_Item]):
    """A RetryQueue is a priority queue whose items are each for certain nodes only.

    Items for the same nodes share a heap, in which the highest priority comes first, and then the oldest.
    """

    def __init__(self) -> None:
        self.heaps: dict[Eligibility, list[tuple[float, int, _Item]]] = {}  # none is empty
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return sum(map(len, self.heaps.values()))

    def __iter__(self) -> Iterator[_Item]:
        return (item for heap in self.heaps.values() for _, _, item in sorted(heap))

    def add(self, item: _Item, eligibility: Eligibility, priority: float = 0) -> None:
        heap = self.heaps.setdefault(eligibility, [])
        heapq.heappush(heap, (-priority, next(self._arrivals), item))

    def open_to(self, node: Node) -> list[Eligibility]:
        """Return the keys of the heaps that a node may take from, starting with those that the fewest nodes may."""
        keys = [eligibility for eligibility in self.heaps if eligibility.includes(node)]
        return sorted(keys, key=lambda eligibility: len(eligibility.failed_on), reverse=True)

    def pop(self, node: Node) -> _Item:
        """Remove and return the next item for a node. There must be one."""
        eligibility = self.open_to(node)[0]
        _, _, item = heapq.heappop(self.heaps[eligibility])
        if not self.heaps[eligibility]:
            del self.heaps[eligibility]
        return item

    def pop_exhausted(self, nodes: Collection[Node]) -> Iterator[_Item]:
        """Remove and yield the items that have failed, and that none of these nodes may take."""
        exhausted = [each for each in self.heaps if each.failed_on and not any(map(each.includes, nodes))]
        for eligibility in exhausted:
            for _, _, item in sorted(self.heaps.pop(eligibility)):
                yield item


class NodeHealth:
    """A NodeHealth records which nodes have succeeded at one kind of work for one search, and so can be believed."""

    def __init__(self, client: str, effects: list[Effect]) -> None:
        self._client = client
        self._effects = effects
        self._healthy: set[Node] = set()
        self._reported: set[Node] = set()

    def note_success(self, node: Node, earlier: NodeFailures) -> None:
        """Mark a node as healthy, and tell the client once of each node on which the same work had failed."""
        self._healthy.add(node)
        for other, outcome in earlier.items():
            if other not in self._reported:
                self._reported.add(other)
                text = f"what fails on the node {other.name} works on another: {outcome.detail}"
                self._effects.append(Send(self._client, Notice(text)))

    def is_conclusive(self, failures: NodeFailures) -> bool:
        """Return whether the work has failed often enough: on two nodes of which one is healthy, or on many."""
        if len(failures) >= _MAX_NODES_TRIED:
            return True
        return len(failures) > 1 and not self._healthy.isdisjoint(failures)

    def final_outcome(self, failures: NodeFailures, *, names_node: bool) -> Outcome:
        """Return the failure to report: the latest one on a healthy node, or else the latest of all."""
        node = max(reversed(failures), key=lambda node: node in self._healthy)
        outcome = failures[node]
        if outcome.status.is_config_fault or not names_node:
            return outcome
        return structs.replace(outcome, detail=f"{outcome.detail}\n(on the node {node.name})")
