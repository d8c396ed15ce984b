"""Nodes that Ray places.

Ray listens on every interface and looks beyond its host, so whatever imports it runs where there is only loopback.
"""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from pathlib import Path

import psutil
import pytest

import tunepool
from cluster import Cluster, Service, until
from support import Doorbell, Journal, act, start_script, statuses, survivors, tunepool_command
from tunepool.pool.remote import status_of

_SET_INTERFACE_FLAGS = 0x8914
_UP = 1


@pytest.fixture
def isolated():
    """Return a runner that calls a function of this file in new network and process namespaces.

    Every process that the function starts ends with it.
    """
    command = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs network and process namespaces")

    def run(function):
        source = f"import runpy; runpy.run_path({__file__!r})['on_loopback']({function.__name__!r})"
        # tmp_path is too long to hold Ray's sockets.
        with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
            variables = {"HOME": folder, "TMPDIR": folder, "RAY_TMPDIR": folder, "TUNEPOOL_HOME": f"{folder}/home"}
            variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
            # A shell is process 1, because it reaps orphans.
            process = start_script(folder, source, env=variables, wrapper=(*command, "sh", "-c", '"$@"; exit $?', "-"))
            try:
                output, errors = process.communicate()
            finally:
                process.kill()
                process.wait()
            print(output)
            assert process.returncode == 0, errors

    return run


def on_loopback(name):
    """Bring up the namespace's loopback interface, and call the function with this name."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It is also ignored after `ray start &` in a script.
    globals()[name](Path.cwd())


def programs(pattern):
    """Return the processes that run a module matching the pattern. The namespace hides those of other tests."""
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if any(fnmatch(word, pattern) for word in each.info["cmdline"] or ())]


def nodes():
    """Return the node processes."""
    return programs("tunepool.worker.node")


def leftovers(folder):
    """Return the names of the temporary folders that pools have left, apart from the shared locks."""
    return sorted(path.name for path in folder.glob("tunepool-*") if "locks" not in path.name)


@pytest.mark.slow
def test_a_search_survives_the_loss_of_one_of_two_hosts(isolated):
    isolated(lose_a_host)


@pytest.mark.slow
def test_a_daemon_on_a_cluster_replaces_nodes_reports_refusals_and_leaves_nothing(isolated):
    isolated(run_daemons_on_one_host)


@contextmanager
def ray_cluster(hosts):
    """Start a Ray cluster with this many hosts of two cores, and yield it with those hosts."""
    import ray.cluster_utils

    # Ray notices a lost host within three seconds, instead of fifteen.
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
    cluster = ray.cluster_utils.Cluster(shutdown_at_exit=False)
    cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=checks)
    hosts = [cluster.add_node(num_cpus=2) for _ in range(hosts)]
    with ray.init(cluster.address, log_to_driver=False):  # The caller may use Ray itself.
        yield cluster, hosts


def one_idle_host_remains():
    """Return whether Ray has the cores of one host free, and no process of tunepool's is left."""
    import ray

    return ray.available_resources().get("CPU") == 2 and not programs("tunepool.*")


def lose_a_host(folder):
    """Run a search that loses a host, and check that the other host ends up idle."""
    with ray_cluster(hosts=2) as (cluster, hosts):
        a_search_loses_a_host(folder, cluster, hosts)
        until(one_idle_host_remains)


def run_daemons_on_one_host(folder):
    """Run each daemon scenario on one cluster, and check after each that nothing is left."""
    with ray_cluster(hosts=1) as (cluster, _):
        a_search_loses_its_daemon(folder, cluster.address)
        until(one_idle_host_remains)
        left_by_the_killed_daemon = leftovers(folder)
        for step in (serve_replaces_a_node_and_drains, a_refusal_is_reported, all_ends_with_the_caller):
            step(folder, cluster.address)
            until(one_idle_host_remains)
            assert leftovers(folder) == left_by_the_killed_daemon


def pausing_once(folder):
    """Return a function to tune, and the bell that it rings with its pid when it first gets the config "pause"."""
    journal = Journal(folder)
    reached = Doorbell(folder)

    def fn(config):
        if config == "pause" and journal.first_time(config):
            reached.ring(os.getpid())
            signal.pause()
        act(1 if config == "fast" else 20)

    return fn, reached


def a_search_loses_a_host(folder, cluster, hosts):
    """Remove the host that a search is running on, and check that the search and the pool recover."""
    fn, reached = pausing_once(folder)
    with tunepool.Pool(["cpu", "cpu"], ray_address=cluster.address) as pool, ThreadPoolExecutor(1) as thread:

        def status():
            return status_of(pool._provider._endpoint)

        until(lambda: len(status().nodes) == 2)
        first = {node.name for node in status().nodes}
        search = thread.submit(tunepool.tune, fn, ["slow", "pause", "fast"], timeout=200)
        ancestors = {each.pid for each in psutil.Process(int(reached.wait())).parents()}
        (host,) = [each for each in hosts if each.all_processes["raylet"][0].process.pid in ancestors]
        cluster.remove_node(host, allow_graceful=False)
        assert statuses(search.result()) == ["ok"] * 3
        assert search.result().best.config == "fast"

        def has_replaced_the_node():
            names = {node.name for node in status().nodes}
            return len(names) == 2 and names != first

        until(has_replaced_the_node)


