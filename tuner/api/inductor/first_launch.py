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

from torch._dynamo import config as dynamo_config
from torch._inductor import async_compile, codecache
from torch._inductor import config as inductor_config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from triton import Config

from tunepool.api.inductor import fallback, hooks
from tunepool.api.inductor.descents import KernelDescent, can_descend, keep_from_varying, would_vary_its_cached_pick
from tunepool.api.inductor.kernels import use_inductors_compiler
from tunepool.api.inductor.user_kernels import UserKernel
from tunepool.runtime.host import env
from tunepool.runtime.torch_modes import is_capturing, outside_torch_modes
from tunepool.workloads.base import CannotIsolate

# Inductor takes about a second for one descent, and a pool about three to start.
_DESCENTS_THAT_REPAY_A_POOL = 3
_OTHER_WRAPPERS = ("cpp_wrapper", "fx_wrapper")  # these read each kernel's binary without launching it


class Demand:
    """The demand is the work that this process has seen so far, which decides whether descents use a pool."""

    def __init__(self) -> None:
        self.repays_a_pool = False
        self._early_descents: list[KernelDescent] = []  # those seen until then

    def add(self, descent: KernelDescent, compiles_ahead: bool) -> None:
        if not self.repays_a_pool:
            self._early_descents.append(descent)
            if len(self._early_descents) == _DESCENTS_THAT_REPAY_A_POOL:
                self.note_that_a_pool_pays()
        elif compiles_ahead:
            descent.compile_ahead()

    def note_that_a_pool_pays(self) -> None:
        """Have all descents from now on run in a pool, and also those that have not been launched yet."""
        self.repays_a_pool = True
        while self._early_descents:
            self._early_descents.pop(0).compile_ahead()


demand = Demand()
_deferred: weakref.WeakSet[Any] = weakref.WeakSet()  # Inductor's autotuners, also after their first launch


def defer_source(kernel_name: str, source: str) -> Any:
    """Return what `AsyncCompile.triton` would, but uncompiled, if a pool is to tune the kernel. Else return None."""
    if _serves_precompiled_kernels() or async_compile.CompiledTritonKernels.get(source) is not None:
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


def is_deferred(value: object) -> bool:
    """Return whether the value is a kernel that Inductor must not compile before its first launch."""
    return isinstance(value, CachingAutotuner) and value in _deferred


def _serves_precompiled_kernels() -> bool:
    """Return whether `torch.compiler.precompile` of torch 2.16 forbids all compiles, so that nothing is searched."""
    serving = sys.modules.get("torch.compiler._no_compile")
    return bool(serving and serving.is_compilation_forbidden())


def _defer(autotuner: Any, compiles_ahead: bool) -> bool:
    """Hide the kernel's `run` if it has a search for a pool. Return whether Inductor must not compile it yet."""
    if autotuner in _deferred:
        return True
    if autotuner.launchers or autotuner.compile_results:
        return False
    search: KernelDescent | UserKernel | None = None
    keeps_a_pick = False
    if autotuner.custom_kernel:
        search = UserKernel.of(autotuner)
    elif hooks.covers_generated_kernels():
        use_inductors_compiler()  # also for a kernel that is tuned already, so that its binary is found
        keeps_a_pick = would_vary_its_cached_pick(autotuner)
        search = KernelDescent.of(autotuner) if can_descend(autotuner) else None
    if search is None and not keeps_a_pick:
        return False
    _refuse_if_it_must_be_compiled_now(autotuner)
    if isinstance(search, KernelDescent):
        demand.add(search, compiles_ahead)
    _deferred.add(autotuner)
    if search is None:
        keep_from_varying(autotuner)
    else:
        autotuner.run = functools.partial(_first_run, autotuner, search, threading.RLock())
    return True


def _refuse_if_it_must_be_compiled_now(autotuner: Any) -> None:
    """Raise `CannotIsolate` if the program would behave otherwise with this kernel compiled at its first launch."""
    for wrapper in _OTHER_WRAPPERS:
        if getattr(inductor_config, wrapper) or getattr(V.graph, wrapper, False):
            raise CannotIsolate(f"its graph is compiled with {wrapper}")
    saving = sys.modules.get("torch.compiler._runtime_cache")
    if saving and saving.capturing():
        raise CannotIsolate("torch.compiler.precompile saves only the kernels that Inductor compiles itself")
    if dynamo_config.suppress_errors:  # Dynamo turns to eager code only after an error in a compile of its own
        try:
            autotuner._precompile_config(autotuner.configs[0])
        except Exception as error:
            raise CannotIsolate("its first config does not compile, and suppress_errors is set") from error


def _first_run(
    autotuner: Any, search: KernelDescent | UserKernel, lock: threading.RLock, /, *args: Any, **kwargs: Any
) -> Any:
    """Choose the kernel's config, and then launch it through Inductor's own `run`."""
    with lock:
        if "run" not in vars(autotuner):  # another thread was first
            return autotuner.run(*args, **kwargs)
        with ExitStack() as launch:
            began = time.time_ns()
            with outside_torch_modes():
                winner = _winner(autotuner, search, args, launch)
            nanoseconds = time.time_ns() - began
            if winner is not None:
                autotuner.configs = [winner]
            del autotuner.run
            returned = autotuner.run(*args, **kwargs)
        if winner is not None:
            _save(winner, autotuner, nanoseconds)  # only now, or a pick that has faulted would return in every run
        return returned


def _winner(autotuner: Any, search: KernelDescent | UserKernel, args: tuple[Any, ...], launch: ExitStack) -> Any:
    """Return the kernel's best config, or None if the search is Inductor's after all."""
    if not hooks.displaced:  # `uninstall` has come in between
        return None
    name = autotuner.fn.fn.__name__
    if autotuner.compile_results:
        fallback.announce_once(name, "Inductor has compiled it before its first launch")
        return None
    if is_capturing():
        fallback.announce_once(name, "its first launch is captured in a CUDA graph")
        return None
    if isinstance(search, UserKernel):
        return search.winner(args, launch)
    with closing(search), fallback.left_to_inductor(name):
        return search.winner(args, may_use_a_pool=demand.repays_a_pool)


def _save(winner: Config, autotuner: Any, nanoseconds: int) -> None:
    """Put the winner into Inductor's cache."""
    # A frozen process picks without timing, and Inductor would keep that pick even once there is a result.
    if autotuner.save_cache_hook and not env.frozen():
        autotuner.save_cache_hook(winner, nanoseconds, found_by_coordesc=getattr(winner, "found_by_coordesc", False))
