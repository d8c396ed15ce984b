"""Which configs the vote is likely to go against. It is taken at the end, and a strategy has to know sooner.

Otherwise the strategy would spend its budget around a config that is fast because it skips work.
"""

from collections.abc import Callable
from dataclasses import replace

from tunepool.coordinator.vote import ProvisionalVote
from tunepool.protocol.types import Outcome, Status
from tunepool.results import Trial


class Dissent:
    def __init__(self, votes: Callable[[int], bool]) -> None:
        self._vote = ProvisionalVote(votes)
        self._trials: dict[int, Trial] = {}

    def verdicts(self, position: int, outcome: Outcome, trial: Trial) -> dict[int, Trial]:
        """Return what is to be told of this trial, and of any other whose standing it changes."""
        self._trials[position] = trial
        return {each: self._verdict(each) for each in (position, *sorted(self._vote.add(position, outcome)))}

    def _verdict(self, position: int) -> Trial:
        if position not in self._vote.losers:
            return self._trials[position]
        detail = "it disagrees with most configs so far"
        return replace(self._trials[position], status=Status.WRONG_RESULT, time_us=None, samples=(), detail=detail)
