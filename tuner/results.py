"""What a search returns."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tunepool.protocol.types import CUT_SHORT, Activity, Status
from tunepool.runtime.build import build_from_files

_LABEL_CHARACTERS = 200
_MOST_CAUSES = 8


@dataclass(frozen=True)
class Trial:
    """One config's outcome."""

    config: Any  #: the caller's own object
    status: Status  #: equal to its string: "ok", "crashed", ...
    time_us: float | None = None  #: the median of `samples`
    samples: tuple[float, ...] = field(default=(), repr=False)  #: microseconds, from its last round of the race
    detail: str = ""  #: why it failed
    #: What the compiles that it waited for took, whichever case asked for them first. 0 for a stored trial.
    compile_seconds: float = field(default=0, repr=False, compare=False)


@dataclass(frozen=True)
class Result:
    best: Trial | Any  #: None only for a sweep's failed case, so others need not check
    trials: list[Trial] = field(repr=False)  #: in the order of the space
    cache_hit: bool  #: all came from the store, and nothing was run
    verified: str | None = None  #: "reference" or "majority": what vouches for the outputs of `best`, if anything
    baseline: Trial | None = field(default=None, repr=False)  #: one of `trials`, if a baseline was given
    error: str = field(default="", repr=False)  #: why a sweep's case failed
    name: str = field(default="", repr=False)  #: of the function or kernel
    gpu: str = field(default="", repr=False)  #: the model of the devices
    timer: str = field(default="", repr=False)  #: "events", "graph" or "wall-clock"
    timeline: tuple[Activity, ...] = field(default=(), repr=False, compare=False)  #: private: for reports
    built_files: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)  #: private

    @functools.cached_property
    def built(self) -> Any:
        """What `build` returned for `best`. It is unpickled when it is first asked for."""
        return build_from_files(self.built_files)

    @property
    def gain(self) -> float | None:
        """The baseline's time over the best's. None without a baseline, or if it failed."""
        if self.best is None or self.baseline is None or self.baseline.time_us is None:
            return None
        return self.baseline.time_us / self.best.time_us if self.best.time_us else None


class NoValidConfig(ValueError):
    """Every config failed. `trials` says how."""

    def __init__(self, message: str, trials: Sequence[Trial] = ()) -> None:
        super().__init__(message)
        self.trials = list(trials)


def label(config: object) -> str:
    text = repr(config) if type(config).__str__ is object.__str__ or isinstance(config, str) else str(config)
    text = re.sub(r", \w+: None", "", text)  # the unset options of a triton.Config
    return text if len(text) <= _LABEL_CHARACTERS else text[: _LABEL_CHARACTERS - len(CUT_SHORT)] + CUT_SHORT


def failures_by_cause(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Group the failed trials whose messages differ in nothing but numbers, the largest group first."""
    groups: dict[tuple[Status, str], list[Trial]] = {}
    for trial in trials:
        if trial.status is not Status.OK:
            words = re.sub(r"0x[0-9a-f]+|\d+|/tmp\w+", "", trial.detail)
            groups.setdefault((trial.status, words), []).append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def no_valid_config(name: str, trials: Sequence[Trial], stored: bool, budgeted: bool = False) -> NoValidConfig:
    groups = failures_by_cause(trials)
    lines = [f"No valid config for {name}: all {len(trials)} failed."]
    for group in groups[:_MOST_CAUSES]:
        first = group[0]
        lines += [f"  {len(group)} x {first.status}, such as {label(first.config)}", indented(first.detail)]
    if rest := groups[_MOST_CAUSES:]:
        lines.append(f"  and {sum(map(len, rest))} more, for other causes: see this error's .trials")
    if budgeted:
        lines.append("These are the configs that max_trials or time_budget allowed. The space may have others.")
    if stored:
        lines.append("These verdicts come from the store. force=True or TUNEPOOL_FORCE=1 tries the configs again.")
    return NoValidConfig("\n".join(lines), trials)
