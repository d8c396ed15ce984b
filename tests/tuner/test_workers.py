"""The states and deadlines of workers, as the registry keeps them."""

import pytest

from simulation import compile_of
from tunepool.coordinator.packages import Requirements
from tunepool.coordinator.workers import SETUP_SECONDS, CompileWork, WorkerRegistry, WorkerState
from tunepool.protocol import messages as m
from tunepool.protocol.types import Device, Environment
from tunepool.runtime.host.env import own_versions


@pytest.fixture
def registry():
    """Return a registry whose one node has a core and a device."""
    registry = WorkerRegistry([])
    registry.add_node("node", m.NodeJoined((Device("gpu", "model"),), 1, own_versions(), "node"))
    return registry


def ready_worker(registry, group):
    worker = registry.start(group)
    registry.on_reply(worker)
    return worker


def killed(worker):
    return m.WorkerExited(worker.name, -9, "")


@pytest.mark.parametrize(
    ("phase", "deadline", "status"),
    [
        (m.Phase.RUNNING, 1005, "compile_timeout"),
        (m.Phase.SETUP, 1000 + SETUP_SECONDS, "error"),
        (m.Phase.WAITING, None, "error"),
    ],
)
def test_only_time_spent_running_counts_against_a_config(registry, phase, deadline, status):
    worker = ready_worker(registry, registry.compilers[0])
    order = m.Build(Environment("client", {}, {}, (), "/"), compile_of("good", 0))
    work = CompileWork(order, timeout=5, worker_key="key", depth=0, requirements=Requirements({}))
    registry.assign(worker, order, work, timeout=5)
    assert worker.state is WorkerState.COMPILING

    registry.now = 1000
    registry.on_progress(worker, phase)
    assert worker.deadline == deadline

    registry.now = 1e9
    registry.stop_overdue(registry.now)
    assert worker.is_stopping == (deadline is not None)
    assert registry.on_exit(worker, killed(worker)).outcome.status == status


def test_a_standby_takes_over_only_once_the_worker_before_it_has_been_reaped(registry):
    group = registry.devices["gpu"]
    first = ready_worker(registry, group)
    standby = ready_worker(registry, group)
    assert registry.active_worker(group) is first

    registry.stop(first)
    assert standby.state is WorkerState.STANDBY
    assert registry.active_worker(group) is None

    registry.on_exit(first, killed(first))
    assert standby.state is WorkerState.IDLE
    assert registry.active_worker(group) is standby


@pytest.mark.parametrize(("overdue", "failed_starts"), [(True, 1), (False, 0)])
def test_a_worker_that_is_stopped_while_starting_has_failed_to_start_only_if_overdue(registry, overdue, failed_starts):
    worker = registry.start(registry.compilers[0])
    if overdue:
        registry.stop_overdue(SETUP_SECONDS)
    else:
        registry.stop(worker)
    assert worker.state is WorkerState.ABORTING
    registry.on_exit(worker, killed(worker))
    assert worker.group.failed_starts == failed_starts


@pytest.mark.parametrize("is_device", [False, True])
def test_workers_that_fail_to_start_together_use_one_attempt(registry, is_device):
    """One death of a fork server ends all the workers that it was starting."""
    group = registry.devices["gpu"] if is_device else registry.compilers[0]
    group.capacity = 3
    for _ in range(group.capacity):
        registry.start(group)
    deaths = 0
    while group.workers:
        deaths += 1
        for worker in list(group.workers):
            registry.on_exit(worker, killed(worker))
            registry.start(group)
    assert deaths == 3
    assert group.out_of_service
