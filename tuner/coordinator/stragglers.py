"""The rule for when a compile has taken so long that a strategy should not wait for it."""

import statistics
from collections.abc import Collection

_MIN_SECONDS = 5.0
_MIN_OTHERS = 4
_FACTOR = 3


def is_straggling(seconds: float, others_took: Collection[float]) -> bool:
    """Return whether a compile has run for several times the 95th percentile of the search's finished compiles."""
    if seconds < _MIN_SECONDS or len(others_took) < _MIN_OTHERS:
        return False
    percentile_95 = statistics.quantiles(others_took, n=20, method="inclusive")[-1]
    return seconds > _FACTOR * percentile_95
