"""What a device worker runs.

A search has one *program*, which is loaded once with the rest of its *brief*. Each job has an *entry*, which
the worker binds to the program to get a function that does the work once.
"""

import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tunepool.protocol.types import Blob
from tunepool.runtime.build import result_of_build
from tunepool.runtime.check import Check
from tunepool.runtime.payload.tensors import View
from tunepool.runtime.torch_modes import TorchModes

if TYPE_CHECKING:  # a cpu worker must not import Triton before it knows whether the client interprets
    from tunepool.runtime.triton.compile import StagesHook

_UNFINISHED = (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)
# Entering does the work and gives what it returned. Its outputs stand until leaving, which may clean up.
Work = Callable[[], AbstractContextManager[object]]


class Runnable(Protocol):
    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> Work:
        """Return the work. It reads `args` anew at each launch, since the worker may put other arrays there."""


@dataclass(frozen=True)
class Program:
    shared: Any  # the function or the kernel
    args: tuple[Any, ...] | Callable[[], tuple[Any, ...]] = ()
    modes: TorchModes = field(default_factory=TorchModes.current)


@dataclass(frozen=True)
class UserTimer:
    """A user's `do_bench`."""

    do_bench: Callable[..., Any]
    restores: bool  # the inputs, before each launch and within its time, as Triton does for `restore_value`


@dataclass(frozen=True)
class WorkloadPayload:
    program: Program
    views: tuple[View, ...]
    parameters: tuple[str, ...]  # the names of the positional arguments, as far as they have any
    check: Check | None
    timer: UserTimer | None = None
    compiled: bool = False  # all of the work is one Triton binary, which tells how precise it is
    graph: bool = False  # samples are of replays of a CUDA graph
    stages_hook: "StagesHook | None" = None


@dataclass(frozen=True)
class Call:
    """`fn(config, *args)`."""

    config: Any

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> Work:
        return lambda: nullcontext(finished(shared(self.config, *args)))


def finished(returned: object, name: str = "fn") -> object:
    """Refuse what a wrapper around a coroutine or generator function returns, since its body has not run."""
    if isinstance(returned, _UNFINISHED) and getattr(returned, "__name__", "") != "<genexpr>":
        raise TypeError(f"{name} returned a {type(returned).__name__}, whose body has not run")
    return returned


@dataclass(frozen=True)
class BuiltCall:
    """`fn(build(config), *args)`, with the result of `build` in an artifact."""

    artifact: str

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> Work:
        return Call(result_of_build(artifacts[self.artifact].data)).bind(shared, args, artifacts)
