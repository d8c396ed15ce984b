"""The vote on outputs finds the configs that compute something else than most do.

Workers sort each output into *groups* of jobs that agree, and this module counts them. Outputs never leave a worker, so
each worker has names of its own for the groups, and jobs of different workers are compared by a `CrossCheck` on one.

`tally` and `losers` are the one rule. `MajorityVote` applies it in the coordinator at the end of a search, and
`ProvisionalVote` in the client as results come in.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from msgspec import structs

from tunepool.coordinator.race import Batch
from tunepool.protocol.messages import Notice
from tunepool.protocol.types import (
    ABSENT,
    GROUP_SEPARATOR,
    UNCHANGED,
    UNREADABLE,
    Checking,
    Job,
    Outcome,
    OutputCheck,
    OutputChecks,
    Runs,
    SamplingPlan,
    Status,
)
from tunepool.runtime import cell_runs
from tunepool.runtime.output_names import is_surroundings

CHECK_ONCE = SamplingPlan(samples=0, at_least=1, seconds=0, checks=1)
# The worker judges the second launch of each job with what it has seen of all the others.
CHECK_TWICE = SamplingPlan(samples=0, at_least=2, seconds=0, checks=2)
# A config that is wrong on one launch in ten passes all of these about once in 5,000 searches.
WINNER_CHECKS = SamplingPlan(samples=0, at_least=20, seconds=2, checks=80)

_MIN_VOTERS = 3
_NAMED_PER_SIDE = 4  # how many configs of each side a warning names
_UNTOUCHED = OutputCheck()  # stands for an output that a job has no check of
_ALL_NAN = "this config makes nothing but NaNs of finite inputs"
_UNWRITTEN = "they change it, and this config does not"

# The checks of each job that has not failed, by its index, with the fastest job first.
OutputGroups = Mapping[int, OutputChecks]


@dataclass(frozen=True)
class Tally:
    """A Tally is the count of the vote on one output."""

    output: str
    checks: dict[int, OutputCheck]  # of this output, by job
    groups: list[list[int]]  # the one with the most votes comes first
    votes: list[int]  # of each group
    # These jobs have nothing to show where another has a real output, for the reasons given. They are in no group.
    empty: dict[int, str]
    unused: set[int]  # those of them that have other outputs, so that this one may be scratch
    racy_cells: Runs  # these differ from launch to launch in most configs, and are left out

    @property
    def has_majority(self) -> bool:
        """Return whether the largest group has more than half of the votes, and more than one."""
        return self.votes[0] > max(1, sum(self.votes) / 2)

    @property
    def is_clear(self) -> bool:
        """Return whether there is a majority with at least twice the votes of any other group."""
        return self.has_majority and all(self.votes[0] >= 2 * votes for votes in self.votes[1:])

    @property
    def is_split(self) -> bool:
        """Return whether any job is outside the largest group."""
        return len(self.groups) > 1 or bool(self.empty)

    def is_deterministic(self, job: int) -> bool:
        """Return whether the job's launches agree with each other, in all but the racy cells."""
        check = self.checks[job]
        varies_elsewhere = bool(check.varies) and cell_runs.union(check.varies, self.racy_cells) != self.racy_cells
        return check.deterministic and not varies_elsewhere

    def minority(self) -> dict[int, str]:
        """Return the jobs outside the largest group, with the reasons."""
        differences = {job: self._difference(job) for group in self.groups[1:] for job in group}
        may_be_scratch = self.votes[0] < 2 * len(self.unused)
        for job, reason in self.empty.items():
            if not (may_be_scratch and job in self.unused):
                differences[job] = reason
        verdict = f"disagrees with {self._majority}"
        return {job: f"{verdict}: {how}" if how else verdict for job, how in differences.items()}

    def nondeterministic(self) -> dict[int, str]:
        """Return the jobs of the largest group that agree with it on only some launches, with the reasons."""
        return {
            job: f"disagrees on some launches with {self._majority}: {self.checks[job].difference}"
            for job in self.groups[0]
            if not self.is_deterministic(job)
        }

    def _difference(self, job: int) -> str:
        """Return how a job's output differs from the largest group's."""
        if self.checks[job].group == UNCHANGED:
            return _UNWRITTEN
        if self.checks[self.groups[0][0]].group == UNCHANGED:
            return "this config changes it, and they do not"
        return self.checks[job].difference

    @property
    def _majority(self) -> str:
        return f"a majority of {self.votes[0]} of {sum(self.votes) + len(self.empty)} configs on {self.output}"


