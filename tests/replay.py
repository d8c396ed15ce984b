"""This module replays a sweep through the real `StrategyRunner` on a simulated clock, over a landscape of times."""

import csv
import heapq
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tunepool.coordinator.artifacts import is_straggling
from tunepool.options import SearchPolicy
from tunepool.protocol.types import Status
from tunepool.results import Trial
from tunepool.search.strategy_runner import StrategyRunner
from tunepool.strategies.space import Listed, Space

DATA = Path(__file__).parent / "data"
# A trial holds the device for this long, plus the time of this many launches.
TRIAL_SECONDS = 0.005
LAUNCHES = 4
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Landscape:
    """A Landscape is a space, with the outcome and the compile time of each config in each case."""

    space: Space
    outcome: Callable[[int, int], float | Status]  # it maps a case and a position to microseconds, or to a failure
    compile_seconds: Callable[[int], float] = lambda position: 1.0
    cases: int = 1
    known_best: tuple[float, ...] = ()  # each case's best time, for a space that is too large to go through

    def best(self, case, positions=None):
        """Return the best time of a case among these positions, or in the whole space."""
        if positions is None and self.known_best:
            return self.known_best[case]
        if positions is None:
            positions = self.space.positions()
        outcomes = (self.outcome(case, position) for position in positions)
        return min((outcome for outcome in outcomes if not isinstance(outcome, Status)), default=math.inf)


@dataclass
class Replay:
    """A Replay is the record of one replayed sweep."""

    asked: list[list[int]]  # the positions of each case, in order
    told: list[list[int]]
    compiled: dict[int, float] = field(default_factory=dict)  # the seconds of each compile that began, even if dropped
    seconds: float = 0  # the simulated clock
    busy_seconds: float = 0  # the sum over all compilers
    cpu_seconds: float = 0  # the real time that the runner and the strategy took

    def misses(self, landscape):
        """Return, for each case, the share by which its pick is slower than its best config."""
        return [landscape.best(case, told) / landscape.best(case) - 1 for case, told in enumerate(self.told)]


class _Event(NamedTuple):
    """An _Event is the end of a config's compile or, if it has a trial, the end of that trial."""

    seconds: float
    order: int  # this breaks ties
    case: int
    position: int
    trial: Trial | None


class _Simulation:
    """A _Simulation plays a pool of several compilers and one device, which each serve in the order asked."""

    def __init__(self, landscape, policy, seed, compilers, noise, leads):
        self.landscape = landscape
        self.noise = noise
        self.rng = random.Random(seed)
        self.open_cases = list(range(landscape.cases))
        self.record = Replay(asked=[[] for _ in self.open_cases], told=[[] for _ in self.open_cases])
        self.runner = StrategyRunner(
            policy,
            policy.new_strategy(),
            landscape.space,
            seed,
            landscape.cases,
            leads=leads,
            voters=policy.voters(landscape.space, seed),
            clock=lambda: self.record.seconds,
        )
        self.runner.workers = compilers + 1
        self.compilers_free_at = [0.0] * compilers  # a heap
        self.device_free_at = 0.0
        self.compiles = {}  # the start and the end, by position
        self.events = []  # a heap
        self.order = itertools.count()

    def run(self):
        for case in self.open_cases:
            self.runner.open(case)
        while self.open_cases:
            self.step()
        end_of_sweep = self.record.seconds
        spans = self.compiles.values()
        self.record.busy_seconds = sum(min(end, end_of_sweep) - min(start, end_of_sweep) for start, end in spans)
        return self.record

    def step(self):
        for case in self.open_cases:
            for position in self.timed(self.runner.more, case):
                self.submit(case, position)
        finished = [case for case in self.open_cases if self.timed(self.runner.is_over, case)]
        if finished:
            for case in finished:
                self.runner.close(case)
                self.open_cases.remove(case)
        elif self.events[0].seconds > self.record.seconds + POLL_SECONDS:
            self.record.seconds += POLL_SECONDS
            self.report_stragglers()
        else:
            self.handle(heapq.heappop(self.events))

    def timed(self, method, *args):
        began = time.process_time()
        answer = method(*args)
        self.record.cpu_seconds += time.process_time() - began
        return answer

    def schedule(self, seconds, case, position, trial=None):
        heapq.heappush(self.events, _Event(seconds, next(self.order), case, position, trial))

    def submit(self, case, position):
        if position not in self.compiles:
            cost = self.landscape.compile_seconds(position)
            start = max(self.record.seconds, self.compilers_free_at[0])
            self.record.compiled[position] = cost
            self.compiles[position] = start, start + cost
            heapq.heapreplace(self.compilers_free_at, start + cost)
        self.record.asked[case].append(position)
        _, compiled_at = self.compiles[position]
        self.schedule(max(self.record.seconds, compiled_at), case, position)

    def report_stragglers(self):
        now = self.record.seconds
        finished = [end - start for start, end in self.compiles.values() if end <= now]
        for event in self.events:
            start, _ = self.compiles[event.position]
            if event.trial is None and is_straggling(now - start, finished):
                self.runner.note_straggler(event.case, event.position)

    def handle(self, event):
        self.record.seconds = event.seconds
        if event.case not in self.open_cases:
            return
        if event.trial is None:
            trial = self.trial_of(event.case, event.position)
            start = max(self.device_free_at, event.seconds)
            self.device_free_at = start + TRIAL_SECONDS + LAUNCHES * (trial.time_us or 0) / 1e6
            self.schedule(self.device_free_at, event.case, event.position, trial)
        else:
            self.record.told[event.case].append(event.position)
            self.timed(self.runner.tell, event.case, event.position, event.trial)
            # The case that hears a result is the first to ask for more.
            self.open_cases.remove(event.case)
            self.open_cases.insert(0, event.case)

    def trial_of(self, case, position):
        config = self.landscape.space.at(position)
        outcome = self.landscape.outcome(case, position)
        cost = self.record.compiled[position]
        if isinstance(outcome, Status):
            return Trial(config, outcome, compile_seconds=cost)
        return Trial(config, Status.OK, outcome * self.rng.lognormvariate(0, self.noise), compile_seconds=cost)


