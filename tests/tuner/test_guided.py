"""These tests ask the guided strategy directly, and run it in replayed sweeps."""

import dataclasses
import itertools
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import triton

from replay import Landscape, gemm, guided, replay, valley, workloads
from tunepool.options import SearchPolicy
from tunepool.protocol.types import Status
from tunepool.results import Trial
from tunepool.strategies import surrogate
from tunepool.strategies.base import Scope
from tunepool.strategies.guided import INITIAL_SAMPLE, Guided
from tunepool.strategies.history import CompileCosts
from tunepool.strategies.space import Listed, Space

GRID = Space({"x": range(40), "y": range(40)})


def bowl(config):
    """Return a time that is lowest at x=30, y=7."""
    return 10 + abs(config["x"] - 30) + abs(config["y"] - 7)


def on_grid(outcome=bowl, compile_seconds=lambda config: 1.0, cases=1):
    """Return a landscape over GRID, from functions of a config."""
    return Landscape(GRID, lambda _, at: outcome(GRID.at(at)), lambda at: compile_seconds(GRID.at(at)), cases)


def started(space=GRID, cases=1, max_trials=None, leads=(), seed=0):
    strategy = Guided()
    strategy.start(Scope(space, cases, max_trials, seed, lambda case: 0, tuple(leads)))
    return strategy


def tell(strategy, configs, outcome=bowl, case=0):
    """Tell the strategy the outcome of each config, and return the configs."""
    for config in configs:
        result = outcome(config)
        trial = Trial(config, result) if isinstance(result, Status) else Trial(config, Status.OK, result)
        strategy.tell(case, trial)
    return configs


def step(strategy, count, outcome=bowl, case=0):
    """Ask for configs, tell their outcomes, and return them."""
    return tell(strategy, strategy.ask(case, count), outcome, case)


def to_the_end(strategy, outcome=bowl):
    """Ask and tell until the strategy has no more configs, and return all that it asked for."""
    asked = []
    while True:
        batch = step(strategy, 8, outcome)
        if not batch:
            return asked
        asked += batch


def random_sample(count, seed=0):
    """Return the first configs of the random order with which every case begins."""
    return list(itertools.islice(GRID.shuffled(seed), count))


def test_the_recorded_sweep_finds_the_best_for_a_fifth_of_the_compile_time():
    landscape = gemm()
    runs = [guided(landscape, seed, 250) for seed in range(2)]
    assert statistics.mean(miss <= 0.02 for run in runs for miss in run.misses(landscape)) >= 0.9
    whole = sum(map(landscape.compile_seconds, landscape.space.positions()))
    assert statistics.mean(sum(run.compiled.values()) for run in runs) <= 0.2 * whole
    assert max(len(asked) for run in runs for asked in run.asked) <= 250
    assert statistics.mean(run.busy_seconds / run.seconds / 16 for run in runs) > 0.7


def test_guided_beats_random_on_other_kernels_with_noisy_times():
    def total_miss(strategy):
        total = 0
        for landscape, seed in itertools.product(workloads().values(), range(10)):
            run = replay(landscape, SearchPolicy(strategy, 32), seed, compilers=4, noise=0.02)
            total += run.misses(landscape)[0]
        return total

    assert total_miss("guided") < total_miss("random")


def test_guided_beats_random_among_a_million_points():
    landscape = valley()
    assert landscape.space.size == 1_000_000
    (miss,) = replay(landscape, SearchPolicy("guided", 200)).misses(landscape)
    (random_miss,) = replay(landscape, SearchPolicy("random", 200)).misses(landscape)
    assert miss < random_miss / 4


def test_a_vast_space_is_not_listed_and_its_constraint_holds():
    looked_at = itertools.count()

    def where(config):
        next(looked_at)
        return config["a"] % 2

    space = Space({name: range(50) for name in "xyabcdefghijklmn"}, where)
    strategy = started(space)
    asked = [config for _ in range(8) for config in step(strategy, 10)]
    assert space.size > 2**64
    assert len(asked) == 80
    assert all(config["a"] % 2 for config in asked)
    assert next(looked_at) < 20_000


def test_every_case_begins_with_the_same_sample_whatever_is_known():
    lead = {"x": 1, "y": 1}
    strategy = started(cases=3, leads=[lead])
    tell(strategy, [{"x": 30, "y": 7}], case=1)
    for case in range(3):
        assert [step(strategy, 1, case=case)[0] for _ in range(INITIAL_SAMPLE)] == random_sample(INITIAL_SAMPLE)


def test_the_initial_sample_goes_on_until_enough_configs_have_run_well():
    def outcome(config):
        return Status.CRASHED if config["x"] % 2 else bowl(config)

    lead = {"x": 0, "y": 0}
    strategy = started(leads=[lead])
    asked = [step(strategy, 1, outcome)[0] for _ in range(4 * INITIAL_SAMPLE)]
    before = asked[: asked.index(lead)]
    assert before == random_sample(len(before))
    assert sum(config["x"] % 2 == 0 for config in before) == INITIAL_SAMPLE