def outputs_in(results: OutputGroups) -> list[str]:
    """Return the names of the outputs that any job has a check of, in the order in which they first appear."""
    return list(dict.fromkeys(output for checks in results.values() for output in checks))


def voters_among(results: OutputGroups, drawn: Collection[int]) -> set[int]:
    """Return the jobs that vote. There are none if too few of those `drawn` have run to speak for the others."""
    voters = {job for job in results if job in drawn}
    return voters if len(voters) >= min(_MIN_VOTERS, len(results)) else set()


def tally(output: str, results: OutputGroups, voters: set[int]) -> Tally:
    """Count the vote on one output."""
    checks = {job: job_checks.get(output, _UNTOUCHED) for job, job_checks in results.items()}
    empty, unused = _empty_on(output, results)
    by_name = defaultdict(list)
    for job, check in checks.items():
        if job not in empty:
            by_name[check.group].append(job)
    groups = sorted(by_name.values(), key=lambda group: len(voters.intersection(group)), reverse=True)
    votes = [len(voters.intersection(group)) for group in groups]
    racy_cells = cell_runs.racy_cells((checks[job].varies for job in voters), len(voters))
    return Tally(output, checks, groups, votes, empty, unused, racy_cells)


def disputes(results: OutputGroups) -> dict[str, list[list[int]]]:
    """Return the sides of each output on which these jobs disagree, by the output's name."""
    found = {}
    for output in sorted(outputs_in(results)):
        counted = tally(output, results, set(results))
        sides = [side for side in (*counted.groups, list(counted.empty)) if side]
        if len(sides) > 1:
            found[output] = sides
    return found


def _empty_on(output: str, results: OutputGroups) -> tuple[dict[int, str], set[int]]:
    """Return the jobs that must neither beat nor outvote one with a real output, and those with other outputs."""
    real = [checks[output] for checks in results.values() if checks.get(output, _UNTOUCHED).informative]
    if not real or is_surroundings(output):
        return {}, set()
    all_nan = {job: _ALL_NAN for job, checks in results.items() if checks.get(output, _UNTOUCHED).is_nan}
    absent = [job for job, checks in results.items() if output not in checks]
    idle = {job for job in absent if not any(map(_shows_work, results[job].values()))}
    # An argument with other contents may be an input, which a few configs spoil.
    unused = set(absent) - idle if any(check.fills for check in real) else set()
    return all_nan | dict.fromkeys(idle | unused, _UNWRITTEN), unused


def _shows_work(check: OutputCheck) -> bool:
    return check.informative or check.group in (UNCHANGED, UNREADABLE)


def losers(tallies: list[Tally], job_count: int, minority_loses: bool = True) -> dict[int, str]:
    """Return the jobs that lose by these tallies, with the reasons. They are never all of the jobs."""
    minority: dict[int, str] = {}
    nondeterministic: dict[int, str] = {}
    for counted in tallies:
        if minority_loses:
            minority |= counted.minority()
        nondeterministic |= counted.nondeterministic()
    for reasons in (nondeterministic | minority, minority):
        if len(reasons) < job_count:
            return reasons
    return {}


def with_variation(known: OutputChecks, others: OutputChecks) -> OutputChecks:
    """Return a job's `known` checks, with the variation that its other launches have shown. None is ever removed."""
    merged = dict(known)
    for output, other in others.items():
        if other.differs_between_launches:
            old = known.get(output, _UNTOUCHED)
            merged[output] = structs.replace(
                old,
                deterministic=old.deterministic and other.deterministic,
                varies=cell_runs.union(old.varies, other.varies),
                difference=other.difference,
            )
    return merged


@dataclass(frozen=True)
class CrossCheck(Batch):
    """A CrossCheck is a batch of jobs that are checked on one worker, so that their groups' names can be compared."""

    of_all: bool = False  # False if it holds only the fastest job of each group, as its representative


