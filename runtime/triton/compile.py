"""This file compiles one specialization of a Triton kernel for a given GPU, in a process that has no GPU.

The binary must be the one that the caller would have got. So a worker also adopts what the caller has changed in
Triton's compiler by other means than environment variables.
"""

import copy
import dataclasses
import json
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions, get_ptxas_version
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources

from tunepool.protocol.types import Blob, Builder, Compile, Target, digest
from tunepool.runtime.host import env
from tunepool.runtime.host.files import temporary_files_end_with_the_worker, worker_folder
from tunepool.runtime.payload.code import CodePickler
from tunepool.runtime.triton import compiler_files
from tunepool.runtime.triton.early_refusal import refusing_early
from tunepool.runtime.triton.kernels import KernelSnapshot, is_foreign_function, is_kernel, unhashed_constants
from tunepool.runtime.triton.launchers import building_launcher, can_build_launchers
from tunepool.runtime.triton.lowering import Lowering, LoweringPlan

_TENSOR_MEMORY_COLUMNS = 512  # Triton refuses to load a kernel that needs more
# Triton keeps the value of PTXAS_OPTIONS as this default argument of CUDAOptions.
_PTXAS_OPTIONS_INDEX = [field.name for field in dataclasses.fields(CUDAOptions)].index("ptx_options")
_WIDENING = re.compile(r"cvt\.f(32|64)\.\S+")
_SHORT_FORMAT = re.compile(r"[.:](b?f16|tf32|e4m3|e5m2)")


@dataclass(frozen=True)
class StagesHook:
    """A StagesHook wraps the user's `add_stages_inspection_hook`, which may add or change the compiler's passes."""

    function: Callable[..., Any]
    id: str  # it is computed where the hook was set, so that every process names its binaries alike

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Make this Triton's hook for a block."""
        before = knobs.runtime.add_stages_inspection_hook
        knobs.runtime.add_stages_inspection_hook = self
        try:
            yield
        finally:
            knobs.runtime.add_stages_inspection_hook = before

    def call_with(self, function: Callable[[Any], object], argument: object) -> object:
        """Call `function(argument)` with this hook installed."""
        with self.installed():
            return function(argument)


def current_stages_hook() -> StagesHook | None:
    """Return the hook that is set in this process, if there is one."""
    hook = knobs.runtime.add_stages_inspection_hook
    if hook is None or isinstance(hook, StagesHook):
        return hook
    from tunepool.runtime.payload.fingerprint import fingerprint  # it imports torch, which a compile worker lacks

    return StagesHook(hook, fingerprint(hook))


def replaced_stage() -> str | None:
    """Return the name of a method of Triton's backend that this process has replaced, if there is one."""
    for name, method in vars(CUDABackend).items():
        if is_foreign_function(getattr(method, "__func__", method)):
            return f"CUDABackend.{name}"
    return None


def ptxas_options() -> str | None:
    """Return the options of `ptxas` in this process. Triton reads PTXAS_OPTIONS only once, when it is imported."""
    options: str | None = CUDAOptions.__init__.__defaults__[_PTXAS_OPTIONS_INDEX]
    return options


def reread_compiler_settings() -> None:
    """Have Triton read the variables again that it has read on import, such as PTXAS_OPTIONS."""
    knobs.refresh_knobs()
    defaults = list(CUDAOptions.__init__.__defaults__)
    defaults[_PTXAS_OPTIONS_INDEX] = env.ptxas_options()
    CUDAOptions.__init__.__defaults__ = tuple(defaults)


def forget_ptxas_version() -> None:
    """Have Triton ask `ptxas` for its version again, since another one has been chosen. It is in the cache's keys."""
    get_ptxas_version.cache_clear()


def default_libdevice() -> str:
    """Return the path of the libdevice that a launch in this process gets unless it names another."""
    return str(dict(CUDAOptions().extern_libs)[compiler_files.LIBDEVICE])


def _with_fields(options: Any, **fields: object) -> Any:
    """Return a copy of Triton's options with other values. Unlike `dataclasses.replace`, this fills in no defaults."""
    changed = copy.copy(options)
    vars(changed).update(fields)
    return changed


