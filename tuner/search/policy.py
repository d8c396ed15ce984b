"""A caller's strategy, budget and seed."""

import copy
import importlib.util
import itertools
import math
from dataclasses import dataclass, replace

from tunepool.protocol.arguments import make_numbers_plain, plain_number
from tunepool.search.blind import Exhaustive, Random
from tunepool.search.space import Space
from tunepool.search.strategy import Strategy

EXHAUSTIVE, RANDOM, GUIDED = _NAMES = "exhaustive", "random", "guided"
VOTERS, _FEWEST_VOTERS = 24, 3


@dataclass(frozen=True)
class Policy:
    strategy: str | Strategy = EXHAUSTIVE
    max_trials: int | None = None
    time_budget: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        wanted = f"strategy must be {', '.join(map(repr, _NAMES))} or an instance of a tunepool.Strategy"
        if not isinstance(self.strategy, str | Strategy):
            raise TypeError(f"{wanted}, not {self.strategy!r}")
        if isinstance(self.strategy, str) and self.strategy not in _NAMES:
            raise ValueError(f"{wanted}, not {self.strategy!r}")
        make_numbers_plain(self, "max_trials", "time_budget", "seed")
        for name in ("max_trials", "seed"):
            if (value := getattr(self, name)) is not None and (isinstance(value, bool) or not isinstance(value, int)):
                raise TypeError(f"{name} must be a whole number, not {value!r}")
        if self.max_trials is not None and self.max_trials < 1:
            raise ValueError(f"max_trials must be at least 1, not {self.max_trials}")
        if self.time_budget is not None:
            check_seconds("time_budget", self.time_budget)
        if self.strategy == RANDOM and not self.has_budget:
            raise ValueError('strategy="random" needs max_trials or time_budget')
        if self.strategy == GUIDED and importlib.util.find_spec("sklearn") is None:
            raise ImportError("""strategy="guided" needs scikit-learn, which comes with tunepool's extra "guided\"""")

    @property
    def learns(self) -> bool:
        return self.strategy not in (EXHAUSTIVE, RANDOM)

    @property
    def has_budget(self) -> bool:
        return self.max_trials is not None or self.time_budget is not None

    @property
    def is_fixed(self) -> bool:
        """Whether all the configs to try are known beforehand."""
        return not self.learns and self.time_budget is None

    def voters(self, space: Space, seed: int) -> list[int]:
        """A strategy that learns gathers around whatever is fast, right or wrong. So others, drawn at random, vote."""
        count = min(VOTERS, max(_FEWEST_VOTERS, (self.max_trials or 2 * VOTERS) // 2)) if self.learns else 0
        return list(itertools.islice(space.shuffled_positions(seed), count))

    def for_one_search(self) -> "Policy":
        """With a strategy of its own, where the caller's serves many searches, perhaps at once."""
        return replace(self, strategy=copy.deepcopy(self.strategy))

    def new_strategy(self) -> Strategy:
        if isinstance(self.strategy, Strategy):
            return self.strategy
        if self.strategy == GUIDED:
            from tunepool.search.guided import Guided  # scikit-learn takes a second to import

            return Guided()
        return Random() if self.strategy == RANDOM else Exhaustive()


def check_seconds(name: str, given: object) -> None:
    seconds = plain_number(given)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {seconds!r}")