class MajorityVote:
    """A MajorityVote judges one search's outputs.

    It decides which jobs are checked again, which are wrong, and whether the winner is verified. If the search has a
    reference, the workers have rejected the jobs that differ from it, and no majority decides anything. The tallies
    then serve only to find the jobs that are right on some launches alone, or that leave an output out.
    """

    def __init__(self, checking: Checking | None, job_at: Callable[[int], Job]) -> None:
        self._checking = checking
        self._by_reference = checking is not None and checking.by_reference
        self._job_at = job_at
        self._last_cross_check: CrossCheck | None = None
        # Each round asks many things of the same results, so the last count is kept.
        self._counted: OutputGroups = {}
        self._counted_tallies: list[Tally] = []

    @property
    def _all_cross_checked(self) -> bool:
        """Return whether one worker has named every job's groups. Until then, two groups may differ in name alone."""
        return self._last_cross_check is not None and self._last_cross_check.of_all

    def _voters(self, results: OutputGroups) -> set[int]:
        return voters_among(results, drawn={job for job in results if self._job_at(job).votes})

    def _tallies(self, results: OutputGroups) -> list[Tally]:
        """Return the tally of every output."""
        if self._checking is None:
            return []
        if results is not self._counted:
            voters = self._voters(results) or set(results)
            self._counted = results
            self._counted_tallies = [tally(output, results, voters) for output in outputs_in(results)]
        return self._counted_tallies

    def _majority_tallies(self, results: OutputGroups) -> list[Tally]:
        """Return the tallies that a majority decides."""
        return [] if self._by_reference else self._tallies(results)

    def next_cross_check(self, results: OutputGroups) -> CrossCheck | None:
        """Return the jobs to check on one worker, or None if the vote can be taken.

        While groups differ, the fastest job of each is checked first, which mostly shows them to be one. Then all are.
        """
        if self._checking is None or self._all_cross_checked:
            return None
        of_all = CrossCheck(tuple(results), CHECK_TWICE, of_all=True)
        if self._by_reference:
            return of_all if any(map(_has_several_dtypes, self._tallies(results))) else None
        if any(check.is_tentative for checks in results.values() for check in checks.values()):
            return of_all
        split = [counted for counted in self._tallies(results) if counted.is_split]
        if not split:
            return None
        representatives = {group[0] for counted in split for group in counted.groups}
        all_are_grouped = not any(counted.empty for counted in split)
        if all_are_grouped and self._last_cross_check is None and len(representatives) < len(results):
            return CrossCheck(tuple(representatives), CHECK_ONCE)
        return of_all

    def forget_cross_checks(self) -> None:
        """Begin the cross-checks again, since a job has come that they did not cover."""
        self._last_cross_check = None

    def apply_cross_check(
        self, cross_check: CrossCheck, results: OutputGroups, found: OutputGroups
    ) -> dict[int, OutputChecks]:
        """Return every job's checks, given what a cross-check has found. A group goes where its representative went."""
        self._last_cross_check = cross_check
        moves = {
            (output, old.group): found[job].get(output, _UNTOUCHED)
            for job in found
            for output, old in results[job].items()
            if old.informative  # on other inputs, those that agreed on nothing much may well differ
        }

        def moved(output: str, old: OutputCheck) -> OutputCheck:
            new = moves.get((output, old.group), old)
            if not new.deterministic:
                return old
            return structs.replace(new, deterministic=old.deterministic, difference=old.difference, varies=old.varies)

        revised = {}
        for job, checks in results.items():
            if job in found:
                revised[job] = with_variation(found[job], checks)
            else:
                revised[job] = {output: moved(output, check) for output, check in checks.items()}
        return revised

    def outvoted(self, results: OutputGroups) -> dict[int, str]:
        """Return the jobs that the others show to be wrong, with the reasons."""
        if not self._by_reference:
            clear = [counted for counted in self._tallies(results) if counted.is_clear]
            return losers(clear, len(results), minority_loses=self._all_cross_checked)
        reasons = {}
        for counted in self._tallies(results):
            output = counted.output
            is_produced = any(check.informative for check in counted.checks.values())
            for job, check in counted.checks.items():
                if not counted.is_deterministic(job):
                    reasons[job] = f"disagrees with the reference on some launches\n{output}: {check.difference}"
                elif check.group == ABSENT and is_produced:
                    reasons[job] = f"disagrees with the reference\n{output}: it does not produce it, as others do"
        return reasons

    def faults_in_an_audit(self, results: OutputGroups) -> dict[int, str]:
        """Return the jobs whose outputs vary anywhere, and those that any majority of the others disagrees with."""
        reasons = {
            job: f"{output} differs from launch to launch: {check.difference}"
            for job, checks in results.items()
            for output, check in checks.items()
            if check.differs_between_launches
        }
        steady = {job: checks for job, checks in results.items() if job not in reasons}
        if self._by_reference:
            return self.outvoted(steady) | reasons
        decided = [counted for counted in self._tallies(steady) if counted.has_majority]
        outvoted = losers(decided, len(steady), minority_loses=self._all_cross_checked)
        # If a grid is rounded down, most configs leave out a tail, and the few that write it are the right ones.
        return {job: reason for job, reason in outvoted.items() if not _only_writes_more(steady[job])} | reasons

    def eligible(self, results: OutputGroups) -> set[int]:
        """Return the jobs that may win. A narrow majority rejects no job, but its members are still the better bet."""
        jobs = results.keys() - self.outvoted(results).keys()
        if self._by_reference:
            fully_compared = {job for job in jobs if not any(map(_passes_on_racy_cells, results[job].values()))}
            return fully_compared or jobs
        tallies = self._tallies(results)
        empty = {job for counted in tallies for job in counted.empty}
        jobs = (jobs - empty) or jobs
        passed_over = losers([counted for counted in tallies if counted.has_majority], len(results))
        return (jobs - passed_over.keys()) or jobs

    def wants_winner_checks(self, results: OutputGroups, winner: int) -> bool:
        """Return whether more launches could show the winner to be wrong."""
        if self._by_reference:
            return bool(results[winner])
        return any(counted.has_majority and counted.is_deterministic(winner) for counted in self._tallies(results))

    def others_that_change_nothing(self, results: OutputGroups, winner: int) -> set[int]:
        """Return the jobs that, like the winner, leave all arguments as they were. None are given if too few do."""
        unchanged = {job for job, checks in results.items() if all(each.group == UNCHANGED for each in checks.values())}
        enough = _MIN_VOTERS - 1 if self._by_reference else _MIN_VOTERS
        if self._checking is None or winner not in unchanged or len(unchanged) < enough:
            return set()
        return unchanged - {winner}

    def stands_without(self, results: OutputGroups, winner: int, absent: int) -> bool:
        """Return whether the winner is verified, and so many more jobs could not make a majority against it."""
        if self._checking is None:
            return True
        if self.unverified_reason(results, winner):
            return False
        # A later search must come to the same answer, and it finds the outvoted jobs stored as failures.
        outvoted = self.outvoted(results).keys()
        return all(
            len(set(counted.groups[0]) - outvoted) >= sum(counted.votes[1:]) + absent
            for counted in self._majority_tallies(results)
        )

    def unverified_reason(self, results: OutputGroups, winner: int) -> str:
        """Return why the winner is not verified, or an empty string if it is."""
        if self._checking is None:
            return "checks are off"
        if self._job_at(winner).is_reference:
            return ""
        if not self._by_reference and len(results) == 1:
            return "no other config ran, to compare it with"
        if not self._by_reference and not self._voters(results):
            return "too few of the configs that were drawn at random ran, to vote on it"
        for counted in self._majority_tallies(results):
            if not counted.is_clear or winner not in counted.groups[0]:
                return f"no clear majority agrees with it on {counted.output}"
            if not counted.is_deterministic(winner):
                return f"{counted.output} differs from launch to launch"
        own = results[winner]
        for output, check in own.items():
            if check.group == UNREADABLE:
                return f"{output} cannot be compared: {check.difference}"
        for checks in results.values():
            for output, check in checks.items():
                # Some config changes it, but by less than the tolerance.
                if check.group == UNCHANGED and own.get(output, _UNTOUCHED).group == UNCHANGED:
                    return f"on these inputs, doing nothing to {output} would pass too"
        if not any(check.informative for check in own.values()):
            return "on these inputs, doing nothing or writing zeros would pass too"
        return ""

    def warnings(self, results: OutputGroups) -> list[Notice]:
        """Return what the user should know of the vote. A majority can be wrong, so both sides are named."""
        notices = []
        for counted in self._tallies(results):
            racy = counted.racy_cells
            if racy:
                cells = f"{cell_runs.size(racy)} cells of {counted.output}, from element {racy[0]} on,"
                notices.append(Notice(f"{cells} differ from launch to launch in most configs, and are not compared"))
        wrong = self.outvoted(results)
        for counted in self._majority_tallies(results):
            majority = [job for job in counted.groups[0] if counted.is_deterministic(job)]
            others = [job for job in results if job not in majority]
            if not others:
                continue
            if counted.is_clear and all(job in wrong for job in others):
                ending = "The majority is taken to be right. A reference overrules it."
            elif counted.empty:
                ending = "Those that leave it unwritten or all NaN cannot win."
            else:
                ending = "No majority is clear, so none is rejected."
            lines = [
                f"configs disagree on {counted.output}",
                f"  {len(majority)} agree:",
                *self._label_lines(majority),
                f"  {len(others)} do not:",
                *self._label_lines(others),
                f"  {ending}",
            ]
            notices.append(Notice("\n".join(lines), output=counted.output))
        return notices

    def _label_lines(self, jobs: list[int]) -> list[str]:
        lines = [f"    {self._job_at(job).label}" for job in jobs[:_NAMED_PER_SIDE]]
        if len(jobs) > _NAMED_PER_SIDE:
            lines.append(f"    and {len(jobs) - _NAMED_PER_SIDE} more")
        return lines


