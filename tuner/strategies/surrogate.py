"""The model by which a guided search estimates what a config would gain, for what it would cost to try."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sklearn
from numpy.typing import ArrayLike, NDArray
from sklearn.tree import ExtraTreeRegressor

from tunepool.strategies.history import Compiles, Record, nearest
from tunepool.strategies.space import Axis, Space, is_number

Table = NDArray[np.float32]
Encoder = Callable[[NDArray[np.intp]], NDArray[np.float64]]  # gives a feature for each of an axis's ranks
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


def _logs(values: Sequence[Any]) -> Encoder:
    if isinstance(values, range):  # it may be too long to list
        return lambda ranks: np.log2(float(values.start) + float(values.step) * ranks)
    return np.array([math.log2(value) for value in values]).take


def _columns(axis: Axis) -> list[Encoder]:
    if axis.ordered or len(axis.values) == 2:
        return [lambda ranks: ranks.astype(np.float64)]
    ranks = np.arange(len(axis.values))
    # Numbers keep their order beside a None, which is what a missing parameter has.
    numbers = sorted((n for n, value in enumerate(axis.values) if is_number(value)), key=axis.values.__getitem__)
    others = [n for n, value in enumerate(axis.values) if not is_number(value)]
    flags = [(ranks == n).astype(np.float64) for n in others] if len(others) <= _MOST_FLAGS else []
    return [table.take for table in (np.argsort(others + numbers).astype(np.float64), *flags)]


class Forest:
    """`ExtraTreesRegressor` spends longer on checks and cloning than these fits take, and hides the trees' spread."""

    def __init__(self, table: Table, targets: ArrayLike, trees: int, seed: int) -> None:
        chance, column = np.random.RandomState(seed), np.asarray(targets, dtype=np.float64)
        with sklearn.config_context(skip_parameter_validation=True):
            self._trees = [
                ExtraTreeRegressor(random_state=chance).fit(table, column, check_input=False) for _ in range(trees)
            ]

    def guesses(self, table: Table) -> NDArray[np.float64]:
        """A row for each tree."""
        return np.array([tree.tree_.predict(table).ravel() for tree in self._trees])


Column = NDArray[np.float64]
_SPEED_TREES, _OTHER_TREES = 24, 8
_MOST_ROWS = 400  # in a fit
_GROWTH = 1.05  # of the known compile times, between fits
_TRIAL_COST = 1.0  # in typical compiles: what a trial takes of the device and of the budget
_LEAST_DOUBT, _LEAST_CHANCE = 0.02, 0.02  # trees that agree may still be wrong
_WITNESSES = 4  # cases whose failures count for another
_TICK_US = 1e-3  # so that a time of 0 has a ratio


class Model:
    """Three forests: of a case's speeds, of its failures, and of compile times."""

    def __init__(self, space: Space, records: Sequence[Record], compiles: Compiles, seed: int) -> None:
        self._compiles = compiles
        self._features, self._records, self._chance = Features(space), records, random.Random(f"model {seed}")
        self._costs: Forest | None = None
        self._costs_known = 0

    def worth(self, case: int, positions: Sequence[int], daring: float) -> Column:
        """The expected gain in speed for each unit of cost. It fits anew, and the case must have had a success.

        `daring`, from 0 to 1, is how much it counts in a config's favour that the trees disagree about it.
        """
        table = self._features.of(positions)
        # The chance counts twice: no speeds are known where configs fail, so the trees are hopeful there.
        return self._gains(case, table, daring) * self._chances(case, table) ** 2 / self._cost(positions, table)

    def _gains(self, case: int, table: Table, daring: float) -> Column:
        record = self._records[case]
        best = record.times[record.ranking[0]] + _TICK_US
        # Speeds rather than times, so that the trees tell the fast configs apart rather than the slow ones.
        speeds = {each: (best / (record.times[each] + _TICK_US)) ** 2 for each in record.ranking}
        guesses = self._fit(speeds, _SPEED_TREES).guesses(table)
        return _expected_excess(guesses.mean(axis=0) - 1, daring * guesses.std(axis=0) + _LEAST_DOUBT)

    def _chances(self, case: int, table: Table) -> Column:
        """Of running well. Other cases' verdicts fill in for its own."""
        failures = self._records[case].failures
        for other in nearest(self._records, case, _WITNESSES):
            failures = other.failures | failures
        if not any(failures.values()):
            return np.ones(len(table))
        risks: Column = self._fit(failures, _OTHER_TREES).guesses(table).mean(axis=0)
        return np.maximum(_LEAST_CHANCE, 1 - risks)

    def _cost(self, positions: Sequence[int], table: Table) -> Column:
        if len(self._compiles.seconds) > _GROWTH * self._costs_known:
            self._costs = self._fit(self._compiles.costs(), _OTHER_TREES)
            self._costs_known = len(self._compiles.seconds)
        compiles = self._costs.guesses(table).mean(axis=0) if self._costs else 1
        return _TRIAL_COST + np.where([position in self._compiles for position in positions], 0, compiles)

    def _fit(self, targets: Mapping[int, float], trees: int) -> Forest:
        """If there are too many, it keeps the highest, which are the ones that matter, and a sample of the rest."""
        rows, half = sorted(targets, key=lambda row: -targets[row]), _MOST_ROWS // 2
        if len(rows) > _MOST_ROWS:
            rows[half:] = self._chance.sample(rows[half:], half)
        return Forest(self._features.of(rows), [targets[row] for row in rows], trees, self._chance.getrandbits(32))


def _expected_excess(mean: Column, deviation: Column) -> Column:
    """Over 0, of a logistic distribution."""
    scale = deviation * math.sqrt(3) / math.pi
    excess: Column = scale * np.logaddexp(0, mean / scale)
    return excess
