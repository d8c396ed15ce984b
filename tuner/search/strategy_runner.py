"""`StrategyRunner`, which decides when to ask a strategy, for how many configs, and when a case is over.

It does no I/O. It keeps just enough configs in flight for the pool to be busy, so that the strategy knows as many
results as possible when it chooses the next.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunepool.options import SearchPolicy
from tunepool.strategies.base import Scope, Strategy
from tunepool.strategies.space import Space

if TYPE_CHECKING:
    from tunepool.results import Trial

CASES_AT_ONCE = 64  # each takes a thread and a connection
_CONFIGS_PER_WORKER = 1.25  # this many are in flight, so that one is ready whenever a worker comes free
# A strategy has nothing new once it names this many repeats in a row, beyond one of each config that the case has had.
_MOST_REPEATS = 1000
_MOST_IDENTICAL_ANSWERS = 3  # or once it gives the same answer this often in a row, with only repeats in it
_MOST_LATE_FAILURES = 100  # a case without a success goes on after its deadline, up to this many configs


@dataclass
class _CaseState:
    """A case's state has the configs that one case of a sweep has been given, by position, and how far they are."""

    unused_voters: Iterator[int]
    deadline: float = math.inf  # the first trial that does not come from the store sets it
    chosen: set[int] = field(default_factory=set)
    pending: set[int] = field(default_factory=set)  # the chosen configs that have no trial yet
    uncompiled: set[int] = field(default_factory=set)  # the pending configs that no other case has had before
    has_success: bool = False
    # If the strategy last had no config for this case, this is the runner's `_update_count` at that time.
    exhausted_at: int | None = None
    is_open: bool = False
    closed_at: float | None = None


