"""Seeded properties of a daemon's logic: nodes that come and go, and clients that share them."""

from collections import Counter

import pytest

from fleet import TIMEOUT, Fleet
from simulation import VERDICTS, job_of
from tunepool.coordinator.machine import ABSENCE_SECONDS
from tunepool.protocol import messages as m
from tunepool.protocol.types import Outcome, Status
from tunepool.store.records import InFlight, SaveInFlight, SaveRecord, StoredResults


def search(fleet, client, behaviours, **options):
    jobs = [job_of(behaviour, 1000 + 100 * n) for n, behaviour in enumerate(behaviours)]
    fleet.search(client, jobs, StoredResults(), **options)


def statuses(fleet, client):
    return [outcome.status for outcome in fleet.outcomes(client)]


def upheaval(fleet, times):
    def meddle():
        nonlocal times
        if times and fleet.chance.random() < 0.1:
            times -= 1
            node, event = fleet.chance.choice(sorted(fleet.nodes)), fleet.chance.choice(["kill", "leave", "freeze"])
            if event == "freeze":
                fleet.freeze(node, fleet.chance.uniform(0, 2 * TIMEOUT))
            else:
                fleet.kill(node) if event == "kill" else fleet.say(node, m.NodeLeaving())
                fleet.join(fleet.chance.randint(1, 2), fleet.chance.randint(1, 2))

    return meddle


@pytest.mark.parametrize("seed", range(60))
def test_every_config_gets_its_verdict_while_nodes_die_freeze_leave_and_join(seed):
    fleet, kinds = (
        Fleet(seed),
        ["good"] * 6 + [kind for kind in VERDICTS if kind not in ("late fault", "slow compiler")],
    )
    fleet.join(1, 0), fleet.join(seed % 3, 2)
    spaces = {client: ["good", *fleet.chance.choices(kinds, k=8)] for client in "abc"}
    for client, space in spaces.items():
        search(fleet, client, space, timeout=1)
    fleet.run(upheaval(fleet, times=2))
    for client, space in spaces.items():
        assert statuses(fleet, client) == [VERDICTS[behaviour] for behaviour in space]
        assert fleet.ending(client).winner == 0


@pytest.mark.parametrize("seed", range(30))
def test_no_amount_of_upheaval_marks_a_good_config_bad(seed):
    fleet = Fleet(seed)
    fleet.join(), fleet.join()
    search(fleet, "client", ["good"] * 20, timeout=1)
    fleet.run(upheaval(fleet, times=100))
    assert not any(
        change.record.outcome.status.is_config_fault for change in fleet.changes if isinstance(change, SaveRecord)
    )
    assert isinstance(fleet.ending("client"), m.SearchDone)


def test_the_late_answers_of_a_lost_node_are_ignored():
    fleet = Fleet(0)
    slow = fleet.join()
    search(fleet, "client", ["good"] * 40)
    fleet.run(seconds=3)
    (worker,) = (name for name, each in fleet.coordinator.roster.workers.items() if each.work and each.crew.device)
    fleet.freeze(slow, 1000)
    fleet.join()
    fleet.run(seconds=TIMEOUT + 1)
    fleet.coordinator.handle(worker, m.Timed(((1.0,),), ({},)), fleet.now)
    fleet.coordinator.handle(slow, m.WorkerExited(worker, -11, ""), fleet.now)
    fleet.run()
    assert [outcome.time_us for outcome in fleet.outcomes("client")] == [1000 + 100 * n for n in range(40)]


def test_a_node_that_leaves_finishes_what_it_holds():
    fleet = Fleet(0)
    leaver, _ = fleet.join(), fleet.join()
    search(fleet, "client", ["good"] * 30)
    fleet.run(seconds=3)
    fleet.say(leaver, m.NodeLeaving())
    fleet.run()
    screened = Counter(task.job for _, order in fleet.runs if order.sampling.samples == 3 for task in order.tasks)
    assert screened == Counter(range(30))
    assert (leaver in fleet.nodes, fleet.coordinator.roster.tally.nodes_lost) == (False, 0)


