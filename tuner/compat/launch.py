"""`autotune_launch` has the calling convention that cuTile's users know, and takes its kernels and Triton's."""

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.runtime import Autotuner

from tunepool.log import logger
from tunepool.options import DEFAULT_OPTIONS, RANDOM, Options, SearchPolicy, Timing
from tunepool.pool.pool import also_in_daemon, current_home
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.arguments import leaves_of
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.runtime.triton.kernels import innermost_kernel
from tunepool.runtime.validation import check_seconds, plain_number
from tunepool.search.crashes import CrashRecorder
from tunepool.search.sampled import MOST_READ
from tunepool.search.search import Search
from tunepool.store.clearing import forget_problems
from tunepool.store.store import Store
from tunepool.strategies.space import Listed, SpaceLike, configs_of, iterable_of
from tunepool.workloads.kernel import KernelWorkload, timings_ms
from tunepool.workloads.launch_spec import LaunchSpec, signature_of
from tunepool.workloads.triton import TritonWorkload

_ORIGIN = "autotune_launch/"


@dataclass(frozen=True)
class TunedResult:
    """A tuned result is what `autotune_launch` has chosen and launched."""

    tuned_config: Any
    grid: Any
    kernel: Any  #: with the winner's hints, to be launched as its language does
    tuning_record: list[tuple[Any, float]]  #: each timed config, with its milliseconds
    cache_hit: bool
    key: Hashable


@dataclass(frozen=True)
class _Choice:
    """A choice is the winner that this process keeps for one kernel and key."""

    origin: str
    config: Any
    record: tuple[tuple[Any, float], ...]
    kernel: Any  # with the winner's binary, in a language where that is a new kernel
    hints: dict[str, Any]  # those that `kernel` has


class _LazyConfigs:
    """These are the configs of a space, which is read no further than need be. Most calls need only the first."""

    def __init__(self, space: SpaceLike) -> None:
        self._space = space

    @cached_attribute
    def _opened(self) -> tuple[Any, Sequence[Any] | Iterator[Any]]:
        given = iterable_of(self._space)
        rest = iter(given)
        (first,) = configs_of(itertools.islice(rest, 1))
        return first, given if isinstance(given, Sequence) else itertools.chain([first], rest)

    def first(self) -> Any:
        return self._opened[0]

    def as_space(self) -> Listed:
        _, configs = self._opened
        return Listed(configs if isinstance(configs, Sequence) else list(itertools.islice(configs, MOST_READ)))


# This has the choices of each kernel, by key, store and GPU.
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
    spec = LaunchSpec(grid_fn, args_fn, launch_args_fn, hints_fn)
    workload = _workload_of(kernel, spec, check)
    max_iter = plain_number(max_iter)
    seed = plain_number(seed)
    _check_options(max_iter, seed, compiler_time_limit_sec)
    configs = _LazyConfigs(search_space)
    on_gpu = not workload.is_interpreted and torch.cuda.is_available()
    with on_stream(stream) if on_gpu else nullcontext():
        key = default_key(spec.trial_args(workload, configs.first())) if key is None else _hashable(key)
        choices = _chosen.setdefault(workload.kernel, {})
        place = key, current_home(), torch.cuda.current_device() if on_gpu else None
        choice = None if force_retune else choices.get(place)
        if choice is not None:
            grid, launched = _launch(workload, spec, choice)
            return TunedResult(choice.config, grid, launched, list(choice.record), True, key)
        workload = replace(workload, key=key, origin=_origin(workload, key))
        if env.frozen():
            choice, crashes, position = _frozen_choice(workload, spec, configs.as_space())
            choices[place] = choice
            grid, launched = _launch(workload, spec, choice, crashes, position)
            return TunedResult(choice.config, grid, launched, list(choice.record), True, key)
        policy = SearchPolicy(RANDOM, max_trials=max_iter, seed=None if seed is None else int(seed))
        options = Options(
            policy=policy, keeps_sample=True, compile_timeout=compiler_time_limit_sec, force=force_retune, check=check
        )
        with outside_torch_modes():
            search = Search(workload, configs.as_space(), options)
            result = search.run()
        medians = [(trial.config, timing[0]) for trial, timing in zip(result.trials, timings_ms(result), strict=True)]
        record = tuple((config, median) for config, median in medians if median < math.inf)
        winner = result.best.config
        choice = choices[place] = _Choice(workload.origin, winner, record, result.kernel, spec.hints(winner))
        grid, launched = _launch(workload, spec, choice, search.crashes, result.best.position)
        return TunedResult(winner, grid, launched, list(record), result.cache_hit, key)


