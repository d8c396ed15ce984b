"""One daemon with two nodes, as its clients see it."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import resources
from pathlib import Path

import pytest
import torch
import triton
import zmq

import tunepool
from cluster import Cluster, until
from kernels import SIZE, add_one, blocks, failed, grid, tuned
from support import FAR, PATIENCE, Doorbell, Journal, act, segfault, statuses, tunepool_command
from tunepool.compat import autotune_launch, clear_autotune_cache
from tunepool.protocol import codec, limits
from tunepool.protocol import messages as m
from tunepool.protocol.types import Outcome, Status
from tunepool.runtime.host.env import own_versions
from tunepool.store.records import LaunchScope, Record, SaveRecord
from tunepool.store.store import Store


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, private_caches):
    """Start a daemon with two nodes: `device_node` has a device and no cores, and `compile_node` only cores."""
    with closing(Cluster(tmp_path_factory.mktemp("daemon"))) as cluster:
        cluster.serve("--metrics", 0, "--max-queued-mib", 64)
        flags = ("--max-worker-growth-mib", 300)
        cluster.device_node = cluster.node(*flags, cores=0, env={"TRITON_DEBUG": "1"}, joins=False)
        cluster.compile_node = cluster.node(devices="none", cores=2)
        cluster.device_node.says("joined")
        yield cluster


def states(daemon):
    """Return the state of each of the daemon's searches."""
    return [search.state for search in daemon.status().searches]


def test_a_search_is_built_on_one_node_and_timed_on_another(daemon):
    def build(config):
        return config, os.environ["NODE"]

    def fn(built, x):
        assert (built[1], os.environ["NODE"]) == nodes
        act(0 if built[0] == "wrong" else built[0])
        return x + (2 if built[0] == "wrong" else 1)

    nodes = (daemon.compile_node.name, daemon.device_node.name)
    with daemon.connect():
        result = tunepool.tune(fn, [40, segfault, 1, "wrong"], (torch.rand(1 << 21),), build=build, gpu="CPU")
    assert statuses(result) == ["ok", "crashed", "ok", "wrong_result"]
    assert result.best.config == 1
    assert result.verified == "majority"


def test_a_gpu_model_that_the_daemon_lacks_is_refused(daemon):
    with daemon.connect(), pytest.raises(ValueError, match="'A100' matches no device in this pool, which has"):
        tunepool.tune(act, [1], gpu="A100")


