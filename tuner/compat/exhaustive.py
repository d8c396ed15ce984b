"""`exhaustive_search` is a drop-in for the function of that name in `cuda.tile.tune`."""

import builtins
import importlib
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any

from tunepool.compat.launch import default_key, on_stream
from tunepool.options import EVENTS, GRAPH, Options
from tunepool.protocol.types import Status
from tunepool.results import Result, Trial, no_valid_config
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.runtime.validation import check_seconds
from tunepool.search.search import Search
from tunepool.strategies.space import Listed
from tunepool.workloads.kernel import timings_ms
from tunepool.workloads.launch_spec import LaunchSpec

_ORIGIN = "exhaustive_search"
_Z_95 = 1.96
_Failure = tuple[Any, type[BaseException], str]  # as cuTile has it: the config, the error's type and its message


def exhaustive_search(
    search_space: Iterable[Any],
    stream: Any,
    grid_fn: Callable[[Any], tuple[int, ...]],
    kernel: Any,
    args_fn: Callable[[Any], tuple[Any, ...]],
    hints_fn: Callable[[Any], dict[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
    check: Check | None = DEFAULT_CHECK,
) -> Any:
    """Time every config of a cuTile kernel, and return cuTile's own `TuningResult`. Nothing is launched here.

    Args:
        search_space: the configs, each any value.
        stream: the one on which the arguments are made.
        grid_fn: gives a config's grid.
        kernel: a function under `cuda.tile.kernel`, or one that gives a config's kernel.
        args_fn: gives a config's arguments. Trials run on copies of them.
        hints_fn: gives a config's compiler hints.
        quiet: print neither progress nor the result.
        single_run_timeout_sec: for one launch; 30 by default.
        flush_l2: False times the replay of a CUDA graph, on a warm L2 cache.
        check: how outputs are compared. A reference gets the arguments of one of the configs.

    Raises:
        NoValidConfig: every config failed.
    """
    tune = tune_module()
    from tunepool.adapters import cutile

    configs = list(search_space)
    if not configs:
        raise ValueError("Search space is empty.")
    if single_run_timeout_sec is not None:
        check_seconds("single_run_timeout_sec", single_run_timeout_sec)
    widest_kernel, kernels = cutile.kernels_of(kernel, configs)
    spec = LaunchSpec(grid_fn, args_fn, hints_fn=hints_fn, is_keyed=False)
    options = Options(
        timeout=single_run_timeout_sec or Options.timeout,
        compile_timeout=cutile.compiler_timeout() or Options.compile_timeout,
        check=check,
        timer=EVENTS if flush_l2 else GRAPH,
        quiet=quiet,
    )
    workload = cutile.CuTileWorkload(
        widest_kernel=widest_kernel,
        kernels=kernels,
        convention=spec,
        key=None,
        origin=_ORIGIN,
        check=check,
        timing=options.timing,
    )
    with on_stream(stream), outside_torch_modes():
        configs, failures = _drop_configs_without_arguments(workload.name, args_fn, configs)
        workload = replace(workload, key=default_key(spec.trial_args(workload, configs[0])))
        result = Search(workload, Listed(configs), options).run()
    tuning_result = _as_cutiles(tune, result, failures)
    if not quiet:
        print(tuning_result)
    return tuning_result


def tune_module() -> ModuleType:
    """Return cuTile's own module for tuning, whose result types are used."""
    try:
        return importlib.import_module("cuda.tile.tune")
    except ImportError as error:
        raise ImportError(f"this needs cuTile, which the extra `cutile` installs: {error}") from error


def _drop_configs_without_arguments(
    name: str, args_fn: Callable[[Any], object], configs: list[Any]
) -> tuple[list[Any], list[_Failure]]:
    """Return the configs for which `args_fn` works. As in cuTile, the others are failures, and the search goes on."""
    kept = []
    failures: list[_Failure] = []
    trials = []
    for config in configs:
        try:
            args_fn(config)
        except Exception as error:
            trial = Trial(config, Status.ERROR, detail=f"{type(error).__name__} in args_fn: {error}")
            trials.append(trial)
            failures.append(_failure(trial, type(error)))
            if len(failures) == len(configs):
                raise no_valid_config(name, trials, stored=False) from error
        else:
            kept.append(config)
    return kept, failures


def _as_cutiles(tune: ModuleType, result: Result, earlier_failures: list[_Failure]) -> Any:
    """Return a search's result as cuTile's `TuningResult`."""
    successes = {}
    failures = list(earlier_failures)
    for trial, timing in zip(result.trials, timings_ms(result), strict=True):
        if trial.status is not Status.OK:
            failures.append(_failure(trial, _error_type(trial)))
            continue
        count = len(trial.samples)
        margin = _Z_95 * statistics.stdev(trial.samples) / math.sqrt(count) if count > 1 else 0.0
        successes[trial.position] = tune.Measurement(
            config=trial.config, mean_us=timing[0] * 1000, num_samples=count, error_margin_us=margin
        )
    best = successes[result.best.position]
    return tune.TuningResult(best=best, successes=tuple(successes.values()), failures=tuple(failures))


def _failure(trial: Trial, error_type: type[BaseException]) -> _Failure:
    return trial.config, error_type, f"{trial.status}: {trial.detail}"


def _error_type(trial: Trial) -> type[BaseException]:
    """Return the type of the error that cuTile's own search would have caught."""
    from cuda.tile import _exception
    from cuda.tile.tune._tune_utils import TileLaunchTimeoutError

    by_status: dict[Status, type[BaseException]] = {
        Status.TIMEOUT: TileLaunchTimeoutError,
        Status.COMPILE_TIMEOUT: _exception.TileCompilerTimeoutError,
        Status.COMPILE_CRASH: _exception.TileCompilerExecutionError,
    }
    if trial.status in by_status:
        return by_status[trial.status]
    name = trial.exceptions[0] if trial.exceptions else ""
    found = getattr(_exception, name, None) or getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, BaseException) else RuntimeError
