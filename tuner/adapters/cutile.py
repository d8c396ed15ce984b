"""A cuTile kernel as the subject of a search. Its public faces are in `tunepool.compat`."""

import functools
import linecache
import operator
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cuda.tile as ct
import torch
from cuda.tile._cext import default_tile_context

if tuple(map(int, re.findall(r"\d+", ct.__version__)[:2])) < (1, 7):  # before its internals are imported
    raise ImportError(f"tunepool needs cuda-tile 1.7 or later, and this is {ct.__version__}")

from tunepool.adapters import cutile_binary as binary
from tunepool.adapters.cutile_binary import Blueprint, Order
from tunepool.api import winner_files
from tunepool.api.subject import Candidate, Outdated, Recorded, Subject
from tunepool.protocol.types import Blob, Builder, Compile, Target, digest
from tunepool.runtime.build import build_files_in, build_from_files, pack_for_build
from tunepool.runtime.payload.arguments import map_leaves
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.user_code import is_local
from tunepool.store.winners import FolderContents


class TileKernel(Subject):
    shared = None
    interpreted = tells_formats = False
    skipped = (ct.TileError,)

    def __init__(self, kernel: Any, kernel_of: Callable[[Any], Any] | None = None) -> None:
        """With `kernel_of`, each config has its own, and `kernel` is one that takes the most arguments."""
        self._kernel_of = kernel_of or (lambda config: kernel)
        self.kernel, self.name, self.arg_names = kernel, kernel._pyfunc.__name__, arg_names(kernel)

    @functools.cached_property
    def identity(self) -> str:
        return _identity(self.kernel._pyfunc)

    def compiler(self, target: Target) -> str:
        from cuda.tile import _compile, _debug

        switches = sorted((name, value) for name, value in vars(_debug).items() if isinstance(value, bool))
        return digest(ct.__version__, str(_compile._get_compiler_version_string()), repr(switches))

    def recorder(self, target: Target | None) -> Callable[[Candidate], Recorded]:
        assert target is not None
        identity_of = functools.cache(_identity)
        search = uuid.uuid4().hex  # no other may share its compiles: see `Order.is_source_of`

        def record(candidate: Candidate) -> Recorded:
            kernel = self._kernel_of(candidate.config)
            return _Recorded(kernel, identity_of(kernel._pyfunc), candidate, target, search)

        return record

    def as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map_leaves(_as_tensor, args))

    def hinted(self, config: object, hints: dict[str, Any]) -> Any:
        return _with_its_own_cache(Blueprint.of(self._kernel_of(config), hints))

    def launch(self, hinted: Any, grid: Any, args: tuple[Any, ...]) -> None:
        binary.launch(hinted, grid, args)


def subject_of(kernel: Any, configs: Sequence[Any]) -> TileKernel:
    """`kernel` may be a function that gives each config's."""
    if isinstance(kernel, ct.kernel):
        return TileKernel(kernel)
    if not callable(kernel) or hasattr(kernel, "warmup"):  # which Triton's kernels have
        raise TypeError(f"kernel must be under @cuda.tile.kernel, or give such a one for a config, not {kernel!r}")
    kernels = {id(config): kernel(config) for config in configs}
    for each in kernels.values():
        if not isinstance(each, ct.kernel):
            raise TypeError(f"kernel(config) must give a function under @cuda.tile.kernel, not {each!r}")
    widest = max(kernels.values(), key=lambda each: len(arg_names(each)))
    return TileKernel(widest, lambda config: kernels[id(config)])


def compiler_timeout() -> float | None:
    """From `cuda.tile.compiler_timeout` or its variable."""
    return default_tile_context.config.compiler_timeout_sec  # type: ignore[no-any-return]


def arg_names(kernel: Any) -> Sequence[str]:
    return list(kernel._annotated_function.pysig.parameters)


class _Recorded(Recorded):
    def __init__(self, kernel: Any, code: str, candidate: Candidate, target: Target, search: str) -> None:
        hints = {name: value for name, value in candidate.kwargs.items() if name not in ("grid", "warmup")}
        blueprint, grid = Blueprint.of(kernel, hints), tuple(map(operator.index, candidate.kwargs["grid"]))
        self._order, self._target = Order.for_launch(blueprint, candidate.args), target
        self.identity = code, blueprint.hints, self._order.symbol
        self.extent = candidate.args, grid
        self._id = digest(fingerprint(self.identity), search)
        self.entry = binary.Launch(blueprint, self._id, grid, candidate.args)
        named = dict(zip(arg_names(kernel), candidate.args, strict=False))
        self._described = {"grid": grid, "hints": dict(blueprint.hints), "arguments": named}

    def compiles(self) -> tuple[Compile, ...]:
        request = pack_for_build((self._order, self._target), f"the kernel {self._order.blueprint.function.__name__}")
        return (Compile(self._id, Builder.PYTHON, pack_for_build(binary.build, "build"), request),)

    def files(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        return winner_files.of_built_kernel(self._order.blueprint.function, self._described, artifacts[self._id])

    def install(self, files: FolderContents) -> Any:
        if not self._order.is_source_of(compiled := build_from_files(build_files_in(files))):
            raise Outdated("the kernel compiles to other code in this process than it did in a compile worker")
        return self._order.blueprint.over(compiled, may_compile=True)


@functools.lru_cache(maxsize=1024)
def _with_its_own_cache(blueprint: Blueprint) -> Any:
    """Each new kernel would compile again."""
    return blueprint.kernel()


def _identity(function: Any) -> str:
    """A fingerprint has neither annotations, nor more of an installed function than its name and version."""
    text = "" if is_local(function.__module__) else "".join(linecache.getlines(function.__code__.co_filename))
    return fingerprint(
        (function, binary.annotations(function), text), known=["cuda.tile"]
    )  # `compiler` has its version


def _as_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor | type):
        return value
    if hasattr(value, "__dlpack__"):
        return torch.utils.dlpack.from_dlpack(value)
    if hasattr(value, "__cuda_array_interface__"):
        return torch.as_tensor(value)
    return value
