"""The report has a part for each kernel and GPU model, since only the cases of one kernel can be compared."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from tunepool.reports.cases import ExportedCase


@dataclass(frozen=True)
class KernelCases:
    """A KernelCases holds the cases of one kernel on one GPU model."""

    name: str
    gpu: str
    cases: Sequence[ExportedCase]
    variant: str = ""  # what tells it from other kernels that have the same name
    shared_key: str = ""  # the part of the key that all of the cases have, and that their labels leave out
    is_audit: bool = False  # its cases are audited launches, which have no times and no winner

    @property
    def without_winner(self) -> int:
        """Return how many of its cases should have a winner and have none."""
        return 0 if self.is_audit else sum(case.best is None for case in self.cases)

    @property
    def gains(self) -> list[float]:
        return [case.gain for case in self.cases if case.gain]

    @property
    def mean_gain(self) -> float | None:
        """Return the geometric mean of the gains, or None if no case has one."""
        return statistics.geometric_mean(self.gains) if self.gains else None

    @property
    def winners_times(self) -> list[float]:
        """Return the time of each winner that has one, in microseconds."""
        winners = [case.best_trial for case in self.cases]
        return [winner.time_us for winner in winners if winner and winner.time_us is not None]


def by_kernel(cases: Sequence[ExportedCase]) -> list[KernelCases]:
    """Group cases by their kernel's name and their GPU model, in the order in which those first appear."""
    # A case that failed before it had a device names none, and goes with the other cases of its kernel.
    first_gpus = {case.name: case.gpu for case in reversed(cases) if case.gpu}
    groups = defaultdict(list)
    for case in cases:
        groups[case.name, case.gpu or first_gpus.get(case.name, "")].append(case)
    if len(groups) > 1:
        groups.update({kernel: list(map(_without_name_in_label, group)) for kernel, group in groups.items()})
    return [KernelCases(name, gpu, group) for (name, gpu), group in groups.items()]


def _without_name_in_label(case: ExportedCase) -> ExportedCase:
    """Turn a label such as "matmul (M=64)" or "matmul: M=64" into "M=64". The name is in the heading above it."""
    if not isinstance(case.label, str) or not case.name:
        return case
    named = re.fullmatch(rf"{re.escape(case.name)}(?: \((.+)\)(.*)|:? (.+))", case.label)
    return structs.replace(case, label="".join(named.groups(""))) if named else case
