"""A launch's outline is a quick hash that tells a recording process whether the launch may be specialized in a new way.

It must not change with every value of a seed or a step, since a closer look at a launch takes a millisecond.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch

from tunepool.runtime.payload.arguments import leaves
from tunepool.tables.loader import plain

SPECIALIZED_ALIGNMENT = 16  # on which Triton specializes
_LARGEST_TILE = 1024


def outline_of(arguments: Mapping[str, Any], constants: Container[str]) -> int:
    """Return the outline of a launch. `constants` names the arguments whose every value is compiled by itself."""
    parts: list[object] = []
    for name, value in arguments.items():
        parts.append(name)
        if name in constants:
            parts.append(repr(plain(value)))
        else:
            parts += map(_outline_of_leaf, leaves(value))
    return hash(tuple(parts))


def _outline_of_leaf(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return (
            value.dtype,
            value.data_ptr() % SPECIALIZED_ALIGNMENT,
            *map(_outline_of_number, (*value.shape, *value.stride())),
        )
    if isinstance(value, int):
        return _outline_of_number(value)
    if isinstance(value, float):
        return float
    base = getattr(value, "base", None)
    if isinstance(base, torch.Tensor):  # a tensor descriptor, or a `triton.reinterpret`
        return _outline_of_leaf(base), str(getattr(value, "dtype", "")), *getattr(value, "block_shape", ())
    return type(value), repr(plain(value))


def _outline_of_number(number: int) -> object:
    """Return what Triton specializes on, and what heuristics usually ask: its size, and the tiles that divide it."""
    return type(number), (number - 1).bit_length(), min(number & -number, _LARGEST_TILE)
