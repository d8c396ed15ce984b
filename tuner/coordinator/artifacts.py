"""This module tracks one search's artifacts: which of them each job needs, and which have been compiled."""

import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from tunepool.protocol.messages import Built, CompileWanted
from tunepool.protocol.types import Blob, Compile, Job, Outcome, Resources

_MAX_KERNELS_PER_JOB = 256

_STRAGGLER_MIN_SECONDS = 5.0
_STRAGGLER_MIN_OTHERS = 4
_STRAGGLER_FACTOR = 3


@dataclass
class RequiredArtifacts:
    """RequiredArtifacts are those that one job is known to need. A callable's are found only as it runs."""

    job: Job
    compiles: dict[str, Compile]  # by id
    launched: tuple[str, ...] = ()  # the ids of its kernels' artifacts, also those that a worker had from other jobs

    @property
    def compile_ids(self) -> tuple[str, ...]:
        """Return the ids of the artifacts that the job has launched or asked for."""
        return *self.launched, *self.compiles


class KnownKernels:
    """KnownKernels are those that each config of a sweep has launched, so that its other cases need not find out again.

    They are only a guess about another case. They decide when a job runs, and never how it ends.
    """

    def __init__(self) -> None:
        self._kernels: dict[str, dict[str, Compile]] = {}  # by the job's id, and then by the compile's

    def of(self, job: Job) -> Mapping[str, Compile]:
        return self._kernels.get(job.id, {})

    def extend(self, job: Job, launched: Iterable[str], wanted: Compile) -> None:
        """Add a job's next kernel, but only if it has launched all that are known so far.

        Otherwise cases that each have kernels of their own would all wait for each other's.
        """
        known = self._kernels.setdefault(job.id, {})
        if known.keys() <= set(launched):
            known[wanted.id] = wanted


class Artifacts:
    """Artifacts hold the result of each compile that one search has had, which is a binary or a failure."""

    def __init__(self, known_kernels: KnownKernels) -> None:
        self._known_kernels = known_kernels
        self._results: dict[str, Built | Outcome] = {}  # by the compile's id
        self._seconds: dict[str, float] = {}  # how long each took
        self.pressures: dict[str, int] = {}  # the register pressure of each, which may be known before its result

    def add(self, compile_id: str, result: Built | Outcome, seconds: float) -> None:
        self._results[compile_id] = result
        self._seconds[compile_id] = seconds

    def note_launched(self, required: RequiredArtifacts, launched: tuple[str, ...]) -> None:
        """Note which kernels a job has launched. Those that were only a guess from another case are now required."""
        required.launched = launched or required.launched
        known = self._known_kernels.of(required.job)
        required.compiles |= {name: task for name, task in known.items() if name in launched}

    def note_wanted(self, required: RequiredArtifacts, wanted: CompileWanted) -> bool:
        """Note that a job needs one more kernel. Return False if it seems that it will never stop asking."""
        task = wanted.compile
        if task.id in required.compiles or len(required.compiles) >= _MAX_KERNELS_PER_JOB:
            return False
        self.note_launched(required, wanted.launched)
        required.compiles[task.id] = task
        self._known_kernels.extend(required.job, wanted.launched, task)
        return True

    def failure(self, required: RequiredArtifacts) -> Outcome | None:
        """Return the failure of the first of the job's compiles that has failed, if any has."""
        for compile_id in required.compiles:
            result = self._results.get(compile_id)
            if isinstance(result, Outcome):
                return result
        return None

    def missing(self, required: RequiredArtifacts) -> list[Compile]:
        """Return the job's compiles that have no result yet."""
        return self._unfinished(required.compiles.values())

    def missing_known_kernels(self, required: RequiredArtifacts) -> list[Compile]:
        """Return the compiles without a result that the job is likely to need, since it did in another case."""
        return self._unfinished(self._known_kernels.of(required.job).values())

    def used_by(self, required: RequiredArtifacts) -> dict[str, Blob]:
        """Return the binaries that the job has launched or asked for."""
        return self._binaries(required.compile_ids)

    def to_run(self, required: RequiredArtifacts) -> dict[str, Blob]:
        """Return the binaries that a worker is sent with the job, which include those that it is likely to need."""
        return self.used_by(required) | self._binaries(self._known_kernels.of(required.job))

    def compile_seconds(self, required: RequiredArtifacts) -> float:
        return sum(self._seconds.get(compile_id, 0.0) for compile_id in required.compiles)

    def resources(self, required: RequiredArtifacts) -> Resources | None:
        """Return the resources of the job's Triton kernels. If it has several, each field has the worst of theirs."""
        built = self._built(required.compile_ids)
        kernels = [each.resources for each in built.values() if each.resources is not None]
        if not kernels:
            return None
        return Resources(
            registers=_highest(each.registers for each in kernels),
            spills=_highest(each.spills for each in kernels),
            shared_memory=_highest(each.shared_memory for each in kernels),
            occupancy=min((each.occupancy for each in kernels if each.occupancy is not None), default=None),
        )

    def pressure(self, required: RequiredArtifacts) -> int | None:
        """Return the highest register pressure that is known among the job's kernels."""
        return _highest(map(self.pressures.get, required.compile_ids))

    def is_straggling(self, seconds: float) -> bool:
        """Return whether a compile that has run for so long takes far longer than this search's others."""
        return is_straggling(seconds, self._seconds.values())

    def _unfinished(self, tasks: Iterable[Compile]) -> list[Compile]:
        return [task for task in tasks if task.id not in self._results]

    def _binaries(self, compile_ids: Iterable[str]) -> dict[str, Blob]:
        return {compile_id: built.artifact for compile_id, built in self._built(compile_ids).items()}

    def _built(self, compile_ids: Iterable[str]) -> dict[str, Built]:
        built = {}
        for compile_id in compile_ids:
            result = self._results.get(compile_id)
            if isinstance(result, Built):
                built[compile_id] = result
        return built


def _highest(values: Iterable[int | None]) -> int | None:
    """Return the highest of the values that are known, if any is."""
    return max((value for value in values if value is not None), default=None)


def is_straggling(seconds: float, others_took: Collection[float]) -> bool:
    """Return whether a compile has run for several times the 95th percentile of the search's finished compiles."""
    if seconds < _STRAGGLER_MIN_SECONDS or len(others_took) < _STRAGGLER_MIN_OTHERS:
        return False
    percentile_95 = statistics.quantiles(others_took, n=20, method="inclusive")[-1]
    return seconds > _STRAGGLER_FACTOR * percentile_95
