"""This module computes the tables of the HTML report: rankings, the effect of each parameter, and failures by cause.

A slowdown is a config's time divided by that of its case's winner.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunepool.protocol.types import Status
from tunepool.reports.cases import ExportedCase, ExportedTrial, LabelledTrial, parameter_names
from tunepool.results import Trial, failures_by_cause
from tunepool.strategies.space import is_number

MIN_TIME_US = 1e-3  # A clock may read zero, and times are divided by each other.
_MAX_CURVE_STEPS = 200
_MAX_SLOWDOWN_ON_SCALE = 4
_MAX_VALUES = 16  # shown for one parameter


@dataclass(frozen=True)
class LogScale:
    """A LogScale is a logarithmic axis from `low` to `high`."""

    low: float
    high: float

    def percent(self, value: float) -> float:
        """Return the position of a value on the axis, from 0 to 100."""
        span = math.log(_ratio(self.high, self.low))
        if not span:
            return 50
        fraction = math.log(_ratio(value, self.low)) / span
        return round(100 * min(max(fraction, 0), 1), 1)


def _ratio(time_us: float, other_us: float) -> float:
    return max(time_us, MIN_TIME_US) / max(other_us, MIN_TIME_US)


class Spread(NamedTuple):
    """A Spread holds the five numbers from which a box plot of one trial's samples is drawn."""

    lowest: float
    lower_quartile: float
    median: float
    upper_quartile: float
    highest: float


@dataclass(frozen=True)
class RankedTrial:
    """This is one row of a ranking."""

    rank: int  # from 1
    trial: ExportedTrial
    slowdown: float
    spread: Spread
    is_best: bool
    is_baseline: bool


