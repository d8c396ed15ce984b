"""The `BenchmarkProvider`: Helion's configs in, and tunepool's trials out in Helion's terms."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from helion.autotuner.benchmark_provider import BenchmarkProvider, BenchmarkResult, IsolatedBenchmarkFailure
from helion.autotuner.logger import AutotuneLogEntry
from helion.runtime.kernel import BoundKernel

from tunepool.adapters.helion_candidate import Candidate
from tunepool.adapters.helion_linking import Linker
from tunepool.adapters.helion_rendering import render, render_all
from tunepool.adapters.helion_trials import Trials
from tunepool.log import log_failures, logger
from tunepool.pool.pool import Pool
from tunepool.protocol.types import Status
from tunepool.results import Trial, no_valid_config

_VOTERS = 8
_BETWEEN_BUDGET_CHECKS = 32  # configs
_STATUSES = {
    Status.OK: "ok",
    Status.TIMEOUT: "timeout",
    Status.COMPILE_TIMEOUT: "timeout",
    Status.WRONG_RESULT: "accuracy_error",
}
_COMPILE_FAILURES = (Status.COMPILE_ERROR, Status.COMPILE_CRASH, Status.COMPILE_TIMEOUT, Status.TOO_LARGE)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Helion draws configs from the global generator."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


def refuse_what_cannot_be_served(kernel: Any) -> None:
    if not isinstance(kernel, BoundKernel):
        raise TypeError(f"tunepool tunes a Helion kernel by itself, not a {type(kernel).__name__}")
    settings = kernel.settings
    obstacles = {
        f"its backend is {settings.backend!r}, not 'triton'": settings.backend != "triton",
        "it is distributed, and a worker has no peers": kernel.env.process_group_name is not None,
        "autotune_benchmark_fn would launch candidates in this process": settings.autotune_benchmark_fn is not None,
        "autotune_handoff would launch candidates in this process": getattr(settings, "autotune_handoff", False),
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise ValueError(f"tunepool cannot tune the Helion kernel {kernel.kernel.name}: {'; '.join(found)}")


class TunepoolProvider(BenchmarkProvider):  # type: ignore[misc]
    """Compiles, checks and times Helion's configs in tunepool's workers. `autotuner` installs it."""

    mutated_arg_indices = ()  # workers have copies

    def __init__(
        self,
        kernel: Any,
        settings: Any,
        config_spec: Any,
        args: Sequence[object],
        log: Any,
        autotune_metrics: Any,
        *,
        pool: Pool | None = None,
    ) -> None:
        refuse_what_cannot_be_served(kernel)
        self._kernel, self._settings, self._spec = kernel, settings, config_spec
        self._log, self._metrics, self._name = log, autotune_metrics, kernel.kernel.name
        self._linker, self._default = Linker(self._name), config_spec.default_config()
        self._timed: list[tuple[Any, Candidate]] = []  # with their configs
        self._failures: list[Trial] = []
        default = self._link(self._default, render(kernel, self._default))
        voter = default if isinstance(default, Candidate) else None
        self._trials = Trials(self._linker, args, settings, pool, voter, self._draw_voters)
        if settings.autotune_baseline_accuracy_check_fn and voter and "\n    return (" in voter.source:
            logger.warning("%s: autotune_baseline_accuracy_check_fn gets one tensor at a time, not a tuple", self._name)

    def setup(self) -> None:
        """The pool starts at the first batch that the store cannot answer."""

    def cleanup(self) -> None:
        """The pool outlives the search."""

    def benchmark(self, configs: list[Any], *, desc: str = "", raise_if_no_viable_config: bool = True) -> list[Any]:
        step = len(configs) if self._settings.autotune_budget_seconds is None else _BETWEEN_BUDGET_CHECKS
        results: list[Any] = []
        while len(results) < len(configs) and not (self._timed and self.budget_exceeded_fn()):
            results += self._measure(configs[len(results) : len(results) + step])
        if raise_if_no_viable_config and (error := self.take_no_viable_config_error()) is not None:
            raise error
        return results + [_result(config, _nothing(), math.inf, "skipped") for config in configs[len(results) :]]

    def benchmark_isolated(self, fns: list[Callable[..., object]], **effort: object) -> list[Any]:
        """The race decides how long each is timed. Any failure is an "error": Helion would forgive a timeout."""
        known = [fn if isinstance(fn, Candidate) and fn.source else None for fn in fns]
        self._trials.run_again([each for each in known if each is not None])
        times = [math.inf if each is None else _milliseconds(self._trials.latest[each.source]) for each in known]
        return [each if math.isfinite(each) else IsolatedBenchmarkFailure("error") for each in times]

    def take_no_viable_config_error(self) -> Exception | None:
        return no_valid_config(self._name, self._failures, stored=False) if self._failures and not self._timed else None

    def _confirm(self, choice: Any) -> Any:
        """The search's choice if it passes a winner's checks, and otherwise the fastest config that does."""
        latest = self._trials.latest
        others = sorted(self._timed, key=lambda pair: _milliseconds(latest[pair[1].source]))
        for config in (choice, *(config for config, each in others if latest[each.source].status is Status.OK)):
            # Helion may have rewritten the config since, and this process generates the code that the caller runs.
            candidate = self._link(config, render(self._kernel, config))
            if isinstance(candidate, Candidate) and self._trials.holds_up(candidate):
                if config is not choice:
                    logger.warning("%s: Helion's choice failed its last checks, so it is %s", self._name, candidate)
                return config
        raise no_valid_config(self._name, [each for each in latest.values() if each.time_us is None], stored=False)

    def _measure(self, configs: list[Any]) -> list[Any]:
        linked = list(map(self._link, configs, render_all(self._kernel, configs)))
        log_failures(self._name, [each for each in linked if isinstance(each, Trial)])
        self._trials.run([each for each in linked if isinstance(each, Candidate)])
        results = []
        for config, each in zip(configs, linked, strict=True):
            trial = each if isinstance(each, Trial) else self._trials.latest[each.source]
            candidate = each if isinstance(each, Candidate) else _nothing()
            if trial.status is Status.OK:
                self._timed.append((config, candidate))
            else:
                self._failures.append(Trial(config, trial.status, detail=trial.detail))
            results.append(_result(config, candidate, _milliseconds(trial), _STATUSES.get(trial.status, "error")))
            self._record(results[-1], trial)
        return results

    def _link(self, config: Any, code: str | Exception) -> Candidate | Trial:
        differences = (f"{name}={value}" for name, value in config.items() if value != self._default.get(name))
        label = ", ".join(differences) or "the default config"
        if isinstance(code, Exception):
            return Trial(label, Status.COMPILE_ERROR, detail=f"{type(code).__name__}: {code}")
        return self._linker.candidate(code, label)

    def _draw_voters(self) -> list[Candidate]:
        generator = self._spec.create_config_generation(overrides=self._settings.autotune_config_overrides or None)
        with seeded(0):
            configs = generator.random_population(_VOTERS + 1)  # the first is the default
        if (allowed := self._settings.autotune_config_filter) is not None:
            configs = [config for config in map(allowed, configs) if config is not None]
        linked = map(self._link, configs, render_all(self._kernel, configs))
        return [each for each in linked if isinstance(each, Candidate)]

    def _record(self, result: Any, trial: Trial) -> None:
        """For Helion's own summary and logs."""
        metrics = self._metrics
        metrics.num_configs_tested += 1
        if trial.status is Status.OK:
            metrics.num_successful_candidate_measurements += 1
        elif trial.status is Status.WRONG_RESULT:
            metrics.num_accuracy_failures += 1
        elif trial.status in _COMPILE_FAILURES:
            metrics.num_compile_failures += 1
        else:
            metrics.num_worker_failures += 1
        if (config_id := self._log.register_config(result.config)) is not None:
            measured = result.status, None if trial.time_us is None else result.perf, trial.compile_seconds
            self._log.record_autotune_entry(
                AutotuneLogEntry(metrics.num_generations, *measured, config_id, result.config)
            )


def _milliseconds(trial: Trial) -> float:
    return math.inf if trial.time_us is None else trial.time_us / 1000


def _nothing() -> Candidate:
    """For a config that has no code."""
    return Candidate("", {})


def _result(config: Any, candidate: Candidate, milliseconds: float, status: str) -> Any:
    # Given compile times, Helion would shorten its timeout, and a resumed search would retry what ran into that.
    return BenchmarkResult(config, candidate, milliseconds, status, None, time.perf_counter())
