"""These are the options that every front end takes."""

import copy
import importlib.util
import itertools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tunepool.pool.pool import Pool
from tunepool.protocol.errors import BadValue
from tunepool.protocol.limits import COMPILE_SECONDS
from tunepool.protocol.types import Device, TimingMode
from tunepool.runtime.check import DEFAULT_CHECK, Check
from tunepool.runtime.validation import check_seconds, make_numbers_plain
from tunepool.strategies.base import Strategy
from tunepool.strategies.descent import Descent
from tunepool.strategies.simple import Exhaustive, Random
from tunepool.strategies.space import Space, SpaceLike, space_of

if TYPE_CHECKING:  # `install` may load this file, and must not load torch
    from tunepool.runtime.payload.entries import UserTimer

EXHAUSTIVE = "exhaustive"
RANDOM = "random"
GUIDED = "guided"
DESCENT = "descent"
EVENTS = "events"
GRAPH = "graph"
VOTERS = 24
_FEWEST_VOTERS = 3
_STRATEGY_NAMES = (EXHAUSTIVE, RANDOM, GUIDED, DESCENT)


@dataclass(frozen=True)
class SearchPolicy:
    """A search policy is a caller's strategy, with its budget and its seed."""

    strategy: str | Strategy = EXHAUSTIVE
    max_trials: int | None = None
    time_budget: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        wanted = f"strategy must be {', '.join(map(repr, _STRATEGY_NAMES))} or an instance of a tunepool.Strategy"
        if not isinstance(self.strategy, str | Strategy):
            raise TypeError(f"{wanted}, not {self.strategy!r}")
        if isinstance(self.strategy, str) and self.strategy not in _STRATEGY_NAMES:
            raise ValueError(f"{wanted}, not {self.strategy!r}")
        make_numbers_plain(self, "max_trials", "time_budget", "seed")
        for name in ("max_trials", "seed"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | None):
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
        """Return whether the strategy's choices depend on the results."""
        return self.strategy not in (EXHAUSTIVE, RANDOM)

    @property
    def has_budget(self) -> bool:
        return self.max_trials is not None or self.time_budget is not None

    @property
    def is_fixed(self) -> bool:
        """Return whether all the configs to try are known beforehand."""
        return not self.learns and self.time_budget is None

    def read_space(self, space: SpaceLike) -> Space:
        """Return the user's configs as a `Space`. An iterator is read no further than the search will go."""
        if self.strategy == EXHAUSTIVE and self.max_trials is not None:
            return space_of(space, self.max_trials + 1)  # one more, in case the baseline is among them
        return space_of(space)

    def voters(self, space: Space, seed: int) -> list[int]:
        """Return the positions of the only configs that vote on outputs, or none if all configs do.

        A strategy that learns gathers around whatever is fast, right or wrong. So its voters are chosen beforehand, by
        default at random.
        """
        if not self.learns:
            return []
        chosen = self.strategy.choose_voters(space) if isinstance(self.strategy, Strategy) else None
        if chosen is not None:
            asker = f"{type(self.strategy).__name__}.choose_voters"
            return list(dict.fromkeys(space.position_given_by(asker, config) for config in chosen))
        count = VOTERS if self.max_trials is None else min(VOTERS, max(_FEWEST_VOTERS, self.max_trials // 2))
        return list(itertools.islice(space.shuffled_positions(seed), count))

    def new_strategy(self) -> Strategy:
        """Return the user's own strategy, or a new instance of the one that they have named."""
        if isinstance(self.strategy, Strategy):
            return self.strategy
        if self.strategy == GUIDED:
            from tunepool.strategies.guided import Guided  # scikit-learn takes a second to import

            return Guided()
        if self.strategy == DESCENT:
            return Descent()
        return Random() if self.strategy == RANDOM else Exhaustive()


@dataclass(frozen=True)
class Timing:
    """A workload's timing says how its samples are taken, and how they are shared among its configs."""

    timer: str = EVENTS
    race: bool = True
    user_timer: "UserTimer | None" = None  # if there is one, it takes the place of the other two
    untimed: TimingMode | None = None  # an audit's mode, which takes the place of all three
    audit_launches: int = 0  # as in `OpenSearch`

    @property
    def uses_graph(self) -> bool:
        return self.timer == GRAPH

    @property
    def mode(self) -> TimingMode:
        if self.untimed is not None:
            return self.untimed
        if self.user_timer is not None:
            return TimingMode.USER_TIMER
        return TimingMode.RACE if self.race else TimingMode.FULL

    @property
    def id_parts(self) -> list[str]:
        """Return how it differs from the default. Timings that differ so are stored apart."""
        parts = [GRAPH] if self.uses_graph else []
        if not self.race:
            parts.append("in full")
        return parts

    def check_on(self, device: Device) -> None:
        """Raise if samples cannot be taken so on this device."""
        if self.uses_graph and device.target is None:
            raise BadValue(f'timer="graph" needs a GPU, and this search runs on {device.model}')

    def name_on(self, device: Device) -> str:
        """Return the name of the timer that is used on this device, as `Result.timer` has it."""
        return device.timing_method if device.target is None else self.timer


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options are what a user has set for a search. The check and the timing go into its workload."""

    check: Check | None = DEFAULT_CHECK
    timer: str = EVENTS
    race: bool = True
    skip_spills: bool = False
    policy: SearchPolicy = field(default_factory=SearchPolicy)
    baseline: Any = None
    timeout: float = 30
    compile_timeout: float = COMPILE_SECONDS
    force: bool = False
    pool: Pool | None = None
    gpu: str | None = None
    quiet: bool = False  # there is no progress and no summary
    keeps_sample: bool = False  # the policy's random draw is stored, and serves later searches whatever their seeds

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
        for name in ("race", "skip_spills"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.gpu is not None and not isinstance(self.gpu, str):
            raise TypeError(f"gpu must be the name of a GPU model, not {self.gpu!r}; a Pool chooses devices")

    @classmethod
    def from_keywords(
        cls,
        strategy: str | Strategy = EXHAUSTIVE,
        max_trials: int | None = None,
        time_budget: float | None = None,
        seed: int | None = None,
        **others: Any,
    ) -> "Options":
        """Return the options that a front end's keyword arguments stand for."""
        return cls(policy=SearchPolicy(strategy, max_trials, time_budget, seed), **others)

    @property
    def timing(self) -> Timing:
        return Timing(self.timer, self.race)

    def timing_with(self, user_timer: "UserTimer | None") -> Timing:
        """Return the timing of an autotuner. Its own timer overrules these options, which may be for many kernels."""
        return self.timing if user_timer is None else Timing(user_timer=user_timer)

    def for_configs(self, configs: list[Any]) -> "Options":
        """Return the options for a search of these configs. A baseline that has been pruned from them is not timed."""
        if self.baseline is None or self.baseline in configs:
            return self
        return replace(self, baseline=None)

    def with_a_copy_of_the_strategy(self) -> "Options":
        """Return options whose strategy can be used up without affecting the user's own instance."""
        if not isinstance(self.policy.strategy, Strategy):
            return self
        return replace(self, policy=replace(self.policy, strategy=copy.deepcopy(self.policy.strategy)))


DEFAULT_OPTIONS = Options(skip_spills=True)  # those of a Triton autotuner, for which a program is waiting
