"""Seeded properties of what the scheduler does for sweeps and for steered searches, under any order of events."""

from dataclasses import replace

import pytest

from simulation import EXPECTED_STATUS, PoolDown, SimulatedPool, compile_of, job_of, jobs_of
from tunepool.coordinator.race import FULL
from tunepool.coordinator.workers import RunWork
from tunepool.protocol import messages as m
from tunepool.protocol.types import Outcome, Status, TimingMode
from tunepool.store.records import InFlight, SaveInFlight, StoredResults


class PoolShortOfMemory(SimulatedPool):
    """A worker here has room for the inputs of `room` searches, and a launch takes as much as `launch_needs` more."""

    def __init__(self, seed, room, launch_needs):
        super().__init__(seed, devices=1 + seed % 2)
        self.room = room
        self.launch_needs = launch_needs

    def obey(self, name, process, order):
        full = Outcome(Status.OUT_OF_MEMORY, "out of memory")
        if isinstance(order, m.Load) and len(process.loaded) >= self.room:
            self.send(name, m.Failed(full))
        elif isinstance(order, m.Run) and len(process.loaded) + self.launch_needs > self.room:
            self.send(name, m.Failed(full, order.tasks[0].job))
        else:
            super().obey(name, process, order)


def open_sweep(pool, cases, configs):
    """Open a sweep with so many cases, and return their names."""
    names = [f"case {case}" for case in range(cases)]
    for name in names:
        pool.search(name, jobs_of(configs), owner="sweeper", sweep="s")
    return names


def some_configs(rng):
    behaviours = ["good"] * 6 + ["lazy", "fault", "bad source"]
    times = rng.sample(range(1000, 1400), 12)
    return [("good", 2000)] + [(rng.choice(behaviours), time_us) for time_us in times]


@pytest.mark.parametrize("seed", range(40))
def test_cases_that_do_not_fit_a_device_together_take_turns_and_no_config_is_blamed(seed):
    pool = PoolShortOfMemory(seed, room=2 + seed % 3, launch_needs=seed % 2)
    configs = some_configs(pool.rng)
    cases = open_sweep(pool, 6, configs)
    pool.run()
    for case in cases:
        assert pool.statuses(case) == [EXPECTED_STATUS[behaviour] for behaviour, _ in configs]
    assert len(pool.builds) == len(set(pool.builds))


def test_a_launch_that_does_not_fit_alone_fails_its_config():
    pool = PoolShortOfMemory(0, room=3, launch_needs=3)
    cases = open_sweep(pool, 3, [("good", 1)])
    pool.run()
    for case in cases:
        assert pool.statuses(case) == ["out_of_memory"]


def test_inputs_that_do_not_fit_alone_fail_their_search():
    pool = PoolShortOfMemory(0, room=0, launch_needs=0)
    cases = open_sweep(pool, 3, [("good", 1)])
    pool.run()
    for case in cases:
        assert "cannot load the inputs: out of memory" in pool.ending(case).reason


@pytest.mark.parametrize("seed", range(20))
def test_a_timeline_has_every_compile_trial_and_restart_once(seed):
    pool = SimulatedPool(seed, devices=1 + seed % 3)
    configs = some_configs(pool.rng)
    cases = open_sweep(pool, 3, configs)
    pool.run()
    timelines = [timeline for case in cases for timeline in pool.received(case, m.Timeline)]
    kinds = [activity.kind for timeline in timelines for activity in timeline.activities]
    behaviours = [behaviour for behaviour, _ in configs]
    assert kinds.count("compile") == len(pool.builds)
    assert kinds.count("trial") == 3 * (len(behaviours) - behaviours.count("bad source"))
    assert kinds.count("restart") == 3 * behaviours.count("fault")


def test_a_case_that_comes_late_finds_the_artifacts_of_one_that_has_ended():
    pool = SimulatedPool(0)
    configs = [("good", 1), ("bad source", 2)]
    pool.search("late", [], owner="sweeper", sweep="s", finish=False)
    open_sweep(pool, 1, configs)
    added = False

    def add_once_alone():
        nonlocal added
        if not added and list(pool.scheduler.searches) == ["late"]:
            added = True
            pool.send("late", m.AddJobs("late", tuple(jobs_of(configs))))
            pool.send("late", m.FinishSearch("late"))

    pool.run(add_once_alone)
    assert pool.statuses("late") == ["ok", "compile_error"]
    assert len(pool.builds) == 2


