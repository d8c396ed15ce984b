"""This module finds the fewest sets that together have every element. A set is an integer with a bit for each."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

# This many visits to a set or an element take a few seconds. A count gives the same answer on every machine.
_MOST_STEPS = 20_000_000


class Cover(NamedTuple):
    """A Cover has the indices of the chosen sets."""

    chosen: list[int]
    is_smallest: bool  # if False, the search ran out of steps, and fewer sets may do


def union(sets: Sequence[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def smallest_cover(sets: Sequence[int], most_steps: int = _MOST_STEPS) -> Cover:
    """Return a smallest cover, by branch and bound from a greedy one. Of equal sets, the first is chosen."""
    indices = _without_subsets(sets)
    search = _Search([sets[index] for index in indices], most_steps)
    search.extend([], union(sets))
    return Cover(sorted(indices[position] for position in search.best), search.steps_left > 0)


def _without_subsets(sets: Sequence[int]) -> list[int]:
    """Return the indices of the sets that no other contains, since a smallest cover needs none of the rest."""
    kept: list[int] = []
    for index in sorted(range(len(sets)), key=lambda index: -sets[index].bit_count()):
        if sets[index] and all(sets[index] & ~sets[other] for other in kept):
            kept.append(index)
    return kept


class _Search:
    """A _Search branches on the element that the fewest sets have."""

    def __init__(self, sets: list[int], most_steps: int) -> None:
        self._sets = sets
        self.steps_left = most_steps
        self.best = self._greedy_cover()
        everything = union(sets)
        elements = [1 << bit for bit in range(everything.bit_length()) if everything >> bit & 1]
        self._holders = {each: [index for index, held in enumerate(sets) if held & each] for each in elements}
        self._rarest_first = sorted(elements, key=lambda each: len(self._holders[each]))
        # These are the elements that share a set with each one.
        self._neighbours = {each: union([sets[index] for index in self._holders[each]]) for each in elements}

    def extend(self, chosen: list[int], missing: int) -> None:
        """Try the ways to complete `chosen` that could give a smaller cover than the best so far."""
        if not missing:
            self.best = min(self.best, chosen, key=len)
            return
        apart = self._elements_apart(missing)
        holders = self._holders[apart[0]]
        self.steps_left -= len(self._rarest_first) + len(holders)
        for index in sorted(holders, key=lambda index: -(self._sets[index] & missing).bit_count()):
            if len(chosen) + len(apart) >= len(self.best) or self.steps_left <= 0:
                return
            self.extend([*chosen, index], missing & ~self._sets[index])

    def _elements_apart(self, missing: int) -> list[int]:
        """Return missing elements of which no two share a set, so that each needs a set of its own."""
        apart = []
        for element in self._rarest_first:
            if element & missing:
                apart.append(element)
                missing &= ~self._neighbours[element]
        return apart

    def _greedy_cover(self) -> list[int]:
        chosen = []
        missing = union(self._sets)
        while missing:
            gains = [(held & missing).bit_count() for held in self._sets]
            chosen.append(gains.index(max(gains)))
            missing &= ~self._sets[chosen[-1]]
        return chosen
