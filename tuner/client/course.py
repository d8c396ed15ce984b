"""Which configs one case tries. What a strategy chooses is stored before it runs, so that a rerun comes back to it."""

from tunepool.client.campaign import Campaign
from tunepool.client.dissent import Dissent
from tunepool.log import logger
from tunepool.protocol import limits
from tunepool.protocol.types import Outcome
from tunepool.results import Trial
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.store.records import ConfigSelection, SaveSelection, StoredResults
from tunepool.store.store import ProblemStore


class Course:
    def __init__(self, campaign: Campaign, case: int = 0, shelf: ProblemStore | None = None) -> None:
        self.campaign, self.case = campaign, case
        self.positions = campaign.fixed or campaign.with_baseline([])  # those chosen so far
        self.is_settled = campaign.fixed is not None  # no more will be
        self._shelf = shelf if shelf is not None and shelf.in_use and not self.is_settled else None
        self._fingerprints: dict[int, str] = {}
        self._dissent = Dissent(campaign.votes)
        self._hears_votes = campaign.policy.learns and campaign.by_majority
        self._begun = self._open = self._ended = False
        policy = campaign.policy
        self._budget = f"{policy.max_trials} {policy.time_budget and float(policy.time_budget)}"

    def resume(self, stored: StoredResults) -> None:
        """Take up the choices of an earlier search with the same strategy, seed and space."""
        campaign, most = self.campaign, self.campaign.policy.max_trials
        if campaign.fixed is None:
            sample = stored.selection(campaign.chosen_by)
            earlier = zip(sample.positions, sample.fingerprints, strict=True)
            kept = [n for n, name in earlier if campaign.space.allows(n) and self._fingerprint(n) == name]
            others = [position for position in kept if position != campaign.baseline]
            has_ended = sample.spent == self._budget and len(kept) == len(sample.positions)
            self.is_settled = has_ended or (most is not None and len(others) >= most)
            self.positions = campaign.with_baseline(others[:most])

    def staff(self, workers: int) -> list[int]:
        """The pool is serving this case. Return what is to be sent because of that."""
        with self.campaign.steering() as steering:
            steering.workers = max(1, workers)
            if self._open or self._ended:
                return []
            steering.open(self.case, () if self._begun else self.positions)
        first, self._begun, self._open = not self._begun, True, True
        return list(self.positions) if first else []

    @property
    def ready(self) -> list[int]:
        """What is to be sent at once on a new connection."""
        return list(self.positions) if self.is_settled or self._begun else []

    def more(self, most: int | None = None) -> list[int] | None:
        """None once there will be no more. `most` bounds them all together."""
        if self.is_settled or self._ended:
            return None
        with self.campaign.steering() as steering:
            chosen = steering.more(self.case) if self._open else []
            too_many = most is not None and len(self.positions) + len(chosen) > most
            self._ended = too_many or (self._open and not chosen and steering.is_over(self.case))
        if too_many:
            logger.warning("the search ends early, since %s", limits.TOO_MANY_CONFIGS)
        if self._ended:
            self.pause()
            return None
        if chosen:
            self.positions += chosen
            if self.campaign.policy.learns:  # the others come back to the same configs by themselves
                self._save(self.positions)
        return chosen

    def pause(self) -> None:
        """The other cases are not to wait for this one."""
        if self._open:
            self._open = False
            with self.campaign.steering() as steering:
                steering.close(self.case)

    def hear(self, position: int, outcome: Outcome, trial: Trial, stored: bool = False) -> None:
        if self._begun and not self._ended:
            verdicts = self._dissent.verdicts(position, outcome, trial) if self._hears_votes else {position: trial}
            with self.campaign.steering() as steering:
                for each, verdict in verdicts.items():
                    steering.tell(self.case, each, verdict, stored)

    def note_straggler(self, position: int) -> None:
        with self.campaign.steering() as steering:
            steering.note_straggler(self.case, position)

    def conclude(self, trials: dict[int, Trial]) -> None:
        """With those that were not dropped at the end."""
        if self._begun:
            self._save([position for position in self.positions if position in trials], self._budget)
        elif self.campaign.fixed is None:
            self.campaign.note_hit(self.case, trials)

    def _save(self, positions: list[int], spent: str = "") -> None:
        if self._shelf is not None:
            inside = tuple(position for position in positions if position < self.campaign.space.size)
            sample = ConfigSelection(inside, tuple(map(self._fingerprint, inside)), self.campaign.chosen_by, spent)
            self._shelf.save(SaveSelection(self._shelf.problem, sample))

    def _fingerprint(self, position: int) -> str:
        if position not in self._fingerprints:
            self._fingerprints[position] = fingerprint(self.campaign.config_at(position), contents=True)
        return self._fingerprints[position]
