"""tunepool's `BenchmarkProvider`, which takes Helion's configs and gives their trials back as Helion's results."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from helion.autotuner.benchmark_provider import BenchmarkProvider, BenchmarkResult, IsolatedBenchmarkFailure
from helion.autotuner.logger import AutotuneLogEntry
from helion.runtime.kernel import BoundKernel

from tunepool.adapters.helion_batches import BatchRunner
from tunepool.adapters.helion_candidate import Candidate
from tunepool.adapters.helion_codegen import generate_all, generate_code
from tunepool.adapters.helion_linking import Linker
from tunepool.log import log_failures, logger
from tunepool.pool.pool import Pool
from tunepool.protocol.types import COMPILE_FAILURES, Status
from tunepool.results import Trial, no_valid_config

_RANDOM_VOTERS = 8
_CONFIGS_PER_BUDGET_CHECK = 32
_HELION_STATUSES = {  # any other status is an "error"
    Status.OK: "ok",
    Status.TIMEOUT: "timeout",
    Status.COMPILE_TIMEOUT: "timeout",
    Status.WRONG_RESULT: "accuracy_error",
}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's global generator, from which Helion draws configs, and restore its state afterwards."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def require_supported(kernel: Any) -> None:
    """Raise if this kernel, with its settings, cannot be tuned in a pool."""
    if not isinstance(kernel, BoundKernel):
        raise TypeError(f"tunepool tunes a Helion kernel by itself, not a {type(kernel).__name__}")
    settings = kernel.settings
    reasons = []
    if settings.backend != "triton":
        reasons.append(f"its backend is {settings.backend!r}, not 'triton'")
    if kernel.env.process_group_name is not None:
        reasons.append("it is distributed, and a worker has no peers")
    if settings.autotune_benchmark_fn is not None:
        reasons.append("autotune_benchmark_fn would launch candidates in this process")
    if getattr(settings, "autotune_handoff", False):
        reasons.append("autotune_handoff would launch candidates in this process")
    if reasons:
        raise ValueError(f"tunepool cannot tune the Helion kernel {kernel.kernel.name}: {'; '.join(reasons)}")


class TunepoolProvider(BenchmarkProvider):  # type: ignore[misc]
    """This provider compiles, checks and times Helion's configs in tunepool's workers. `autotuner` installs it."""

    mutated_arg_indices = ()  # the workers run on copies, so the caller's arguments never change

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
        require_supported(kernel)
        self._kernel = kernel
        self._settings = settings
        self._config_spec = config_spec
        self._log = log
        self._metrics = autotune_metrics
        self._name = kernel.kernel.name
        self._linker = Linker(self._name)
        self._default_config = config_spec.default_config()
        self._successes: list[tuple[Any, Candidate]] = []  # the configs that have been timed, with their candidates
        self._failures: list[Trial] = []
        linked = self._link(self._default_config, generate_code(kernel, self._default_config))
        default = linked if isinstance(linked, Candidate) else None
        self._batches = BatchRunner(self._linker, args, settings, pool, default, self._draw_voters)
        returns_a_tuple = default is not None and "\n    return (" in default.source
        if settings.autotune_baseline_accuracy_check_fn and returns_a_tuple:
            logger.warning("%s: autotune_baseline_accuracy_check_fn gets one tensor at a time, not a tuple", self._name)

    def setup(self) -> None:
        """Do nothing: the pool starts at the first batch that the store cannot answer."""

    def cleanup(self) -> None:
        """Do nothing: the pool outlives the search."""

    def benchmark(self, configs: list[Any], *, desc: str = "", raise_if_no_viable_config: bool = True) -> list[Any]:
        """Return a `BenchmarkResult` for each config. Once the budget is spent and a config works, skip the rest."""
        has_budget = self._settings.autotune_budget_seconds is not None
        batch_size = _CONFIGS_PER_BUDGET_CHECK if has_budget else len(configs)
        results: list[Any] = []
        while len(results) < len(configs):
            if self._successes and self.budget_exceeded_fn():
                break
            start = len(results)
            results += self._run_batch(configs[start : start + batch_size])
        if raise_if_no_viable_config:
            error = self.take_no_viable_config_error()
            if error is not None:
                raise error
        skipped = configs[len(results) :]
        return results + [_benchmark_result(config, _empty_candidate(), math.inf, "skipped") for config in skipped]

    def benchmark_isolated(self, fns: list[Callable[..., object]], **effort: object) -> list[Any]:
        """Time candidates again, and return their milliseconds. The race decides for how long, and not `effort`.

        Every failure is reported as an "error", since Helion would forgive a timeout.
        """
        candidates = [fn for fn in fns if isinstance(fn, Candidate) and fn.source]
        self._batches.run_again(candidates)
        results = []
        for fn in fns:
            milliseconds = math.inf
            if isinstance(fn, Candidate) and fn.source:
                milliseconds = _milliseconds(self._batches.latest[fn.source])
            results.append(milliseconds if math.isfinite(milliseconds) else IsolatedBenchmarkFailure("error"))
        return results

    def take_no_viable_config_error(self) -> Exception | None:
        """Return the error to raise if all the configs so far have failed."""
        if self._successes or not self._failures:
            return None
        return no_valid_config(self._name, self._failures, stored=False)

    def _confirm(self, choice: Any) -> Any:
        """Return the search's choice if it passes a winner's checks, and otherwise the fastest config that does."""
        for config in self._finalists(choice):
            # Helion may have rewritten the config since its trial, and the caller runs the code that is generated here.
            candidate = self._link(config, generate_code(self._kernel, config))
            if isinstance(candidate, Candidate) and self._batches.passes_a_winners_checks(candidate):
                if config is not choice:
                    logger.warning("%s: Helion's choice failed its last checks, so it is %s", self._name, candidate)
                return config
        failures = [trial for trial in self._batches.latest.values() if trial.time_us is None]
        raise no_valid_config(self._name, failures, stored=False)

    def _finalists(self, choice: Any) -> list[Any]:
        """Return the search's choice, and after it the configs that have not failed, from the fastest on."""
        latest = self._batches.latest
        timed = [(config, latest[candidate.source]) for config, candidate in self._successes]
        timed.sort(key=lambda pair: _milliseconds(pair[1]))
        return [choice, *(config for config, trial in timed if trial.status is Status.OK)]

    def _run_batch(self, configs: list[Any]) -> list[Any]:
        """Generate, compile, check and time these configs, and return a `BenchmarkResult` for each."""
        linked = self._link_all(configs)
        log_failures(self._name, [each for each in linked if isinstance(each, Trial)])
        self._batches.run([each for each in linked if isinstance(each, Candidate)])
        results = []
        for config, each in zip(configs, linked, strict=True):
            if isinstance(each, Candidate):
                candidate = each
                trial = self._batches.latest[candidate.source]
            else:
                candidate = _empty_candidate()
                trial = each
            if trial.status is Status.OK:
                self._successes.append((config, candidate))
            else:
                self._failures.append(Trial(config, trial.status, detail=trial.detail))
            status = _HELION_STATUSES.get(trial.status, "error")
            result = _benchmark_result(config, candidate, _milliseconds(trial), status)
            self._report_to_helion(result, trial)
            results.append(result)
        return results

    def _link_all(self, configs: list[Any]) -> list[Candidate | Trial]:
        codes = generate_all(self._kernel, configs)
        return [self._link(config, code) for config, code in zip(configs, codes, strict=True)]

    def _link(self, config: Any, code: str | Exception) -> Candidate | Trial:
        """Return a config's candidate, or its failed trial if Helion has generated no code for it."""
        differences = [f"{name}={value}" for name, value in config.items() if value != self._default_config.get(name)]
        label = ", ".join(differences) or "the default config"
        if isinstance(code, Exception):
            return Trial(label, Status.COMPILE_ERROR, detail=f"{type(code).__name__}: {code}")
        return self._linker.candidate(code, label)

    def _draw_voters(self) -> list[Candidate]:
        """Return the candidates of some random configs, which are the same in every run."""
        overrides = self._settings.autotune_config_overrides or None
        generator = self._config_spec.create_config_generation(overrides=overrides)
        with seeded(0):
            configs = generator.random_population(_RANDOM_VOTERS + 1)  # the first is the default
        config_filter = self._settings.autotune_config_filter
        if config_filter is not None:
            configs = [config for config in map(config_filter, configs) if config is not None]
        return [each for each in self._link_all(configs) if isinstance(each, Candidate)]

    def _report_to_helion(self, result: Any, trial: Trial) -> None:
        """Add a trial to Helion's own summary and logs."""
        metrics = self._metrics
        metrics.num_configs_tested += 1
        if trial.status is Status.OK:
            metrics.num_successful_candidate_measurements += 1
        elif trial.status is Status.WRONG_RESULT:
            metrics.num_accuracy_failures += 1
        elif trial.status in COMPILE_FAILURES:
            metrics.num_compile_failures += 1
        else:
            metrics.num_worker_failures += 1
        config_id = self._log.register_config(result.config)
        if config_id is None:
            return
        milliseconds = None if trial.time_us is None else result.perf
        entry = AutotuneLogEntry(
            metrics.num_generations, result.status, milliseconds, trial.compile_seconds, config_id, result.config
        )
        self._log.record_autotune_entry(entry)


def _milliseconds(trial: Trial) -> float:
    """Return a trial's time as Helion keeps it, which is infinite for a failure."""
    return math.inf if trial.time_us is None else trial.time_us / 1000


def _empty_candidate() -> Candidate:
    """Return the candidate of a config that has no code."""
    return Candidate("", {})


def _benchmark_result(config: Any, candidate: Candidate, milliseconds: float, status: str) -> Any:
    # Given compile times, Helion would shorten its timeout, and a resumed search would retry what ran into that.
    compile_time = None
    return BenchmarkResult(config, candidate, milliseconds, status, compile_time, time.perf_counter())
