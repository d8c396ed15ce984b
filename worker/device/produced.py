"""This module holds one launch's outputs, and tells whether each is unchanged, blank or a real result."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tunepool.protocol.types import UNCHANGED, OutputCheck
from tunepool.worker.device.comparison import Expected, Output, Rules


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Produced:
    """One launch's outputs, by name."""

    changed: dict[str, Output]  # the arguments that it has written to
    returned: dict[str, Output]
    attached: dict[str, Output] = field(default_factory=dict)  # the tensors that it has left on its arguments
    unreadable: dict[str, str] = field(default_factory=dict)  # why others cannot be compared
    unseen: frozenset[str] = frozenset()  # those that could not be looked for this time

    def worth_keeping(self) -> dict[str, Output]:
        """Return the return value's parts but for large arguments, whose written blocks are among the changed."""
        return {name: output for name, output in self.returned.items() if output.large_view_at is None}

    def all(self) -> dict[str, Output]:
        return self.changed | self.worth_keeping() | self.attached


# Launches the same job once more. That overwrites the outputs of the last launch.
Again = Callable[[], Produced]


def finding_of(expected: Expected, group: str, rules: Rules) -> OutputCheck:
    """Describe an output. It gets the `group`, unless doing nothing would have produced it too."""
    if expected.before is not None and expected.agrees(expected.before, rules):
        return OutputCheck(UNCHANGED)
    if expected.is_blank():
        return OutputCheck(group, is_nan=expected.is_nan())
    return OutputCheck(group, informative=True, fills=expected.was_blank())
