"""Replays a sweep through the real `StrategyRunner` on a simulated clock, over recorded or made-up times."""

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

from tunepool.coordinator.stragglers import is_straggling
from tunepool.options import SearchPolicy
from tunepool.protocol.types import Status
from tunepool.results import Trial
from tunepool.search.strategy_runner import StrategyRunner
from tunepool.strategies.space import Listed, Space

DATA = Path(__file__).parent / "data"
TRIAL_SECONDS, LAUNCHES = 0.005, 4  # a trial holds the device for this long, and for these launches
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Landscape:
    space: Space
    outcome: Callable[[int, int], float | Status]  # of a case and a position: microseconds, or how it fails
    compile_seconds: Callable[[int], float] = lambda position: 1.0
    cases: int = 1
    known_best: tuple[float, ...] = ()  # for a space that is too large to go through

    def best(self, case, positions=None):
        if positions is None and self.known_best:
            return self.known_best[case]
        outcomes = (self.outcome(case, each) for each in (self.space.positions() if positions is None else positions))
        return min((each for each in outcomes if not isinstance(each, Status)), default=math.inf)


@dataclass
class Replay:
    asked: list[list[int]]  # by each case, in order
    told: list[list[int]]
    compiled: dict[int, float] = field(default_factory=dict)  # the seconds of all that were asked for, even if dropped
    seconds: float = 0
    busy_seconds: float = 0  # of all compilers together
    cpu_seconds: float = 0  # real ones, in the steering and the strategy

    def misses(self, landscape):
        """By what share each case's pick is slower than its best config."""
        return [landscape.best(case, told) / landscape.best(case) - 1 for case, told in enumerate(self.told)]


def replay(landscape, policy, seed=0, compilers=16, noise=0.0, leads=()):
    """Compilers and the one device each serve in the order asked. `noise` is the deviation of a told time's log."""
    space, cases, chance = landscape.space, range(landscape.cases), random.Random(seed)
    run = Replay([[] for _ in cases], [[] for _ in cases])
    options = {"leads": leads, "voters": policy.voters(space, seed), "clock": lambda: run.seconds}
    steering = StrategyRunner(policy, policy.new_strategy(), space, seed, len(cases), **options)
    steering.workers = compilers + 1
    compilers_free, device_free, compiles, events, order = [0.0] * compilers, 0.0, {}, [], itertools.count()

    def timed(method, *args):
        began = time.process_time()
        answer = method(*args)
        run.cpu_seconds += time.process_time() - began
        return answer

    def send(case, position):
        if position not in compiles:
            run.compiled[position] = landscape.compile_seconds(position)
            start = max(run.seconds, compilers_free[0])
            compiles[position] = start, start + run.compiled[position]
            heapq.heapreplace(compilers_free, compiles[position][1])
        run.asked[case].append(position)
        heapq.heappush(events, (max(run.seconds, compiles[position][1]), next(order), case, position, None))

    def trial_of(case, position):
        outcome, cost = landscape.outcome(case, position), run.compiled[position]
        if isinstance(outcome, Status):
            return Trial(space.at(position), outcome, compile_seconds=cost)
        return Trial(space.at(position), Status.OK, outcome * chance.lognormvariate(0, noise), compile_seconds=cost)

    active = list(cases)
    for case in cases:
        steering.open(case)
    while active:
        for case in active:
            for position in timed(steering.more, case):
                send(case, position)
        if over := [case for case in active if timed(steering.is_over, case)]:
            for case in over:
                steering.close(case)
                active.remove(case)
        elif events[0][0] > run.seconds + POLL_SECONDS:
            run.seconds += POLL_SECONDS
            finished = [end - start for start, end in compiles.values() if end <= run.seconds]
            for _, _, case, position, trial in events:
                if trial is None and is_straggling(run.seconds - compiles[position][0], finished):
                    steering.note_straggler(case, position)
        else:
            run.seconds, _, case, position, trial = heapq.heappop(events)
            if case in active and trial is None:
                trial = trial_of(case, position)
                device_free = max(device_free, run.seconds) + TRIAL_SECONDS + LAUNCHES * (trial.time_us or 0) / 1e6
                heapq.heappush(events, (device_free, next(order), case, position, trial))
            elif case in active:
                run.told[case].append(position)
                timed(steering.tell, case, position, trial)
                active.sort(key=lambda each: each != case)  # it is the first to hear, so the first to ask
    run.busy_seconds = sum(min(end, run.seconds) - min(start, run.seconds) for start, end in compiles.values())
    return run


def guided(landscape, seed=0, max_trials=None, time_budget=None, **options):
    return replay(landscape, SearchPolicy("guided", max_trials, time_budget), seed, **options)


def _recorded(configs, compile_seconds, times):
    def outcome(case, position):
        return times[case][position] or Status.TOO_LARGE

    return Landscape(Listed(configs), outcome, compile_seconds.__getitem__, len(times))


def gemm(shapes=(0, 1, 2, 3), share=1.0):
    """The H200's recording: these of its shapes, and a random share of its configs."""
    with (DATA / "gemm_space_h200.csv").open() as file:
        rows = list(csv.DictReader(file))
    rows = [rows[n] for n in sorted(random.Random(0).sample(range(len(rows)), round(share * len(rows))))]
    names = list(rows[0])
    parameters, columns = names[: names.index("compile_s")], [name for name in names if name.startswith("us_")]
    return _recorded(
        [{name: int(row[name]) for name in parameters} for row in rows],
        [float(row["compile_s"]) for row in rows],
        [[float(row[columns[shape]] or 0) for row in rows] for shape in shapes],
    )


def workloads():
    """The H100's recordings, by name."""
    return {
        name: _recorded(
            [row["config"] for row in rows],
            [row["compile_s"] for row in rows],
            [[statistics.median(row["samples_us"] or [0]) for row in rows]],
        )
        for name, rows in json.loads((DATA / "samples_h100.json").read_text()).items()
    }


def valley(seed=0, axes=6, values=10, cases=1, roughness=0.03):
    """A made-up space with a constraint, failures next to the best, coupled parameters and a choice among words.

    The best config drifts from case to case. Compile times rise along two axes, wherever the best may be.
    """
    chance, names = random.Random(seed), [f"p{n}" for n in range(axes - 1)]
    centres = [[chance.randrange(values) for _ in names]]
    for _ in range(cases - 1):
        moved = chance.randrange(len(names))
        step = chance.choice((-1, 1))
        centres.append([min(values - 1, max(0, x + step * (n == moved))) for n, x in enumerate(centres[-1])])
    weights = [chance.uniform(0.3, 3) for _ in names]
    words = {f"mode{n}": 0.05 * rank for n, rank in enumerate(chance.sample(range(values), values))}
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