class StrategyRunner:
    """A strategy runner stands between one strategy and the cases of a sweep, and keeps both within the budget.

    A case is an index, and a config is its position in the space. The baseline's position may lie beyond the space.
    """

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
        """Start the strategy. `leads` are the winners of other keys. Each case tries the `voters` before any other."""
        self.workers = 1  # the caller keeps this up to date
        self._policy = policy
        self._strategy = strategy
        self._space = space
        self._baseline = baseline
        self._voters = set(voters)
        self._clock = clock
        self._max_trials = policy.max_trials or math.inf
        waves = math.ceil(cases / CASES_AT_ONCE)
        self._seconds_per_case = (policy.time_budget or math.inf) / waves
        self._cases = [_CaseState(iter(voters)) for _ in range(cases)]
        self._seen: set[int] = set()  # the configs that any case has had, which need no further compile
        self._stragglers: set[tuple[int, int]] = set()  # pairs of a case and a position
        # This counts the trials and the closed cases. After each, the strategy may have a config where it had none.
        self._update_count = 0
        strategy.start(Scope(space, cases, policy.max_trials, seed, self.spent, tuple(leads)))

    def open(self, case: int, positions: Iterable[int] = ()) -> None:
        """Start a case with the configs that it tries in any event: the baseline, and those of an interrupted run."""
        state = self._cases[case]
        state.is_open = True
        if state.closed_at is not None:  # waiting for a pool or for room uses up none of its time
            state.deadline += self._clock() - state.closed_at
        for position in positions:
            self._choose(state, position)

    def close(self, case: int) -> None:
        """Stop a case, so that the others neither wait for it nor share the pool with it."""
        self._cases[case].is_open = False
        self._cases[case].closed_at = self._clock()
        self._update_count += 1

    def spent(self, case: int) -> float:
        """Return the share of a case's budget that is used, from 0 to 1. Of time and trials, the larger counts."""
        state = self._cases[case]
        time_left = 1.0
        if state.deadline != math.inf:
            time_left = (state.deadline - self._clock()) / self._seconds_per_case
        trials_spent = self._trials_used(state) / self._max_trials
        return min(1, max(0, 1 - time_left, trials_spent))

    def more(self, case: int) -> list[int]:
        """Return the configs that the case should start now."""
        state = self._cases[case]
        chosen: list[int] = []
        while state.exhausted_at != self._update_count:
            room = self._room(state)
            if room <= 0:
                break
            voters = (position for position in state.unused_voters if position not in state.chosen)
            new = list(itertools.islice(voters, room)) or self._ask(case, room)
            for position in new:
                self._choose(state, position)
            chosen += new
            state.exhausted_at = None if new else self._update_count
        return chosen

    def tell(self, case: int, position: int, trial: "Trial", stored: bool = False) -> None:
        """Pass a finished trial on to the strategy. `stored` says that it has come from the store."""
        state = self._cases[case]
        state.pending.discard(position)
        state.uncompiled.discard(position)
        if trial.time_us is not None:
            state.has_success = True
        if not stored:
            # A case's time runs from its first trial, so that starting the pool and waiting for it do not count.
            state.deadline = min(state.deadline, self._clock() + self._seconds_per_case)
        self._seen.add(position)
        self._update_count += 1
        if position < self._space.size:
            self._strategy.tell(case, trial)

    def note_straggler(self, case: int, position: int) -> None:
        """Note that a config is taking long. A strategy that learns needs no particular one, and ends without it."""
        if self._policy.learns:
            self._stragglers.add((case, position))

    def is_over(self, case: int) -> bool:
        """Return whether the case should end now. Whatever is still pending then is not worth waiting for."""
        state = self._cases[case]
        if state.pending and (self._baseline in state.pending or not state.has_success):
            return False
        if not self._has_budget_left(state):
            return self._clock() >= state.deadline or not self._awaits_a_trial(case)
        # What another case finds, or has compiled, may be of use to this one.
        return all(self._is_idle(other) for other, each in enumerate(self._cases) if each.is_open)

    def _is_idle(self, case: int) -> bool:
        """Return whether a case has nothing to start and nothing to wait for."""
        state = self._cases[case]
        may_get_more = state.exhausted_at != self._update_count and self._has_budget_left(state)
        return not may_get_more and not self._awaits_a_trial(case)

    def _awaits_a_trial(self, case: int) -> bool:
        return any(self._is_awaited(case, position) for position in self._cases[case].pending)

    def _is_awaited(self, case: int, position: int) -> bool:
        if (case, position) in self._stragglers:
            return False
        if position == self._baseline or position in self._voters:
            return True
        return self._strategy.must_wait_for(case, self._space.at(position))

    def _ask(self, case: int, count: int) -> list[int]:
        """Ask the strategy for up to `count` configs that the case has not had.

        The strategy may name repeats, by chance or because it knows no others. So it is asked again, within limits.
        """
        chosen = self._cases[case].chosen
        new: dict[int, None] = {}  # an ordered set
        repeats_left = _MOST_REPEATS + len(chosen)
        identical_answers = 0
        last_repeats = None
        while not new and repeats_left > 0 and identical_answers < _MOST_IDENTICAL_ANSWERS:
            repeats = []
            for config in self._strategy.ask(case, count):
                position = self._space.position_given_by(f"{type(self._strategy).__name__}.ask", config)
                if position in chosen or position in new:
                    repeats.append(position)
                else:
                    new[position] = None
                if len(new) == count or len(repeats) == repeats_left:
                    break
            if not repeats:
                break
            repeats_left -= len(repeats)
            identical_answers = identical_answers + 1 if repeats == last_repeats else 1
            last_repeats = repeats
        return list(new)

    def _trials_used(self, state: _CaseState) -> int:
        """Return how many of a case's configs count towards its budget. The baseline does not."""
        return len(state.chosen) - (self._baseline in state.chosen)

    def _has_budget_left(self, state: _CaseState) -> bool:
        used = self._trials_used(state)
        is_in_time = self._clock() < state.deadline
        may_go_on_late = not state.has_success and used < _MOST_LATE_FAILURES
        return (is_in_time or may_go_on_late) and used < self._max_trials

    def _room(self, state: _CaseState) -> int:
        """Return how many more configs a case may have in flight now."""
        if not self._has_budget_left(state):
            return 0
        # The open cases share a window of configs that need a compile.
        window = math.ceil(self.workers * _CONFIGS_PER_WORKER)
        others = [each for each in self._cases if each.is_open and each is not state]
        competitors = sum(each.exhausted_at is None and self._has_budget_left(each) for each in others)
        fair_share = math.ceil(window / (competitors + 1))
        used_by_others = sum(len(each.uncompiled) for each in others)
        room = min(window - used_by_others, fair_share) - len(state.uncompiled)
        # The configs that another case has compiled are outside the window, so they need a limit of their own.
        room = min(room, 2 * window - len(state.pending))
        least = 0 if state.pending else 1  # no case stands still
        trials_left = self._max_trials - self._trials_used(state)
        return int(min(max(room, least), trials_left))

    def _choose(self, state: _CaseState, position: int) -> None:
        state.chosen.add(position)
        state.pending.add(position)
        if position not in self._seen:
            self._seen.add(position)
            state.uncompiled.add(position)
