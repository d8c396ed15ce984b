"""One search's artifacts: which of them each job needs, and which are here."""

from collections.abc import Iterable
from dataclasses import dataclass

from tunepool.coordinator.stragglers import is_straggling
from tunepool.coordinator.trails import Trails
from tunepool.protocol.messages import CompileWanted
from tunepool.protocol.types import Blob, Compile, Job, Outcome

_MOST_KERNELS = 256


@dataclass
class Needs:
    """A job's, as far as they are known: a callable's come out as it runs."""

    job: Job
    compiles: dict[str, Compile]
    launched: tuple[str, ...] = ()  # its kernels' artifacts, also those that a worker had from other jobs


class Artifacts:
    def __init__(self, trails: Trails) -> None:
        self._trails = trails
        self._results: dict[str, Blob | Outcome] = {}
        self._seconds: dict[str, float] = {}

    def add(self, compile_id: str, result: Blob | Outcome, seconds: float) -> None:
        self._results[compile_id], self._seconds[compile_id] = result, seconds

    def note_launched(self, needs: Needs, launched: tuple[str, ...]) -> None:
        needs.launched = launched or needs.launched
        needs.compiles |= {name: task for name, task in self._trails.of(needs.job).items() if name in launched}

    def note_wanted(self, needs: Needs, wanted: CompileWanted) -> bool:
        """Return False if there is no end to the job's needs."""
        task = wanted.compile
        if task.id in needs.compiles or len(needs.compiles) >= _MOST_KERNELS:
            return False
        self.note_launched(needs, wanted.launched)
        needs.compiles[task.id] = task
        self._trails.extend(needs.job, wanted.launched, task)
        return True

    def failure(self, needs: Needs) -> Outcome | None:
        """Why one of them cannot be had."""
        return next((each for each in map(self._results.get, needs.compiles) if isinstance(each, Outcome)), None)

    def missing(self, needs: Needs) -> list[Compile]:
        return self._absent(needs.compiles.values())

    def missing_on_the_trail(self, needs: Needs) -> list[Compile]:
        """What the job is likely to need, since it did in another case."""
        return self._absent(self._trails.of(needs.job).values())

    def used_by(self, needs: Needs) -> dict[str, Blob]:
        return self._present((*needs.launched, *needs.compiles))

    def to_run(self, needs: Needs) -> dict[str, Blob]:
        return self.used_by(needs) | self._present(self._trails.of(needs.job))

    def compile_seconds(self, needs: Needs) -> float:
        return sum(self._seconds.get(name, 0.0) for name in needs.compiles)

    def is_straggling(self, seconds: float) -> bool:
        """Of a compile that has been running for so long."""
        return is_straggling(seconds, self._seconds.values())

    def _absent(self, tasks: Iterable[Compile]) -> list[Compile]:
        return [task for task in tasks if task.id not in self._results]

    def _present(self, names: Iterable[str]) -> dict[str, Blob]:
        return {name: artifact for name in names if isinstance(artifact := self._results.get(name), Blob)}
