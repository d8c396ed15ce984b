"""The coordinator gives each outcome the resources of its job's kernels, and stores them with the compile time."""

from simulation import SimulatedPool, job_of, stored_after
from tunepool.protocol import messages as m
from tunepool.protocol.types import Blob, Resources

USUAL = Resources(registers=64, spills=0, shared_memory=4096, occupancy=0.5)
SECOND_KERNEL = Resources(registers=255, spills=8, shared_memory=16, occupancy=0.75)


class TritonPool(SimulatedPool):
    """In this pool every compile takes a second, and those that succeed report resources."""

    def build(self, name, process, order):
        self.now += 1
        if order.compile.id.startswith("bad source"):
            super().build(name, process, order)
        else:
            self.send(name, m.Built(Blob(b"binary"), SECOND_KERNEL if " for " in order.compile.id else USUAL))


def searched(behaviours, stored=None):
    pool = TritonPool(0)
    pool.search("client", [job_of(behaviour, 1000 + 100 * n) for n, behaviour in enumerate(behaviours)], stored)
    pool.run()
    return pool


def resources_in(pool):
    return [outcome.resources for outcome in pool.outcomes("client")]


def test_every_job_that_has_compiled_has_resources_however_it_ends():
    pool = searched(["overruns x", "good", "good", "good", "wrong", "segfault", "spin", "bad source"])
    assert set(pool.statuses("client")) == {
        "out_of_bounds",
        "ok",
        "wrong_result",
        "crashed",
        "timeout",
        "compile_error",
    }
    assert resources_in(pool) == [USUAL] * 7 + [None]


def test_a_job_with_two_kernels_has_the_worst_of_each_resource():
    assert resources_in(searched(["good", "lazy"])) == [USUAL, Resources(255, 8, 4096, 0.5)]


def test_a_stored_job_has_its_resources_and_only_the_store_has_its_compile_time(tmp_path):
    behaviours = ["good", "good", "fault"]
    stored = stored_after(searched(behaviours).changes, tmp_path)
    assert all(record.compile_seconds >= 1 for record in stored.records.values())
    again = searched(behaviours, stored)
    assert again.ending("client").cache_hit
    assert resources_in(again) == [USUAL] * 3
    assert {done.compile_seconds for done in again.received("client", m.TrialDone)} == {0}
