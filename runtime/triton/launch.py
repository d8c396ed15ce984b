"""A device worker replays a recorded Triton launch, with the hooks that the user gave the autotuner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunepool.protocol.types import Blob

if TYPE_CHECKING:  # `install` loads this file, and must not load torch
    from tunepool.runtime.payload.entries import Work

Hook = Callable[..., object]


class HookFailed(Exception):
    """One of the user's hooks has raised. It may need something that only the caller's process has."""


class TimerFailed(Exception):
    """The user's `do_bench` has raised, or a launch inside it has."""


def call_hook(hook: Hook, *args: object, **kwargs: object) -> Any:
    """Call one of the user's hooks, and turn any error into HookFailed."""
    try:
        return hook(*args, **kwargs)
    except Exception as error:
        raise HookFailed(_failure_text(hook)) from error


def call_timer(do_bench: Hook, launch: Callable[[], None], quantiles: tuple[float, ...]) -> Any:
    """Call the user's `do_bench`, and turn any error into TimerFailed."""
    try:
        return do_bench(launch, quantiles=quantiles)
    except Exception as error:
        raise TimerFailed(_failure_text(do_bench)) from error


def _failure_text(function: Hook) -> str:
    return f"{getattr(function, '__name__', type(function).__name__)} failed in the worker"


@dataclass(frozen=True)
class ZeroArguments:
    """This hook zeroes the named arguments, as the autotuner's `reset_to_zero` does."""

    names: tuple[str, ...]

    def __call__(self, arguments: Mapping[str, Any], reset_only: bool = False) -> None:
        for name in self.names:
            if arguments.get(name) is not None:
                arguments[name].zero_()


@dataclass(frozen=True)
class Hooks:
    """Hooks are the functions that run before and after each launch of one config."""

    before: tuple[Hook, ...] = ()
    after: Hook | None = None


@dataclass(frozen=True)
class Launch:
    """A Launch is the Runnable of one config of a Triton kernel: its arguments, its grid and its hooks."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: tuple[int, ...]
    hooks: Hooks
    hook_arguments: dict[str, Any]  # by name, as Triton passes them to hooks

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
