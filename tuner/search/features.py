"""Configs as rows of numbers, for a model."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunepool.search.parameters import Axis, is_number
from tunepool.search.space import Space

Table = NDArray[np.float32]
Column = Callable[[NDArray[np.intp]], NDArray[np.float64]]  # gives a feature for each of an axis's ranks
_MOST_FLAGS = 16  # for the values of one axis
_MOST_PAIRED = 8  # axes
_MOST_REMEMBERED = 50_000


class Features:
    """Each parameter's rank, a flag for each value that is no number, and the products and ratios of sizes.

    What a kernel needs of a device tends to go by such products, and a tree cannot cut along a diagonal.
    """

    def __init__(self, space: Space) -> None:
        self._ranks = functools.lru_cache(_MOST_REMEMBERED)(space.ranks)
        self._width = len(space.axes)
        varied = {n: axis for n, axis in enumerate(space.axes.values()) if len(axis.values) > 1}
        self._columns = [(n, column) for n, axis in varied.items() for column in _columns(axis)]
        sizes = [(n, axis.values) for n, axis in varied.items() if _is_size(axis)]
        longest = sorted(sizes, key=lambda size: -len(size[1]))[:_MOST_PAIRED]
        self._logs = [(n, _logs(values)) for n, values in longest]

    def of(self, positions: Iterable[int]) -> Table:
        rows = [self._ranks(position) for position in positions]
        ranks = np.array(rows, dtype=np.intp).reshape(len(rows), self._width)
        logs = [column(ranks[:, n]) for n, column in self._logs]
        columns = [column(ranks[:, n]) for n, column in self._columns]
        for one, other in itertools.combinations(logs, 2):
            columns += [one + other, one - other]
        columns.append(sum(logs, np.zeros(len(rows))))
        return np.column_stack(columns).astype(np.float32)


def _is_size(axis: Axis) -> bool:
    return axis.ordered and axis.values[0] > 0 and axis.values[-1] < math.inf


def _logs(values: Sequence[Any]) -> Column:
    if isinstance(values, range):  # it may be too long to list
        return lambda ranks: np.log2(float(values.start) + float(values.step) * ranks)
    return np.array([math.log2(value) for value in values]).take


def _columns(axis: Axis) -> list[Column]:
    if axis.ordered or len(axis.values) == 2:
        return [lambda ranks: ranks.astype(np.float64)]
    ranks = np.arange(len(axis.values))
    # Numbers keep their order beside a None, which is what a missing parameter has.
    numbers = sorted((n for n, value in enumerate(axis.values) if is_number(value)), key=axis.values.__getitem__)
    others = [n for n, value in enumerate(axis.values) if not is_number(value)]
    flags = [(ranks == n).astype(np.float64) for n in others] if len(others) <= _MOST_FLAGS else []
    return [table.take for table in (np.argsort(others + numbers).astype(np.float64), *flags)]
