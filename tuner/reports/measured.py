"""A `Measured` is one result with all that `tunepool results prune` and `diff` compare: times, winners and failures."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunepool.log import key_text
from tunepool.protocol.types import CUT_SHORT, SHORT_ID_LENGTH, Outcome, Problem, Status
from tunepool.store.database import Database
from tunepool.store.records import (
    AUDIT,
    AutotunerDescription,
    LaunchScope,
    StoredResults,
    audited_build,
    front_end_of,
    is_audit,
)
from tunepool.store.tuned_keys import REFUSALS, ConfigValues, verdicts_on
from tunepool.tables.table import canonical

# Fewer samples than this give no 95% interval for their median. They are taken to be off by up to the share below,
# which holds for 99% of the medians of three samples in tests/data/samples_h100.json.
ENOUGH_SAMPLES = 6
_ERROR_OF_FEW_SAMPLES = 0.1
_TAIL = 0.025


@dataclass(frozen=True)
class Config:
    """A Config is known by its values. In a result without a description, it is known only by how it prints."""

    id: str
    values: ConfigValues | None = field(compare=False)
    label: str = field(compare=False)

    @classmethod
    def of(cls, values: ConfigValues | None, label: str = "") -> "Config":
        if values is None:
            return cls(label, None, label)
        label = label or ", ".join(f"{name}: {value}" for name, value in values.items())
        return cls(canonical(values), values, label)

    @property
    def names(self) -> set[str]:
        """Return the texts of which it shares at least one with the same config in any other result."""
        return {self.id} if self.label.endswith(CUT_SHORT) else {self.id, self.label}


@dataclass(frozen=True)
class Timing:
    """A Timing has one config's samples on one key, in microseconds."""

    samples: Sequence[float]

    @functools.cached_property
    def median(self) -> float:
        return statistics.median(self.samples)

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        """Return the least and the most that the median of many more samples is likely to be."""
        ordered = sorted(self.samples)
        count = len(ordered)
        if count < ENOUGH_SAMPLES:
            factor = 1 + _ERROR_OF_FEW_SAMPLES
            return min(ordered[0], self.median / factor), max(ordered[-1], self.median * factor)
        outside = _samples_outside(count)
        return ordered[outside], ordered[-1 - outside]


@functools.cache
def _samples_outside(count: int) -> int:
    """Return how many samples lie on each side of the 95% interval for their median, whatever their distribution."""
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    return len(list(itertools.takewhile(lambda tail: tail <= _TAIL, tails))) - 1


@dataclass(frozen=True)
class Failure:
    """A Failure is how one config has failed on one key or audited launch."""

    status: str
    detail: str
    is_bad: bool  # it was wrong, strayed, crashed or hung, and was not just refused by the compiler


@dataclass(frozen=True, kw_only=True, eq=False)
class Measured:
    """A Measured is one kernel, key and GPU model from a store or an export, or one audited launch."""

    problem: Problem
    # These are known only for an autotuner's result.
    module: str = ""
    source: str = ""
    key: dict[str, Any] | None = None
    dtypes: dict[str, str] = field(default_factory=dict)
    autotuner: AutotunerDescription | None = None

    timer: str = ""  # only a JSON export names it
    used_at: float = 0
    winners: list[Config] = field(default_factory=list)  # the latest first, and none that has failed since
    passed: set[Config] = field(default_factory=set)
    timings: dict[Config, Timing] = field(default_factory=dict)
    failures: dict[Config, Failure] = field(default_factory=dict)
    compile_seconds: dict[Config, float] = field(default_factory=dict)  # without those that are unknown

    @property
    def front_end(self) -> str:
        return front_end_of(self.problem)

    @property
    def is_audit(self) -> bool:
        return is_audit(self.problem)

    @property
    def kernel(self) -> str:
        """Return the kernel's name, with its module if that is known."""
        return f"{self.module}.{self.problem.name}" if self.module else self.problem.name

    @property
    def title(self) -> str:
        """Return a text such as "audit 3fa9c1d2", with the id that `tunepool results` takes."""
        return f"{'audit' if self.is_audit else 'result'} {self.problem.id[:SHORT_ID_LENGTH]}"

    @property
    def key_text(self) -> str:
        """Return the key as it is printed, such as "M=64, N=128 (float16, float32)"."""
        if self.key is None:
            return self.problem.key
        values = key_text(self.key)
        dtypes = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in self.dtypes.values())
        return f"{values} ({', '.join(dtypes)})" if dtypes else values

    @property
    def bad(self) -> list[Config]:
        return [config for config, failure in self.failures.items() if failure.is_bad]


def timings_of(samples: Mapping[Config, Sequence[float]]) -> dict[Config, Timing]:
    """Return the timings that can be compared. A user's own timer may have returned zero or infinity."""
    timings = {config: Timing(each) for config, each in samples.items() if each}
    return {config: timing for config, timing in timings.items() if 0 < timing.median < math.inf}


