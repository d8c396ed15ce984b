"""One call of an autotuned kernel with a new key, and what Triton's `Autotuner` says is to be done about it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton.testing
from triton import Config
from triton.runtime import Autotuner

from tunepool.runtime.triton.launch import Hooks, ZeroArguments

Timings = dict[Config, Any]  # as in `Autotuner.configs_timings`: the least wins
FAILED = (math.inf,) * 3


@dataclass
class KernelCall:
    tuner: Autotuner
    key: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`

    @property
    def name(self) -> str:
        return str(self.tuner.base_fn.__name__)

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False)) | self.kwargs

    @property
    def without_grid(self) -> dict[str, Any]:
        """The grid is evaluated in the caller, and never travels."""
        return {name: value for name, value in self.named.items() if name != "grid"}

    @contextmanager
    def arguments_on_show(self) -> Iterator[None]:
        """Where Triton's own methods look for them."""
        before = getattr(self.tuner, "nargs", None)
        self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args, strict=False))
        try:
            yield
        finally:
            self.tuner.nargs = before

    def pruned_configs(self) -> list[Config]:
        with self.arguments_on_show():
            configs = list(self.tuner.prune_configs(self.kwargs))
        if not configs:
            raise ValueError("the search space is empty: pruning left no config")
        for config in configs:
            if not hasattr(config, "all_kwargs"):  # Triton takes any object with the same members
                raise TypeError(f"configs must be triton.Config objects, not {type(config).__name__}")
            if conflicts := self.kwargs.keys() & config.kwargs.keys():
                raise ValueError(
                    f"Conflicting meta-parameters: {', '.join(sorted(conflicts))}: the configs set them too"
                )
        return configs

    def hooks(self, config: Config) -> Hooks:
        """`restore_value` needs none: a worker restores all that a launch changes."""
        before = tuple(hook for hook in (config.pre_hook, self._pre_hook()) if hook)
        return Hooks(before, None if _is_tritons(self.tuner.post_hook) else self.tuner.post_hook)

    def reset(self, winner: Config) -> None:
        """What Triton does between a search and the real launch."""
        if (hook := self._pre_hook()) is not None:
            hook(self.named | winner.all_kwargs(), reset_only=True)

    def _pre_hook(self) -> Any:
        if not _is_tritons(self.tuner.pre_hook):
            return self.tuner.pre_hook
        return ZeroArguments(tuple(self.tuner.reset_to_zero)) if self.tuner.reset_to_zero else None


def _is_tritons(hook: object) -> bool:
    """Subclasses replace hooks without setting `user_defined_pre_hook`."""
    return bool(getattr(hook, "__module__", None) == Autotuner.__module__)


def own_do_bench(tuner: Autotuner) -> Callable[..., Any] | None:
    """The user's timing method. Triton turns `warmup`, `rep` and `use_cuda_graph` into one."""
    assigned = vars(tuner).get("do_bench", triton.testing.do_bench) is not triton.testing.do_bench
    overridden = type(tuner).do_bench is not Autotuner.do_bench
    return tuner.do_bench if assigned or overridden or tuner._do_bench is not None else None
