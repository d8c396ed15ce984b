"""This module picks a Triton kernel's config from a table that tunepool has written. It needs only Python itself."""

import enum
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Return a value of a key or a config as a table has it. Whatever JSON cannot hold becomes text."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if type(value).__name__ == "constexpr":
        return plain(value.value)
    if getattr(value, "shape", ()) != () or hasattr(value, "data_ptr"):  # printing a tensor would wait for the GPU
        return f"<{type(value).__name__}>"
    text = getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))
    return str(text).encode(errors="backslashreplace").decode()


def matching(values: Mapping[str, Any], configs: Iterable[Any]) -> Any:
    """Return the `triton.Config` that has these plain values, or None. It may have others too, but as few as can be."""
    fitting = []
    for config in configs:
        own = plain(config.all_kwargs())
        if all(own.get(name) == value for name, value in values.items()):
            fitting.append((len(own), config))
    return min(fitting, key=lambda each: each[0])[1] if fitting else None


def distance(wanted: Mapping[str, Any], tuned: Mapping[str, Any]) -> tuple[int, float, float]:
    """Return how far a tuned key is from the wanted one. Both have plain values, by name, and the least is nearest.

    The count of differing flags, dtypes and texts decides first, and then the ratios of the numbers. In a tie the
    larger key is nearer, since a config takes no longer on less work.
    """
    mismatches = 0
    steps = []
    for name in sorted(wanted.keys() | tuned.keys()):
        for ours, theirs in _pairs(wanted.get(name), tuned.get(name)):
            if _is_size(ours) and _is_size(theirs):
                steps.append(math.log2(ours) - math.log2(theirs))
            elif ours != theirs:
                mismatches += 1
    return mismatches, round(sum(map(abs, steps)), 9), sum(steps)


def _pairs(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
    """Return the values to compare. Two shapes of the same length are compared size by size."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [pair for index, item in enumerate(ours) for pair in _pairs(item, theirs[index])]
    return [(ours, theirs)]


def _is_size(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0
