"""Inductor copies a user's autotuned kernel into its graph. The search is still that of the user's own autotuner.

So the kernel has the same options, key and stored results as outside the graph.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import triton
from torch._inductor.virtualized import NullHandler, V
from triton import Config
from triton.runtime import Autotuner

from tunepool.api import autotuner as ours
from tunepool.api.autotune import autotune
from tunepool.api.inductor import originals
from tunepool.api.inductor.fallback import left_to_inductor
from tunepool.api.inductor.kernels import grid_of, passed_arguments, refuse_other_devices
from tunepool.log import logger

_Grid = tuple[int, int, int]


class UserKernel:
    """A user kernel is Inductor's copy of one, which has only the configs that were left when the graph was traced."""

    def __init__(self, copy: Any, namesakes: list[Autotuner]) -> None:
        self._copy = copy
        self._name = str(copy.fn.fn.__name__)
        self._namesakes = namesakes

    @classmethod
    def of(cls, copy: Any) -> "UserKernel | None":
        """Return the search of this copy, or None if it has none, or if tunepool would not do it outside a graph."""
        if len(copy.configs) <= 1:  # it may be the pick from Inductor's cache
            return None
        namesakes = originals.namesakes_of(copy)
        is_ours = not all(map(ours.is_left_to_triton, namesakes)) if namesakes else bool(ours.displaced)
        if not is_ours:
            return None
        refuse_other_devices(copy)
        return cls(copy, namesakes)

    def winner(self, args: Sequence[Any], launch: ExitStack) -> Config | None:
        """Return the copy's best config for these arguments of its `run`. It should be launched within `launch`.

        The search raises what it would raise outside a graph, unless Inductor has made up the arguments.
        """
        copy = self._copy
        is_made_up = not isinstance(V.graph, NullHandler)  # the graph is still being compiled
        tuners: list[Autotuner] = []
        with left_to_inductor(self._name):
            values = passed_arguments(copy, args) | copy.triton_meta["constants"]
            grids = [grid_of(copy, config, args) for config in copy.configs]
            # The user's autotuner may have a winner for this key that the graph lacks.
            tuners = [*self._original(is_made_up), self._stand_in(values)]
        with left_to_inductor(self._name) if is_made_up else nullcontext():
            for tuner in tuners:
                leading = _leading_names(tuner, values, passed_arguments(copy, args))
                keywords = {name: values[name] for name in tuner.arg_names if name in values and name not in leading}
                keywords |= {"grid": _grid_function(tuner, copy.configs, grids), "warmup": False}
                positional = tuple(values[name] for name in leading)
                configs = originals.configs_behind(copy, tuner)
                chosen = launch.enter_context(ours.choosing(tuner, configs, positional, keywords))
                for config in copy.configs:
                    if originals.stands_for(config, chosen, tuner):
                        return config
        return None

    def _original(self, is_made_up: bool) -> list[Autotuner]:
        """Return a list of the user's autotuner. If that cannot do the search, say so and return an empty one."""
        original = None if is_made_up else originals.original_of(self._copy, self._namesakes)
        if original is None and self._namesakes:
            cause = "Inductor has made up its inputs" if is_made_up else "no single autotuner has this copy's source"
            logger.warning("%s is searched without the key and options of its autotuner: %s", self._name, cause)
        return [] if original is None else [original]

    def _stand_in(self, values: dict[str, Any]) -> Autotuner:
        """Return a new autotuner for the copy, whose key is all its integers."""
        copy = self._copy
        decorator = triton.autotune if ours.displaced else autotune  # the options of `install` apply to Triton's
        key = [name for name, value in values.items() if isinstance(value, int)]
        return decorator(copy.configs, key, reset_to_zero=copy.reset_to_zero_arg_names)(copy.fn)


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


def _grid_function(tuner: Autotuner, configs: list[Config], grids: list[_Grid]) -> Callable[[dict[str, Any]], _Grid]:
    """Return a function that gives each config the grid which the graph has for it."""
    fields = [
        originals.own_values(config, tuner) | {"num_warps": config.num_warps, "num_stages": config.num_stages}
        for config in configs
    ]
    # A config that leaves a parameter to its default would also match the launch of one that sets it.
    fullest_first = sorted(zip(fields, grids, strict=True), key=lambda pair: len(pair[0]), reverse=True)

    def grid(arguments: dict[str, Any]) -> _Grid:
        for values, found in fullest_first:
            if all(arguments.get(name, value) == value for name, value in values.items()):
                return found
        raise AssertionError("only the graph's configs are searched")

    return grid