def clear_autotune_cache(kernel: Any = None, key: Hashable | None = None) -> None:
    """Forget all results of `autotune_launch`, or one kernel's, or those of one kernel and key."""
    if kernel is None and key is not None:
        raise ValueError("a key belongs to a kernel: pass the kernel too")
    prefix = _ORIGIN
    if kernel is not None:
        never_launched = LaunchSpec(grid_fn=tuple, args_fn=tuple)
        prefix = _origin(_workload_of(kernel, never_launched, None), None if key is None else _hashable(key))
    for choices in list(_chosen.values()):
        for place, choice in list(choices.items()):
            if choice.origin.startswith(prefix):
                choices.pop(place, None)
    store = Store(current_home(), lambda text: logger.error("%s", text))
    with store.opened("read") as database:
        problems = [problem for problem in database.problems() if problem.origin.startswith(prefix)]
    with also_in_daemon(problems):
        forget_problems(store, (problem.id for problem in problems))


def default_key(args: tuple[Any, ...]) -> Hashable:
    """Return the key of a launch that has none of the user's: its tensors' layouts, and its other arguments' types."""
    return tuple(
        (tuple(leaf.shape), leaf.stride(), str(leaf.dtype)) if isinstance(leaf, torch.Tensor) else type(leaf).__name__
        for _, leaf in leaves_of({"": args})
    )


def on_stream(stream: Any) -> AbstractContextManager[object]:
    """Return a context in which that stream is torch's current one."""
    if stream is None or isinstance(stream, torch.cuda.Stream):
        return torch.cuda.stream(stream)
    # An older CuPy stream has only `ptr`.
    handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else getattr(stream, "ptr", stream)
    if isinstance(handle, bool) or not isinstance(handle, int):
        raise TypeError(f"stream must be a torch.cuda.Stream, a raw handle or None, not {type(stream).__name__}")
    return torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream())


def _frozen_choice(
    workload: KernelWorkload, spec: LaunchSpec, space: Listed
) -> tuple[_Choice, CrashRecorder | None, int]:
    """Return the choice of a frozen process, with what watches its first launch, and its config's position."""
    from tunepool.recordings.choosing import choice_for
    from tunepool.recordings.saving import UnsavedLaunch

    with outside_torch_modes():
        found, _ = choice_for(UnsavedLaunch(workload, space, DEFAULT_OPTIONS, buckets={}))
    assert found is not None
    config = space.at(found.position)
    record = () if found.time_us is None else ((config, found.time_us / 1000),)
    return _Choice(workload.origin, config, record, found.kernel, spec.hints(config)), found.crashes, found.position


def _launch(
    workload: KernelWorkload, spec: LaunchSpec, choice: _Choice, crashes: CrashRecorder | None = None, position: int = 0
) -> tuple[Any, Any]:
    """Launch the chosen config, and return its grid and kernel. A launch that follows its search is watched."""
    hints = spec.hints(choice.config)
    kernel = choice.kernel
    if not kernel or hints != choice.hints:
        kernel = workload.with_hints(choice.config, hints)
    grid = spec.grid(choice.config)
    args = spec.real_args(workload, choice.config)
    watch: AbstractContextManager[None] = nullcontext()
    if crashes is not None:
        crashes.some_config_has_run &= spec.launch_args_fn is None  # else the trials have run on other inputs
        signature = signature_of(workload, args) if crashes.may_blame_inputs(position) else ""
        watch = crashes.watching(position, signature)
    with watch:
        workload.launch(kernel, grid, args)
    return grid, kernel


def _workload_of(kernel: Any, spec: LaunchSpec, check: Check | None) -> KernelWorkload:
    """Return a workload in the kernel's language, which has no key or origin yet."""
    cutile = sys.modules.get("cuda.tile")
    if cutile is not None and isinstance(kernel, cutile.kernel):
        from tunepool.adapters.cutile import CuTileWorkload

        return CuTileWorkload(widest_kernel=kernel, convention=spec, key=None, origin="", check=check, timing=Timing())
    try:
        innermost = innermost_kernel(kernel)
    except TypeError:
        raise TypeError(f"expected a function under @triton.jit or @cuda.tile.kernel, got {kernel!r}") from None
    wrapper = kernel
    while wrapper is not innermost:
        if isinstance(wrapper, Autotuner):
            raise TypeError("the kernel has an autotuner of its own: pass the function under it")
        wrapper = wrapper.fn
    return TritonWorkload(fn=kernel, convention=spec, key=None, origin="", check=check, timing=Timing())


def _origin(workload: KernelWorkload, key: object) -> str:
    """Return the origin by which the store knows a kernel and key. Without a key, return how all the kernel's begin."""
    prefix = f"{_ORIGIN}{workload.code_id}/"
    return prefix if key is None else f"{prefix}{fingerprint((key,))}/"


def _check_options(max_iter: object, seed: object, compile_seconds: object) -> None:
    if isinstance(max_iter, bool) or not isinstance(max_iter, int):
        raise TypeError(f"max_iter must be an integer, not {max_iter!r}")
    if max_iter < 1:
        raise ValueError(f"max_iter must be at least 1, not {max_iter}")
    if seed is not None and not isinstance(seed, int):
        raise TypeError(f"seed must be an integer or None, not {seed!r}")
    check_seconds("compiler_time_limit_sec", compile_seconds)


def _hashable(key: Hashable) -> Hashable:
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(f"key must be hashable: {error}") from None
    return key
