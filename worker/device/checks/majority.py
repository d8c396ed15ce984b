"""A worker that has no reference sorts the jobs' outputs into groups that agree, and the coordinator counts them."""

import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import structs

from tunepool.protocol.types import GROUP_SEPARATOR, UNCHANGED, OutputCheck, OutputChecks
from tunepool.worker.device.checks import partial_sums
from tunepool.worker.device.checks.base import LaunchOutputs, OutputChecker, Relaunch, describe_output
from tunepool.worker.device.checks.comparison import Expected, Output, Rules
from tunepool.worker.device.checks.partial_sums import Match, PartialSums, Sizes
from tunepool.worker.device.checks.variation import Variation

_MOST_REPRESENTATIVES = 4  # for each output
_MOST_SMALL_REPRESENTATIVES = 12  # partial sums need one for each tile
_SMALL_BYTES = 16 << 20
_LARGE_BYTES = 64 << 20  # a larger output is not copied just to see where it differs
_ONLY_SOME_LAUNCHES = "only some launches produce it"


@dataclass(eq=False)
class _Representative:
    """A _Representative is one job's output, which stands for all that agree with it cell by cell."""

    expected: Expected
    check: OutputCheck
    sums: PartialSums
    jobs: set[int] = field(default_factory=set)


# This is the representative that an output agrees with, if any, and how the output differs from the largest group.
_Found = tuple[_Representative | None, str]


class _Groups:
    """_Groups holds the representatives of one output."""

    def __init__(self, names: Iterator[str], variation: Variation, sizes: Callable[[int], Sizes]) -> None:
        self.representatives: list[_Representative] = []  # the most agreed with comes first
        self._names = names
        self._variation = variation
        self._sizes = sizes
        # These pairs have the same totals as partial sums. The older one comes first.
        self._matches: dict[tuple[_Representative, _Representative], Match] = {}
        self._joined: dict[_Representative, str] | None = None

    def named(self, group: str) -> _Representative | None:
        return next((each for each in self.representatives if each.check.group == group), None)

    def find(self, job: int, output: Output, rules: Rules, skips_races: bool = True) -> _Found:
        """Return the representative that the output agrees with, if any, and how it differs from the first one."""
        from_largest = ""
        for representative in self.representatives:
            difference = representative.expected.difference(output.values, rules)
            if not difference:
                return representative, from_largest
            from_largest = from_largest or difference
        if not (skips_races and self._variation.is_known(rules.output)):
            return None, from_largest
        for representative in self.representatives:
            if not self._variation.difference(job, representative.expected, output.values, rules):
                return representative, "" if representative is self.representatives[0] else from_largest
        return None, from_largest

    def add(self, output: Output, rules: Rules) -> _Representative:
        """Make the output the representative of a new group. If there are too many, the last one is dropped."""
        most = _MOST_SMALL_REPRESENTATIVES if output.values.nbytes <= _SMALL_BYTES else _MOST_REPRESENTATIVES
        del self.representatives[most - 1 :]
        self._matches = {pair: match for pair, match in self._matches.items() if set(pair) <= set(self.representatives)}
        expected = Expected(output)
        new = _Representative(expected, describe_output(expected, next(self._names), rules), PartialSums(expected))
        if new.check.informative and rules.check.compare is None:
            for old in self.representatives:
                match = old.sums.match(new.sums, rules) if old.check.informative else None
                if match:
                    self._matches[old, new] = match
        # It goes ahead of the other groups of one job, so that the oldest of those is the next to be dropped.
        larger_groups = sum(len(each.jobs) > 1 for each in self.representatives)
        self.representatives.insert(larger_groups, new)
        self._joined = None
        return new

    def enter(self, job: int, representative: _Representative, rules: Rules) -> OutputCheck:
        """Count the job in the representative's group, and return the check of its output."""
        if job not in representative.jobs:
            representative.jobs.add(job)
            self.representatives.sort(key=lambda each: -len(each.jobs))
            self._joined = None
        if not any(representative in pair for pair in self._matches):
            return representative.check
        if self._joined is None:
            self._joined = self._join_partial_sums(rules)
        return structs.replace(representative.check, group=self._joined[representative], is_tentative=True)

    def _join_partial_sums(self, rules: Rules) -> dict[_Representative, str]:
        """Return each representative's group. Those that hold the same sums for different tiles share one."""
        matches = {
            pair: match
            for pair, match in self._matches.items()
            if partial_sums.follows_a_size(match, *map(self._sizes_of, pair))
        }
        misplaced = set(self._misplaced(matches, rules))
        groups = {each: each.check.group for each in self.representatives}
        for pair in matches:
            if misplaced.isdisjoint(pair):
                kept, dropped = sorted(groups[each] for each in pair)
                groups = {each: kept if group == dropped else group for each, group in groups.items()}
        return groups

    def _misplaced(
        self, matches: Mapping[tuple[_Representative, _Representative], Match], rules: Rules
    ) -> Iterator[_Representative]:
        """Yield each representative that differs from another of the same tile, which has as much support."""

        def support(representative: _Representative) -> tuple[int, int]:
            nested_matches = sum(match.is_nested for pair, match in matches.items() if representative in pair)
            return nested_matches, len(representative.jobs)

        for one, other in itertools.permutations({each for pair in matches for each in pair}, 2):
            if one.sums.extents == other.sums.extents and support(one) <= support(other):
                same_tile = partial_sums.have_the_same_tile(self._sizes_of(one), self._sizes_of(other))
                if same_tile or one.sums.is_rearranged(other.sums, rules):
                    yield one

    def _sizes_of(self, representative: _Representative) -> list[Sizes]:
        return [self._sizes(job) for job in representative.jobs]


