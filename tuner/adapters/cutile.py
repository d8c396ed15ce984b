"""The cuTile adapter, which makes a cuTile kernel's launch a workload. Its front ends are in `tunepool.compat`."""

import functools
import linecache
import operator
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cuda.tile as ct
import torch
from cuda.tile._cext import default_tile_context

# The version is checked before `cutile_binary` imports internals that an older cuTile lacks.
if tuple(map(int, re.findall(r"\d+", ct.__version__)[:2])) < (1, 7):
    raise ImportError(f"tunepool needs cuda-tile 1.7 or later, and this is {ct.__version__}")

from tunepool.adapters import cutile_binary
from tunepool.adapters.cutile_binary import CompileRequest, KernelSpec
from tunepool.protocol.types import Blob, Builder, Compile, Target, digest
from tunepool.runtime.build import build_files_in, build_from_files, build_to_files, pack_for_build
from tunepool.runtime.payload.arguments import map_leaves
from tunepool.runtime.payload.entries import Runnable
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.user_code import is_local
from tunepool.store.winners import FolderContents
from tunepool.workloads.callable import source_of
from tunepool.workloads.kernel import ConfigLaunch, KernelWorkload, RecordedKernel


@dataclass(frozen=True, kw_only=True, eq=False)
class CuTileWorkload(KernelWorkload):
    """A cuTile workload is one launch of a `cuda.tile.kernel`, or of another such kernel for each config."""

    widest_kernel: Any  # if there are several kernels, the one that takes the most arguments
    kernels: Mapping[int, Any] = field(default_factory=dict)  # by `id(config)`, if each config has its own

    reports_formats = False
    compile_errors = (ct.TileError,)

    @property
    def name(self) -> str:
        return str(self.kernel._pyfunc.__name__)

    @property
    def kernel(self) -> Any:
        return self.widest_kernel

    @property
    def arg_names(self) -> Sequence[str]:
        return _arg_names(self.kernel)

    @property
    def is_interpreted(self) -> bool:
        return False

    @property
    def code_id(self) -> str:
        return _code_id(self.kernel._pyfunc)

    def compiler_id(self, target: Target) -> str:
        from cuda.tile import _compile, _debug

        switches = sorted((name, value) for name, value in vars(_debug).items() if isinstance(value, bool))
        return digest(ct.__version__, str(_compile._get_compiler_version_string()), repr(switches))

    def shared_code(self, target: Target | None) -> tuple[None, None]:
        return None, None  # each config's launch brings its own kernel

    def recorder(self, target: Target | None) -> Callable[[ConfigLaunch], RecordedKernel]:
        assert target is not None
        code_id_of = functools.cache(_code_id)
        search_id = uuid.uuid4().hex  # no other search may share these compiles: see `CompileRequest.is_source_of`

        def record(launch: ConfigLaunch) -> RecordedKernel:
            kernel = self._kernel_of(launch.config)
            return _RecordedCuTileKernel(kernel, code_id_of(kernel._pyfunc), launch, target, search_id)

        return record

    def as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map_leaves(_as_tensor, args))

    def with_hints(self, config: object, hints: dict[str, Any]) -> Any:
        return _cached_kernel(KernelSpec.from_kernel(self._kernel_of(config), hints))

    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...]) -> None:
        cutile_binary.launch(kernel, grid, args)

    def _kernel_of(self, config: object) -> Any:
        return self.kernels.get(id(config), self.kernel)


class _RecordedCuTileKernel(RecordedKernel):
    """A recorded cuTile kernel is one config's launch, with the signature that cuTile's own dispatcher has chosen."""

    def __init__(self, kernel: Any, code_id: str, launch: ConfigLaunch, target: Target, search_id: str) -> None:
        hints = {name: value for name, value in launch.kwargs.items() if name not in ("grid", "warmup")}
        self._spec = KernelSpec.from_kernel(kernel, hints)
        self._grid = tuple(map(operator.index, launch.kwargs["grid"]))
        self._args = launch.args
        self._arg_names = _arg_names(kernel)
        self._request = CompileRequest.for_launch(self._spec, launch.args)
        self._target = target
        self.identity = (code_id, self._spec.hints, self._request.symbol)
        self.extent = (launch.args, self._grid)
        self._artifact = digest(fingerprint(self.identity), search_id)

    def runnable(self) -> Runnable:
        return cutile_binary.Launch(self._spec, self._artifact, self._grid, self._args)

    def compiles(self) -> tuple[Compile, ...]:
        request = pack_for_build((self._request, self._target), f"the kernel {self._spec.function.__name__}")
        build = pack_for_build(cutile_binary.build, "build")
        return (Compile(self._artifact, Builder.PYTHON, build, request),)

    def description(self) -> tuple[str, Mapping[str, object]]:
        arguments = dict(zip(self._arg_names, self._args, strict=False))
        parameters = {"grid": self._grid, "hints": dict(self._spec.hints), "arguments": arguments}
        return source_of(self._spec.function), parameters

    def binaries(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        return build_to_files(artifacts[self._artifact].data)

    def difference(self, files: FolderContents) -> str:
        if self._request.is_source_of(build_from_files(build_files_in(files))):
            return ""
        return "the kernel compiles to other code in this process than it did in a compile worker"

    def load(self, files: FolderContents) -> Any:
        return self._spec.precompiled_kernel(build_from_files(build_files_in(files)), may_compile=True)


def kernels_of(kernel: Any, configs: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
    """Return the fields `widest_kernel` and `kernels` of a `CuTileWorkload`.

    `kernel` is a cuTile kernel, or a function that returns one for a config.
    """
    if isinstance(kernel, ct.kernel):
        return kernel, {}
    is_a_triton_kernel = hasattr(kernel, "warmup")
    if is_a_triton_kernel or not callable(kernel):
        raise TypeError(f"kernel must be under @cuda.tile.kernel, or give such a one for a config, not {kernel!r}")
    kernels = {id(config): kernel(config) for config in configs}
    for each in kernels.values():
        if not isinstance(each, ct.kernel):
            raise TypeError(f"kernel(config) must give a function under @cuda.tile.kernel, not {each!r}")
    widest_kernel = max(kernels.values(), key=lambda each: len(_arg_names(each)))
    return widest_kernel, kernels


def compiler_timeout() -> float | None:
    """Return the seconds that `cuda.tile.compiler_timeout` or its variable has set, if any."""
    return default_tile_context.config.compiler_timeout_sec  # type: ignore[no-any-return]


def _arg_names(kernel: Any) -> Sequence[str]:
    return list(kernel._annotated_function.pysig.parameters)


@functools.lru_cache(maxsize=1024)
def _cached_kernel(spec: KernelSpec) -> Any:
    """Return the same kernel for the same spec, since each new kernel would compile again."""
    return spec.new_kernel()


def _code_id(function: Any) -> str:
    """Return the hash of a function, of its annotations and, if it is installed, of the text of its file.

    A fingerprint alone leaves out annotations, and knows an installed function only by its name and version.
    """
    text = "" if is_local(function.__module__) else "".join(linecache.getlines(function.__code__.co_filename))
    # cuTile's own version is left out, since `compiler_id` has it.
    return fingerprint((function, cutile_binary.resolved_annotations(function), text), known=["cuda.tile"])


def _as_tensor(value: Any) -> Any:
    """Return torch's view of another library's array, and any other value as it is."""
    if isinstance(value, torch.Tensor | type):
        return value
    if hasattr(value, "__dlpack__"):
        return torch.utils.dlpack.from_dlpack(value)
    if hasattr(value, "__cuda_array_interface__"):
        return torch.as_tensor(value)
    return value
