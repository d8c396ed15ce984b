"""Sorting each output of each job into groups that agree, for the coordinator's vote."""

import itertools
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import structs

from tunepool.protocol.types import GROUP_SEPARATOR, UNCHANGED, OutputCheck, OutputChecks
from tunepool.worker.device import partial_sums
from tunepool.worker.device.comparison import Expected, Output, Rules
from tunepool.worker.device.partial_sums import Match, Partials, Sizes
from tunepool.worker.device.produced import Again, Produced, finding_of
from tunepool.worker.device.variation import Variation

_MOST_EXEMPLARS = 4  # of each output
_MOST_SMALL_EXEMPLARS, _SMALL_BYTES = 12, 16 << 20  # partial sums need one for each tile


@dataclass(eq=False)
class _Exemplar:
    """One job's output, which stands for all that agree with it cell by cell."""

    expected: Expected
    output_check: OutputCheck
    partials: Partials
    jobs: set[int] = field(default_factory=set)


class _Groups:
    """The exemplars of one output."""

    def __init__(self, names: Iterator[str], variation: Variation, sizes: Mapping[int, Sizes]) -> None:
        self.exemplars: list[_Exemplar] = []  # the most agreed with comes first
        self._names, self._variation, self._sizes = names, variation, sizes
        self._matches: dict[tuple[_Exemplar, _Exemplar], Match] = {}  # those with the same totals, the older first
        self._joined: dict[_Exemplar, str] | None = None

    def named(self, group: str) -> _Exemplar | None:
        return next((each for each in self.exemplars if each.output_check.group == group), None)

    def find(self, job: int, output: Output, rules: Rules, skips_races: bool = True) -> tuple[_Exemplar | None, str]:
        """Return the exemplar that the output agrees with, if any, and how it differs from the first one."""
        from_largest = ""
        for exemplar in self.exemplars:
            if not (difference := exemplar.expected.difference(output.values, rules)):
                return exemplar, from_largest
            from_largest = from_largest or difference
        for exemplar in self.exemplars if skips_races and self._variation.is_known(rules.output) else ():
            if not self._variation.difference(job, exemplar.expected, output.values, rules):
                return exemplar, "" if exemplar is self.exemplars[0] else from_largest
        return None, from_largest

    def add(self, output: Output, rules: Rules) -> _Exemplar:
        del self.exemplars[(_MOST_SMALL_EXEMPLARS if output.values.nbytes <= _SMALL_BYTES else _MOST_EXEMPLARS) - 1 :]
        self._matches = {pair: match for pair, match in self._matches.items() if set(pair) <= set(self.exemplars)}
        expected = Expected(output)
        new = _Exemplar(expected, finding_of(expected, next(self._names), rules), Partials(expected))
        for old in self.exemplars if new.output_check.informative and rules.check.compare is None else ():
            if old.output_check.informative and (match := old.partials.match(new.partials, rules)):
                self._matches[old, new] = match
        self.exemplars.insert(sum(len(each.jobs) > 1 for each in self.exemplars), new)  # the oldest loner goes next
        self._joined = None
        return new

    def enter(self, job: int, exemplar: _Exemplar, rules: Rules) -> OutputCheck:
        if job not in exemplar.jobs:
            exemplar.jobs.add(job)
            self.exemplars.sort(key=lambda each: -len(each.jobs))
            self._joined = None
        if not any(exemplar in pair for pair in self._matches):
            return exemplar.output_check
        if self._joined is None:
            self._joined = self._join_partial_sums(rules)
        return structs.replace(exemplar.output_check, group=self._joined[exemplar], is_tentative=True)

    def _join_partial_sums(self, rules: Rules) -> dict[_Exemplar, str]:
        """Return each exemplar's group. Those that hold the same sums for different tiles share one."""
        matches = {
            pair: match
            for pair, match in self._matches.items()
            if partial_sums.follows_a_size(match, *map(self._sizes_of, pair))
        }
        misplaced = set(self._misplaced(matches, rules))
        groups = {each: each.output_check.group for each in self.exemplars}
        for pair in matches:
            if misplaced.isdisjoint(pair):
                kept, dropped = sorted(groups[each] for each in pair)
                groups = {each: kept if group == dropped else group for each, group in groups.items()}
        return groups

    def _misplaced(self, matches: Mapping[tuple[_Exemplar, _Exemplar], Match], rules: Rules) -> Iterator[_Exemplar]:
        """Give those that differ from another of the same tile, which has at least as much in its favour."""

        def merit(exemplar: _Exemplar) -> tuple[int, int]:
            return sum(match.is_nested for pair, match in matches.items() if exemplar in pair), len(exemplar.jobs)

        for one, rival in itertools.permutations({each for pair in matches for each in pair}, 2):
            if one.partials.extents == rival.partials.extents and merit(one) <= merit(rival):
                same_tile = partial_sums.have_the_same_tile(self._sizes_of(one), self._sizes_of(rival))
                if same_tile or one.partials.is_rearranged(rival.partials, rules):
                    yield one

    def _sizes_of(self, exemplar: _Exemplar) -> list[Sizes]:
        return [self._sizes.get(job, {}) for job in exemplar.jobs]


