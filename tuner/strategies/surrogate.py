"""The guided strategy's model estimates what a config would gain, for what it would cost to try.

`Features` turns configs into rows of numbers, a `Forest` learns one quantity from such rows, and `Model` combines three
forests. A config is known by its position in the space.
"""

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

from tunepool.strategies.history import CompileCosts, History, nearest_histories
from tunepool.strategies.space import Axis, Space, is_number

Table = NDArray[np.float32]  # a row of features for each config
Column = NDArray[np.float64]  # a number for each config
Encoder = Callable[[NDArray[np.intp]], Column]  # it turns the configs' ranks on one axis into one feature

_MOST_FLAGS = 16  # an axis that has more values that are not numbers gets no flags
_MOST_PAIRED_AXES = 8  # only this many axes of sizes are multiplied and divided by each other
_MOST_CACHED_CONFIGS = 50_000

_SPEED_TREES = 24
_OTHER_TREES = 8
_MOST_ROWS = 400  # in one fit
_COST_REFIT_GROWTH = 1.05  # the forest of compile times is fitted again once their number has grown by this factor
_TRIAL_COST = 1.0  # what a trial takes of the device and of the budget, in typical compiles
# Trees that agree may still be wrong, so the deviation of a speed and the chance of success have lower bounds.
_LEAST_DEVIATION = 0.02
_LEAST_CHANCE = 0.02
_NEARBY_CASES = 4  # a case also learns from the failures of this many others
_EPSILON_US = 1e-3  # this is added to times, so that a time of 0 has a ratio


class Model:
    """A Model has three forests, which predict a case's speeds, its failures, and compile times."""

    def __init__(self, space: Space, histories: Sequence[History], compiles: CompileCosts, seed: int) -> None:
        self._features = Features(space)
        self._histories = histories
        self._compiles = compiles
        self._rng = random.Random(f"model {seed}")
        self._cost_forest: Forest | None = None
        self._n_costs_fitted = 0

    def acquisition(self, case: int, positions: Sequence[int], exploration: float) -> Column:
        """Fit the case's forests, and return each config's expected gain in speed for each unit of cost.

        The case must have had a success. `exploration`, from 0 to 1, says how much it counts in a config's favour that
        the trees disagree about it.
        """
        table = self._features.of(positions)
        gains = self._expected_gains(case, table, exploration)
        chances = self._chances_of_success(case, table)
        costs = self._costs(positions, table)
        # The chance counts twice: no speeds are known where configs fail, so the trees are too optimistic there.
        return gains * chances**2 / costs

    def _expected_gains(self, case: int, table: Table, exploration: float) -> Column:
        history = self._histories[case]
        best = history.times[history.ranking[0]] + _EPSILON_US
        # The trees learn speeds and not times, so that they tell the fast configs apart and not the slow ones.
        speeds = {position: (best / (history.times[position] + _EPSILON_US)) ** 2 for position in history.ranking}
        predictions = self._fit(speeds, _SPEED_TREES).predictions(table)
        deviation = exploration * predictions.std(axis=0) + _LEAST_DEVIATION
        return _expected_excess(predictions.mean(axis=0) - 1, deviation)

    def _chances_of_success(self, case: int, table: Table) -> Column:
        """Return each config's chance of running well. Nearby cases' verdicts fill in where this case has none."""
        failures = self._histories[case].failures
        for other in nearest_histories(self._histories, case, _NEARBY_CASES):
            failures = other.failures | failures
        if not any(failures.values()):
            return np.ones(len(table))
        risks: Column = self._fit(failures, _OTHER_TREES).predictions(table).mean(axis=0)
        return np.maximum(_LEAST_CHANCE, 1 - risks)

    def _costs(self, positions: Sequence[int], table: Table) -> Column:
        """Return the cost of trying each config, in typical compiles. A compile that another case has had is free."""
        n_known = len(self._compiles.seconds)
        if n_known > _COST_REFIT_GROWTH * self._n_costs_fitted:
            self._cost_forest = self._fit(self._compiles.costs(), _OTHER_TREES)
            self._n_costs_fitted = n_known
        compile_costs = self._cost_forest.predictions(table).mean(axis=0) if self._cost_forest else 1
        is_compiled = [position in self._compiles for position in positions]
        return _TRIAL_COST + np.where(is_compiled, 0, compile_costs)

    def _fit(self, targets: Mapping[int, float], trees: int) -> "Forest":
        """Fit a forest. If there are too many targets, keep the highest, which matter most, and sample the rest."""
        positions = sorted(targets, key=lambda position: -targets[position])
        if len(positions) > _MOST_ROWS:
            half = _MOST_ROWS // 2
            positions[half:] = self._rng.sample(positions[half:], half)
        values = [targets[position] for position in positions]
        return Forest(self._features.of(positions), values, trees, self._rng.getrandbits(32))


