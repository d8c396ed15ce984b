"""The guided strategy keeps here what it has tried, with the results and the compile times.

A config is known by its position in the space.
"""

import bisect
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunepool.results import Trial

_PROGRESS_RATIO = 0.99  # a new time is progress if it is below this share of the old; a smaller gain may be noise
_UNCERTAIN_FAILURE = 0.3  # the weight of a failure that may not be the config's fault
_OVERDUE_COMPILES = 3  # a compile is overdue once it has taken as long as this many typical ones


class History:
    """A History holds the configs that one case has tried, and their results."""

    def __init__(self) -> None:
        self.tried: set[int] = set()  #: the configs that were asked for or told
        self.failures: dict[int, float] = {}  #: for each config that was told, from 0 for a success to 1 for a failure
        self.times: dict[int, float] = {}  #: microseconds, for each success
        self.ranking: list[int] = []  #: the successes, the fastest first
        self.n_results = 0  #: a changed verdict counts as another result
        self._time_at_progress = math.inf
        self._tried_at_progress = 0

    @property
    def n_pending(self) -> int:
        """Return the number of configs that were asked for and have no result yet."""
        return len(self.tried) - len(self.failures)

    @property
    def n_since_progress(self) -> int:
        """Return the number of configs that were tried since `mark_progress` was last called."""
        return len(self.tried) - self._tried_at_progress

    def mark_progress(self) -> None:
        """Measure progress from the present leader and the present number of trials."""
        self._time_at_progress = self.times[self.ranking[0]] if self.ranking else math.inf
        self._tried_at_progress = len(self.tried)

    def add(self, position: int, trial: "Trial") -> None:
        """Record a config's result, which replaces any earlier one."""
        was_leader = self.ranking[:1] == [position]
        if position in self.times:
            del self.times[position]
            self.ranking.remove(position)
        self.tried.add(position)
        self.n_results += 1
        if trial.time_us is None:
            self.failures[position] = 1 if trial.status.is_config_fault else _UNCERTAIN_FAILURE
            if was_leader:  # the search starts over from the next best
                self.mark_progress()
        else:
            self.failures[position] = 0
            self.times[position] = trial.time_us
            bisect.insort(self.ranking, position, key=self.times.__getitem__)
            if trial.time_us < _PROGRESS_RATIO * self._time_at_progress:
                self.mark_progress()


def nearest_histories(histories: Sequence[History], case: int, count: int) -> list[History]:
    """Return the histories of up to `count` other cases, the nearest first.

    A case without any success is left out, since its inputs may be at fault.
    """
    others = [other for other, history in enumerate(histories) if other != case and history.ranking]
    others.sort(key=lambda other: abs(other - case))
    return [histories[other] for other in others[:count]]


class CompileCosts:
    """CompileCosts holds the configs that any case has had compiled, and how long each compile took or is taking."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  #: for each compile that has ended, if its time is known
        self._ended: set[int] = set()
        self._begun_at: dict[int, float] = {}  # for each compile that is under way
        # This clock advances only when a compile ends, since a real one would make searches irreproducible.
        self._now = 0.0

    def __contains__(self, position: int) -> bool:
        return position in self._ended or position in self._begun_at

    def begin(self, position: int) -> None:
        """Note that a config was asked for. Only the first time starts a compile."""
        if position not in self:
            self._begun_at[position] = self._now

    def end(self, position: int, seconds: float) -> None:
        """Note that a config's compile has ended. A stored trial has 0 seconds, which says nothing about the cost."""
        self._ended.add(position)
        begun_at = self._begun_at.pop(position, None)
        if begun_at is not None:
            self._now = max(self._now, begun_at + seconds)
        if seconds > 0:
            self.seconds[position] = seconds

    def costs(self) -> dict[int, float]:
        """Return the cost of each config's compile, in multiples of the median.

        The slowest compiles are the last to end, so an overdue one is included, and taken to be half done.
        """
        typical = statistics.median(self.seconds.values())
        ages = {position: (self._now - begun_at) / typical for position, begun_at in self._begun_at.items()}
        overdue = {position: 2 * age for position, age in ages.items() if age > _OVERDUE_COMPILES}
        ended = {position: seconds / typical for position, seconds in self.seconds.items()}
        return overdue | ended
