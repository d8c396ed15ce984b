"""This module makes Triton one of the kernel languages."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton.compiler.errors import CompilationError
from triton.runtime import KernelInterface
from triton.runtime.errors import OutOfResources, PTXASError

from tunepool.protocol.types import Blob, Compile, Target
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.entries import Runnable
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.triton.compile import (
    StagesHook,
    binaries_to_files,
    binary_from_files,
    compiler_identity,
    current_stages_hook,
    pack_kernel,
    replaced_stage,
)
from tunepool.runtime.triton.kernels import full_source, innermost_kernel, is_interpreted
from tunepool.runtime.triton.record import Recorder, install_binary
from tunepool.store.winners import FolderContents
from tunepool.workloads.base import CannotIsolate
from tunepool.workloads.kernel import ConfigLaunch, KernelWorkload, RecordedKernel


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

    @property
    def code_id(self) -> str:
        return fingerprint(self.kernel)

    def compiler_id(self, target: Target) -> str:
        return compiler_identity(target)

    def shared_code(self, target: Target | None) -> tuple[Any, StagesHook | None]:
        if target is None:
            return self.kernel, None
        stage = replaced_stage()
        if stage is not None:
            raise CannotIsolate(f"this process has replaced {stage}, and a compile worker would use Triton's own")
        return self.kernel, current_stages_hook()

    def recorder(self, target: Target | None) -> Callable[[ConfigLaunch], RecordedKernel]:
        return functools.partial(_RecordedTritonKernel, _SharedKernel(self.kernel, Recorder(self.fn, target)))

    def as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args

    def with_hints(self, config: object, hints: dict[str, Any]) -> Any:
        return KernelWithHints(self.fn, hints)

    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...]) -> None:
        kernel[grid](*args)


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
    recorder: Recorder

    @cached_attribute
    def packed(self) -> Blob:
        return pack_kernel(self.kernel)


class _RecordedTritonKernel(RecordedKernel):
    """A recorded Triton kernel has the specialization that Triton's JIT chose. Under the interpreter there is none."""

    def __init__(self, shared: _SharedKernel, launch: ConfigLaunch) -> None:
        call = shared.recorder.record(launch.args, launch.kwargs, launch.hooks)
        self._shared = shared
        self._launch = call.launch
        self._specialization = call.specialization
        self._jit_key = call.key
        self.identity = call.launch.hooks, call.specialization and call.specialization.identity
        self.extent = call.launch.args, call.launch.kwargs, call.launch.grid

    def runnable(self) -> Runnable:
        return self._launch

    def compiles(self) -> tuple[Compile, ...]:
        if self._specialization is None:
            return ()
        return (self._specialization.task(self._shared.kernel, self._shared.packed),)

    def description(self) -> tuple[str, Mapping[str, object]]:
        kernel = self._shared.kernel
        arguments = dict(zip(kernel.arg_names, self._launch.args, strict=False)) | self._launch.kwargs
        return full_source(kernel), {"grid": self._launch.grid, "arguments": arguments}

    def binaries(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        if self._specialization is None:
            return {}
        # The artifacts also have any kernels that a hook launches.
        return binaries_to_files([artifacts[self._specialization.compile_id(self._shared.kernel)]])

    def difference(self, files: FolderContents) -> str:
        return ""  # the fingerprint covers all that Triton's compiler reads

    def load(self, files: FolderContents) -> None:
        if self._specialization is not None:
            install_binary(self._shared.kernel, self._jit_key, self._specialization, binary_from_files(files))
