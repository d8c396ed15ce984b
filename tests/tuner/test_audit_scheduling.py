"""The coordinator blames exactly the bad jobs of an audit, in any order of events."""

import random

import pytest

from simulation import SimulatedPool, jobs_of
from tunepool.audit.findings import judge
from tunepool.protocol import messages as m
from tunepool.protocol.types import TimingMode

CAUSES = {
    "good": "passed",
    "needs alignment": "passed",
    "overruns x": "out_of_bounds",
    "overruns y": "out_of_bounds",
    "unmovable": "crashed",
    "wrong": "wrong_result",
    "flaky": "varies",
    "segfault": "crashed",
    "fault": "crashed",
    "spin": "timeout",
    "bad source": "compile_error",
    "bad compiler": "compile_crash",
    "slow compiler": "compile_timeout",
}


def audit(behaviours, seed=0, devices=1, kills=0, timing=TimingMode.AUDIT):
    """Audit jobs with these behaviours, and return the pool and each job's cause."""
    pool = SimulatedPool(seed, devices)
    pool.search(
        "client", jobs_of((behaviour, number + 1) for number, behaviour in enumerate(behaviours)), timing=timing
    )
    pool.run(pool.killing_workers(kills))
    assert isinstance(pool.ending("client"), m.SearchDone)
    judged = judge(pool.outcomes_by_job("client"), by_majority=True, is_compile_only=False)
    return pool, [judged[job][0].value for job in range(len(behaviours))]


@pytest.mark.parametrize("seed", range(40))
def test_each_job_gets_its_own_cause(seed):
    rng = random.Random(seed)
    behaviours = ["good"] * 7 + rng.choices(list(CAUSES), k=6)
    rng.shuffle(behaviours)
    pool, causes = audit(behaviours, seed, devices=rng.randint(1, 3), kills=rng.randint(0, 2))
    assert causes == [CAUSES[behaviour] for behaviour in behaviours]
    assert not any(run.sampling.samples for run in pool.runs)


def test_sound_jobs_share_one_order_for_their_guard_pages():
    pool, _ = audit(["good"] * 20)
    (guarded,) = [run for run in pool.runs if run.sampling.guard_pages]
    assert len(guarded.tasks) == 20


def test_a_stray_access_of_every_job_is_found_in_each():
    assert audit(["overruns y"] * 20)[1] == ["out_of_bounds"] * 20


def test_jobs_that_all_crash_on_moved_memory_pass_with_a_remark():
    pool, causes = audit(["unmovable"] * 3)
    assert causes == ["passed"] * 3
    assert all("guard pages" in outcome.detail for outcome in pool.outcomes("client"))


@pytest.mark.parametrize(
    ("behaviours", "expected"),
    [
        (["good", "wrong"], ["disagreement"] * 2),
        (["good", "good", "wrong", "wrong"], ["disagreement"] * 4),
        (["good"] * 3 + ["wrong"] * 2, ["passed"] * 3 + ["wrong_result"] * 2),
        (["good"] + ["flaky"] * 3, ["passed"] + ["varies"] * 3),
        (["flaky"], ["varies"]),
    ],
)
def test_only_a_majority_blames_a_steady_job(behaviours, expected):
    assert audit(behaviours, devices=2)[1] == expected


def test_a_programs_later_launches_reuse_its_binaries_until_the_pool_is_idle():
    pool = SimulatedPool(seed=0)
    waiting = ["second"]

    def launch(name):
        pool.search(name, jobs_of([("good", 1), ("good", 2)]), timing=TimingMode.AUDIT, owner="program", sweep="audit")

    def launch_the_next():
        if waiting and pool.received("first", m.SearchDone):
            launch(waiting.pop())

    launch("first")
    pool.run(launch_the_next)
    assert pool.statuses("second") == ["ok", "ok"]
    assert len(pool.builds) == 2
    assert pool.scheduler.compiles.known == 0


def test_jobs_for_another_gpu_are_compiled_and_never_reach_a_device():
    pool, causes = audit(["segfault", "bad compiler", "good"], timing=TimingMode.COMPILE_ONLY)
    assert causes == ["passed", "compile_crash", "passed"]
    assert not pool.runs
