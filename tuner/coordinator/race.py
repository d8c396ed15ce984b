"""Racing: a few samples of everything, then more of only those that can still win."""

import functools
import itertools
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from tunepool.protocol.types import SamplingPlan

SCREENING = SamplingPlan(samples=3, at_least=1, seconds=0.1, checks=1)
SINGLE = SamplingPlan(samples=1, at_least=1, seconds=0, checks=1)  # where there is no race
HEAT = SamplingPlan(samples=10, at_least=3, seconds=0.1)
SEMIFINAL = SamplingPlan(samples=30, at_least=3, seconds=0.15)
FINAL = SamplingPlan(samples=90, at_least=3, seconds=0.3, checks=4)
FULL = SamplingPlan(samples=90, at_least=20, seconds=2, checks=80)  # for every job of a thorough search
STORE = "store"  # stands for the device of a recalled reading
FINALISTS = 8
SEMIFINALISTS = 32
_MARGINS = {SCREENING.samples: 0.25, HEAT.samples: 0.06, SEMIFINAL.samples: 0.02}
_LONGEST_US = 1e15
_FAR_BEHIND = 10  # such a baseline would use up the finalists' time, and the gain over it is plain
_HEAT_SECONDS = 0.25  # longer heats and semifinals are split, for other devices to share


def are_times(samples: tuple[float, ...], race: bool) -> bool:
    """Whether jobs can be compared by them. Without a race they are a user's own, and may be infinite."""
    return bool(samples) and all(0 <= each < _LONGEST_US if race else not math.isnan(each) for each in samples)


@dataclass(frozen=True)
class Reading:
    """A job's latest samples, and where they were taken."""

    samples: tuple[float, ...]
    device: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def at_best(self) -> float:
        """The lower quartile. Disturbances only ever add time."""
        return sorted(self.samples)[len(self.samples) // 4]

    @property
    def margin(self) -> float:
        """How far behind a job may seem, on this many samples, and still be the fastest."""
        return _margin(len(self.samples))


@functools.cache
def _margin(samples: int) -> float:
    """Between two rounds' counts, which slow jobs fall short of, it follows a power law."""
    samples = max(samples, SCREENING.samples)
    for (fewer, wider), (more, narrower) in itertools.pairwise(_MARGINS.items()):
        if samples < more:
            return 1 + wider * math.pow(narrower / wider, math.log(samples / fewer, more / fewer))
    return 1 + _MARGINS[SEMIFINAL.samples]


@dataclass(frozen=True)
class Batch:
    """Jobs that are timed together, interleaved, on one device."""

    jobs: tuple[int, ...]
    sampling: SamplingPlan


def contenders(readings: Mapping[int, Reading]) -> list[int]:
    """The jobs that can still win, likeliest first.

    A job is only ever measured against the leader of its own device, so a slow device costs none its place.
    """
    leaders: dict[str, Reading] = {}
    for reading in sorted(readings.values(), key=lambda reading: reading.median):
        leaders.setdefault(reading.device, reading)
    behind = {}
    for job, reading in readings.items():
        leader = leaders[reading.device]
        if reading.at_best <= leader.median * max(reading.margin, leader.margin):
            behind[job] = reading.median / max(leader.median, 1e-9)
    return sorted(behind, key=lambda job: (behind[job], readings[job].median))


class Race:
    def __init__(self, thorough: bool = False) -> None:
        """After a thorough screening there is only the final, which brings the leaders onto one device."""
        self._field: list[int] | None = None
        self._last_effort, self._final = (SEMIFINAL, FULL) if thorough else (SCREENING, FINAL)
        self._devices: set[str] = set()
        self._together = False  # the last round was one batch

    def next_round(self, readings: Mapping[int, Reading], baseline: int | None = None) -> list[Batch] | int:
        """Given every job's reading after the last round: the next round, or the winner.

        The baseline takes part in the last round, so that it and the winner are timed side by side.
        """
        fastest = min(reading.median for reading in readings.values())
        guests = [job for job in readings if job == baseline and readings[job].median <= _FAR_BEHIND * fastest]
        self._devices.update(reading.device for reading in readings.values())
        if self._field is not None:
            readings = {job: readings[job] for job in self._field}
        field = contenders(readings)
        if self._final is FULL:
            beyond_doubt = all(guest in field for guest in guests)
        else:
            beyond_doubt = self._together and len(readings) <= FINALISTS and all(guest in readings for guest in guests)
        if self._last_effort is self._final or (self._last_effort is SEMIFINAL and len(field) == 1 and beyond_doubt):
            return min(readings, key=lambda job: readings[job].median)
        if self._last_effort is SEMIFINAL:
            sampling, groups = self._final, [list(dict.fromkeys([*guests, *field]))[:FINALISTS]]
        elif self._last_effort is HEAT or len(field) <= FINALISTS:
            # The leader of each part goes on to the final, which must have room for others.
            most = min(len(self._devices - {STORE}), FINALISTS // 2)
            sampling, groups = SEMIFINAL, _dealt(field[:SEMIFINALISTS], readings, SEMIFINAL, most)
        else:
            sampling, groups = HEAT, _dealt(field, readings, HEAT, len(field) // 4, len(field) // 64)
        self._together = len(groups) == 1
        self._last_effort, self._field = sampling, [job for group in groups for job in group]
        return [Batch(tuple(group), sampling) for group in groups]


def _dealt(
    field: list[int], readings: Mapping[int, Reading], sampling: SamplingPlan, most: int, least: int = 0
) -> list[list[int]]:
    seconds = sum(readings[job].median for job in field) * sampling.samples / 1e6
    count = max(1, least, min(int(seconds / _HEAT_SECONDS), most, len(field) // 2))
    return [field[first::count] for first in range(count)]
