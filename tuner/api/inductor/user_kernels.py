"""Inductor copies a user's autotuned kernel into its graph. The search is still that of the user's own autotuner.

So the kernel has the same options, key and stored results as outside the graph.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import triton
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from triton import Config
from triton.runtime import Autotuner

from tunepool.api import autotuner as ours
from tunepool.api.inductor.fallback import left_to_inductor
from tunepool.api.inductor.kernels import grid_of, passed_arguments, refuse_other_devices
from tunepool.runtime.triton.kernels import innermost_kernel, source_id

_Grids = list[tuple[Config, tuple[int, int, int]]]


class NotInTheGraph(Exception):
    """A config was pruned when the graph was traced, so the graph has no grid for it."""


class UserKernel:
    """A user kernel is Inductor's copy of one, which has only the configs that were left when the graph was traced."""

    def __init__(self, copy: Any, original: Autotuner | None) -> None:
        self._copy = copy
        self._original = original

    @classmethod
    def of(cls, copy: Any) -> "UserKernel | None":
        """Return the search of this copy, or None if it has none, or if tunepool would not do it outside a graph."""
        if len(copy.configs) <= 1:  # it may be the pick from Inductor's cache
            return None
        original = _original_of(copy)
        is_ours = bool(ours.displaced) if original is None else not ours.is_left_to_triton(original)
        if not is_ours:
            return None
        refuse_other_devices(copy)
        return cls(copy, original)

    def winner(self, args: Sequence[Any], launch: ExitStack) -> Config | None:
        """Return the copy's best config for these arguments of its `run`. It should be launched within `launch`.

        The search raises what it would raise outside a graph.
        """
        copy = self._copy
        grids: _Grids = []
        with left_to_inductor(copy.fn.fn.__name__):
            values = passed_arguments(copy, args) | copy.triton_meta["constants"]
            key = [name for name, value in values.items() if isinstance(value, int)]
            stand_in = triton.autotune(copy.configs, key, reset_to_zero=copy.reset_to_zero_arg_names)(copy.fn)
            grids = [(config, grid_of(copy, config, args)) for config in copy.configs]
        if not grids:
            return None
        # The user's autotuner may have a winner for this key that the graph lacks.
        for tuner in filter(None, [self._original, stand_in]):
            leading = _leading_names(tuner, values, passed_arguments(copy, args))
            keywords = {name: values[name] for name in tuner.arg_names if name in values and name not in leading}
            keywords |= {"grid": _grid_function(grids), "warmup": False}
            chosen = launch.enter_context(ours.choosing(tuner, tuple(values[name] for name in leading), keywords))
            for config in copy.configs:
                if _stands_for(config, chosen):
                    return config
        return None


def _leading_names(tuner: Autotuner, values: dict[str, Any], at_run_time: dict[str, Any]) -> list[str]:
    """Return the arguments to pass by position. The graph does not say which the user has passed so.

    Most callers pass all but the constexprs so. A reference gets the same form, so its own parameters decide.
    """
    usual = list(itertools.takewhile(at_run_time.__contains__, tuner.arg_names))
    options = ours.settings_of(tuner).options
    if options is None or options.check is None or options.check.reference is None:
        return usual
    available = list(itertools.takewhile(values.__contains__, tuner.arg_names))
    parameters = inspect.signature(options.check.reference).parameters.values()
    for count, (name, parameter) in enumerate(zip(available, parameters, strict=False)):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return available[: max(count, len(usual))]
        is_by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not is_by_position or (parameter.name != name and parameter.name in tuner.arg_names):
            return available[:count]
    return available[: len(parameters)]


def _grid_function(grids: _Grids) -> Callable[[dict[str, Any]], tuple[int, int, int]]:
    def grid(arguments: dict[str, Any]) -> tuple[int, int, int]:
        for config, found in grids:
            if all(arguments.get(name, value) == value for name, value in config.kwargs.items()):
                return found
        raise NotInTheGraph("this config was pruned when the graph was traced")

    return grid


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