@pytest.mark.parametrize("seed", range(40))
def test_drop_pending_drops_what_waits_but_never_the_baseline_and_nothing_before_a_config_has_passed(seed):
    pool = SimulatedPool(seed, devices=1 + seed % 2, cores=4)
    jobs = [job_of("slow compiler", 1)]
    jobs += [job_of("good", 100 + n) for n in range(10)]
    jobs += [replace(job_of("lazy", 500), is_baseline=True)]
    pool.search("client", jobs, finish=False, steered=True)
    results_awaited = seed % 5
    finished = False

    def finish_after_some_results():
        nonlocal finished
        if not finished and len(pool.received("client", m.TrialDone)) >= results_awaited:
            finished = True
            pool.send("client", m.FinishSearch("client", drop_pending=True))

    pool.run(finish_after_some_results)
    outcomes = pool.outcomes_by_job("client")
    assert outcomes[11].status == "ok"
    if results_awaited:
        assert 0 not in outcomes
    assert pool.ending("client").winner == min(outcomes.keys() - {0})


@pytest.mark.parametrize("devices", [1, 2])
def test_a_steered_search_is_told_how_many_workers_it_can_have(devices):
    pool = SimulatedPool(0, devices=devices, cores=4)
    pool.search("client", [job_of("good", 100)], steered=True)
    pool.run()
    assert pool.received("client", m.WorkerCount)[-1].workers == 4 + devices


@pytest.mark.parametrize("seed", range(30))
def test_a_steered_searchs_suspects_run_alone_before_all_are_added(seed):
    pool = SimulatedPool(seed, devices=2, cores=3)
    jobs = jobs_of(some_configs(pool.rng))
    suspects = {job.id: InFlight(job.label, 1) for job in pool.rng.sample(jobs, 3)}
    pool.search("client", jobs, StoredResults(in_flight=suspects), finish=False, steered=True)
    finished = False

    def check_and_finish_once_all_have_run():
        nonlocal finished
        if finished:
            return
        workers = pool.scheduler.registry.workers.values()
        running = [jobs[worker.work.batch.jobs[0]].id for worker in workers if isinstance(worker.work, RunWork)]
        assert len(running) == 1 or suspects.keys().isdisjoint(running)
        if len(pool.outcomes_by_job("client")) == len(jobs):
            finished = True
            pool.send("client", m.FinishSearch("client", drop_pending=True))

    pool.run(check_and_finish_once_all_have_run)
    assert pool.ending("client").winner is not None


@pytest.mark.parametrize("timing", [TimingMode.RACE, TimingMode.FULL])
@pytest.mark.parametrize("seed", range(10))
def test_the_baseline_is_timed_beside_the_winner(seed, timing):
    pool = SimulatedPool(seed, devices=1 + seed % 3)
    baseline = replace(job_of("good", 3000), is_baseline=True)
    others = [job_of("good", 1000 + seed * n) for n in range(1, 15)]
    pool.search("client", [baseline, *others], timing=timing)
    pool.run()
    final = [order for order in pool.runs if order.sampling.samples][-1]
    assert {0, pool.ending("client").winner} <= {task.job for task in final.tasks}
    assert len(final.tasks) <= 8
    all_have_full_samples = all(len(outcome.samples) == FULL.samples for outcome in pool.outcomes("client"))
    assert all_have_full_samples == (timing is TimingMode.FULL)


@pytest.mark.parametrize("seed", range(10))
def test_wrong_configs_that_a_strategy_has_gathered_do_not_outvote_the_first_ones(seed):
    pool = SimulatedPool(seed, devices=1 + seed % 3)
    behaviours = ["good"] * 13 + ["wrong"] * 60
    jobs = [replace(job_of(behaviour, 1000 - n), votes=n < 16) for n, behaviour in enumerate(behaviours)]
    pool.search("client", jobs)
    pool.run()
    assert pool.statuses("client") == ["ok"] * 13 + ["wrong_result"] * 60
    assert pool.ending("client").winner == 12
    assert pool.ending("client").unverified_reason == ""


