"""The race takes a few samples of every config, and then more of only those that can still win.

Its rounds are the screening, the heats, the semifinal and the final. Each has a sampling plan below.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tunepool.protocol.types import SamplingPlan, TimingMode

SCREENING = SamplingPlan(samples=3, at_least=1, seconds=0.1, checks=1)
HEAT = SamplingPlan(samples=10, at_least=3, seconds=0.1)
SEMIFINAL = SamplingPlan(samples=30, at_least=3, seconds=0.15)
FINAL = SamplingPlan(samples=90, at_least=3, seconds=0.3, checks=4)
UNTIMED_FINAL = replace(FINAL, samples=0)  # only the finalists' checks, where the semifinal has settled the winner
FULL = SamplingPlan(samples=90, at_least=20, seconds=2, checks=80)  # for every job under TimingMode.FULL
SINGLE = SamplingPlan(samples=1, at_least=1, seconds=0, checks=1)  # for every job under TimingMode.USER_TIMER
FIRST_ROUND = {TimingMode.RACE: SCREENING, TimingMode.FULL: FULL, TimingMode.USER_TIMER: SINGLE}

FINALISTS = 8
SEMIFINALISTS = 32
STORE = "store"  # stands for the device of a reading that comes from the store

# After so many samples, a job stays in the race if it is within this fraction of the leader.
_MARGINS = {SCREENING.samples: 0.25, HEAT.samples: 0.06, SEMIFINAL.samples: 0.02}
# A final takes no samples if they could gain no more than this fraction.
_NEGLIGIBLE_GAIN = 0.005
_LONGEST_US = 1e15
# A baseline that is this many times slower would use up the finalists' time, and the gain over it is plain.
_FAR_BEHIND = 10
# Heats and semifinals that would take longer are split, for other devices to share.
_BATCH_SECONDS = 0.25


def are_valid_samples(samples: tuple[float, ...], timing: TimingMode) -> bool:
    """Return whether jobs can be compared by these samples. Those of a user's own timer may be infinite."""
    if not samples:
        return False
    if timing is TimingMode.USER_TIMER:
        return not any(map(math.isnan, samples))
    return all(0 <= sample < _LONGEST_US for sample in samples)


@dataclass(frozen=True)
class Batch:
    """A Batch is a set of jobs that are launched together, interleaved, on one device."""

    jobs: tuple[int, ...]  # their indices in the search
    sampling: SamplingPlan