def _expected_excess(mean: Column, deviation: Column) -> Column:
    """Return the expected value of `max(0, x)`, where x has a logistic distribution."""
    scale = deviation * math.sqrt(3) / math.pi
    excess: Column = scale * np.logaddexp(0, mean / scale)
    return excess


class Forest:
    """A Forest is a few of scikit-learn's extra trees.

    `ExtraTreesRegressor` spends longer on checks and cloning than these fits take, and hides how the trees disagree.
    """

    def __init__(self, table: Table, targets: ArrayLike, trees: int, seed: int) -> None:
        rng = np.random.RandomState(seed)
        column = np.asarray(targets, dtype=np.float64)
        with sklearn.config_context(skip_parameter_validation=True):
            self._trees = [
                ExtraTreeRegressor(random_state=rng).fit(table, column, check_input=False) for _ in range(trees)
            ]

    def predictions(self, table: Table) -> NDArray[np.float64]:
        """Return an array with a row for each tree and a column for each config."""
        return np.array([tree.tree_.predict(table).ravel() for tree in self._trees])


class Features:
    """Features turns configs into rows of numbers.

    A row has each parameter's rank, a flag for each value that is not a number, and the products and ratios of sizes.
    What a kernel needs of a device tends to follow such products, and a tree cannot cut along a diagonal.
    """

    def __init__(self, space: Space) -> None:
        self._ranks = functools.lru_cache(_MOST_CACHED_CONFIGS)(space.ranks)
        self._n_axes = len(space.axes)
        varied = {index: axis for index, axis in enumerate(space.axes.values()) if len(axis.values) > 1}
        # Each encoder is kept with the index of its axis.
        self._encoders = [(index, encoder) for index, axis in varied.items() for encoder in _encoders_of(axis)]
        sizes = [index for index, axis in varied.items() if _is_size(axis)]
        sizes.sort(key=lambda index: -len(varied[index].values))
        self._log_encoders = [(index, _log_encoder(varied[index].values)) for index in sizes[:_MOST_PAIRED_AXES]]

    def of(self, positions: Iterable[int]) -> Table:
        """Return a row for each of these configs."""
        rows = [self._ranks(position) for position in positions]
        ranks = np.array(rows, dtype=np.intp).reshape(len(rows), self._n_axes)
        columns = [encoder(ranks[:, index]) for index, encoder in self._encoders]
        logs = [encoder(ranks[:, index]) for index, encoder in self._log_encoders]
        for one, other in itertools.combinations(logs, 2):
            columns += [one + other, one - other]
        columns.append(sum(logs, np.zeros(len(rows))))  # the product of all sizes
        return np.column_stack(columns).astype(np.float32)


def _is_size(axis: Axis) -> bool:
    """Return whether all of an axis's values are positive, finite numbers."""
    return axis.ordered and axis.values[0] > 0 and axis.values[-1] < math.inf


def _log_encoder(values: Sequence[Any]) -> Encoder:
    if isinstance(values, range):  # it may be too long to list
        return lambda ranks: np.log2(float(values.start) + float(values.step) * ranks)
    return np.array([math.log2(value) for value in values]).take


def _encoders_of(axis: Axis) -> list[Encoder]:
    """Return an encoder of the order of an axis's values, and one of a flag for each value that is not a number."""
    if axis.ordered or len(axis.values) == 2:
        return [lambda ranks: ranks.astype(np.float64)]
    # Numbers keep their order beside a None, which is the value of a missing parameter.
    numbers = [rank for rank, value in enumerate(axis.values) if is_number(value)]
    numbers.sort(key=axis.values.__getitem__)
    others = [rank for rank, value in enumerate(axis.values) if not is_number(value)]
    features = [np.argsort(others + numbers).astype(np.float64)]
    if len(others) <= _MOST_FLAGS:
        all_ranks = np.arange(len(axis.values))
        features += [(all_ranks == rank).astype(np.float64) for rank in others]
    return [by_rank.take for by_rank in features]
