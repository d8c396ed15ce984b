"""The guided strategy learns from each result which configs to try next.

Each case goes through four stages: a random sample, the configs that have won nearby, the model's picks, and a local
search around its leaders. A config is known by its position in the space, and a case's leaders are its fastest configs.
"""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunepool.strategies.base import Scope, Strategy
from tunepool.strategies.history import CompileCosts, History, nearest_histories
from tunepool.strategies.space import Space
from tunepool.strategies.surrogate import Model

if TYPE_CHECKING:
    from tunepool.results import Trial

# The random sample.
INITIAL_SAMPLE = 16  # the model is first fitted on this many successes
_MOST_INITIAL_TRIALS = 4 * INITIAL_SAMPLE  # at most this many trials are spent on finding them
_INITIAL_SHARE = 1 / 3  # and at most this share of the budget
_MOST_FAILURES = 500  # a case with no success and no budget gives up after this many trials
# At most this share of max_trials is pending, so that a large pool does not use it up before anything is known.
_PENDING_SHARE = 1 / 3

# The configs that have won nearby.
_MOST_PRIOR_WINNERS = 8  # from the kernel's other keys
_BORROWED_LEADERS = 2  # from each neighbouring case

# The candidates that the model ranks.
_MOST_LISTED = 2048  # all configs of a space of up to this many points are candidates
_RANDOM_CANDIDATES = 128  # in a larger space, this many random points are
_MUTATED_CANDIDATES = 384  # and so are this many mutations
_MUTATED_LEADERS = 8  # of this many leaders
_NEARBY_CASES = 8  # the leaders of this many other cases are candidates too
_LEADERS_PER_NEARBY_CASE = 32
# The model is fitted again after this many new results, or after this share of all results if that is more.
_REFIT_RESULTS = 4
_REFIT_SHARE = 0.05
_PATIENCE = 5  # the model is given up after this many trials without progress, for each doubling of the space

# The local search.
_LOCAL_LEADERS = 3  # it tries the neighbours of this many leaders
_MOST_NEIGHBOURS = 64  # of one config; all values of an axis are neighbours if they are not numbers
_LOCAL_SHARE = 0.15  # it gets this last share of the budget
_MOST_LOCAL_TRIALS = 128  # without progress; it could otherwise creep along a long axis for ever


@dataclass
class _Case:
    """A _Case is the strategy's state for one case of a sweep."""

    random_order: Iterator[int]  # the rest of the space, in an order that is the same for all cases
    history: History = field(default_factory=History)
    initial_sample: set[int] = field(default_factory=set)
    is_sample_complete: bool = False
    # These three are from the last fit of the model.
    acquisition: dict[int, float] = field(default_factory=dict)  # for each candidate, the highest first
    fitted_results: int = 0
    fitted_leader: int | None = None


