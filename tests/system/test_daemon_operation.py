"""A daemon with one device, as the team that shares it sees it: queues, limits, cancelling, keys and the log."""

import errno
import json
import logging
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy
import pytest
import torch
import triton

import tunepool
from cluster import Cluster, until
from kernels import SIZE, grid, tuned
from simulation import PROBLEM
from support import PATIENCE, Doorbell, Journal, act, install_package, spin, statuses, tunepool_command
from tunepool.daemon.endpoints import KeyAllowList
from tunepool.pool.remote import ask
from tunepool.protocol import messages as m
from tunepool.protocol.keys import new_pair
from tunepool.protocol.transport import Connection, Refused
from tunepool.runtime.host.addresses import endpoint_for

MAX_TIMEOUT = 100


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory, private_caches):
    with closing(Cluster(tmp_path_factory.mktemp("team"))) as cluster:
        cluster.packages = cluster.folder / "packages"
        cluster.packages.mkdir()
        cluster.serve("--max-queued-mib", 5, "--max-timeout", MAX_TIMEOUT)
        cluster.only_node = cluster.node(path=[cluster.packages])
        yield cluster


@pytest.fixture
def daemon(shared_daemon, monkeypatch, tmp_path):
    """Return the daemon, and lead this process's commands and default pool to it."""
    for name, value in (shared_daemon.variables() | {"TUNEPOOL_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    yield shared_daemon
    until(lambda: not shared_daemon.status().searches)


def new_key(daemon, name):
    tunepool_command(daemon.folder, "keygen", daemon.folder / "allowed" / name)
    return daemon.folder / "allowed" / f"{name}.key"


def test_a_long_launch_is_seen_from_the_queue_and_cancelled_and_its_trials_are_kept(daemon, tmp_path, caplog):
    new_key(daemon, "hog")
    bell = Doorbell(tmp_path)

    def endless(config):
        if config == "stuck":
            bell.ring()
            signal.pause()

    def hog():
        with pytest.raises(tunepool.SearchCancelled) as raised:
            tunepool.tune(endless, ["done", "stuck"], key=0, timeout=10**6)
        return str(raised.value)

    with daemon.other_client(tmp_path / "hog", hog, key="hog") as other, ThreadPoolExecutor() as threads:
        bell.wait()
        patient = threads.submit(tunepool.tune, act, [0])
        until(lambda: "act: queued behind 1 search, waiting for a device" in caplog.text)
        holder, waiter = daemon.status().searches
        text = tunepool_command(tmp_path, "status")
        assert f"Cancelled {holder.id[:8]} (endless" in tunepool_command(tmp_path, "cancel", holder.id[:8])
        assert statuses(patient.result(PATIENCE)) == ["ok"]
        assert other.wait(PATIENCE) == 0

    assert (holder.state, holder.ahead, waiter.state, waiter.ahead) == ("screening", 0, "waiting", 1)
    assert holder.device_seconds > 2 > waiter.device_seconds
    assert re.search(rf"{holder.id[:8]} +endless .* hog@\S+ +screening +1/2", text)
    assert re.search(r"act .* client@\S+ +waiting behind 1", text)
    error = json.loads((tmp_path / "hog/answer").read_text())
    assert "the search of endless was cancelled by client at 127.0.0.1" in error
    for home in (tmp_path / "hog", daemon.home):
        (stored,) = json.loads(tunepool_command(home, "results", "show", "endless", "--json"))
        assert [trial["status"] for trial in stored["trials"]] == ["ok"]

    assert "hog at 127.0.0.1 has connected to search" in daemon.coordinator.log
    cost = r"[\d.]+ s, 1 trials, ([\d.]+) device seconds"
    line = daemon.coordinator.says(rf"search {holder.id[:8]} of hog@\S+, endless 0 on .*: {cost}; cancelled by client")
    assert float(line[1]) >= round(holder.device_seconds, 2)
    daemon.coordinator.says(rf"search {waiter.id[:8]} of client@\S+, act .*: {cost}; done")


def test_a_cancelled_autotuner_raises_and_does_not_fall_back(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    bell = Doorbell(tmp_path)

    def stuck(arguments):
        bell.ring()
        signal.pause()

    kernel = tuned(None, [triton.Config({"BLOCK": block}, pre_hook=stuck) for block in (512, 1024)])
    x = torch.zeros(SIZE)
    with ThreadPoolExecutor() as threads:
        launch = threads.submit(kernel[grid], x, SIZE)
        bell.wait()
        tunepool_command(tmp_path, "cancel", "add_one")
        with pytest.raises(RuntimeError, match="add_one was cancelled"):
            launch.result(PATIENCE)
    assert not x.any()


@pytest.mark.parametrize("by", ["name", "id"])
def test_cancelling_a_case_ends_its_sweep(daemon, tmp_path, by):
    def stuck(config, size):
        signal.pause()

    with ThreadPoolExecutor() as threads:
        sweep = threads.submit(tunepool.sweep, stuck, [0], {"a": (1,), "b": (2,)})
        until(lambda: len(daemon.status().searches) == 2)
        tunepool_command(tmp_path, "cancel", getattr(daemon.status().searches[1], by))
        with pytest.raises(tunepool.SearchCancelled):
            sweep.result(PATIENCE)


def test_an_unclear_name_cancels_nothing(daemon, tmp_path):
    with ExitStack() as stack:
        for search, client in [("aa-1", "one"), ("aa-2", "other")]:
            connection = stack.enter_context(closing(Connection(daemon.endpoint, search)))
            ask(connection, m.ReserveRoom(search, PROBLEM, client, "", 0, 0), m.RoomReserved)
        for unclear in ("aa", PROBLEM.name):
            refusal = tunepool_command(tmp_path, "cancel", unclear, status=1)
            assert all(words in refusal for words in ("matches 2 searches", "aa-1", "aa-2"))
        for unknown in ("", "bb"):
            assert "no open search has the id or name" in tunepool_command(tmp_path, "cancel", unknown, status=1)
        assert len(daemon.status().searches) == 2


@pytest.mark.slow
def test_a_launch_gets_no_more_than_the_daemons_longest_timeout(cluster, caplog):
    cluster.serve("--max-timeout", 0.5, devices="cpu")
    with cluster.connect():
        assert statuses(tunepool.tune(act, [0])) == ["ok"]
        assert "--max-timeout" not in caplog.text
        result = tunepool.tune(act, [spin, 0], timeout=10**6)
    assert statuses(result) == ["timeout", "ok"]
    assert "the daemon gives a launch 0.5 s (--max-timeout), and not 1e+06 s" in caplog.text


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_the_longest_timeout_must_be_positive(tmp_path, seconds):
    assert "--max-timeout must be a positive" in tunepool_command(tmp_path, "serve", "--max-timeout", seconds, status=1)


def test_a_sweep_that_is_larger_than_the_daemons_room_waits_and_builds_each_config_once(daemon, tmp_path, caplog):
    journal = Journal(tmp_path)

    def build(config):
        journal.add(config)
        return config

    cases = {n: (numpy.ones((3 << 17) + n),) for n in range(3)}  # 3 MiB each, so they run one at a time
    results = tunepool.sweep(lambda config, x: x[:8] * 2, [1, 2], cases, build=build, check=None)
    assert [statuses(result) for result in results.values()] == [["ok", "ok"]] * 3
    assert sorted(journal.read()) == ["1", "2"]
    assert "waiting for room for its inputs" in caplog.text
    until(lambda: daemon.status().queue.bytes == 0)


class LargeConfigs(tunepool.Strategy):
    """This strategy names every config in turn. Since it may learn, no config is pickled before the search begins."""

    def start(self, scope):
        self._configs = [iter(map(scope.space.at, range(scope.space.size))) for _ in range(scope.cases)]

    def ask(self, case, count):
        return [config for _, config in zip(range(count), self._configs[case], strict=False)]


def test_cases_that_outgrow_their_room_start_over_and_all_finish(daemon, caplog):
    caplog.set_level(logging.WARNING, "tunepool")
    space = [(n, bytes([n]) * (900 << 10)) for n in range(4)]
    cases = {n: (n,) for n in range(3)}
    results = tunepool.sweep(lambda config, n: None, space, cases, strategy=LargeConfigs(), check=None)
    assert [statuses(result) for result in results.values()] == [["ok"] * 4] * 3
    assert "it starts over once there is more room" in daemon.coordinator.log
    assert "new connection" not in caplog.text


def test_a_search_fails_at_once_if_no_node_has_its_packages_and_runs_once_one_has(daemon, tmp_path, monkeypatch):
    install_package(tmp_path / "site", "team_kernels", "2.0")
    monkeypatch.syspath_prepend(tmp_path / "site")

    def fn(config):
        import team_kernels

        assert team_kernels.__file__.startswith(nodes_folder)

    nodes_folder = str(daemon.packages)
    (node,) = daemon.status().nodes
    with pytest.raises(RuntimeError, match=f"the node {node.name}: it lacks team_kernels 2.0"):
        tunepool.tune(fn, [0])
    record = install_package(daemon.packages, "team_kernels", "1.0")
    with pytest.raises(RuntimeError, match=r"it has team_kernels 1\.0, and this client has team_kernels 2\.0"):
        tunepool.tune(fn, [0])
    assert statuses(tunepool.tune(act, [0])) == ["ok"]
    (record / "METADATA").write_text("Name: team_kernels\nVersion: 2.0\n")
    assert statuses(tunepool.tune(fn, [0])) == ["ok"]


def test_a_node_on_the_clients_host_has_its_working_folder(daemon, tmp_path, monkeypatch):
    (tmp_path / "sizes.txt").write_text("7")
    monkeypatch.chdir(tmp_path)

    def fn(config):
        with open("sizes.txt") as file:
            assert file.read() == "7"

    assert statuses(tunepool.tune(fn, [0])) == ["ok"]


def test_removing_a_key_ends_its_search_and_its_node(daemon, tmp_path):
    key = new_key(daemon, "leaver")
    node = daemon.node(devices="none", key="leaver")
    bell = Doorbell(tmp_path)

    def stuck(config):
        bell.ring()
        signal.pause()

    with ThreadPoolExecutor() as threads:
        search = threads.submit(tunepool.tune, stuck, [0], pool=daemon.connect("leaver"))
        bell.wait()
        key.unlink()
        with pytest.raises(ConnectionError, match="the key leaver has been removed from its --allow folder"):
            search.result(PATIENCE)
    assert node.process.wait(PATIENCE) == 77
    assert "refused leaver at 127.0.0.1: the key leaver has been removed" in daemon.coordinator.log
    assert len(daemon.status().nodes) == 1


@pytest.mark.parametrize("has_spoken", [False, True])
def test_a_removed_keys_connection_is_closed_even_if_its_peer_would_keep_it(daemon, has_spoken):
    name = f"stayer-{has_spoken}"
    key = new_key(daemon, name)
    with closing(Connection(endpoint_for(daemon.address, daemon.key(name), daemon.server_key), name)) as connection:
        if has_spoken:
            ask(connection, m.AskStatus(), m.StatusReport)
        key.unlink()
        if not has_spoken:
            daemon.status()  # Any new connection has the folder read again.
            connection.send(m.AskStatus())
        with pytest.raises(Refused, match="has been removed"):
            connection.receive()
        assert connection._monitor.poll(PATIENCE * 1000)


def test_keys_stay_allowed_while_their_folder_cannot_be_read(daemon, monkeypatch, caplog):
    def fail(folder):
        raise OSError(errno.EMFILE, "Too many open files")

    allow_list = KeyAllowList(new_pair(), daemon.folder / "allowed")
    keys = allow_list.read()
    assert {"client", "node"} <= set(keys.values())
    with monkeypatch.context() as patch:
        patch.setattr("os.listdir", fail)
        assert allow_list.read() == allow_list.read() == keys
    assert caplog.text.count("Too many open files") == 1


def test_the_log_has_a_line_for_each_refusal(daemon):
    before = daemon.coordinator.log.count("is not allowed")
    for _ in range(3):
        with pytest.raises(ConnectionError):
            daemon.connect("stranger")
    until(lambda: daemon.coordinator.log.count("is not allowed") == before + 3)
    wrong_server = ("--server-key", daemon.folder / "stranger.key")
    assert "the server key is not" in tunepool_command(daemon.folder, "status", *wrong_server, status=1)
    daemon.coordinator.says("refused a connection that has the wrong server key")
