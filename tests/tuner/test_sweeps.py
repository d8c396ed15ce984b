"""Seeded properties of what the coordinator does for sweeps, under any order of events."""

from dataclasses import replace

import pytest

from simulation import VERDICTS, PoolDown, World, job_of
from tunepool.coordinator.race import FULL
from tunepool.protocol import messages as m
from tunepool.protocol.types import Outcome, Status, TimingMode
from tunepool.store.records import InFlight, SaveInFlight, StoredResults

NOTHING = StoredResults()


class Cramped(World):
    """A worker has room for the inputs of `room` searches, and a launch needs as much again as `launch_needs`."""

    def __init__(self, seed, room, launch_needs):
        super().__init__(seed, devices=1 + seed % 2)
        self.room, self.launch_needs = room, launch_needs

    def obey(self, name, process, order):
        full = Outcome(Status.OUT_OF_MEMORY, "out of memory")
        if isinstance(order, m.Load) and len(process.loaded) >= self.room:
            self.say(name, m.Failed(full))
        elif isinstance(order, m.Run) and len(process.loaded) + self.launch_needs > self.room:
            self.say(name, m.Failed(full, order.tasks[0].job))
        else:
            super().obey(name, process, order)


def sweep(world, cases, configs, **fields):
    for case in range(cases):
        world.search(f"case {case}", [job_of(*each) for each in configs], NOTHING, owner="sweeper", sweep="s", **fields)


def some_configs(chance, behaviours=("good",) * 6 + ("lazy", "fault", "bad source")):
    return [("good", 2000), *((chance.choice(behaviours), t) for t in chance.sample(range(1000, 1400), 12))]


@pytest.mark.parametrize("seed", range(40))
def test_cases_that_do_not_fit_a_device_together_take_turns_and_no_config_is_blamed(seed):
    world = Cramped(seed, room=2 + seed % 3, launch_needs=seed % 2)
    sweep(world, 6, configs := some_configs(world.chance))
    world.run()
    for case in range(6):
        assert [each.status for each in world.outcomes(f"case {case}")] == [VERDICTS[kind] for kind, _ in configs]
    assert len(world.builds) == len(set(world.builds))


def test_what_does_not_fit_alone_fails():
    sweep(world := Cramped(0, room=3, launch_needs=3), 3, [("good", 1)])
    world.run()
    assert [world.outcomes(f"case {case}")[0].status for case in range(3)] == ["out_of_memory"] * 3
    sweep(world := Cramped(0, room=0, launch_needs=0), 3, [("good", 1)])
    world.run()
    assert all("cannot load the inputs: out of memory" in world.ending(f"case {case}").reason for case in range(3))


@pytest.mark.parametrize("seed", range(20))
def test_a_timeline_has_every_compile_trial_and_restart_once(seed):
    world = World(seed, devices=1 + seed % 3)
    sweep(world, 3, configs := some_configs(world.chance))
    world.run()
    heard = [each for messages in world.heard.values() for each in messages if isinstance(each, m.Timeline)]
    doings = [activity.kind for each in heard for activity in each.activities]
    kinds = [kind for kind, _ in configs]
    assert doings.count("compile") == len(world.builds)
    assert doings.count("trial") == 3 * (len(kinds) - kinds.count("bad source"))
    assert doings.count("restart") == 3 * kinds.count("fault")


def test_a_case_that_comes_late_finds_the_artifacts_of_one_that_has_ended():
    world = World(0)
    world.search("late", [], NOTHING, owner="sweeper", sweep="s", finish=False)
    sweep(world, 1, [("good", 1), ("bad source", 2)])

    def add_once_alone():
        if list(world.coordinator.searches) == ["late"] and not added:
            added.append(world.say("late", m.AddJobs("late", (job_of("good", 1), job_of("bad source", 2)))))
            world.say("late", m.FinishSearch("late"))

    added = []
    world.run(add_once_alone)
    assert [each.status for each in world.outcomes("late")] == ["ok", "compile_error"]
    assert len(world.builds) == 2


@pytest.mark.parametrize("seed", range(40))
def test_an_impatient_end_drops_what_waits_but_never_the_baseline_or_the_only_hope(seed):
    world = World(seed, devices=1 + seed % 2, cores=4)
    jobs = [job_of("slow compiler", 1), *(job_of("good", 100 + n) for n in range(10))]
    jobs.append(replace(job_of("lazy", 500), is_baseline=True))
    world.search("client", jobs, NOTHING, finish=False, steered=True)
    after, said = seed % 5, []

    def finish():
        if sum(isinstance(each, m.TrialDone) for each in world.heard["client"]) >= after and not said:
            said.append(world.say("client", m.FinishSearch("client", drop_pending=True)))

    world.run(finish)
    done = {each.job: each.outcome for each in world.heard["client"] if isinstance(each, m.TrialDone)}
    assert done[11].status == "ok"
    assert 0 not in done or not after
    assert world.ending("client").winner == min(job for job in done if job)
    staffing = [each.workers for each in world.heard["client"] if isinstance(each, m.WorkerCount)]
    assert staffing[-1] == 4 + len(world.devices)