@pytest.mark.parametrize(
    ("offer", "lack"), [({"devices": 0}, "a device of"), ({"model": "other"}, "a device of"), ({"cores": 0}, "cores")]
)
def test_a_search_waits_for_the_node_that_it_needs_but_not_for_ever(offer, lack):
    fleet = Fleet(0)
    fleet.join(**offer)
    search(fleet, "too early", ["good"])
    fleet.run(seconds=ABSENCE_SECONDS - 10)
    search(fleet, "in time", ["good"])
    fleet.run(seconds=20)
    fleet.join()
    fleet.run()
    assert f"no node with {lack}" in fleet.ending("too early").reason
    assert fleet.heard["in time"][0].text.startswith(f"waiting for a node with {lack}")
    assert fleet.ending("in time").winner == 0


@pytest.mark.parametrize("devices", [1, 2, 5])
@pytest.mark.parametrize("large", [["good"] * 1000, ["good", "fault"] * 300, ["good", *["spin"] * 100]])
def test_a_small_search_is_not_stuck_behind_a_large_one(devices, large):
    fleet = Fleet(devices)
    fleet.join(devices)
    search(fleet, "large", large, timeout=5)
    fleet.run(seconds=20)
    search(fleet, "small", ["good"] * 4)
    fleet.run(seconds=20)
    assert list(fleet.ended_at) == ["small"]


def test_compiles_are_shared_out_fairly(monkeypatch):
    monkeypatch.setattr("simulation.KERNELS", 10**6)
    fleet = Fleet(0)
    fleet.join(2, 1)
    search(fleet, "large", ["good"] * 200)
    fleet.run(seconds=5)
    search(fleet, "small", ["lazy"] * 3)
    fleet.run(seconds=25)
    assert list(fleet.ended_at) == ["small"]


@pytest.mark.parametrize(("devices", "most_starts"), [(1, 32), (4, 12)])
def test_two_large_searches_go_at_one_pace_and_devices_seldom_change_hands(devices, most_starts):
    fleet = Fleet(0)
    fleet.join(devices, 2)
    for client in "ab":
        search(fleet, client, ["good"] * 600)
    fleet.run(seconds=60)
    runs = Counter(order.search for _, order in fleet.runs)
    assert abs(runs["a"] - runs["b"]) <= 10 * devices < runs["a"]
    assert runs.total() > 0.75 * devices * 60 / 0.25
    assert sum(device is not None for device in fleet.starts) <= most_starts


def test_a_bloated_worker_is_replaced_between_orders_and_nothing_runs_twice():
    fleet = Fleet(0)
    launch = fleet.launch

    def launch_and_grow(name, process, order):
        fleet.say(name, m.RestartRequested())
        launch(name, process, order)

    fleet.launch = launch_and_grow
    fleet.join()
    search(fleet, "client", ["good"] * 5)
    fleet.run()
    tally = fleet.coordinator.roster.tally
    assert (statuses(fleet, "client"), tally.recycled, tally.restarts) == (["ok"] * 5, len(fleet.runs), 0)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("step", "status"), [("launch", Status.ERROR), ("build", Status.COMPILE_ERROR)])
def test_nodes_that_fail_everything_cost_no_config_its_place(monkeypatch, seed, step, status):
    monkeypatch.setattr("simulation.KERNELS", 10**6)
    fleet = Fleet(seed)
    *broken, _ = (fleet.join() for _ in range(2 + seed % 3))
    healthy = getattr(fleet, step)

    def lacking_a_package(name, process, order):
        if process.node not in broken:
            return healthy(name, process, order)
        job = order.tasks[0].job if step == "launch" else None
        return fleet.say(name, m.Failed(Outcome(status, "No module named 'lab'"), job))

    setattr(fleet, step, lacking_a_package)
    search(fleet, "client", space := ["good"] * 10 + ["raise", "bad source"])
    fleet.run()
    assert statuses(fleet, "client") == [VERDICTS[behaviour] for behaviour in space]
    assert fleet.outcomes("client")[10].detail.startswith("raised\n(on the node node")
    notices = {each.text for each in fleet.heard["client"] if isinstance(each, m.Notice) and "fails" in each.text}
    assert notices == {f"what fails on the node {node} works on another: No module named 'lab'" for node in broken}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("deadly", [m.Run, m.Load])
