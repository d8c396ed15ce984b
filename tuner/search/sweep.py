"""The `Sweep` that all cases share, and each case's `Selection`, say which configs are tried."""

import itertools
import random
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tunepool.options import RANDOM, Options
from tunepool.protocol.types import Outcome, Resources
from tunepool.results import NoValidConfig, Trial, label
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.search.strategy_runner import StrategyRunner
from tunepool.store.records import ConfigSelection, SaveSelection, StoredResults
from tunepool.store.store import ProblemStore
from tunepool.strategies.space import MOST_LISTED, Listed, Space
from tunepool.workloads.base import Workload


class Sweep:
    """A sweep is the searches that share a space, a strategy and artifacts. A single search is a sweep of one case.

    Configs go by their positions in the space. A baseline that is not in the space has the position after its last.
    """

    def __init__(
        self, workload: Workload, space: Space, options: Options, cases: int = 1, prior_winners: Iterable[Any] = ()
    ) -> None:
        """Start a sweep over cases like `workload`. `prior_winners` are the configs that have won for other keys."""
        self.id = uuid.uuid4().hex
        self.space = space
        self.policy = options.policy
        self.cases = cases
        self.shared: dict[object, Any] = {}
        self.cancelled = threading.Event()
        self.is_by_majority = workload.check is not None and workload.check.reference is None
        self._baseline_config = options.baseline
        self._prior_winners = tuple(prior_winners)
        self._fingerprints: dict[int, str] = {}
        self._labels: dict[int, str] = {}
        self._lock = threading.RLock()
        self._stored_cases: list[tuple[int, dict[int, Trial]]] = []  # the strategy has not heard of these yet
        self._seed = self._choose_seed(workload.is_stored)
        self.baseline = self._locate_baseline()
        if next(self.order(), None) is None:
            raise ValueError("the search space is empty: where allows no config")
        self.fixed = self._choose_beforehand() if self.policy.is_fixed else None  # None if a strategy chooses
        self._voters = self.policy.voters(space, self._seed) if self.is_by_majority else []

    def config_at(self, position: int) -> Any:
        return self._baseline_config if position == self.space.size else self.space.at(position)

    def label_at(self, position: int) -> str:
        if position not in self._labels:
            self._labels[position] = label(self.config_at(position))
        return self._labels[position]

    def fingerprint_at(self, position: int) -> str:
        if position not in self._fingerprints:
            self._fingerprints[position] = fingerprint(self.config_at(position), contents=True)
        return self._fingerprints[position]

    def trial_at(self, position: int, outcome: Outcome, compile_seconds: float = 0) -> Trial:
        """Return the trial of the config there, with that outcome."""
        resources = outcome.resources or Resources()
        return Trial(
            config=self.config_at(position),
            status=outcome.status,
            time_us=outcome.time_us,
            samples=outcome.samples,
            detail=outcome.detail,
            compile_seconds=compile_seconds,
            registers=resources.registers,
            spills=resources.spills,
            shared_memory=resources.shared_memory,
            occupancy=resources.occupancy,
            position=position,
            exceptions=outcome.exceptions,
        )

    def is_voter(self, position: int) -> bool:
        """Return whether the config's outputs count towards the majority."""
        return not self._voters or position in self._voters

    def with_baseline(self, positions: Sequence[int]) -> list[int]:
        """Return these positions with the baseline's in front, if there is a baseline."""
        if self.baseline is None:
            return list(positions)
        return list(dict.fromkeys([self.baseline, *positions]))

    def order(self) -> Iterator[int]:
        """Give all positions, in the order of the space for an exhaustive search and shuffled for any other."""
        if self.policy.strategy == RANDOM or self.policy.learns:
            return self.space.shuffled_positions(self._seed)
        return self.space.positions()

    @property
    def most_trials(self) -> int | None:
        """Return how many trials all cases together have at most, if that is known."""
        if self.fixed is not None:
            return len(self.fixed) * self.cases
        if self.policy.max_trials is None:
            return None
        trials = min(self.policy.max_trials, self.space.size)
        return (trials + (self.baseline is not None)) * self.cases

    @cached_attribute
    def strategy_id(self) -> str:
        """Return a hash of the strategy, the seed and the space, under which the strategy's choices are stored."""
        strategy = self.policy.strategy
        chooser = strategy if isinstance(strategy, str) else (type(strategy), strategy._made_with)
        return fingerprint((chooser, self._seed, self.space.definition), contents=True)

    def note_stored_case(self, case: int, trials: dict[int, Trial]) -> None:
        """Keep the trials of a case that the store has answered. The strategy hears them if another is searched."""
        with self._lock:
            self._stored_cases.append((case, trials))

    @contextmanager
    def strategy(self) -> Iterator[StrategyRunner]:
        """Give the strategy's runner to one thread at a time."""
        with self._lock:
            while self._stored_cases:
                case, trials = self._stored_cases.pop(0)
                for position, trial in trials.items():
                    self._runner.tell(case, position, trial, stored=True)
            yield self._runner

    @cached_attribute
    def _runner(self) -> StrategyRunner:
        return StrategyRunner(
            self.policy,
            self.policy.new_strategy(),
            self.space,
            self._seed,
            cases=self.cases,
            baseline=self.baseline,
            leads=self._prior_winners,
            voters=self._voters,
        )

    def _choose_seed(self, is_stored: bool) -> int:
        if self.policy.seed is not None:
            return self.policy.seed
        if is_stored:
            return 0  # a stored search must come back to the same configs
        return random.SystemRandom().getrandbits(32)

    def _locate_baseline(self) -> int | None:
        if self._baseline_config is None:
            return None
        position = self.space.position(self._baseline_config)
        return self.space.size if position is None else position

    def _choose_beforehand(self) -> list[int]:
        is_listed = isinstance(self.space, Listed)
        limit = self.policy.max_trials
        if limit is None and not is_listed:
            limit = MOST_LISTED + 1
        others = (position for position in self.order() if position != self.baseline)
        chosen = list(itertools.islice(others, limit))
        if len(chosen) > MOST_LISTED and not is_listed:
            raise ValueError(f"the search space has over {MOST_LISTED:,} configs: give max_trials or time_budget")
        return self.with_baseline(chosen)


