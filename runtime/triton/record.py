"""Reducing a launch to data, without compiling or launching anything."""

import copy
import functools
import inspect
import json
import operator
import pickle
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from triton import knobs
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITFunction, create_function_from_signature

from tunepool.protocol.types import Blob, Target
from tunepool.runtime.host import env
from tunepool.runtime.payload.arguments import StandIns, like
from tunepool.runtime.torch_modes import without_traces
from tunepool.runtime.triton.compile import (
    Binary,
    NamedGpu,
    Specialization,
    current_stages_hook,
    gpu_target,
    load_binary,
    ptxas_options,
)
from tunepool.runtime.triton.kernels import innermost_kernel, is_interpreted
from tunepool.runtime.triton.launch import Hook, Hooks, Launch


@dataclass(frozen=True)
class RecordedCall:
    launch: Launch
    specialization: Specialization | None  # None under Triton's interpreter
    key: str  # under which the JIT looks for the binary


class NeverLaunched(RuntimeError):
    pass


class Recorder:
    """Records launches of one kernel for one kind of GPU. It changes no object that others can see."""

    def __init__(self, wrapped: Any, target: Target | None) -> None:
        self._kernel = innermost_kernel(wrapped)
        self._wrappers = self._rewrapped(wrapped)
        self._jit = None if target is None else _DryJit(self._kernel, target)
        self._stand_ins = StandIns()

    def _rewrapped(self, wrapped: Any) -> Any:
        if wrapped is self._kernel:
            return _Trap(wrapped)
        wrapper = copy.copy(wrapped)
        wrapper.fn = self._rewrapped(wrapped.fn)
        return wrapper

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: Hooks) -> RecordedCall:
        """`kwargs` holds the config's values, `grid` and `warmup`."""
        try:
            with without_traces():
                args, kwargs = self._shaped_by_hooks(args, kwargs, hooks)
                self._wrappers.run(*args, **kwargs)
        except _Launched as launched:
            jit_args, jit_kwargs = launched.call
        else:
            raise NeverLaunched("a wrapper under the autotuner does not launch the kernel through its `run`")
        grid = jit_kwargs.pop("grid")
        del jit_kwargs["warmup"]
        if self._jit is None:
            specialization, key = None, ""
            grid = grid(_bound(self._kernel, jit_args, jit_kwargs)) if callable(grid) else grid
        else:
            specialization, key, grid = self._jit.run(jit_args, jit_kwargs, grid)
        grid = tuple(map(operator.index, grid))
        for_hooks = {} if hooks == Hooks() else self._named(args, kwargs) | {"grid": grid}
        return RecordedCall(Launch(jit_args, jit_kwargs, grid, hooks, for_hooks), specialization, key)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._kernel.arg_names, args, strict=False)) | kwargs

    def _shaped_by_hooks(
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
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.call = args, kwargs


class _Trap:
    """Takes the kernel's place at the end of the wrappers."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def run(self, *args: Any, **kwargs: Any) -> None:
        raise _Launched(args, kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _bound(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = inspect.signature(kernel.fn).bind(*args, **parameters)
    bound.apply_defaults()
    return bound.arguments


class _DryJit:
    """Runs Triton's own `JITFunction.run` on a shadow of the kernel, so that its choices are Triton's."""

    def __init__(self, kernel: Any, target: Target) -> None:
        assert not is_interpreted(kernel)
        kernel.cache_key  # noqa: B018 - fills in the globals that `run` checks for changes
        backend = make_backend(gpu_target(target))
        binder = create_function_from_signature(kernel.signature, kernel.params, backend)
        self._target, self._stages_hook = target, current_stages_hook()
        self._shadow = copy.copy(kernel)
        self._shadow.pre_run_hooks = []
        self._shadow.device_caches = defaultdict(lambda: ({}, {}, gpu_target(target), backend, binder))
        self._shadow._do_compile = self._note_compile
        real = JITFunction.run
        scope = real.__globals__ | {"driver": types.SimpleNamespace(active=NamedGpu(target))}
        self._run = types.FunctionType(real.__code__, scope, None, real.__defaults__, real.__closure__)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> tuple[Specialization, str, Any]:
        grids = []

        def note_grid(arguments: dict[str, Any]) -> Any:
            grids.append(grid(arguments) if callable(grid) else grid)
            return grids[0]

        self._run(self._shadow, *args, grid=note_grid, warmup=False, **kwargs)
        return self._specialization, self._key, grids[0]

    def _note_compile(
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


def install(kernel: Any, key: str, specialization: Specialization, binary: Binary) -> None:
    """Put the winner's binary where the caller's own launch will find it."""
    source = specialization.source(kernel)
    # Triton's cache, where it is the compile worker's too, also has the IR that fills `.asm`.
    metadata = next(name for name in binary.files if name.endswith(".json"))
    cached = get_cache_manager(binary.hash).get_group(metadata) or {}
    if all(name in cached and Path(cached[name]).read_bytes() == data for name, data in binary.files.items()):
        compiled = CompiledKernel(source, cached, binary.hash)
    else:
        compiled = load_binary(source, binary)
    kernel.device_caches[driver.active.get_current_device()][0].setdefault(key, compiled)


def compiler_variables() -> dict[str, str]:
    """Return the variables with which a worker compiles as this process would."""
    variables = env.compiler_settings()
    # Triton reads these two once, on import. A program may set the knob, or change the variables, afterwards.
    variables["TRITON_DEBUG"] = str(int(knobs.runtime.debug))
    variables["PTXAS_OPTIONS"] = ptxas_options() or ""
    unset = [("TRITON_DEBUG", "0"), ("PTXAS_OPTIONS", "")]
    return {name: value for name, value in variables.items() if (name, value) not in unset}


def binaries_to_files(artifacts: Iterable[Blob]) -> dict[str, bytes]:
    """Return the files in which a winner's folder keeps these results of `compile_binary`."""
    files: dict[str, bytes] = {}
    for number, artifact in enumerate(artifacts):
        binary: Binary = pickle.loads(artifact.data)
        files |= {_file_prefix(number) + name: data for name, data in binary.files.items()}
    return files


def binary_from_files(files: Mapping[str, bytes]) -> Binary:
    """Return the first binary in a winner's folder, which for a kernel is the only one."""
    prefix = _file_prefix(0)
    own = {name.removeprefix(prefix): data for name, data in files.items() if name.startswith(prefix)}
    metadata = json.loads(next(data for name, data in own.items() if name.endswith(".json")))
    return Binary(metadata["hash"], metadata["name"], own, frozenset())


def _file_prefix(number: int) -> str:
    return f"binary{number}-"
