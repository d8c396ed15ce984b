"""Inductor's copy of a user's kernel is only text. This module finds the autotuner and the configs behind it."""

import re
from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from triton import Config
from triton.runtime import Autotuner, Heuristics

from tunepool.api import autotuner as ours
from tunepool.runtime.triton.kernels import innermost_kernel, source_id


def namesakes_of(copy: Any) -> list[Autotuner]:
    """Return the autotuners of the copy's name that this process has traced and that tunepool runs, oldest first."""
    # This name is the kernel's with a number, whether or not Inductor has renamed the function too.
    name = re.sub(r"_\d+$", "", copy.inductor_meta["kernel_name"])
    found = []
    traced: list[Any] = list(kernel_side_table.id_to_kernel.values())
    for tuner in traced:
        while isinstance(tuner, Heuristics):
            tuner = tuner.fn
        if isinstance(tuner, Autotuner) and type(tuner).run is ours.run and tuner.base_fn.__name__ == name:
            found.append(tuner)
    return found


def original_of(copy: Any, namesakes: list[Autotuner]) -> Autotuner | None:
    """Return the autotuner that the copy was made from, or None unless its key and options are certain."""
    source = source_id(copy.fn)
    alike = [tuner for tuner in namesakes if source_id(innermost_kernel(tuner)) == source]
    # Dynamo derives plain autotuners without a key from the user's, which it has noted first.
    users = [tuner for tuner in alike if tuner.keys or "tunepool_options" in vars(tuner)] or alike[:1]
    likely = [tuner for tuner in users if _has_all_configs(tuner, copy)] or users
    if not likely:
        return None
    latest = likely[-1]
    are_equal = all((each.keys, ours.settings_of(each)) == (latest.keys, ours.settings_of(latest)) for each in likely)
    return latest if are_equal else None


def configs_behind(copy: Any, tuner: Autotuner) -> list[Config]:
    """Return the copy's configs in the autotuner's terms. Its pruning has run already, and may have made new ones."""
    own = [config for config in tuner.configs if any(stands_for(each, config, tuner) for each in copy.configs)]
    new = [
        Config(own_values(each, tuner), num_warps=each.num_warps, num_stages=each.num_stages, maxnreg=each.maxnreg)
        for each in copy.configs
        if not any(stands_for(each, config, tuner) for config in own)
    ]
    return [*own, *new]


def stands_for(copied: Config, own: Config, tuner: Autotuner) -> bool:
    """Return whether Inductor has made that config from this one of the autotuner's."""
    has_the_options = (copied.num_warps, copied.num_stages) == (own.num_warps, own.num_stages)
    has_the_limit = copied.maxnreg in (None, own.maxnreg)  # older versions of torch drop it
    return bool(has_the_options and has_the_limit and own_values(copied, tuner) == own_values(own, tuner))


def own_values(config: Config, tuner: Autotuner) -> dict[str, Any]:
    """Return a config's values without those of the heuristics under the autotuner, which Dynamo adds to it."""
    values = dict(config.kwargs)
    wrapper = tuner.fn
    while isinstance(wrapper, Heuristics):
        values = {name: value for name, value in values.items() if name not in wrapper.values}
        wrapper = wrapper.fn
    return values


def _has_all_configs(tuner: Autotuner, copy: Any) -> bool:
    return all(any(stands_for(each, own, tuner) for own in tuner.configs) for each in copy.configs)
