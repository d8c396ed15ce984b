"""These rules say which jobs a search's race may go on without, and which of them the search may end without.

A job is *parked* if its compile is one of the last, and the race begins without it. It joins when it is compiled. It is
*left out* if the search ends before that, which it does only if the job would spill too heavily to beat the winner.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tunepool.coordinator import spills
from tunepool.coordinator.artifacts import Artifacts
from tunepool.coordinator.race import Batch
from tunepool.coordinator.result_cache import ResultCache
from tunepool.coordinator.trials import ActiveTrial, output_groups
from tunepool.coordinator.vote import MajorityVote, OutputGroups
from tunepool.protocol.messages import OpenSearch
from tunepool.protocol.types import Outcome, PoolKind, TimingMode

_FEWEST_BEFORE_PARKING = 3  # of the jobs that have passed
# A job that is compiled waits for the round under way, and may have the race begin again. So jobs that may win are
# parked only if they are few, and the rounds are short.
_MOST_PARKED = 16
_QUICK_US = 1000


class Parking:
    """A Parking holds one search's absent jobs: those that are parked, and those that an earlier search left out."""

    def __init__(
        self,
        request: OpenSearch,
        trials: Sequence[ActiveTrial],
        artifacts: Artifacts,
        cache: ResultCache,
        vote: MajorityVote,
        has_suspects: bool,
    ) -> None:
        self.parked: set[Batch] = set()
        self.left_out_earlier: list[int] = []  # the jobs that the store says were left out
        self._is_allowed = request.timing is TimingMode.RACE and not request.steered and not has_suspects
        self._has_the_device = request.pool is PoolKind.PRIVATE and not request.sweep
        self._skips_spills = request.skips_spills
        self._trials = trials
        self._artifacts = artifacts
        self._cache = cache
        self._vote = vote

    def may_park(self, batches: Collection[Batch], blocked: Mapping[str, list[Batch]]) -> bool:
        """Return whether these batches only wait for their first round's compiles, and the race can do without them.

        `blocked` has all batches that wait for a compile, including the parked ones.
        """
        if not self._is_allowed:
            return False
        may_race_early = self._has_the_device and len(batches) <= _MOST_PARKED
        pressures = map(self._artifacts.pressure, self._trials_in(batches))
        if not may_race_early and not all(map(spills.may_spill_heavily, pressures)):
            return False
        all_are_blocked = len(batches) + len(self.parked) == sum(map(len, blocked.values()))
        waiting = list(self._trials_in(batches))
        if not all_are_blocked or any(trial.outcome is not None or trial.job.is_baseline for trial in waiting):
            return False
        ranking = list(output_groups(self._trials))
        if len(ranking) < max(_FEWEST_BEFORE_PARKING, len(waiting)):
            return False
        leader = self._trials[ranking[0]]
        is_quick = leader.outcome is not None and (leader.outcome.time_us or 0) < _QUICK_US
        return (may_race_early and is_quick) or all(self._cannot_beat(trial, leader) for trial in waiting)

    def stop(self) -> set[Batch]:
        """Park nothing from now on, and give back the batches that are parked."""
        self._is_allowed = False
        batches = self.parked
        self.parked = set()
        return batches

    def may_leave_out_the_parked(self, winner: int, results: OutputGroups) -> bool:
        """Return whether no parked job could beat the winner, or show it to be wrong."""
        are_beaten = all(self._cannot_beat(trial, self._trials[winner]) for trial in self._trials_in(self.parked))
        return are_beaten and self._stands_without_the_absent(winner, results)

    def leave_out_the_parked(self, winner: int) -> dict[int, Outcome]:
        """Give the parked jobs their outcomes, store those, and return them by the jobs' indices."""
        best = self._trials[winner]
        outcomes = {}
        for index in sorted(index for batch in self.parked for index in batch.jobs):
            trial = self._trials[index]
            trial.outcome = spills.left_out(self._artifacts.pressure(trial), self._artifacts.pressure(best))
            self._cache.save_left_out(trial.job, trial.outcome, best.job)
            outcomes[index] = trial.outcome
        self.parked.clear()
        return outcomes

    def still_left_out(self, winner: int, results: OutputGroups) -> list[int]:
        """Return the jobs that an earlier search left out for this same winner, if it still stands without them."""
        if not self.left_out_earlier or not self._stands_without_the_absent(winner, results):
            return []
        best = self._trials[winner].job
        return [index for index in self.left_out_earlier if self._cache.was_left_out_for(self._trials[index].job, best)]

    def _trials_in(self, batches: Iterable[Batch]) -> Iterator[ActiveTrial]:
        return (self._trials[index] for batch in batches for index in batch.jobs)

    def _cannot_beat(self, trial: ActiveTrial, winner: ActiveTrial) -> bool:
        if not self._skips_spills or self._cache.has_timed(trial.job):
            return False
        artifacts = self._artifacts
        return spills.cannot_beat(artifacts.pressure(trial), artifacts.pressure(winner), artifacts.resources(winner))

    def _stands_without_the_absent(self, winner: int, results: OutputGroups) -> bool:
        """Return whether the jobs that have not run could not have shown the winner to be wrong."""
        absent = len(self.parked) + len(self.left_out_earlier)
        return self._vote.stands_without(results, winner, absent)