def test_a_client_that_takes_down_nodes_is_stopped_and_its_neighbour_is_not_blamed(seed, deadly):
    fleet = Fleet(seed)
    obey = fleet.obey

    def obey_or_die(name, process, order):
        if isinstance(order, deadly) and order.search == "culprit":
            fleet.kill(process.node)
            fleet.coordinator.lose(process.node, "its connection has ended")
            fleet.join(2, 2)
        else:
            obey(name, process, order)
            fleet.silent_until[name] += 10 * (isinstance(order, m.Build) and order.environment.client == "victim")

    fleet.obey = obey_or_die
    fleet.join(2, 2)
    for client in fleet.chance.sample(["culprit", "victim"], 2):
        search(fleet, client, ["good"] * 2)
    fleet.run()
    assert statuses(fleet, "victim") == ["ok"] * 2
    ending = fleet.ending("culprit")
    if isinstance(ending, m.SearchFailed):
        assert deadly is m.Load and "every node that loads the inputs goes down" in ending.reason
    else:
        assert all("lost its worker 3 times" in outcome.detail for outcome in fleet.outcomes("culprit"))
    assert fleet.coordinator.roster.tally.nodes_lost <= 9


@pytest.mark.parametrize(("neighbours", "most"), [([], 3), (["other"], 2)])
def test_a_last_strike_is_not_earned_beside_another_clients_work(neighbours, most):
    fleet, job = Fleet(0), job_of("good", 1000)
    fleet.join(2, 2)
    for client in neighbours:
        search(fleet, client, ["good"] * 100)
    fleet.run(seconds=2)
    fleet.search("client", [job], StoredResults(in_flight={job.id: InFlight("", 2)}))
    fleet.run(seconds=8)
    assert "client" in fleet.ended_at
    assert max(each.suspect.crash_count for each in fleet.changes if isinstance(each, SaveInFlight)) == most


def test_a_search_waits_for_its_one_good_node_to_come_back():
    fleet = Fleet(0)
    bad, good = fleet.join(), fleet.join()
    obey = fleet.obey

    def obey_unless_loading(name, process, order):
        if isinstance(order, m.Load) and process.node == bad:
            fleet.say(name, m.Failed(Outcome(Status.ERROR, "no room")))
        else:
            obey(name, process, order)

    fleet.obey = obey_unless_loading
    search(fleet, "client", ["good"] * 30)
    fleet.run(seconds=4)
    fleet.say(good, m.NodeLeaving())
    fleet.run(seconds=20)
    fleet.join()
    fleet.run()
    assert statuses(fleet, "client") == ["ok"] * 30


@pytest.mark.parametrize("cores", [1, 3])
def test_a_compile_worker_is_not_replaced_for_every_compile(monkeypatch, cores):
    monkeypatch.setattr("simulation.KERNELS", 10**6)
    fleet = Fleet(0)
    fleet.join(2, cores)
    for client in "ab":
        search(fleet, client, ["good"] * 40)
    fleet.run()
    assert fleet.starts.count(None) <= len(fleet.builds) / 4


def test_every_core_compiles_and_none_is_started_in_vain(monkeypatch):
    monkeypatch.setattr("simulation.KERNELS", 10**6)
    for configs in (5, 64):
        fleet = Fleet(0)
        fleet.join(1, 8), fleet.join(0, 8)
        search(fleet, "client", ["good"] * configs)
        fleet.run(seconds=2.25)  # to start, and then to begin four compiles
        assert (fleet.starts.count(None), len(fleet.builds)) == (min(configs, 16), configs)
