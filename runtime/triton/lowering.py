"""This file follows a compile from TTGIR to the binary, which is most of its time, and spares that where it can.

Configs that differ only in `num_stages` are *twins* if they have the same TTGIR, as they do where no loop is pipelined.
The first of them is lowered, and the others take its stages' results. Each still gets its own entry in Triton's cache.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.cache import get_cache_manager

from tunepool.protocol.types import HEAVY_PRESSURE, digest
from tunepool.runtime.host.files import lock_among_workers
from tunepool.runtime.triton.pressure import register_pressure

_OWN_METADATA = ("hash", "num_stages")  # twins differ in nothing else


class Postponed(Exception):
    """The compile has stopped before its costly stages, since other compiles may have better use for its core."""


@dataclass(frozen=True)
class LoweringPlan:
    """A plan says what a compile worker wants to know of a compile, and whether it may stop short."""

    on_pressure: Callable[[int], None] | None = None  # it is told the kernel's register pressure, if that is known
    may_postpone: bool = False  # the compile raises Postponed if that pressure is heavy, or a twin is being lowered
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # it marks the wait for a twin


class Lowering:
    """A Lowering follows one call of `triton.compile`.

    What it learns is filed in Triton's cache under the id `compiler`, since a later hit of that cache lowers nothing.
    """

    def __init__(self, plan: LoweringPlan, compiler: str, kernel: str, is_plain: bool) -> None:
        """Follow the compile with the id `kernel`. It `is_plain` if the user has not added or replaced any stage."""
        self._plan = plan
        self._notes = get_cache_manager(compiler)
        self._pressure_note = f"{kernel}.pressure"
        self._shares = is_plain and not (knobs.compilation.always_compile or knobs.compilation.override)
        self._has_lowered = False
        self._twins_note: str | None = None  # it is set if this compile is the first of its twins
        self._until_the_end = ExitStack()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the compile in the block, which must end with a call of `finish`."""
        tritons_lowering = CUDABackend.make_llir

        @functools.wraps(tritons_lowering)
        def lower(backend: Any, module: Any, metadata: dict[str, Any], options: Any, *rest: Any) -> Any:
            self._has_lowered = True
            self._estimate_pressure(module)
            files = self._files_of_a_twin(module, options)
            if files is None:
                return tritons_lowering(backend, module, metadata, options, *rest)
            return self._use(files, metadata)

        with patch.object(CUDABackend, "make_llir", lower), self._until_the_end:
            yield

    def finish(self, compiled: Any) -> None:
        """Leave a new binary to its twins, or report what was filed about one that has come from the cache."""
        if self._twins_note is not None:
            group = next(name for name in compiled.metadata_group if name.endswith(".json"))
            self._notes.put(json.dumps([compiled.hash, group]), self._twins_note, binary=False)
        if self._plan.on_pressure is not None and not self._has_lowered:
            path = self._notes.get_file(self._pressure_note)
            if path:
                self._plan.on_pressure(int(Path(path).read_text()))

    def _estimate_pressure(self, module: Any) -> None:
        if self._plan.on_pressure is None:
            return
        pressure = register_pressure(module)
        if pressure is None:
            return
        self._notes.put(str(pressure), self._pressure_note, binary=False)
        self._plan.on_pressure(pressure)
        if self._plan.may_postpone and pressure >= HEAVY_PRESSURE:
            raise Postponed

    def _files_of_a_twin(self, module: Any, options: Any) -> dict[str, Path] | None:
        """Return a twin's files by their suffixes, once it has them. Return None if this is the first of its twins."""
        if not self._shares:
            return None
        code = digest(module.str(), dataclasses.replace(options, num_stages=0).hash())
        lock = lock_among_workers(code)
        if lock is None:
            return None
        if not lock.acquire(wait=False):
            if self._plan.may_postpone:
                raise Postponed
            with self._plan.waiting():
                lock.acquire(wait=True)
        self._until_the_end.callback(lock.release)
        note = f"{code}.twins"
        files = self._files_named_in(note)
        if files is None:
            self._twins_note = note
        else:
            lock.release()
        return files

    def _files_named_in(self, note: str) -> dict[str, Path] | None:
        path = self._notes.get_file(note)
        if not path:
            return None
        entry, group = json.loads(Path(path).read_text())
        paths = get_cache_manager(entry).get_group(group) or {}
        files = {Path(name).suffix: Path(path) for name, path in paths.items()}
        return files if files.keys() >= {".llir", ".ptx", ".cubin", ".json"} else None  # a cleaner may have been there

    def _use(self, files: dict[str, Path], metadata: dict[str, Any]) -> str:
        """Have the remaining stages return a twin's files, and return its LLVM IR."""
        twins_metadata = json.loads(files[".json"].read_text())
        metadata |= {name: value for name, value in twins_metadata.items() if name not in _OWN_METADATA}
        ptx = files[".ptx"].read_text()
        cubin = files[".cubin"].read_bytes()
        self._until_the_end.enter_context(patch.object(CUDABackend, "make_ptx", lambda *_: ptx))
        self._until_the_end.enter_context(patch.object(CUDABackend, "make_cubin", lambda *_: cubin))
        return files[".llir"].read_text()
