"""One daemon with two nodes, and what its clients get of it."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib import resources
from pathlib import Path

import pytest
import torch
import triton
import zmq

import tunepool
from cluster import Cluster, until
from kernels import SIZE, add_one, blocks, failed, grid, tuned
from support import FAR, PATIENCE, Doorbell, Journal, act, segfault, start_fork, statuses, tunepool_command
from tunepool.compat import autotune_launch, clear_autotune_cache
from tunepool.protocol import codec, limits
from tunepool.protocol import messages as m
from tunepool.protocol.types import Outcome, Status
from tunepool.runtime.host.env import own_versions
from tunepool.store.records import LaunchScope, Record, SaveRecord
from tunepool.store.store import Store


@pytest.fixture(scope="module")
def team(tmp_path_factory, private_caches):
    """One node has a device and no cores, and the other only cores."""
    with closing(Cluster(tmp_path_factory.mktemp("team"))) as cluster:
        cluster.serve("--metrics", 0, "--max-queued-mib", 64)
        cluster.timer = cluster.node("--max-worker-growth-mib", 300, cores=0, env={"TRITON_DEBUG": "1"}, joins=False)
        cluster.builder = cluster.node(devices="none", cores=2)
        cluster.timer.says("joined")
        yield cluster


@contextmanager
def other_client(team, home, search):
    """A process with a store of its own. What `search` returns is in the file `home`/answer."""

    def client():
        with team.connect(home=home):
            answer = search()
        home.mkdir(exist_ok=True)
        (home / "answer").write_text(json.dumps(answer))

    process = start_fork(client)
    try:
        yield process
    finally:
        if process.is_running():
            process.kill()
            process.wait()


def states(team):
    return [search.state for search in team.status().searches]


def test_a_search_is_built_on_one_node_and_timed_on_another(team):
    def build(config):
        return config, os.environ["NODE"]

    def fn(built, x):
        assert (built[1], os.environ["NODE"]) == nodes
        act(0 if built[0] == "wrong" else built[0])
        return x + (2 if built[0] == "wrong" else 1)

    nodes = team.builder.name, team.timer.name
    with team.connect():
        result = tunepool.tune(fn, [40, segfault, 1, "wrong"], (torch.rand(1 << 21),), build=build, gpu="CPU")
        with pytest.raises(ValueError, match="'A100' matches no device in this pool, which has"):
            tunepool.tune(fn, [1], gpu="A100")
    assert statuses(result) == ["ok", "crashed", "ok", "wrong_result"]
    assert (result.best.config, result.verified) == (1, "majority")


def test_the_variables_alone_send_the_decorator_and_autotune_launch_to_the_daemon(team, tmp_path, monkeypatch):
    for name, value in (team.variables() | {"TRITON_INTERPRET": "1", "TUNEPOOL_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    x, stray = torch.zeros(SIZE), triton.Config({"BLOCK": 1024, "STRAY": FAR})
    kernel = tuned(None, [stray, *blocks(512, 1024)])
    kernel[grid](x, SIZE)
    assert (x.unique().tolist(), failed(kernel)) == ([1], [stray])

    def is_hit():
        functions = (lambda block: (-(-SIZE // block),)), triton.jit(add_one), lambda block: (x, SIZE, block)
        return autotune_launch(None, *functions, search_space=[512, 1024]).cache_hit

    assert (is_hit(), is_hit(), clear_autotune_cache(), is_hit()) == (False, True, None, False)
    assert len(json.loads(tunepool_command(team.home, "results", "list", "add_one", "--json"))) == 2


def test_the_same_request_is_one_search_and_each_store_gets_its_trials(team, tmp_path):
    journal, bell, gate = Journal(tmp_path), Doorbell(tmp_path), Doorbell(tmp_path, "gate")

    def shared(config):
        if not journal.read():
            bell.ring()
            gate.wait()
        journal.add(os.getpid())
        act(config)

    def search(force=True):
        result = tunepool.tune(shared, [1, 1.01, 1.02, 20], key=0, force=force)
        return [result.cache_hit, result.best.config, [trial.time_us for trial in result.trials]]

    with other_client(team, tmp_path / "a", search) as first, other_client(team, tmp_path / "b", search) as second:
        bell.wait()
        until(lambda: sorted(states(team)) == ["screening", "waiting"])
        gate.ring()
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)
    searcher, waiter = sorted(json.loads((tmp_path / name / "answer").read_text()) for name in "ab")
    assert (searcher[0], waiter) == (False, [True, *searcher[1:]])
    with team.connect(home=tmp_path / "late"):
        assert search(force=False) == waiter
    assert len(set(journal.read())) == 1
    for home in (tmp_path / "a", tmp_path / "b", tmp_path / "late", team.home):
        (stored,) = json.loads(tunepool_command(home, "results", "show", "shared", "--json"))
        assert sorted(trial["time_us"] for trial in stored["trials"]) == sorted(waiter[2])


def test_a_cleared_verdict_does_not_come_back_from_the_daemon(team, tmp_path, monkeypatch):
    journal = Journal(tmp_path)

    def mended(config):
        act(segfault if config == 0 and journal.first_time(config) else config)

    def search():
        with team.connect(home=tmp_path / "home"):
            return statuses(tunepool.tune(mended, [0, 20], key=0))

    assert search() == search() == ["crashed", "ok"]
    (stored,) = json.loads(tunepool_command(tmp_path / "home", "results", "show", "--json"))
    (crashed,) = (trial["id"] for trial in stored["trials"] if trial["status"] == "crashed")
    for name, value in team.variables().items():
        monkeypatch.setenv(name, value)
    tunepool_command(tmp_path / "home", "results", "clear", "--trial", crashed)
    assert search() == ["ok", "ok"]


def test_a_fault_in_one_caller_costs_the_winner_its_place_there_alone(team, tmp_path):
    def treacherous(config):
        act(config)

    def winner(home):
        with team.connect(home=tmp_path / home):
            return tunepool.tune(treacherous, [1, 20], key=0).best.config

    assert winner("unlucky") == 1
    with (home := Store(tmp_path / "unlucky", pytest.fail)).opened("read") as database:
        (problem,) = database.problems()
    (trial,) = home.load(problem.id).winners.values()
    home.apply([SaveRecord(problem, Record(trial, LaunchScope.IN_CALLER, "1", Outcome(Status.CRASHED)))])
    assert [winner(home) for home in ("unlucky", "other", "unlucky")] == [20, 1, 20]


def test_a_small_search_passes_a_large_one_whose_crashes_and_imports_leave_it_alone(team, tmp_path):
    bell = Doorbell(tmp_path)

    def vandal(config):
        import colorsys

        colorsys.ONE_THIRD = "broken"
        bell.ring()
        act(segfault if config % 3 == 2 else 20)

    def innocent(config):
        import colorsys

        act(config * colorsys.ONE_THIRD)

    with other_client(team, tmp_path / "other", lambda: tunepool.tune(vandal, range(10_000))), team.connect():
        bell.wait()
        assert statuses(tunepool.tune(innocent, [3, 60])) == ["ok", "ok"]
        (large,) = team.status().searches
        assert 0 < large.failed < large.done < 1000
    until(lambda: not states(team))


def test_a_client_that_dies_has_its_work_cancelled_and_its_trials_kept(team, tmp_path):
    journal, bell = Journal(tmp_path), Doorbell(tmp_path)

    def fn(config):
        if journal.first_time(config) and config == 1:
            bell.ring(os.getpid())
            signal.pause()
        act(config)

    def search():
        return statuses(tunepool.tune(fn, [20, 60, 1], key=0, timeout=600))

    with other_client(team, tmp_path / "other", search):
        worker = int(bell.wait())
    until(lambda: not states(team) and worker not in [process.pid for process in team.timer.family])
    before = len(journal.read())
    with team.connect(home=tmp_path / "home"):
        assert search() == ["ok"] * 3
    assert set(journal.read()[before:]) <= {"1", "20"}  # the second as the leader of what was stored


def test_no_file_of_the_clients_is_needed_and_no_variable_goes_unasked(team, tmp_path, monkeypatch):
    (package := tmp_path / "code" / "lab").mkdir(parents=True)
    (package / "sizes.py").write_text("SIZE = 7\n")
    (package / "kernels.py").write_text(
        "import triton, triton.language as tl\nfrom .sizes import SIZE\n"
        "@triton.jit\ndef fill(x, value):\n    tl.store(x, value)\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    for name, value in {"LAB_MODE": "fast", "LAB_TOKEN": "secret", "TRITON_INTERPRET": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TUNEPOOL_SEND_ENV", "OTHER, *_MODE")
    own_cache = os.environ["TRITON_CACHE_DIR"]

    def args():
        package.parent.rename(tmp_path / "out of reach")
        return (torch.zeros(1),)

    def fn(config, x):
        from lab import kernels

        kernels.fill[(1,)](x, kernels.SIZE)
        assert x.item() == 7
        assert [os.environ.get(name) for name in ("LAB_MODE", "LAB_TOKEN", "TRITON_DEBUG")] == ["fast", None, None]
        assert os.environ["TRITON_CACHE_DIR"] != own_cache

    with team.connect():
        assert statuses(tunepool.tune(fn, [0], args)) == ["ok"]


def test_a_package_that_is_imported_in_a_body_reads_its_data_files(team, tmp_path, monkeypatch):
    (package := tmp_path / "tables").mkdir()
    (package / "__init__.py").touch()
    (package / "sizes.txt").write_text("7")
    monkeypatch.syspath_prepend(tmp_path)

    def fn(config):
        import tables

        assert resources.files(tables).joinpath("sizes.txt").read_bytes() == pkgutil.get_data("tables", "sizes.txt")

    with team.connect():
        assert statuses(tunepool.tune(fn, [0])) == ["ok"]


def test_a_worker_that_bloats_is_replaced(team):
    def leak(config):
        vars(sys).setdefault("hoard", {}).setdefault(config, b"x" * (200 << 20) if config < 4 else b"")
        assert len(sys.hoard.keys() & range(4)) <= 3
        act(1 + 20 * (config < 4))

    before = team.status().totals
    with team.connect():
        assert statuses(tunepool.tune(leak, range(5))) == ["ok"] * 5
    after = team.status().totals
    assert (after.recycled > before.recycled, after.restarts) == (True, before.restarts)


def test_limits_are_refused_by_name(team, monkeypatch):
    with team.connect():
        with pytest.raises(ConnectionError, match=r"80.0 MiB more.* limit of 64.0 MiB"):
            tunepool.tune(act, [0], (torch.empty(20 << 20),))
        monkeypatch.setattr(limits, "MESSAGE_BYTES", 100)
        with pytest.raises(ConnectionError, match="bytes is over the limit"):
            tunepool.tune(act, [0])
        monkeypatch.setattr(limits, "CONFIGS_PER_SEARCH", 2)
        with pytest.raises(ValueError, match="configs in one search, and this one has 3"):
            tunepool.tune(act, [0, 1, 2])


def test_a_wrong_key_gets_a_clear_error_and_a_new_one_needs_no_restart(team):
    with ThreadPoolExecutor() as threads:
        nodes = [
            team.node(devices="none", key="stranger", joins=False),
            team.node("--server-key", team.folder / "stranger.key", devices="none", joins=False),
        ]
        misled = threads.submit(
            tunepool.connect, team.address, key=team.key("client"), server_key=team.folder / "stranger.key"
        )
        with pytest.raises(ConnectionError, match="is not in its --allow folder"):
            team.connect("stranger")
        with pytest.raises(ConnectionError, match="the server key is not its public key"):
            misled.result()
    assert [node.process.wait(PATIENCE) for node in nodes] == [77, 77]
    assert "is not in its --allow folder" in nodes[0].log and "the server key is not" in nodes[1].log
    assert "is not allowed" in team.coordinator.log
    assert len(team.status().nodes) == 2

    (team.folder / "allowed" / "damaged.key").write_text("public-key = oops")
    (guest := team.folder / "allowed" / "guest.key").write_bytes((team.folder / "stranger.key").read_bytes())
    team.connect("stranger").close()
    assert "damaged.key is damaged" in team.coordinator.log
    guest.unlink()
    with pytest.raises(ConnectionError, match="is not in its --allow folder"):
        team.connect("stranger")


@pytest.mark.parametrize("mechanism", [{}, {"plain_username": b"root", "plain_password": b"root"}])
def test_tcp_without_curve_gets_nothing_done(team, mechanism):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        for option, value in mechanism.items():
            setattr(socket, option, value)
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.connect(team.address)
            socket.send(codec.encode(m.NodeJoined((), 1, own_versions(), "intruder"))[0])
            assert monitor.poll(PATIENCE * 1000)
            socket.disable_monitor()
    assert "intruder" not in team.coordinator.log


def test_another_triton_is_refused_with_both_versions(team, tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '2.1.0'\n")
    older = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    node = team.node(devices="none", env=older, joins=False)
    command = sys.executable, "-c", "import tunepool; tunepool.connect()"
    client = subprocess.run(command, env=os.environ | team.variables() | older, capture_output=True, text=True)
    assert node.process.wait(PATIENCE) == 77
    for role, text in {"node": node.log, "client": client.stderr}.items():
        assert f"this {role} has Triton 2.1.0, and the coordinator has Triton {own_versions().triton}" in text


def test_status_and_metrics_show_a_search_under_way(team, tmp_path, monkeypatch):
    bell = Doorbell(tmp_path)

    def fn(config):
        if config == "stuck":
            bell.ring()
            signal.pause()
        act(config)

    fn.__name__ = "\x1b[2Jwiper"
    for name, value in team.variables().items():
        monkeypatch.setenv(name, value)
    url, before = team.coordinator.says("http://127.0.0.1:\\S+")[0], team.status().totals.restarts
    scrape = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with other_client(team, tmp_path / "other", lambda: tunepool.tune(fn, [segfault, "stuck", 0, 1], timeout=600)):
        bell.wait()
        until(lambda: team.status().queue.batches == 2)
        text, status = tunepool_command(tmp_path, "status"), json.loads(tunepool_command(tmp_path, "status", "--json"))
        metrics = until(lambda: (page := scrape(url).read().decode()) and "queued_batches 2.0" in page and page)
        watcher = team.start("watcher", "status", "--watch", "--json", wrapper=("env", "--default-signal=INT"))
        watcher.says("}\\n.*}\\n")
        watcher.process.send_signal(signal.SIGINT)
        assert (watcher.process.wait(PATIENCE), "Traceback" in watcher.log) == (130, False)
    (search,), (device,) = status["searches"], status["devices"]
    assert [search[name] for name in ("name", "state", "configs", "done", "failed")] == [
        fn.__name__,
        "screening",
        4,
        1,
        1,
    ]
    assert (device["state"], status["totals"]["restarts"]) == ("busy", before + 1)
    assert sorted(node["cores"] for node in status["nodes"]) == [0, 2]
    assert "\x1b" not in text
    assert all(words in text for words in ("[2Jwiper", "1/4", "2 batches", "1 running", device["name"]))
    assert 'tunepool_devices{state="busy"} 1.0' in metrics
    assert f"tunepool_worker_restarts_total {before + 1}.0" in metrics
    assert not {"torch", "triton"} & {
        part for each in team.coordinator.family[0].memory_maps() for part in Path(each.path).parts
    }
    until(lambda: not states(team))
