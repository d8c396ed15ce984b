"""Seeded properties of the coordinator's logic, under any order of events."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from simulation import MAJORITY, VERDICTS, World, job_of, remembered
from tunepool.coordinator.jury import HEARING
from tunepool.protocol import messages as m
from tunepool.store.records import SaveRecord, StoredResults

NOTHING = StoredResults()


def random_configs(chance):
    times = chance.sample(range(1000, 1400), chance.randint(1, 25))
    return [(chance.choice(["good"] * 6 + list(VERDICTS)), time_us) for time_us in times]


def random_world(seed):
    world = World(seed, devices=1 + seed % 3, cores=1 + seed % 4, needs_contents=seed % 5 == 0)
    return world, random_configs(world.chance)


def search(world, configs, stored=NOTHING, client="client"):
    world.search(client, [job_of(*config) for config in configs], stored)


def killer(world, kills):
    def meddle():
        nonlocal kills
        if kills and world.processes and world.chance.random() < 0.02:
            kills -= 1
            world.end(world.chance.choice(sorted(world.processes)), world.chance.choice([-9, -15, -2]))

    return meddle


def assert_right(world, configs, client="client"):
    for (behaviour, _), outcome in zip(configs, world.outcomes(client), strict=True):
        assert outcome.status == VERDICTS[behaviour] or (behaviour, outcome.status) == ("late fault", "ok")
    sound = [(time_us, job) for job, (behaviour, time_us) in enumerate(configs) if VERDICTS[behaviour] == "ok"]
    done = world.ending(client)
    assert done.winner == (min(sound)[1] if sound else None)
    assert done.artifacts is None or (sound and done.artifacts)


@pytest.mark.parametrize("seed", range(150))
def test_every_config_gets_its_verdict_and_the_fastest_sound_one_wins(seed):
    world, configs = random_world(seed)
    others = random_configs(world.chance)
    search(world, configs)
    search(world, others, client="other")
    world.run(killer(world, kills=2))
    assert_right(world, configs)
    assert_right(world, others, "other")


@pytest.mark.parametrize("seed", range(40))
def test_no_number_of_kills_from_outside_marks_a_good_config_bad(seed):
    world = World(seed, devices=2)
    search(world, [("good", 1000 + n) for n in range(20)])
    world.run(killer(world, kills=1000))
    assert not any(
        change.record.outcome.status.is_config_fault for change in world.changes if isinstance(change, SaveRecord)
    )
    assert world.ending("client")


@pytest.mark.parametrize("seed", range(40))
def test_a_second_search_launches_only_what_is_not_remembered(seed, tmp_path):
    world, configs = random_world(seed)
    configs.append(("good", 1400))
    search(world, configs)
    world.run()
    assert len(world.builds) == len(set(world.builds))

    again = World(seed)
    search(again, configs, remembered(world.changes, tmp_path))
    again.run()
    assert_right(again, configs)
    raisers = {job for job, (behaviour, _) in enumerate(configs) if behaviour == "raise"}
    assert {task.job for _, order in again.runs for task in order.tasks} == raisers
    assert again.ending("client").cache_hit == (not raisers)


def test_a_search_without_success_keeps_only_the_compilers_verdicts(tmp_path):
    world = World(0)
    search(world, [("late fault", 1000), ("fault", 1001), ("spin", 1002), ("bad source", 1003)])
    world.run()
    assert {record.outcome.status for record in remembered(world.changes, tmp_path).records.values()} == {
        "ok",
        "compile_error",
    }


def test_a_failure_at_launch_holds_for_that_launch_alone(tmp_path):
    world = World(0)
    search(world, [("good", 1000), ("fault", 1001)])
    world.run()
    stored, crasher = remembered(world.changes, tmp_path), job_of("fault", 1001)
    assert stored.about(crasher.id, crasher.launch).outcome.status == "crashed"
    assert stored.about(crasher.id, "other shapes") is None


def test_configs_that_only_die_together_are_timed_apart_and_not_blamed():
    world = World(0)
    search(world, [("clash", 1001), ("good", 1002), ("good", 1000)])
    world.run()
    assert [outcome.status for outcome in world.outcomes("client")] == ["ok"] * 3
    assert world.ending("client").winner == 2
    assert sum(len(order.tasks) > 1 for _, order in world.runs) == 3


def test_a_config_seen_to_fault_only_in_company_neither_wins_nor_is_remembered_as_bad(tmp_path):
    world = World(0)
    search(world, [("fault in company", 1000), ("good", 1001)])
    world.run()
    assert [outcome.status for outcome in world.outcomes("client")] == ["error", "ok"]
    assert not any(
        record.outcome.status.is_config_fault for record in remembered(world.changes, tmp_path).records.values()
    )


def test_a_device_whose_workers_cannot_start_is_retired_and_its_work_moves():
    world, configs = World(0, devices=2, broken=["gpu0"]), [("good", 1000 + n) for n in range(20)]
    search(world, configs)
    world.run()
    assert_right(world, configs)
    assert world.starts.count(world.devices[0]) == 3
    (notice,) = (message for message in world.heard["client"] if isinstance(message, m.Notice))
    assert notice.text.startswith("gpu0 is out of service") and "no luck" in notice.text


@pytest.mark.parametrize("broken", ["gpu0", "compilers"])
def test_with_no_worker_left_the_search_fails_and_the_next_tries_again(broken):
    world = World(0, broken=[broken])
    search(world, [("good", 1000)])
    world.run()
    assert "no luck" in world.ending("client").reason
    world.broken = []
    search(world, [("good", 1000)], client="next")
    world.run()
    assert world.ending("next").winner == 0


def test_a_load_that_stalls_is_named_and_not_tried_again():
    world, orders = World(0), []
    obey = world.obey

    def ignore_loads(name, process, order):
        if isinstance(order, m.Load):
            orders.append(order)
        else:
            obey(name, process, order)

    world.obey = ignore_loads
    search(world, [("good", 1000)])
    world.run()
    assert "making the arguments was not finished after 600 s" in world.ending("client").reason
    assert len(orders) == 1


@pytest.mark.parametrize(("memory_short", "workers"), [(False, 2), (True, 1)])
def test_there_is_a_standby_unless_memory_is_short(memory_short, workers):
    world = World(0, memory_short=memory_short)
    search(world, [("good", 1000)])
    world.run()
    assert world.starts.count(world.devices[0]) == workers


@pytest.mark.parametrize("seed", range(30))
def test_a_client_that_leaves_costs_the_other_nothing(seed):
    world, configs = random_world(seed)
    search(world, configs)
    search(world, configs, client="leaver")
    countdown = iter(range(seed * 5, -100_000, -1))
    world.run(lambda: next(countdown) == 0 and world.say("leaver", m.Goodbye()))
    assert_right(world, configs)


@pytest.mark.parametrize("seed", range(150))
def test_no_wrong_config_wins_and_no_right_one_is_outvoted_whichever_workers_ran_them(seed):
    world, configs = random_world(seed)
    odd = [world.chance.choice(["wrong", "wrong too", "flaky"]) for _ in range(world.chance.randint(1, 4))]
    configs += [(behaviour, 900 + n) for n, behaviour in enumerate(odd)] + [("good", 1400 + n) for n in range(9)]
    world.chance.shuffle(configs)
    search(world, configs)
    world.run(killer(world, kills=2))
    for (behaviour, _), outcome in zip(configs, world.outcomes("client"), strict=True):
        assert (outcome.status == "wrong_result") == (behaviour in odd)
    done = world.ending("client")
    assert configs[done.winner] == min((c for c in configs if VERDICTS.get(c[0]) == "ok"), key=lambda c: c[1])
    assert done.unverified_reason == ""


@pytest.mark.parametrize(
    ("right", "wrong", "wrong_too", "clear"),
    [(1, 1, 0, False), (2, 1, 0, True), (3, 2, 0, False), (4, 2, 0, True), (3, 1, 1, True), (2, 1, 1, False)],
)
def test_a_clear_majority_is_more_than_half_and_twice_the_next_group(right, wrong, wrong_too, clear):
    world, behaviours = World(0), ["good"] * right + ["wrong"] * wrong + ["wrong too"] * wrong_too
    search(world, [(behaviour, 1000 - n) for n, behaviour in enumerate(behaviours)])
    world.run()
    assert [outcome.status for outcome in world.outcomes("client")].count("ok") == (right if clear else len(behaviours))
    assert (world.ending("client").unverified_reason == "") == clear


def test_agreeing_workers_are_compared_through_one_config_each():
    world = World(0, devices=3)
    search(world, [("good", 1000 + n) for n in range(30)])
    world.run()
    assert [len(order.tasks) for _, order in world.runs if order.sampling is HEARING] == [3]


def test_a_store_of_format_1_opens_whole_and_its_timings_count_as_unchecked(tmp_path):
    with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as connection:
        connection.executescript((Path(__file__).parents[1] / "data" / "store_format_1.sql").read_text())
    configs = [("good", 1000), ("good", 1001), ("fault", 1002)]
    for checking, launched in ((None, set()), (MAJORITY, {0, 1})):
        world = World(0)
        world.search(
            "client", [job_of(*config) for config in configs], remembered(world.changes, tmp_path), checking=checking
        )
        world.run()
        assert_right(world, configs)
        assert {task.job for _, order in world.runs for task in order.tasks} == launched
