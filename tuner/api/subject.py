"""What the search for a kernel's config needs from the kernel's language."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tunepool.protocol.types import Blob, Compile, Target
from tunepool.runtime.payload.entries import Runnable
from tunepool.runtime.triton.compile import StagesHook
from tunepool.runtime.triton.launch import Hooks
from tunepool.store.winners import FolderContents


@dataclass(frozen=True)
class Candidate:
    config: Any  # the caller's own object
    values: Any  # what identifies it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`
    hooks: Hooks = field(default_factory=Hooks)
    bulk: int = 0  # compile time grows with it, and the longest should not start last


class Outdated(Exception):
    """The winner's binary is not what its kernel compiles to in this process."""


class Recorded(Protocol):
    """One candidate's launch, reduced to data."""

    entry: Runnable
    identity: tuple[object, ...]  # of its trial, besides the candidate's values
    extent: tuple[object, ...]  # the arguments and grid for which a failure at launch holds

    def compiles(self) -> tuple[Compile, ...]: ...

    def files(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        """For the winner's folder."""

    def install(self, files: FolderContents) -> Any:
        """Spare the caller's launch its compile. Return the kernel to launch, if that takes a new one.

        Raises `Outdated`, in a language whose kernels can depend on what their identity does not show.
        """


class Subject(Protocol):
    name: str
    arg_names: Sequence[str]
    kernel: Any  # what a process keeps its results by
    shared: Any  # travels once, for all launches
    interpreted: bool
    tells_formats: bool  # its binaries say in which precision they compute
    skipped: tuple[type[Exception], ...]  # the errors of a config that cannot be compiled or loaded

    @property
    def identity(self) -> str:
        """The hash of the kernel's code, by which the store keeps its results."""

    def compiler(self, target: Target) -> str:
        """Its version, and those of its settings that change a binary."""

    def stages_hook(self) -> StagesHook | None:
        """Return the user's addition to the compiler. Raise `CannotSend` if a change to it cannot reach a worker."""
        return None

    def recorder(self, target: Target | None) -> Callable[[Candidate], Recorded]: ...

    def as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """With torch's views of any other library's arrays."""

    def hinted(self, config: object, hints: dict[str, Any]) -> Any:
        """The kernel with these compiler options, for `launch`."""

    def launch(self, hinted: Any, grid: Any, args: tuple[Any, ...]) -> None:
        """In this process, on the current stream."""
