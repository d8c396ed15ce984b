"""The options that every front end takes."""

import math
from dataclasses import dataclass, field
from typing import Any

from tunepool.client.pool import Pool
from tunepool.protocol import settings
from tunepool.protocol.arguments import make_numbers_plain
from tunepool.protocol.errors import BadValue
from tunepool.protocol.jobs import Device
from tunepool.protocol.payload.check import DEFAULT_CHECK, Check
from tunepool.search.policy import Policy, check_seconds

EVENTS, GRAPH = "events", "graph"


@dataclass(frozen=True)
class Options:
    timeout: float = 30
    compile_timeout: float = 120
    force: bool = False
    pool: Pool | None = None
    check: Check | None = DEFAULT_CHECK
    policy: Policy = field(default_factory=Policy)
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
        if not (self.force or settings.force()):
            return 0
        return settings.first_launched_at() or math.inf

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
