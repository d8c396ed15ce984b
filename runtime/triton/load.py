"""This file turns a compile worker's binary into a kernel that Triton launches without compiling."""

import copy
import functools
import json
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import Autotuner, JITFunction, driver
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
from tunepool.runtime.triton.launchers import BUILDS_LAUNCHERS, launcher_id, wait_for_launcher

_MOST_KEPT = 512  # binaries


class _NotCompiled(BaseException):
    """A launch needs a binary that the worker lacks. No `except Exception` in a callable may stop it."""

    def __init__(self, task: Compile) -> None:
        self.task = task


def warm_up() -> None:
    """Import, before forking, the modules that Triton would import at each worker's first launch."""
    import triton.experimental.gluon.nvidia.hopper  # noqa: F401


class Unpacker:
    """An Unpacker does what `load_binary` does, without the files and the new class that Triton makes per kernel."""

    def __init__(self) -> None:
        self._templates: dict[frozenset[str], CompiledKernel] = {}  # by the names in their metadata

    def kernel(self, source: Any, binary: Binary) -> CompiledKernel:
        """Return Triton's object for a binary, by copying an earlier one that has the same fields of metadata."""
        files = binary.files_by_suffix()
        metadata = json.loads(files.pop("json"))
        metadata["target"] = GPUTarget(**metadata["target"])
        names = frozenset(metadata)
        if names not in self._templates:
            self._templates[names] = load_binary(None, binary)
        compiled = copy.copy(self._templates[names])
        compiled.src = source
        compiled.hash = binary.hash
        compiled.name = binary.name
        compiled.metadata = type(compiled.metadata)(**metadata)
        compiled.packed_metadata = make_backend(metadata["target"]).pack_metadata(compiled.metadata)
        compiled.asm = type(compiled.asm)(files)
        compiled.kernel = files["cubin"]
        compiled.metadata_group = {}
        return compiled


def reuse_launchers() -> None:
    """Make Triton 3.6 reuse launchers. It writes and loads one for each kernel, though a search's kernels share one."""
    if not BUILDS_LAUNCHERS:
        return
    write = nvidia.make_launcher
    build = nvidia.compile_module_from_src
    sources: dict[str, str] = {}
    modules: dict[tuple[str, str], Any] = {}

    def write_once(constants: Any, *signature: Any) -> str:
        key = repr((list(constants), signature))
        if key not in sources:
            sources[key] = write(constants, *signature)
        return sources[key]

    def build_once(src: str, name: str, **options: Any) -> Any:
        if (src, name) not in modules:
            with temporary_files_end_with_the_worker():
                modules[src, name] = build(src, name, **options)
        return modules[src, name]

    nvidia.make_launcher = write_once
    nvidia.compile_module_from_src = build_once


def bare_launch(compiled: CompiledKernel, grid: tuple[int, int, int], arguments: tuple[Any, ...]) -> Callable[[], None]:
    """Return a launch of a loaded kernel on the current stream. Unlike `compiled[grid]`, it calls no launch hooks."""
    device = driver.active.get_current_device()
    current_stream = driver.active.get_current_stream
    metadata_and_hooks = None, None, None

    def launch() -> None:
        stream = current_stream(device)
        compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, *metadata_and_hooks, *arguments)

    return launch


class _GridChecked:
    """This wrapper of a launcher says why a grid is refused. The CUDA driver only says "invalid argument"."""

    def __init__(self, launcher: Any, on_launch: Callable[[], None]) -> None:
        self._launcher = launcher
        self._on_launch = on_launch

    def __call__(self, *arguments: Any) -> None:
        for axis, size, limit in zip("xyz", arguments, GRID_LIMITS, strict=False):
            if size > limit:
                raise OutOfResources(size, limit, f"blocks along the grid's {axis} axis")
        self._on_launch()
        self._launcher(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)