def test_the_variables_alone_send_the_decorator_and_autotune_launch_to_the_daemon(daemon, tmp_path, monkeypatch):
    for name, value in (daemon.variables() | {"TRITON_INTERPRET": "1", "TUNEPOOL_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    x = torch.zeros(SIZE)
    stray = triton.Config({"BLOCK": 1024, "STRAY": FAR})
    kernel = tuned(None, [stray, *blocks(512, 1024)])
    kernel[grid](x, SIZE)
    assert x.unique().tolist() == [1]
    assert failed(kernel) == [stray]

    def is_hit():
        result = autotune_launch(
            None,
            grid_fn=lambda block: (triton.cdiv(SIZE, block),),
            kernel=triton.jit(add_one),
            args_fn=lambda block: (x, SIZE, block),
            search_space=[512, 1024],
        )
        return result.cache_hit

    assert not is_hit()
    assert is_hit()
    assert clear_autotune_cache() is None
    assert not is_hit()
    assert len(json.loads(tunepool_command(daemon.home, "results", "list", "add_one", "--json"))) == 2


def test_the_same_request_is_one_search_and_each_store_gets_its_trials(daemon, tmp_path):
    journal = Journal(tmp_path)
    bell = Doorbell(tmp_path)
    gate = Doorbell(tmp_path, "gate")

    def shared(config):
        if not journal.read():
            bell.ring()
            gate.wait()
        journal.add(os.getpid())
        act(config)

    def search(force=True):
        result = tunepool.tune(shared, [1, 1.01, 1.02, 20], key=0, force=force)
        return [result.cache_hit, result.best.config, [trial.time_us for trial in result.trials]]

    with daemon.other_client(tmp_path / "a", search) as first, daemon.other_client(tmp_path / "b", search) as second:
        bell.wait()
        until(lambda: sorted(states(daemon)) == ["screening", "waiting"])
        gate.ring()
        assert first.wait(PATIENCE) == 0
        assert second.wait(PATIENCE) == 0
    searcher, waiter = sorted(json.loads((tmp_path / name / "answer").read_text()) for name in "ab")
    assert searcher[0] is False
    assert waiter == [True, *searcher[1:]]
    with daemon.connect(home=tmp_path / "late"):
        assert search(force=False) == waiter
    assert len(set(journal.read())) == 1
    for home in (tmp_path / "a", tmp_path / "b", tmp_path / "late", daemon.home):
        (stored,) = json.loads(tunepool_command(home, "results", "show", "shared", "--json"))
        assert sorted(trial["time_us"] for trial in stored["trials"]) == sorted(waiter[2])


def test_a_cleared_verdict_does_not_come_back_from_the_daemon(daemon, tmp_path, monkeypatch):
    journal = Journal(tmp_path)

    def crashes_once(config):
        act(segfault if config == 0 and journal.first_time(config) else config)

    def search():
        with daemon.connect(home=tmp_path / "home"):
            return statuses(tunepool.tune(crashes_once, [0, 20], key=0))

    assert search() == search() == ["crashed", "ok"]
    (stored,) = json.loads(tunepool_command(tmp_path / "home", "results", "show", "--json"))
    (crashed,) = (trial["id"] for trial in stored["trials"] if trial["status"] == "crashed")
    for name, value in daemon.variables().items():
        monkeypatch.setenv(name, value)
    tunepool_command(tmp_path / "home", "results", "clear", "--trial", crashed)
    assert search() == ["ok", "ok"]


def test_a_fault_in_one_caller_rejects_the_winner_only_for_that_caller(daemon, tmp_path):
    def faults_in_one_caller(config):
        act(config)

    def winner(home):
        with daemon.connect(home=tmp_path / home):
            return tunepool.tune(faults_in_one_caller, [1, 20], key=0).best.config

    assert winner("unlucky") == 1
    store = Store(tmp_path / "unlucky", pytest.fail)
    with store.opened("read") as database:
        (problem,) = database.problems()
    (trial,) = store.load(problem.id).winners.values()
    store.apply([SaveRecord(problem, Record(trial, LaunchScope.IN_CALLER, "1", Outcome(Status.CRASHED)))])
    assert [winner(home) for home in ("unlucky", "other", "unlucky")] == [20, 1, 20]


def test_a_small_search_overtakes_a_large_one_and_is_unharmed_by_its_crashes_and_imports(daemon, tmp_path):
    bell = Doorbell(tmp_path)

    def breaks_a_module(config):
        import colorsys

        colorsys.ONE_THIRD = "broken"
        bell.ring()
        act(segfault if config % 3 == 2 else 20)

    def uses_the_module(config):
        import colorsys

        act(config * colorsys.ONE_THIRD)

    with (
        daemon.other_client(tmp_path / "other", lambda: tunepool.tune(breaks_a_module, range(10_000))),
        daemon.connect(),
    ):
        bell.wait()
        assert statuses(tunepool.tune(uses_the_module, [3, 60])) == ["ok", "ok"]
        (large,) = daemon.status().searches
        assert 0 < large.failed < large.done < 1000
    until(lambda: not states(daemon))


def test_a_client_that_dies_has_its_work_cancelled_and_its_trials_kept(daemon, tmp_path):
    journal = Journal(tmp_path)
    bell = Doorbell(tmp_path)

    def fn(config):
        if journal.first_time(config) and config == 1:
            bell.ring(os.getpid())
            signal.pause()
        act(config)

    def search():
        return statuses(tunepool.tune(fn, [20, 60, 1], key=0, timeout=600))

    with daemon.other_client(tmp_path / "other", search):
        worker = int(bell.wait())
    until(lambda: not states(daemon) and worker not in [process.pid for process in daemon.device_node.family])
    before = len(journal.read())
    with daemon.connect(home=tmp_path / "home"):
        assert search() == ["ok"] * 3
    assert set(journal.read()[before:]) <= {"1", "20"}  # Config 20 runs again because it led the stored trials.


def test_workers_need_none_of_the_clients_files_and_get_only_the_variables_that_it_sends(daemon, tmp_path, monkeypatch):
    package = tmp_path / "code" / "lab"
    package.mkdir(parents=True)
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

    with daemon.connect():
        assert statuses(tunepool.tune(fn, [0], args)) == ["ok"]


def test_a_package_that_is_imported_in_a_body_reads_its_data_files(daemon, tmp_path, monkeypatch):
    package = tmp_path / "tables"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "sizes.txt").write_text("7")
    monkeypatch.syspath_prepend(tmp_path)

    def fn(config):
        import tables

        assert resources.files(tables).joinpath("sizes.txt").read_bytes() == pkgutil.get_data("tables", "sizes.txt")

    with daemon.connect():
        assert statuses(tunepool.tune(fn, [0])) == ["ok"]


def test_a_worker_that_leaks_memory_is_replaced(daemon):
    def leak(config):
        vars(sys).setdefault("hoard", {}).setdefault(config, b"x" * (200 << 20) if config < 4 else b"")
        assert len(sys.hoard.keys() & range(4)) <= 3
        act(1 + 20 * (config < 4))

    before = daemon.status().totals
    with daemon.connect():
        assert statuses(tunepool.tune(leak, range(5))) == ["ok"] * 5
    after = daemon.status().totals
    assert after.recycled > before.recycled
    assert after.restarts == before.restarts


def test_a_request_over_a_limit_is_refused_with_that_limit_named(daemon, monkeypatch):
    with daemon.connect():
        with pytest.raises(ConnectionError, match=r"80.0 MiB of inputs.* limit of 64.0 MiB"):
            tunepool.tune(act, [0], (torch.empty(20 << 20),))
        monkeypatch.setattr(limits, "MESSAGE_BYTES", 100)
        with pytest.raises(ConnectionError, match="bytes is over the limit"):
            tunepool.tune(act, [0])
        monkeypatch.setattr(limits, "CONFIGS_PER_SEARCH", 2)
        with pytest.raises(ValueError, match="configs in one search, and this one has 3"):
            tunepool.tune(act, [0, 1, 2])


def test_a_wrong_key_gets_a_clear_error(daemon):
    with ThreadPoolExecutor() as threads:
        nodes = [
            daemon.node(devices="none", key="stranger", joins=False),
            daemon.node("--server-key", daemon.folder / "stranger.key", devices="none", joins=False),
        ]
        misled = threads.submit(
            tunepool.connect, daemon.address, key=daemon.key("client"), server_key=daemon.folder / "stranger.key"
        )
        with pytest.raises(ConnectionError, match="is not in its --allow folder"):
            daemon.connect("stranger")
        with pytest.raises(ConnectionError, match="the server key is not its public key"):
            misled.result()
    assert [node.process.wait(PATIENCE) for node in nodes] == [77, 77]
    assert "is not in its --allow folder" in nodes[0].log
    assert "the server key is not" in nodes[1].log
    assert "is not allowed" in daemon.coordinator.log
    assert len(daemon.status().nodes) == 2


def test_keys_are_allowed_and_revoked_without_a_restart(daemon):
    (daemon.folder / "allowed" / "damaged.key").write_text("public-key = oops")
    guest = daemon.folder / "allowed" / "guest.key"
    guest.write_bytes((daemon.folder / "stranger.key").read_bytes())
    daemon.connect("stranger").close()
    assert "damaged.key is damaged" in daemon.coordinator.log
    guest.unlink()
    with pytest.raises(ConnectionError, match="is not in its --allow folder"):
        daemon.connect("stranger")


@pytest.mark.parametrize("mechanism", [{}, {"plain_username": b"root", "plain_password": b"root"}])
def test_a_tcp_connection_without_curve_is_dropped(daemon, mechanism):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        for option, value in mechanism.items():
            setattr(socket, option, value)
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.connect(daemon.address)
            socket.send(codec.encode(m.NodeJoined((), 1, own_versions(), "intruder"))[0])
            assert monitor.poll(PATIENCE * 1000)
            socket.disable_monitor()
    assert "intruder" not in daemon.coordinator.log


def test_another_triton_is_refused_with_both_versions(daemon, tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '2.1.0'\n")
    older = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    node = daemon.node(devices="none", env=older, joins=False)
    command = (sys.executable, "-c", "import tunepool; tunepool.connect()")
    client = subprocess.run(command, env=os.environ | daemon.variables() | older, capture_output=True, text=True)
    assert node.process.wait(PATIENCE) == 77
    for role, text in {"node": node.log, "client": client.stderr}.items():
        assert f"this {role} has Triton 2.1.0, and the coordinator has Triton {own_versions().triton}" in text


def test_status_and_metrics_show_a_search_under_way(daemon, tmp_path, monkeypatch):
    bell = Doorbell(tmp_path)

    def fn(config):
        if config == "stuck":
            bell.ring()
            signal.pause()
        act(config)

    fn.__name__ = "\x1b[2Jwiper"
    for name, value in daemon.variables().items():
        monkeypatch.setenv(name, value)
    url = daemon.coordinator.says("http://127.0.0.1:\\S+")[0]
    before = daemon.status().totals.restarts
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def metrics_with_both_batches():
        page = opener.open(url).read().decode()
        return page if "queued_batches 2.0" in page else None

    with daemon.other_client(tmp_path / "other", lambda: tunepool.tune(fn, [segfault, "stuck", 0, 1], timeout=600)):
        bell.wait()
        until(lambda: daemon.status().queue.batches == 2)
        text = tunepool_command(tmp_path, "status")
        status = json.loads(tunepool_command(tmp_path, "status", "--json"))
        metrics = until(metrics_with_both_batches)
        watcher = daemon.start("watcher", "status", "--watch", "--json", wrapper=("env", "--default-signal=INT"))
        watcher.says("}\\n.*}\\n")
        watcher.process.send_signal(signal.SIGINT)
        assert watcher.process.wait(PATIENCE) == 130
        assert "Traceback" not in watcher.log
    (search,) = status["searches"]
    (device,) = status["devices"]
    expected = {"name": fn.__name__, "state": "screening", "configs": 4, "done": 1, "failed": 1}
    assert {name: search[name] for name in expected} == expected
    assert device["state"] == "busy"
    assert status["totals"]["restarts"] == before + 1
    assert sorted(node["cores"] for node in status["nodes"]) == [0, 2]
    assert "\x1b" not in text
    assert all(words in text for words in ("[2Jwiper", "1/4", "2 batches", "1 running", device["name"]))
    assert 'tunepool_devices{state="busy"} 1.0' in metrics
    assert f"tunepool_worker_restarts_total {before + 1}.0" in metrics

    # The coordinator has served all this without loading torch or Triton.
    mapped = daemon.coordinator.family[0].memory_maps()
    assert not {"torch", "triton"} & {part for each in mapped for part in Path(each.path).parts}
    until(lambda: not states(daemon))
