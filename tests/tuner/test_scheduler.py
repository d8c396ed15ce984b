"""Seeded properties of a private pool's scheduler, under any order of events."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from simulation import EXPECTED_STATUS, MAJORITY, SimulatedPool, job_of, jobs_of, stored_after
from tunepool.coordinator.search import SearchPhase
from tunepool.coordinator.vote import CHECK_ONCE
from tunepool.protocol import messages as m
from tunepool.protocol.types import Target
from tunepool.store.records import InFlight, StoredResults

H100 = Target(90, 232_448)


def random_configs(rng):
    times = rng.sample(range(1000, 1400), rng.randint(1, 25))
    return [(rng.choice(["good"] * 6 + list(EXPECTED_STATUS)), time_us) for time_us in times]


def good_configs(count, fastest=1000):
    return [("good", fastest + n) for n in range(count)]


def random_pool(seed):
    target = H100 if seed % 7 < 4 else None
    return SimulatedPool(seed, devices=1 + seed % 3, cores=1 + seed % 4, needs_contents=seed % 5 == 0, target=target)


def assert_right(pool, configs, client="client"):
    """Assert that each config has its expected status, and that the fastest sound one has won."""
    for (behaviour, _), status in zip(configs, pool.statuses(client), strict=True):
        never_raced = behaviour == "late fault" and status == "ok"
        assert status == EXPECTED_STATUS[behaviour] or never_raced
    sound = {job: time_us for job, (behaviour, time_us) in enumerate(configs) if EXPECTED_STATUS[behaviour] == "ok"}
    done = pool.ending(client)
    assert done.winner == min(sound, key=sound.get, default=None)
    assert done.artifacts is None or (sound and done.artifacts)


@pytest.mark.parametrize("seed", range(150))
def test_every_config_gets_its_status_and_the_fastest_sound_one_wins(seed):
    pool = random_pool(seed)
    configs = random_configs(pool.rng)
    others = random_configs(pool.rng)
    pool.search("client", jobs_of(configs))
    pool.search("other", jobs_of(others))
    pool.run(pool.killing_workers(2))
    assert_right(pool, configs)
    assert_right(pool, others, "other")


@pytest.mark.parametrize("seed", range(40))
def test_no_number_of_kills_from_outside_marks_a_good_config_bad(seed):
    pool = SimulatedPool(seed, devices=2)
    pool.search("client", jobs_of(good_configs(20)))
    pool.run(pool.killing_workers(1000))
    assert not pool.stored_faults()
    assert pool.ending("client")


@pytest.mark.parametrize("seed", range(40))
def test_a_second_search_launches_only_what_is_not_stored(seed, tmp_path):
    pool = random_pool(seed)
    configs = [*random_configs(pool.rng), ("good", 1400)]
    pool.search("client", jobs_of(configs))
    pool.run()
    assert len(pool.builds) == len(set(pool.builds))

    again = SimulatedPool(seed)
    again.search("client", jobs_of(configs), stored_after(pool.changes, tmp_path))
    again.run()
    assert_right(again, configs)
    raisers = {job for job, (behaviour, _) in enumerate(configs) if behaviour == "raise"}
    assert again.launched_jobs() == raisers
    assert again.ending("client").cache_hit == (not raisers)


def test_a_search_without_a_winner_stores_no_failure_at_launch(tmp_path):
    pool = SimulatedPool(0)
    pool.search("client", jobs_of([("late fault", 1000), ("fault", 1001), ("spin", 1002), ("bad source", 1003)]))
    pool.run()
    records = stored_after(pool.changes, tmp_path).records.values()
    assert {record.outcome.status for record in records} == {"ok", "compile_error"}


def test_a_failure_at_launch_is_stored_for_that_launch_alone(tmp_path):
    pool = SimulatedPool(0)
    crasher = job_of("fault", 1001)
    pool.search("client", [job_of("good", 1000), crasher])
    pool.run()
    stored = stored_after(pool.changes, tmp_path)
    assert stored.record_for(crasher.id, crasher.launch).outcome.status == "crashed"
    assert stored.record_for(crasher.id, "other shapes") is None


def test_configs_that_only_crash_together_are_timed_apart_and_not_blamed():
    pool = SimulatedPool(0)
    pool.search("client", jobs_of([("segfault among others", 1001), ("good", 1002), ("good", 1000)]))
    pool.run()
    assert pool.statuses("client") == ["ok"] * 3
    assert pool.ending("client").winner == 2
    assert sum(len(order.tasks) > 1 for order in pool.runs) == 3


def test_a_config_seen_to_fault_only_among_others_neither_wins_nor_is_stored_as_bad(tmp_path):
    pool = SimulatedPool(0)
    pool.search("client", jobs_of([("fault among others", 1000), ("good", 1001)]))
    pool.run()
    assert pool.statuses("client") == ["error", "ok"]
    records = stored_after(pool.changes, tmp_path).records.values()
    assert not any(record.outcome.status.is_config_fault for record in records)


def test_a_device_whose_workers_cannot_start_is_taken_out_of_service_and_its_work_moves():
    pool = SimulatedPool(0, devices=2, broken=["gpu0"])
    configs = good_configs(20)
    pool.search("client", jobs_of(configs))
    pool.run()
    assert_right(pool, configs)
    assert pool.starts.count(pool.devices[0]) == 3
    (notice,) = pool.received("client", m.Notice)
    assert notice.text.startswith("gpu0 is out of service")
    assert "no luck" in notice.text


@pytest.mark.parametrize("broken", ["gpu0", "compilers"])
def test_with_no_worker_left_the_search_fails_and_the_next_tries_again(broken):
    pool = SimulatedPool(0, broken=[broken])
    pool.search("client", [job_of("good", 1000)])
    pool.run()
    assert "no luck" in pool.ending("client").reason

    pool.broken = []
    pool.search("next", [job_of("good", 1000)])
    pool.run()
    assert pool.ending("next").winner == 0


def test_a_load_that_stalls_is_named_and_not_tried_again():
    pool = SimulatedPool(0)
    unanswered = []
    pool.load = lambda name, process, order: unanswered.append(order)
    pool.search("client", [job_of("good", 1000)])
    pool.run()
    assert "making the arguments was not finished after 600 s" in pool.ending("client").reason
    assert len(unanswered) == 1


@pytest.mark.parametrize(("memory_short", "workers"), [(False, 2), (True, 1)])
def test_there_is_a_standby_unless_memory_is_short(memory_short, workers):
    pool = SimulatedPool(0, memory_short=memory_short)
    pool.search("client", [job_of("good", 1000)])
    pool.run()
    assert pool.starts.count(pool.devices[0]) == workers


@pytest.mark.parametrize("seed", range(30))
def test_a_client_that_leaves_costs_the_other_nothing(seed):
    pool = random_pool(seed)
    configs = random_configs(pool.rng)
    pool.search("client", jobs_of(configs))
    pool.search("leaver", jobs_of(configs))
    pool.run(pool.leaving_after(seed * 5, "leaver"))
    assert_right(pool, configs)


def test_a_search_goes_through_its_phases_in_order():
    pool = SimulatedPool(0)
    jobs = jobs_of(good_configs(3))
    stored = StoredResults(in_flight={jobs[0].id: InFlight(jobs[0].label, 1)})
    pool.search("client", jobs, stored, steered=True, finish=False)
    search = pool.scheduler.searches["client"]
    phases = [search.phase]

    def note_phase_and_finish_after_the_suspect():
        if search.phase is not phases[-1]:
            phases.append(search.phase)
            if search.phase is SearchPhase.ADDING:
                pool.scheduler.handle("client", m.FinishSearch("client"), pool.now)

    pool.run(note_phase_and_finish_after_the_suspect)
    names = [phase.name for phase in phases]
    assert names == ["ADDING", "RUNNING_SUSPECT", "ADDING", "SCREENING", "RACING", "DONE", "CLOSED"]
    assert not search.open_batches


@pytest.mark.parametrize("seed", range(150))
def test_no_wrong_config_wins_and_no_right_one_is_outvoted_whichever_workers_ran_them(seed):
    pool = random_pool(seed)
    configs = random_configs(pool.rng)
    wrong = [pool.rng.choice(["wrong", "wrong too", "flaky"]) for _ in range(pool.rng.randint(1, 4))]
    configs += [(behaviour, 900 + n) for n, behaviour in enumerate(wrong)]
    configs += good_configs(9, fastest=1400)
    pool.rng.shuffle(configs)
    pool.search("client", jobs_of(configs))
    pool.run(pool.killing_workers(2))
    for (behaviour, _), status in zip(configs, pool.statuses("client"), strict=True):
        assert (status == "wrong_result") == (behaviour in wrong)
    sound = [(behaviour, time_us) for behaviour, time_us in configs if EXPECTED_STATUS.get(behaviour) == "ok"]
    done = pool.ending("client")
    assert configs[done.winner] == min(sound, key=lambda config: config[1])
    assert done.unverified_reason == ""


@pytest.mark.parametrize(
    ("right", "wrong", "wrong_too", "clear"),
    [(1, 1, 0, False), (2, 1, 0, True), (3, 2, 0, False), (4, 2, 0, True), (3, 1, 1, True), (2, 1, 1, False)],
)
def test_a_clear_majority_is_more_than_half_and_twice_the_next_group(right, wrong, wrong_too, clear):
    pool = SimulatedPool(0)
    behaviours = ["good"] * right + ["wrong"] * wrong + ["wrong too"] * wrong_too
    pool.search("client", [job_of(behaviour, 1000 - n) for n, behaviour in enumerate(behaviours)])
    pool.run()
    assert pool.statuses("client").count("ok") == (right if clear else len(behaviours))
    assert (pool.ending("client").unverified_reason == "") == clear


def test_agreeing_workers_are_compared_through_one_config_each():
    pool = SimulatedPool(0, devices=3)
    pool.search("client", jobs_of(good_configs(30)))
    pool.run()
    assert [len(order.tasks) for order in pool.runs if order.sampling is CHECK_ONCE] == [3]


@pytest.mark.parametrize(("checking", "launched"), [(None, set()), (MAJORITY, {0, 1})], ids=["unchecked", "checked"])
def test_a_store_of_format_1_opens_whole_and_its_timings_count_as_unchecked(tmp_path, checking, launched):
    script = Path(__file__).parents[1] / "data" / "store_format_1.sql"
    with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as connection:
        connection.executescript(script.read_text())
    configs = [("good", 1000), ("good", 1001), ("fault", 1002)]
    pool = SimulatedPool(0)
    pool.search("client", jobs_of(configs), stored_after([], tmp_path), checking=checking)
    pool.run()
    assert_right(pool, configs)
    assert pool.launched_jobs() == launched


@pytest.mark.parametrize(("target", "started"), [(H100, 3), (None, 0)])
def test_a_few_compile_workers_start_before_a_gpus_first_job_has_come(target, started):
    pool = SimulatedPool(seed=0, cores=8, target=target)
    pool.deliver(("from", "node"))
    for client in ("client", "other"):
        pool.search(client, jobs=[], finish=False)
    effects = pool.scheduler.step(pool.now, pool.now)
    starts = [each.message for each in effects if isinstance(getattr(each, "message", None), m.StartWorker)]
    assert [start.device for start in starts].count(None) == started
