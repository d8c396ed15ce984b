"""The guided strategy: a random spread, what won nearby, a model's picks, and a local search."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunepool.strategies.base import Scope, Strategy
from tunepool.strategies.history import Compiles, Record, nearest
from tunepool.strategies.space import Space
from tunepool.strategies.surrogate import Model

_MOST_LISTED = 2048  # points
_DRAWS, _MUTATIONS = 128, 384
_MOST_NEIGHBOURS = 64  # all values of an axis are neighbours if they are not numbers


class Candidates:
    """Configs go by their positions."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._chance = space, random.Random(f"candidates {seed}")
        self._axes = [(n, axis) for n, axis in enumerate(space.axes.values()) if len(axis.values) > 1]
        self._neighbours: dict[int, list[int]] = {}

    def around(self, leaders: Sequence[int]) -> list[int]:
        """All of a small space. Of a large one, variations on the leaders and a random sample."""
        if self._space.size <= _MOST_LISTED:
            return self._all
        drawn = filter(self._space.allows, (self._chance.randrange(self._space.size) for _ in range(_DRAWS)))
        parents = itertools.cycle([self._space.ranks(leader) for leader in leaders])
        mutants = (self._mutant(parent) for parent in itertools.islice(parents, _MUTATIONS if self._axes else 0))
        return [*drawn, *(each for each in mutants if each is not None)]

    def neighbours(self, position: int) -> list[int]:
        if position not in self._neighbours:
            found = self._space.neighbours_at(position)
            self._neighbours[position] = self._chance.sample(found, min(len(found), _MOST_NEIGHBOURS))
        return self._neighbours[position]

    @functools.cached_property
    def _all(self) -> list[int]:
        return list(self._space.positions())

    def _mutant(self, parent: Sequence[int]) -> int | None:
        ranks = list(parent)
        for n, axis in self._chance.choices(self._axes, k=self._chance.randint(1, 4)):
            count = len(axis.values)
            if axis.ordered:  # steps of every order of size, the short ones most often
                step = self._chance.choice((-1, 1)) * int((count / 2 + 1) ** self._chance.random())
                ranks[n] = min(count - 1, max(0, ranks[n] + step))
            else:
                ranks[n] = self._chance.randrange(count)
        return self._space.position_at(ranks)


if TYPE_CHECKING:
    from tunepool.results import Trial

SPREAD = 16  # successes at random, for the first fit
_MOST_SPREAD, _SPREAD_SHARE = 4 * SPREAD, 1 / 3  # trials, and share of the budget, to spend on finding them
_MOST_FAILURES = 500  # before a case with no success and no budget gives up
_PENDING_SHARE = 1 / 3  # of max_trials, so that a large pool does not use it up before anything is known
_MOST_LEADS, _BORROWED = 8, 2  # the latter of each neighbouring case's leaders
_PARENTS = 8  # leaders whose variations the model weighs
_LENDERS, _LENT = 8, 32  # other cases whose fastest configs it weighs, and how many of each
_CENTRES = 3  # leaders whose neighbours the local search tries
_PATIENCE = 5  # trials without progress, for each doubling of the space
_LOCAL_SHARE = 0.15  # of the budget
_MOST_LOCAL = 128  # trials without progress: it could creep along a long axis for ever
_LEAST_NEWS, _NEWS_SHARE = 4, 0.05  # between fits; the latter of the trials so far


@dataclass
class _Case:
    spread: Iterator[int]
    record: Record = field(default_factory=Record)
    drawn: set[int] = field(default_factory=set)  # from the spread
    has_spread: bool = False
    worth: dict[int, float] = field(default_factory=dict)  # by the last fit, the highest first
    fitted_at: int = 0  # the record's news
    fitted_leader: int | None = None