@dataclass(frozen=True)
class Reading:
    """A Reading is a job's latest samples, with the device that took them."""

    samples: tuple[float, ...]
    device: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def at_best(self) -> float:
        """Return the lower quartile, as the best that the job may do. Disturbances only ever add time."""
        return sorted(self.samples)[len(self.samples) // 4]

    @property
    def at_worst(self) -> float:
        """Return the upper quartile. With a semifinal's samples, the true median is almost surely below it."""
        return sorted(self.samples)[-1 - len(self.samples) // 4]

    @property
    def margin(self) -> float:
        """Return the factor by which a job may seem behind, on this many samples, and still be the fastest."""
        return _margin(len(self.samples))


@functools.cache
def _margin(samples: int) -> float:
    """Interpolate _MARGINS by a power law, since slow jobs get fewer samples than their round asks for."""
    samples = max(samples, SCREENING.samples)
    for (fewer, wider), (more, narrower) in itertools.pairwise(_MARGINS.items()):
        if samples < more:
            return 1 + wider * math.pow(narrower / wider, math.log(samples / fewer, more / fewer))
    return 1 + _MARGINS[SEMIFINAL.samples]


def contenders(readings: Mapping[int, Reading]) -> list[int]:
    """Return the jobs that can still win, likeliest first.

    A job is only ever measured against the leader of its own device, so a slow device costs no job its place.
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
    """A Race chooses the rounds that follow the first, and in the end the winner.

    Under TimingMode.FULL there is only the final, which brings the leaders onto one device.
    """

    def __init__(self, timing: TimingMode = TimingMode.RACE) -> None:
        self._is_full = timing is TimingMode.FULL
        self._final = FULL if self._is_full else FINAL
        self._last_round = SEMIFINAL if self._is_full else SCREENING
        self._last_groups: list[list[int]] = []  # the jobs of each of its batches, unless it was the first round
        self._devices: set[str] = set()

    def next_round(self, readings: Mapping[int, Reading], baseline: int | None = None) -> list[Batch] | int:
        """Return the batches of the next round, or the winner, given every job's reading after the last round.

        The baseline takes part in the final, so that it and the winner are timed side by side.
        """
        fastest = min(reading.median for reading in readings.values())
        if baseline is not None and readings[baseline].median > _FAR_BEHIND * fastest:
            baseline = None
        self._devices.update(reading.device for reading in readings.values())
        if self._last_groups:
            readings = {job: readings[job] for group in self._last_groups for job in group}
        remaining = contenders(readings)
        if self._is_decided(readings, remaining, baseline):
            return min(readings, key=lambda job: readings[job].median)

        if self._last_round is SEMIFINAL:
            sampling = UNTIMED_FINAL if self._needs_no_more_samples(readings, remaining, baseline) else self._final
            if baseline is not None:
                remaining = [baseline, *(job for job in remaining if job != baseline)]
            groups = [remaining[:FINALISTS]]
        elif self._last_round is HEAT or len(remaining) <= FINALISTS:
            sampling = SEMIFINAL
            # The leader of each group goes on to the final, which must have room for others.
            most = min(len(self._devices - {STORE}), FINALISTS // 2)
            groups = _split(remaining[:SEMIFINALISTS], readings, sampling, most=most)
        else:
            sampling = HEAT
            groups = _split(remaining, readings, sampling, most=len(remaining) // 4, least=len(remaining) // 64)
        self._last_round = sampling
        self._last_groups = groups
        return [Batch(tuple(group), sampling) for group in groups]

    def _is_decided(self, readings: Mapping[int, Reading], remaining: list[int], baseline: int | None) -> bool:
        """Return whether the final is over, or the round before it has left a final with nothing to show."""
        if self._last_round in (self._final, UNTIMED_FINAL):
            return True
        if self._last_round is not SEMIFINAL or len(remaining) != 1:
            return False
        if self._is_full:
            return baseline is None or baseline in remaining
        return self._needs_no_more_samples(readings, remaining, baseline)

    def _needs_no_more_samples(
        self, readings: Mapping[int, Reading], remaining: list[int], baseline: int | None
    ) -> bool:
        """Return whether the semifinal has timed its jobs as a final would, and has left no doubt of the leader."""
        was_like_a_final = len(self._last_groups) == 1 and len(readings) <= FINALISTS
        if not was_like_a_final or (baseline is not None and baseline not in readings):
            return False
        leader, *rivals = (readings[job] for job in remaining)
        return not any(_may_beat(rival, leader) for rival in rivals)


def _may_beat(rival: Reading, leader: Reading) -> bool:
    """Return whether more samples might show the rival to be faster than the leader, by enough to matter."""
    if min(len(rival.samples), len(leader.samples)) < SEMIFINAL.samples:  # the quartiles of fewer say too little
        return True
    return rival.at_best * (1 + _NEGLIGIBLE_GAIN) < leader.at_worst


def _split(
    jobs: list[int], readings: Mapping[int, Reading], sampling: SamplingPlan, most: int, least: int = 0
) -> list[list[int]]:
    """Deal the jobs in turn into groups that each take about _BATCH_SECONDS, within bounds on their number."""
    seconds = sum(readings[job].median for job in jobs) * sampling.samples / 1e6
    count = min(int(seconds / _BATCH_SECONDS), most, len(jobs) // 2)
    count = max(count, least, 1)
    return [jobs[first::count] for first in range(count)]
