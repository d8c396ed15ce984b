"""This module records a Triton launch in the caller without compiling it, and later supplies its binary."""

import copy
import functools
import inspect
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from triton import knobs
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITFunction, create_function_from_signature

from tunepool.protocol.types import Target
from tunepool.runtime.host import env
from tunepool.runtime.payload.arguments import StandIns, like
from tunepool.runtime.torch_modes import without_traces
from tunepool.runtime.triton.compile import (
    Binary,
    NamedGpu,
    Specialization,
    StagesHook,
    gpu_target,
    load_binary,
)
from tunepool.runtime.triton.kernels import innermost_kernel, is_interpreted
from tunepool.runtime.triton.launch import Hook, Hooks, Launch


@dataclass(frozen=True)
class DryRun:
    """A dry run has what one launch of a kernel would have compiled and run."""

    launch: Launch
    specialization: Specialization | None  # None under Triton's interpreter
    key: str  # under which the JIT looks for the binary
    arguments: dict[str, Any]  # as the JIT passes them to the binary; empty under the interpreter


class NeverLaunched(RuntimeError):
    """A wrapper around the kernel has returned without launching it."""


class Recorder:
    """A recorder records launches of one kernel for one kind of GPU. It changes no object that others can see."""

    def __init__(self, wrapped: Any, target: Target | None, stages_hook: StagesHook | None = None) -> None:
        """Record for this target, or with None for the interpreter.

        The stages hook in Triton's knobs is ignored, since another thread may have set it for its own compile.
        """
        self._kernel = innermost_kernel(wrapped)
        self._wrappers = self._copy_wrappers(wrapped)
        self._jit = None if target is None else _DryRunJit(self._kernel, target, stages_hook)
        self._stand_ins = StandIns(saves_memory=env.frozen())

    def _copy_wrappers(self, wrapped: Any) -> Any:
        if wrapped is self._kernel:
            return _KernelStub(wrapped)
        wrapper = copy.copy(wrapped)
        wrapper.fn = self._copy_wrappers(wrapped.fn)
        return wrapper

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: Hooks) -> DryRun:
        """Run the wrappers and the JIT up to the compile. `kwargs` holds the config's values, `grid` and `warmup`."""
        try:
            with without_traces():
                args, kwargs = self._with_block_shapes(args, kwargs, hooks)
                self._wrappers.run(*args, **kwargs)
        except _Launched as launched:
            jit_args, jit_kwargs = launched.call
        else:
            raise NeverLaunched("a wrapper under the autotuner does not launch the kernel through its `run`")
        grid = jit_kwargs.pop("grid")
        del jit_kwargs["warmup"]
        if self._jit is None:
            specialization = None
            key = ""
            arguments: dict[str, Any] = {}
            if callable(grid):
                grid = grid(_bind_arguments(self._kernel, jit_args, jit_kwargs))
        else:
            specialization, key, arguments, grid = self._jit.run(jit_args, jit_kwargs, grid)
        grid = tuple(map(operator.index, grid))
        for_hooks = {} if hooks == Hooks() else self._named(args, kwargs) | {"grid": grid}
        return DryRun(Launch(jit_args, jit_kwargs, grid, hooks, for_hooks), specialization, key, arguments)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._kernel.arg_names, args, strict=False)) | kwargs

    def _with_block_shapes(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: Hooks
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Let the hooks set the block shapes of descriptors, on copies. Nothing else of theirs affects a compile."""
        if not hooks.before or not any(map(_holds_descriptor, (*args, *kwargs.values()))):
            return args, kwargs
        originals = (args, tuple(kwargs.values()))
        args, values = _with_real_tensors(self._run_on_stand_ins(hooks.before, args, kwargs), originals)
        return args, dict(zip(kwargs, values, strict=True))

    def try_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: Hooks) -> None:
        """Run one config's hooks in this process on copies of the arguments, and raise what they raise."""
        after = [] if hooks.after is None else [functools.partial(hooks.after, exception=None)]
        with without_traces():
            self._run_on_stand_ins([*hooks.before, *after], args, kwargs)

    def _run_on_stand_ins(self, hooks: Sequence[Hook], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the stand-ins for the positional arguments and for the values of the others."""

        def run(stand_ins: Any) -> Any:
            arguments = self._named(stand_ins[0], dict(zip(kwargs, stand_ins[1], strict=True)))
            for hook in hooks:
                hook(arguments)
            return stand_ins

        with torch.no_grad():  # autograd would forbid writing to a copy
            return self._stand_ins.call(run, (args, tuple(kwargs.values())))


class _Launched(BaseException):
    """This carries the kernel's arguments out of its wrappers, past any `except Exception` of theirs."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.call = args, kwargs


class _KernelStub:
    """A kernel stub takes the kernel's place under its wrappers, and raises in place of launching."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def run(self, *args: Any, **kwargs: Any) -> None:
        raise _Launched(args, kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _bind_arguments(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = inspect.signature(kernel.fn).bind(*args, **parameters)
    bound.apply_defaults()
    return bound.arguments


class _DryRunJit:
    """This runs Triton's own `JITFunction.run` on a copy of the kernel, so that its choices are Triton's."""

    def __init__(self, kernel: Any, target: Target, stages_hook: StagesHook | None) -> None:
        assert not is_interpreted(kernel)
        kernel.cache_key  # noqa: B018 - fills in the globals that `run` checks for changes
        backend = make_backend(gpu_target(target))
        binder = create_function_from_signature(kernel.signature, kernel.params, backend)
        self._target = target
        self._stages_hook = stages_hook
        self._copy = copy.copy(kernel)
        self._copy.pre_run_hooks = []
        self._copy.device_caches = defaultdict(lambda: ({}, {}, gpu_target(target), backend, binder))
        self._copy._do_compile = self._instead_of_compiling
        real = inspect.unwrap(JITFunction.run)  # an audit wraps it
        named_driver = types.SimpleNamespace(active=NamedGpu(target))
        scope = real.__globals__ | {"driver": named_driver, "knobs": _knobs_with(stages_hook)}
        self._run = types.FunctionType(real.__code__, scope, None, real.__defaults__, real.__closure__)

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any
    ) -> tuple[Specialization, str, dict[str, Any], Any]:
        """Return the specialization, the key of its binary in the JIT's cache, the binary's arguments and the grid."""
        launches = []

        def note_launch(arguments: dict[str, Any]) -> Any:
            sizes = grid(arguments) if callable(grid) else grid
            launches.append((arguments, sizes))
            return sizes

        self._run(self._copy, *args, grid=note_launch, warmup=False, **kwargs)
        return self._specialization, self._key, *launches[0]

    def _instead_of_compiling(
        self,
        key: str,
        signature: Any,
        device: int,
        constants: Any,
        options: Any,
        attributes: Any,
        warmup: bool,
    ) -> Any:
        self._key = key
        self._specialization = Specialization(
            self._target, signature, constants, attributes, options, self._stages_hook
        )
        return _NO_BINARY


def _knobs_with(stages_hook: StagesHook | None) -> types.SimpleNamespace:
    """Return Triton's knobs with this hook in place of the process's. From Triton 3.7 on, it is in the JIT's keys."""
    changed = types.SimpleNamespace(**vars(knobs))
    changed.runtime = copy.copy(knobs.runtime)
    changed.runtime.add_stages_inspection_hook = stages_hook
    return changed


def _do_nothing(*arguments: Any) -> None:
    return None


_NO_BINARY = types.SimpleNamespace(function=None, packed_metadata=None, launch_metadata=_do_nothing, run=_do_nothing)


def _is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def _holds_descriptor(value: Any) -> bool:
    return any(map(_holds_descriptor, value)) if isinstance(value, tuple) else _is_descriptor(value)


def _with_real_tensors(stand_in: Any, original: Any) -> Any:
    if isinstance(original, tuple):
        return like(original, [_with_real_tensors(*pair) for pair in zip(stand_in, original, strict=True)])
    if _is_descriptor(original):
        stand_in.base = original.base
        return stand_in
    return original


def install_binary(kernel: Any, key: str, specialization: Specialization, binary: Binary) -> None:
    """Put the winner's binary where the caller's own launch will find it."""
    source = specialization.source(kernel)
    # Triton's cache, where it is the compile worker's too, also has the IR that fills `.asm`.
    metadata = next(name for name in binary.files if name.endswith(".json"))
    cached = get_cache_manager(binary.hash).get_group(metadata) or {}
    if all(name in cached and Path(cached[name]).read_bytes() == data for name, data in binary.files.items()):
        compiled = CompiledKernel(source, cached, binary.hash)
    else:
        compiled = load_binary(source, binary)
    compiled_kernels(kernel).setdefault(key, compiled)


def compiled_kernels(kernel: Any) -> dict[str, CompiledKernel]:
    """Return the JIT's cache of a kernel's binaries on the current device, by their keys."""
    found: dict[str, CompiledKernel] = kernel.device_caches[driver.active.get_current_device()][0]
    return found
