"""The things that keep a device from waiting: orders sent ahead, known kernels, and a second standby."""

from dataclasses import replace

import pytest

from simulation import SimulatedPool, compile_of, job_of
from tunepool.protocol import messages as m

SOUND = [job_of("good", 1000 + n) for n in range(12)]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("behaviour", ["segfault", "fault", "spin"])
def test_a_failure_with_an_order_sent_ahead_is_blamed_on_the_order_that_was_running(seed, behaviour):
    pool = SimulatedPool(seed, cores=4)
    pool.search("client", [*SOUND[:6], job_of(behaviour, 2000), *SOUND[6:]])
    sent_ahead = []

    def note_orders_sent_ahead():
        sent_ahead.extend(worker.next_work for worker in pool.scheduler.registry.workers.values() if worker.next_work)

    pool.run(note_orders_sent_ahead)
    assert sent_ahead
    assert [job for job, status in enumerate(pool.statuses("client")) if status != "ok"] == [6]


@pytest.mark.parametrize(
    ("owner", "sweep", "stops"), [("owner", "sweep", 0), ("owner", "another", 5), ("another", "sweep", 5)]
)
def test_only_a_case_of_the_same_sweep_is_sent_the_kernels_that_another_has_met(owner, sweep, stops):
    pool = SimulatedPool(0)
    jobs = [job_of("lazy", 1000 + n) for n in range(5)]
    pool.search("first", jobs, owner="owner", sweep="sweep", finish=False)
    send = pool.send
    second_is_open = False
    kernels_wanted = []

    def open_the_second_once_the_first_has_run():
        nonlocal second_is_open
        if not second_is_open and len(pool.received("first", m.TrialDone)) == len(jobs):
            second_is_open = True
            pool.search("second", jobs, owner=owner, sweep=sweep)
            pool.send("first", m.FinishSearch("first"))

    def note_and_send(peer, message):
        if second_is_open and isinstance(message, m.CompileWanted):
            kernels_wanted.append(message)
        send(peer, message)

    pool.send = note_and_send
    pool.run(open_the_second_once_the_first_has_run)
    assert pool.ending("second").winner == 0
    assert len(pool.ending("second").artifacts) == 2
    assert len(kernels_wanted) == stops


@pytest.mark.parametrize("seed", range(5))
def test_a_job_that_is_begun_has_its_next_kernel_compiled_before_the_backlog(seed):
    backlog = [job_of("good", 2000 + n) for n in range(100)]
    backlog = [replace(job, compiles=(*job.compiles, compile_of("good", job.id))) for job in backlog]
    pool = SimulatedPool(seed, cores=1)
    pool.search("client", [], finish=False)
    pool.send("client", m.AddJobs("client", (job_of("lazy", 1000), *backlog)))
    pool.send("client", m.FinishSearch("client"))
    pool.run()
    assert pool.builds.index("good for 1000") < 20 < len(pool.builds)


@pytest.mark.parametrize(("sweep", "order"), [("sweep", "qqssssssqqqq"), ("", "qqqqqqssssss")])
def test_of_a_sweeps_searches_the_one_with_the_longest_compiles_goes_first(sweep, order):
    pool = SimulatedPool(0, cores=1)
    build = pool.build

    def take_time(name, process, request):
        pool.now += 2 if request.compile.id.endswith("slow") else 0.1
        pool.perform(pool.scheduler.step(pool.now, pool.now))
        build(name, process, request)

    pool.build = take_time
    for kind in ("quick", "slow"):
        jobs = [replace(job, compiles=(compile_of("bad source", f"{job.id} {kind}"),)) for job in SOUND[:6]]
        pool.search(kind, [], owner="owner", sweep=sweep, finish=False)
        pool.to_scheduler(kind, m.AddJobs(kind, tuple(jobs)))
        pool.send(kind, m.FinishSearch(kind))
    pool.run()
    assert "".join(compiled.split()[-1][0] for compiled in pool.builds) == order


def most_device_workers(seed, faults):
    """Run a search with so many faults, and return the most workers that its device has had at once."""
    pool = SimulatedPool(seed)
    pool.search("client", [job_of("segfault", n) for n in range(faults)] + SOUND)
    counts = []
    pool.run(lambda: counts.append(sum(process.device is not None for process in pool.processes.values())))
    (group,) = pool.scheduler.registry.devices.values()
    assert group.capacity == 2, "the second standby has outlasted the search"
    return max(counts)


@pytest.mark.parametrize(("faults", "workers"), [(0, 2), (8, 3)])
def test_frequent_faults_bring_a_second_standby(faults, workers):
    assert max(most_device_workers(seed, faults) for seed in range(10)) == workers
