"""The seam to cuTile's internals, which finds a launch's signature, compiles it for a GPU, and launches the cubin.

Compile workers import this file, and they do without torch. So torch is imported only where a kernel is launched.
"""

import dataclasses
import functools
import shutil
import typing
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cuda.tile as ct
from cuda.tile import _compile
from cuda.tile._by_target import UNSPECIFIED
from cuda.tile._bytecode.version import BytecodeVersion
from cuda.tile._cext import TileContext, default_tile_context, get_compute_capability
from cuda.tile._passes.ast2hir import HirMode, get_function_hir
from cuda.tile.compilation import CallingConvention, KernelSignature

from tunepool.protocol.types import Blob, digest
from tunepool.runtime.backends.cuda_driver import GRID_LIMITS
from tunepool.runtime.build import Files, TooLarge, build_target, result_of_build
from tunepool.runtime.host import env
from tunepool.runtime.host.files import worker_folder

if TYPE_CHECKING:
    from tunepool.runtime.payload.entries import Work

_GRID_LIMITS = (2**24 - 1, *GRID_LIMITS[1:])  # cuTile has a lower limit than CUDA along x

# These are the files of one compile. A winner's folder keeps them.
_CUBIN = "kernel.cubin"
_SYMBOL = "symbol.txt"
_ARCH = "arch.txt"
_BYTECODE = "bytecode.txt"


