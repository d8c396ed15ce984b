"""When a strategy is asked, for how many configs, and when a case has had enough. It does no I/O.

Just enough configs are in flight to keep the pool busy, so that each is chosen knowing as much as can be known.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunepool.options import SearchPolicy
from tunepool.protocol.errors import BadValue
from tunepool.strategies.base import Scope, Strategy
from tunepool.strategies.space import Space

if TYPE_CHECKING:
    from tunepool.results import Trial

CASES_AT_ONCE = 64  # each takes a thread and a connection
_SLACK = 1.25  # configs in flight for each worker: one is ready whenever a worker comes free
_MOST_REPEATS = 1000  # in a row, beyond one of each config that the case has had
_MOST_ECHOES = 3  # answers in a row that are alike, and have nothing new
_MOST_LATE_FAILURES = 100  # a case without a success goes on after its time, up to this many configs


@dataclass
class _Case:
    undrawn: Iterator[int]  # of the voters
    deadline: float = math.inf  # set by the first trial that has to run
    taken: set[int] = field(default_factory=set)
    pending: set[int] = field(default_factory=set)
    introduced: set[int] = field(default_factory=set)  # of those pending: no other case had them, so they compile
    has_success: bool = False
    dry_at: int | None = None  # the news after which the strategy last had nothing for it
    open: bool = False


class StrategyRunner:
    def __init__(
        self,
        policy: SearchPolicy,
        strategy: Strategy,
        space: Space,
        seed: int,
        cases: int = 1,
        baseline: int | None = None,
        leads: Iterable[Any] = (),
        voters: Sequence[int] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Configs go by their positions in the space. The baseline's may be beyond it.

        Every case gets the `voters` before the strategy is asked.
        """
        self.workers = 1
        self._policy, self._strategy, self._space, self._baseline = policy, strategy, space, baseline
        self._clock = clock
        self._seconds = (policy.time_budget or math.inf) / math.ceil(cases / CASES_AT_ONCE)
        self._cases = [_Case(iter(voters)) for _ in range(cases)]
        self._introduced: set[int] = set()
        self._stragglers: set[tuple[int, int]] = set()
        self._news = 0
        strategy.start(Scope(space, cases, policy.max_trials, seed, self.spent, tuple(leads)))

    def open(self, case: int, positions: Iterable[int] = ()) -> None:
        """With what it takes part with in any event: the baseline, and the choices of an interrupted search."""
        self._cases[case].open = True
        for position in positions:
            self._take(self._cases[case], position)

    def close(self, case: int) -> None:
        self._cases[case].open = False
        self._news += 1

    def spent(self, case: int) -> float:
        state, most = self._cases[case], self._policy.max_trials
        left = 1 if state.deadline == math.inf else (state.deadline - self._clock()) / self._seconds
        return min(1, max(0, 1 - left, self._used(state) / most if most else 0))

    def more(self, case: int) -> list[int]:
        """What the case should try now."""
        state, chosen = self._cases[case], list[int]()
        while state.dry_at != self._news and (room := self._room(state)) > 0:
            voters = (position for position in state.undrawn if position not in state.taken)
            new = list(itertools.islice(voters, room)) or self._asked(case, room)
            for position in new:
                self._take(state, position)
            chosen += new
            state.dry_at = None if new else self._news
        return chosen

    def tell(self, case: int, position: int, trial: "Trial", stored: bool = False) -> None:
        """A case's time runs from its first trial, so that starting the pool and waiting for a turn are not in it."""
        state = self._cases[case]
        state.pending.discard(position)
        state.introduced.discard(position)
        state.has_success |= trial.time_us is not None
        if not stored:
            state.deadline = min(state.deadline, self._clock() + self._seconds)
        self._introduced.add(position)
        self._news += 1
        if position < self._space.size:
            self._strategy.tell(case, trial)

    def note_straggler(self, case: int, position: int) -> None:
        """A strategy that learns is not after every config, and does not wait for this one at its end."""
        if self._policy.learns:
            self._stragglers.add((case, position))

    def is_over(self, case: int) -> bool:
        """Whatever is still pending then is not worth waiting for."""
        state = self._cases[case]
        if state.pending and (self._baseline in state.pending or not state.has_success):
            return False
        if not self._may_take(state):
            return self._clock() >= state.deadline or not self._awaits(case)
        # What another case finds, or has compiled, may be of use to this one.
        return all(
            (each.dry_at == self._news or not self._may_take(each)) and not self._awaits(other)
            for other, each in enumerate(self._cases)
            if each.open
        )

    def _awaits(self, case: int) -> bool:
        return any((case, position) not in self._stragglers for position in self._cases[case].pending)

    def _asked(self, case: int, room: int) -> list[int]:
        """The strategy may name configs that the case has had, by chance or because it knows no others."""
        taken, new = self._cases[case].taken, dict[int, None]()
        patience, echoes, last = _MOST_REPEATS + len(taken), 0, None
        while not new and patience > 0 and echoes < _MOST_ECHOES:
            repeats = []
            for position in map(self._located, self._strategy.ask(case, room)):
                if position in taken or position in new:
                    repeats.append(position)
                else:
                    new[position] = None
                if len(new) == room or len(repeats) == patience:
                    break
            if not repeats:
                break
            patience, echoes, last = patience - len(repeats), echoes + 1 if repeats == last else 1, repeats
        return list(new)

    def _used(self, state: _Case) -> int:
        return len(state.taken) - (self._baseline in state.taken)

    def _may_take(self, state: _Case) -> bool:
        used = self._used(state)
        in_time = self._clock() < state.deadline or (not state.has_success and used < _MOST_LATE_FAILURES)
        return in_time and used < (self._policy.max_trials or math.inf)

    def _room(self, state: _Case) -> int:
        if not self._may_take(state):
            return 0
        window = math.ceil(self.workers * _SLACK)
        others = [each for each in self._cases if each.open and each is not state]
        rivals = sum(each.dry_at is None and self._may_take(each) for each in others)
        free = window - len(state.introduced) - sum(len(each.introduced) for each in others)
        room = min(free, math.ceil(window / (rivals + 1)) - len(state.introduced), 2 * window - len(state.pending))
        left = (self._policy.max_trials or math.inf) - self._used(state)
        return int(min(max(room, not state.pending), left))

    def _take(self, state: _Case, position: int) -> None:
        state.taken.add(position)
        state.pending.add(position)
        if position not in self._introduced:
            self._introduced.add(position)
            state.introduced.add(position)

    def _located(self, config: object) -> int:
        if (position := self._space.position(config)) is None:
            raise BadValue(f"{type(self._strategy).__name__}.ask gave {config!r}, which is not in the space")
        return position
