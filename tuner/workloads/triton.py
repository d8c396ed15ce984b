"""This module makes Triton one of the kernel languages."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.errors import TritonError
from triton.runtime import JITFunction, KernelInterface
from triton.runtime.errors import OutOfResources, PTXASError

from tunepool.protocol.types import Blob, Compile, Device, Outcome, Target, digest
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.arguments import on_other_storages
from tunepool.runtime.payload.entries import Runnable
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import copy_of
from tunepool.runtime.triton import variants
from tunepool.runtime.triton.compile import (
    StagesHook,
    backend_and_variables,
    binaries_to_files,
    binary_from_files,
    compiler_identity,
    current_stages_hook,
    pack_kernel,
    replaced_stage,
)
from tunepool.runtime.triton.kernels import full_source, innermost_kernel, is_interpreted, source_id
from tunepool.runtime.triton.launch import Hooks
from tunepool.runtime.triton.record import DryRun, Recorder, compiled_kernels, install_binary
from tunepool.runtime.triton.specialized import BinaryLaunch
from tunepool.store.records import AutotunerDescription, TritonCacheEntry
from tunepool.store.winners import FolderContents
from tunepool.tables.loader import plain
from tunepool.workloads.base import CannotIsolate
from tunepool.workloads.kernel import ConfigLaunch, KernelWorkload, RecordedKernel, refusal_of


@dataclass(frozen=True, kw_only=True, eq=False)
class TritonWorkload(KernelWorkload):
    """A Triton workload is one launch of a `triton.jit` function."""

    fn: Any  # the kernel, perhaps under `triton.heuristics` and similar wrappers

    reports_formats = True
    compile_errors = (CompilationError, OutOfResources, PTXASError)

    @property
    def name(self) -> str:
        innermost = self.fn
        while not inspect.isfunction(innermost):
            innermost = innermost.fn
        return str(innermost.__name__)

    @cached_attribute
    def kernel(self) -> Any:
        try:
            return innermost_kernel(self.fn)
        except TypeError as error:
            raise CannotIsolate(str(error)) from None

    @property
    def arg_names(self) -> Sequence[str]:
        names: Sequence[str] = self.kernel.arg_names
        return names

    @property
    def is_interpreted(self) -> bool:
        return is_interpreted(self.kernel)

    @cached_attribute
    def code_id(self) -> str:
        return fingerprint(self.kernel)

    def compiler_id(self, target: Target) -> str:
        return compiler_identity(target)

    def build_on(self, device: Device) -> str:
        return digest(self.code_id, self.compiler_on(device))

    def describe(self, device: Device, configs: Iterable[Any]) -> tuple[object, AutotunerDescription | None]:
        key = self.convention.autotuner_key
        if key is None:
            return self.key, None
        configs = list(configs)
        target = self.target_on(device)
        tritons_key = key.as_tuple(buckets={})
        values = [*tritons_key, *(value for config in configs for value in config.all_kwargs().values())]
        return key.values, AutotunerDescription(
            module=str(self.kernel.fn.__module__),
            source=source_id(self.kernel),
            build=self.build_on(device),
            dtypes=key.dtypes,
            tritons_key=plain(tritons_key),
            classes=list(key.classes),
            has_own_loop=bool(key.launch_hash),
            has_pre_hook=any(config.pre_hook for config in configs),
            is_plain=all(type(plain(value)) is type(value) for value in values),
            cache_entry=None if target is None else self._cache_entry(target, tritons_key, configs),
        )

    def _cache_entry(self, target: Target, key: tuple[Any, ...], configs: list[Any]) -> TritonCacheEntry:
        backend, variables = backend_and_variables(target)
        # A tensor in the key would be read for its text, and Triton finds no such key again.
        text = "" if any(map(torch.is_tensor, key)) else str(key)
        return TritonCacheEntry(backend, self.kernel.cache_key, variables, text, list(map(str, configs)))

    def shared_code(self, target: Target | None) -> tuple[Any, StagesHook | None]:
        if target is None:
            return self.kernel, None
        refuse_replaced_stages()
        return self.kernel, current_stages_hook()

    def recorder(self, target: Target | None) -> Callable[[ConfigLaunch], RecordedKernel]:
        shared = _SharedKernel(self.kernel)
        dry_run = self.dry_runner(target)
        return lambda launch: RecordedTritonKernel(shared, dry_run(launch))

    def dry_runner(self, target: Target | None) -> Callable[[ConfigLaunch], DryRun]:
        """Return a function that gives what a config's launch would compile and run."""
        stages_hook = None if target is None else current_stages_hook()
        recorder = Recorder(self.fn, target, stages_hook)
        return lambda launch: recorder.record(launch.args, launch.kwargs, launch.hooks)

    def as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args

    def with_hints(self, config: object, hints: dict[str, Any]) -> Any:
        return KernelWithHints(self.fn, hints)

    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...]) -> None:
        kernel[grid](*args)