class Selection:
    """A selection is the configs that one case tries. In this base class they are all known beforehand.

    `SampledSelection` draws them at random and stores the draw, and `SteeredSelection` asks a strategy.
    """

    def __init__(self, sweep: Sweep, case: int = 0, store: ProblemStore | None = None) -> None:
        self.sweep = sweep
        self.case = case
        self.positions = list(sweep.fixed or ())  # those chosen so far
        self._store = store

    @property
    def is_complete(self) -> bool:
        """Return whether all of its configs were known before any of them ran."""
        return True

    @property
    def planned(self) -> list[int]:
        """Return the positions for which the workload is prepared."""
        return self.positions

    @property
    def accepts_stored_failures(self) -> bool:
        """Return whether a stored result stands even if some of its failures were no fault of their configs."""
        return False

    def start_with_the_costliest(self, workload: Workload) -> None:
        """Put the configs whose compiles take longest first, so that none of them starts last."""
        if self.sweep.fixed is not None:
            self.positions.sort(key=lambda position: -workload.compile_cost(self.sweep.config_at(position)))
            self.positions = self.sweep.with_baseline(self.positions)

    # A search calls these.

    def resume(self, stored: StoredResults) -> None:
        """Take up the choices of an earlier search."""

    def begin(self) -> None:
        """Get ready to run trials, since the store has no answer."""

    def replace_after(self, error: NoValidConfig) -> None:
        """Choose other configs in place of those that have all failed, or raise the error if there are none."""
        raise error

    def conclude(self, trials: dict[int, Trial]) -> None:
        """Note that the search has ended with these trials."""

    # The loop that runs the trials calls these.

    def chosen_so_far(self) -> list[int]:
        """Return the positions to send at once on a new connection."""
        return list(self.positions)

    def on_worker_count(self, workers: int) -> list[int]:
        """Note that so many workers serve this case, and return the positions to send because of that."""
        return []

    def more(self, limit: int | None = None) -> list[int] | None:
        """Return the positions to send now, or None once there will be no more. `limit` bounds them all together."""
        return None

    def one_at_a_time(self) -> Iterator[int]:
        """Give the positions to a loop that reports each trial with `on_trial` before it takes the next."""
        yield from self.chosen_so_far() or self.on_worker_count(1)
        while chosen := self.more():
            yield from chosen

    def on_trial(self, outcome: Outcome, trial: Trial, is_stored: bool = False) -> None:
        """Note a trial's new outcome."""

    def on_straggler(self, position: int) -> None:
        """Note that a config's compile is taking far longer than the others."""

    def pause(self) -> None:
        """Note that the case has lost its connection, so that the other cases do not wait for it."""

    def _save(self, positions: Sequence[int], chosen_by: str = "", spent: str = "") -> None:
        """Store these choices with their configs' fingerprints, so that a later search comes back to them."""
        if self._store is None or not self._store.in_use:
            return
        inside = tuple(position for position in positions if position < self.sweep.space.size)
        fingerprints = tuple(map(self.sweep.fingerprint_at, inside))
        self._store.save(SaveSelection(self._store.problem, ConfigSelection(inside, fingerprints, chosen_by, spent)))

    def _unmoved(self, earlier: ConfigSelection) -> list[int]:
        """Return those of an earlier search's choices whose configs are still at the same positions."""
        return [
            position
            for position, config_hash in zip(earlier.positions, earlier.fingerprints, strict=True)
            if self.sweep.space.allows(position) and self.sweep.fingerprint_at(position) == config_hash
        ]
