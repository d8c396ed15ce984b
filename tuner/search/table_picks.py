"""This module finds what the process's table has for one launch, and warns where the table does not fit the kernel."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tunepool.log import key_text, logger
from tunepool.protocol.types import Problem
from tunepool.search import fallback
from tunepool.store.records import AutotunerDescription
from tunepool.tables import table
from tunepool.tables.loader import distance, plain, with_dtypes
from tunepool.workloads.kernel import bucketed

Buckets = Mapping[str, Callable[[Any], object]]

_read = functools.cache(table.read)


class TablePicks:
    """These are a table's picks for one kernel and GPU model, as seen from one launch."""

    def __init__(self, path: Path, problem: Problem, key: Mapping[str, Any], autotuner: AutotunerDescription) -> None:
        self._name = problem.name
        self._dtypes = autotuner.dtypes
        entry = _read(path).entry_for(autotuner.module, problem.name, autotuner.source, problem.model)
        if entry is None:
            warn_once(self._name, f"{path} has no picks for it on {problem.model}")
            entry = table.Entry(picks=[])
        if entry.source and entry.source != autotuner.source:
            warn_once(
                self._name, f"its source has changed since it was tuned for {path}. The picks are used, unchecked"
            )
        if any(pick.key.keys() != key.keys() for pick in entry.picks):
            warn_once(self._name, f"its key is {', '.join(key)}, and a pick in {path} has other names")
        named = {name for pick in entry.picks for name in pick.key}
        self._key = {name: value for name, value in key.items() if name in named}
        self.bad = entry.bad
        # Of two that are equally near, the one that names its dtypes comes first.
        self.nearest_first = sorted(entry.picks, key=lambda pick: (self.distance_to(pick), not pick.dtypes))

    def distance_to(self, pick: table.Pick, buckets: Buckets | None = None) -> tuple[float, ...]:
        """Return how far a pick's key is. A pick without dtypes is for any."""
        return distance(
            with_dtypes(_in_buckets(self._key, buckets or {}), self._dtypes),
            with_dtypes(_in_buckets(pick.key, buckets or {}), pick.dtypes or self._dtypes),
        )

    def is_for_this_key(self, pick: table.Pick, buckets: Buckets) -> bool:
        """Return whether a pick's key is the launch's, or is in the same buckets."""
        try:
            return not any(self.distance_to(pick, buckets))
        except Exception as error:  # the user's function need not know the values of other programs
            if fallback.is_the_programs(error):
                raise
            warn_once(self._name, f"the table's pick for {key_text(pick.key)} is in no bucket: {error!r}")
            return False


def _in_buckets(key: Mapping[str, Any], buckets: Buckets) -> dict[str, Any]:
    """Return a plain key with buckets in place of its numbers. Other plain values are not what a function expects."""
    numbers = {name: value for name, value in key.items() if isinstance(value, int | float)}
    return {**key, **plain(bucketed(numbers, buckets))}


@functools.cache
def warn_once(kernel: str, text: str) -> None:
    """Log a warning about a kernel, unless this process has logged the same."""
    logger.warning("%s: %s", kernel, text)
