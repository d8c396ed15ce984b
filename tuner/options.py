"""The options that every front end takes."""

import copy
import importlib.util
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from tunepool.pool.pool import Pool
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Device
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.host import env
from tunepool.runtime.validation import check_seconds, make_numbers_plain
from tunepool.strategies.base import Strategy
from tunepool.strategies.simple import Exhaustive, Random
from tunepool.strategies.space import Space

EXHAUSTIVE, RANDOM, GUIDED = _NAMES = "exhaustive", "random", "guided"
VOTERS, _FEWEST_VOTERS = 24, 3


@dataclass(frozen=True)
class SearchPolicy:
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

    def for_one_search(self) -> "SearchPolicy":
        """With a strategy of its own, where the caller's serves many searches, perhaps at once."""
        return replace(self, strategy=copy.deepcopy(self.strategy))

    def new_strategy(self) -> Strategy:
        if isinstance(self.strategy, Strategy):
            return self.strategy
        if self.strategy == GUIDED:
            from tunepool.strategies.guided import Guided

            return Guided()
        return Random() if self.strategy == RANDOM else Exhaustive()


EVENTS, GRAPH = "events", "graph"


@dataclass(frozen=True)
class Options:
    timeout: float = 30
    compile_timeout: float = 120
    force: bool = False
    pool: Pool | None = None
    check: Check | None = DEFAULT_CHECK
    policy: SearchPolicy = field(default_factory=SearchPolicy)
    baseline: Any = None
    timer: str = EVENTS
    race: bool = True
    quiet: bool = False  # no progress and no summary
    kernel: str = ""  # the name by which a settings file reaches this search, if one does

    def __post_init__(self) -> None:
        make_numbers_plain(self, "timeout", "compile_timeout")
        for name in ("timeout", "compile_timeout"):
            check_seconds(name, getattr(self, name))
        if self.pool is not None and not isinstance(self.pool, Pool):
            raise TypeError(f"pool must be a tunepool.Pool, not {type(self.pool).__name__}")
        if self.check is not None and not isinstance(self.check, Check):
            raise TypeError(f"check must be a tunepool.Check, or None for no checks, not {self.check!r}")
        if self.timer not in (EVENTS, GRAPH):
            raise BadValue(f"timer must be {EVENTS!r} or {GRAPH!r}, not {self.timer!r}")
        if not isinstance(self.race, bool):
            raise TypeError(f"race must be True or False, not {self.race!r}")

    @property
    def since(self) -> float:
        """What was stored before this time is ignored. A relaunch must not forget what the last attempt found."""
        if not (self.force or env.force()):
            return 0
        return env.first_launched_at() or math.inf

    @property
    def method(self) -> list[str]:
        """How its timings differ from the usual ones. That is part of their identity."""
        return [name for name, chosen in ((GRAPH, self.timer == GRAPH), ("in full", not self.race)) if chosen]

    def timer_on(self, device: Device) -> str:
        if device.target is not None:
            return self.timer
        if self.timer == GRAPH:
            raise BadValue(f'timer="graph" needs a GPU, and this search runs on {device.model}')
        return device.timing_method
