"""`tunepool.tune` and `sweep` search the configs of any callable."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from tunepool.options import Options
from tunepool.pool.pool import Pool
from tunepool.results import Result, label
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.search.cases import run_sweep
from tunepool.search.search import Search
from tunepool.strategies.base import Strategy
from tunepool.strategies.space import SpaceLike
from tunepool.workloads.callable import Arguments, CallableWorkload

_Label = TypeVar("_Label", bound=Hashable)


@outside_torch_modes()
def tune(
    fn: Callable[..., object],
    space: SpaceLike,
    args: Arguments = (),
    *,
    build: Callable[[Any], object] | None = None,
    key: object = None,
    check: Check | None = DEFAULT_CHECK,
    baseline: Any = None,
    strategy: str | Strategy = "exhaustive",
    max_trials: int | None = None,
    time_budget: float | None = None,
    seed: int | None = None,
    timer: str = "events",
    race: bool = True,
    skip_spills: bool = False,
    timeout: float = 30,
    compile_timeout: float = 120,
    gpu: str | None = None,
    force: bool = False,
    pool: Pool | None = None,
) -> Result:
    """Find the config in `space` for which `fn(config, *args)` is fastest. `fn` runs only in workers.

    Args:
        fn: does the work once. The Triton kernels that it launches are compiled in parallel.
        space: a list or iterator of configs, a callable that gives one, a dict of axes to cross, or a `Space`.
        args: a tuple, or a function that makes one in the worker.
        build: runs as `build(config)` in a compile worker; `fn` gets its result in place of the config.
        key: names what the code and the arguments' layouts do not show. Without it nothing is stored.
        check: how outputs are compared; None for not at all.
        baseline: a config that is always timed. The result has the gain over it.
        strategy: "exhaustive", "random", "guided", "descent", or an instance of a `Strategy`.
        max_trials: how many configs to try at most, besides the baseline.
        time_budget: seconds after which no more are tried. The race among the fastest comes on top.
        seed: for the strategy's random choices.
        timer: "events" times a call on a cold L2 cache, and "graph" its replay from a CUDA graph on a warm one.
        race: False times and checks every config as thoroughly as a winner.
        skip_spills: True does not wait for the compiles of Triton kernels that would spill too heavily to win.
        timeout: seconds for one call of `fn`.
        compile_timeout: seconds for one compile, or one call of `build`.
        gpu: the GPU model to use, or a part of its name, where the pool has several.
        force: ignore what is stored.
        pool: the pool to use, in place of the default one.

    Raises:
        NoValidConfig: every config failed.
    """
    options = Options.from_keywords(
        check=check,
        baseline=baseline,
        strategy=strategy,
        max_trials=max_trials,
        time_budget=time_budget,
        seed=seed,
        timer=timer,
        race=race,
        skip_spills=skip_spills,
        timeout=timeout,
        compile_timeout=compile_timeout,
        gpu=gpu,
        force=force,
        pool=pool,
    )
    workload = CallableWorkload(fn=fn, args=args, build=build, key=key, check=check, timing=options.timing)
    return Search(workload, options.policy.read_space(space), options).run()


@outside_torch_modes()
def sweep(
    fn: Callable[..., object],
    space: SpaceLike,
    cases: Mapping[_Label, Arguments],
    *,
    build: Callable[[Any], object] | None = None,
    key: object = None,
    check: Check | None = DEFAULT_CHECK,
    baseline: Any = None,
    strategy: str | Strategy = "exhaustive",
    max_trials: int | None = None,
    time_budget: float | None = None,
    seed: int | None = None,
    timer: str = "events",
    race: bool = True,
    skip_spills: bool = False,
    timeout: float = 30,
    compile_timeout: float = 120,
    gpu: str | None = None,
    force: bool = False,
    pool: Pool | None = None,
) -> dict[_Label, Result]:
    """Do as `tune` for each of `cases`, a dict of `args` by label. They share the pool at once, and their binaries.

    `max_trials` holds for each case, and `time_budget` for all of them together. List similar cases next to each
    other. A case that fails has a result with an `error` and no `best`, and the others go on.
    """
    if not isinstance(cases, Mapping):
        raise TypeError(f"cases must be a dict of each case's args by its label, not {type(cases).__name__}")
    if not cases:
        raise ValueError("cases is empty")
    options = Options.from_keywords(
        check=check,
        baseline=baseline,
        strategy=strategy,
        max_trials=max_trials,
        time_budget=time_budget,
        seed=seed,
        timer=timer,
        race=race,
        skip_spills=skip_spills,
        timeout=timeout,
        compile_timeout=compile_timeout,
        gpu=gpu,
        force=force,
        pool=pool,
    )
    workloads = [
        CallableWorkload(fn=fn, args=args, build=build, key=key, check=check, timing=options.timing, case=label(name))
        for name, args in cases.items()
    ]
    results = run_sweep(workloads, options.policy.read_space(space), options)
    return dict(zip(cases, results, strict=True))