def test_a_small_budget_is_not_all_spent_on_the_initial_sample():
    lead = {"x": 0, "y": 0}
    strategy = started(max_trials=INITIAL_SAMPLE + 4, leads=[lead])
    assert step(strategy, INITIAL_SAMPLE, lambda config: Status.CRASHED) == random_sample(INITIAL_SAMPLE)
    assert strategy.ask(0, 1) == [lead]


def test_neighbouring_leaders_and_prior_winners_follow_the_initial_sample():
    left, right, far, lead = ({"x": n, "y": n} for n in range(4))
    strategy = started(cases=5, leads=[{"x": 99, "y": 0}, "other", lead])
    for case, winner in ((0, far), (1, left), (3, right)):
        tell(strategy, [winner], case=case)
    step(strategy, INITIAL_SAMPLE, case=2)
    assert strategy.ask(2, 3) == [left, right, lead]


@pytest.mark.parametrize("status", [status for status in Status if status.is_config_fault])
def test_guided_keeps_away_from_failures(status):
    def outcome(config):  # the nearer to the failures, the faster
        return status if config["x"] >= 20 else 100 - config["x"] + abs(config["y"] - 7)

    strategy = started()
    asked = [config for _ in range(20) for config in step(strategy, 4, outcome)]
    assert {"x": 19, "y": 7} in asked
    assert statistics.mean(config["x"] >= 20 for config in asked[40:]) < 0.25


def test_an_error_counts_for_less_than_a_crash():
    def acquisition_after(status):
        strategy = started()
        step(strategy, 60, lambda config: status if config["x"] >= 20 else 10)
        return strategy._model.acquisition(0, [GRID.position({"x": 39, "y": 0})], 1)[0]

    assert (
        acquisition_after(Status.ERROR)
        == acquisition_after(Status.OUT_OF_MEMORY)
        > 10 * acquisition_after(Status.CRASHED)
    )


def test_guided_learns_from_another_cases_failures():
    strategy = started(cases=2)
    tell(strategy, random_sample(300), lambda config: Status.TOO_LARGE if config["x"] < 20 else 10, case=1)
    step(strategy, INITIAL_SAMPLE, lambda config: 10)
    assert [config["x"] >= 20 for config in strategy.ask(0, 30)] == [True] * 30


@pytest.fixture
def no_model(monkeypatch):
    """Give all configs the same acquisition, so that only the local search can improve on a prior winner."""
    monkeypatch.setattr(
        surrogate.Model, "acquisition", lambda self, case, positions, exploration: np.zeros(len(positions))
    )