class Guided(Strategy):
    def start(self, scope: Scope) -> None:
        super().start(scope)
        spreads = itertools.tee(map(self._position, scope.space.shuffled(scope.seed)), scope.cases)
        self._cases = [_Case(spread) for spread in spreads]
        self._records, self._compiles = [each.record for each in self._cases], Compiles()
        self._model = Model(scope.space, self._records, self._compiles, scope.seed)
        self._candidates = Candidates(scope.space, scope.seed)
        leads = (position for position in map(scope.space.position, scope.leads) if position is not None)
        self._leads = list(dict.fromkeys(leads))[:_MOST_LEADS]
        self._patience = _PATIENCE * math.log2(scope.space.size)

    def ask(self, case: int, count: int) -> list[Any]:
        record, configs = self._records[case], list[Any]()
        most_pending = max(SPREAD, _PENDING_SHARE * (self.scope.max_trials or math.inf))
        while len(configs) < count and record.pending < most_pending and (position := self._next(case)) is not None:
            record.tried.add(position)
            self._compiles.begin(position)
            configs.append(self.scope.space.at(position))
        return configs

    def tell(self, case: int, trial: "Trial") -> None:
        position = self._position(trial.config)
        self._records[case].add(position, trial)
        self._compiles.end(position, trial.compile_seconds)

    def _next(self, case: int) -> int | None:
        tried, space = self._records[case].tried, self.scope.space
        # Equal configs may have several positions, and are told under only one of them.
        untried = (self._position(space.at(each)) for each in self._choices(case) if each not in tried)
        return next((position for position in untried if position not in tried), None)

    def _choices(self, case: int) -> Iterator[int]:
        """In order of preference, including those that it has tried."""
        state, record = self._cases[case], self._records[case]
        if not state.has_spread:
            yield from self._opening(case)
            state.has_spread = True
            record.mark_progress()
        yield from self._borrowed(case)
        yield from self._leads
        if not record.ranking:
            if len(record.tried) < _MOST_FAILURES or self.scope.spent(case) > 0:
                yield from state.spread
            return
        has_promise = record.since_progress < self._patience
        is_ending = not has_promise or self._spent(case) >= 1 - _LOCAL_SHARE
        if is_ending and record.since_progress < self._patience + _MOST_LOCAL:
            yield from self._local(case)
        if has_promise:
            yield from self._ranked(case)
            yield from self._ranked(case, anew=True)
            yield from state.spread

    def _opening(self, case: int) -> Iterator[int]:
        """The spread, until enough of it has run well, or more would be too dear."""
        state = self._cases[case]
        while sum(position in state.record.times for position in state.drawn) < SPREAD:
            is_dear = len(state.drawn) >= _MOST_SPREAD or self._spent(case) >= _SPREAD_SHARE
            if (is_dear and len(state.drawn) >= SPREAD) or (position := next(state.spread, None)) is None:
                return
            state.drawn.add(position)
            yield position

    def _borrowed(self, case: int) -> Iterator[int]:
        """The leaders of the nearest case on each side that has any."""
        for side in (range(case - 1, -1, -1), range(case + 1, len(self._cases))):
            rankings = (self._records[other].ranking for other in side)
            yield from next(filter(None, rankings), [])[:_BORROWED]

    def _local(self, case: int) -> Iterator[int]:
        """The neighbours of its leaders, in the model's order."""
        record = self._records[case]
        for centre in record.ranking[:_CENTRES]:
            if untried := [each for each in self._candidates.neighbours(centre) if each not in record.tried]:
                worth = self._ranked(case)
                yield from sorted(untried, key=lambda each: -worth.get(each, 0))

    def _ranked(self, case: int, anew: bool = False) -> dict[int, float]:
        """The candidates and their worth. It fits again only once there is enough news."""
        state, record = self._cases[case], self._records[case]
        is_stale = record.news - state.fitted_at >= max(_LEAST_NEWS, _NEWS_SHARE * len(record.failures))
        if anew or is_stale or state.fitted_leader != record.ranking[0]:
            parents = record.ranking[:_PARENTS]
            pool = itertools.chain(
                self._candidates.around(parents),
                *map(self._candidates.neighbours, parents[:_CENTRES]),
                *(other.ranking[:_LENT] for other in nearest(self._records, case, _LENDERS)),
            )
            positions = [position for position in dict.fromkeys(pool) if position not in record.tried]
            worth = self._model.worth(case, positions, 1 - self._spent(case)).tolist() if positions else []
            state.worth = dict(sorted(zip(positions, worth, strict=True), key=lambda item: -item[1]))
            state.fitted_at, state.fitted_leader = record.news, record.ranking[0]
        return state.worth

    def _spent(self, case: int) -> float:
        """The scope does not yet count what the present call has chosen."""
        taken = len(self._records[case].tried) / (self.scope.max_trials or math.inf)
        return min(1, max(self.scope.spent(case), taken))

    def _position(self, config: object) -> int:
        if (position := self.scope.space.position(config)) is None:
            raise ValueError(f"{config!r} is not in the space")
        return position
