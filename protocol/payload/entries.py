"""What a device worker runs.

A search has one *program*, which is loaded once. Each job has an *entry*, which the worker binds to
the program to get a function that does the work once.
"""

import functools
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tunepool.protocol.jobs import Blob
from tunepool.protocol.payload.modes import TorchModes


class Entry(Protocol):
    def bind(self, shared: Any, args: tuple[Any, ...], artifacts: Mapping[str, Blob]) -> Callable[[], object]: ...


@dataclass(frozen=True)
class Program:
    shared: Any  # the function or the kernel
    args: tuple[Any, ...] | Callable[[], tuple[Any, ...]] = ()
    modes: TorchModes = field(default_factory=TorchModes.current)


@dataclass(frozen=True)
class Call:
    """`fn(config, *args)`."""

    config: Any

    def bind(self, shared: Any, args: tuple[Any, ...], artifacts: Mapping[str, Blob]) -> Callable[[], object]:
        return functools.partial(shared, self.config, *args)


@dataclass(frozen=True)
class BuiltCall:
    """`fn(build(config), *args)`, with the result of `build` in an artifact."""

    artifact: str

    def bind(self, shared: Any, args: tuple[Any, ...], artifacts: Mapping[str, Blob]) -> Callable[[], object]:
        return functools.partial(shared, pickle.loads(artifacts[self.artifact].data), *args)
