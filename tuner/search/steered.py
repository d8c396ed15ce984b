"""A steered selection asks a strategy for its configs while the search runs."""

import enum
from dataclasses import replace

from tunepool.coordinator.vote import ProvisionalVote
from tunepool.log import logger
from tunepool.protocol import limits
from tunepool.protocol.types import Outcome, Status
from tunepool.results import Trial
from tunepool.search.sweep import Selection, Sweep
from tunepool.store.records import StoredResults
from tunepool.store.store import ProblemStore


class _State(enum.Enum):
    """A steered selection goes from WAITING to ASKING, between that and PAUSED, and at last to ENDED.

    It goes from WAITING to RESUMED if an earlier search has made all its choices.
    """

    WAITING = enum.auto()  # no worker has served the case yet
    RESUMED = enum.auto()
    ASKING = enum.auto()
    PAUSED = enum.auto()  # the connection to the pool is being made again
    ENDED = enum.auto()  # the strategy or its budget has no more


class SteeredSelection(Selection):
    """This selection asks the sweep's strategy for more configs as results come in.

    Results never come in the same order twice, so a rerun could not find its trials by asking again. That is why each
    choice is stored before it runs.
    """

    def __init__(self, sweep: Sweep, case: int = 0, store: ProblemStore | None = None) -> None:
        super().__init__(sweep, case, store)
        self.positions = sweep.with_baseline([])
        self._state = _State.WAITING
        self._trials: dict[int, Trial] = {}
        self._vote = ProvisionalVote(sweep.is_voter) if sweep.policy.learns and sweep.is_by_majority else None
        seconds = sweep.policy.time_budget
        self._budget = f"{sweep.policy.max_trials} {seconds and float(seconds)}"  # as the store has it
        # The hash is taken now, since a strategy's arguments may change as it learns.
        self._chosen_by = sweep.strategy_id if store is not None and store.in_use else ""

    @property
    def is_complete(self) -> bool:
        return self._state is _State.RESUMED

    @property
    def planned(self) -> list[int]:
        return []

    def resume(self, stored: StoredResults) -> None:
        earlier = stored.selection(self._chosen_by)
        kept = self._unmoved(earlier)
        others = [position for position in kept if position != self.sweep.baseline]
        most = self.sweep.policy.max_trials
        had_ended = earlier.spent == self._budget and len(kept) == len(earlier.positions)
        has_enough = most is not None and len(others) >= most
        self._state = _State.RESUMED if had_ended or has_enough else _State.WAITING
        self.positions = self.sweep.with_baseline(others[:most])

    def conclude(self, trials: dict[int, Trial]) -> None:
        if self._state in (_State.WAITING, _State.RESUMED):
            self.sweep.note_stored_case(self.case, trials)
        else:
            tried = [position for position in self.positions if position in trials]  # the rest were dropped at the end
            self._save(tried, self._chosen_by, spent=self._budget)

    def chosen_so_far(self) -> list[int]:
        return [] if self._state is _State.WAITING else list(self.positions)

    def on_worker_count(self, workers: int) -> list[int]:
        resumed = list(self.positions) if self._state is _State.WAITING else []
        with self.sweep.strategy() as runner:
            runner.workers = max(1, workers)
            if self._state in (_State.WAITING, _State.PAUSED):
                runner.open(self.case, resumed)
                self._state = _State.ASKING
        return resumed

    def more(self, limit: int | None = None) -> list[int] | None:
        if self._state in (_State.RESUMED, _State.ENDED):
            return None
        if self._state is not _State.ASKING:
            return []
        with self.sweep.strategy() as runner:
            chosen = runner.more(self.case)
            is_over = not chosen and runner.is_over(self.case)
        if limit is not None and len(self.positions) + len(chosen) > limit:
            logger.warning("the search ends early, since %s", limits.TOO_MANY_CONFIGS)
            is_over = True
        if is_over:
            self.pause()
            self._state = _State.ENDED
            return None
        self.positions += chosen
        if chosen and self.sweep.policy.learns:  # the other strategies come back to the same configs by themselves
            self._save(self.positions, self._chosen_by)
        return chosen

    def on_trial(self, outcome: Outcome, trial: Trial, is_stored: bool = False) -> None:
        if self._state not in (_State.ASKING, _State.PAUSED):
            return
        self._trials[trial.position] = trial
        changed = [] if self._vote is None else sorted(self._vote.add(trial.position, outcome))
        with self.sweep.strategy() as runner:
            for position in dict.fromkeys([trial.position, *changed]):
                runner.tell(self.case, position, self._as_the_vote_stands(position), is_stored)

    def on_straggler(self, position: int) -> None:
        with self.sweep.strategy() as runner:
            runner.note_straggler(self.case, position)

    def pause(self) -> None:
        if self._state is _State.ASKING:
            self._state = _State.PAUSED
            with self.sweep.strategy() as runner:
                runner.close(self.case)

    def _as_the_vote_stands(self, position: int) -> Trial:
        trial = self._trials[position]
        if self._vote is None or position not in self._vote.losers:
            return trial
        detail = "it disagrees with most configs so far"
        return replace(trial, status=Status.WRONG_RESULT, time_us=None, samples=(), detail=detail)
