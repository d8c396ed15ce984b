"""What a front end gives the driver, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tunepool.client.course import Course
from tunepool.protocol.types import Blob, Job, Outcome
from tunepool.results import Result, Trial
from tunepool.runtime.payload.tensors import Exporter
from tunepool.store.store import ProblemStore
from tunepool.store.winners import FolderContents


@dataclass(frozen=True)
class Plan:
    """A search, reduced to data. Configs go by their positions in the space."""

    shelf: ProblemStore
    inputs: Exporter
    brief: Blob
    course: Course
    job_of: Callable[[int], Job | Outcome]  # an Outcome where no job can be made
    # The front end's part of the winner's folder, from the winner's position and artifacts. None if it needs none.
    files_of: Callable[[int, Mapping[str, Blob]], FolderContents] | None = None
    race: bool = True  # False: each config is timed once, by the user's own timer
    retries: bool = True  # False: a stored result stands even where some of its failures were no verdicts
    traced: bool = False  # its result has a timeline
    # Like `job_of`, with nothing in the job but its names. They are all that a stored result needs.
    outline_of: Callable[[int], Job | Outcome] | None = None


@dataclass(frozen=True)
class Conclusion:
    result: Result
    trials: dict[int, Trial]
    winner: int
    files: FolderContents
    winner_ran: bool  # in this search, rather than in the one that stored it
