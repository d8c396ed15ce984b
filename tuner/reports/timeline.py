"""This module lays out the report's timeline, which has a lane of bars for each device and each compile worker.

The time axis is cut into slots, and activities of one kind that begin in the same slot share a bar. That bounds the
size of the page however long the search was.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from tunepool.protocol.types import ActivityKind
from tunepool.reports.cases import ExportedActivity, ExportedCase, natural_order

_MAX_COMPILE_LANES = 32
_SLOTS_IN_ALL_LANES = 8000
_MIN_SLOTS = 50  # in one lane
_MAX_SLOTS = 1000
_FAILURE = "failure"  # A failed activity gets a second bar, of this kind.
_TICK_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_MAX_TICKS = 7


@dataclass
class Bar:
    """A Bar shows one activity, or several of one kind that begin in the same slot."""

    kind: str  # an ActivityKind's value, or _FAILURE
    first: ExportedActivity
    start: float  # in seconds from the start of the timeline
    seconds: float = 0  # the activities' total, without the gaps between them
    count: int = 0

    @property
    def is_work(self) -> bool:
        return self.kind not in (ActivityKind.RESTART, _FAILURE)


@dataclass(frozen=True)
class Lane:
    """A Lane is the row of one device, through all of its workers' restarts, or of one compile worker."""

    name: str
    is_device: bool
    bars: list[Bar]

    @property
    def busy_seconds(self) -> float:
        return sum(bar.seconds for bar in self.bars if bar.is_work)


@dataclass(frozen=True)
class Timeline:
    """A Timeline holds the lanes of all cases, with the devices first."""

    lanes: list[Lane]
    seconds: float
    counts: Counter[str]  # the number of activities for each kind of bar
    workers_in_shared_lane: int  # Compile workers beyond _MAX_COMPILE_LANES share the last lane.

    @property
    def has_merged_bars(self) -> bool:
        return any(bar.count > 1 for lane in self.lanes for bar in lane.bars)

    @property
    def ticks(self) -> list[float]:
        """Return the times to label on the axis. None is so close to the end that its label would overhang."""
        min_step = self.seconds / _MAX_TICKS
        whole_hours = math.ceil(min_step / 3600) * 3600
        step = next((each for each in _TICK_SECONDS if each >= min_step), whole_hours)
        return [step * number for number in range(math.ceil(self.seconds * 0.93 / step))]


def timeline(cases: Sequence[ExportedCase]) -> Timeline | None:
    """Lay out the activities of all cases, or return None if there are none."""
    activities = sorted(_activities_of(cases), key=lambda each: each.began)
    if not activities:
        return None
    origin = activities[0].began
    end = max(max(each.began, each.ended) for each in activities)
    seconds = max(end - origin, 1e-3)

    compile_counts = Counter(each.worker for each in activities if each.kind is ActivityKind.COMPILE)
    with_own_lane = {worker for worker, _ in compile_counts.most_common(_MAX_COMPILE_LANES)}
    by_device: defaultdict[str, list[ExportedActivity]] = defaultdict(list)
    by_compile_worker: defaultdict[str, list[ExportedActivity]] = defaultdict(list)
    others = []
    for activity in activities:
        if activity.worker not in compile_counts:
            by_device[activity.place].append(activity)
        elif activity.worker in with_own_lane:
            by_compile_worker[activity.worker].append(activity)
        else:
            others.append(activity)

    slots = _SLOTS_IN_ALL_LANES // (len(by_device) + len(by_compile_worker))
    slot_seconds = seconds / min(max(slots, _MIN_SLOTS), _MAX_SLOTS)
    lanes = []
    for is_device, by_name in ((True, by_device), (False, by_compile_worker)):
        for name in sorted(by_name, key=natural_order):
            lanes.append(Lane(name, is_device, _bars(by_name[name], origin, slot_seconds)))
    if others:
        lanes.append(Lane("others", is_device=False, bars=_bars(others, origin, slot_seconds)))
    counts = Counter(kind for activity in activities for kind in _bar_kinds(activity))
    return Timeline(lanes, seconds, counts, workers_in_shared_lane=len(compile_counts) - len(with_own_lane))


def _activities_of(cases: Sequence[ExportedCase]) -> list[ExportedActivity]:
    """Return each activity once. If there are several kernels, its subject begins with the one that it was for."""
    # Work that was done for several cases at once is in the timeline of each.
    unique = {}
    names = defaultdict(set)
    for case in cases:
        for activity in case.timeline:
            key = activity.began, activity.ended, activity.worker, activity.kind
            unique[key] = activity
            names[key].add(case.name)
    if len({case.name for case in cases}) > 1:
        for key, (name, *others) in names.items():
            if not others:
                unique[key] = structs.replace(unique[key], subject=f"{name} {unique[key].subject}")
    return list(unique.values())


def _bar_kinds(activity: ExportedActivity) -> list[str]:
    if activity.failure and activity.kind is not ActivityKind.RESTART:
        return [activity.kind.value, _FAILURE]
    return [activity.kind.value]


def _bars(activities: list[ExportedActivity], origin: float, slot_seconds: float) -> list[Bar]:
    """Return the bars for one lane's activities, which are in the order in which they began."""
    bars: list[Bar] = []
    busy_until = 0.0
    for _, in_slot in itertools.groupby(activities, key=lambda each: (each.began - origin) // slot_seconds):
        by_kind: dict[str, Bar] = {}
        for activity in in_slot:
            start = activity.began - origin
            end = max(activity.began, activity.ended) - origin
            if activity.kind is not ActivityKind.RESTART:  # Time in which work overlaps is counted once.
                start = max(start, busy_until)
                end = max(end, busy_until)
                busy_until = end
            for kind in _bar_kinds(activity):
                bar = by_kind.setdefault(kind, Bar(kind, activity, start))
                bar.seconds += end - start
                bar.count += 1
        # Merged bars of different kinds would overlap, so each is moved behind the one before it.
        for earlier, later in itertools.pairwise(bar for bar in by_kind.values() if bar.is_work):
            later.start = max(later.start, earlier.start + earlier.seconds)
        bars += by_kind.values()
    return bars
