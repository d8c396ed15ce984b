"""What a caller has changed in Triton's compiler other than by variables, and how a worker takes that over."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions

from tunepool.protocol import settings
from tunepool.protocol.triton.kernels import is_foreign_function

_PTXAS_OPTIONS = [field.name for field in dataclasses.fields(CUDAOptions)].index("ptx_options")


@dataclass(frozen=True)
class StagesHook:
    """The user's `add_stages_inspection_hook`, which may add or change the compiler's passes."""

    function: Callable[..., Any]
    id: str  # made where the hook was set, so that every process names its binaries alike

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = knobs.runtime.add_stages_inspection_hook
        knobs.runtime.add_stages_inspection_hook = self
        try:
            yield
        finally:
            knobs.runtime.add_stages_inspection_hook = before

    def call_with(self, function: Callable[[Any], object], argument: object) -> object:
        with self.installed():
            return function(argument)


def current_stages_hook() -> StagesHook | None:
    hook = knobs.runtime.add_stages_inspection_hook
    if hook is None or isinstance(hook, StagesHook):
        return hook
    from tunepool.protocol.identity import fingerprint  # it imports torch, which a compile worker does without

    return StagesHook(hook, fingerprint(hook))


def replaced_stage() -> str | None:
    """Return the name of a method of Triton's backend that this process has replaced, if there is one."""
    methods = ((name, getattr(value, "__func__", value)) for name, value in vars(CUDABackend).items())
    return next((f"CUDABackend.{name}" for name, method in methods if is_foreign_function(method)), None)


def ptxas_options() -> str | None:
    """Return those that this process compiles with. Triton reads PTXAS_OPTIONS once, when it is imported."""
    options: str | None = CUDAOptions.__init__.__defaults__[_PTXAS_OPTIONS]
    return options


def adopt_ptxas_options() -> None:
    """Have Triton read PTXAS_OPTIONS again, in a worker that has imported it before its client was known."""
    defaults = list(CUDAOptions.__init__.__defaults__)
    defaults[_PTXAS_OPTIONS] = settings.ptxas_options()
    CUDAOptions.__init__.__defaults__ = tuple(defaults)
