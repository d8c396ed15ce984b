"""`tunepool.autotune`: Triton's autotuner, with its search done by a pool."""

import dataclasses
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from triton import Config, knobs
from triton.runtime import Autotuner

from tunepool.api.kernel_search import KernelCall, search_kernel
from tunepool.client.driver import Options
from tunepool.client.pool import Pool
from tunepool.protocol import settings
from tunepool.protocol.triton.kernels import is_interpreted
from tunepool.protocol.triton.record import innermost_kernel

# Kept beside the autotuners rather than in them, which must stay fit for pickling and forking.
_search_locks: "weakref.WeakKeyDictionary[Autotuner, threading.Lock]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_search_locks.clear)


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
    timeout: float = 30,
    compile_timeout: float = 120,
    force: bool = False,
    pool: Pool | None = None,
) -> Callable[[Any], Autotuner]:
    """A drop-in for `triton.autotune`. The keyword-only options are those of `tunepool.tune`."""
    options = Options(timeout, compile_timeout, force, pool)

    def decorator(fn: Any) -> Autotuner:
        innermost_kernel(fn)
        tuner = PoolAutotuner(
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
        tuner.search_options = options
        return tuner

    return decorator


class PoolAutotuner(Autotuner):  # type: ignore[misc]
    search_options: Options

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) > 1:
            key = self._tuning_key(args, kwargs)
            config = self.cache.get(key)
            if config is None:
                if settings.in_worker():
                    return self._tune_in_place(args, kwargs)
                config = self._search_once(key, args, kwargs)
        else:
            config = self.configs[0]
        self.best_config = config
        values = config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(self._named(args) | kwargs | values)
        return self.fn.run(*args, **kwargs, **values)

    def _named(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.arg_names, args, strict=False))

    def _tuning_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The same as Triton's, since programs look into `.cache`."""
        named = self._named(args)
        named.update((name, value) for name, value in kwargs.items() if name in self.arg_names)
        values = [named[name] for name in self.keys if name in named]
        return (*values, *[str(value.dtype) for value in named.values() if hasattr(value, "dtype")])

    def _search_once(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        with _search_locks.setdefault(self, threading.Lock()):
            if key not in self.cache:
                self.cache[key] = self._search(key, args, kwargs)
            return self.cache[key]

    def _search(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        name = self.base_fn.__name__
        if self._do_bench is not None:
            unused = "do_bench, warmup, rep and use_cuda_graph are not used"
            warnings.warn(f"{name}: tunepool times configs in its own way; {unused}", stacklevel=5)
        began = time.monotonic()
        self.nargs: dict[str, Any] | None = self._named(args)  # where Triton's pruning looks for them
        try:
            configs = list(self.prune_configs(kwargs))
        finally:
            self.nargs = None
        result = search_kernel(KernelCall(self, key, args, kwargs), configs, self.search_options)
        self.bench_time = time.monotonic() - began
        self.configs_timings = {trial.config: _quantiles_ms(trial.samples) for trial in result.trials}
        winner = result.best.config
        self.pre_hook(self._named(args) | kwargs | winner.all_kwargs(), reset_only=True)
        if knobs.autotuning.print:
            print(
                f"Triton autotuning for function {name},\nwith key as {key},\n"
                f"finished after {self.bench_time:.2f}s,\nbest config selected: {winner};"
            )
        return winner

    def _tune_in_place(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A worker never opens a pool, and is isolated already."""
        if self._do_bench is None and is_interpreted(innermost_kernel(self.fn)):
            self.do_bench = _wall_clock
        return super().run(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "search_options": dataclasses.replace(self.search_options, pool=None)}


def _quantiles_ms(samples: Sequence[float]) -> list[float]:
    """The median and the 20th and 80th percentiles, as Triton keeps them."""
    ordered = sorted(samples) or [float("inf")]
    return [ordered[int(len(ordered) * fraction)] / 1000 for fraction in (0.5, 0.2, 0.8)]


def _wall_clock(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    began = time.perf_counter()
    launch()
    return [(time.perf_counter() - began) * 1000] * len(quantiles)
