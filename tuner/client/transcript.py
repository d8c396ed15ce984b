"""What a coordinator has said about a search's configs."""

from collections.abc import Iterable, Iterator

from tunepool.client import advice
from tunepool.client.plan import Plan
from tunepool.log import logger
from tunepool.protocol import messages as m
from tunepool.protocol.types import Job, Outcome, Status
from tunepool.results import Trial
from tunepool.runtime.output_names import path_of

_said_once: set[tuple[str, str]] = set()  # the kernel or sweep, and the warning


class Transcript:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.jobs: list[tuple[int, Job]] = []  # with their configs' positions, as the coordinator numbers them
        self.trials: dict[int, Trial] = {}  # by position
        self.failed: set[int] = set()
        self._disputed: list[str] = []  # the outputs on which configs disagree

    def enter(self, jobs: Iterable[tuple[int, Job | Outcome]]) -> Iterator[Job]:
        """Give those that are for the coordinator."""
        for position, job in jobs:
            if isinstance(job, Job):
                self.jobs.append((position, job))
                yield job
            else:
                self._note(position, job)

    def hear(self, message: m.Message | None) -> None:
        if isinstance(message, m.TrialDone):
            self._note(self.jobs[message.job][0], message.outcome, message.compile_seconds, message.stored)
        elif isinstance(message, m.Straggling):
            self._plan.course.note_straggler(self.jobs[message.job][0])
        elif isinstance(message, m.Notice) and message.is_error:
            self._plan.shelf.log_error(message.text)
        elif isinstance(message, m.Notice):
            self._warn(message)

    def _warn(self, notice: m.Notice) -> None:
        if notice.once:
            campaign = self._plan.course.campaign
            if (said := (campaign.kernel or campaign.id, notice.text)) in _said_once:
                return
            _said_once.add(said)
        logger.warning("%s: %s", self._plan.shelf.title, notice.text + self._advice(notice.output))

    def _advice(self, disputed: str) -> str:
        """Return the lines that leave an output unchecked. They cover those of earlier warnings, and replace them."""
        campaign = self._plan.course.campaign
        if not disputed or campaign.check is None:
            return ""
        self._disputed.append(path_of(disputed))
        return "\n" + advice.to_ignore([*campaign.check.ignore, *self._disputed], campaign.kernel)

    def _note(self, position: int, outcome: Outcome, compile_seconds: float = 0, stored: bool = False) -> None:
        course = self._plan.course
        trial = self.trials[position] = course.campaign.trial_at(position, outcome, compile_seconds)
        if outcome.status is not Status.OK:
            self.failed.add(position)
        course.hear(position, outcome, trial, stored)
