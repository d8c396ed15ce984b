"""`tunepool.autotune` makes a Triton autotuner whose search is done by a pool."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton import Config
from triton.runtime import Autotuner

from tunepool.api import autotuner, settings
from tunepool.api.buckets import Bucketing, Buckets, bucketings
from tunepool.api.inductor import hooks
from tunepool.options import Options
from tunepool.pool.pool import Pool, expect_a_search
from tunepool.results import label
from tunepool.runtime.check import DEFAULT_CHECK, Check, ignored_names
from tunepool.runtime.host import env
from tunepool.runtime.triton.kernels import innermost_kernel
from tunepool.strategies.base import Strategy
from tunepool.strategies.space import is_same


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: dict[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., object] | None = None,
    cache_results: bool = False,
    *,
    buckets: Mapping[str, Buckets] | None = None,
    check: Check | None = DEFAULT_CHECK,
    baseline: Config | None = None,
    strategy: str | Strategy = "exhaustive",
    max_trials: int | None = None,
    time_budget: float | None = None,
    seed: int | None = None,
    timer: str = "events",
    race: bool = True,
    skip_spills: bool = True,
    timeout: float = 30,
    compile_timeout: float = 120,
    force: bool = False,
    pool: Pool | None = None,
) -> Callable[[Any], Autotuner]:
    """Return a decorator that is a drop-in for `triton.autotune`.

    `buckets` lets values of an argument in `key` share a search: it maps the argument's name to the buckets'
    upper bounds, or to a function that gives a value's bucket. The other keyword-only options are those of
    `tunepool.tune`.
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
        force=force,
        pool=pool,
    )
    has_own_timer = use_cuda_graph or any(each is not None for each in (do_bench, warmup, rep))
    if has_own_timer and options.timing.id_parts:
        raise ValueError("timer and race have no effect beside do_bench, warmup, rep or use_cuda_graph")
    if baseline is not None and not any(is_same(baseline, config) for config in configs):
        raise ValueError(f"baseline must be one of the configs, and {label(baseline)} is not")
    bucket_functions = bucketings(buckets, key)
    settings.tables()  # so that a mistake in the file shows before any work is done
    hooks.enable()  # in a compiled graph, the autotuner's own `run` is never called

    def decorator(fn: Any) -> Autotuner:
        kernel = innermost_kernel(fn)
        if check is not None:
            ignored_names(check, fn.arg_names)
        kind = Autotuner if env.disabled() else PoolAutotuner
        tuner = kind(
            fn,
            fn.arg_names,
            configs,
            key,
            reset_to_zero,
            restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
        )
        if kind is PoolAutotuner:
            tuner.tunepool_options = options
            tuner.tunepool_buckets = bucket_functions
        if pool is None and len(tuner.configs) > 1:
            expect_a_search(getattr(kernel, "src", kernel.fn.__name__))  # an interpreted kernel keeps no source
        return tuner

    return decorator


class PoolAutotuner(Autotuner):  # type: ignore[misc]
    """A pool autotuner is Triton's `Autotuner` with tunepool's `run` and `_bench`, and the decorator's options."""

    tunepool_options: Options
    tunepool_buckets: dict[str, Bucketing]

    run = autotuner.run
    _bench = autotuner.bench

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tunepool_options": dataclasses.replace(self.tunepool_options, pool=None)}