@dataclass(frozen=True)
class KernelSpec:
    """A kernel spec is a cuTile kernel's function and compiler hints. Unlike the kernel, it can be pickled."""

    function: Any
    hints: tuple[tuple[str, Any], ...]  # they are part of stored ids, with each `ByTarget` as a tuple of pairs

    @classmethod
    def from_kernel(cls, kernel: Any, hints: Mapping[str, Any]) -> "KernelSpec":
        """Return the spec of a kernel, with these hints in place of its own."""
        options = vars(dataclasses.replace(kernel._compiler_options, **hints))
        return cls(kernel._pyfunc, tuple((name, _encode_hint(value)) for name, value in options.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_spec, (self.function, self.hints, resolved_annotations(self.function))

    def new_kernel(self, kernel_class: Any = ct.kernel) -> Any:
        """Return a new kernel, which has compiled nothing yet."""
        hints = {name: _decode_hint(value) for name, value in self.hints}
        return kernel_class(self.function, **hints)

    def precompiled_kernel(self, files: Files, *, may_compile: bool) -> Any:
        """Return a kernel that launches the cubin in these files. With `may_compile`, other signatures work too."""
        kernel = self.new_kernel(_PrecompiledKernel)
        kernel.files = files
        kernel.may_compile = may_compile
        return kernel


@dataclass(frozen=True)
class CompileRequest:
    """A compile request has everything that a compile depends on, except the GPU."""

    spec: KernelSpec
    parameters: tuple[Any, ...]
    calling_convention: str
    cutile_version: str

    @classmethod
    def for_launch(cls, spec: KernelSpec, args: tuple[Any, ...]) -> "CompileRequest":
        """Let cuTile's own dispatcher choose the signature for these arguments, and stop it before it compiles."""
        try:
            launch(spec.new_kernel(_SignatureProbe), (1,), args)
        except _SignatureChosen as chosen:
            signature = chosen.signature
            return cls(spec, signature.parameters, signature.calling_convention.code, ct.__version__)
        raise AssertionError("a new kernel was launched without a compile")

    @property
    def signature(self) -> Any:
        return KernelSignature(self.parameters, CallingConvention.from_code(self.calling_convention))

    @property
    def symbol(self) -> str:
        return _mangled_symbol(self.spec.function, self.signature)

    def bytecode_id(self, arch: int, bytecode_version: int) -> bytes:
        """Return the bytecode's version, and a digest of the bytecode without its file names and line numbers.

        This runs cuTile's front end, but not its compiler.
        """
        get_function_hir.cache_clear()  # the cache keeps a function's globals as they first were
        kernel = self.spec.new_kernel()
        traced = _compile._IrKeeper(
            ann_func=kernel._annotated_function,
            func_hir=get_function_hir(kernel._pyfunc, mode=HirMode.ENTRY_POINT),
            signatures=[self.signature.with_mangled_symbol(kernel._pyfunc.__name__)],
            bytecode_version=BytecodeVersion(bytecode_version),
            sm_arch=_compile.format_sm_arch(*_compute_capability(arch)),
            log_cutile_ir=False,
            keep_all=False,
        )
        bytecode = _compile._get_bytecode(traced, kernel._compiler_options, anonymize_debug_info=True).bytecode
        return f"{bytecode_version} {digest(bytecode.hex())}".encode()

    def is_source_of(self, files: Files) -> bool:
        """Return whether this process makes the bytecode from which these files were compiled.

        The stored id cannot show that: cuTile evaluates any Python as it compiles, and no fingerprint follows it all.
        """
        stored = files[_BYTECODE]
        arch = int(files[_ARCH])
        bytecode_version = int(stored.split()[0])
        try:
            return self.bytecode_id(arch, bytecode_version) == stored
        except ct.TileError:  # the kernel did compile once, so it has changed, and the next search reports this error
            return False


@dataclass(frozen=True)
class Launch:
    """A launch is the `Runnable` of one config: it launches that config's cubin in a device worker."""

    spec: KernelSpec
    artifact: str
    grid: tuple[int, ...]
    args: tuple[Any, ...]

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> "Work":
        _use_the_workers_folder()
        for axis, size, limit in zip("xyz", self.grid, _GRID_LIMITS, strict=False):
            if size > limit:
                raise TooLarge(f"the grid has {size} blocks along its {axis} axis, and the limit is {limit}")
        files = result_of_build(artifacts[self.artifact].data)
        kernel = self.spec.precompiled_kernel(files, may_compile=False)

        def work() -> nullcontext[None]:
            launch(kernel, self.grid, self.args)
            return nullcontext()

        return work


def resolved_annotations(function: Any) -> dict[str, Any]:
    """Return a function's annotations as values. One in quotes may name a global that does not travel with it."""
    return typing.get_type_hints(function, include_extras=True)


def launch(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
    """Launch a kernel on torch's current stream."""
    import torch

    ct.launch(torch.cuda.current_stream().cuda_stream, grid, kernel, args)


def build(request: CompileRequest) -> Files:
    """Compile a kernel in a compile worker, for the GPU of the search."""
    target = build_target()
    assert target is not None
    folder = _use_the_workers_folder()
    if request.cutile_version != ct.__version__:
        raise ImportError(
            f"the caller has cuda-tile {request.cutile_version}, and this compile worker {ct.__version__}"
        )
    # cuTile needs no timeout, since the pool keeps the deadline and ends the compiler with its children.
    config = dataclasses.replace(default_tile_context.config, temp_dir=str(folder), compiler_timeout_sec=None)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        version = _compile._get_max_supported_bytecode_version(str(folder), allow_dev=_compile.dev_features_enabled())
        bytecode_id = request.bytecode_id(target.arch, int(version))
        kernel = request.spec.new_kernel()
        capability = _compute_capability(target.arch)
        cubin, symbol, _, libraries = kernel._compile(request.signature, TileContext(config=config), capability)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if libraries:
        raise NotImplementedError(f"a kernel that needs {libraries[0].__name__} cannot run in a process of its own")
    return Files(
        {
            _CUBIN: bytes(cubin),
            _SYMBOL: symbol.encode(),
            _ARCH: str(target.arch).encode(),
            _BYTECODE: bytecode_id,
        }
    )


@functools.cache
def _use_the_workers_folder() -> Path:
    """Have cuTile keep its temporary files in the worker's own folder, and return a place there for our compiles.

    cuTile makes a folder when it is imported, and leaves its removal to `atexit`, which never runs in a worker.
    """
    folder = worker_folder()
    assert folder is not None
    if "CUDA_TILE_TEMP_DIR" not in env.compiler_settings():
        shutil.rmtree(default_tile_context.config.temp_dir, ignore_errors=True)
        default_tile_context.config.temp_dir = folder  # a later job may use cuTile by itself
    return Path(folder, "cutile")


def _unpickle_spec(function: Any, hints: tuple[tuple[str, Any], ...], annotations: dict[str, Any]) -> KernelSpec:
    function.__annotations__ = annotations
    return KernelSpec(function, hints)


def _encode_hint(hint: Any) -> Any:
    """Return a `ByTarget` as a tuple of pairs, and any other hint as it is."""
    if not isinstance(hint, ct.ByTarget):
        return hint
    pairs = sorted(hint._by_target.items())
    if hint._default is not UNSPECIFIED:
        pairs.append(("default", hint._default))
    return tuple(pairs)


def _decode_hint(value: Any) -> Any:
    return ct.ByTarget(**dict(value)) if type(value) is tuple else value


def _compute_capability(arch: int) -> tuple[int, int]:
    """Return the major and minor version of an architecture: (9, 0) for 90."""
    return divmod(arch, 10)


def _mangled_symbol(function: Any, signature: Any) -> str:
    return str(signature.with_mangled_symbol(function.__name__).symbol)


class _SignatureChosen(Exception):
    """This exception carries the signature out of cuTile's dispatcher."""

    def __init__(self, signature: Any) -> None:
        self.signature = signature


class _SignatureProbe(ct.kernel):  # type: ignore[misc]
    """A signature probe is a kernel that raises `_SignatureChosen` where another would compile."""

    def _compile(self, signature: Any, context: Any, compute_capability: Any = None) -> Any:
        raise _SignatureChosen(signature)


class _PrecompiledKernel(ct.kernel):  # type: ignore[misc]
    """A precompiled kernel gives cuTile's dispatcher a compile worker's cubin, if that fits the launch."""

    files: Files
    may_compile: bool  # for a launch that the cubin does not fit

    def _compile(self, signature: Any, context: Any, compute_capability: Any = None) -> Any:
        symbol = self.files[_SYMBOL].decode()
        compiled_as = (symbol, _compute_capability(int(self.files[_ARCH])))
        needed = (_mangled_symbol(self._pyfunc, signature), tuple(compute_capability or get_compute_capability()))
        if needed == compiled_as:
            return self.files[_CUBIN], symbol, None, ()
        if not self.may_compile:
            raise RuntimeError(f"the launch needs {needed}, but was compiled as {compiled_as}")
        return super()._compile(signature, context, compute_capability)
