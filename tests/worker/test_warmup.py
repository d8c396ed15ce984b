"""An idle worker warms up, and that must keep no request waiting."""

import itertools
import sys

import pytest

from tunepool.protocol.messages import Load, Ready, Release
from tunepool.protocol.types import MemoryKind
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.runtime.backends.cuda_driver import DriverError
from tunepool.worker.device.warmup import warm_up
from tunepool.worker.health import MemoryWatchdog


def test_the_warm_up_can_be_interrupted_before_any_kernel_and_begun_again(monkeypatch):
    monkeypatch.setattr("tunepool.worker.device.warmup._BYTES", 16 << 10)  # it is run once for each of its steps

    def steps_taken(interrupted_at):
        steps = itertools.count()
        finished = warm_up(CpuBackend(), MemoryKind.HOST, lambda: next(steps) == interrupted_at)
        return finished, next(steps)

    finished, steps = steps_taken(None)
    assert finished
    assert steps > 50
    for interrupted_at in range(steps):
        assert steps_taken(interrupted_at) == (False, interrupted_at + 1)


def test_a_worker_greets_first_and_resumes_its_idle_task_after_a_request(coordinator, loop, monkeypatch):
    monkeypatch.setattr("sys.stdin", sys.__stdin__)  # pytest's has no descriptor, as a worker's does
    done = []

    def idle_task(has_request):
        done.append("idle task")
        if len(done) > 1:
            raise EOFError
        coordinator.wait(30)
        assert coordinator.receive().content == Ready()
        coordinator.send("worker", Release("search"))
        return not has_request(30)

    with pytest.raises(EOFError):
        loop.serve(Ready(), done.append, idle_task)
    assert done == ["idle task", Release("search"), "idle task"]


def test_a_standby_without_the_memory_to_warm_up_lives_on():
    class FullBackend(CpuBackend):
        def allocate(self, kind, size):
            raise DriverError("CUDA error 2: out of memory", 2)

    assert warm_up(FullBackend(), MemoryKind.HOST, lambda: False)


def test_an_idle_tasks_memory_neither_counts_as_growth_nor_hides_any(monkeypatch):
    held = [100]
    monkeypatch.setattr(MemoryWatchdog, "_private_bytes", lambda self: sum(held))
    watchdog = MemoryWatchdog(limit=50)
    held.append(200)  # a request's contents, which are gone by the time of the idle task
    assert not watchdog.is_over_limit_after(Load("search", None, None, (), None, False))
    held.pop()
    with watchdog.not_counting():
        held.append(80)
    assert not watchdog.is_over_limit_after(Release("search"))
    held.append(51)
    assert watchdog.is_over_limit_after(Release("another"))
