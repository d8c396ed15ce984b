"""The JSON, CSV and HTML exports start from results as plain data, with one `ExportedCase` for each `Result`.

These classes define the JSON format, so the stored names of their fields must stay as they are.
"""

import enum
import json
import math
import numbers
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tunepool.protocol.types import Activity, ActivityKind, Resources, Status
from tunepool.results import Result, Trial
from tunepool.strategies.space import is_same, parameters_of
from tunepool.tables.loader import plain

Results = Result | Mapping[Any, Result]
# These bounds also refuse NaN and infinity.
Time = Annotated[float, Meta(ge=0, le=1e18)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Share = Annotated[float, Meta(ge=0, le=1)]
Gain = Annotated[float, Meta(ge=0, le=sys.float_info.max)]

RESOURCES = Resources.__struct_fields__  # A `Trial` has an attribute for each.
_MAX_DEPTH = 8  # A list or dict that is nested deeper in a label or a parameter becomes text.
# This matches control characters other than tabs and line ends, characters that reorder text, and lone surrogates.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class ExportedTrial(Struct, frozen=True, omit_defaults=True):
    """This is a `Trial` as plain data."""

    config: dict[str, Any]  # the parameters by name
    status: Status
    time_us: Time | None
    samples_us: list[Time]
    compile_s: Time
    detail: str
    # A file has each of these only where it is known.
    registers: Count | None = None
    spills: Count | None = None
    shared_memory: Count | None = None
    occupancy: Share | None = None

    @property
    def has_resources(self) -> bool:
        return any(getattr(self, name) is not None for name in RESOURCES)


class LabelledTrial(ExportedTrial, frozen=True):
    """This is a stored trial whose parameters are unknown. Its config holds only the text that the config prints as."""


class ExportedActivity(Struct, frozen=True):
    """This is an `Activity` as plain data: one thing that one worker did."""

    kind: ActivityKind = msgspec.field(name="doing")
    place: str
    worker: str
    began: Time
    ended: Time
    subject: str
    failure: str


class ExportedCase(Struct, frozen=True):
    """This is a `Result` as plain data, with the label that it has in its sweep."""

    label: Any
    name: str
    gpu: str
    timer: str
    cache_hit: bool
    verified: str | None
    error: str
    best: int | None  # an index into `trials`
    baseline: int | None  # an index into `trials`
    gain: Gain | None
    trials: list[ExportedTrial]
    timeline: list[ExportedActivity]

    def __post_init__(self) -> None:
        for name, index in (("best", self.best), ("baseline", self.baseline)):
            if index is not None and not 0 <= index < len(self.trials):
                raise ValueError(f"{name} is trial {index}, but there are {len(self.trials)} trials")

    @property
    def best_trial(self) -> ExportedTrial | None:
        return None if self.best is None else self.trials[self.best]

    @property
    def baseline_trial(self) -> ExportedTrial | None:
        return None if self.baseline is None else self.trials[self.baseline]


def by_label(results: Results) -> Mapping[Any, Result]:
    """Check what a user has passed as results, and return them by label. A single result gets the label None."""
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


def cases_of(results: Results) -> list[ExportedCase]:
    """Convert results to plain data. They are validated as a file would be, so that what is written can be read."""
    cases = []
    for label, result in by_label(results).items():
        try:
            cases.append(msgspec.convert(_case_fields(label, result), ExportedCase))
        except msgspec.ValidationError as error:
            raise ValueError(f"the case {label!r} cannot be exported: {error}") from error
    return cases


def parameter_names(trials: Iterable[ExportedTrial]) -> list[str]:
    """Return the names of the trials' parameters, in the order in which they first appear."""
    return list(dict.fromkeys(name for trial in trials for name in trial.config))


def as_text(value: Any) -> str:
    """Return a plain value as text for a page or a spreadsheet, with invisible characters as escapes."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def natural_order(text: str) -> str:
    """Return a sort key by which "GPU-2" comes before "GPU-10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def escape_surrogates(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot encode, by its backslash escape."""
    return text.encode(errors="backslashreplace").decode()


def _case_fields(label: object, result: Result) -> dict[str, Any]:
    return {
        "label": _plain(label),
        "name": escape_surrogates(result.name),
        "gpu": escape_surrogates(result.gpu),
        "timer": result.timer,
        "cache_hit": result.cache_hit,
        "verified": result.verified,
        "error": escape_surrogates(result.error),
        "best": _index_of(result.best, result),
        "baseline": _index_of(result.baseline, result),
        "gain": _finite_or_none(result.gain),
        "trials": [_trial_fields(trial) for trial in result.trials],
        "timeline": [_activity_fields(activity) for activity in result.timeline],
    }


def _trial_fields(trial: Trial) -> dict[str, Any]:
    return {
        "config": _plain(parameters_of(trial.config)),
        "status": trial.status,
        "time_us": _finite_or_none(trial.time_us),
        "samples_us": [float(sample) for sample in trial.samples if math.isfinite(sample)],
        "compile_s": float(trial.compile_seconds),
        "detail": escape_surrogates(trial.detail),
        **{name: getattr(trial, name) for name in RESOURCES},
    }


def _activity_fields(activity: Activity) -> dict[str, Any]:
    return {
        "doing": activity.kind,
        "place": escape_surrogates(activity.place),
        "worker": escape_surrogates(activity.worker),
        "began": float(activity.began),
        "ended": float(activity.ended),
        "subject": escape_surrogates(activity.subject),
        "failure": str(activity.failure),
    }


def _index_of(wanted: Trial | None, result: Result) -> int | None:
    if wanted is None:
        return None
    for index, trial in enumerate(result.trials):
        if is_same(trial, wanted):
            return index
    raise ValueError(f"{wanted} is not among its result's trials")


def _finite_or_none(number: float | None) -> float | None:
    if number is None or not math.isfinite(number):
        return None
    return float(number)  # msgspec refuses NumPy's floats.


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a user's label or parameter as a JSON value. Anything that JSON cannot hold becomes text.

    Format 1 fixes these texts, which differ from those of `plain` for arrays, functions and dicts with other keys.
    """
    is_number = isinstance(value, numbers.Integral) or (isinstance(value, numbers.Real) and math.isfinite(value))
    if value is None or is_number or isinstance(value, enum.Enum):
        return plain(value)
    if depth < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            return [_plain(item, depth + 1) for item in value]
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return {escape_surrogates(name): _plain(item, depth + 1) for name, item in value.items()}
    if callable(value):
        name = getattr(value, "__qualname__", None)
        # Lambdas and closures share names such as "<lambda>", so they keep the addresses that `str` gives them.
        if name is not None and "<" not in name:
            return escape_surrogates(name)
    return escape_surrogates(str(value))
