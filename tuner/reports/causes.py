"""The failures of all cases, by cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunepool.protocol.types import Status
from tunepool.reports.records import Case
from tunepool.results import Trial, failures_by_cause


@dataclass(frozen=True)
class Cause:
    status: Status
    detail: str  # of the first trial
    trials: int
    cases: list[Case]
    configs: list[dict[str, Any]]  # each once
    in_common: dict[str, Any]  # the parameters on which those agree


def causes(cases: Sequence[Case]) -> list[Cause]:
    """The commonest first."""
    trials = [
        Trial((number, trial.config), trial.status, detail=trial.detail)
        for number, case in enumerate(cases)
        for trial in case.trials
    ]
    return [_cause(group, cases) for group in failures_by_cause(trials)]


def _cause(group: list[Trial], cases: Sequence[Case]) -> Cause:
    numbers, repeated = zip(*(trial.config for trial in group), strict=True)
    configs = list({repr(config): config for config in repeated}.values())
    in_common = {name: value for name, value in configs[0].items() if all(each.get(name) == value for each in configs)}
    affected = [cases[number] for number in dict.fromkeys(numbers)]
    return Cause(group[0].status, group[0].detail, len(group), affected, configs, in_common)
