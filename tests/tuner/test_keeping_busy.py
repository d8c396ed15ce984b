"""What spares a device its waits: orders sent ahead, trails of kernels, and a second standby."""

from dataclasses import replace

import pytest

from simulation import World, compile_of, job_of
from tunepool.protocol import messages as m
from tunepool.store.records import StoredResults

SOUND = [job_of("good", 1000 + n) for n in range(12)]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("behaviour", ["segfault", "fault", "spin"])
def test_a_death_with_an_order_sent_ahead_is_blamed_on_the_one_that_was_running(seed, behaviour):
    world, most_in_flight = World(seed, cores=4), 0
    jobs = [*SOUND[:6], job_of(behaviour, 2000), *SOUND[6:]]
    world.search("client", jobs, StoredResults())

    def meddle():
        nonlocal most_in_flight
        in_flight = (1 + (each.next_work is not None) for each in world.coordinator.roster.workers.values())
        most_in_flight = max(most_in_flight, *in_flight, 0)

    world.run(meddle)
    assert most_in_flight == 2
    assert [n for n, outcome in enumerate(world.outcomes("client")) if outcome.status != "ok"] == [6]


def kernels_asked_for(**second):
    """How often the second of two cases has to stop for a kernel that the first has met."""
    world, jobs = World(0), [job_of("lazy", 1000 + n) for n in range(5)]
    world.search("first", jobs, StoredResults(), owner="owner", sweep="sweep", finish=False)
    asked, say = [], world.say

    def meddle():
        if not asked and sum(isinstance(each, m.TrialDone) for each in world.heard["first"]) == len(jobs):
            asked.append(0)
            world.search("second", jobs, StoredResults(), **second)
            world.say("first", m.FinishSearch("first"))

    def noting(peer, message):
        if isinstance(message, m.CompileWanted) and asked:
            asked[0] += 1
        say(peer, message)

    world.say = noting
    world.run(meddle)
    assert world.ending("second").winner == 0
    assert len(world.ending("second").artifacts) == 2
    return asked[0]


def test_only_a_case_of_the_same_sweep_is_sent_the_kernels_that_another_has_met():
    assert kernels_asked_for(owner="owner", sweep="sweep") == 0
    assert kernels_asked_for(owner="owner", sweep="another") == 5
    assert kernels_asked_for(owner="another", sweep="sweep") == 5


@pytest.mark.parametrize("seed", range(5))
def test_a_job_that_is_begun_has_its_next_kernel_compiled_before_the_backlog(seed):
    backlog = [job_of("good", 2000 + n) for n in range(100)]
    backlog = [replace(job, compiles=(*job.compiles, compile_of("good", job.id))) for job in backlog]
    world = World(seed, cores=1)
    world.search("client", [], StoredResults(), finish=False)
    world.say("client", m.AddJobs("client", (job_of("lazy", 1000), *backlog)))
    world.say("client", m.FinishSearch("client"))
    world.run()
    assert world.builds.index("good for 1000") < 20 < len(world.builds)


@pytest.mark.parametrize(("faults", "workers"), [(0, 2), (8, 3)])
def test_frequent_faults_bring_a_second_standby(faults, workers):
    most = 0
    for seed in range(10):
        world = World(seed)
        world.search("client", [*(job_of("segfault", n) for n in range(faults)), *SOUND], StoredResults())

        def meddle(world=world):
            nonlocal most
            most = max(most, sum(each.device is not None for each in world.processes.values()))

        world.run(meddle)
        (crew,) = world.coordinator.roster.devices.values()
        assert crew.capacity == 2
    assert most == workers
