"""A recorded launch, as a device worker replays it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tunepool.protocol.jobs import Blob

Hook = Callable[..., object]


@dataclass(frozen=True)
class ZeroArguments:
    """The hook that `reset_to_zero` stands for."""

    names: tuple[str, ...]

    def __call__(self, arguments: Mapping[str, Any], reset_only: bool = False) -> None:
        for name in self.names:
            if arguments[name] is not None:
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

    def bind(self, shared: Any, args: tuple[Any, ...], artifacts: Mapping[str, Blob]) -> Callable[[], object]:
        def launch() -> None:
            shared.run(*self.args, grid=self.grid, warmup=False, **self.kwargs)

        # A copy is a leaf even where the original is not, and autograd forbids changing a leaf.
        @torch.no_grad()
        def launch_with_hooks() -> None:
            arguments = dict(self.hook_arguments)
            for hook in self.hooks.before:
                hook(arguments)
            failure = None
            try:
                launch()
            except Exception as error:
                failure = error
                raise
            finally:
                if self.hooks.after is not None:
                    self.hooks.after(arguments, exception=failure)

        return launch if self.hooks == Hooks() else launch_with_hooks