def a_search_loses_its_daemon(folder, address):
    """Kill the pool's daemon during a search, and check that the search still finishes."""
    fn, reached = pausing_once(folder)
    with tunepool.Pool(["cpu"], ray_address=address), ThreadPoolExecutor(1) as thread:
        search = thread.submit(tunepool.tune, fn, ["pause", "fast"], timeout=200)
        reached.wait()
        (daemon,) = programs("tunepool.daemon.ray_pool")
        daemon.kill()
        assert statuses(search.result()) == ["ok"] * 2


def serve_replaces_a_node_and_drains(folder, address):
    """Check that `serve --ray` replaces a killed node, and finishes a search after SIGTERM."""
    reached = Doorbell(folder, "reached")
    go_on = Doorbell(folder, "go-on")
    journal = Journal(folder)

    def fn(config):
        if journal.first_time("drain"):
            reached.ring()
            go_on.wait()

    with closing(Cluster(folder)) as daemon:
        daemon.address = "tcp://*:0"
        security = ("--key", daemon.key("coordinator"), "--allow", folder / "allowed")
        # The GPU node never comes, and must not delay the daemon's exit.
        request = ("--ray", "auto", "--devices", "cpu,cuda")
        serve = daemon.start("serve", "serve", *request, "--listen", daemon.address, *security)
        daemon.address = "tcp://127.0.0.1:" + serve.says(r"listening on tcp://\*:(\d+)")[1]
        (first,) = until(lambda: daemon.status().nodes)
        (node,) = nodes()
        node.kill()
        until(lambda: {node.name for node in daemon.status().nodes} - {first.name})
        with daemon.connect(), ThreadPoolExecutor(1) as thread:
            search = thread.submit(tunepool.tune, fn, [1])
            reached.wait()
            serve.process.terminate()
            serve.says("draining")
            go_on.ring()
            assert statuses(search.result()) == ["ok"]
        assert serve.process.wait() == 0
        assert "some nodes wait until it grows" in serve.log


def a_refusal_is_reported(folder, address):
    """Check the errors for a cluster without a GPU, and for a node with another Triton."""
    with pytest.raises(RuntimeError, match="the Ray cluster has no GPU"):
        tunepool.Pool(ray_address=address)
    other = folder / "other"
    other.mkdir()
    (other / "triton.py").write_text("__version__ = '0.1'")
    flags = ("--ray", address, "--devices", "cpu", "--listen", f"ipc://{folder}/private/socket")
    serve = Service(folder, ("serve", *flags), env={"PYTHONPATH": f"{other}:{os.environ['PYTHONPATH']}"})
    serve.says(r"cannot run: .*\n.* the coordinator has Triton 0\.1")
    assert serve.process.wait() == 1


def all_ends_with_the_caller(folder, address):
    """Check that killing the caller ends its daemon and its node, and that it never imports Ray."""
    source = f"""
        import sys, tunepool
        pool = tunepool.Pool(["cpu"], ray_address={address!r})
        print("ray" in sys.modules, flush=True)
        input()
    """
    caller = start_script(folder, source, stdin=subprocess.PIPE)
    assert caller.stdout.readline() == "False\n"
    family = until(nodes) + programs("tunepool.daemon.ray_pool")
    caller.kill()
    caller.communicate()
    assert survivors(family) == []


def test_an_address_where_nothing_listens_is_an_error_and_leaves_nothing(isolated):
    isolated(connect_to_a_closed_port)


def connect_to_a_closed_port(folder):
    with pytest.raises(RuntimeError, match=r"cannot join the Ray cluster at 127\.0\.0\.1:1: .*refused"):
        tunepool.Pool(ray_address="127.0.0.1:1")
    assert leftovers(folder) == []


def test_without_ray_the_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError(\"No module named 'ray'\")")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="extra `ray`"):
        tunepool.Pool(ray_address="auto")


@pytest.mark.parametrize(
    ("address", "devices", "words"),
    [
        ("", "cpu", "no Ray address"),
        ("local", "cpu", "no Ray address"),
        ("ray://127.0.0.1:10001", "cpu", "no Ray address"),
        ("auto", "cuda:0", "Ray chooses the devices"),
        ("auto", "none", "Ray chooses the devices"),
    ],
)
def test_a_bad_request_is_refused_at_once(tmp_path, address, devices, words):
    with pytest.raises(ValueError, match=words):
        tunepool.Pool(devices, ray_address=address)
    assert words in tunepool_command(tmp_path, "serve", "--ray", address, "--devices", devices, status=1)
