"""A standby's rehearsal, which must keep no order waiting."""

import itertools
import sys

import pytest

from tunepool.protocol.messages import Load, Ready, Release
from tunepool.protocol.types import MemoryKind
from tunepool.runtime.backends.cuda_driver import DriverError
from tunepool.worker.device.cpu import CpuBackend
from tunepool.worker.device.rehearsal import rehearse
from tunepool.worker.growth import Growth


def test_it_gives_way_before_any_of_its_kernels_and_can_be_begun_again(monkeypatch):
    monkeypatch.setattr("tunepool.worker.device.rehearsal._BYTES", 16 << 10)  # it is run once for each of its steps

    def steps_taken(needed_at):
        steps = itertools.count()
        return rehearse(CpuBackend(), MemoryKind.HOST, lambda: next(steps) == needed_at), next(steps)

    finished, steps = steps_taken(None)
    assert finished
    assert steps > 50
    for needed_at in range(steps):
        assert steps_taken(needed_at) == (False, needed_at + 1)


def test_a_worker_greets_first_and_takes_up_its_chore_again_after_an_order(linked, monkeypatch):
    monkeypatch.setattr("sys.stdin", sys.__stdin__)  # pytest's has no descriptor, as a worker's does
    coordinator, post, _ = linked
    done = []

    def chore(is_needed):
        done.append("chore")
        if len(done) > 1:
            raise EOFError
        coordinator.wait(30)
        assert coordinator.receive().content == Ready()
        coordinator.send("worker", Release("search"))
        return not is_needed(30)

    with pytest.raises(EOFError):
        post.serve(Ready(), done.append, chore)
    assert done == ["chore", Release("search"), "chore"]


def test_a_standby_without_the_memory_to_rehearse_lives_on():
    class Full(CpuBackend):
        def allocate(self, place, size):
            raise DriverError("CUDA error 2: out of memory", 2)

    assert rehearse(Full(), MemoryKind.HOST, lambda: False)


def test_a_chore_is_no_growth_and_hides_none(monkeypatch):
    held = [100]
    monkeypatch.setattr(Growth, "_private_bytes", lambda self: sum(held))
    growth = Growth(limit=50)
    held.append(200)  # an order's contents, which are gone by the time of the chore
    assert not growth.is_excessive_after(Load("search", None, None, (), None, False))
    held.pop()
    with growth.excused():
        held.append(80)
    assert not growth.is_excessive_after(Release("search"))
    held.append(51)
    assert growth.is_excessive_after(Release("another"))
