"""What the cases of a sweep share: the space, the strategy, and the way out. A single search is a sweep of one."""

import functools
import itertools
import random
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tunepool.options import RANDOM, Options
from tunepool.protocol.types import Outcome
from tunepool.results import Trial
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.search.strategy_runner import StrategyRunner
from tunepool.strategies.space import MOST_LISTED, Listed, Space


class Campaign:
    def __init__(
        self,
        space: Space,
        options: Options,
        *,
        stored: bool,
        cases: int = 1,
        leads: Iterable[Any] = (),
        urgency: Callable[[int], float] = lambda position: 0,
    ) -> None:
        """Of the configs that are known beforehand, those with the greatest `urgency` are sent first."""
        self.id, self.space, self.policy, self.cases = uuid.uuid4().hex, space, options.policy, cases
        self.kernel, self.check = options.kernel, options.check
        self.cancelled = threading.Event()
        self._leads, self._baseline_config = tuple(leads), options.baseline
        # A stored search must come back to the same configs.
        self._seed = (
            self.policy.seed if self.policy.seed is not None else 0 if stored else random.SystemRandom().getrandbits(32)
        )
        self._lock = threading.RLock()
        self._hits: list[tuple[int, dict[int, Trial]]] = []
        self.baseline: int | None = None  # its position, which is the one after the space if it is not in it
        if options.baseline is not None:
            self.baseline = space.size if (found := space.position(options.baseline)) is None else found
        if next(self.order(), None) is None:
            raise ValueError("the search space is empty: where allows no config")
        self.fixed = (
            self.with_baseline(sorted(self._drawn(), key=urgency, reverse=True)) if self.policy.is_fixed else None
        )
        self.by_majority = options.check is not None and options.check.reference is None
        self._voters = self.policy.voters(space, self._seed) if self.by_majority else []
        self.chosen_by = self._choosers_name() if stored and self.fixed is None else ""

    def config_at(self, position: int) -> Any:
        return self._baseline_config if position == self.space.size else self.space.at(position)

    def trial_at(self, position: int, outcome: Outcome, compile_seconds: float = 0) -> Trial:
        measured = outcome.status, outcome.time_us, outcome.samples, outcome.detail, compile_seconds
        return Trial(self.config_at(position), *measured)

    def votes(self, position: int) -> bool:
        return not self._voters or position in self._voters

    def with_baseline(self, positions: list[int]) -> list[int]:
        return positions if self.baseline is None else list(dict.fromkeys([self.baseline, *positions]))

    @property
    def trials_in_all(self) -> int | None:
        """At most, if that is known."""
        if self.fixed is not None:
            return len(self.fixed) * self.cases
        return self.policy.max_trials and (self.policy.max_trials + (self.baseline is not None)) * self.cases

    def note_hit(self, case: int, trials: dict[int, Trial]) -> None:
        """The strategy hears of them if any other case has to be searched."""
        with self._lock:
            self._hits.append((case, trials))

    @contextmanager
    def steering(self) -> Iterator[StrategyRunner]:
        """For one thread at a time."""
        with self._lock:
            while self._hits:
                case, trials = self._hits.pop(0)
                for position, trial in trials.items():
                    self._steering.tell(case, position, trial, stored=True)
            yield self._steering

    @functools.cached_property
    def _steering(self) -> StrategyRunner:
        chooser = self.policy, self.policy.new_strategy(), self.space, self._seed
        return StrategyRunner(*chooser, self.cases, self.baseline, self._leads, self._voters)

    def order(self) -> Iterator[int]:
        in_order = self.policy.strategy != RANDOM and not self.policy.learns
        return self.space.positions() if in_order else self.space.shuffled_positions(self._seed)

    def _drawn(self) -> list[int]:
        listed = isinstance(self.space, Listed)
        others = (position for position in self.order() if position != self.baseline)
        drawn = list(itertools.islice(others, self.policy.max_trials or (None if listed else MOST_LISTED + 1)))
        if len(drawn) > MOST_LISTED and not listed:
            raise ValueError(f"the search space has over {MOST_LISTED:,} configs: give max_trials or time_budget")
        return drawn

    def _choosers_name(self) -> str:
        strategy = self.policy.strategy
        chooser = strategy if isinstance(strategy, str) else (type(strategy), strategy._made_with)
        return fingerprint((chooser, self._seed, self.space.definition), contents=True)
