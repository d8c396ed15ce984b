"""A daemon whose nodes and coordinator die, freeze and are told to end."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunepool
from cluster import until
from support import PATIENCE, Doorbell, Journal, act, statuses, survivors, tunepool_command


class Work:
    """Work is a function to tune whose config "held" blocks on its first launch, until `gate` is rung."""

    def __init__(self, folder):
        folder.mkdir()
        self.journal = Journal(folder)
        self.bell = Doorbell(folder)
        self.gate = Doorbell(folder, "gate")

    def __call__(self, config):
        if self.journal.first_time(config) and config == "held":
            self.bell.ring(os.environ.get("NODE"))
            self.gate.wait()
        act(1 if config == "held" else config)

    def start(self, threads, pool, **options):
        """Start a search and wait until it blocks. Return its future, and the name of the node that it blocks on."""
        search = threads.submit(tunepool.tune, self, [20, 51, "held", 52], pool=pool, **{"timeout": 600} | options)
        return search, self.bell.wait()


def assert_unharmed(search):
    """Wait for a search of `Work`, and check that every config was timed and the right one won."""
    result = search.result(PATIENCE)
    assert statuses(result) == ["ok"] * 4
    assert result.best.config == "held"


@pytest.fixture
def threads():
    """Return a thread pool whose teardown does not wait for a search that is stuck."""
    threads = ThreadPoolExecutor()
    yield threads
    threads.shutdown(wait=False)


@pytest.mark.slow
def test_searches_survive_a_frozen_node_one_that_leaves_and_a_killed_one(cluster, tmp_path, threads):
    cluster.serve("--heartbeat-timeout", 4)
    nodes = {node.name: node for node in [cluster.node(cores=0, joins=False) for _ in range(3)]}
    until(lambda: len(cluster.status().devices) == 3)
    pool = cluster.connect()

    # The config's deadline passes while its host stands still.
    work = Work(tmp_path / "frozen")
    search, name = work.start(threads, pool, timeout=3)
    family = nodes[name].signal_all(signal.SIGSTOP)
    assert_unharmed(search)
    assert len(cluster.status().nodes) == 2
    work.gate.ring()
    nodes[name].signal_all(signal.SIGCONT)
    nodes[name].says("(?s)joined.*joined")
    assert survivors(family[2:]) == []  # Only the node and its fork server live on.

    # A node that gets SIGTERM finishes its work before it leaves.
    work = Work(tmp_path / "leaving")
    search, name = work.start(threads, pool)
    leaver = nodes.pop(name)
    leaver.process.terminate()
    until(lambda: "leaving" in [node.state for node in cluster.status().nodes])
    work.gate.ring()
    assert_unharmed(search)
    assert leaver.process.wait(PATIENCE) == 0

    # The last node takes over from one that is killed.
    search, name = Work(tmp_path / "killed").start(threads, pool)
    nodes[name].kill()
    assert_unharmed(search)
    assert cluster.status().totals.nodes_lost == 2
    assert cluster.status().totals.restarts == 0


@pytest.mark.slow
def test_searches_survive_their_coordinator_and_sigterm_lets_them_finish(cluster, tmp_path, threads, caplog):
    coordinator = cluster.serve()
    cluster.node(cores=0, env={"TMPDIR": str(tmp_path)})
    pool = cluster.connect(home=tmp_path / "home")

    # After a kill, a search goes on with the next coordinator and repeats no finished trial.
    for folder, options in {"unstored": {}, "forced": {"key": 0, "force": True}}.items():
        work = Work(tmp_path / folder)
        search, _ = work.start(threads, pool, **options)
        until(lambda: cluster.status().searches[0].done == 2)
        before = len(work.journal.read())
        coordinator.kill()
        for scratch in tmp_path.glob("tunepool-*"):  # A cleaner of temporary files would do this.
            shutil.rmtree(scratch)
        coordinator = cluster.serve()
        assert_unharmed(search)
        assert "51" not in work.journal.read()[before:]
    assert "the search goes on with a new connection" in caplog.text

    # After SIGTERM, a running search finishes, and a new one waits for the next coordinator.
    work = Work(tmp_path / "drained")
    search, _ = work.start(threads, pool, key=0)
    coordinator.process.terminate()
    coordinator.says("draining")
    latecomer = threads.submit(tunepool.tune, act, [1], pool=pool)
    until(lambda: "waiting for the next one" in caplog.text)
    work.gate.ring()
    assert_unharmed(search)
    assert coordinator.process.wait(PATIENCE) == 0
    coordinator = cluster.serve("--drain-timeout", 0)
    assert statuses(latecomer.result(PATIENCE)) == ["ok"]

    # A search that gets no time to finish fails, and its finished trials are stored.
    search, _ = Work(tmp_path / "abandoned").start(threads, cluster.connect(patience=0.5), key=0)
    assert coordinator.end() == 0
    with pytest.raises(ConnectionError, match=f"no coordinator answers at {cluster.address}"):
        search.result(PATIENCE)
    results = json.loads(tunepool_command(cluster.home, "results", "show", "--json"))
    assert sorted([trial["status"] for trial in each["trials"]] for each in results) == [["ok"] * n for n in (2, 4, 4)]
    assert not list(cluster.home.glob("journals/*"))


def test_a_daemon_on_a_unix_socket_restores_its_files_and_its_node_and_leaves_nothing(
    cluster, tmp_path_factory, threads
):
    folder = tmp_path_factory.mktemp("s")
    address = f"ipc://{folder}/new/socket"
    variables = {"TMPDIR": str(folder)}
    daemon = cluster.start("first", "serve", "--listen", address, "--devices", "none", "--cores", 1, env=variables)
    daemon.says("has joined")
    assert os.stat(folder / "new").st_mode & 0o777 == 0o700
    assert "another daemon is listening there" in tunepool_command(folder, "serve", "--listen", address, status=1)
    with pytest.raises(RuntimeError, match="no node with a device has joined"):
        tunepool.tune(act, [0], pool=tunepool.connect(address, patience=0.1))

    for swept in [path for path in folder.iterdir() if "locks" not in path.name]:
        swept.rename(tmp_path_factory.mktemp("swept"))
    daemon.says("(?s)is made again.*is made again")
    daemon.family[1].kill()
    daemon.says("(?s)node died of SIGKILL.*has joined")
    tunepool.connect(address).close()
    assert daemon.end() == 0
    assert [path for path in folder.rglob("*") if "locks" not in path.name] == [folder / "new"]