class Guided(Strategy):
    """Guided is the strategy that `strategy="guided"` selects."""

    def start(self, scope: Scope) -> None:
        super().start(scope)
        random_order = map(scope.space.require_position, scope.space.shuffled(scope.seed))
        self._cases = [_Case(order) for order in itertools.tee(random_order, scope.cases)]
        self._histories = [state.history for state in self._cases]
        self._compiles = CompileCosts()
        self._model = Model(scope.space, self._histories, self._compiles, scope.seed)
        self._candidates = Candidates(scope.space, scope.seed)
        winners = scope.space.positions_among(scope.leads)
        self._prior_winners = list(dict.fromkeys(winners))[:_MOST_PRIOR_WINNERS]
        self._patience = _PATIENCE * math.log2(scope.space.size)

    def ask(self, case: int, count: int) -> list[Any]:
        history = self._histories[case]
        most_pending = max(INITIAL_SAMPLE, _PENDING_SHARE * (self.scope.max_trials or math.inf))
        configs: list[Any] = []
        while len(configs) < count and history.n_pending < most_pending:
            position = self._next_untried(case)
            if position is None:
                break
            history.tried.add(position)
            self._compiles.begin(position)
            configs.append(self.scope.space.at(position))
        return configs

    def tell(self, case: int, trial: "Trial") -> None:
        position = self.scope.space.require_position(trial.config)
        self._histories[case].add(position, trial)
        self._compiles.end(position, trial.compile_seconds)

    def _next_untried(self, case: int) -> int | None:
        space = self.scope.space
        tried = self._histories[case].tried
        for choice in self._choices(case):
            if choice not in tried:
                # Equal configs may have several positions, and are told under only one of them.
                position = space.require_position(space.at(choice))
                if position not in tried:
                    return position
        return None

    def _choices(self, case: int) -> Iterator[int]:
        """Yield configs for a case in order of preference, including those that it has tried."""
        state = self._cases[case]
        history = state.history
        if not state.is_sample_complete:
            yield from self._initial_sample(case)
            state.is_sample_complete = True
            history.mark_progress()
        yield from self._neighbouring_leaders(case)
        yield from self._prior_winners
        if not history.ranking:  # the model needs a success
            if len(history.tried) < _MOST_FAILURES or self.scope.spent(case) > 0:
                yield from state.random_order
            return
        is_improving = history.n_since_progress < self._patience
        is_ending = not is_improving or self._spent(case) >= 1 - _LOCAL_SHARE
        if is_ending and history.n_since_progress < self._patience + _MOST_LOCAL_TRIALS:
            yield from self._local_search(case)
        if is_improving:
            yield from self._ranked_candidates(case)
            self._refit(case)  # all of those have been tried
            yield from state.acquisition
            yield from state.random_order

    def _initial_sample(self, case: int) -> Iterator[int]:
        """Yield random configs, until enough of them have run well or more would cost too much."""
        state = self._cases[case]
        sample = state.initial_sample
        while sum(position in state.history.times for position in sample) < INITIAL_SAMPLE:
            is_too_costly = len(sample) >= _MOST_INITIAL_TRIALS or self._spent(case) >= _INITIAL_SHARE
            if is_too_costly and len(sample) >= INITIAL_SAMPLE:
                return
            position = next(state.random_order, None)
            if position is None:
                return
            sample.add(position)
            yield position

    def _neighbouring_leaders(self, case: int) -> Iterator[int]:
        """Yield the leaders of the nearest case on each side that has any."""
        before = range(case - 1, -1, -1)
        after = range(case + 1, len(self._cases))
        for side in (before, after):
            for other in side:
                ranking = self._histories[other].ranking
                if ranking:
                    yield from ranking[:_BORROWED_LEADERS]
                    break

    def _local_search(self, case: int) -> Iterator[int]:
        """Yield the neighbours of the case's leaders, in the model's order."""
        history = self._histories[case]
        for leader in history.ranking[:_LOCAL_LEADERS]:
            untried = [position for position in self._candidates.neighbours(leader) if position not in history.tried]
            if untried:
                acquisition = self._ranked_candidates(case)
                yield from sorted(untried, key=lambda position: -acquisition.get(position, 0))

    def _ranked_candidates(self, case: int) -> dict[int, float]:
        """Return the acquisition of each candidate, the highest first. Refit after enough results, or a new leader."""
        state = self._cases[case]
        history = state.history
        new_results = history.n_results - state.fitted_results
        is_stale = new_results >= max(_REFIT_RESULTS, _REFIT_SHARE * len(history.failures))
        if is_stale or state.fitted_leader != history.ranking[0]:
            self._refit(case)
        return state.acquisition

    def _refit(self, case: int) -> None:
        """Gather new candidates, and rank them with a newly fitted model."""
        state = self._cases[case]
        positions = self._untried_candidates(case)
        values = []
        if positions:
            values = self._model.acquisition(case, positions, exploration=1 - self._spent(case)).tolist()
        state.acquisition = dict(sorted(zip(positions, values, strict=True), key=lambda item: -item[1]))
        state.fitted_results = state.history.n_results
        state.fitted_leader = state.history.ranking[0]

    def _untried_candidates(self, case: int) -> list[int]:
        history = self._histories[case]
        candidates = list(self._candidates.around(history.ranking[:_MUTATED_LEADERS]))
        for leader in history.ranking[:_LOCAL_LEADERS]:
            candidates += self._candidates.neighbours(leader)
        for other in nearest_histories(self._histories, case, _NEARBY_CASES):
            candidates += other.ranking[:_LEADERS_PER_NEARBY_CASE]
        return [position for position in dict.fromkeys(candidates) if position not in history.tried]

    def _spent(self, case: int) -> float:
        """Return the share of the case's budget that is used. The scope does not yet count the present `ask`."""
        taken = len(self._histories[case].tried) / (self.scope.max_trials or math.inf)
        return min(1, max(self.scope.spent(case), taken))


class Candidates:
    """Candidates proposes the configs for the model to rank, in a space that may be too large to list."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        self._rng = random.Random(f"candidates {seed}")
        self._varied_axes = [(index, axis) for index, axis in enumerate(space.axes.values()) if len(axis.values) > 1]
        self._neighbours: dict[int, list[int]] = {}

    def around(self, leaders: Sequence[int]) -> list[int]:
        """Return all of a small space, or else a random sample and mutations of the leaders."""
        if self._space.size <= _MOST_LISTED:
            return self._all
        drawn = [self._rng.randrange(self._space.size) for _ in range(_RANDOM_CANDIDATES)]
        candidates = list(filter(self._space.allows, drawn))
        if self._varied_axes:
            parents = itertools.cycle([self._space.ranks(leader) for leader in leaders])
            for parent in itertools.islice(parents, _MUTATED_CANDIDATES):
                mutation = self._mutate(parent)
                if mutation is not None:
                    candidates.append(mutation)
        return candidates

    def neighbours(self, position: int) -> list[int]:
        """Return a config's neighbours, or a sample of them that is the same on each call."""
        if position not in self._neighbours:
            found = self._space.neighbours_at(position)
            self._neighbours[position] = self._rng.sample(found, min(len(found), _MOST_NEIGHBOURS))
        return self._neighbours[position]

    @functools.cached_property
    def _all(self) -> list[int]:
        return list(self._space.positions())

    def _mutate(self, parent: Sequence[int]) -> int | None:
        """Change up to four of a config's ranks at random. Return None if the result is not in the space."""
        ranks = list(parent)
        for index, axis in self._rng.choices(self._varied_axes, k=self._rng.randint(1, 4)):
            count = len(axis.values)
            if axis.ordered:
                direction = self._rng.choice((-1, 1))
                distance = int((count / 2 + 1) ** self._rng.random())  # of any magnitude, but most often short
                ranks[index] = min(count - 1, max(0, ranks[index] + direction * distance))
            else:
                ranks[index] = self._rng.randrange(count)
        return self._space.position_at(ranks)