@pytest.mark.parametrize("max_trials", [None, 60])
def test_guided_ends_with_a_local_search(no_model, max_trials):
    (told,) = guided(on_grid(), max_trials=max_trials, compilers=1, leads=[{"x": 30, "y": 8}]).told
    winner = GRID.position({"x": 30, "y": 7})
    assert winner in told[len(told) // 2 :]
    if max_trials is None:
        assert set(GRID.neighbours_at(winner)) <= set(told)


def test_a_changed_verdict_moves_the_search():
    false_winner = {"x": 3, "y": 33}
    strategy = started()
    tell(strategy, [false_winner], lambda config: 1)
    asked = to_the_end(strategy)
    tell(strategy, [false_winner], lambda config: Status.WRONG_RESULT)
    later = to_the_end(strategy)
    assert len(later) > 40
    assert {"x": 30, "y": 7} in asked + later

    late_winner = next(config for config in GRID.shuffled(1) if config not in asked + later)
    tell(strategy, [late_winner], lambda config: Status.WRONG_RESULT)
    tell(strategy, [late_winner], lambda config: 1)
    asked += later + to_the_end(strategy)
    assert all(config in asked for config in GRID.neighbours(late_winner))


def test_stored_trials_are_not_asked_for_again():
    strategy = started()
    stored = tell(strategy, random_sample(40))
    asked = to_the_end(strategy)
    assert asked
    assert not any(config in stored for config in asked)


def test_guided_does_not_wait_for_pending_trials():
    strategy = started()
    assert strategy.ask(0, 100) == random_sample(100)
    tell(strategy, random_sample(100)[5:25])
    assert len(strategy.ask(0, 20)) == len(strategy.ask(0, 20)) == 20


def test_a_straggler_does_not_hold_up_the_search():
    (first,) = random_sample(1)
    run = guided(on_grid(compile_seconds=lambda config: 1000 if config == first else 1))
    assert run.seconds < 100
    assert run.misses(on_grid()) == [0]


def test_a_large_pool_does_not_use_up_the_budget_blindly():
    run = guided(on_grid(), max_trials=120, compilers=500)
    assert run.misses(on_grid()) == [0]


def test_guided_prefers_what_another_case_has_compiled():
    strategy = started(cases=2)
    compiled = tell(strategy, random_sample(200), lambda config: 10, case=1)
    step(strategy, INITIAL_SAMPLE, lambda config: 10)
    assert [config in compiled for config in strategy.ask(0, 30)] == [True] * 30


@pytest.mark.parametrize("slow_seconds", [5, 500], ids=["told", "never told"])
def test_guided_avoids_slow_compiles(slow_seconds):
    landscape = on_grid(lambda config: 10, lambda config: slow_seconds if config["x"] < 10 else 1)
    (asked,) = guided(landscape, compilers=24).asked
    assert statistics.mean(GRID.at(position)["x"] < 10 for position in asked[-40:]) < 0.25


def test_a_compile_that_others_have_overtaken_is_known_to_be_slow():
    compiles = CompileCosts()
    compiles.begin(0)
    for position in range(1, 6):
        compiles.begin(position)
        compiles.end(position, 0.5)
    compiles.begin(6)
    compiles.end(7, 0)  # from the store
    assert compiles.costs() == {0: 10} | dict.fromkeys(range(1, 6), 1)


@pytest.mark.parametrize("budget", [{}, {"max_trials": 1000}, {"time_budget": 1e6}])
def test_guided_stops_when_more_is_unlikely_to_pay(budget):
    run = guided(on_grid(), **budget)
    assert run.misses(on_grid()) == [0]
    assert len(run.asked[0]) < 250


def test_guided_does_not_creep_along_a_long_axis(no_model):
    strategy = started(Space({"x": range(200_000)}))
    assert len(to_the_end(strategy, lambda config: 1e9 + abs(config["x"] - 100_000))) < 250


def test_when_all_fail_guided_gives_up_unless_it_has_a_budget():
    landscape = dataclasses.replace(valley(), outcome=lambda case, position: Status.COMPILE_ERROR)
    assert len(guided(landscape).asked[0]) == 500
    assert len(guided(landscape, max_trials=600).asked[0]) == 600


def test_guided_fits_lazily_and_on_few_rows(monkeypatch):
    rows = []

    class CountedForest(surrogate.Forest):
        def __init__(self, table, *rest):
            rows.append(len(table))
            super().__init__(table, *rest)

    monkeypatch.setattr(surrogate, "Forest", CountedForest)
    strategy = started()
    tell(strategy, random_sample(1000), lambda config: 10)
    for _ in range(40):
        step(strategy, 1, lambda config: 10)
    assert rows == [400]


def test_the_same_seed_gives_the_same_choices_in_another_process():
    program = """
from replay import *
space = Space({"x": range(30), "y": range(30), "word": list("abcdef")})
landscape = Landscape(space, lambda case, at: 1 + (at * 7919 + case) % 101, lambda at: 1 + at % 3, 2)
asked = [guided(landscape, seed, 60).asked for seed in (1, 2)]
"""
    here = {}
    exec(program, here)
    there = subprocess.run(
        [sys.executable, "-c", program + "print(asked)"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert there.stdout.strip() == str(here["asked"])
    assert here["asked"][0] != here["asked"][1]


ODD_CONFIGS = {
    "triton": [
        triton.Config({"B": 2**n}, num_warps=w, maxnreg=r) for n in range(8) for w in (2, 4) for r in (None, 64)
    ],
    "missing keys": [{"a": n} if n % 3 else {"b": n, "c": "word"} for n in range(40)],
    "unhashable": [{"tile": [n, n], "table": np.arange(n + 2), "set": {n}} for n in range(40)],
    "opaque": [object() for _ in range(40)],
    "odd numbers": [{"a": a, "b": b} for a in range(-4, 4) for b in (0.0, 1e300, float("inf"), float("nan"), 10**400)],
    "no parameters": [{} for _ in range(40)],
    "one": [{"a": 1}],
}


@pytest.mark.parametrize("configs", ODD_CONFIGS.values(), ids=ODD_CONFIGS)
@pytest.mark.parametrize("outcome", [lambda at: 50.0 - at, lambda at: at % 2 * 5.0, lambda at: Status.CRASHED])
def test_the_best_is_found_in_a_list_of_configs_of_any_kind(configs, outcome):
    landscape = Landscape(Listed(configs), lambda case, position: outcome(position))
    (told,) = guided(landscape, compilers=2).told
    assert len(set(told)) == len(told) > min(INITIAL_SAMPLE, len(configs) - 1)
    assert landscape.best(0, told) == landscape.best(0)


@pytest.mark.parametrize("space", [Listed(list(range(20)) * 3), Space({"x": [*range(10)] * 2, "y": [0, 1, 1]})])
def test_a_repeated_config_is_asked_for_once(space):
    assert sorted(map(str, to_the_end(started(space), lambda config: 1))) == sorted(set(map(str, space)))
