"""`exhaustive_search`, as in `cuda.tile.tune`."""

import builtins
import importlib
import math
import statistics
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from tunepool.api.fallback import announce_fallback
from tunepool.api.ranking import Obstacle, Ranking
from tunepool.api.site import Site
from tunepool.compat.launch import default_key
from tunepool.compat.recipe import Recipe
from tunepool.compat.streams import on_stream
from tunepool.options import EVENTS, GRAPH, Options
from tunepool.protocol.types import Status
from tunepool.results import Trial, no_valid_config
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.host import env
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.runtime.validation import check_seconds

_ORIGIN = "exhaustive_search"
_Z_95 = 1.96
_Failure = tuple[Any, type[BaseException], str]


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

    if not (configs := list(search_space)):
        raise ValueError("Search space is empty.")
    if single_run_timeout_sec is not None:
        check_seconds("single_run_timeout_sec", single_run_timeout_sec)
    recipe = Recipe(cutile.subject_of(kernel, configs), grid_fn, args_fn, None, hints_fn)
    deadlines = single_run_timeout_sec or Options.timeout, cutile.compiler_timeout() or Options.compile_timeout
    options = Options(*deadlines, check=check, timer=EVENTS if flush_l2 else GRAPH, quiet=quiet)
    with on_stream(stream), outside_torch_modes():
        configs, failures = _with_arguments(recipe, configs)
        ranking = _rank(recipe, configs, options)
    successes = []
    for trial, (milliseconds, *_) in zip(ranking.trials, ranking.timings, strict=True):
        if trial.status is Status.OK:
            count = len(trial.samples)
            margin = _Z_95 * statistics.stdev(trial.samples) / math.sqrt(count) if count > 1 else 0.0
            measured = {"mean_us": milliseconds * 1000, "num_samples": count, "error_margin_us": margin}
            successes.append(tune.Measurement(config=trial.config, **measured))
        else:
            failures.append((trial.config, _error_type(trial), f"{trial.status}: {trial.detail}"))
    best = successes[sum(trial.status is Status.OK for trial in ranking.trials[: ranking.winner])]
    result = tune.TuningResult(best=best, successes=tuple(successes), failures=tuple(failures))
    if not quiet:
        print(result)
    return result


def tune_module() -> ModuleType:
    try:
        return importlib.import_module("cuda.tile.tune")
    except ImportError as error:
        raise ImportError(f"this needs cuTile, which the extra `cutile` installs: {error}") from error


def _with_arguments(recipe: Recipe, configs: list[Any]) -> tuple[list[Any], list[_Failure]]:
    """As in cuTile, a config for which `args_fn` raises is a failure, and the search goes on."""
    kept, failures, trials = [], list[_Failure](), []
    for config in configs:
        try:
            recipe.args_fn(config)
        except Exception as error:
            trials.append(trial := Trial(config, Status.ERROR, detail=f"{type(error).__name__} in args_fn: {error}"))
            failures.append((config, type(error), f"{trial.status}: {trial.detail}"))
            if len(failures) == len(configs):
                raise no_valid_config(recipe.subject.name, trials, stored=False) from error
        else:
            kept.append(config)
    return kept, failures


def _rank(recipe: Recipe, configs: list[Any], options: Options) -> Ranking:
    if env.in_worker():  # it is isolated already, and never opens a pool
        return recipe.in_this_process(configs, Obstacle(""), options)
    site = Site(recipe.subject, default_key(recipe.tensors(configs[0])), _ORIGIN, options)
    if isinstance(ranking := recipe.search(site, configs, keyed=False).run(), Ranking):
        return ranking
    announce_fallback(recipe.subject.name, ranking.cause)
    return recipe.in_this_process(configs, ranking, options)


def _error_type(trial: Trial) -> type[BaseException]:
    """The one that cuTile's own search would have caught."""
    from cuda.tile import _exception
    from cuda.tile.tune._tune_utils import TileLaunchTimeoutError

    by_status = {
        Status.TIMEOUT: TileLaunchTimeoutError,
        Status.COMPILE_TIMEOUT: _exception.TileCompilerTimeoutError,
        Status.COMPILE_CRASH: _exception.TileCompilerExecutionError,
    }
    name = trial.detail.partition(":")[0]
    found = by_status.get(trial.status) or getattr(_exception, name, None) or getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, BaseException) else RuntimeError
