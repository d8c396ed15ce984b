"""`autotune_launch`: the calling convention that cuTile's users know, for its kernels and for Triton's."""

import math
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime import Autotuner

from tunepool.api.ranking import Obstacle
from tunepool.api.site import Site
from tunepool.api.subject import Subject
from tunepool.api.triton_kernel import TritonKernel
from tunepool.compat.recipe import Recipe
from tunepool.compat.sample_search import search_sample
from tunepool.compat.streams import on_stream
from tunepool.log import logger
from tunepool.options import Options
from tunepool.pool.pool import also_in_daemon, current_home
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.host import env
from tunepool.runtime.payload.arguments import input_signature, leaves_of
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.runtime.validation import check_seconds, plain_number
from tunepool.search.population import Population
from tunepool.store.clearing import forget_problems
from tunepool.store.store import Store
from tunepool.strategies.space import SpaceLike

_ORIGIN = "autotune_launch/"


@dataclass(frozen=True)
class TunedResult:
    tuned_config: Any
    grid: Any
    kernel: Any  #: with the winner's hints, to be launched as its language does
    tuning_record: list[tuple[Any, float]]  #: each timed config, with its milliseconds
    cache_hit: bool
    key: Hashable


@dataclass(frozen=True)
class _Choice:
    origin: str
    config: Any
    record: tuple[tuple[Any, float], ...]
    installed: Any
    hints: dict[str, Any]  # those of `installed`


# For each kernel, by key, store and GPU.
_chosen: "weakref.WeakKeyDictionary[Any, dict[Hashable, _Choice]]" = weakref.WeakKeyDictionary()


def autotune_launch(
    stream: Any,
    grid_fn: Callable[[Any], Any],
    kernel: Any,
    args_fn: Callable[[Any], tuple[Any, ...]],
    launch_args_fn: Callable[[Any], tuple[Any, ...]] | None = None,
    hints_fn: Callable[[Any], dict[str, Any]] | None = None,
    *,
    search_space: SpaceLike,
    key: Hashable | None = None,
    max_iter: int = 60,
    compiler_time_limit_sec: float = 10,
    seed: int | None = None,
    force_retune: bool = False,
    check: Check | None = DEFAULT_CHECK,
) -> TunedResult:
    """Launch a Triton or cuTile kernel once, with the fastest of at most `max_iter` configs.

    Args:
        stream: a `torch.cuda.Stream` or a raw handle, for the real launch; None for the current one.
        grid_fn: gives a config's grid. A config is any value.
        kernel: a function under `triton.jit`, and perhaps `triton.heuristics`, or one under `cuda.tile.kernel`.
        args_fn: gives a config's arguments. Trials run on copies of them.
        launch_args_fn: gives the arguments of the real launch, in place of `args_fn`.
        hints_fn: gives a config's compiler options, such as `num_warps`.
        search_space: a sequence or an iterator of configs, or a callable that gives one.
        key: results are kept per kernel and key. By default, the arguments' shapes, strides and dtypes.
        max_iter: the most configs to time.
        compiler_time_limit_sec: for each config's compile, in this call.
        seed: chooses the configs, where there are more than `max_iter`.
        force_retune: time again, and replace what is kept.
        check: how outputs are compared. A reference gets the arguments of one of the configs.

    Raises:
        NoValidConfig: every config failed.
    """
    subject = _subject_of(kernel)
    max_iter, seed = plain_number(max_iter), plain_number(seed)
    _check_options(max_iter, seed)
    check_seconds("compiler_time_limit_sec", compiler_time_limit_sec)
    options = Options(compile_timeout=compiler_time_limit_sec, force=force_retune, check=check)
    recipe, population = Recipe(subject, grid_fn, args_fn, launch_args_fn, hints_fn), Population(search_space)
    on_gpu = not subject.interpreted and torch.cuda.is_available()
    with on_stream(stream) if on_gpu else nullcontext():
        key = default_key(recipe.tensors(population.first)) if key is None else _hashable(key)
        known, place = (
            _chosen.setdefault(subject.kernel, {}),
            (key, current_home(), on_gpu and torch.cuda.current_device()),
        )
        hit, docket = True, None
        if force_retune or (choice := known.get(place)) is None:
            origin = _origin(subject, key)
            with outside_torch_modes():
                if env.in_worker():  # it is isolated already, and never opens a pool
                    configs = population.at(population.samples(max_iter, seed or 0)[0])
                    ranking = recipe.in_this_process(configs, Obstacle(""), Options())
                else:
                    site = Site(subject, key, origin, options)
                    configs, ranking = search_sample(site, recipe, population, max_iter, seed)
            winner = ranking.winner
            medians = zip(configs, (timing[0] for timing in ranking.timings), strict=True)
            record = tuple(pair for pair in medians if pair[1] < math.inf)
            choice = known[place] = _Choice(
                origin, configs[winner], record, ranking.installed, recipe.hints(configs[winner])
            )
            hit, docket = ranking.cache_hit, ranking.docket
        hints = recipe.hints(choice.config)
        hinted = (
            choice.installed if choice.installed and hints == choice.hints else subject.hinted(choice.config, hints)
        )
        grid, args = recipe.grid(choice.config), recipe.args(choice.config, for_real=True)
        if docket is not None:
            docket.imprint_of = lambda index: input_signature({"": subject.as_tensors(args)})
            docket.inputs_proven &= launch_args_fn is None
        with docket.watching(winner) if docket else nullcontext():
            subject.launch(hinted, grid, args)
    return TunedResult(choice.config, grid, hinted, list(choice.record), hit, key)


