"""The kernels that each config of a sweep has turned out to need, so that its other cases need not find out again.

A trail is only a guess about another case: it decides when a job runs, and never how it ends.
"""

from collections.abc import Iterable, Mapping

from tunepool.protocol.types import Compile, Job


class Trails:
    def __init__(self) -> None:
        self._kernels: dict[str, dict[str, Compile]] = {}  # by job

    def of(self, job: Job) -> Mapping[str, Compile]:
        return self._kernels.get(job.id, {})

    def extend(self, job: Job, launched: Iterable[str], wanted: Compile) -> None:
        """Only from its end. Otherwise cases that each have kernels of their own would all wait for each other's."""
        trail = self._kernels.setdefault(job.id, {})
        if trail.keys() <= {*launched}:
            trail[wanted.id] = wanted