@dataclass(frozen=True)
class Ranking:
    """A Ranking lists the timed configs of one case, fastest first."""

    rows: list[RankedTrial]  # the fastest configs, and the baseline
    slowdowns: list[float]  # one for each timed config, even if it has no row
    scale: LogScale  # for the box plots

    @property
    def curve(self) -> list[tuple[float, float]]:
        """Return the points of a step chart of slowdown by rank, in percent from the top left corner."""
        count = len(self.slowdowns)
        steps = min(count, _MAX_CURVE_STEPS)
        scale = LogScale(1, max(*self.slowdowns, 1))
        points = []
        for step in range(steps):
            slowdown = self.slowdowns[step * (count - 1) // max(steps - 1, 1)]
            y = 100 - scale.percent(slowdown)
            points += [(100 * step / steps, y), (100 * (step + 1) / steps, y)]
        return points


def rank(case: ExportedCase, max_rows: int) -> Ranking | None:
    """Rank a case's timed configs, or return None if it has none.

    The winner comes first, even if a config that left the race earlier has a lower time.
    """
    times = {index: trial.time_us for index, trial in enumerate(case.trials) if trial.time_us is not None}
    if not times:
        return None
    order = sorted(times, key=lambda index: (index != case.best, times[index]))
    slowdowns = [_ratio(times[index], times[order[0]]) for index in order]
    rows = [
        RankedTrial(
            rank=position + 1,
            trial=case.trials[index],
            slowdown=slowdowns[position],
            spread=_spread_of(case.trials[index].samples_us or [times[index]]),
            is_best=index == case.best,
            is_baseline=index == case.baseline,
        )
        for position, index in enumerate(order)
        if position < max_rows or index == case.baseline
    ]
    # Neither one disturbed sample nor a very slow config should squeeze the fast configs into a corner.
    fast = [row.spread for row in rows[:max_rows] if row.slowdown <= _MAX_SLOWDOWN_ON_SCALE]
    high = max(min(spread.highest, spread.median * 1.2) for spread in fast)
    low = min(row.spread.lowest for row in rows)
    return Ranking(rows, slowdowns, LogScale(low, high))


def _spread_of(samples: list[float]) -> Spread:
    quartiles = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    lower, median, upper = quartiles
    return Spread(min(samples), lower, median, upper, max(samples))


@dataclass(frozen=True)
class Cell:
    """A Cell sums up the trials of one case in which one parameter has one value."""

    tried: int
    failed: int
    fastest: float | None  # a slowdown; None if all of the trials failed
    median: float | None  # likewise
    wins: bool  # The case's winner is among the trials.


@dataclass(frozen=True)
class ParameterValue:
    """A ParameterValue says how one value of a parameter did in each case."""

    value: Any
    cells: list[Cell | None]  # one for each case; None where the value was not tried

    @property
    def wins(self) -> int:
        return sum(cell.wins for cell in self.cells if cell)

    @property
    def slowdowns(self) -> list[float]:
        """Return the slowdown of the fastest config with this value, for each case that timed one."""
        return [cell.fastest for cell in self.cells if cell and cell.fastest]


@dataclass(frozen=True)
class Effect:
    """An Effect shows how much time each value of one parameter costs."""

    parameter: str
    values: list[ParameterValue]
    left_out: int  # how many more values were tried

    @property
    def importance(self) -> float:
        """Return the slowdown of the worst value, as a geometric mean over the cases."""
        return max((statistics.geometric_mean(each.slowdowns) for each in self.values if each.slowdowns), default=1)


def effects(cases: Sequence[ExportedCase]) -> list[Effect]:
    """Return the effect of each parameter that varies, the most important first. The cases must be of one kernel."""
    names = parameter_names(trial for case in cases for trial in _with_parameters(case))
    all_effects = [_effect_of(name, cases) for name in names]
    varying = [effect for effect in all_effects if len(effect.values) > 1]
    return sorted(varying, key=lambda effect: -effect.importance)


def _with_parameters(case: ExportedCase) -> list[ExportedTrial]:
    tried = [trial for trial in case.trials if trial.status is not Status.LEFT_OUT]
    return [trial for trial in tried if not isinstance(trial, LabelledTrial)]


def _effect_of(parameter: str, cases: Sequence[ExportedCase]) -> Effect:
    # Values are told apart by their `repr`, so that 1, "1" and True are three values.
    distinct: dict[str, Any] = {}
    trials: defaultdict[tuple[str, int], list[ExportedTrial]] = defaultdict(list)  # by value and case
    for column, case in enumerate(cases):
        for trial in _with_parameters(case):
            value = trial.config.get(parameter)
            key = repr(value)
            distinct[key] = value
            trials[key, column].append(trial)
    values = []
    for key, value in distinct.items():
        cells = [_cell_of(trials.get((key, column)), case.best_trial) for column, case in enumerate(cases)]
        values.append(ParameterValue(value, cells))
    if len(values) > _MAX_VALUES:
        values.sort(key=lambda each: (-each.wins, min(each.slowdowns, default=math.inf)))
        values = values[:_MAX_VALUES]
    # Numbers come first, in ascending order. Other values keep the order that they have.
    values.sort(key=lambda each: (0, each.value) if is_number(each.value) else (1, 0))
    return Effect(parameter, values, left_out=len(distinct) - len(values))


def _cell_of(trials: list[ExportedTrial] | None, best: ExportedTrial | None) -> Cell | None:
    if not trials or best is None or best.time_us is None:
        return None
    # The race has shown that no config is faster than the winner, whatever its few samples say.
    slowdowns = [max(_ratio(trial.time_us, best.time_us), 1) for trial in trials if trial.time_us is not None]
    return Cell(
        tried=len(trials),
        failed=len(trials) - len(slowdowns),
        fastest=min(slowdowns, default=None),
        median=statistics.median(slowdowns) if slowdowns else None,
        wins=any(trial is best for trial in trials),
    )


@dataclass(frozen=True)
class Cause:
    """A Cause sums up the failed trials, in any case, whose messages differ only in numbers."""

    status: Status
    detail: str  # the first trial's message
    trials: int
    cases: list[ExportedCase]
    configs: list[dict[str, Any]]  # without repeats
    in_common: dict[str, Any]  # the parameters that have the same value in all of `configs`


def causes(cases: Sequence[ExportedCase]) -> list[Cause]:
    """Group the failures of all cases by their cause, the most common first."""
    # `failures_by_cause` does not look at a trial's config, so that field can also carry the index of its case.
    trials = [
        Trial((index, trial.config), trial.status, detail=trial.detail)
        for index, case in enumerate(cases)
        for trial in case.trials
    ]
    return [_cause_of(group, cases) for group in failures_by_cause(trials)]


def _cause_of(group: list[Trial], cases: Sequence[ExportedCase]) -> Cause:
    case_indices, all_configs = zip(*(trial.config for trial in group), strict=True)
    configs = list({repr(config): config for config in all_configs}.values())
    in_common = {name: value for name, value in configs[0].items() if all(each.get(name) == value for each in configs)}
    return Cause(
        status=group[0].status,
        detail=group[0].detail,
        trials=len(group),
        cases=[cases[index] for index in dict.fromkeys(case_indices)],
        configs=configs,
        in_common=in_common,
    )