class MajorityChecker(OutputChecker):
    """A MajorityChecker puts outputs into groups. Its names for the groups mean nothing in another worker."""

    def __init__(self, sizes: Callable[[int], Sizes] = lambda job: {}) -> None:
        """Make a checker. `sizes` gives a job's sizes, and is called only for outputs that may be partial sums."""
        prefix = uuid.uuid4().hex
        self._names = (f"{prefix}{GROUP_SEPARATOR}{number}" for number in itertools.count())
        self._sizes = sizes
        self._groups: dict[str, _Groups] = {}
        self._variation = Variation()
        self._first_groups: dict[int, dict[str, str]] = {}  # the groups of each job's first launch, by output

    def informative_outputs(self) -> dict[str, bool]:
        return {
            name: each.check.fills
            for name, groups in self._groups.items()
            for each in groups.representatives
            if each.check.informative
        }

    def check(self, job: int, produced: LaunchOutputs, rules: Rules, relaunch: Relaunch | None = None) -> OutputChecks:
        outputs = produced.all()
        is_new = self._variation.count(job)
        for name in outputs.keys() - self._groups.keys():
            self._groups[name] = _Groups(self._names, self._variation, self._sizes)
        # Other jobs' races do not excuse a first launch: whether most jobs vary is known only if each is repeated.
        found = {
            name: self._groups[name].find(job, output, rules.of(name), skips_races=not is_new)
            for name, output in outputs.items()
        }

        changes = self._changes_since_first_launch(job, produced, found, rules, relaunch is not None)

        # A first launch that agrees with no group is repeated, to see whether a race is the reason.
        unmatched = {name: outputs[name] for name, (representative, _) in found.items() if representative is None}
        disputed = [name for name in unmatched if self._groups[name].representatives]
        if disputed and relaunch is not None and job not in self._first_groups:
            unmatched = {name: output.kept() for name, output in unmatched.items()}
            self._variation.repeat(job, {name: unmatched[name] for name in disputed}, lambda: relaunch().all(), rules)

        checks = {}
        first_groups = self._first_groups.setdefault(job, {})
        for name, (representative, difference) in found.items():
            groups = self._groups[name]
            if representative is None and self._variation.is_known(name):
                representative, difference = groups.find(job, unmatched[name], rules.of(name))
            if representative is None:
                representative = groups.add(unmatched[name], rules.of(name))
            if not changes.get(name) and (name not in first_groups or groups.named(first_groups[name]) is None):
                first_groups[name] = representative.check.group
            check = structs.replace(groups.enter(job, representative, rules.of(name)), difference=difference)
            # Only after a job's first launch are its outputs sure not to have been overwritten by another.
            if difference and not is_new and not check.is_tentative and outputs[name].values.nbytes <= _LARGE_BYTES:
                writes_more = groups.representatives[0].expected.is_completed_by(outputs[name].values, rules.of(name))
                check = structs.replace(check, writes_more=writes_more)
            checks[name] = self._variation.added_to(check, job, name)
        for name, change in changes.items():
            if change:
                checks[name] = structs.replace(checks.get(name, OutputCheck()), deterministic=False, difference=change)
        return checks

    def _changes_since_first_launch(
        self, job: int, produced: LaunchOutputs, found: Mapping[str, _Found], rules: Rules, tolerates_new_races: bool
    ) -> dict[str, str]:
        """Return how each output differs from the job's first launch, with an empty string for one that does not."""
        if job not in self._first_groups:
            return {}
        outputs = produced.all()
        changes = {}
        for name in (self._first_groups[job].keys() | outputs.keys()) - produced.unseen:
            now, _ = found.get(name, (None, ""))
            changes[name] = self._change(job, outputs.get(name), now, rules.of(name), tolerates_new_races)
        return changes

    def _change(
        self, job: int, output: Output | None, now: _Representative | None, rules: Rules, tolerates_new_races: bool
    ) -> str:
        """Return how an output differs from the job's first launch, except in a few cells, which are recorded."""
        first = self._first_groups[job].get(rules.output, UNCHANGED)
        if output is None:
            return "" if first == UNCHANGED else _ONLY_SOME_LAUNCHES
        if now is not None and now.check.group == first:
            return ""
        if first == UNCHANGED:
            is_unchanged = describe_output(Expected(output), "changed", rules).group == UNCHANGED
            return "" if is_unchanged else _ONLY_SOME_LAUNCHES
        representative = self._groups[rules.output].named(first)
        if representative is None:
            return ""  # the group of the first launch has been dropped to make room for others
        expected = representative.expected
        difference = self._variation.difference(job, expected, output.values, rules)
        if difference and tolerates_new_races and self._variation.note(job, expected, output.values, rules, difference):
            return ""
        return difference
