"""The Helion adapter, which runs Helion's own searches but compiles, checks and times their configs in a pool."""

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import psutil

from tunepool.options import Options
from tunepool.pool.pool import Pool

# The adapter uses Helion's internals, which change even in a patch release.
_VERSIONS = ("1.5.0", "1.5.1", "1.5.2", "1.6.0", "1.6.1")

try:
    _installed = metadata.version("helion")
    if _installed not in _VERSIONS:
        raise ImportError(f"Helion {_installed} is installed")
    from helion.autotuner.base_search import BaseSearch, PopulationBasedSearch
    from helion.autotuner.effort_profile import get_effort_profile
    from helion.runtime.settings import default_autotuner_fn

    from tunepool.adapters.helion_batches import is_forced
    from tunepool.adapters.helion_provider import TunepoolProvider, require_supported, seeded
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
    """Return an `autotuner_fn` for `helion.kernel`, with which no candidate is compiled or launched in this process.

    Args:
        search: a search class of Helion's, or another `autotuner_fn`. By default, what Helion would choose.
        pool: the pool to use, in place of the default one.
        options: the search's options, like those of `kernel.autotune`.
    """
    if search is not None and not callable(search):
        raise TypeError(f"search must be a search class of Helion's or an autotuner_fn, not {search!r}")
    Options(pool=pool)  # this raises unless it is a pool
    return _AutotunerFn(search or default_autotuner_fn, pool, options)


class _AutotunerFn:
    """This `autotuner_fn` makes one of Helion's searches, and marks its kernel for `_prepare_search`."""

    def __init__(self, search: Callable[..., Any], pool: Pool | None, options: dict[str, object]) -> None:
        self.search = search
        self.pool = pool
        self.options = options

    def __deepcopy__(self, memo: object) -> "_AutotunerFn":
        return self  # Helion copies its settings for its logs, and a pool cannot be copied

    def __call__(self, kernel: Any, args: Sequence[object], **options: object) -> Any:
        require_supported(kernel)
        kernel._tunepool = self  # the settings do not always show it: their `autotuner_fn` may only wrap this one
        settings = kernel.settings
        if _is_from_the_clock(settings.autotune_random_seed) and not is_forced(settings):
            settings.autotune_random_seed = 0  # a search resumes by coming back to the same configs
        with seeded(settings.autotune_random_seed):  # RandomSearch draws before Helion applies the seed
            all_options = self._options_of_the_effort(settings) | self.options | options
            return self.search(kernel, args, **all_options)

    def _options_of_the_effort(self, settings: Any) -> dict[str, object]:
        """Return the options that `autotune_effort` stands for, as far as the search takes them."""
        search: Any = self.search
        if not hasattr(search, "get_kwargs_from_profile"):
            return {}
        options = search.get_kwargs_from_profile(get_effort_profile(settings.autotune_effort), settings)
        return {name: value for name, value in options.items() if name in inspect.signature(search).parameters}


def _is_from_the_clock(seed: int) -> bool:
    """Return whether a seed is Helion's default, which is the time in milliseconds modulo 2**32.

    Nothing but its value tells that from a seed that the user has chosen.
    """
    now = time.time()
    seed_age_ms = (int(now * 1000) - seed) % 2**32
    process_age_seconds = now - psutil.Process().create_time()
    return bool(seed_age_ms < (process_age_seconds + _CLOCK_SLACK_SECONDS) * 1000)


def _install_provider(search: Any, provider: Callable[..., TunepoolProvider]) -> None:
    """Make one search do all its timing through the provider, and have the provider confirm its final choice."""
    search._benchmark_provider_cls = provider
    choose = search._autotune

    def choose_and_confirm() -> Any:
        return search.benchmark_provider._confirm(choose())

    search._autotune = choose_and_confirm
    if not isinstance(search, PopulationBasedSearch):
        return
    # With any provider but its own, Helion would time its finalists in this process.
    search.final_selection = None
    rebenchmark = search.rebenchmark

    def rebenchmark_isolated(members: Any, **options: object) -> Any:
        options["use_isolated"] = True
        return rebenchmark(members, **options)

    search.rebenchmark = rebenchmark_isolated


def _prepare_search(search: Any, helions_prepare: Callable[[Any], None] = BaseSearch._prepare) -> None:
    """Install the provider in a search that asks for tunepool, and then prepare the search as Helion does.

    Every search begins here, also those that no `autotuner_fn` makes: one for `configs=`, or one inside another search.
    """
    if not search._prepared:
        autotuner_fn = search.settings.autotuner_fn
        if autotuner_fn is autotuner:  # with `configs=`, Helion would never call it, and would tune in this process
            raise TypeError("autotuner_fn must be autotuner(), not autotuner")
        if not isinstance(autotuner_fn, _AutotunerFn):
            autotuner_fn = getattr(search.kernel, "_tunepool", None)
        if autotuner_fn is not None:
            _install_provider(search, functools.partial(TunepoolProvider, pool=autotuner_fn.pool))
        elif search._benchmark_provider_cls is TunepoolProvider:
            _install_provider(search, TunepoolProvider)
    helions_prepare(search)


BaseSearch._prepare = _prepare_search
