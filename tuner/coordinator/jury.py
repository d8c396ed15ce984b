"""Judging a search's outputs: which jobs are checked again, which are wrong, and whether the winner is verified."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec import structs

from tunepool.coordinator import vote
from tunepool.coordinator.race import Batch
from tunepool.coordinator.vote import NOTHING, Ballots, Tally
from tunepool.protocol.messages import Notice
from tunepool.protocol.types import (
    ABSENT,
    UNCHANGED,
    UNREADABLE,
    Checking,
    Job,
    OutputCheck,
    OutputChecks,
    SamplingPlan,
)
from tunepool.runtime import cell_runs

HEARING = SamplingPlan(samples=0, at_least=1, seconds=0, checks=1)
# The worker judges the second launch of each job with what it has seen of all the others.
FULL_HEARING = SamplingPlan(samples=0, at_least=2, seconds=0, checks=2)
# All of them miss a config that is wrong on one launch in ten about once in 5,000 searches.
AUDIT = SamplingPlan(samples=0, at_least=20, seconds=2, checks=80)
PROBE = SamplingPlan(samples=0, at_least=1, seconds=0, probes=True)
_NAMED = 4  # configs of each group, in a warning


@dataclass(frozen=True)
class Hearing(Batch):
    """Jobs that are checked on one worker, so that their groups' names can be compared."""

    of_all: bool = False


@dataclass(frozen=True)
class Probe(Batch):
    """The callable that is about to win runs on altered inputs, and the other jobs show what should become of them.

    A sound config may crash or hang on inputs that it was never meant for, so nobody is blamed for that.
    """


def with_unsteadiness(known: OutputChecks, others: OutputChecks) -> OutputChecks:
    """Add to a job's findings where other launches of it have varied. That stands, whatever else is found."""
    merged = dict(known)
    for name, other in others.items():
        if other.varies or not other.deterministic:
            old = known.get(name, NOTHING)
            varies = cell_runs.union(old.varies, other.varies)
            merged[name] = structs.replace(
                old, deterministic=old.deterministic and other.deterministic, varies=varies, difference=other.difference
            )
    return merged


