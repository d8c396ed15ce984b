"""What a coordinator has said about a search's configs."""

from collections.abc import Iterable, Iterator

from tunepool.client.plan import Plan
from tunepool.client.progress import logger
from tunepool.client.results import Trial
from tunepool.protocol import messages as m
from tunepool.protocol.jobs import Job, Outcome, Status


class Transcript:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.jobs: list[tuple[int, Job]] = []  # with their configs' indices, as the coordinator numbers them
        self.outcomes: dict[int, Outcome] = {}  # by the config's index
        self.failed: set[int] = set()

    def enter(self, jobs: Iterable[tuple[int, Job | Outcome]]) -> Iterator[Job]:
        """Give those that are for the coordinator."""
        for index, job in jobs:
            if isinstance(job, Job):
                self.jobs.append((index, job))
                yield job
            else:
                self._note(index, job)

    def hear(self, message: m.Message | None) -> None:
        if isinstance(message, m.TrialDone):
            self._note(self.jobs[message.job][0], message.outcome)
        elif isinstance(message, m.Notice) and message.is_error:
            self._plan.shelf.complain(message.text)
        elif isinstance(message, m.Notice):
            logger.warning("%s: %s", self._plan.shelf.problem.name, message.text)

    def trials(self) -> list[Trial]:
        outcomes = (self.outcomes[index] for index in range(len(self._plan.configs)))
        return [
            Trial(config, outcome.status, outcome.time_us, outcome.samples, outcome.detail)
            for config, outcome in zip(self._plan.configs, outcomes, strict=True)
        ]

    def _note(self, index: int, outcome: Outcome) -> None:
        self.outcomes[index] = outcome
        if outcome.status is not Status.OK:
            self.failed.add(index)
