"""The seam to cuTile's internals: a launch's signature, its compile for a named GPU, and a kernel over the cubin."""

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

if TYPE_CHECKING:  # a compile worker does without torch
    from tunepool.runtime.payload.entries import Work

_GRID_LIMITS = 2**24 - 1, *GRID_LIMITS[1:]  # the first is cuTile's own
_CUBIN, _SYMBOL, _ARCH, _BYTECODE = "kernel.cubin", "symbol.txt", "arch.txt", "bytecode.txt"


@dataclass(frozen=True)
class KernelSpec:
    """A kernel, in a form that can be pickled and fingerprinted."""

    function: Any
    hints: tuple[tuple[str, Any], ...]  # a `ByTarget` as pairs

    @classmethod
    def of(cls, kernel: Any, hints: Mapping[str, Any]) -> "KernelSpec":
        options = vars(dataclasses.replace(kernel._compiler_options, **hints))
        return cls(kernel._pyfunc, tuple((name, _plain(value)) for name, value in options.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.function, self.hints, annotations(self.function))

    def kernel(self, kind: Any = ct.kernel) -> Any:
        hints = {name: ct.ByTarget(**dict(each)) if type(each) is tuple else each for name, each in self.hints}
        return kind(self.function, **hints)

    def over(self, files: Files, *, may_compile: bool) -> Any:
        kernel = self.kernel(_Preloaded)
        kernel.files, kernel.may_compile = files, may_compile
        return kernel


@dataclass(frozen=True)
class CompileRequest:
    """All that a compile depends on, but for the GPU."""

    spec: KernelSpec
    parameters: tuple[Any, ...]
    convention: str
    version: str

    @classmethod
    def for_launch(cls, spec: KernelSpec, args: tuple[Any, ...]) -> "CompileRequest":
        """cuTile's own dispatcher decides on the signature, and is stopped before it compiles."""
        try:
            launch(spec.kernel(_Trap), (1,), args)
        except _Wanted as wanted:
            return cls(spec, wanted.signature.parameters, wanted.signature.calling_convention.code, ct.__version__)
        raise AssertionError("a new kernel was launched without a compile")

    @property
    def signature(self) -> Any:
        return KernelSignature(self.parameters, CallingConvention.from_code(self.convention))

    @property
    def symbol(self) -> str:
        return _symbol(self.spec.function, self.signature)

    def bytecode(self, arch: int, version: int) -> bytes:
        """Its version, and a digest that leaves out files and lines. That takes cuTile's front end, and no compiler."""
        get_function_hir.cache_clear()  # it keeps a function's globals as they first were
        kernel = self.spec.kernel()
        traced = _compile._IrKeeper(
            ann_func=kernel._annotated_function,
            func_hir=get_function_hir(kernel._pyfunc, mode=HirMode.ENTRY_POINT),
            signatures=[self.signature.with_mangled_symbol(kernel._pyfunc.__name__)],
            bytecode_version=BytecodeVersion(version),
            sm_arch=_compile.format_sm_arch(*divmod(arch, 10)),
            log_cutile_ir=False,
            keep_all=False,
        )
        code = _compile._get_bytecode(traced, kernel._compiler_options, anonymize_debug_info=True).bytecode
        return f"{version} {digest(code.hex())}".encode()

    def is_source_of(self, files: Files) -> bool:
        """cuTile evaluates any Python as it compiles, and a fingerprint cannot follow all of it."""
        try:
            return self.bytecode(int(files[_ARCH]), int(files[_BYTECODE].split()[0])) == files[_BYTECODE]
        except ct.TileError:  # it did compile then, and the next search will report this
            return False


@dataclass(frozen=True)
class Launch:
    """A job's entry."""

    spec: KernelSpec
    artifact: str
    grid: tuple[int, ...]
    args: tuple[Any, ...]

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> "Work":
        _own_folder()
        for axis, size, limit in zip("xyz", self.grid, _GRID_LIMITS, strict=False):
            if size > limit:
                raise TooLarge(f"the grid has {size} blocks along its {axis} axis, and the limit is {limit}")
        kernel = self.spec.over(result_of_build(artifacts[self.artifact].data), may_compile=False)

        def work() -> nullcontext[None]:
            launch(kernel, self.grid, self.args)
            return nullcontext()

        return work


def annotations(function: Any) -> dict[str, Any]:
    """Those in quotes may name globals that do not travel with the function."""
    return typing.get_type_hints(function, include_extras=True)


def launch(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
    import torch

    ct.launch(torch.cuda.current_stream().cuda_stream, grid, kernel, args)


def build(request: CompileRequest) -> Files:
    target, folder = build_target(), _own_folder()
    assert target is not None
    if request.version != ct.__version__:
        raise ImportError(f"the caller has cuda-tile {request.version}, and this compile worker {ct.__version__}")
    # The pool keeps the deadline, and ends the compiler with its children.
    config = dataclasses.replace(default_tile_context.config, temp_dir=str(folder), compiler_timeout_sec=None)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        version = _compile._get_max_supported_bytecode_version(str(folder), allow_dev=_compile.dev_features_enabled())
        bytecode, compile_here = request.bytecode(target.arch, int(version)), request.spec.kernel()._compile
        cubin, symbol, _, libraries = compile_here(
            request.signature, TileContext(config=config), divmod(target.arch, 10)
        )
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if libraries:
        raise NotImplementedError(f"a kernel that needs {libraries[0].__name__} cannot run in a process of its own")
    return Files(
        {_CUBIN: bytes(cubin), _SYMBOL: symbol.encode(), _ARCH: str(target.arch).encode(), _BYTECODE: bytecode}
    )


@functools.cache
def _own_folder() -> Path:
    """cuTile makes one on import and leaves it to `atexit`, which no worker lives to see."""
    scratch = worker_folder()
    assert scratch is not None
    if "CUDA_TILE_TEMP_DIR" not in env.compiler_settings():
        shutil.rmtree(default_tile_context.config.temp_dir, ignore_errors=True)
        default_tile_context.config.temp_dir = scratch  # a later job may use cuTile by itself
    return Path(scratch, "cutile")


def _arrived(function: Any, hints: tuple[tuple[str, Any], ...], resolved: dict[str, Any]) -> KernelSpec:
    function.__annotations__ = resolved
    return KernelSpec(function, hints)


def _plain(hint: Any) -> Any:
    if not isinstance(hint, ct.ByTarget):
        return hint
    return *sorted(hint._by_target.items()), *([] if hint._default is UNSPECIFIED else [("default", hint._default)])


def _symbol(function: Any, signature: Any) -> str:
    return str(signature.with_mangled_symbol(function.__name__).symbol)


class _Wanted(Exception):
    def __init__(self, signature: Any) -> None:
        self.signature = signature


class _Trap(ct.kernel):  # type: ignore[misc]
    def _compile(self, signature: Any, context: Any, compute_capability: Any = None) -> Any:
        raise _Wanted(signature)


class _Preloaded(ct.kernel):  # type: ignore[misc]
    files: Files
    may_compile: bool

    def _compile(self, signature: Any, context: Any, compute_capability: Any = None) -> Any:
        wanted = _symbol(self._pyfunc, signature), tuple(compute_capability or get_compute_capability())
        held = self.files[_SYMBOL].decode(), divmod(int(self.files[_ARCH]), 10)
        if wanted == held:
            return self.files[_CUBIN], held[0], None, ()
        if not self.may_compile:
            raise RuntimeError(f"the launch needs {wanted}, but was compiled as {held}")
        return super()._compile(signature, context, compute_capability)
