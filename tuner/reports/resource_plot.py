"""This module lays out the report's plot of one case's times against its configs' registers, spills and the like.

The plot has a panel for each resource, and all share the axis of time. Positions are percentages of the whole plot,
from its top left corner.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tunepool.reports.analysis import MIN_TIME_US, LogScale
from tunepool.reports.cases import ExportedCase, ExportedTrial

_GAP = 4  # between two panels
_INSET = 0.8  # so that no point lies on the edge of its panel
_TIME_MARGIN = 0.05  # the share of the axis of time that is added at each end
_MOST_TIME_TICKS = 7
_KIB = 1024


class Tick(NamedTuple):
    """A Tick is a labelled position on an axis."""

    position: float
    text: str


@dataclass(frozen=True)
class Panel:
    """A Panel is the part of the plot that has one resource on its horizontal axis."""

    title: str
    left: float
    width: float
    ticks: list[Tick]


@dataclass(frozen=True)
class Point:
    """A Point is one timed config. It is drawn at the same height in each panel."""

    trial: ExportedTrial
    xs: list[float]
    y: float
    is_best: bool
    is_baseline: bool


@dataclass(frozen=True)
class ResourcePlot:
    """A ResourcePlot has all that the page draws and says about one case's resources."""

    panels: list[Panel]
    time_ticks: list[Tick]
    points: list[Point]  # in the order in which they are drawn, so the winner is last
    timed: int  # how many timed configs have resources, even if they have no point
    spilling_times: list[float]  # of those that spill


@dataclass(frozen=True)
class _Axis:
    """An _Axis says where one resource's values lie within a panel."""

    title: str
    value_of: Callable[[ExportedTrial], float | None]
    ticks: dict[float, str]  # the first and the last are its ends
    is_logarithmic: bool = False

    def fraction(self, value: float) -> float:
        end = max(self.ticks)
        if not self.is_logarithmic:
            return value / end
        # Zero has no logarithm, and gets the place of 0.1.
        return math.log10(max(value, 0.1) * 10) / math.log10(end * 10)


def resource_plot(case: ExportedCase, max_points: int) -> ResourcePlot | None:
    """Lay out the plot of a case, or return None if none of its timed configs has resources."""
    times = {
        index: trial.time_us
        for index, trial in enumerate(case.trials)
        if trial.time_us is not None and trial.has_resources
    }
    axes = _axes([case.trials[index] for index in times])
    if not axes:
        return None
    width = (100 - _GAP * (len(axes) - 1)) / len(axes)
    lefts = [number * (width + _GAP) for number in range(len(axes))]

    def x_of(axis: _Axis, left: float, value: float) -> float:
        return round(left + _INSET + (width - 2 * _INSET) * axis.fraction(value), 2)

    panels = []
    for axis, left in zip(axes, lefts, strict=True):
        ticks = [Tick(x_of(axis, left, value), text) for value, text in axis.ticks.items()]
        panels.append(Panel(axis.title, round(left, 2), round(width, 2), ticks))

    scale = _time_scale(list(times.values()))
    points = []
    for index in _drawn(times, case, max_points):
        trial = case.trials[index]
        values = [axis.value_of(trial) for axis in axes]
        xs = [
            x_of(axis, left, value) for axis, left, value in zip(axes, lefts, values, strict=True) if value is not None
        ]
        points.append(Point(trial, xs, _y_of(scale, times[index]), index == case.best, index == case.baseline))
    return ResourcePlot(
        panels=panels,
        time_ticks=[Tick(_y_of(scale, time), f"{time:,.10g}") for time in _round_times(scale)],
        points=points,
        timed=len(times),
        spilling_times=[time for index, time in times.items() if case.trials[index].spills],
    )


def _drawn(times: dict[int, float], case: ExportedCase, max_points: int) -> list[int]:
    """Return the trials that get a point. If there are too many, they are spread evenly from fastest to slowest."""
    ranked = sorted(times, key=lambda index: times[index])
    if len(ranked) > max_points:
        ranked = [ranked[step * (len(ranked) - 1) // (max_points - 1)] for step in range(max_points)]
    special = [index for index in dict.fromkeys([case.baseline, case.best]) if index is not None and index in times]
    others = [index for index in reversed(ranked) if index not in special]
    others.sort(key=lambda index: bool(case.trials[index].spills))  # so that no dot hides the ring of one that spills
    return others + special


def _axes(trials: Sequence[ExportedTrial]) -> list[_Axis]:
    """Return an axis for each resource that some trial has. There is one for spills only if some trial spills."""
    registers = [trial.registers for trial in trials if trial.registers is not None]
    spills = [trial.spills for trial in trials if trial.spills]
    shared_memory = [trial.shared_memory for trial in trials if trial.shared_memory is not None]
    occupancies = [trial.occupancy for trial in trials if trial.occupancy is not None]
    axes = []
    if registers:
        ticks = {value: f"{value:,.0f}" for value in _quarters(max(registers), least=32)}
        axes.append(_Axis("Registers per thread", lambda trial: trial.registers, ticks))
    if spills:
        powers = range(max(math.ceil(math.log10(max(spills))), 1) + 1)
        ticks = {0: "0"} | {10**power: f"{10**power:,}" for power in powers}
        axes.append(_Axis("Spills per thread", lambda trial: trial.spills, ticks, is_logarithmic=True))
    if shared_memory:
        ticks = {value: f"{value / _KIB:,g}" for value in _quarters(max(shared_memory), least=_KIB)}
        axes.append(_Axis("Shared memory, KiB", lambda trial: trial.shared_memory, ticks))
    if occupancies:
        ticks = {value: f"{value:.0%}" for value in _quarters(1, least=1)}
        axes.append(_Axis("Theoretical occupancy", lambda trial: trial.occupancy, ticks))
    return axes


def _quarters(highest: int, least: int) -> list[float]:
    """Return five evenly spaced values from 0 to the first power of two that is at least `highest` and `least`."""
    end = 1 << (max(highest, least) - 1).bit_length()
    return [end * quarter / 4 for quarter in range(5)]


def _time_scale(times: list[float]) -> LogScale:
    low = max(min(times), MIN_TIME_US)
    high = max(*times, low)
    margin = max((high / low) ** _TIME_MARGIN, 1.01)
    return LogScale(low / margin, high * margin)


def _y_of(scale: LogScale, time_us: float) -> float:
    return round(100 - scale.percent(time_us), 1)


def _round_times(scale: LogScale) -> list[float]:
    """Return a few round times that lie on the scale."""
    if scale.high < 5 * scale.low:  # over so short a range, even steps are about evenly spaced
        least_step = (scale.high - scale.low) / (_MOST_TIME_TICKS - 1)
        step = _one_two_five(least_step, 10 * least_step)[0]
        return [step * number for number in range(math.ceil(scale.low / step), math.floor(scale.high / step) + 1)]
    times = _one_two_five(scale.low, scale.high)
    # Every third one has the same first digit.
    stride = 1 if len(times) <= _MOST_TIME_TICKS else 3 * math.ceil(len(times) / 3 / _MOST_TIME_TICKS)
    return times[::stride]


def _one_two_five(low: float, high: float) -> list[float]:
    """Return the values from `low` to `high` that are 1, 2 or 5 times a power of ten, in ascending order."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    values = (digit * 10.0**power for power, digit in itertools.product(powers, (1, 2, 5)))
    return [value for value in values if low <= value <= high]