def gpu_target(target: Target) -> GPUTarget:
    return GPUTarget("cuda", target.arch, 32)


class NamedGpu:
    """A NamedGpu stands in for Triton's driver in a process that knows only the kind of GPU."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        return gpu_target(self._target)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


@dataclass(frozen=True)
class Specialization:
    """A Specialization is what Triton's JIT derives from one launch's arguments, and all that it compiles for."""

    target: Target
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    attributes: dict[tuple[int, ...], Any]
    options: Any
    stages_hook: StagesHook | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """Return the parts that count in a fingerprint."""
        return self.signature, self.constants, self.attributes, self.options_hash, *self.hook_ids

    @property
    def _ir_override(self) -> str | None:
        """Return the path of the file that replaces a stage of the compile, if there is such a file."""
        path: str | None = self.options.ir_override
        return path if path and os.path.isfile(path) else None

    @property
    def options_hash(self) -> str:
        """Return a hash of the options and of the files that they name. Triton's has only an `ir_override`'s path."""
        options = self.options
        path = self._ir_override
        if path is not None:
            options = _with_fields(options, ir_override=compiler_files.read(path).name + Path(path).suffix)
        return str(options.hash())

    @property
    def hook_ids(self) -> list[str]:
        return [] if self.stages_hook is None else [self.stages_hook.id]

    def source(self, kernel: Any) -> ASTSource:
        """Return the input of `triton.compile` for this specialization of a kernel."""
        if kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            return GluonASTSource(kernel, self.signature, self.constants, self.attributes)
        return ASTSource(kernel, self.signature, self.constants, self.attributes)

    def compile_id(self, kernel: Any) -> str:
        """Return the id of the compile and of its artifact, which every process computes alike."""
        return digest(self.source(kernel).hash(), self.options_hash, repr(self.target), *self.hook_ids)

    def task(self, kernel: Any, packed_kernel: Blob) -> Compile:
        """Return the task for a compile worker. `packed_kernel` comes from `pack_kernel`."""
        options, files = self._options_without_paths()
        what = f"a constant argument or compiler hook of {kernel.__name__}"
        request = _CompilerPickler().pack(dataclasses.replace(self, options=options), what)
        return Compile(self.compile_id(kernel), Builder.TRITON, packed_kernel, request, files)

    def _options_without_paths(self) -> tuple[Any, dict[str, Blob]]:
        """Return the options with aliases in place of paths, and the files by those aliases.

        The default libdevice is left out, since every worker of a search has the client's as its own default.
        """
        default = compiler_files.LIBDEVICE, default_libdevice()
        libraries = {name: path for name, path in self.options.extern_libs if (name, path) != default}
        paths = filter(None, [*libraries.values(), self._ir_override])
        aliases = {path: compiler_files.alias_of(path) for path in paths}
        options = _with_fields(
            self.options,
            extern_libs={name: aliases[path] for name, path in libraries.items()},
            ir_override=aliases.get(self.options.ir_override, self.options.ir_override),
        )
        return options, {alias: compiler_files.read(path) for path, alias in aliases.items()}


@dataclass(frozen=True)
class Binary:
    """A Binary holds the least that Triton needs in order to launch a compiled kernel."""

    hash: str
    name: str
    files: dict[str, bytes]
    formats: frozenset[str]  # the float formats below fp32 that it computes in, whatever its arguments' types

    def files_by_suffix(self) -> dict[str, bytes]:
        """Return the files by their suffixes, which are "cubin" and "json"."""
        return {name.rpartition(".")[2]: data for name, data in self.files.items()}


class _CompilerPickler(CodePickler):
    """This pickler leaves out the values that would make a compile worker import torch for nothing."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, KernelSnapshot) and value.pre_run_hooks:
            return dataclasses.replace(value, pre_run_hooks=[]).__reduce__()
        if isinstance(value, type) and (value.__module__, value.__name__) == ("torch", "Tensor"):
            return type, (value.__name__, (), {})  # an annotation, of which Triton reads only the name
        return super().reducer_override(value)


