"""The choice of configs to launch against guard pages, and of those to reject, under any order of events."""

import pytest

from simulation import FAULTS_ON_ZEROS, SimulatedPool, job_of, stored_after
from tunepool.coordinator.race import FINAL, SEMIFINAL, UNTIMED_FINAL
from tunepool.protocol import messages as m
from tunepool.protocol.types import TimingMode

OK = "ok"
OUT_OF_BOUNDS = "out_of_bounds"
X = "overruns x"
Y = "overruns y"
BOTH = "overruns x y"


def fastest_first(behaviours):
    return [job_of(behaviour, 1000 + 10 * n) for n, behaviour in enumerate(behaviours)]


def searched(behaviours, stored=None, **options):
    """Return a pool that has run one search, whose configs are in the order of their speed."""
    pool = SimulatedPool(0)
    pool.search("client", fastest_first(behaviours), stored, **options)
    pool.run()
    return pool


def winner(pool):
    return pool.ending("client").winner


def warnings(pool):
    return [notice.text for notice in pool.received("client", m.Notice) if notice.once]


def guarded(pool):
    """Return the job of each launch against guard pages."""
    return [order.tasks[0].job for order in pool.runs if order.sampling.guard_pages]


def test_a_sound_leader_is_the_only_one_to_be_tried():
    pool = searched(["good", X, "good"])
    assert guarded(pool) == [0]
    assert pool.statuses("client") == [OK] * 3
    assert warnings(pool) == []


def test_full_timing_tries_every_config():
    pool = searched(["good", X, "good", Y], timing=TimingMode.FULL)
    assert pool.statuses("client") == [OK, OUT_OF_BOUNDS, OK, OUT_OF_BOUNDS]


@pytest.mark.parametrize("seed", range(100))
def test_the_fastest_config_that_stays_in_bounds_wins_whatever_is_killed(seed, tmp_path):
    pool = SimulatedPool(seed, devices=1 + seed % 3)
    behaviours = pool.rng.choices([X, Y, BOTH, "unmovable", "good"], k=pool.rng.randint(0, 3))
    behaviours += [pool.rng.choice(["good", "needs alignment"])]
    behaviours += pool.rng.choices([X, Y, "good"], k=pool.rng.randint(0, 20))
    pool.search("client", fastest_first(behaviours))
    pool.run(pool.killing_workers(2))

    first_sound = next(n for n, behaviour in enumerate(behaviours) if behaviour in ("good", "needs alignment"))
    rejections = ["crashed" if each == "unmovable" else OUT_OF_BOUNDS for each in behaviours[:first_sound]]
    assert winner(pool) == first_sound
    assert warnings(pool) == []
    assert pool.statuses("client") == rejections + [OK] * (len(behaviours) - first_sound)

    again = searched(behaviours, stored_after(pool.changes, tmp_path))
    assert winner(again) == first_sound
    assert again.runs == []


@pytest.mark.parametrize("overruns", [1, 6])
def test_overruns_among_the_fastest_cost_one_more_race_in_all(overruns):
    pool = searched([X] * overruns + ["good"] * 20)
    assert sum(order.sampling is SEMIFINAL for order in pool.runs) == 2
    assert sum(order.sampling in (FINAL, UNTIMED_FINAL) for order in pool.runs) == 2


def test_a_slow_config_that_stays_in_bounds_is_found_behind_many_that_do_not():
    pool = searched([X] * 40 + ["good"])
    assert winner(pool) == 40
    assert pool.statuses("client") == [OUT_OF_BOUNDS] * 40 + [OK]


def test_a_fault_of_all_is_the_kernels_own_and_costs_a_bounded_number_of_workers(tmp_path):
    pool = searched([BOTH] * 100)
    assert winner(pool) == 0
    assert set(pool.statuses("client")) == {OK}
    assert len(set(guarded(pool))) <= 20
    (warning,) = warnings(pool)
    assert "out of bounds: x, and y." in warning

    again = searched([BOTH] * 100, stored_after(pool.changes, tmp_path))
    assert again.runs == []


@pytest.mark.parametrize(("own", "edge"), [(X, "x"), (Y, "y")])
def test_the_kernels_own_fault_does_not_hide_one_configs_other_fault(own, edge):
    pool = searched([BOTH, own, own])
    assert winner(pool) == 1
    assert pool.statuses("client") == [OUT_OF_BOUNDS, OK, OK]
    assert f"out of bounds: {edge}." in warnings(pool)[0]


@pytest.mark.parametrize("place", range(1, 12))
def test_an_edge_that_any_config_got_past_is_not_the_kernels_own(place):
    pool = searched([BOTH] * place + [Y] + [BOTH] * (11 - place))
    assert winner(pool) == place
    assert "out of bounds: y." in warnings(pool)[0]


@pytest.mark.parametrize(
    ("leader", "status"), list(zip(FAULTS_ON_ZEROS, [OK, OUT_OF_BOUNDS, OUT_OF_BOUNDS], strict=True))
)
def test_a_fault_at_a_large_storage_is_looked_for_again_with_all_its_values(leader, status):
    pool = searched([leader, "good"])
    assert pool.statuses("client") == [status, OK]
    assert warnings(pool) == []


@pytest.mark.parametrize("behaviour", ["wrong", "flaky"])
def test_a_wrong_config_that_stays_in_bounds_gets_no_other_rejected(behaviour):
    pool = searched([X, X, X, behaviour])
    assert winner(pool) == 0
    assert pool.statuses("client") == [OK, OK, OK, "wrong_result"]


def test_configs_that_go_out_of_bounds_still_outvote_a_wrong_one():
    pool = searched([X, X, X, "wrong", "good"])
    assert winner(pool) == 4
    assert pool.statuses("client") == [OUT_OF_BOUNDS] * 3 + ["wrong_result", OK]


@pytest.mark.parametrize(("leader", "expected_winner"), [(X, 1), (Y, 0)])
def test_a_config_counts_as_in_bounds_only_at_the_edges_that_it_could_be_tried_at(leader, expected_winner):
    pool = searched([leader, "raises at y"])
    assert winner(pool) == expected_winner
    assert ("may pass: it raised" in warnings(pool)[0]) == (expected_winner == 1)


def test_configs_that_all_crash_when_moved_are_kept_with_a_warning():
    pool = searched(["unmovable"] * 30)
    assert winner(pool) == 0
    assert set(pool.statuses("client")) == {OK}
    assert len(set(guarded(pool))) == 4
    assert "crashes when its memory is moved" in warnings(pool)[0]