class Grouping:
    """Judges without a reference. Its names for the groups mean nothing in another worker."""

    def __init__(self, sizes: Mapping[int, Sizes] | None = None) -> None:
        own = uuid.uuid4().hex
        self._names = (f"{own}{GROUP_SEPARATOR}{number}" for number in itertools.count())
        self._sizes = {} if sizes is None else sizes
        self._groups: dict[str, _Groups] = {}
        self._variation = Variation()
        self._first_groups: dict[int, dict[str, str]] = {}  # of each job's first launch, cell by cell

    def real_outputs(self) -> dict[str, bool]:
        """Return the outputs that some job has written real values to, and whether their memory was blank before."""
        output_checks = (
            (name, each.output_check) for name, groups in self._groups.items() for each in groups.exemplars
        )
        return {name: output_check.fills for name, output_check in output_checks if output_check.informative}

    def judge(self, job: int, produced: Produced, rules: Rules, again: Again | None = None) -> OutputChecks:
        """Put each output into a group. Cells that vary are newly excused only if `again` is given."""
        outputs = produced.all()
        # The others' races do not excuse a first launch: whether most jobs vary is known only if each is repeated.
        is_new = self._variation.count(job)
        for name in outputs.keys() - self._groups.keys():
            self._groups[name] = _Groups(self._names, self._variation, self._sizes)
        found = {
            name: self._groups[name].find(job, output, rules.of(name), not is_new) for name, output in outputs.items()
        }
        unsteady: dict[str, str] = {}
        if job in self._first_groups:
            for name in (self._first_groups[job].keys() | outputs.keys()) - produced.unseen:
                exemplar = found[name][0] if name in found else None
                unsteady[name] = self._change(job, outputs.get(name), exemplar, rules.of(name), again is not None)
        strangers = {name: outputs[name] for name, (exemplar, _) in found.items() if exemplar is None}
        disputed = [name for name in strangers if self._groups[name].exemplars]
        if disputed and again is not None and job not in self._first_groups:
            strangers = {name: output.kept() for name, output in strangers.items()}
            self._variation.repeat(job, {name: strangers[name] for name in disputed}, lambda: again().all(), rules)
        output_checks, first_groups = {}, self._first_groups.setdefault(job, {})
        for name, (exemplar, difference) in found.items():
            groups = self._groups[name]
            if exemplar is None and self._variation.is_known(name):
                exemplar, difference = groups.find(job, strangers[name], rules.of(name))
            exemplar = exemplar or groups.add(strangers[name], rules.of(name))
            if not unsteady.get(name) and (name not in first_groups or groups.named(first_groups[name]) is None):
                first_groups[name] = exemplar.output_check.group
            output_check = structs.replace(groups.enter(job, exemplar, rules.of(name)), difference=difference)
            output_checks[name] = self._variation.added_to(output_check, job, name)
        for name, difference in unsteady.items():
            if difference:
                output_checks[name] = structs.replace(
                    output_checks.get(name, OutputCheck()), deterministic=False, difference=difference
                )
        return output_checks

    def _change(self, job: int, output: Output | None, now: _Exemplar | None, rules: Rules, excuses: bool) -> str:
        """Return how an output differs from the job's first launch, but for a few cells, which are recorded."""
        first = self._first_groups[job].get(rules.output, UNCHANGED)
        if first == (UNCHANGED if output is None else now and now.output_check.group):
            return ""
        if output is not None and first == UNCHANGED:
            is_unchanged = finding_of(Expected(output), "changed", rules).group == UNCHANGED
            return "" if is_unchanged else "only some launches produce it"
        if output is None:
            return "only some launches produce it"
        if (exemplar := self._groups[rules.output].named(first)) is None:
            return ""  # what it agreed with has made room for others
        difference = self._variation.difference(job, exemplar.expected, output.values, rules)
        if difference and excuses and self._variation.note(job, exemplar.expected, output.values, rules, difference):
            return ""
        return difference
