"""Holding a launch's outputs to a reference, or sorting them into groups that agree, for the coordinator's vote."""

import itertools
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from tunepool.protocol.jobs import GROUP_SEPARATOR, UNCHANGED, Finding, Findings
from tunepool.worker.device.comparison import Expected, Output, Rules

_MOST_EXEMPLARS = 4  # of each output
_REFERENCE = "reference"


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Produced:
    """One launch's outputs, by name."""

    changed: dict[str, Output]
    returned: dict[str, Output]

    def worth_keeping(self) -> dict[str, Output]:
        """Return the return value's parts but for large arguments, whose written blocks are among the changed."""
        return {name: output for name, output in self.returned.items() if output.large_view_at is None}


class Judge(Protocol):
    def judge(self, job: int, produced: Produced, rules: Rules) -> Findings: ...


@dataclass(eq=False)
class _Exemplar:
    expected: Expected
    finding: Finding
    jobs: set[int] = field(default_factory=set)


def _exemplar(output: Output, group: str, rules: Rules) -> _Exemplar:
    expected = Expected(output)
    if output.before is not None and not expected.difference(output.before, rules):
        return _Exemplar(expected, Finding(UNCHANGED))
    return _Exemplar(expected, Finding(group, telling=not expected.is_blank()))


class Grouping:
    def __init__(self) -> None:
        self._exemplars: defaultdict[str, list[_Exemplar]] = defaultdict(list)  # the most agreed with comes first
        own = uuid.uuid4().hex
        self._names = (f"{own}{GROUP_SEPARATOR}{number}" for number in itertools.count())
        self._first_groups: dict[int, dict[str, str]] = {}

    def judge(self, job: int, produced: Produced, rules: Rules) -> Findings:
        outputs = produced.changed | produced.worth_keeping()
        earlier = self._first_groups.get(job)
        kept = {name: {each.finding.group: each for each in self._exemplars[name]} for name in earlier or ()}
        findings = {name: self._place(job, name, output, rules) for name, output in outputs.items()}
        if earlier is None:
            self._first_groups[job] = {name: finding.group for name, finding in findings.items()}
            return findings
        for name in earlier.keys() | findings.keys():
            finding, first = findings.get(name, Finding()), earlier.get(name, UNCHANGED)
            if finding.group == first:
                continue
            if name in outputs and first in kept.get(name, ()):
                difference = kept[name][first].expected.difference(outputs[name].values, rules)
            elif first == UNCHANGED or name not in outputs:
                difference = "only some launches produce it"
            else:  # what it agreed with has made room for others
                earlier[name], difference = finding.group, ""
            if difference:
                findings[name] = Finding(finding.group, finding.telling, steady=False, difference=difference)
        return findings

    def _place(self, job: int, name: str, output: Output, rules: Rules) -> Finding:
        exemplars = self._exemplars[name]
        from_largest = ""
        for exemplar in exemplars:
            if not (difference := exemplar.expected.difference(output.values, rules)):
                break
            from_largest = from_largest or difference
        else:
            del exemplars[_MOST_EXEMPLARS - 1 :]
            exemplar = _exemplar(output, next(self._names), rules)
            exemplars.insert(sum(len(each.jobs) > 1 for each in exemplars), exemplar)  # the oldest loner goes next
        exemplar.jobs.add(job)
        exemplars.sort(key=lambda each: -len(each.jobs))
        return Finding(exemplar.finding.group, exemplar.finding.telling, difference=from_largest)


class Reference:
    def __init__(self, produced: Produced, rules: Rules) -> None:
        self._changed = {name: _exemplar(output, _REFERENCE, rules) for name, output in produced.changed.items()}
        returned = produced.worth_keeping()
        self._returned = {name: _exemplar(output, _REFERENCE, rules) for name, output in returned.items()}
        self._unchanged = {name: output.before for name, output in produced.changed.items()}
        self._returns_its_own = any(output.before is None for output in returned.values())

    def judge(self, job: int, produced: Produced, rules: Rules) -> Findings:
        exemplars, differences = dict(self._changed), {}
        for name, exemplar in self._changed.items():
            found = produced.changed[name].values if name in produced.changed else self._unchanged[name]
            assert found is not None
            differences[name] = exemplar.expected.difference(found, rules)
        handed_back = set()
        # Either side may return an argument that it has filled, or leave that out.
        if self._returned and produced.returned:
            exemplars |= self._returned
            handed_back = {output.address for output in produced.returned.values()}
            lone = (self._returned.keys() - produced.returned) | (produced.worth_keeping().keys() - self._returned)
            differences |= dict.fromkeys(lone, "only one of the two has it")
            for name in self._returned.keys() & produced.returned.keys():
                differences[name] = self._returned[name].expected.difference(produced.returned[name].values, rules)
        elif self._returns_its_own and not self._changed:
            raise TypeError(
                "the reference returns a value and the config does not: have it write into the same arguments"
            )
        for name, output in produced.changed.items():
            unexpected = name not in self._changed and output.address not in handed_back
            if unexpected and _exemplar(output, _REFERENCE, rules).finding.group != UNCHANGED:
                differences[name] = "the reference leaves it unchanged; if it is scratch, name it in ignore"
        if wrong := [f"{name}: {difference}" for name, difference in differences.items() if difference]:
            raise WrongResult("\n".join(["disagrees with the reference", *wrong]))
        return {name: exemplar.finding for name, exemplar in exemplars.items()}
