"""A standby's rehearsal, which must keep no order waiting."""

import itertools

import pytest

from tunepool.protocol.jobs import Place
from tunepool.protocol.messages import Ready, Release
from tunepool.worker.device.cpu import CpuBackend
from tunepool.worker.device.rehearsal import rehearse


def test_it_gives_way_before_any_of_its_kernels_and_can_be_begun_again():
    def steps_taken(needed_at):
        steps = itertools.count()
        return rehearse(CpuBackend(), Place.HOST, lambda: next(steps) == needed_at), next(steps)

    finished, steps = steps_taken(None)
    assert finished
    assert steps > 50
    for needed_at in range(steps):
        assert steps_taken(needed_at) == (False, needed_at + 1)


def test_a_worker_greets_first_and_takes_up_its_chore_again_after_an_order(linked, monkeypatch):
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

    monkeypatch.setattr("os.ftruncate", lambda *_: None)  # of a worker's log, which here is pytest's
    with pytest.raises(EOFError):
        post.serve(Ready(), done.append, chore)
    assert done == ["chore", Release("search"), "chore"]
