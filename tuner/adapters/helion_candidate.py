"""Helion's generated code, as a worker runs it. Workers import this file, so it must not import Helion."""

import functools
import types
from collections.abc import Callable
from typing import Any

import triton

from tunepool.protocol.types import digest
from tunepool.runtime.payload.user_code import remember_lines


class Candidate:
    """A candidate is the host function and Triton kernels that Helion generates for a config.

    Configs that generate the same code are one candidate. To a `Search`, the candidates are the configs.
    """

    def __init__(self, source: str, libraries: dict[str, Any], round_id: str = "", label: str = "") -> None:
        self.source = source  # without its imports
        self.libraries = libraries  # what it imported, apart from the user's modules
        self.round_id = round_id  # it gives a re-timing trials of its own in the store
        self.label = label
        self.host_function: Callable[..., object] | None = None  # a worker sets it at the first call

    def __reduce__(self) -> tuple[Any, ...]:
        # Stored ids hash what this returns, so it must not change. The label is no part of a candidate's identity.
        return Candidate, (self.source, self.libraries, self.round_id)

    def __str__(self) -> str:
        return self.label

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise RuntimeError(
            "Helion is about to launch a candidate in this process, where a fault would end it. "
            "tunepool's adapter does not serve this search, or this version of Helion."
        )


class Runner:
    """A runner calls a candidate in a worker. It is the `fn` of the workloads of one Helion kernel."""

    def __init__(self, name: str, launcher: str, modules: dict[str, Any]) -> None:
        # Stored ids hash the names and values of these attributes, so none may be added, renamed or changed.
        self.__name__ = name
        self._launcher = launcher  # the source of Helion's launcher module, which needs only torch and Triton
        self._modules = modules  # the user's modules, with the globals that the kernel reads

    def __call__(self, candidate: Candidate, *args: object) -> object:
        if candidate.host_function is None:
            scope = _helion_substitutes(self._launcher) | candidate.libraries | self._modules
            candidate.host_function = _execute(candidate.source, scope)[self.__name__]
        return candidate.host_function(*args)


@functools.cache
def _helion_substitutes(launcher: str) -> dict[str, Any]:
    """Return substitutes for the globals that generated code imports from Helion."""
    runtime = types.SimpleNamespace(**_execute(launcher, {}))
    helion = types.SimpleNamespace(runtime=runtime, cdiv=triton.cdiv, next_power_of_2=triton.next_power_of_2)
    return {"helion": helion, "_default_launcher": runtime.default_launcher}


def _execute(source: str, scope: dict[str, Any]) -> dict[str, Any]:
    """Run a module's source with these globals, and return them."""
    file = f"helion-{digest(source)}.py"
    remember_lines(file, source)  # Triton reads the text of its kernels
    scope["__name__"] = "helion_generated"
    exec(compile(source, file, "exec"), scope)
    return scope
