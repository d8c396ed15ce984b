"""Helion's own searches, with every candidate compiled, checked and timed in tunepool's workers."""

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import psutil

from tunepool.options import Options
from tunepool.pool.pool import Pool

_VERSIONS = "1.5.0", "1.5.1", "1.5.2", "1.6.0", "1.6.1"  # it leans on internals, which change even in a patch release

try:
    if (_installed := metadata.version("helion")) not in _VERSIONS:
        raise ImportError(f"Helion {_installed} is installed")
    from helion.autotuner.base_search import BaseSearch, PopulationBasedSearch
    from helion.autotuner.effort_profile import get_effort_profile
    from helion.runtime.settings import default_autotuner_fn

    from tunepool.adapters.helion_provider import TunepoolProvider, refuse_what_cannot_be_served, seeded
    from tunepool.adapters.helion_trials import is_forced
except ImportError as error:
    raise ImportError(
        f"{error}. tunepool needs Helion {_VERSIONS[0]} to {_VERSIONS[-1]}, which its extra `helion` installs; "
        "with torch 2.11, only helion==1.5.0 can be imported"
    ) from error

__all__ = ["TunepoolProvider", "autotuner"]

_CLOCK_SLACK_SECONDS = 60


def autotuner(
    search: Callable[..., Any] | None = None, *, pool: Pool | None = None, **options: object
) -> Callable[..., Any]:
    """An `autotuner_fn` for `helion.kernel`, with which no candidate is compiled or launched in this process.

    Args:
        search: a search class of Helion's, or another `autotuner_fn`. By default, what Helion would choose.
        pool: the pool to use, in place of the default one.
        options: for the search, like those of `kernel.autotune`.
    """
    if search is not None and not callable(search):
        raise TypeError(f"search must be a search class of Helion's or an autotuner_fn, not {search!r}")
    return _Autotuner(search or default_autotuner_fn, Options(pool=pool).pool, options)


class _Autotuner:
    def __init__(self, search: Callable[..., Any], pool: Pool | None, options: dict[str, object]) -> None:
        self.search, self.pool, self.options = search, pool, options

    def __deepcopy__(self, memo: object) -> "_Autotuner":
        return self  # Helion copies its settings for its logs, and a pool cannot be copied

    def __call__(self, kernel: Any, args: Sequence[object], **options: object) -> Any:
        refuse_what_cannot_be_served(kernel)
        kernel._tunepool, settings = self, kernel.settings  # the kernel's own autotuner_fn may only wrap this one
        if _is_from_the_clock(settings.autotune_random_seed) and not is_forced(settings):
            settings.autotune_random_seed = 0  # a search resumes by coming back to the same configs
        with seeded(settings.autotune_random_seed):  # RandomSearch draws before Helion applies the seed
            return self.search(kernel, args, **self._from_the_effort(settings) | self.options | options)

    def _from_the_effort(self, settings: Any) -> dict[str, object]:
        search: Any = self.search
        if not hasattr(search, "get_kwargs_from_profile"):
            return {}
        found = search.get_kwargs_from_profile(get_effort_profile(settings.autotune_effort), settings)
        return {name: value for name, value in found.items() if name in inspect.signature(search).parameters}


def _is_from_the_clock(seed: int) -> bool:
    """Helion's default is the time in milliseconds, modulo 2**32, and nothing else tells it from a chosen seed."""
    age_ms = (int(time.time() * 1000) - seed) % 2**32
    return bool(age_ms < (time.time() - psutil.Process().create_time() + _CLOCK_SLACK_SECONDS) * 1000)


def _adopt(search: Any, provider: Callable[..., TunepoolProvider]) -> None:
    search._benchmark_provider_cls = provider
    choose = search._autotune
    search._autotune = lambda: search.benchmark_provider._confirm(choose())
    if isinstance(search, PopulationBasedSearch):
        # With any provider but its own, Helion would time its finalists in this process.
        search.final_selection, rebenchmark = None, search.rebenchmark
        search.rebenchmark = lambda members, **how: rebenchmark(members, **how | {"use_isolated": True})


def _prepare(search: Any, prepare: Callable[[Any], None] = BaseSearch._prepare) -> None:
    """Every search begins here, also those that no `autotuner_fn` makes: for `configs=`, or inside another search."""
    if not search._prepared:
        chosen = search.settings.autotuner_fn
        if chosen is autotuner:  # with `configs=`, Helion would never call it, and tune in this process
            raise TypeError("autotuner_fn must be autotuner(), not autotuner")
        owner = chosen if isinstance(chosen, _Autotuner) else getattr(search.kernel, "_tunepool", None)
        if owner is not None:
            _adopt(search, functools.partial(TunepoolProvider, pool=owner.pool))
        elif search._benchmark_provider_cls is TunepoolProvider:
            _adopt(search, TunepoolProvider)
    prepare(search)


BaseSearch._prepare = _prepare
