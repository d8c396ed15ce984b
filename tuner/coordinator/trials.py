"""A search keeps one `ActiveTrial` for each of its jobs, in the order in which they were added."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tunepool.coordinator.artifacts import RequiredArtifacts
from tunepool.coordinator.race import STORE
from tunepool.coordinator.vote import OutputGroups
from tunepool.protocol.types import Outcome, SamplingPlan, Status


@dataclass
class ActiveTrial(RequiredArtifacts):
    """An ActiveTrial is one job with all that the search has learned about it."""

    outcome: Outcome | None = None  # None until its first round has ended
    device: str = STORE  # the one that took its latest samples
    old_samples: tuple[float, ...] = ()  # stored under an earlier release's rules, so that it is only checked again
    workers_lost: int = 0
    had_winner_checks: bool = False
    passed_probes: set[SamplingPlan] = field(default_factory=set)
    probe_wants_peers: bool = False  # alone, it has left its probe for skipped stores undecided
    reported_straggling: bool = False

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome.status.is_failure

    @property
    def passed(self) -> bool:
        return self.outcome is not None and self.outcome.status is Status.OK


def output_groups(trials: Sequence[ActiveTrial]) -> OutputGroups:
    """Return the checks of the jobs that have passed so far, by their indices, with the fastest first."""
    timed = {index: trial.outcome for index, trial in enumerate(trials) if trial.outcome and trial.passed}
    fastest_first = sorted(timed, key=lambda index: timed[index].time_us or 0)
    return {index: timed[index].output_checks for index in fastest_first}