def pack_kernel(kernel: Any) -> Blob:
    """Pickle a kernel for a compile worker."""
    kernel.cache_key  # noqa: B018 - computed now, so that it travels
    return _CompilerPickler().pack(kernel, f"the kernel {kernel.__name__}")


def compiler_identity(target: Target) -> str:
    """Return a hash of the compiler's version and of the settings that change a binary."""
    return digest(triton.__version__, *backend_and_variables(target))


def backend_and_variables(target: Target) -> tuple[str, str]:
    """Return the texts by which Triton's own caches tell backends and compiler settings apart."""
    settings = triton._C.libtriton.get_cache_invalidating_env_vars()
    return make_backend(gpu_target(target)).hash(), repr(sorted(settings.items()))


def warm_up() -> None:
    """Do once, before forking, the work that each worker's first compile would repeat. This starts no thread."""
    import triton.compiler.code_generator
    import triton.language.extra.cuda  # noqa: F401

    triton_key()
    # Triton runs `ptxas --version` once for each path. Any other than its own may be replaced while a node runs.
    with suppress(OSError):  # if it cannot run, the compiles that use it will say so
        knobs.NvidiaTool.from_path(vars(knobs.nvidia_knobs)["ptxas"].default_path)
    can_build_launchers()  # this runs `ldconfig`, and keeps the answer


def compile_binary(kernel: Any, specialization: Specialization, plan: LoweringPlan | None = None) -> Blob:
    """Compile a kernel, and return its pickled Binary. Raise OutOfResources if it needs too much shared memory."""
    target = specialization.target
    # Making the options anew gives them this host's paths.
    specialization = dataclasses.replace(specialization, options=dataclasses.replace(specialization.options))
    # `tl.target_info` asks the driver, and without one it quietly answers "not CUDA".
    driver.set_active(NamedGpu(target))
    constants = unhashed_constants(kernel, *filter(is_kernel, specialization.constants.values()))
    # Triton 3.6 leaves the hook out of its cache's key, and later versions trust the hook to supply its own key.
    unhashed = constants + specialization.hook_ids
    if unhashed:
        kernel.hash = digest(kernel.cache_key, *unhashed)
    source = specialization.source(kernel)
    compiler_id = digest(triton_key(), compiler_identity(target))
    compile_id = specialization.compile_id(kernel)
    hooked = nullcontext() if specialization.stages_hook is None else specialization.stages_hook.installed()
    refusing = refusing_early(compiler_id, compile_id, target.shared_memory)
    is_plain = specialization.stages_hook is None and not specialization.options.ir_override
    lowering = Lowering(plan or LoweringPlan(), compiler_id, compile_id, is_plain)
    with temporary_files_end_with_the_worker(), building_launcher(source), lowering.following(), refusing, hooked:
        compiled = triton.compile(source, target=gpu_target(target), options=vars(specialization.options))
        lowering.finish(compiled)
    if compiled.metadata.shared > target.shared_memory:
        raise OutOfResources(compiled.metadata.shared, target.shared_memory, "shared memory")
    tensor_memory = getattr(compiled.metadata, "tmem_size", None) or 0
    if tensor_memory > _TENSOR_MEMORY_COLUMNS:
        raise OutOfResources(tensor_memory, _TENSOR_MEMORY_COLUMNS, "tensor memory")
    files = {
        name: Path(path).read_bytes()
        for name, path in compiled.metadata_group.items()
        if name.endswith((".cubin", ".json"))
    }
    return Blob(pickle.dumps(Binary(compiled.hash, compiled.name, files, short_formats(compiled))))


def short_formats(compiled: Any) -> frozenset[str]:
    """Return the float formats below fp32 that a kernel's PTX uses. Widening one is exact, so that does not count."""
    ptx = _WIDENING.sub("", compiled.asm["ptx"])
    return frozenset(_SHORT_FORMAT.findall(ptx))


def load_binary(source: Any, binary: Binary) -> CompiledKernel:
    """Return Triton's object for a binary. Triton reads it only from files."""
    with tempfile.TemporaryDirectory(dir=worker_folder()) as folder:
        for name, data in binary.files.items():
            Path(folder, name).write_bytes(data)
        return CompiledKernel(source, {name: str(Path(folder, name)) for name in binary.files}, binary.hash)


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
