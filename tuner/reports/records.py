"""Results as plain data. These classes are the JSON format, and all that a page or a table is made from."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tunepool.protocol.types import Activity, ActivityKind, Status
from tunepool.reports.values import encodable, plain
from tunepool.results import Result, Trial
from tunepool.strategies.space import is_same, parameters_of

Results = Result | Mapping[Any, Result]
Time = Annotated[float, Field(ge=0, le=1e18)]


class Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class TrialRecord(Record):
    config: dict[str, Any]
    status: Annotated[Status, Field(strict=False)]
    time_us: Time | None
    samples_us: list[Time]
    compile_s: Time
    detail: str


class ActivityRecord(Record):
    doing: Annotated[ActivityKind, Field(strict=False)]
    place: str
    worker: str
    began: Time
    ended: Time
    subject: str
    failure: str


class Case(Record):
    label: Any
    name: str
    gpu: str
    timer: str
    cache_hit: bool
    verified: str | None
    error: str
    best: int | None
    baseline: int | None
    gain: Annotated[float, Field(ge=0)] | None
    trials: list[TrialRecord]
    timeline: list[ActivityRecord]

    @model_validator(mode="after")
    def _points_at_its_trials(self) -> "Case":
        for name, place in (("best", self.best), ("baseline", self.baseline)):
            if place is not None and not 0 <= place < len(self.trials):
                raise ValueError(f"{name} is trial {place}, but there are {len(self.trials)} trials")
        return self

    @property
    def best_trial(self) -> TrialRecord | None:
        return None if self.best is None else self.trials[self.best]

    @property
    def baseline_trial(self) -> TrialRecord | None:
        return None if self.baseline is None else self.trials[self.baseline]


def labelled(results: Results) -> Mapping[Any, Result]:
    """A single result has the label None."""
    if isinstance(results, Result):
        return {None: results}
    if not isinstance(results, Mapping):
        raise TypeError(f"expected a Result, or a dict of them by label, not {type(results).__name__}")
    if not results:
        raise ValueError("there are no results to write")
    for label, result in results.items():
        if not isinstance(result, Result):
            raise TypeError(f"the case {label!r} holds {type(result).__name__}, not a Result")
    return results


def cases_of(results: Results) -> list[Case]:
    return [_case(label, result) for label, result in labelled(results).items()]


def parameter_names(trials: Iterable[TrialRecord]) -> list[str]:
    return list(dict.fromkeys(name for trial in trials for name in trial.config))


def _case(label: object, result: Result) -> Case:
    return Case(
        label=plain(label),
        name=encodable(result.name),
        gpu=encodable(result.gpu),
        timer=result.timer,
        cache_hit=result.cache_hit,
        verified=result.verified,
        error=encodable(result.error),
        best=_place(result.best, result),
        baseline=_place(result.baseline, result),
        gain=_finite(result.gain),
        trials=list(map(_trial, result.trials)),
        timeline=list(map(_activity, result.timeline)),
    )


def _place(wanted: Trial | None, result: Result) -> int | None:
    if wanted is None:
        return None
    for place, trial in enumerate(result.trials):
        if is_same(trial, wanted):
            return place
    raise ValueError(f"{wanted} is not among its result's trials")


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _trial(trial: Trial) -> TrialRecord:
    return TrialRecord(
        config=plain(parameters_of(trial.config)),
        status=trial.status,
        time_us=_finite(trial.time_us),
        samples_us=list(filter(math.isfinite, trial.samples)),
        compile_s=trial.compile_seconds,
        detail=encodable(trial.detail),
    )


def _activity(activity: Activity) -> ActivityRecord:
    return ActivityRecord(
        doing=activity.kind,
        place=encodable(activity.place),
        worker=encodable(activity.worker),
        began=activity.began,
        ended=activity.ended,
        subject=encodable(activity.subject),
        failure=str(activity.failure),
    )
