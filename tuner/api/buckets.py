"""Buckets let several values of a key's argument share one search."""

import bisect
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tunepool.runtime.validation import plain_number

Bucketing = Callable[[Any], Hashable]  # gives a value's bucket
Buckets = Bucketing | Iterable[float]  # as a user gives them


@dataclass(frozen=True)
class _UpperBounds:
    """This bucketing gives the least of its bounds that is not below the value."""

    bounds: tuple[float, ...]  # ascending, and the last is infinite

    def __call__(self, value: float | None) -> float | None:
        return None if value is None else self.bounds[bisect.bisect_left(self.bounds, value)]


def bucketings(buckets: Mapping[str, Buckets] | None, key: Collection[str]) -> dict[str, Bucketing]:
    """Return a function for each argument's buckets. Raise if they are malformed, or of no argument in the key."""
    if buckets is not None and not isinstance(buckets, Mapping):
        raise TypeError(f"buckets must be a dict by argument name, not {type(buckets).__name__}")
    found = {}
    for name, given in (buckets or {}).items():
        if name not in key:
            raise ValueError(f"buckets names {name!r}, which is not in the key {list(key)}")
        found[name] = given if callable(given) else _upper_bounds(name, given)
    return found


def _upper_bounds(name: str, given: object) -> _UpperBounds:
    bounds = list(map(plain_number, given)) if isinstance(given, Iterable) else []
    if not bounds or not all(isinstance(bound, int | float) and not math.isnan(bound) for bound in bounds):
        raise TypeError(f"the buckets of {name!r} must be a list of upper bounds or a function, not {given!r}")
    return _UpperBounds((*sorted(bounds), math.inf))