class Interceptor:
    """An Interceptor makes every Triton kernel in a device worker take its binary from the compile workers.

    It patches Triton for the rest of the process. `setting_up` marks a block whose time is not the config's.
    """

    of_this_process: ClassVar["Interceptor"]

    def __init__(self, setting_up: Callable[[], AbstractContextManager[None]]) -> None:
        self.artifacts: Mapping[str, Blob] | None = None  # by id; if None, kernels are compiled in this process
        self.formats: set[str] = set()  # the float formats of the binaries that have been launched
        self.on_use: Callable[[str], None] = lambda artifact: None  # it is told the id of each artifact that is used
        self._setting_up = setting_up
        self._unpacker = Unpacker()
        self._launchers: set[str] = set()  # the ids of those that are loaded
        # Each config asks for a compile of the same kernel, which is pickled only once.
        self._packed: weakref.WeakKeyDictionary[Any, Blob] = weakref.WeakKeyDictionary()
        # Each case of a sweep has its own copy of a kernel, and they launch the same binaries.
        self._loaded: weakref.WeakValueDictionary[tuple[str, str], CompiledKernel] = weakref.WeakValueDictionary()
        # An audit launches the same binaries on one launch after another, so it has the latest ones kept loaded.
        self.keeps_binaries = False
        self._kept: deque[CompiledKernel] = deque(maxlen=_MOST_KEPT)
        self._patch_triton()
        Interceptor.of_this_process = self

    def _patch_triton(self) -> None:
        compile_here = JITFunction._do_compile
        bench = Autotuner._bench

        def do_compile(kernel: Any, *arguments: Any) -> Any:
            if self.artifacts is None:
                with self._setting_up():
                    compiled = compile_here(kernel, *arguments)
                if isinstance(compiled, CompiledKernel):
                    self.formats |= short_formats(compiled)
                return compiled
            return self._load(self.artifacts, kernel, *arguments)

        def bench_in_place(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            # An inner autotuner must meet its own compile errors, in order to skip those configs.
            before = self.artifacts
            self.artifacts = None
            with self._setting_up():
                pass  # this restarts the clock, so that each inner config gets a deadline of its own
            try:
                return bench(tuner, *args, **kwargs)
            finally:
                self.artifacts = before

        JITFunction._do_compile = do_compile
        Autotuner._bench = bench_in_place
        reuse_launchers()
        triton.set_allocator(_allocate_scratch)

    @staticmethod
    def missing(error: BaseException) -> Compile | None:
        """Return the compile that a launch is waiting for, or None if the error means something else."""
        return error.task if isinstance(error, _NotCompiled) else None

    def _load(self, artifacts: Mapping[str, Blob], kernel: Any, *arguments: Any) -> CompiledKernel:
        """Stand in for `JITFunction._do_compile`: return the kernel from its artifact, or raise _NotCompiled."""
        key, signature, device, constants, options, attributes, warmup = arguments
        kernels, _, gpu, *_ = kernel.device_caches[device]
        target = Target(gpu.arch, triton.compiler.compiler.max_shared_mem(device))
        specialization = Specialization(target, signature, constants, attributes, options, current_stages_hook())
        artifact_id = specialization.compile_id(kernel)
        artifact = artifacts.get(artifact_id)
        if artifact is None:
            if kernel not in self._packed:
                self._packed[kernel] = pack_kernel(kernel)
            raise _NotCompiled(specialization.task(kernel, self._packed[kernel]))
        kernels[key] = self.loaded(artifact_id, artifact, specialization.source(kernel), warmup)
        return kernels[key]

    def loaded(self, artifact_id: str, artifact: Blob, source: Any, warmup: bool = False) -> CompiledKernel:
        """Return the kernel in an artifact. Unless it is only for a `warmup`, it is ready to launch."""
        self.on_use(artifact_id)
        compiled = self._loaded.get((artifact_id, artifact.name))
        if compiled is not None:
            compiled.src = source  # so that it keeps only the latest search's kernel alive
        else:
            binary: Binary = pickle.loads(artifact.data)
            compiled = self._unpacker.kernel(source, binary)
            if not warmup:
                self._init_handles(compiled, source)
                on_launch = functools.partial(self._on_launch, artifact_id, binary.formats)
                compiled._run = _GridChecked(compiled._run, on_launch)
                self._loaded[artifact_id, artifact.name] = compiled
                if self.keeps_binaries:
                    self._kept.append(compiled)
        return compiled

    def _init_handles(self, compiled: CompiledKernel, source: Any) -> None:
        """Load a binary. If its launcher is new, that is outside the config's deadline, since Triton may build it."""
        launcher = launcher_id(source)
        if launcher in self._launchers:
            compiled._init_handles()
            return
        with self._setting_up():
            wait_for_launcher(source)
            compiled._init_handles()
        if launcher is not None:
            self._launchers.add(launcher)

    def _on_launch(self, artifact: str, formats: frozenset[str]) -> None:
        self.formats |= formats
        self.on_use(artifact)


def _allocate_scratch(size: int, alignment: int, stream: int | None) -> Any:
    """Allocate the global memory that some kernels ask Triton for, such as those with TMA descriptors."""
    import torch  # only a process that launches needs it

    return torch.empty(size, dtype=torch.int8, device="cuda")
