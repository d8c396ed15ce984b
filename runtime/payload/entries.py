"""These are the values that a client pickles to tell a device worker what to run.

A search has one `WorkloadPayload`, which holds its `Program` and is loaded once. Each job's entry is a `Runnable`,
which the worker binds to the program to get a function that does the work once.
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

# Work runs one config once. Entering its context does the work and gives the value that it returned. The outputs can be
# read until the context is left, which may clean up.
Work = Callable[[], AbstractContextManager[object]]


class Runnable(Protocol):
    """A Runnable is one config's part of the work, which a job carries as its entry."""

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> Work:
        """Return the work. It reads `args` anew at each launch, since the worker may put other arrays there."""


@dataclass(frozen=True)
class Program:
    """A Program is the code and the inputs that all configs of a search share."""

    shared: Any  # the function or the kernel
    args: tuple[Any, ...] | Callable[[], tuple[Any, ...]] = ()  # the arguments, or a function that makes them
    modes: TorchModes = field(default_factory=TorchModes.current)


@dataclass(frozen=True)
class UserTimer:
    """A UserTimer is the user's own `do_bench`, which takes the place of tunepool's timers."""

    do_bench: Callable[..., Any]
    restores: bool  # the inputs are restored before each launch and within its time, as with Triton's `restore_value`


@dataclass(frozen=True)
class WorkloadPayload:
    """A WorkloadPayload is all that a device worker loads for a search: its program, and how to check and time it."""

    program: Program
    views: tuple[View, ...]
    parameters: tuple[str, ...]  # the names of the positional arguments, as far as they have any
    check: Check | None
    timer: UserTimer | None = None
    compiled: bool = False  # all of the work is one Triton binary, whose float formats tell how precise it is
    graph: bool = False  # each sample is a replay of a CUDA graph
    stages_hook: "StagesHook | None" = None


@dataclass(frozen=True)
class Call:
    """A Call runs `fn(config, *args)`."""

    config: Any

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> Work:
        return lambda: nullcontext(require_finished(shared(self.config, *args)))


@dataclass(frozen=True)
class BuiltCall:
    """A BuiltCall runs `fn(build(config), *args)`, and takes the result of `build` from an artifact."""

    artifact: str  # the artifact's id

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> Work:
        return Call(result_of_build(artifacts[self.artifact].data)).bind(shared, args, artifacts)


def require_finished(returned: object, name: str = "fn") -> object:
    """Return a function's result, but raise TypeError if it is a coroutine or generator, whose body has not run.

    A plain wrapper around such a function gets past `check_function`.
    """
    if isinstance(returned, _UNFINISHED) and getattr(returned, "__name__", "") != "<genexpr>":
        raise TypeError(f"{name} returned a {type(returned).__name__}, whose body has not run")
    return returned
