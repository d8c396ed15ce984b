"""Turning a compile worker's binary into a kernel that Triton launches without compiling."""

import copy
import functools
import json
import pickle
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import Autotuner, JITFunction
from triton.runtime.errors import OutOfResources

from tunepool.protocol.types import Blob, Compile, Target
from tunepool.runtime.backends.cuda_driver import GRID_LIMITS
from tunepool.runtime.host.files import temporary_files_end_with_the_worker
from tunepool.runtime.triton.compile import (
    Binary,
    Specialization,
    current_stages_hook,
    load_binary,
    pack_kernel,
    short_formats,
)


class _NotCompiled(BaseException):
    """A launch needs a binary that the worker lacks. No `except Exception` in a callable may stop it."""

    def __init__(self, task: Compile) -> None:
        self.task = task


def warm_up() -> None:
    """Import, before forking, what Triton would import at each worker's first launch."""
    import triton.experimental.gluon.nvidia.hopper  # noqa: F401


class Unpacker:
    """Gives what `load_binary` gives, without the files and the new class that Triton needs for each kernel."""

    def __init__(self) -> None:
        self._blanks: dict[frozenset[str], CompiledKernel] = {}  # by the names in their metadata

    def kernel(self, source: Any, binary: Binary) -> CompiledKernel:
        files = {name.rpartition(".")[2]: data for name, data in binary.files.items()}
        metadata = json.loads(files.pop("json"))
        metadata["target"] = GPUTarget(**metadata["target"])
        if (names := frozenset(metadata)) not in self._blanks:
            self._blanks[names] = load_binary(None, binary)
        compiled = copy.copy(self._blanks[names])
        compiled.src, compiled.hash, compiled.name = source, binary.hash, binary.name
        compiled.metadata = compiled.metadata._replace(**metadata)
        compiled.packed_metadata = make_backend(metadata["target"]).pack_metadata(compiled.metadata)
        compiled.asm, compiled.kernel, compiled.metadata_group = type(compiled.asm)(files), files["cubin"], {}
        return compiled


def _keep_launchers() -> None:
    """Triton 3.6 writes a launcher and loads it from disk for each kernel, though a search's kernels share one."""
    write, build, sources, modules = nvidia.make_launcher, nvidia.compile_module_from_src, {}, {}

    def write_once(constants: Any, *shape: Any) -> str:
        if (key := repr((list(constants), shape))) not in sources:
            sources[key] = write(constants, *shape)
        return str(sources[key])

    def build_once(src: str, name: str, **options: Any) -> Any:
        if (src, name) not in modules:
            with temporary_files_end_with_the_worker():
                modules[src, name] = build(src, name, **options)
        return modules[src, name]

    nvidia.make_launcher, nvidia.compile_module_from_src = write_once, build_once


class _GridChecked:
    """A launcher that says why a grid is refused. The driver only says "invalid argument"."""

    def __init__(self, launcher: Any, on_launch: Callable[[], None]) -> None:
        self._launcher, self._on_launch = launcher, on_launch

    def __call__(self, *arguments: Any) -> None:
        for axis, size, limit in zip("xyz", arguments, GRID_LIMITS, strict=False):
            if size > limit:
                raise OutOfResources(size, limit, f"blocks along the grid's {axis} axis")
        self._on_launch()
        self._launcher(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)


class Interceptor:
    """Makes every Triton kernel in a device worker take its binary from the compile workers."""

    def __init__(self, setting_up: Callable[[], AbstractContextManager[None]]) -> None:
        self.artifacts: Mapping[str, Blob] | None = None  # None: compile in this process
        self.formats: set[str] = set()  # collects those of the binaries that are launched
        self.on_use: Callable[[str], None] = lambda artifact: None
        self._setting_up = setting_up
        self._unpacker = Unpacker()
        self._packed: weakref.WeakKeyDictionary[Any, Blob] = weakref.WeakKeyDictionary()  # each config asks again
        # Each case of a sweep has its own copy of a kernel, and they launch the same binaries.
        self._loaded: weakref.WeakValueDictionary[tuple[str, str], CompiledKernel] = weakref.WeakValueDictionary()
        compile_here, bench = JITFunction._do_compile, Autotuner._bench

        def do_compile(kernel: Any, *arguments: Any) -> Any:
            if self.artifacts is None:
                with setting_up():
                    compiled = compile_here(kernel, *arguments)
                if isinstance(compiled, CompiledKernel):
                    self.formats |= short_formats(compiled)
                return compiled
            return self._load(self.artifacts, kernel, *arguments)

        def bench_in_place(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            # An inner autotuner must meet its own compile errors, in order to skip those configs.
            before, self.artifacts = self.artifacts, None
            with setting_up():
                pass  # each inner config gets a deadline of its own
            try:
                return bench(tuner, *args, **kwargs)
            finally:
                self.artifacts = before

        JITFunction._do_compile, Autotuner._bench = do_compile, bench_in_place
        if hasattr(nvidia, "make_launcher"):
            _keep_launchers()
        triton.set_allocator(_allocate_scratch)

    @staticmethod
    def missing(error: BaseException) -> Compile | None:
        """The compile that a launch was waiting for, if that is what this error means."""
        return error.task if isinstance(error, _NotCompiled) else None

    def _load(self, artifacts: Mapping[str, Blob], kernel: Any, *arguments: Any) -> CompiledKernel:
        key, signature, device, constants, options, attributes, warmup = arguments
        kernels, _, gpu, *_ = kernel.device_caches[device]
        target = Target(gpu.arch, triton.compiler.compiler.max_shared_mem(device))
        specialization = Specialization(target, signature, constants, attributes, options, current_stages_hook())
        artifact = artifacts.get(name := specialization.compile_id(kernel))
        if artifact is None:
            if kernel not in self._packed:
                self._packed[kernel] = pack_kernel(kernel)
            raise _NotCompiled(specialization.task(kernel, self._packed[kernel]))
        self.on_use(name)
        source = specialization.source(kernel)
        if (compiled := self._loaded.get((name, artifact.name))) is not None:
            compiled.src = source  # so that it keeps only the latest search's kernel alive
        else:
            binary: Binary = pickle.loads(artifact.data)
            compiled = self._unpacker.kernel(source, binary)
            if not warmup:
                with self._setting_up():  # Triton 3.6 may build a launcher with the C compiler
                    compiled._init_handles()
                compiled._run = _GridChecked(compiled._run, functools.partial(self._on_launch, name, binary.formats))
                self._loaded[name, artifact.name] = compiled
        kernels[key] = compiled
        return compiled

    def _on_launch(self, artifact: str, formats: frozenset[str]) -> None:
        self.formats |= formats
        self.on_use(artifact)


def _allocate_scratch(size: int, alignment: int, stream: int | None) -> Any:
    import torch

    return torch.empty(size, dtype=torch.int8, device="cuda")
