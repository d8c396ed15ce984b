import pytest

from tunepool.coordinator.roster import SETUP_SECONDS, Roster
from tunepool.protocol import messages as m
from tunepool.runtime.host.env import own_versions


@pytest.mark.parametrize(
    ("phase", "deadline", "status"),
    [
        (m.Phase.RUNNING, 1005, "compile_timeout"),
        (m.Phase.SETUP, 1000 + SETUP_SECONDS, "error"),
        (m.Phase.WAITING, None, "error"),
    ],
)
def test_only_time_spent_running_counts_against_a_config(phase, deadline, status):
    roster = Roster([])
    roster.join("node", m.NodeJoined((), 1, own_versions(), "node"))
    roster.hire(roster.compilers[0])
    (worker,) = roster.workers.values()
    roster.answered(worker)
    roster.give(worker, m.Release("any order"), "work", allowance=5)
    roster.now = 1000
    roster.progress(worker, phase)
    assert worker.deadline == deadline
    roster.now = 1e9
    roster.stop_overdue(roster.now)
    assert worker.stopping == (deadline is not None)
    assert roster.bury(worker, m.WorkerExited(worker.name, -9, "")).outcome.status == status
