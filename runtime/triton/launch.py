"""A recorded launch, as a device worker replays it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunepool.protocol.types import Blob

if TYPE_CHECKING:  # `install` loads this file, and must not load torch
    from tunepool.runtime.payload.entries import Work

Hook = Callable[..., object]


class HookFailed(Exception):
    """A hook raised. It may need something that only the caller's process has."""


class TimerFailed(Exception):
    """A `do_bench` raised, or a launch inside it did."""


def call_hook(hook: Hook, *args: object, **kwargs: object) -> Any:
    try:
        return hook(*args, **kwargs)
    except Exception as error:
        raise HookFailed(_failed(hook)) from error


def call_timer(do_bench: Hook, launch: Callable[[], None], quantiles: tuple[float, ...]) -> Any:
    try:
        return do_bench(launch, quantiles=quantiles)
    except Exception as error:
        raise TimerFailed(_failed(do_bench)) from error


def _failed(function: Hook) -> str:
    return f"{getattr(function, '__name__', type(function).__name__)} failed in the worker"


@dataclass(frozen=True)
class ZeroArguments:
    """The hook that `reset_to_zero` stands for."""

    names: tuple[str, ...]

    def __call__(self, arguments: Mapping[str, Any], reset_only: bool = False) -> None:
        for name in self.names:
            if arguments.get(name) is not None:
                arguments[name].zero_()


@dataclass(frozen=True)
class Hooks:
    before: tuple[Hook, ...] = ()
    after: Hook | None = None


@dataclass(frozen=True)
class Launch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: tuple[int, ...]
    hooks: Hooks
    hook_arguments: dict[str, Any]

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> "Work":
        import torch

        def launch() -> None:
            shared.run(*self.args, grid=self.grid, warmup=False, **self.kwargs)

        @contextmanager
        def launch_with_hooks() -> Iterator[None]:
            arguments = dict(self.hook_arguments)
            after = self.hooks.after or (lambda arguments, exception: None)
            # A copy is a leaf even where the original is not, and autograd forbids changing a leaf.
            with torch.no_grad():
                for hook in self.hooks.before:
                    call_hook(hook, arguments)
                try:
                    launch()
                except Exception as error:
                    after(arguments, exception=error)
                    raise
                try:
                    yield
                finally:
                    call_hook(after, arguments, exception=None)

        def launch_alone() -> nullcontext[None]:
            launch()
            return nullcontext()

        return launch_alone if self.hooks == Hooks() else launch_with_hooks
