"""The options and fixtures that all tests share."""

import os
import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest
import torch

import tunepool
from cluster import Cluster
from program import Program
from tunepool.search import fallback


def pytest_addoption(parser):
    parser.addoption("--kill-rounds", type=int, default=2, help="how many seeded searches have a process killed")
    parser.addoption("--through-daemon", action="store_true", help="the shared pools are daemons, reached by TCP")


def pytest_generate_tests(metafunc):
    if "kill_round" in metafunc.fixturenames:
        metafunc.parametrize("kill_round", range(metafunc.config.getoption("kill_rounds")))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_ray.py")  # The longest test must not start last.
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run pytest -m alone"))


@pytest.fixture(scope="session", autouse=True)
def private_caches(request, tmp_path_factory):
    """Keep the tests away from the developer's own store, Triton cache and variables."""
    with pytest.MonkeyPatch.context() as patch:
        ours = [name for name in os.environ if name.startswith("TUNEPOOL_")]
        for name in [*ours, "TRITON_INTERPRET", "TRITON_DEBUG"]:
            patch.delenv(name, raising=False)
        patch.setenv("TUNEPOOL_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TUNEPOOL_EARLY_START", "0")  # by default that depends on the host's cores
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # the workers' idle threads would spin on other tests' cores
        if request.config.getoption("through_daemon"):
            patch.setenv("TUNEPOOL_SEND_ENV", "*")
        yield


@pytest.fixture(autouse=True)
def no_fallback_announced():
    """Let each test see a kernel's fallback warning, which a process gives only once."""
    fallback._announced.clear()


def shared_pool(request, tmp_path_factory, device):
    """Yield a pool with one device. It is a private pool, or a daemon under `--through-daemon`."""
    with ExitStack() as stack:
        if request.config.getoption("through_daemon"):
            cluster = stack.enter_context(closing(Cluster(tmp_path_factory.mktemp("daemon"))))
            cluster.serve()
            cluster.node(devices=device, cores=2)
            yield cluster.connect()
        else:
            yield stack.enter_context(closing(tunepool.Pool([device])))


@pytest.fixture(scope="session")
def cpu_pool(request, tmp_path_factory, private_caches):
    yield from shared_pool(request, tmp_path_factory, "cpu")


@pytest.fixture(scope="session")
def gpu_pool(request, tmp_path_factory, private_caches):
    yield from shared_pool(request, tmp_path_factory, "cuda:0")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Return where Triton kernels run: in the interpreter on a cpu worker, or on the GPU."""
    if request.param == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param


@pytest.fixture
def pool(request, device):
    """Return the shared pool that has `device`."""
    return request.getfixturevalue("cpu_pool" if device == "cpu" else "gpu_pool")


@pytest.fixture
def default_pool(pool, monkeypatch):
    """Make the shared pool the default, as `with pool:` does, but leave it open for other tests."""
    monkeypatch.setattr("tunepool.pool.pool._entered", [pool])
    return pool


@pytest.fixture
def installed(default_pool, monkeypatch):
    """Have `install()` in effect, with every search forced to run."""
    monkeypatch.setenv("TUNEPOOL_FORCE", "1")
    tunepool.install()
    yield
    tunepool.uninstall()


@pytest.fixture
def program(tmp_path, device):
    return Program(tmp_path, device)


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def unshare(tmp_path):
    """Return the prefix that runs a command in a mount namespace of its own, or skip the test."""
    command = ("unshare", "--map-root-user", "--mount")
    if not shutil.which("unshare") or subprocess.run([*command, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("needs a mount namespace")
    return command
