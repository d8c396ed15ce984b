"""Helion's generated code as a worker runs it. Workers import this file, so it must not import Helion."""

import functools
import types
from collections.abc import Callable
from typing import Any

import triton

from tunepool.protocol.types import digest
from tunepool.runtime.payload.user_code import remember_lines


class Candidate:
    """The host function and Triton kernels of one config. Configs that generate the same code are one candidate."""

    def __init__(self, source: str, libraries: dict[str, Any], lap: str = "", label: str = "") -> None:
        self.source = source  # without its imports
        self.libraries = libraries  # what it imported, apart from the user's modules
        self.lap = lap  # tells a re-timing from the trials that came before it
        self.label = label
        self.host: Callable[..., object] | None = None  # in a worker, from the first call on

    def __reduce__(self) -> tuple[Any, ...]:
        return Candidate, (self.source, self.libraries, self.lap)  # the label is no part of its identity

    def __str__(self) -> str:
        return self.label

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise RuntimeError(
            "Helion is about to launch a candidate in this process, where a fault would end it. "
            "tunepool's adapter does not serve this search, or this version of Helion."
        )


class Runner:
    """The `fn` of a kernel's searches."""

    def __init__(self, name: str, launcher: str, modules: dict[str, Any]) -> None:
        self.__name__ = name
        self._launcher = launcher  # the text of Helion's, which needs only torch and Triton
        self._modules = modules  # the user's, with the globals that the kernel reads

    def __call__(self, candidate: Candidate, *args: object) -> object:
        if candidate.host is None:
            scope = _executed(candidate.source, _runtime(self._launcher) | candidate.libraries | self._modules)
            candidate.host = scope[self.__name__]
        return candidate.host(*args)


@functools.cache
def _runtime(launcher: str) -> dict[str, Any]:
    runtime = types.SimpleNamespace(**_executed(launcher, {}))
    helion = types.SimpleNamespace(runtime=runtime, cdiv=triton.cdiv, next_power_of_2=triton.next_power_of_2)
    return {"helion": helion, "_default_launcher": runtime.default_launcher}


def _executed(source: str, scope: dict[str, Any]) -> dict[str, Any]:
    file = f"helion-{digest(source)}.py"
    remember_lines(file, source)
    scope["__name__"] = "helion_generated"
    exec(compile(source, file, "exec"), scope)
    return scope