def _only_writes_more(checks: OutputChecks) -> bool:
    """Return whether a job differs from the majority only by writing more of the elements of its arguments."""
    differing = {output: check for output, check in checks.items() if check.difference}
    return bool(differing) and all(
        check.writes_more and not is_surroundings(output) for output, check in differing.items()
    )


def _passes_on_racy_cells(check: OutputCheck) -> bool:
    """Return whether an output agrees with the reference only because racy cells are left out."""
    return bool(check.difference) and check.group != UNREADABLE


def _has_several_dtypes(counted: Tally) -> bool:
    """Return whether configs that agree with the reference differ in their dtype, which is then their group."""
    groups = {check.group for check in counted.checks.values()}
    return len(groups - {UNCHANGED, UNREADABLE, ABSENT}) > 1


class ProvisionalVote:
    """A ProvisionalVote applies the final vote's rule, with its voters, to the results so far.

    Without it, a strategy would spend its budget around a config that is fast because it skips work.
    """

    def __init__(self, is_voter: Callable[[int], bool]) -> None:
        self.losers: set[int] = set()
        self._is_voter = is_voter
        self._results: dict[int, OutputChecks] = {}

    def add(self, position: int, outcome: Outcome) -> set[int]:
        """Count one config's outcome. Return the configs that have joined or left the losers because of it."""
        if outcome.status is Status.OK:
            self._results[position] = outcome.output_checks
        else:
            self._results.pop(position, None)
        before = self.losers
        self.losers = set(self._find_losers())
        return before ^ self.losers

    def _find_losers(self) -> Iterator[int]:
        drawn = set(filter(self._is_voter, self._results))
        voters = voters_among(self._results, drawn) or set(self._results)
        for output in outputs_in(self._results):
            for results in self._comparable(output):
                counted = tally(output, results, voters & results.keys())
                has_quorum = sum(counted.votes) + len(counted.empty) >= min(_MIN_VOTERS, len(voters))
                if counted.is_clear and has_quorum:
                    yield from losers([counted], len(results))

    def _comparable(self, output: str) -> list[dict[int, OutputChecks]]:
        """Split the results by worker, since each has its own names for all groups but that of an unchanged output."""
        by_worker: defaultdict[str, dict[int, OutputChecks]] = defaultdict(dict)
        for position, checks in self._results.items():
            check = checks.get(output, _UNTOUCHED)
            if not check.is_tentative:
                worker = check.group.partition(GROUP_SEPARATOR)[0]
                by_worker[worker][position] = checks
        unchanged = by_worker.pop(UNCHANGED, {})
        return [results | unchanged for results in by_worker.values()]
