"""What the workers did, as a bounded number of bars in lanes."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tunepool.protocol.types import ActivityKind
from tunepool.reports.records import ActivityRecord, Case

MOST_COMPILE_LANES = 32
_SLOTS_IN_ALL_LANES, _FEWEST_SLOTS, _MOST_SLOTS = 8000, 50, 1000
_FAILURE = "failure"
_TICK_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_MOST_TICKS = 7


@dataclass
class Bar:
    """One activity, or several of a kind that begin close together."""

    kind: str
    first: ActivityRecord
    start: float  # seconds into the timeline
    seconds: float = 0  # without the gaps
    count: int = 0

    @property
    def is_work(self) -> bool:
        return self.kind not in (ActivityKind.RESTART, _FAILURE)


@dataclass(frozen=True)
class Lane:
    name: str
    is_device: bool
    bars: list[Bar]

    @property
    def busy_seconds(self) -> float:
        return sum(bar.seconds for bar in self.bars if bar.is_work)


@dataclass(frozen=True)
class Timeline:
    lanes: list[Lane]
    seconds: float
    counts: Counter[str]  # of activities, by kind
    folded_workers: int  # those that share the last lane

    @property
    def is_merged(self) -> bool:
        return any(bar.count > 1 for lane in self.lanes for bar in lane.bars)

    @property
    def ticks(self) -> list[float]:
        least = self.seconds / _MOST_TICKS
        step = next((each for each in _TICK_SECONDS if each >= least), math.ceil(least / 3600) * 3600)
        return [step * count for count in range(math.ceil(self.seconds * 0.93 / step))]


def timeline(cases: Sequence[Case]) -> Timeline | None:
    # What was done for several cases at once is in the timeline of each.
    unique = {(each.began, each.ended, each.worker, each.doing): each for case in cases for each in case.timeline}
    if not (activities := sorted(unique.values(), key=lambda each: each.began)):
        return None
    origin = activities[0].began
    seconds = max(max(each.ended for each in activities) - origin, activities[-1].began - origin, 1e-3)
    compilers = Counter(each.worker for each in activities if each.doing is ActivityKind.COMPILE)
    named = dict(compilers.most_common(MOST_COMPILE_LANES))
    groups: defaultdict[tuple[bool, str], list[ActivityRecord]] = defaultdict(list)
    folded = []
    for each in activities:
        if each.worker not in compilers:
            groups[True, each.place].append(each)
        elif each.worker in named:
            groups[False, each.worker].append(each)
        else:
            folded.append(each)
    keys = sorted(groups, key=lambda key: (not key[0], re.sub(r"\d+", lambda digits: digits[0].zfill(9), key[1])))
    slot = seconds / min(max(_SLOTS_IN_ALL_LANES // len(keys), _FEWEST_SLOTS), _MOST_SLOTS)
    lanes = [_lane(name, is_device, groups[is_device, name], origin, slot) for is_device, name in keys]
    if folded:
        lanes.append(_lane("others", False, folded, origin, slot))
    counts = Counter(kind for each in activities for kind in _kinds(each))
    return Timeline(lanes, seconds, counts, len(compilers) - len(named))


def _kinds(activity: ActivityRecord) -> list[str]:
    failed = activity.failure and activity.doing is not ActivityKind.RESTART
    return [activity.doing.value, _FAILURE] if failed else [activity.doing.value]


def _lane(name: str, is_device: bool, activities: list[ActivityRecord], origin: float, slot: float) -> Lane:
    bars: list[Bar] = []
    busy_until = 0.0
    for _, together in itertools.groupby(activities, key=lambda each: (each.began - origin) // slot):
        merged: dict[str, Bar] = {}
        for each in together:
            start, end = each.began - origin, max(each.began, each.ended) - origin
            if each.doing is not ActivityKind.RESTART:  # work that overlaps counts once
                start, end = max(start, busy_until), max(end, busy_until)
                busy_until = end
            for kind in _kinds(each):
                bar = merged.setdefault(kind, Bar(kind, each, start))
                bar.seconds += end - start
                bar.count += 1
        for earlier, later in itertools.pairwise(bar for bar in merged.values() if bar.is_work):
            later.start = max(later.start, earlier.start + earlier.seconds)
        bars += merged.values()
    return Lane(name, is_device, bars)