def replay(landscape, policy, seed=0, compilers=16, noise=0.0, leads=()):
    """Replay one sweep. `noise` is the standard deviation of the logarithm of each time that the strategy is told."""
    return _Simulation(landscape, policy, seed, compilers, noise, leads).run()


def guided(landscape, seed=0, max_trials=None, time_budget=None, **options):
    """Replay a sweep with the guided strategy."""
    return replay(landscape, SearchPolicy("guided", max_trials, time_budget), seed, **options)


def _recorded(configs, compile_seconds, times):
    """Return the landscape of a recording, in which a time of 0 means that the config was too large."""

    def outcome(case, position):
        return times[case][position] or Status.TOO_LARGE

    return Landscape(Listed(configs), outcome, compile_seconds.__getitem__, len(times))


def gemm(shapes=(0, 1, 2, 3), share=1.0):
    """Return the landscape of a GEMM recorded on an H200, for these shapes and a random share of its configs."""
    with (DATA / "gemm_space_h200.csv").open() as file:
        rows = list(csv.DictReader(file))
    kept = random.Random(0).sample(range(len(rows)), round(share * len(rows)))
    rows = [rows[n] for n in sorted(kept)]
    names = list(rows[0])
    parameters = names[: names.index("compile_s")]
    columns = [name for name in names if name.startswith("us_")]
    return _recorded(
        [{name: int(row[name]) for name in parameters} for row in rows],
        [float(row["compile_s"]) for row in rows],
        [[float(row[columns[shape]] or 0) for row in rows] for shape in shapes],
    )


def workloads():
    """Return the landscapes that were recorded on an H100, by name."""
    return {
        name: _recorded(
            [row["config"] for row in rows],
            [row["compile_s"] for row in rows],
            [[statistics.median(row["samples_us"] or [0]) for row in rows]],
        )
        for name, rows in json.loads((DATA / "samples_h100.json").read_text()).items()
    }


def valley(seed=0, axes=6, values=10, cases=1, roughness=0.03):
    """Return a made-up landscape with a constraint, failures beside the best, coupled axes and an axis of words.

    The best config drifts from case to case. Compile times rise along two axes, wherever the best may be.
    """
    rng = random.Random(seed)
    names = [f"p{n}" for n in range(axes - 1)]
    centres = [[rng.randrange(values) for _ in names]]
    for _ in range(cases - 1):
        moved = rng.randrange(len(names))
        step = rng.choice((-1, 1))
        centre = list(centres[-1])
        centre[moved] = min(values - 1, max(0, centre[moved] + step))
        centres.append(centre)
    weights = [rng.uniform(0.3, 3) for _ in names]
    words = {f"mode{n}": 0.05 * rank for n, rank in enumerate(rng.sample(range(values), values))}
    most = max(centre[0] + centre[1] for centre in centres) + 2
    space = Space(
        {name: [2**n for n in range(values)] for name in names} | {"mode": list(words)},
        where=lambda config: config["p0"] * config["p1"] <= 2**most,
    )

    def outcome(case, position):
        offsets = [(x - centre) / values for x, centre in zip(space.ranks(position), centres[case], strict=False)]
        if offsets[1] + offsets[2] > 1.5 / values:
            return Status.TOO_LARGE
        slope = sum(weight * abs(x) ** 1.5 for weight, x in zip(weights, offsets, strict=True))
        slope += sum(abs(one - other) for one, other in zip(offsets[::2], offsets[1::2], strict=False))
        bump = roughness * random.Random(position).random() if slope else 0
        return 100 * math.exp(slope + bump + words[space.at(position)["mode"]])

    def compile_seconds(position):
        return 0.2 * 20 ** (sum(space.ranks(position)[2:4]) / (2 * values))

    return Landscape(space, outcome, compile_seconds, cases, (100,) * cases)
