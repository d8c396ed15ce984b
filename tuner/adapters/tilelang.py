"""The TileLang adapter, which tunes a kernel factory over its parameters."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tunepool.log import logger
from tunepool.options import Options
from tunepool.results import Result
from tunepool.runtime.build import build_files_in, build_from_files
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.search.search import Search
from tunepool.store import winners
from tunepool.store.winners import FolderContents
from tunepool.strategies.space import SpaceLike
from tunepool.workloads.callable import Arguments, CallableWorkload

try:
    from tunepool.adapters import tilelang_kernel
    from tunepool.adapters.tilelang_build import Build
    from tunepool.adapters.tilelang_factory import Factory
except ImportError as error:
    raise ImportError(f"{error}. tunepool's extra `tilelang` installs a TileLang that fits") from error

__all__ = ["Tuned", "load", "tune"]

# `tune` passes these options of `tunepool.tune` on. `Options` has further fields, which are not public.
_OPTIONS = (
    "check",
    "baseline",
    "strategy",
    "max_trials",
    "time_budget",
    "seed",
    "timer",
    "race",
    "timeout",
    "compile_timeout",
    "gpu",
    "force",
    "pool",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class TileLangWorkload(CallableWorkload):
    """A TileLang workload builds each config's kernel from a factory, and calls it with the arguments."""

    build: Build

    def difference(self, config: Any, files: FolderContents) -> str:
        return self.build.difference(config, build_from_files(build_files_in(files)))

    def on_stale_binary(self, difference: str) -> None:
        logger.warning("%s: %s. The worker's is returned. Pass what it reads in fixed=.", self.name, difference)


class Tuned(NamedTuple):
    """A `Tuned` is the winning kernel, with the result of its search."""

    kernel: Any  #: the winner, a `tilelang.JITKernel`
    result: Result


def tune(
    factory: Callable[..., Any],
    space: SpaceLike,
    args: Arguments = (),
    *,
    fixed: Mapping[str, object] | None = None,
    out_idx: int | Sequence[int] | None = None,
    pass_configs: Mapping[str, object] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    key: object = None,
    **options: Any,
) -> Tuned:
    """Find the config for which the kernel of `factory(**fixed, **config)` is fastest on `args`, and store it.

    Args:
        factory: a function that returns a `T.prim_func`, or one under `@tilelang.jit`, lazy or eager.
        space: as for `tunepool.tune`. Each config is a dict of the factory's arguments.
        args: what the kernel is called with.
        fixed: the factory's other arguments.
        out_idx, pass_configs, compile_flags: as for `tilelang.compile`, on top of those of the decorator.
        key: names what the code does not show, such as the version of a header that the kernel includes.
        options: the other options of `tunepool.tune`, except `build`.

    Raises:
        NoValidConfig: every config failed.
    """
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"tune() got an unexpected keyword argument {name!r}")
    kernel_factory = Factory(factory, {} if fixed is None else fixed, args)
    build = Build(kernel_factory, out_idx, pass_configs, compile_flags, key)
    full_key = kernel_factory.fixed if key is None else (key, kernel_factory.fixed)
    search_options = Options.from_keywords(**options)
    with outside_torch_modes():
        workload = TileLangWorkload(
            fn=tilelang_kernel.launcher(kernel_factory.name),
            args=args,
            build=build,
            key=full_key,
            check=search_options.check,
            timing=search_options.timing,
        )
        result = Search(workload, search_options.policy.read_space(space), search_options).run()
    return Tuned(tilelang_kernel.from_files(result.built), result)


def load(folder: str | os.PathLike[str]) -> Any:
    """Return the `tilelang.JITKernel` in a winner's folder. This needs neither the factory nor a compiler."""
    files = winners.read_folder(Path(folder))
    if not any(name.endswith(tilelang_kernel.OPTIONS_FILE) for name in files):
        raise ValueError(f"the winner in {folder} is no TileLang kernel")
    return tilelang_kernel.from_files(build_from_files(build_files_in(files)))