def clear_autotune_cache(kernel: Any = None, key: Hashable | None = None) -> None:
    """Forget all results of `autotune_launch`, or one kernel's, or those of one kernel and key."""
    if kernel is None and key is not None:
        raise ValueError("a key belongs to a kernel: pass the kernel too")
    prefix = _ORIGIN if kernel is None else _origin(_subject_of(kernel), None if key is None else _hashable(key))
    for known in list(_chosen.values()):
        for place, choice in list(known.items()):
            if choice.origin.startswith(prefix):
                known.pop(place, None)
    home = Store(current_home(), lambda text: logger.error("%s", text))
    with home.up_to_date("read") as database:
        problems = [problem for problem in database.problems() if problem.origin.startswith(prefix)]
    with also_in_daemon(problems):
        forget_problems(home, (problem.id for problem in problems))


def _origin(subject: Subject, key: object) -> str:
    """Without a key, how those of all the kernel's keys begin."""
    return f"{_ORIGIN}{subject.identity}/" + ("" if key is None else f"{fingerprint((key,))}/")


def _subject_of(kernel: Any) -> Subject:
    if (cutile := sys.modules.get("cuda.tile")) is not None and isinstance(kernel, cutile.kernel):
        from tunepool.adapters.cutile import TileKernel

        return TileKernel(kernel)
    try:
        subject = TritonKernel(kernel)
    except TypeError:
        raise TypeError(f"expected a function under @triton.jit or @cuda.tile.kernel, got {kernel!r}") from None
    while kernel is not subject.kernel:
        if isinstance(kernel, Autotuner):
            raise TypeError("the kernel has an autotuner of its own: pass the function under it")
        kernel = kernel.fn
    return subject


def _check_options(max_iter: object, seed: object) -> None:
    if isinstance(max_iter, bool) or not isinstance(max_iter, int):
        raise TypeError(f"max_iter must be an integer, not {max_iter!r}")
    if max_iter < 1:
        raise ValueError(f"max_iter must be at least 1, not {max_iter}")
    if seed is not None and not isinstance(seed, int):
        raise TypeError(f"seed must be an integer or None, not {seed!r}")


def _hashable(key: Hashable) -> Hashable:
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(f"key must be hashable: {error}") from None
    return key


def default_key(args: tuple[Any, ...]) -> Hashable:
    return tuple(
        (tuple(leaf.shape), leaf.stride(), str(leaf.dtype)) if isinstance(leaf, torch.Tensor) else type(leaf).__name__
        for _, leaf in leaves_of({"": args})
    )
