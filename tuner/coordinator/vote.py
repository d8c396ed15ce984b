"""The rule of the vote on outputs. The coordinator applies it at the end of a search, and a client as results come."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from tunepool.protocol.types import (
    GROUP_SEPARATOR,
    UNCHANGED,
    UNREADABLE,
    Outcome,
    OutputCheck,
    OutputChecks,
    Runs,
    Status,
)
from tunepool.runtime import cell_runs
from tunepool.runtime.output_names import is_surroundings

NOTHING = OutputCheck()
FEWEST_VOTERS = 3
_ALL_NAN = "this config makes nothing but NaNs of finite inputs"
_UNWRITTEN = "they change it, and this config does not"

Ballots = Mapping[int, OutputChecks]  # of the jobs that have not failed, fastest first


@dataclass(frozen=True)
class Tally:
    """The groups of one output, the one with most votes first."""

    output: str
    output_checks: dict[int, OutputCheck]
    groups: list[list[int]]
    votes: list[int]  # of each group
    # The jobs that have nothing to show where another has a real output, with the reasons. They are in no group.
    empty: dict[int, str]
    unused: set[int]  # those of them that have other outputs, so that this one may be scratch
    racing: Runs  # the cells that are left out

    @property
    def has_majority(self) -> bool:
        return self.votes[0] > max(1, sum(self.votes) / 2)

    @property
    def is_clear(self) -> bool:
        return self.has_majority and all(self.votes[0] >= 2 * votes for votes in self.votes[1:])

    @property
    def is_split(self) -> bool:
        return len(self.groups) > 1 or bool(self.empty)

    def is_steady(self, job: int) -> bool:
        output_check = self.output_checks[job]
        return output_check.deterministic and cell_runs.union(output_check.varies, self.racing) == self.racing

    def dissenters(self) -> dict[int, str]:
        """Return the jobs outside the largest group, with the reasons."""
        reasons = {}
        for job in (job for group in self.groups[1:] for job in group):
            reasons[job] = self.output_checks[job].difference
            if self.output_checks[job].group == UNCHANGED:
                reasons[job] = _UNWRITTEN
            elif self.output_checks[self.groups[0][0]].group == UNCHANGED:
                reasons[job] = "this config changes it, and they do not"
        may_be_scratch = self.votes[0] < 2 * len(self.unused)
        reasons |= {job: why for job, why in self.empty.items() if not (may_be_scratch and job in self.unused)}
        return {job: f"disagrees with {self._majority}" + (f": {how}" if how else "") for job, how in reasons.items()}

    def unsteady(self) -> dict[int, str]:
        return {
            job: f"disagrees on some launches with {self._majority}: {self.output_checks[job].difference}"
            for job in self.groups[0]
            if not self.is_steady(job)
        }

    @property
    def _majority(self) -> str:
        return f"a majority of {self.votes[0]} of {sum(self.votes) + len(self.empty)} configs on {self.output}"


def voters_among(ballots: Ballots, drawn: Collection[int]) -> set[int]:
    """Return the jobs that vote. There are none if too few of those `drawn` have run to speak for the others."""
    voters = {job for job in ballots if job in drawn}
    return voters if len(voters) >= min(FEWEST_VOTERS, len(ballots)) else set()


def count(ballots: Ballots, voters: set[int]) -> list[Tally]:
    outputs = dict.fromkeys(name for output_checks in ballots.values() for name in output_checks)
    return [tally(output, ballots, voters) for output in outputs]


def tally(output: str, ballots: Ballots, voters: set[int]) -> Tally:
    output_checks = {job: each.get(output, NOTHING) for job, each in ballots.items()}
    empty, unused = _empty_on(output, ballots)
    groups = defaultdict(list)
    for job, output_check in output_checks.items():
        if job not in empty:
            groups[output_check.group].append(job)
    ranked = sorted(groups.values(), key=lambda group: len(voters.intersection(group)), reverse=True)
    votes = [len(voters.intersection(group)) for group in ranked]
    racing = cell_runs.racing((output_checks[job].varies for job in voters), len(voters))
    return Tally(output, output_checks, ranked, votes, empty, unused, racing)


def _empty_on(output: str, ballots: Ballots) -> tuple[dict[int, str], set[int]]:
    """Return the jobs that must neither beat nor outvote one with a real output, and those with other outputs."""
    real = [each[output] for each in ballots.values() if each.get(output, NOTHING).informative]
    if not real or is_surroundings(output):
        return {}, set()
    empty = {job: _ALL_NAN for job, each in ballots.items() if each.get(output, NOTHING).is_nan}
    absent = [job for job, each in ballots.items() if output not in each]
    idle = {job for job in absent if not any(map(_shows_work, ballots[job].values()))}
    # An argument with other contents may be an input, which a few configs spoil.
    unused = set(absent) - idle if any(output_check.fills for output_check in real) else set()
    return empty | dict.fromkeys(idle | unused, _UNWRITTEN), unused


def _shows_work(output_check: OutputCheck) -> bool:
    return output_check.informative or output_check.group in (UNCHANGED, UNREADABLE)


def losers(tallies: list[Tally], jobs: int, dissent_counts: bool) -> dict[int, str]:
    """Return the jobs that lose by these tallies, with the reasons. They are never all of the jobs."""
    dissenters = {job: why for each in tallies if dissent_counts for job, why in each.dissenters().items()}
    unsteady = {job: why for each in tallies for job, why in each.unsteady().items()}
    return next((each for each in (unsteady | dissenters, dissenters) if len(each) < jobs), {})


class ProvisionalVote:
    """A provisional vote applies the final vote's rule, with its voters, to the results so far.

    Without it a strategy would spend its budget around a config that is fast because it skips work.
    """

    def __init__(self, is_voter: Callable[[int], bool]) -> None:
        self.losers: set[int] = set()
        self._is_voter = is_voter
        self._ballots: dict[int, OutputChecks] = {}

    def add(self, position: int, outcome: Outcome) -> set[int]:
        """Count one config's outcome. Return the configs that have joined or left the losers because of it."""
        if outcome.status is Status.OK:
            self._ballots[position] = outcome.output_checks
        else:
            self._ballots.pop(position, None)
        before = self.losers
        self.losers = set(self._count())
        return before ^ self.losers

    def _count(self) -> Iterator[int]:
        drawn = set(filter(self._is_voter, self._ballots))
        voters = voters_among(self._ballots, drawn) or set(self._ballots)
        outputs = {name for output_checks in self._ballots.values() for name in output_checks}
        for output in outputs:
            for ballots in self._comparable(output):
                counted = tally(output, ballots, voters & ballots.keys())
                has_quorum = sum(counted.votes) + len(counted.empty) >= min(FEWEST_VOTERS, len(voters))
                yield from losers([counted] if counted.is_clear and has_quorum else [], len(ballots), True)

    def _comparable(self, output: str) -> list[dict[int, OutputChecks]]:
        """Split the ballots by worker, since each has its own names for all groups but that of an unchanged output."""
        by_worker: defaultdict[str, dict[int, OutputChecks]] = defaultdict(dict)
        for position, output_checks in self._ballots.items():
            output_check = output_checks.get(output, NOTHING)
            if not output_check.is_tentative:
                by_worker[output_check.group.partition(GROUP_SEPARATOR)[0]][position] = output_checks
        unchanged = by_worker.pop(UNCHANGED, {})
        return [ballots | unchanged for ballots in by_worker.values()]
