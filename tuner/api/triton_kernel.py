"""A Triton kernel as the subject of a search."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from triton.compiler.errors import CompilationError
from triton.runtime import KernelInterface
from triton.runtime.errors import OutOfResources, PTXASError

from tunepool.api import winner_files
from tunepool.api.subject import Candidate, Recorded, Subject
from tunepool.protocol.types import Blob, Compile, Target
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.triton import record
from tunepool.runtime.triton.compile import (
    StagesHook,
    compiler_identity,
    current_stages_hook,
    pack_kernel,
    replaced_stage,
)
from tunepool.runtime.triton.kernels import innermost_kernel, is_interpreted
from tunepool.runtime.triton.record import RecordedCall, Recorder
from tunepool.store.winners import FolderContents


class TritonKernel(Subject):
    tells_formats = True
    skipped = CompilationError, OutOfResources, PTXASError

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped
        self.kernel = self.shared = innermost_kernel(wrapped)
        self.name, self.arg_names = self.kernel.fn.__name__, self.kernel.arg_names
        self.interpreted = is_interpreted(self.kernel)

    @functools.cached_property
    def packed(self) -> Blob:
        return pack_kernel(self.kernel)

    @functools.cached_property
    def identity(self) -> str:
        return fingerprint(self.kernel)

    def compiler(self, target: Target) -> str:
        return compiler_identity(target)

    def stages_hook(self) -> StagesHook | None:
        if (stage := replaced_stage()) is not None:
            raise CannotSend(f"this process has replaced {stage}, and a compile worker would use Triton's own")
        return current_stages_hook()

    def recorder(self, target: Target | None) -> Callable[[Candidate], Recorded]:
        recorder = Recorder(self._wrapped, target)
        return lambda each: _Recorded(self, recorder.record(each.args, each.kwargs, each.hooks))

    def as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args

    def hinted(self, config: object, hints: dict[str, Any]) -> Any:
        return _Hinted(self._wrapped, hints)

    def launch(self, hinted: Any, grid: Any, args: tuple[Any, ...]) -> None:
        hinted[grid](*args)


class _Hinted(KernelInterface):  # type: ignore[misc]
    def __init__(self, fn: Any, hints: dict[str, Any]) -> None:
        self.fn, self.arg_names, self._hints = fn, fn.arg_names, hints

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn.run(*args, **self._hints | kwargs)


class _Recorded(Recorded):
    def __init__(self, subject: TritonKernel, recording: RecordedCall) -> None:
        self._subject, self._kernel, self._recording = subject, subject.kernel, recording
        self._specialization = specialization = recording.specialization
        self.entry = launch = recording.launch
        self.identity = launch.hooks, specialization and specialization.identity
        self.extent = launch.args, launch.kwargs, launch.grid

    def compiles(self) -> tuple[Compile, ...]:
        return () if self._specialization is None else (self._specialization.task(self._kernel, self._subject.packed),)

    def files(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        own = [] if self._specialization is None else [self._specialization.compile_id(self._kernel)]
        # A hook's kernels are among the artifacts too.
        return winner_files.of_kernel(self._kernel, self._recording.launch, {name: artifacts[name] for name in own})

    def install(self, files: FolderContents) -> None:
        if self._specialization is not None:
            record.install(self._kernel, self._recording.key, self._specialization, winner_files.binary_in(files))
