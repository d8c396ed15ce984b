"""A worker that has the user's reference compares each launch's outputs with those of the reference."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec import structs

from tunepool.protocol.types import ABSENT, UNCHANGED, UNREADABLE, OutputCheck, OutputChecks
from tunepool.runtime.check import ReferenceReturns
from tunepool.runtime.output_names import RETURNED, is_within
from tunepool.worker.device.checks.base import LaunchOutputs, OutputChecker, Relaunch, WrongResult, describe_output
from tunepool.worker.device.checks.comparison import Expected, Output, Rules, epsilon, is_float
from tunepool.worker.device.checks.partial_sums import PartialSums
from tunepool.worker.device.checks.variation import Variation

_Compare = Callable[[int, Expected, torch.Tensor, Rules], str]
_GROUP = "reference"
_ONLY_ONE = "only one of the two has it"


class _Pairing(NamedTuple):
    """A _Pairing sorts a launch's outputs by whether the reference has them too."""

    to_compare: dict[str, Output]
    wrong: dict[str, str]  # why each is wrong for being there, or for being absent
    uncompared: dict[str, str]  # why each cannot be compared


class ReferenceChecker(OutputChecker):
    """A ReferenceChecker raises WrongResult at once for a job that disagrees with the reference."""

    def __init__(self, produced: LaunchOutputs, rules: Rules) -> None:
        self._expected = {name: Expected(output) for name, output in produced.all().items()}
        self._checks = {name: describe_output(each, _GROUP, rules.of(name)) for name, each in self._expected.items()}
        self._changed = list(produced.changed)
        self._attached = list(produced.attached)
        self._returned = list(produced.returned_to_compare())
        self._returns_its_own = any(output.before is None for output in produced.returned_to_compare().values())
        self._unreadable = produced.unreadable
        self._variation = Variation()
        self._dtypes: defaultdict[str, dict[int, torch.dtype]] = defaultdict(dict)  # by output and job

    def informative_outputs(self) -> dict[str, bool]:
        """Return nothing, since an output that a job leaves unwritten is compared like any other."""
        return {}

    def check(self, job: int, produced: LaunchOutputs, rules: Rules, relaunch: Relaunch | None = None) -> OutputChecks:
        """Compare each output with the reference's, and raise WrongResult if any differs beyond a race."""
        is_new = self._variation.count(job)
        outputs, wrong, uncompared = self._pair_up(produced, rules)
        rules_of = {name: rules.of(name, self._dtype(job, name, output, is_new)) for name, output in outputs.items()}

        def differences(compare: _Compare) -> dict[str, str]:
            found = {name: self._difference(compare, job, output, rules_of[name]) for name, output in outputs.items()}
            return {name: difference for name, difference in found.items() if difference}

        checks = {name: self._describe(name, output) for name, output in outputs.items()}
        # Other jobs' races are no excuse yet: whether most jobs vary is known only if each one's is recorded.
        differing = differences(self._variation.own_difference)
        if differing and relaunch is not None and not wrong:
            if is_new:
                outputs = {name: outputs[name].kept() for name in differing}
                self._variation.repeat(job, outputs, lambda: self._pair_up(relaunch(), rules).to_compare, rules)
            else:  # its first launch agreed
                for name, difference in differing.items():
                    self._variation.note(job, self._expected[name], outputs[name].values, rules_of[name], difference)
        checks |= {name: structs.replace(checks[name], difference=difference) for name, difference in differing.items()}
        if differing:
            differing = differences(self._variation.difference)
        if differing or wrong:
            lines = [f"{name}: {difference}" for name, difference in (differing | wrong).items()]
            raise WrongResult("\n".join(["disagrees with the reference", *lines]))
        checks = {name: self._variation.added_to(check, job, name) for name, check in checks.items()}
        # The reference may leave a gradient or the like only for its own use. The coordinator knows if any job does.
        absent = set(self._attached) - produced.attached.keys() - produced.unseen
        checks |= dict.fromkeys(absent, OutputCheck(ABSENT))
        return checks | {name: OutputCheck(UNREADABLE, difference=why) for name, why in uncompared.items()}

    def _pair_up(self, produced: LaunchOutputs, rules: Rules) -> _Pairing:
        """Match a launch's outputs with the reference's, by their names."""
        outputs = {name: produced.changed.get(name) or self._untouched(name) for name in self._changed}
        outputs |= {name: produced.attached[name] for name in self._attached if name in produced.attached}
        wrong: dict[str, str] = {}
        uncompared = dict.fromkeys(produced.attached.keys() - self._attached, "the reference does not produce it")
        uncompared |= {name: f"in the reference, {why}" for name, why in self._unreadable.items()}
        handed_back = set()
        # Either side may return an argument that it has filled, or leave that out.
        if self._returned and produced.returned:
            outputs |= {name: produced.returned[name] for name in self._returned if name in produced.returned}
            handed_back = {output.address for output in produced.returned.values()}
            missing = set(self._returned) - produced.returned.keys()
            extra = produced.returned_to_compare().keys() - self._returned
            wrong |= dict.fromkeys(sorted(missing | extra), _ONLY_ONE)
        elif self._returns_its_own and not (self._changed or self._attached or produced.unreadable):
            raise ReferenceReturns(
                "the reference returns a value and the config does not: have it write into the same arguments"
            )
        elif any(output.before is None for output in produced.returned_to_compare().values()):
            uncompared.setdefault(RETURNED, "the reference returns nothing")
        for name, output in produced.changed.items():
            unexpected = name not in self._changed and output.address not in handed_back
            if unexpected and describe_output(Expected(output), _GROUP, rules.of(name)).group != UNCHANGED:
                wrong[name] = "the reference leaves it unchanged; if it is scratch, name it in ignore"
        unreadable = [*self._unreadable, *produced.unreadable]
        wrong = {name: why for name, why in wrong.items() if not any(is_within(name, each) for each in unreadable)}
        return _Pairing(outputs, wrong, uncompared)

    def _untouched(self, name: str) -> Output:
        """Return an argument as it is after a launch that has not written to it."""
        before = self._expected[name].before
        assert before is not None
        return Output(before, before)

    def _dtype(self, job: int, name: str, output: Output, is_new: bool) -> torch.dtype:
        """Return whose precision is asked of an output. It may be coarser than the reference, but not than the rest."""
        wanted = self._expected[name].values.dtype
        own = output.values.dtype
        if not is_float(wanted):
            return wanted
        self._dtypes[name][job] = own
        steps = {epsilon([dtype]): dtype for dtype in (*self._dtypes[name].values(), wanted)}
        # A job's first launch may come before most of the others'.
        known = [own] if is_new else list(self._dtypes[name].values())
        usual = statistics.median_low(epsilon([dtype]) for dtype in known)
        return steps[max(epsilon([wanted]), min(epsilon([own]), usual))]

    def _difference(self, compare: _Compare, job: int, output: Output, rules: Rules) -> str:
        """Return how an output differs. Partial sums whose totals the reference gives do not differ."""
        expected = self._expected[rules.output]
        difference = compare(job, expected, output.values, rules)
        may_be_partial = difference and rules.check.compare is None and not expected.is_in_blocks
        if may_be_partial and PartialSums(expected).are_totals_of(PartialSums(Expected(output)), rules):
            return ""
        return difference

    def _describe(self, name: str, output: Output) -> OutputCheck:
        check = self._checks[name]
        if check.group == UNCHANGED or output.values.dtype == self._expected[name].values.dtype:
            return check
        return structs.replace(check, group=f"{_GROUP}, in {output.values.dtype}")
