"""What each value of each parameter costs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunepool.reports.ranking import ratio
from tunepool.reports.records import Case, TrialRecord, parameter_names
from tunepool.strategies.space import is_number

MOST_VALUES = 16


@dataclass(frozen=True)
class Cell:
    """The trials of one case that have one value. Slowdowns are against its winner, and None if all failed."""

    tried: int
    failed: int
    fastest: float | None
    median: float | None
    wins: bool


@dataclass(frozen=True)
class Level:
    value: Any
    cells: list[Cell | None]  # by case; None where it was not tried

    @property
    def promise(self) -> tuple[int, float]:
        cells = [cell for cell in self.cells if cell]
        return -sum(cell.wins for cell in cells), min(
            (cell.fastest for cell in cells if cell.fastest), default=math.inf
        )


@dataclass(frozen=True)
class Effect:
    parameter: str
    levels: list[Level]
    left_out: int

    @property
    def weight(self) -> float:
        """The typical cost of its worst value."""
        costs = [[cell.fastest for cell in level.cells if cell and cell.fastest] for level in self.levels]
        return max(map(statistics.geometric_mean, filter(None, costs)), default=1)


def effects(cases: Sequence[Case]) -> list[Effect]:
    """Of the parameters that vary, the weightiest first."""
    names = parameter_names(trial for case in cases for trial in case.trials)
    found = (_effect(name, cases) for name in names)
    return sorted((effect for effect in found if len(effect.levels) > 1), key=lambda effect: -effect.weight)


def _effect(name: str, cases: Sequence[Case]) -> Effect:
    values: dict[str, Any] = {}
    groups: defaultdict[str, defaultdict[int, list[TrialRecord]]] = defaultdict(lambda: defaultdict(list))
    for column, case in enumerate(cases):
        for trial in case.trials:
            value = trial.config.get(name)
            values[key := repr(value)] = value  # 1, "1" and True are three values
            groups[key][column].append(trial)
    levels = [
        Level(value, [_cell(groups[key].get(column), case.best_trial) for column, case in enumerate(cases)])
        for key, value in values.items()
    ]
    if len(levels) > MOST_VALUES:
        levels = sorted(levels, key=lambda level: level.promise)[:MOST_VALUES]
    levels.sort(key=lambda level: (0, level.value) if is_number(level.value) else (1, 0))
    return Effect(name, levels, len(values) - len(levels))


def _cell(trials: list[TrialRecord] | None, best: TrialRecord | None) -> Cell | None:
    if not trials or best is None or best.time_us is None:
        return None
    # The race has shown that none is faster than the winner, whatever its few samples read.
    slowdowns = [max(ratio(trial.time_us, best.time_us), 1) for trial in trials if trial.time_us is not None]
    return Cell(
        tried=len(trials),
        failed=len(trials) - len(slowdowns),
        fastest=min(slowdowns, default=None),
        median=statistics.median(slowdowns) if slowdowns else None,
        wins=any(trial is best for trial in trials),
    )
