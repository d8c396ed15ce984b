"""Holding each launch's outputs to those of the user's reference."""

import statistics
from collections import defaultdict
from collections.abc import Callable

import torch
from msgspec import structs

from tunepool.protocol.types import ABSENT, UNCHANGED, UNREADABLE, OutputCheck, OutputChecks
from tunepool.runtime.output_names import RETURNED, is_within
from tunepool.worker.device.comparison import Expected, Output, Rules, epsilon, is_float
from tunepool.worker.device.partial_sums import Partials
from tunepool.worker.device.produced import Again, Produced, WrongResult, finding_of
from tunepool.worker.device.variation import Variation

_Compare = Callable[[int, Expected, torch.Tensor, Rules], str]
_GROUP = "reference"
_ONLY_ONE = "only one of the two has it"


class Reference:
    """Judges by a reference, and raises WrongResult at once for a job that disagrees with it."""

    def __init__(self, produced: Produced, rules: Rules) -> None:
        self._expected = {name: Expected(output) for name, output in produced.all().items()}
        self._findings = {name: finding_of(each, _GROUP, rules.of(name)) for name, each in self._expected.items()}
        self._changed, self._attached = list(produced.changed), list(produced.attached)
        self._returned = list(produced.worth_keeping())
        self._returns_its_own = any(output.before is None for output in produced.worth_keeping().values())
        self._unreadable = produced.unreadable
        self._variation = Variation()
        self._dtypes: defaultdict[str, dict[int, torch.dtype]] = defaultdict(dict)  # by output and job

    def real_outputs(self) -> dict[str, bool]:
        """Return nothing, since an output that a job leaves unwritten is judged like any other."""
        return {}

    def judge(self, job: int, produced: Produced, rules: Rules, again: Again | None = None) -> OutputChecks:
        """Hold each output to the reference. Cells that vary are newly excused only if `again` is given."""
        is_new = self._variation.count(job)
        outputs, wrong, uncompared = self._pair_up(produced, rules)
        rules_of = {name: rules.of(name, self._dtype(job, name, output, is_new)) for name, output in outputs.items()}

        def differences(compare: _Compare) -> dict[str, str]:
            found = {name: self._difference(compare, job, output, rules_of[name]) for name, output in outputs.items()}
            return {name: difference for name, difference in found.items() if difference}

        output_checks = {name: self._finding(name, output) for name, output in outputs.items()}
        # The others' races are no excuse yet: whether most jobs vary is known only if each one's is recorded.
        differing = differences(self._variation.own_difference)
        if differing and again is not None and not wrong:
            if is_new:
                outputs = {name: outputs[name].kept() for name in differing}
                self._variation.repeat(job, outputs, lambda: self._pair_up(again(), rules)[0], rules)
            else:  # its first launch agreed
                for name, difference in differing.items():
                    self._variation.note(job, self._expected[name], outputs[name].values, rules_of[name], difference)
        output_checks |= {
            name: structs.replace(output_checks[name], difference=difference) for name, difference in differing.items()
        }
        differing = differences(self._variation.difference) if differing else {}
        if differing or wrong:
            lines = [f"{name}: {difference}" for name, difference in (differing | wrong).items()]
            raise WrongResult("\n".join(["disagrees with the reference", *lines]))
        output_checks = {
            name: self._variation.added_to(output_check, job, name) for name, output_check in output_checks.items()
        }
        # The reference may leave it only as its own means to an end. The coordinator knows whether any job does.
        output_checks |= dict.fromkeys(
            set(self._attached) - produced.attached.keys() - produced.unseen, OutputCheck(ABSENT)
        )
        return output_checks | {name: OutputCheck(UNREADABLE, difference=why) for name, why in uncompared.items()}

    def _pair_up(self, produced: Produced, rules: Rules) -> tuple[dict[str, Output], dict[str, str], dict[str, str]]:
        """Return the outputs to compare, those that are wrong for being there or not, and those left uncompared."""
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
            lone = (set(self._returned) - produced.returned.keys()) | (produced.worth_keeping().keys() - self._returned)
            wrong |= dict.fromkeys(sorted(lone), _ONLY_ONE)
        elif self._returns_its_own and not (self._changed or self._attached or produced.unreadable):
            raise TypeError(
                "the reference returns a value and the config does not: have it write into the same arguments"
            )
        elif any(output.before is None for output in produced.worth_keeping().values()):
            uncompared.setdefault(RETURNED, "the reference returns nothing")
        for name, output in produced.changed.items():
            unexpected = name not in self._changed and output.address not in handed_back
            if unexpected and finding_of(Expected(output), _GROUP, rules.of(name)).group != UNCHANGED:
                wrong[name] = "the reference leaves it unchanged; if it is scratch, name it in ignore"
        unreadable = [*self._unreadable, *produced.unreadable]
        wrong = {name: why for name, why in wrong.items() if not any(is_within(name, each) for each in unreadable)}
        return outputs, wrong, uncompared

    def _untouched(self, name: str) -> Output:
        before = self._expected[name].before
        assert before is not None
        return Output(before, before)

    def _dtype(self, job: int, name: str, output: Output, is_new: bool) -> torch.dtype:
        """Return whose precision is asked of an output. It may be coarser than the reference, but not than the rest."""
        wanted, own = self._expected[name].values.dtype, output.values.dtype
        if not is_float(wanted):
            return wanted
        self._dtypes[name][job] = own
        steps = {epsilon([dtype]): dtype for dtype in (*self._dtypes[name].values(), wanted)}
        # A job's first launch may come before most of the others'.
        usual = statistics.median_low(epsilon([dtype]) for dtype in ([own] if is_new else self._dtypes[name].values()))
        return steps[max(epsilon([wanted]), min(epsilon([own]), usual))]

    def _difference(self, compare: _Compare, job: int, output: Output, rules: Rules) -> str:
        expected = self._expected[rules.output]
        difference = compare(job, expected, output.values, rules)
        may_be_partial = difference and rules.check.compare is None and not expected.is_in_blocks
        if may_be_partial and Partials(expected).are_totals_of(Partials(Expected(output)), rules):
            return ""
        return difference

    def _finding(self, name: str, output: Output) -> OutputCheck:
        output_check = self._findings[name]
        if output_check.group == UNCHANGED or output.values.dtype == self._expected[name].values.dtype:
            return output_check
        return structs.replace(output_check, group=f"{_GROUP}, in {output.values.dtype}")
