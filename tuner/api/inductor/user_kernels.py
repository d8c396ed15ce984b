"""Inductor copies a user's autotuned kernel into its graph. The search is still that of the user's own autotuner.

So the kernel has the same options, key and stored results as outside the graph.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from triton import Config
from triton.runtime import Autotuner

from tunepool.api import autotuner as ours
from tunepool.api.inductor.kernels import grid_of, passed_arguments
from tunepool.runtime.triton.kernels import innermost_kernel, source_id


class NotInTheGraph(Exception):
    """A config was pruned when the graph was traced, so the graph has no grid for it."""


def is_tuned_by_us(copy: Any) -> bool:
    """Return whether this copy of a user's kernel has a search, and that search is tunepool's outside a graph too."""
    if len(copy.configs) <= 1:  # it may be the pick from Inductor's cache
        return False
    original = _original_of(copy)
    return bool(ours.displaced) if original is None else not ours.is_left_to_triton(original)


class UserKernel:
    """A user kernel is Inductor's copy of one, which has only the configs that were left when the graph was traced."""

    def __init__(self, copy: Any) -> None:
        self._copy = copy

    @contextmanager
    def run(self, args: Sequence[Any]) -> Iterator[Config]:
        """Give the copy's best config for these arguments of `CachingAutotuner.run`. The block should launch it."""
        original = _original_of(self._copy)
        if original is not None:
            with self._choosing(original, args) as config:
                if config is not None:
                    yield config
                    return
        with self._choosing(self._own_autotuner(args), args) as config:
            assert config is not None
            yield config

    @contextmanager
    def _choosing(self, tuner: Autotuner, args: Sequence[Any]) -> Iterator[Config | None]:
        """Give the copy's form of that autotuner's winner, or None if the copy lacks it."""
        copy = self._copy
        constants = copy.triton_meta["constants"]
        passed = passed_arguments(copy, args)
        named = {name: constants.get(name, value) for name, value in passed.items()}
        # Most callers pass the constexprs by name and the rest by position. A stored failure holds for the same form.
        leading = [name for name, parameter in zip(named, tuner.arg_names, strict=False) if name == parameter]
        keywords = {name: value for name, value in (named | constants).items() if name not in leading}

        def grid(values: dict[str, Any]) -> tuple[int, int, int]:
            config = next((each for each in copy.configs if each.kwargs.items() <= values.items()), None)
            if config is None:
                raise NotInTheGraph("this config was pruned when the graph was traced")
            return grid_of(copy, config, args)

        positional = tuple(named[name] for name in leading)
        with ours.choosing(tuner, positional, keywords | {"grid": grid, "warmup": False}) as winner:
            yield next((config for config in copy.configs if _stands_for(config, winner)), None)

    def _own_autotuner(self, args: Sequence[Any]) -> Autotuner:
        """Return an autotuner for the copy itself, whose key is all of its integers."""
        copy = self._copy
        values = passed_arguments(copy, args) | copy.triton_meta["constants"]
        key = [name for name, value in values.items() if isinstance(value, int) and not torch.is_tensor(value)]
        tuner: Autotuner = triton.autotune(copy.configs, key, reset_to_zero=copy.reset_to_zero_arg_names)(copy.fn)
        return tuner


def _original_of(copy: Any) -> Autotuner | None:
    """Return the autotuner that the copy was made from, if this process has traced it and tunepool runs it.

    Dynamo notes the user's own object before any that it derives from it.
    """
    traced: list[Any] = list(kernel_side_table.id_to_kernel.values())
    for tuner in traced:
        while hasattr(tuner, "fn") and not isinstance(tuner, Autotuner):  # it may be under `triton.heuristics`
            tuner = tuner.fn
        if not isinstance(tuner, Autotuner) or type(tuner).run is not ours.run:
            continue
        kernel = innermost_kernel(tuner)
        has_the_configs = all(any(_stands_for(each, own) for own in tuner.configs) for each in copy.configs)
        if has_the_configs and kernel.fn.__name__ == copy.fn.fn.__name__ and source_id(kernel) == source_id(copy.fn):
            return tuner
    return None


def _stands_for(copied: Config, own: Config) -> bool:
    """Return whether Inductor has made that config from this one. It adds the values of any heuristics."""
    has_the_options = (copied.num_warps, copied.num_stages) == (own.num_warps, own.num_stages)
    return bool(has_the_options and own.kwargs.items() <= copied.kwargs.items())