@pytest.mark.parametrize("seed", range(30))
def test_a_steered_searchs_suspects_run_alone_before_all_are_added(seed):
    world = World(seed, devices=2, cores=3)
    jobs = [job_of(*config) for config in some_configs(world.chance)]
    suspects = {job.id: InFlight(job.label, 1) for job in world.chance.sample(jobs, 3)}
    world.search("client", jobs, StoredResults(in_flight=suspects), finish=False, steered=True)
    said = []

    def finish_once_all_are_in():
        running = [worker.work for worker in world.coordinator.roster.workers.values()]
        running = [jobs[work.batch.jobs[0]].id for work in running if getattr(work, "batch", None)]
        assert said or len(running) == 1 or suspects.keys().isdisjoint(running)
        if len({each.job for each in world.heard["client"] if isinstance(each, m.TrialDone)}) == 13 and not said:
            said.append(world.say("client", m.FinishSearch("client", drop_pending=True)))

    world.run(finish_once_all_are_in)
    assert world.ending("client").winner is not None


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_the_baseline_is_timed_beside_the_winner(seed, thorough):
    world = World(seed, devices=1 + seed % 3)
    jobs = [replace(job_of("good", 3000), is_baseline=True), *(job_of("good", 1000 + seed * n) for n in range(1, 15))]
    world.search("client", jobs, NOTHING, timing=TimingMode.FULL if thorough else TimingMode.RACE)
    world.run()
    last = [order for _, order in world.runs if order.sampling.samples][-1]
    assert {0, world.ending("client").winner} <= {task.job for task in last.tasks}
    assert len(last.tasks) <= 8
    assert all(len(each.samples) == FULL.samples for each in world.outcomes("client")) == thorough


@pytest.mark.parametrize("seed", range(10))
def test_wrong_configs_that_a_strategy_has_gathered_do_not_outvote_the_first_ones(seed):
    world = World(seed, devices=1 + seed % 3)
    kinds = ["good"] * 13 + ["wrong"] * 60
    jobs = [replace(job_of(kind, 1000 - n), votes=n < 16) for n, kind in enumerate(kinds)]
    world.search("client", jobs, NOTHING)
    world.run()
    assert [each.status for each in world.outcomes("client")] == ["ok"] * 13 + ["wrong_result"] * 60
    assert (world.ending("client").winner, world.ending("client").unverified_reason) == (12, "")


def test_a_vote_without_enough_voters_verifies_nothing():
    world = World(0)
    world.search("client", [replace(job_of("good", 100 + n), votes=n < 2) for n in range(9)], NOTHING)
    world.run()
    assert "too few of the configs that were drawn at random ran" in world.ending("client").unverified_reason


@pytest.mark.parametrize("seed", range(40))
def test_a_config_that_takes_the_host_down_costs_no_other_case_a_config(seed):
    poisons = [["host killer"], [], ["host killer in compiling" if seed % 2 else "host killer"]]
    suspects = [{} for _ in poisons]
    for attempt in range(30):
        world = World(seed * 100 + attempt, devices=2 + seed % 2)
        for case, extra in enumerate(poisons):
            jobs = [job_of(kind, 100 + n) for n, kind in enumerate(["good", "good", *extra, "good"])]
            world.search(
                f"case {case}", jobs, StoredResults(in_flight=dict(suspects[case])), owner="sweeper", sweep="s"
            )
        try:
            world.run()
            break
        except PoolDown:
            for search, change in zip(world.searches_of_changes, world.changes, strict=True):
                if isinstance(change, SaveInFlight):
                    suspects[int(search[-1])][change.trial] = change.in_flight
    for case, extra in enumerate(poisons):
        assert [each.status for each in world.outcomes(f"case {case}")] == ["ok", "ok", *["error"] * len(extra), "ok"]


def test_only_a_compile_that_takes_far_longer_than_the_others_is_called_a_straggler():
    world = World(0, cores=4)
    jobs = [job_of("slow compiler", 1), *(job_of(kind, n) for kind in ("good", "lazy") for n in range(3))]
    world.search("client", [*jobs, job_of("spin", 1)], NOTHING, steered=True)
    world.run()
    assert [each.job for each in world.heard["client"] if isinstance(each, m.Straggling)] == [0]
