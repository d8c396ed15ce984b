"""These values say what an audit has found on one launch. This file imports neither torch nor Triton."""

import enum
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tunepool.coordinator.vote import disputes
from tunepool.protocol.types import Outcome, Status
from tunepool.recordings.callers import Caller

# Triton's own autotuner skips a config that raises one of these. Any other error of the compiler ends the program.
_REFUSALS = {"CompileTimeAssertionFailure", "PTXASError"}
_ERROR_IN_THE_SOURCE = "CompilationError"
_HOSTS_ERRORS = {"OSError", "FileNotFoundError", "PermissionError", "ImportError", "ModuleNotFoundError"}


class Cause(str, enum.Enum):
    """A cause says how one config has done on one launch. The settings file and the JSON have its value."""

    WRONG_RESULT = "wrong_result"
    VARIES = "varies"  # its outputs differ from one launch to the next
    DISAGREEMENT = "disagreement"  # the configs' outputs differ, and either side may be right
    OUT_OF_BOUNDS = "out_of_bounds"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    ERROR = "error"  # its launch raises, where another config's does not
    COMPILE_CRASH = "compile_crash"
    COMPILE_ERROR = "compile_error"

    # The rest are no findings.
    PASSED = "passed"
    TOO_LARGE = "too_large"
    REFUSED = "refused"  # by a static assertion, by ptxas, or by a GPU that lacks what the kernel needs
    COMPILE_TIMEOUT = "compile_timeout"
    UNCHECKED = "unchecked"  # it could not be run, for a reason that may not be its own

    @property
    def is_a_finding(self) -> bool:
        return self not in (Cause.PASSED, Cause.TOO_LARGE, Cause.REFUSED, Cause.COMPILE_TIMEOUT, Cause.UNCHECKED)

    @property
    def was_launched(self) -> bool:
        """Return whether such a config has been launched, and judged by what it did."""
        if self.is_a_finding:
            return self not in (Cause.COMPILE_CRASH, Cause.COMPILE_ERROR)
        return self is Cause.PASSED


class ConfigReport(Struct, frozen=True):
    """A config's report says how it has done on one launch."""

    trial: str
    config: str  # its label
    values: dict[str, Any]
    cause: Cause
    detail: str  # for a config that has passed, what the checks could not cover


class LaunchReport(Struct, frozen=True, kw_only=True):
    """A launch's report is the result of its audit on one GPU, or the reason why it has had none."""

    id: str  # of its problem in the store, if it has been audited
    kernel: str
    module: str
    launch: str  # its arguments, for people
    caller: Caller
    gpu: str = ""  # a model, or a target such as "sm_80"
    is_compile_only: bool = False
    configs: list[ConfigReport] = []
    remembered: bool = False  # an earlier audit has passed it, and nothing has changed
    superseded: list[str] = []  # the earlier audits of this launch whose findings it has lifted
    not_audited: str = ""  # the reason
    has_failed: bool = False  # that reason is a failure of the pool or of tunepool
    began: float = 0  # in seconds since 1970
    ended: float = 0

    @property
    def findings(self) -> list[ConfigReport]:
        return [each for each in self.configs if each.cause.is_a_finding]

    @property
    def sound(self) -> list[ConfigReport]:
        return [each for each in self.configs if each.cause is Cause.PASSED]

    @property
    def nothing_fits(self) -> bool:
        """Return whether it has configs, and every one is too large for its GPU or is refused."""
        return bool(self.configs) and all(each.cause in (Cause.TOO_LARGE, Cause.REFUSED) for each in self.configs)

    @property
    def gap(self) -> str:
        """Return why a config that has passed is only partly checked, or "" if none is."""
        return next((each.detail for each in self.sound if each.detail), "")

    @property
    def strength(self) -> int:
        """Return its rank among the reports on one launch: 2 with a finding, else 1 if fully checked, else 0."""
        if self.findings:
            return 2
        return 0 if self.gap else 1


def judge(outcomes: Mapping[int, Outcome], by_majority: bool, is_compile_only: bool) -> dict[int, tuple[Cause, str]]:
    """Return the cause and its detail for each config of one launch, by its position."""
    passed = {position: outcome for position, outcome in outcomes.items() if outcome.status is Status.OK}
    judged = {
        position: (_cause_of(outcome, bool(passed), is_compile_only), outcome.detail)
        for position, outcome in outcomes.items()
    }
    if by_majority:
        judged |= {position: (Cause.DISAGREEMENT, detail) for position, detail in _disagreements(passed).items()}
    return judged


def _cause_of(outcome: Outcome, any_has_passed: bool, is_compile_only: bool) -> Cause:
    status = outcome.status
    if status is Status.OK:
        return Cause.PASSED
    if status is Status.WRONG_RESULT and outcome.varies:
        return Cause.VARIES
    if status in (Status.COMPILE_ERROR, Status.ERROR) and _REFUSALS.intersection(outcome.exceptions):
        return Cause.REFUSED
    if status is Status.COMPILE_ERROR and outcome.exceptions == ("RuntimeError",):
        return Cause.COMPILE_CRASH  # one of the compiler's passes has failed
    if status is Status.COMPILE_ERROR and is_compile_only and not any_has_passed:
        # A program is unlikely to make this launch on a GPU that lacks its dtypes or instructions.
        return Cause.REFUSED if _ERROR_IN_THE_SOURCE in outcome.exceptions else Cause.COMPILE_ERROR
    if status.is_config_fault:
        return Cause(status.value)
    has_raised = status is Status.ERROR and bool(outcome.exceptions) and _HOSTS_ERRORS.isdisjoint(outcome.exceptions)
    if has_raised and is_compile_only:  # that GPU's backend rejects one of its options
        return Cause.COMPILE_ERROR if any_has_passed else Cause.REFUSED
    return Cause.ERROR if has_raised and any_has_passed else Cause.UNCHECKED


def _disagreements(passed: Mapping[int, Outcome]) -> dict[int, str]:
    """Return how each config differs from the others, if those that the vote has left still differ."""
    results = {position: outcome.output_checks for position, outcome in passed.items()}
    disputed = disputes(results)
    if not disputed:
        return {}
    output = min(disputed)
    sides = disputed[output]
    differences = (checks[output].difference for checks in results.values() if output in checks)
    difference = next(filter(None, differences), "")
    return {
        position: f"configs disagree on {output}, and this is on side {number} of {len(sides)}: {difference}"
        for number, side in enumerate(sides, 1)
        for position in side
    }
