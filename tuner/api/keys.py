"""Tuning keys: Triton's own, coarsened by buckets, and watched for an argument that never settles."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tunepool.client import advice
from tunepool.log import logger
from tunepool.runtime.validation import plain_number

Bucketing = Callable[[Any], Hashable]
Buckets = Bucketing | Iterable[float]
_MANY_VALUES = 10


@dataclass(frozen=True)
class _UpperBounds:
    bounds: tuple[float, ...]  # ascending, and the last is infinite

    def __call__(self, value: float | None) -> float | None:
        return None if value is None else self.bounds[bisect.bisect_left(self.bounds, value)]


def bucketings(buckets: Mapping[str, Buckets] | None, key: Collection[str]) -> dict[str, Bucketing]:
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


def tuning_key(
    tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], buckets: Mapping[str, Bucketing]
) -> tuple[Any, ...]:
    """The same as Triton's, since programs look into `.cache`. Every launch pays for this."""
    parameters = tuner.arg_names
    named = dict(zip(parameters, args, strict=False))
    for name, value in kwargs.items():
        if name in parameters:
            named[name] = value
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    for name, bucket_of in buckets.items():
        if name in named:
            named[name] = bucket_of(named[name])
    return (*[named[name] for name in tuner.keys if name in named], *dtypes)


class KeyWatch:
    """Warns, once for each, of the arguments that cause one search after another."""

    def __init__(self) -> None:
        self._values: defaultdict[str, set[object]] = defaultdict(set)

    def note(self, tuner: Any, named: Mapping[str, Any], bucketed: Container[str]) -> None:
        for name in tuner.keys:
            values = self._values[name]
            if name in named and name not in bucketed and len(values) < _MANY_VALUES:
                values.add(_token(named[name]))
                if len(values) == _MANY_VALUES:
                    kernel = tuner.base_fn.__name__
                    logger.warning(
                        "%s: the key argument %s has had %d values, and each takes a search of its own.\n%s",
                        *(kernel, name, _MANY_VALUES, advice.to_share_searches(name, kernel)),
                    )


def _token(value: object) -> object:
    """Return what tells a key's values apart, without keeping a tensor alive. A subclass's cache may take lists."""
    try:
        return hash(value)
    except TypeError:
        return repr(value)
