"""How the search for a kernel's config ends: with a ranking, or with the reason why it cannot be isolated."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunepool.protocol.types import Outcome
from tunepool.results import NoValidConfig, Trial

if TYPE_CHECKING:  # `install` loads this file, and must not load torch
    from tunepool.api.docket import Docket


@dataclass(frozen=True)
class Ranking:
    """A finished search. Configs go by their positions in its list."""

    winner: int
    timings: list[Any]  # as in `Autotuner.configs_timings`, where the winner's is the least; None if it was not tried
    docket: "Docket | None"
    trials: list[Trial]  # of those that were tried, in order
    cache_hit: bool = False
    installed: Any = None  # the winner's kernel, in a language where that is a new one


@dataclass(frozen=True)
class Obstacle:
    """Why the launch cannot be repeated in a worker, through no fault of any config."""

    cause: str
    docket: "Docket | None" = None
    known_bad: dict[int, Outcome] = field(default_factory=dict)
    # If the cause is only a guess: the error to raise if the launch does not work in the caller either.
    otherwise: NoValidConfig | None = None
