"""What a guided search has tried, with the results and the compile times."""

import bisect
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunepool.results import Trial

_PROGRESS = 0.99  # a smaller gain is as likely to be noise
_DOUBT = 0.3  # how much counts of a failure that may not be the config's fault


class Record:
    """Configs go by their positions."""

    def __init__(self) -> None:
        self.tried: set[int] = set()  #: asked for or told
        self.failures: dict[int, float] = {}  #: for all that were told: from 0 for a success to 1
        self.times: dict[int, float] = {}
        self.ranking: list[int] = []  #: of the successes, the fastest first
        self.news = 0
        self._mark, self._marked_at = math.inf, 0

    @property
    def pending(self) -> int:
        return len(self.tried) - len(self.failures)

    @property
    def since_progress(self) -> int:
        return len(self.tried) - self._marked_at

    def mark_progress(self) -> None:
        self._mark = self.times[self.ranking[0]] if self.ranking else math.inf
        self._marked_at = len(self.tried)

    def add(self, position: int, trial: "Trial") -> None:
        """It replaces any earlier verdict."""
        deposed = trial.time_us is None and self.ranking[:1] == [position]
        if self.times.pop(position, None) is not None:
            self.ranking.remove(position)
        self.tried.add(position)
        self.news += 1
        if trial.time_us is None:
            self.failures[position] = 1 if trial.status.is_config_fault else _DOUBT
        else:
            self.failures[position], self.times[position] = 0, trial.time_us
            bisect.insort(self.ranking, position, key=self.times.__getitem__)
        if deposed or (trial.time_us is not None and trial.time_us < _PROGRESS * self._mark):
            self.mark_progress()


def nearest(records: Sequence[Record], case: int, count: int) -> list[Record]:
    """Of the other cases, the nearest first. One with no success is left out: its inputs may be at fault."""
    others = [other for other, record in enumerate(records) if other != case and record.ranking]
    return [records[other] for other in sorted(others, key=lambda other: abs(other - case))[:count]]


_OVERDUE = 3  # in typical compiles


class Compiles:
    """Configs go by their positions."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}
        self._ended: set[int] = set()
        self._begun_at: dict[int, float] = {}  # of those under way
        self._now = 0.0  # at least, judging by the compiles that have ended: a real clock would not be reproducible

    def __contains__(self, position: int) -> bool:
        return position in self._ended or position in self._begun_at

    def begin(self, position: int) -> None:
        if position not in self:
            self._begun_at[position] = self._now

    def end(self, position: int, seconds: float) -> None:
        """0 seconds, as a stored trial has, says nothing of the cost."""
        self._ended.add(position)
        if (begun_at := self._begun_at.pop(position, None)) is not None:
            self._now = max(self._now, begun_at + seconds)
        if seconds > 0:
            self.seconds[position] = seconds

    def costs(self) -> dict[int, float]:
        """In typical compiles. The slowest are the last to be told, so an overdue one is taken to be half done."""
        typical = statistics.median(self.seconds.values())
        ages = {position: (self._now - begun_at) / typical for position, begun_at in self._begun_at.items()}
        overdue = {position: 2 * age for position, age in ages.items() if age > _OVERDUE}
        return overdue | {position: seconds / typical for position, seconds in self.seconds.items()}
