"""Sets of an output's cells, as runs of their flat indices. They say where a config's launches differ."""

from collections import Counter
from collections.abc import Iterable

from tunepool.protocol.types import Runs

MOST_RUNS = 1024


def in_at_least(count: int, sets: Iterable[Runs]) -> Runs:
    """Return the cells that are in at least `count` of the sets."""
    changes: Counter[int] = Counter()
    for runs in sets:
        for position, edge in enumerate(runs):
            changes[edge] += -1 if position % 2 else 1
    edges: list[int] = []
    depth = 0
    for edge in sorted(changes):
        depth += changes[edge]
        if (depth >= count) != bool(len(edges) % 2):
            edges.append(edge)
    return tuple(edges)


def union(*sets: Runs) -> Runs:
    return in_at_least(1, sets)


def size(runs: Runs) -> int:
    return sum(runs[1::2]) - sum(runs[::2])


def racing(varying: Iterable[Runs], configs: int) -> Runs:
    """Return the cells that are left out of a comparison, given those that vary in each of so many configs.

    Most configs must vary somewhere. A race does not show in each of its cells in every config, so fewer do for a cell.
    """
    sets = [runs for runs in varying if runs]
    return in_at_least(max(2, configs // 3 + 1), sets) if 2 * len(sets) > configs else ()