class Jury:
    def __init__(self, checking: Checking | None, job_at: Callable[[int], Job]) -> None:
        self._checking = checking
        self._by_reference = checking is not None and checking.by_reference
        self._job_at = job_at
        self._counted: tuple[Ballots, list[Tally]] = {}, []  # each round asks many things of the same ballots
        self._spokesmen_heard = False
        self._all_heard = False  # only then is a job outvoted: apart, workers' groups differ in name alone

    def _voters(self, ballots: Ballots) -> set[int]:
        return vote.voters_among(ballots, {job for job in ballots if self._job_at(job).votes})

    def _tallies(self, ballots: Ballots) -> list[Tally]:
        if self._checking is None:
            return []
        if ballots is not self._counted[0]:
            self._counted = ballots, vote.count(ballots, self._voters(ballots) or set(ballots))
        return self._counted[1]

    def _votes(self, ballots: Ballots) -> list[Tally]:
        """Return the tallies that a majority decides."""
        return [] if self._by_reference else self._tallies(ballots)

    def hearing(self, ballots: Ballots) -> Hearing | None:
        """While groups differ: first the fastest of each, which mostly shows them to be one; then all."""
        if self._all_heard:
            return None
        everyone = Hearing(tuple(ballots), FULL_HEARING, of_all=True)
        if self._by_reference:
            return everyone if any(map(_has_several_dtypes, self._tallies(ballots))) else None
        if any(
            output_check.is_tentative for output_checks in ballots.values() for output_check in output_checks.values()
        ):
            return everyone if self._checking is not None else None
        split = [tally for tally in self._votes(ballots) if tally.is_split]
        if not split:
            return None
        spokesmen = {group[0] for tally in split for group in tally.groups}
        is_simple = not any(tally.empty for tally in split)
        if is_simple and not self._spokesmen_heard and len(spokesmen) < len(ballots):
            return Hearing(tuple(spokesmen), HEARING)
        return everyone

    def heard(self, hearing: Hearing, ballots: Ballots, found: Ballots) -> dict[int, OutputChecks]:
        """Every job's findings after a hearing. A group goes where its spokesman went."""
        self._spokesmen_heard, self._all_heard = True, hearing.of_all
        moves = {
            (output, old.group): found[job].get(output, NOTHING)
            for job in found
            for output, old in ballots[job].items()
            if old.informative  # on other inputs, those that agreed on nothing much may well differ
        }

        def moved(output: str, old: OutputCheck) -> OutputCheck:
            new = moves.get((output, old.group), old)
            kept = structs.replace(new, deterministic=old.deterministic, difference=old.difference, varies=old.varies)
            return kept if new.deterministic else old

        return {
            job: with_unsteadiness(found[job], old)
            if job in found
            else {name: moved(name, f) for name, f in old.items()}
            for job, old in ballots.items()
        }

    def outvoted(self, ballots: Ballots) -> dict[int, str]:
        """Return the jobs that the others show to be wrong, with the reasons."""
        if not self._by_reference:
            clear = [tally for tally in self._votes(ballots) if tally.is_clear]
            return vote.losers(clear, len(ballots), self._all_heard)
        reasons = {}
        for tally in self._tallies(ballots):
            is_produced = any(output_check.informative for output_check in tally.output_checks.values())
            for job, output_check in tally.output_checks.items():
                if not tally.is_steady(job):
                    reasons[job] = (
                        f"disagrees with the reference on some launches\n{tally.output}: {output_check.difference}"
                    )
                elif output_check.group == ABSENT and is_produced:
                    reasons[job] = f"disagrees with the reference\n{tally.output}: it does not produce it, as others do"
        return reasons

    def eligible(self, ballots: Ballots) -> set[int]:
        """Return the jobs that may win. A narrow majority condemns nobody, and is still the better bet."""
        standing = ballots.keys() - self.outvoted(ballots).keys()
        if self._by_reference:
            return {job for job in standing if not any(map(_is_excused, ballots[job].values()))} or standing
        tallies = self._votes(ballots)
        standing = standing - {job for tally in tallies for job in tally.empty} or standing
        passed_over = vote.losers([tally for tally in tallies if tally.has_majority], len(ballots), True)
        return standing - passed_over.keys() or standing

    def wants_audit(self, ballots: Ballots, winner: int) -> bool:
        """Return whether more launches could show the winner to be wrong."""
        if self._by_reference:
            return bool(ballots[winner])
        return any(tally.has_majority and tally.is_steady(winner) for tally in self._votes(ballots))

    def unverified_reason(self, ballots: Ballots, winner: int) -> str:
        """Return why the winner is not verified. It is empty if it is."""
        if self._checking is None:
            return "checks are off"
        if not self._by_reference and len(ballots) == 1:
            return "no other config ran, to compare it with"
        if not self._by_reference and not self._voters(ballots):
            return "too few of the configs that were drawn at random ran, to vote on it"
        for tally in self._votes(ballots):
            if not tally.is_clear or winner not in tally.groups[0]:
                return f"no clear majority agrees with it on {tally.output}"
            if not tally.is_steady(winner):
                return f"{tally.output} differs from launch to launch"
        for output, output_check in ballots[winner].items():
            if output_check.group == UNREADABLE:
                return f"{output} cannot be compared: {output_check.difference}"
        for output, output_check in (pair for output_checks in ballots.values() for pair in output_checks.items()):
            # Some config changes it, but by less than the tolerance.
            if output_check.group == ballots[winner].get(output, NOTHING).group == UNCHANGED:
                return f"on these inputs, doing nothing to {output} would pass too"
        if not any(output_check.informative for output_check in ballots[winner].values()):
            return "on these inputs, doing nothing or writing zeros would pass too"
        return ""

    def warnings(self, ballots: Ballots) -> list[Notice]:
        """Return what the user should know of the vote. A majority can be wrong, so both sides are named."""
        wrong, notices = self.outvoted(ballots), []
        for tally in self._tallies(ballots):
            if tally.racing:
                cells = f"{cell_runs.size(tally.racing)} cells of {tally.output}, from element {tally.racing[0]} on,"
                notices.append(Notice(f"{cells} differ from launch to launch in most configs, and are not compared"))
        for tally in self._votes(ballots):
            majority = [job for job in tally.groups[0] if tally.is_steady(job)]
            others = [job for job in ballots if job not in majority]
            if not others:
                continue
            if tally.is_clear and all(job in wrong for job in others):
                ending = "The majority is taken to be right. A reference overrules it."
            elif tally.empty:
                ending = "Those that leave it unwritten or all NaN cannot win."
            else:
                ending = "No majority is clear, so none is rejected."
            sides = [
                f"  {len(majority)} agree:",
                *self._named(majority),
                f"  {len(others)} do not:",
                *self._named(others),
            ]
            text = "\n".join([f"configs disagree on {tally.output}", *sides, f"  {ending}"])
            notices.append(Notice(text, output=tally.output))
        return notices

    def _named(self, jobs: list[int]) -> Iterable[str]:
        yield from (f"    {self._job_at(job).label}" for job in jobs[:_NAMED])
        if len(jobs) > _NAMED:
            yield f"    and {len(jobs) - _NAMED} more"


def _is_excused(output_check: OutputCheck) -> bool:
    """Return whether an output agrees with the reference only because racing cells are left out."""
    return bool(output_check.difference) and output_check.group != UNREADABLE


def _has_several_dtypes(tally: Tally) -> bool:
    """Return whether configs that agree with the reference differ in their dtype, which is then their group."""
    return (
        len({output_check.group for output_check in tally.output_checks.values()} - {UNCHANGED, UNREADABLE, ABSENT}) > 1
    )
