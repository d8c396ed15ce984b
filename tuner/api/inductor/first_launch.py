"""A kernel that Inductor tunes at its first launch is not compiled until then, when a pool finds its config.

Such a kernel's own `run` is hidden for one call. So every later launch runs nothing of tunepool's.
"""

import functools
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any

from torch._inductor import async_compile, codecache
from triton import Config

from tunepool.api.inductor import fallback, hooks
from tunepool.api.inductor.descents import KernelDescent, can_descend, keep_from_varying, would_vary_its_cached_pick
from tunepool.api.inductor.kernels import use_inductors_compiler
from tunepool.api.inductor.user_kernels import UserKernel
from tunepool.runtime.host import env
from tunepool.runtime.torch_modes import is_capturing, outside_torch_modes

# Inductor takes about a second for one descent, and a pool about three to start.
_DESCENTS_THAT_REPAY_A_POOL = 3

_deferred: weakref.WeakSet[Any] = weakref.WeakSet()  # Inductor's autotuners, also after their first launch
_early_descents: list[KernelDescent] | None = []  # those seen before a pool was known to pay; None from then on


def defer_source(kernel_name: str, source: str) -> Any:
    """Return what `AsyncCompile.triton` would, but uncompiled, if a pool is to tune the kernel. Else return None."""
    if _is_precompiling() or async_compile.CompiledTritonKernels.get(source) is not None:
        return None
    autotuner = getattr(codecache.PyCodeCache.load(source), kernel_name)
    if not _defer(autotuner, compiles_ahead=True):
        return None
    if async_compile.get_compile_threads() <= 1:
        return autotuner
    done: Future[None] = Future()
    done.set_result(None)
    return codecache.LambdaFuture(lambda: autotuner, future=done)


def defer_fusion_candidate(autotuner: Any) -> None:
    """Have a pool tune a kernel that Inductor is about to launch in order to time it."""
    _defer(autotuner, compiles_ahead=False)


def note_that_a_pool_pays() -> None:
    """Have all descents from now on run in a pool, and also those that have not been launched yet."""
    global _early_descents
    descents = _early_descents or []
    _early_descents = None
    for descent in descents:
        descent.compile_ahead()


def _is_precompiling() -> bool:
    """Return whether `torch.compiler.precompile` of torch 2.16 saves or serves kernels, which must be Inductor's."""
    saving = sys.modules.get("torch.compiler._runtime_cache")
    serving = sys.modules.get("torch.compiler._no_compile")
    return bool((saving and saving.capturing()) or (serving and serving.is_compilation_forbidden()))


def _defer(autotuner: Any, compiles_ahead: bool) -> bool:
    """Hide the kernel's `run` if it has a search for a pool. Return whether Inductor must not compile it yet."""
    if autotuner in _deferred:
        return True
    if autotuner.launchers or autotuner.compile_results:
        return False
    search: KernelDescent | UserKernel | None = None
    if autotuner.custom_kernel:
        search = UserKernel.of(autotuner)
    elif hooks.covers_generated_kernels():
        use_inductors_compiler()  # also for a kernel that is tuned already, so that its binary is found
        if would_vary_its_cached_pick(autotuner):
            keep_from_varying(autotuner)
            _deferred.add(autotuner)
            return True
        search = KernelDescent.of(autotuner) if can_descend(autotuner) else None
    if search is None:
        return False
    if isinstance(search, KernelDescent):
        _count(search, compiles_ahead)
    _deferred.add(autotuner)
    autotuner.run = functools.partial(_first_run, autotuner, search, threading.RLock())
    return True


def _count(descent: KernelDescent, compiles_ahead: bool) -> None:
    if _early_descents is not None:
        _early_descents.append(descent)
        if len(_early_descents) == _DESCENTS_THAT_REPAY_A_POOL:
            note_that_a_pool_pays()
    elif compiles_ahead:
        descent.compile_ahead()


def _first_run(
    autotuner: Any, search: KernelDescent | UserKernel, lock: threading.RLock, /, *args: Any, **kwargs: Any
) -> Any:
    """Choose the kernel's config, and then launch it through Inductor's own `run`."""
    with lock, ExitStack() as launch:
        if "run" in vars(autotuner):  # or else another thread was first
            began = time.time_ns()
            with outside_torch_modes():
                winner = _winner(autotuner, search, args, launch)
            if winner is not None:
                _keep_only(winner, autotuner, time.time_ns() - began)
            del autotuner.run
        return autotuner.run(*args, **kwargs)


def _winner(autotuner: Any, search: KernelDescent | UserKernel, args: tuple[Any, ...], launch: ExitStack) -> Any:
    """Return the kernel's best config, or None if the search is Inductor's after all."""
    if not hooks.displaced or autotuner.compile_results:  # `uninstall`, or Inductor's compile, has come in between
        return None
    name = autotuner.fn.fn.__name__
    if is_capturing():
        fallback.announce_once(name, "its first launch is captured in a CUDA graph")
        return None
    if isinstance(search, UserKernel):
        return search.winner(args, launch)
    with closing(search), fallback.left_to_inductor(name):
        return search.winner(args) if _early_descents is None else None


def _keep_only(winner: Config, autotuner: Any, nanoseconds: int) -> None:
    """Make the winner the kernel's only config, here and in Inductor's cache."""
    autotuner.configs = [winner]
    # A frozen process picks without timing, and Inductor would keep that pick even once there is a result.
    if autotuner.save_cache_hook and not env.frozen():
        autotuner.save_cache_hook(winner, nanoseconds, found_by_coordesc=getattr(winner, "found_by_coordesc", False))
