"""Seeded properties of a daemon's scheduler: nodes that come and go, and clients that share them."""

from collections import Counter

import pytest

from simulation import EXPECTED_STATUS, HEARTBEAT_TIMEOUT, SimulatedDaemon, job_of
from tunepool.coordinator.missing_nodes import NODE_WAIT_SECONDS
from tunepool.coordinator.packages import Requirements
from tunepool.coordinator.race import SCREENING
from tunepool.coordinator.workers import Node
from tunepool.protocol import messages as m
from tunepool.protocol.types import UNKNOWN_VERSION, Outcome, Status
from tunepool.store.records import InFlight, SaveInFlight, StoredResults


@pytest.fixture
def own_kernels(monkeypatch):
    """Give every config a kernel of its own, so that each needs a compile."""
    monkeypatch.setattr("simulation.KERNELS", 10**6)


def search(daemon, client, behaviours, **options):
    """Open a search whose configs are in the order of their speed."""
    jobs = [job_of(behaviour, 1000 + 100 * n) for n, behaviour in enumerate(behaviours)]
    daemon.search(client, jobs, **options)


def disrupting_nodes(daemon, times):
    """Return a callback for `run` that now and then freezes or replaces a random node, at most so many times."""

    def maybe_disrupt():
        nonlocal times
        if not times or daemon.rng.random() >= 0.1:
            return
        times -= 1
        node = daemon.rng.choice(sorted(daemon.nodes))
        event = daemon.rng.choice(["kill", "leave", "freeze"])
        if event == "freeze":
            daemon.freeze(node, daemon.rng.uniform(0, 2 * HEARTBEAT_TIMEOUT))
            return
        if event == "kill":
            daemon.kill(node)
        else:
            daemon.send(node, m.NodeLeaving())
        daemon.join(devices=daemon.rng.randint(1, 2), cores=daemon.rng.randint(1, 2))

    return maybe_disrupt


@pytest.mark.parametrize("seed", range(60))
def test_every_config_gets_its_status_while_nodes_die_freeze_leave_and_join(seed):
    daemon = SimulatedDaemon(seed)
    daemon.join(devices=1, cores=0)
    daemon.join(devices=seed % 3, cores=2)
    kinds = ["good"] * 6 + [kind for kind in EXPECTED_STATUS if kind not in ("late fault", "slow compiler")]
    spaces = {client: ["good", *daemon.rng.choices(kinds, k=8)] for client in "abc"}
    for client, space in spaces.items():
        search(daemon, client, space, timeout=1)
    daemon.run(disrupting_nodes(daemon, times=2))
    for client, space in spaces.items():
        assert daemon.statuses(client) == [EXPECTED_STATUS[behaviour] for behaviour in space]
        assert daemon.ending(client).winner == 0


@pytest.mark.parametrize("seed", range(30))
def test_no_number_of_disrupted_nodes_marks_a_good_config_bad(seed):
    daemon = SimulatedDaemon(seed)
    daemon.join()
    daemon.join()
    search(daemon, "client", ["good"] * 20, timeout=1)
    daemon.run(disrupting_nodes(daemon, times=100))
    assert not daemon.stored_faults()
    assert isinstance(daemon.ending("client"), m.SearchDone)


@pytest.mark.parametrize("seed", range(30))
def test_each_search_uses_only_the_nodes_that_have_its_packages_and_hears_of_the_others(seed):
    daemon = SimulatedDaemon(seed)
    versions = [{"lib": "1"}, {"lib": "2"}, {}]
    nodes = [daemon.join(packages=packages) for packages in versions]
    daemon.run()
    for client, packages in zip("abc", versions, strict=True):
        search(daemon, client, ["good", "bad source", "raise", "lazy"] * 2, packages=packages)
    daemon.run(seconds=daemon.rng.uniform(0, 3))
    daemon.freeze(daemon.rng.choice(nodes), daemon.rng.uniform(0, 2 * HEARTBEAT_TIMEOUT))
    daemon.run()
    for client in "abc":
        assert daemon.statuses(client) == ["ok", "compile_error", "error", "ok"] * 2
    assert {notice.text for notice in daemon.received("a", m.Notice)} >= {
        "the node node1 takes no part: it has lib 2, and this client has lib 1",
        "the node node2 takes no part: it lacks lib 1",
    }
    assert not any("no part" in notice.text for notice in daemon.received("c", m.Notice))


