"""The two ways to check outputs, by majority and by reference, share the interface in this module."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from tunepool.protocol.types import UNCHANGED, OutputCheck, OutputChecks
from tunepool.worker.device.checks.comparison import Expected, Output, Rules


class WrongResult(Exception):
    """A job's outputs are wrong, whatever the other jobs produce."""


@dataclass(frozen=True)
class LaunchOutputs:
    """LaunchOutputs holds all that one launch has produced, by name."""

    changed: dict[str, Output]  # the arguments that it has written to
    returned: dict[str, Output]
    attached: dict[str, Output] = field(default_factory=dict)  # the tensors that it has left on its arguments
    unreadable: dict[str, str] = field(default_factory=dict)  # the outputs that cannot be compared, with the reasons
    unseen: frozenset[str] = frozenset()  # the outputs that could not be looked for this time

    def returned_to_compare(self) -> dict[str, Output]:
        """Return the return value's parts except large arguments, whose written blocks are among the changed."""
        return {name: output for name, output in self.returned.items() if output.large_view_at is None}

    def all(self) -> dict[str, Output]:
        return self.changed | self.returned_to_compare() | self.attached


# A Relaunch launches the same job once more. That overwrites the outputs of the last launch.
Relaunch = Callable[[], LaunchOutputs]


class OutputChecker(ABC):
    """An OutputChecker compares the outputs of one search's launches with what they should be."""

    @abstractmethod
    def check(self, job: int, produced: LaunchOutputs, rules: Rules, relaunch: Relaunch | None = None) -> OutputChecks:
        """Check one launch. Cells that are newly found to vary between launches are tolerated only given `relaunch`."""

    @abstractmethod
    def informative_outputs(self) -> dict[str, bool]:
        """Return the outputs that some job has written real values to, and whether their memory was blank before.

        A job that leaves one of them unchanged is looked at more closely.
        """


def describe_output(expected: Expected, group: str, rules: Rules) -> OutputCheck:
    """Say whether an output is unchanged, blank or a real result. It gets the `group` unless it is unchanged."""
    if expected.before is not None and expected.agrees(expected.before, rules):
        return OutputCheck(UNCHANGED)
    if expected.is_blank():
        return OutputCheck(group, is_nan=expected.is_nan())
    return OutputCheck(group, informative=True, fills=expected.was_blank())
