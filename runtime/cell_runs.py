"""These functions combine sets of an output's cells, which say where a config's launches differ.

A set is stored as `Runs` of flat indices: `(2, 5, 8, 9)` holds the cells 2, 3, 4 and 8.
"""

from collections import Counter
from collections.abc import Iterable

from tunepool.protocol.types import Runs

MOST_RUNS = 1024  # in a set that a worker reports


def in_at_least(count: int, sets: Iterable[Runs]) -> Runs:
    """Return the cells that are in at least `count` of the sets."""
    changes: Counter[int] = Counter()  # by index, how many runs begin there less how many end there
    for runs in sets:
        for start in runs[::2]:
            changes[start] += 1
        for end in runs[1::2]:
            changes[end] -= 1
    boundaries: list[int] = []
    covering = 0
    for index in sorted(changes):
        covering += changes[index]
        is_run_open = len(boundaries) % 2 == 1
        if (covering >= count) != is_run_open:
            boundaries.append(index)
    return tuple(boundaries)


def union(*sets: Runs) -> Runs:
    return in_at_least(1, sets)


def size(runs: Runs) -> int:
    """Return the number of cells in a set."""
    return sum(runs[1::2]) - sum(runs[::2])


def racy_cells(varying: Iterable[Runs], configs: int) -> Runs:
    """Return the cells that the kernel has a data race on, which comparisons leave out.

    `varying` has the cells that differ between launches, for each of `configs` configs. Most configs must vary
    somewhere. A data race does not show in each of its cells in every config, so one cell needs only over a third.
    """
    sets = [runs for runs in varying if runs]
    if 2 * len(sets) <= configs:
        return ()
    return in_at_least(max(2, configs // 3 + 1), sets)