@pytest.mark.parametrize(("unfit", "lack"), [({"cores": 0}, "a device"), ({"devices": 0}, "cores")])
def test_a_search_fails_at_once_if_the_only_nodes_that_could_serve_it_lack_its_packages(unfit, lack):
    daemon = SimulatedDaemon(0)
    daemon.join(**unfit)
    daemon.join(**{"devices": 0, "cores": 0} | dict.fromkeys(unfit, 1), packages={"lib": "1"})
    daemon.run()
    search(daemon, "client", ["good"], packages={"lib": "1"})
    daemon.run(seconds=5)
    assert f"no node with {lack}" in daemon.ending("client").reason
    assert "node0: it lacks lib 1" in daemon.ending("client").reason


@pytest.mark.parametrize(("found", "takes_part"), [(None, True), ("1", True), (UNKNOWN_VERSION, True), ("2", False)])
def test_a_node_may_lack_an_optional_package_but_not_have_another_version(found, takes_part):
    node = Node("peer", "name", heard_at=0)
    requirements = Requirements({"lib": "1"}, optional=["lib"])
    requirements.unanswered.add(node)
    assert not requirements.allow(node)
    requirements.on_versions(node, {"lib": found})
    assert requirements.allow(node) is takes_part


def test_a_reply_that_comes_as_late_again_after_a_cut_link_is_no_timeout():
    daemon = SimulatedDaemon(0)
    node = daemon.join()
    search(daemon, "client", ["good"] * 20, timeout=1)
    daemon.run(seconds=3)
    (worker,) = (each for each in daemon.scheduler.registry.workers.values() if each.work and each.group.device)
    daemon.scheduler.handle(worker.name, m.Progress(m.Phase.RUNNING), daemon.now)
    daemon.freeze(node, 4)
    daemon.freeze(worker.name, 8)
    daemon.run()
    assert daemon.statuses("client") == ["ok"] * 20


def test_the_late_replies_of_a_lost_node_are_ignored():
    daemon = SimulatedDaemon(0)
    slow = daemon.join()
    search(daemon, "client", ["good"] * 40)
    daemon.run(seconds=3)
    workers = daemon.scheduler.registry.workers.values()
    (busy,) = (worker.name for worker in workers if worker.work and worker.group.device)
    daemon.freeze(slow, 1000)
    daemon.join()
    daemon.run(seconds=HEARTBEAT_TIMEOUT + 1)
    daemon.scheduler.handle(busy, m.Timed(((1.0,),), ({},)), daemon.now)
    daemon.scheduler.handle(slow, m.WorkerExited(busy, -11, ""), daemon.now)
    daemon.run()
    assert [outcome.time_us for outcome in daemon.outcomes("client")] == [1000 + 100 * n for n in range(40)]


def test_a_node_that_leaves_finishes_what_it_holds():
    daemon = SimulatedDaemon(0)
    leaver = daemon.join()
    daemon.join()
    search(daemon, "client", ["good"] * 30)
    daemon.run(seconds=3)
    daemon.send(leaver, m.NodeLeaving())
    daemon.run()
    screened = [task.job for order in daemon.runs if order.sampling is SCREENING for task in order.tasks]
    assert sorted(screened) == list(range(30))
    assert leaver not in daemon.nodes
    assert daemon.scheduler.registry.counters.nodes_lost == 0


