"""Which configs the vote is likely to go against. It is taken at the end, and a strategy has to know sooner.

Otherwise the strategy would spend its budget around a config that is fast because it skips work.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tunepool.client.results import Trial
from tunepool.coordinator import vote
from tunepool.protocol.jobs import GROUP_SEPARATOR, UNCHANGED, Findings, Outcome, Status


class Dissent:
    """Applies the final vote's rule, with its voters, to the results so far."""

    def __init__(self, votes: Callable[[int], bool]) -> None:
        self._votes = votes
        self._ballots: dict[int, Findings] = {}
        self._trials: dict[int, Trial] = {}
        self._suspects: set[int] = set()

    def verdicts(self, position: int, outcome: Outcome, trial: Trial) -> dict[int, Trial]:
        """Return what is to be told of this trial, and of any other whose standing it changes."""
        self._trials[position] = trial
        if outcome.status is Status.OK:
            self._ballots[position] = outcome.findings
        else:
            self._ballots.pop(position, None)
        before, self._suspects = self._suspects, set(self._losers())
        return {each: self._verdict(each) for each in (position, *sorted(before ^ self._suspects))}

    def _verdict(self, position: int) -> Trial:
        if position not in self._suspects:
            return self._trials[position]
        detail = "it disagrees with most configs so far"
        return replace(self._trials[position], status=Status.WRONG_RESULT, time_us=None, samples=(), detail=detail)

    def _losers(self) -> Iterator[int]:
        drawn = set(filter(self._votes, self._ballots))
        voters = vote.voters_among(self._ballots, drawn) or set(self._ballots)
        outputs = {name for findings in self._ballots.values() for name in findings}
        for output in outputs:
            for ballots in self._comparable(output):
                tally = vote.tally(output, ballots, voters & ballots.keys())
                has_quorum = sum(tally.votes) + len(tally.empty) >= min(vote.FEWEST_VOTERS, len(voters))
                yield from vote.losers([tally] if tally.is_clear and has_quorum else [], len(ballots), True)

    def _comparable(self, output: str) -> list[dict[int, Findings]]:
        """Split the ballots by worker, since each has its own names for all groups but that of an unchanged output."""
        by_worker: defaultdict[str, dict[int, Findings]] = defaultdict(dict)
        for position, findings in self._ballots.items():
            finding = findings.get(output, vote.NOTHING)
            if not finding.is_tentative:
                by_worker[finding.group.partition(GROUP_SEPARATOR)[0]][position] = findings
        unchanged = by_worker.pop(UNCHANGED, {})
        return [ballots | unchanged for ballots in by_worker.values()]
