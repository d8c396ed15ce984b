"""These are the values that a search returns, the errors with which it can end, and their labels."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tunepool.protocol.errors import BadState
from tunepool.protocol.types import CUT_SHORT, Activity, Status
from tunepool.runtime.build import build_from_files
from tunepool.text import indented

FAILED_TIMING = (math.inf,) * 3  # as a list, this is how Triton's autotuner marks a config that it has skipped
_LABEL_CHARACTERS = 200
_MOST_CAUSES = 8


@dataclass(frozen=True)
class Trial:
    """A trial is one config's status and samples on one workload."""

    config: Any  #: the caller's own object
    status: Status  #: equal to its string: "ok", "crashed", ...
    time_us: float | None = None  #: the median of `samples`
    samples: tuple[float, ...] = field(default=(), repr=False)  #: microseconds, from its last round of the race
    detail: str = ""  #: why it failed
    #: The time that its compiles took, whichever case asked for them first. It is 0 for a stored trial.
    compile_seconds: float = field(default=0, repr=False, compare=False)
    # A Triton kernel that was compiled in a pool has these four. They are None where they are unknown.
    registers: int | None = field(default=None, repr=False, compare=False)  #: for each thread, as Triton's `n_regs`
    spills: int | None = field(default=None, repr=False, compare=False)  #: for each thread, as Triton's `n_spills`
    shared_memory: int | None = field(default=None, repr=False, compare=False)  #: the bytes for each block
    occupancy: float | None = field(default=None, repr=False, compare=False)  #: the theoretical one, from 0 to 1

    # The rest is private.
    position: int = field(default=0, repr=False, compare=False)  # of the config in its space
    exceptions: tuple[str, ...] = field(default=(), repr=False, compare=False)  # as in `Outcome`
    reported: Any = field(default=None, repr=False, compare=False)  # what `do_bench` gave, if it ran in the caller


@dataclass(frozen=True)
class Result:
    """A result is the end of a search: its winner, and all of its trials."""

    best: Trial | Any  #: the winner, which is None only for a sweep's failed case
    trials: list[Trial] = field(repr=False)  #: in the order of the space
    cache_hit: bool  #: all came from the store, and nothing was run
    verified: str | None = None  #: "reference" or "majority": what vouches for the outputs of `best`, if anything
    baseline: Trial | None = field(default=None, repr=False)  #: one of `trials`, if a baseline was given
    error: str = field(default="", repr=False)  #: why a sweep's case failed
    name: str = field(default="", repr=False)  #: of the function or kernel
    gpu: str = field(default="", repr=False)  #: the model of the devices
    timer: str = field(default="", repr=False)  #: "events", "graph" or "wall-clock"

    # The rest is private.
    timeline: tuple[Activity, ...] = field(default=(), repr=False, compare=False)  # for reports
    built_files: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)  # for `built`
    kernel: Any = field(default=None, repr=False, compare=False)  # the winner, in a language where that is a new one

    @functools.cached_property
    def built(self) -> Any:
        """Return what `build` returned for `best`. It is unpickled when it is first asked for."""
        return build_from_files(self.built_files)

    @property
    def gain(self) -> float | None:
        """Return the baseline's time over the best's, or None if there is no baseline or it has failed."""
        if self.best is None or not self.best.time_us:
            return None
        if self.baseline is None or self.baseline.time_us is None:
            return None
        return self.baseline.time_us / self.best.time_us


class NoValidConfig(ValueError):
    """Every config failed. `trials` says how."""

    def __init__(self, message: str, trials: Sequence[Trial] = ()) -> None:
        super().__init__(message)
        self.trials = list(trials)


class SearchCancelled(BadState):
    """Somebody has ended the search with `tunepool cancel`. It is a RuntimeError, and never leads to the fallback."""


class NoWorker(BadState):
    """No worker could start, take the inputs or run the check. That is no config's doing."""

    def __init__(self, name: str, reason: str, in_users_code: bool = False) -> None:
        super().__init__(name, reason)
        self.reason = reason
        self.in_users_code = in_users_code  # as in `SearchFailed`

    def __str__(self) -> str:
        return f"cannot tune {self.args[0]}: {self.reason}"


def no_valid_config(name: str, trials: Sequence[Trial], stored: bool, budgeted: bool = False) -> NoValidConfig:
    """Return the error for a search in which all these trials have failed, with their causes in its message."""
    groups = failures_by_cause(trials)
    lines = [f"No valid config for {name}: all {len(trials)} failed."]
    for group in groups[:_MOST_CAUSES]:
        first = group[0]
        lines += [f"  {len(group)} x {first.status}, such as {label(first.config)}", indented(first.detail)]
    others = sum(map(len, groups[_MOST_CAUSES:]))
    if others:
        lines.append(f"  and {others} more, for other causes: see this error's .trials")
    if budgeted:
        lines.append("These are the configs that max_trials or time_budget allowed. The space may have others.")
    if stored:
        lines.append("These verdicts come from the store. force=True or TUNEPOOL_FORCE=1 tries the configs again.")
    return NoValidConfig("\n".join(lines), trials)


def failures_by_cause(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Group the failed trials whose messages differ in nothing but numbers, for display. The largest group is first."""
    groups: dict[tuple[Status, str], list[Trial]] = {}
    for trial in trials:
        if trial.status.is_failure:
            words = re.sub(r"0x[0-9a-f]+|\d+|/tmp\w+", "", trial.detail)
            groups.setdefault((trial.status, words), []).append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def behind_the_winner(time: float, winners_time: float, margin: float = 0) -> float:
    """Return another config's time, raised if need be to just above the winner's, and by at least that share of it.

    Libraries take the least time for the winner, and a config that left the race early may have read lower.
    """
    return max(time, winners_time * (1 + margin), math.nextafter(winners_time, math.inf))


def is_failed_timing(timing: object) -> bool:
    """Return whether that is Triton's timing for a config that it has skipped. A `do_bench` may return any type."""
    return isinstance(timing, list) and timing == list(FAILED_TIMING)


def label(config: object) -> str:
    """Return a short text by which people can recognize a config or a key."""
    has_own_text = type(config).__str__ is not object.__str__ and not isinstance(config, str)
    text = str(config) if has_own_text else repr(config)
    text = re.sub(r", \w+: None", "", text)  # the unset options of a triton.Config
    return shortened(text, _LABEL_CHARACTERS)


def shortened(text: str, max_length: int) -> str:
    """Return a text of at most this length, which ends with `CUT_SHORT` if it was longer."""
    if len(text) <= max_length:
        return text
    return text[: max_length - len(CUT_SHORT)] + CUT_SHORT