@pytest.mark.parametrize(
    ("offer", "lack"), [({"devices": 0}, "a device of"), ({"model": "other"}, "a device of"), ({"cores": 0}, "cores")]
)
def test_a_search_waits_for_the_node_that_it_needs_but_not_for_ever(offer, lack):
    daemon = SimulatedDaemon(0)
    daemon.join(**offer)
    search(daemon, "too early", ["good"])
    daemon.run(seconds=NODE_WAIT_SECONDS - 10)
    search(daemon, "in time", ["good"])
    daemon.run(seconds=20)
    daemon.join()
    daemon.run()
    assert f"no node with {lack}" in daemon.ending("too early").reason
    assert daemon.inboxes["in time"][0].text.startswith(f"waiting for a node with {lack}")
    assert daemon.ending("in time").winner == 0


@pytest.mark.parametrize("devices", [1, 2, 5])
@pytest.mark.parametrize("large", [["good"] * 1000, ["good", "fault"] * 300, ["good", *["spin"] * 100]])
def test_a_small_search_is_not_stuck_behind_a_large_ones_batches(devices, large):
    daemon = SimulatedDaemon(devices)
    daemon.join(devices)
    search(daemon, "large", large, timeout=5)
    daemon.run(seconds=20)
    search(daemon, "small", ["good"] * 4)
    daemon.run(seconds=20)
    assert list(daemon.ended_at) == ["small"]


def test_a_small_search_is_not_stuck_behind_a_large_ones_compiles(own_kernels):
    daemon = SimulatedDaemon(0)
    daemon.join(devices=2, cores=1)
    search(daemon, "large", ["good"] * 200)
    daemon.run(seconds=5)
    search(daemon, "small", ["lazy"] * 3)
    daemon.run(seconds=25)
    assert list(daemon.ended_at) == ["small"]


@pytest.mark.parametrize(("devices", "most_starts"), [(1, 32), (4, 12)])
def test_two_large_searches_go_at_one_pace_and_devices_seldom_change_clients(devices, most_starts):
    daemon = SimulatedDaemon(0)
    daemon.join(devices, cores=2)
    for client in "ab":
        search(daemon, client, ["good"] * 600)
    daemon.run(seconds=60)
    runs = Counter(order.search for order in daemon.runs)
    runs_if_never_idle = devices * 60 / 0.25
    assert abs(runs["a"] - runs["b"]) <= 10 * devices < runs["a"]
    assert runs.total() > 0.75 * runs_if_never_idle
    assert sum(device is not None for device in daemon.starts) <= most_starts


def test_a_worker_that_asks_for_a_restart_is_replaced_between_orders_and_nothing_runs_twice():
    daemon = SimulatedDaemon(0)
    launch = daemon.launch

    def ask_for_a_restart_and_launch(name, process, order):
        daemon.send(name, m.RestartRequested())
        launch(name, process, order)

    daemon.launch = ask_for_a_restart_and_launch
    daemon.join()
    search(daemon, "client", ["good"] * 5)
    daemon.run()
    counters = daemon.scheduler.registry.counters
    assert daemon.statuses("client") == ["ok"] * 5
    assert counters.recycled == len(daemon.runs)
    assert counters.restarts == 0


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("step", "status"), [("launch", Status.ERROR), ("build", Status.COMPILE_ERROR)])
def test_nodes_that_fail_everything_cost_no_config_its_place(own_kernels, seed, step, status):
    daemon = SimulatedDaemon(seed)
    broken = [daemon.join() for _ in range(1 + seed % 3)]
    daemon.join()
    healthy = getattr(daemon, step)

    def lack_a_package_on_broken_nodes(name, process, order):
        if process.node in broken:
            job = order.tasks[0].job if step == "launch" else None
            daemon.send(name, m.Failed(Outcome(status, "No module named 'lab'"), job))
        else:
            healthy(name, process, order)

    setattr(daemon, step, lack_a_package_on_broken_nodes)
    space = ["good"] * 10 + ["raise", "bad source"]
    search(daemon, "client", space)
    daemon.run()
    assert daemon.statuses("client") == [EXPECTED_STATUS[behaviour] for behaviour in space]
    assert daemon.outcomes("client")[10].detail.startswith("raised\n(on the node node")
    notices = {notice.text for notice in daemon.received("client", m.Notice) if "fails" in notice.text}
    assert notices == {f"what fails on the node {node} works on another: No module named 'lab'" for node in broken}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("deadly", [m.Run, m.Load])