def test_a_vote_without_enough_voters_verifies_nothing():
    pool = SimulatedPool(0)
    pool.search("client", [replace(job_of("good", 100 + n), votes=n < 2) for n in range(9)])
    pool.run()
    assert "too few of the configs that were drawn at random ran" in pool.ending("client").unverified_reason


@pytest.mark.parametrize("seed", range(40))
def test_a_config_that_takes_the_host_down_costs_no_other_case_a_config(seed):
    second_killer = "host killer in compiling" if seed % 2 else "host killer"
    cases = {
        "case 0": ["good", "good", "host killer", "good"],
        "case 1": ["good", "good", "good"],
        "case 2": ["good", "good", second_killer, "good"],
    }
    in_flight = {case: {} for case in cases}
    for attempt in range(30):
        pool = SimulatedPool(seed * 100 + attempt, devices=2 + seed % 2)
        for case, behaviours in cases.items():
            jobs = [job_of(behaviour, 100 + n) for n, behaviour in enumerate(behaviours)]
            pool.search(case, jobs, StoredResults(in_flight=dict(in_flight[case])), owner="sweeper", sweep="s")
        try:
            pool.run()
            break
        except PoolDown:
            for case, change in zip(pool.searches_of_changes, pool.changes, strict=True):
                if isinstance(change, SaveInFlight):
                    in_flight[case][change.trial] = change.in_flight
    for case, behaviours in cases.items():
        assert pool.statuses(case) == ["ok" if behaviour == "good" else "error" for behaviour in behaviours]


def test_only_a_compile_that_takes_far_longer_than_the_others_is_called_a_straggler():
    pool = SimulatedPool(0, cores=4)
    quick = [job_of(behaviour, n) for behaviour in ("good", "lazy") for n in range(3)]
    pool.search("client", [job_of("slow compiler", 1), *quick, job_of("spin", 1)], steered=True)
    pool.run()
    assert [message.job for message in pool.received("client", m.Straggling)] == [0]


@pytest.mark.parametrize("seed", range(20))
def test_a_reference_is_timed_but_the_fastest_other_job_that_passes_every_check_wins(seed):
    pool = SimulatedPool(seed, devices=1 + seed % 2)
    reference = replace(job_of("overruns x", 100), is_reference=True, is_baseline=True)
    pool.search("client", [reference, *jobs_of([("overruns y", 150), ("good", 200), ("good", 300), ("good", 400)])])
    pool.run()
    assert pool.statuses("client") == ["ok", "out_of_bounds", "ok", "ok", "ok"]
    assert pool.ending("client").winner == 2


def test_a_reference_wins_if_no_other_job_passes():
    pool = SimulatedPool(0)
    pool.search("client", [replace(job_of("good", 100), is_reference=True), job_of("fault", 50)])
    pool.run()
    assert (pool.ending("client").winner, pool.ending("client").unverified_reason) == (0, "")


@pytest.mark.parametrize("seed", range(20))
def test_compiles_ahead_give_way_to_those_that_a_trial_waits_for(seed):
    pool = SimulatedPool(seed, cores=1)
    shared, own = jobs_of([("good", 100), ("good", 101)])
    unneeded = [replace(job_of("good", n), compiles=(compile_of("good", -n),)) for n in range(1, 20)]
    pool.search("ahead", [*unneeded, shared], timing=TimingMode.COMPILE_ONLY, checking=None, owner="program")
    built_before = None

    def search_once_all_are_queued():
        nonlocal built_before
        if built_before is None and pool.builds and not pool.links["from", "ahead"]:
            pool.search("real", [shared, own], owner="program")
            while pool.links["from", "real"]:
                pool.deliver(("from", "real"))
            built_before = len(pool.builds)

    pool.run(search_once_all_are_queued)
    assert len(pool.builds) == len(set(pool.builds)) == 21
    # One more may have been on its way to the worker.
    assert {shared.compiles[0].id, own.compiles[0].id} <= set(pool.builds[: built_before + 3])