def failures_of(failed: Iterable[tuple[Any, Outcome]]) -> dict[Config, Failure]:
    """Return one failure for each `Config` in these pairs. That is its last, unless an earlier one is bad."""
    found: dict[Config, Failure] = {}
    for config, outcome in failed:
        if config not in found or not found[config].is_bad:
            is_bad = outcome.status.is_config_fault and outcome.status not in REFUSALS
            found[config] = Failure(outcome.status.value, outcome.detail, is_bad)
    return found


def read_result(database: Database, problem: Problem, used_at: float) -> Measured:
    """Return what a store has about one problem."""
    stored = database.load(problem.id)
    description = database.description(problem.id)
    values = description.configs if description else {}
    configs = {trial: Config.of(values.get(trial), label) for trial, label in stored.labels().items()}
    failures = failures_of(verdicts_on(configs, stored).failures)
    if front_end_of(problem) == AUDIT:
        failures |= _other_findings(configs, stored, failures)

    # A config has a trial for each specialization of its key. The latest trials are those of one launch.
    samples: dict[Config, Sequence[float]] = {}
    compile_seconds: dict[Config, float] = {}
    for record in stored.records.values():
        config = configs[record.trial]
        if record.outcome.status is Status.OK and config not in failures:
            samples[config] = record.outcome.samples
        if record.compile_seconds > compile_seconds.get(config, 0):
            compile_seconds[config] = record.compile_seconds
    # An exception may be the host's doing, so it counts only for a config that has no other outcome.
    for record in stored.records.values():
        config = configs[record.trial]
        if record.outcome.status is Status.ERROR and config not in samples:
            failures.setdefault(config, Failure(Status.ERROR.value, record.outcome.detail, is_bad=False))
    winners = [configs[trial] for trial in reversed(stored.winners.values()) if configs.get(trial) in samples]

    autotuner = description.autotuner if description else None
    return Measured(
        problem=problem,
        module=autotuner.module if autotuner else "",
        source=autotuner.source if autotuner else "",
        key=description.key if description and autotuner else None,
        dtypes=autotuner.dtypes if autotuner else {},
        autotuner=autotuner,
        used_at=used_at,
        winners=winners,
        passed=set(samples),
        timings=timings_of(samples),
        failures=failures,
        compile_seconds=compile_seconds,
    )


def _other_findings(
    configs: Mapping[str, Config], stored: StoredResults, failures: Mapping[Config, Failure]
) -> dict[Config, Failure]:
    """Return the findings of an audit that has some, including those whose status would be harmless in a search."""
    found = {
        configs[record.trial]: Failure(record.outcome.status.value, record.outcome.detail, is_bad=True)
        for record in stored.records.values()
        if record.launch == LaunchScope.RULED_OUT
    }
    if found or any(failure.is_bad for failure in failures.values()):
        return found
    # The only finding that leaves every status harmless is that configs differ, and no side has a majority.
    return {
        configs[record.trial]: Failure("disagreement", record.outcome.detail, is_bad=True)
        for record in stored.records.values()
        if record.outcome.status is Status.OK
    }


def current(results: Sequence[Measured]) -> list[Measured]:
    """Return the results that later ones have not superseded, in their order.

    Each kernel and GPU model keeps the Triton and the source that were used last, and each key its latest result.
    """

    def name_of(result: Measured) -> Hashable:
        # The module does not count here, since a result from before a Triton upgrade may not name one.
        return result.problem.name, result.problem.model, result.is_audit

    def kernel_of(result: Measured) -> Hashable:
        return name_of(result), result.module

    def key_of(result: Measured) -> Hashable:
        # The key of `tune` does not say what the arguments were, so several results may have the same one.
        calls = result.problem.id if result.front_end == "tune" else ""
        return kernel_of(result), result.problem.key, canonical([result.key, result.dtypes]), calls

    def run_of(result: Measured) -> Hashable:
        # Audited launches that print alike are all kept, if they are of the same build.
        return audited_build(result.problem) if result.is_audit else result

    results = _like_the_latest(results, name_of, lambda result: result.problem.triton)
    results = _like_the_latest(results, kernel_of, lambda result: result.source)
    return _like_the_latest(results, key_of, run_of)


def _like_the_latest(
    results: Sequence[Measured], group_of: Callable[[Measured], Hashable], version_of: Callable[[Measured], Hashable]
) -> list[Measured]:
    """Return the results that have the same version as the one of their group that was used last."""
    latest = {group_of(each): version_of(each) for each in sorted(results, key=lambda each: each.used_at)}
    return [each for each in results if version_of(each) == latest[group_of(each)]]


def grouped(results: Iterable[Measured], group_of: Callable[[Measured], Any]) -> dict[Any, list[Measured]]:
    """Return the results by their groups, both in the order in which they first appear."""
    groups: dict[Any, list[Measured]] = {}
    for result in results:
        groups.setdefault(group_of(result), []).append(result)
    return groups