def test_a_client_that_takes_down_nodes_is_stopped_and_its_neighbour_is_not_blamed(seed, deadly):
    daemon = SimulatedDaemon(seed)
    obey = daemon.obey

    def obey_or_die(name, process, order):
        if isinstance(order, deadly) and order.search == "culprit":
            daemon.kill(process.node)
            daemon.scheduler.on_peer_lost(process.node, "its connection has ended")
            daemon.join(devices=2, cores=2)
            return
        obey(name, process, order)
        if isinstance(order, m.Build) and order.environment.client == "victim":
            daemon.silent_until[name] += 10  # so that it is still compiling when the node goes down

    daemon.obey = obey_or_die
    daemon.join(devices=2, cores=2)
    for client in daemon.rng.sample(["culprit", "victim"], 2):
        search(daemon, client, ["good"] * 2)
    daemon.run()
    assert daemon.statuses("victim") == ["ok"] * 2
    ending = daemon.ending("culprit")
    if isinstance(ending, m.SearchFailed):
        assert deadly is m.Load
        assert "every node that loads the inputs goes down" in ending.reason
    else:
        assert all("lost its worker 3 times" in outcome.detail for outcome in daemon.outcomes("culprit"))
    assert daemon.scheduler.registry.counters.nodes_lost <= 9


@pytest.mark.parametrize(("neighbours", "highest"), [([], 3), (["other"], 2)])
def test_a_crash_count_does_not_reach_the_maximum_beside_another_clients_work(neighbours, highest):
    daemon = SimulatedDaemon(0)
    daemon.join(devices=2, cores=2)
    for client in neighbours:
        search(daemon, client, ["good"] * 100)
    daemon.run(seconds=2)
    job = job_of("good", 1000)
    daemon.search("client", [job], StoredResults(in_flight={job.id: InFlight("", 2)}))
    daemon.run(seconds=8)
    assert "client" in daemon.ended_at
    counts = [change.in_flight.crash_count for change in daemon.changes if isinstance(change, SaveInFlight)]
    assert max(counts) == highest


def test_a_search_waits_for_its_one_good_node_to_come_back():
    daemon = SimulatedDaemon(0)
    bad = daemon.join()
    good = daemon.join()
    load = daemon.load

    def load_unless_on_the_bad_node(name, process, order):
        if process.node == bad:
            daemon.send(name, m.Failed(Outcome(Status.ERROR, "no room")))
        else:
            load(name, process, order)

    daemon.load = load_unless_on_the_bad_node
    search(daemon, "client", ["good"] * 30)
    daemon.run(seconds=4)
    daemon.send(good, m.NodeLeaving())
    daemon.run(seconds=20)
    daemon.join()
    daemon.run()
    assert daemon.statuses("client") == ["ok"] * 30


@pytest.mark.parametrize("cores", [1, 3])
def test_a_compile_worker_is_not_replaced_for_every_compile(own_kernels, cores):
    daemon = SimulatedDaemon(0)
    daemon.join(devices=2, cores=cores)
    for client in "ab":
        search(daemon, client, ["good"] * 40)
    daemon.run()
    assert daemon.starts.count(None) <= len(daemon.builds) / 4


@pytest.mark.parametrize(("configs", "workers"), [(5, 5), (64, 16)])
def test_every_core_compiles_and_no_worker_is_started_in_vain(own_kernels, configs, workers):
    daemon = SimulatedDaemon(0)
    daemon.join(devices=1, cores=8)
    daemon.join(devices=0, cores=8)
    search(daemon, "client", ["good"] * configs)
    daemon.run(seconds=2.25)  # long enough for a worker to start, and then to begin four compiles
    assert daemon.starts.count(None) == workers
    assert len(daemon.builds) == configs