def refuse_replaced_stages() -> None:
    """Raise `CannotIsolate` if this process compiles with other code than a compile worker would."""
    stage = replaced_stage()
    if stage is not None:
        raise CannotIsolate(f"this process has replaced {stage}, and a compile worker would use Triton's own")


class KernelWithHints(KernelInterface):  # type: ignore[misc]
    """A kernel with hints adds compiler options, such as `num_warps`, to each of its launches."""

    def __init__(self, fn: Any, hints: dict[str, Any]) -> None:
        self.fn = fn
        self.arg_names = fn.arg_names
        self._hints = hints

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn.run(*args, **self._hints | kwargs)


@dataclass
class _SharedKernel:
    """A shared kernel is what all the recorded launches of one search have in common."""

    kernel: Any

    @cached_attribute
    def packed(self) -> Blob:
        return pack_kernel(self.kernel)

    @property
    def has_plain_run(self) -> bool:
        """Return whether the kernel's `run` is Triton's own, and calls no hook of the user's."""
        return getattr(self.kernel.run, "__func__", None) is JITFunction.run and not self.kernel.pre_run_hooks


class RecordedTritonKernel(RecordedKernel):
    """A recorded Triton kernel has the specialization that Triton's JIT chose. Under the interpreter there is none."""

    def __init__(self, shared: _SharedKernel, call: DryRun) -> None:
        self._shared = shared
        self.launch = call.launch
        self._arguments = call.arguments
        self._specialization = call.specialization
        self.jit_key = call.key
        self.identity = call.launch.hooks, call.specialization and call.specialization.identity
        self.extent = call.launch.args, call.launch.kwargs, call.launch.grid

    def runnable(self) -> Runnable:
        """Return a BinaryLaunch, which skips Triton's slow JIT, unless the user's code takes part in the launch."""
        if self._specialization is None or self.launch.hooks != Hooks() or not self._shared.has_plain_run:
            return self.launch
        (task,) = self.compiles()
        x, y, z, *_ = *self.launch.grid, 1, 1
        return BinaryLaunch(task.id, self._specialization.signature, self._arguments, (x, y, z))

    def compiles(self) -> tuple[Compile, ...]:
        return self._compiles

    @cached_attribute
    def _compiles(self) -> tuple[Compile, ...]:
        if self._specialization is None:
            return ()
        return (self._specialization.task(self._shared.kernel, self._shared.packed),)

    def description(self) -> tuple[str, Mapping[str, object]]:
        kernel = self._shared.kernel
        arguments = dict(zip(kernel.arg_names, self.launch.args, strict=False)) | self.launch.kwargs
        return full_source(kernel), {"grid": self.launch.grid, "arguments": arguments}

    def binaries(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        if self._specialization is None:
            return {}
        # The artifacts also have any kernels that a hook launches.
        return binaries_to_files([artifacts[self._specialization.compile_id(self._shared.kernel)]])

    def difference(self, files: FolderContents) -> str:
        return ""  # the fingerprint covers all that Triton's compiler reads

    def refusal(self) -> Outcome | None:
        kernel = self._shared.kernel
        launch = self.launch
        try:
            if self._specialization is not None:
                compiled = kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.kwargs)
                if compiled is not None:  # a hook of Triton's may have taken the compile over
                    compiled._init_handles()  # only this compares its needs with the GPU
            elif all(launch.grid) and "static_assert" in full_source(kernel):  # the interpreter has to run those
                args, values = on_other_storages((launch.args, tuple(launch.kwargs.values())), copy_of)
                kernel.run(*args, grid=(1,), warmup=False, **dict(zip(launch.kwargs, values, strict=True)))
        except (TritonError, RuntimeError) as error:  # the compiler's passes raise the latter
            return refusal_of(error)
        return None

    def load(self, files: FolderContents) -> None:
        if self._specialization is not None:
            install_binary(self._shared.kernel, self.jit_key, self._specialization, binary_from_files(files))
            self.load_variants(files)

    def load_variants(self, files: FolderContents) -> None:
        if self._specialization is not None and any(name.startswith(variants.PREFIX) for name in files):
            variants.install_variants(self._shared.kernel, self._specialization, files)

    def with_variant(self, files: FolderContents) -> FolderContents:
        """Return a winner's files with this launch's binary among them. It is compiled in this process if need be."""
        assert self._specialization is not None
        name = variants.file_name(self._specialization, self.jit_key)
        if name in files:
            return files
        return files | {name: variants.compile_variant(self._shared.kernel, self._specialization, self.jit_key)}

    def is_compiled(self) -> bool:
        """Return whether this process has the binary for this launch, or needs none."""
        return self._specialization is None or self.jit_key in compiled_kernels(self._shared.kernel)
