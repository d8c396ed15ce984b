"""`tunepool.tune` and `sweep`: the search for any callable."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from tunepool.api.callable_search import Arguments, CallableSearch
from tunepool.client.cases import run_together
from tunepool.client.driver import Driver
from tunepool.client.plan import Plan
from tunepool.log import Progress, log_failures, logger
from tunepool.options import Options, SearchPolicy
from tunepool.pool.pool import Pool
from tunepool.results import Result, label
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.strategies.base import Strategy
from tunepool.strategies.space import SpaceLike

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
        strategy: "exhaustive", "random", "guided", or an instance of a `Strategy`.
        max_trials: how many configs to try at most, besides the baseline.
        time_budget: seconds after which no more are tried. The race among the fastest comes on top.
        seed: for the strategy's random choices.
        timer: "events" times a call on a cold L2 cache, and "graph" its replay from a CUDA graph on a warm one.
        race: False times and checks every config as thoroughly as a winner.
        timeout: seconds for one call of `fn`.
        compile_timeout: seconds for one compile, or one call of `build`.
        gpu: the GPU model to use, or a part of its name, where the pool has several.
        force: ignore what is stored.
        pool: the pool to use, in place of the default one.

    Raises:
        NoValidConfig: every config failed.
    """
    policy = SearchPolicy(strategy, max_trials, time_budget, seed)
    options = Options(timeout, compile_timeout, force, pool, check, policy, baseline, timer, race)
    search = CallableSearch(fn, space, build, key, gpu, options)
    return Driver(search.plan(args), search.venue, options).run().result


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
    timeout: float = 30,
    compile_timeout: float = 120,
    gpu: str | None = None,
    force: bool = False,
    pool: Pool | None = None,
) -> dict[_Label, Result]:
    """`tune` for each of `cases`, a dict of `args` by label. They share the pool at once, and their binaries.

    `max_trials` holds for each case, and `time_budget` for all of them together. List similar cases next to each
    other. A case that fails has a result with an `error` and no `best`, and the others go on.
    """
    if not isinstance(cases, Mapping):
        raise TypeError(f"cases must be a dict of each case's args by its label, not {type(cases).__name__}")
    if not cases:
        raise ValueError("cases is empty")
    policy = SearchPolicy(strategy, max_trials, time_budget, seed)
    options = Options(timeout, compile_timeout, force, pool, check, policy, baseline, timer, race)
    search = CallableSearch(fn, space, build, key, gpu, options, len(cases))
    plans = [search.plan(args, case, label(name)) for case, (name, args) in enumerate(cases.items())]
    _warn_of_twins(plans, list(cases.values()))
    with closing(Progress(search.name, search.campaign.trials_in_all)) as progress:
        drivers = [Driver(plan, search.venue, options, progress) for plan in plans]
        results = run_together(drivers, search.campaign, options.since)
    searched = (each for each in results if each.best is not None and not each.cache_hit)
    failed = {(label(t.config), t.status): t for each in searched for t in each.trials if t.time_us is None}
    log_failures(search.name, list(failed.values()))
    return dict(zip(cases, results, strict=True))


def _warn_of_twins(plans: Sequence[Plan], cases: Sequence[Arguments]) -> None:
    titles = defaultdict(list)
    for plan, args in zip(plans, cases, strict=True):
        titles[plan.brief.name if callable(args) and not plan.shelf.in_use else plan.shelf.problem.id].append(
            plan.shelf.title
        )
    for first, *others in titles.values():
        if others:
            logger.warning(
                "%s and %s are the same case: a label identifies nothing, nor do a tensor's values. "
                "If a lambda in a loop makes the arguments, use functools.partial instead.",
                *(first, ", ".join(others)),
            )
