"""Whom the coordinator launches against guard pages, and whom it rejects, under any order of events."""

import pytest

from simulation import ON_ZEROS, World, job_of, remembered
from tunepool.protocol import messages as m
from tunepool.protocol.types import TimingMode
from tunepool.store.records import StoredResults

OK, STRAY = "ok", "out_of_bounds"
X, Y, BOTH = "strays at x", "strays at y", "strays at x y"


def searched(behaviours, world=None, stored=None, meddle=lambda: None, **fields):
    """The configs are in the order of their speed."""
    world = world or World(0)
    jobs = [job_of(behaviour, 1000 + 10 * n) for n, behaviour in enumerate(behaviours)]
    world.search("client", jobs, stored or StoredResults(), **fields)
    world.run(meddle)
    return world


def statuses(world):
    return [outcome.status for outcome in world.outcomes("client")]


def warnings(world):
    return [each.text for each in world.heard["client"] if isinstance(each, m.Notice) and each.once]


def guarded(world):
    return [order.tasks[0].job for _, order in world.runs if order.sampling.guard_pages]


def test_a_sound_leader_is_the_only_one_to_be_tried():
    world = searched(["good", X, "good"])
    assert (guarded(world), statuses(world), warnings(world)) == ([0], [OK] * 3, [])


def test_a_thorough_search_tries_all():
    world = searched(["good", X, "good", Y], timing=TimingMode.FULL)
    assert statuses(world) == [OK, STRAY, OK, STRAY]


@pytest.mark.parametrize("seed", range(100))
def test_the_fastest_config_that_stays_in_bounds_wins_whatever_is_killed(seed, tmp_path):
    world = World(seed, devices=1 + seed % 3)
    behaviours = world.chance.choices([X, Y, BOTH, "unmovable", "good"], k=world.chance.randint(0, 3))
    behaviours += [world.chance.choice(["good", "needs alignment"])]
    behaviours += world.chance.choices([X, Y, "good"], k=world.chance.randint(0, 20))
    kills = 2

    def kill():
        nonlocal kills
        if kills and world.processes and world.chance.random() < 0.02:
            kills -= 1
            world.end(world.chance.choice(sorted(world.processes)), -9)

    searched(behaviours, world, meddle=kill)
    winner = next(n for n, each in enumerate(behaviours) if each in ("good", "needs alignment"))
    assert (world.ending("client").winner, warnings(world)) == (winner, [])
    assert statuses(world)[:winner] == ["crashed" if each == "unmovable" else STRAY for each in behaviours[:winner]]
    assert set(statuses(world)[winner:]) == {OK}

    again = searched(behaviours, stored=remembered(world.changes, tmp_path))
    assert (again.ending("client").winner, again.runs) == (winner, [])


def test_strays_among_the_fastest_cost_one_more_race_in_all():
    one, many = (searched([X] * count + ["good"] * 20) for count in (1, 6))
    finals = [sum(order.sampling.samples == 90 for _, order in world.runs) for world in (one, many)]
    assert finals == [2, 2]


def test_a_slow_config_that_stays_in_bounds_is_found_behind_many_strays():
    world = searched([X] * 40 + ["good"])
    assert (world.ending("client").winner, statuses(world)) == (40, [STRAY] * 40 + [OK])


def test_a_fault_of_all_is_the_kernels_own_and_costs_a_bounded_number_of_workers(tmp_path):
    world = searched([BOTH] * 100)
    assert (world.ending("client").winner, set(statuses(world))) == (0, {OK})
    assert len(set(guarded(world))) <= 20
    (warning,) = warnings(world)
    assert "out of bounds: x, and y." in warning
    assert searched([BOTH] * 100, stored=remembered(world.changes, tmp_path)).runs == []


@pytest.mark.parametrize(("own", "edge"), [(X, "x"), (Y, "y")])
def test_the_kernels_own_fault_does_not_hide_one_configs_other_fault(own, edge):
    world = searched([BOTH, own, own])
    assert (world.ending("client").winner, statuses(world)) == (1, [STRAY, OK, OK])
    assert f"out of bounds: {edge}." in warnings(world)[0]


@pytest.mark.parametrize("place", range(1, 12))
def test_an_edge_that_any_config_got_past_is_not_the_kernels_own(place):
    world = searched([BOTH] * place + [Y] + [BOTH] * (11 - place))
    assert world.ending("client").winner == place
    assert "out of bounds: y." in warnings(world)[0]


@pytest.mark.parametrize(("leader", "status"), list(zip(ON_ZEROS, [OK, STRAY, STRAY], strict=True)))
def test_a_fault_at_a_large_storage_is_looked_for_again_with_all_its_values(leader, status):
    world = searched([leader, "good"])
    assert (statuses(world), warnings(world)) == ([status, OK], [])


@pytest.mark.parametrize("others", [["wrong"], ["flaky"]])
def test_a_wrong_config_that_stays_in_bounds_gets_no_stray_rejected(others):
    world = searched([X, X, X, *others])
    assert (world.ending("client").winner, statuses(world)) == (0, [OK, OK, OK, "wrong_result"])


def test_strays_still_outvote_a_wrong_config():
    world = searched([X, X, X, "wrong", "good"])
    assert (world.ending("client").winner, statuses(world)) == (4, [STRAY] * 3 + ["wrong_result", OK])


@pytest.mark.parametrize(("leader", "winner"), [(X, 1), (Y, 0)])
def test_a_config_counts_as_in_bounds_only_at_the_edges_that_it_could_be_tried_at(leader, winner):
    world = searched([leader, "raises at y"])
    assert world.ending("client").winner == winner
    assert ("may pass: it raised" in warnings(world)[0]) == (winner == 1)


def test_configs_that_all_crash_when_moved_are_kept_with_a_warning():
    world = searched(["unmovable"] * 30)
    assert (world.ending("client").winner, set(statuses(world))) == (0, {OK})
    assert len(set(guarded(world))) == 4
    assert "crashes when its memory is moved" in warnings(world)[0]
