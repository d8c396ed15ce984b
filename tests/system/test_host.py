"""Trouble on the host: pauses, cleaned folders, frozen processes, resource limits, and workers left in a bad state."""

import io
import os
import pwd
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import types
from unittest import mock

import psutil
import pytest
import torch

import tunepool
from support import Doorbell, Journal, act, segfault, statuses, tunepool_command
from tunepool.protocol.types import MemoryKind, Status
from tunepool.runtime.backends import cuda as cuda_backend
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.host import env
from tunepool.worker.node.host import cgroup_limits


def processes_of(pool):
    """Return a private pool's processes: the coordinator, the node, and then their descendants."""
    programs = [psutil.Process(each.pid) for each in pool._provider._running._processes.values()]
    return [*programs, *(child for program in programs for child in program.children(recursive=True))]


@pytest.mark.parametrize(("launch", "order"), [(1, 1), (2, -1)], ids=["checked launch", "sample"])
def test_pausing_the_whole_pool_costs_a_config_nothing(tmp_path, launch, order):
    journal = Journal(tmp_path)
    running = Doorbell(tmp_path, "running")
    resumed = Doorbell(tmp_path, "resumed")

    def fn(milliseconds):
        if milliseconds == 0:
            journal.add("launch")
            if len(journal.read()) == launch:
                running.ring()
                resumed.wait()
        act(milliseconds)

    def pause():
        running.wait()
        processes = processes_of(pool)
        for process in processes:
            process.suspend()
        time.sleep(2.5)  # The pause is longer than the timeout.
        for process in processes[::order]:
            process.resume()
        resumed.ring()

    with tunepool.Pool(["cpu"]) as pool:
        threading.Thread(target=pause, daemon=True).start()
        result = tunepool.tune(fn, [20, 0], timeout=2)
    assert statuses(result) == ["ok", "ok"]
    assert result.best.config == 0


@pytest.mark.parametrize("removed", ["", "tunepool-*/socket"], ids=["the temporary folder", "the socket"])
@pytest.mark.slow
def test_a_cleaned_temporary_folder_leads_to_a_new_pool(tmp_path_factory, monkeypatch, removed):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with tunepool.Pool(["cpu"]):
        tunepool.tune(act, [0, 1])
        if removed:
            next(folder.glob(removed)).unlink()
        else:
            shutil.rmtree(folder)
        assert statuses(tunepool.tune(act, [0, 1])) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("role", "limit", "words"),
    [
        (0, "FROZEN_SECONDS", "coordinator has been frozen"),
        pytest.param(1, "FROZEN_SECONDS", "node has been frozen", marks=pytest.mark.slow),
        pytest.param(0, "SILENT_SECONDS", "coordinator has not run", marks=pytest.mark.slow),
    ],
)
def test_a_frozen_coordinator_or_node_leads_to_a_new_pool(monkeypatch, caplog, role, limit, words):
    monkeypatch.setattr(f"tunepool.pool.local.{limit}", 3)
    with tunepool.Pool(["cpu"]) as pool:
        tunepool.tune(act, [0, 1])
        old = processes_of(pool)
        old[role].suspend()
        assert statuses(tunepool.tune(act, [segfault, 1])) == ["crashed", "ok"]
    assert words in caplog.text
    assert not any(process.is_running() for process in old[:2])


def test_a_workers_output_takes_no_disk_and_its_end_is_kept_without_nul_bytes(cpu_pool):
    def fn(config):
        if config == "chatty":
            for _ in range(50):
                print("x" * (1 << 20))
            print(f"\0\0on disk: {os.fstat(1).st_blocks}", flush=True)
            os.abort()
        if config == "raises":
            raise ValueError("a\0b")
        print("an earlier config's output")

    _, chatty, raises = tunepool.tune(fn, ["quiet", "chatty", "raises"], pool=cpu_pool).trials
    assert "\non disk: 0\n" in chatty.detail
    assert raises.detail.startswith("ValueError: ab")
    assert "\0" not in chatty.detail


def test_a_crash_is_reported_without_the_output_of_earlier_configs(cpu_pool):
    def fn(config):
        print("printed by", config)
        if config == "second":
            os.abort()

    detail = tunepool.tune(fn, ["first", "second"], pool=cpu_pool).trials[1].detail
    assert "printed by second" in detail
    assert "printed by first" not in detail


def leak_descriptors():
    for _ in range(300):
        os.open(os.devnull, os.O_RDONLY)


def leak_threads():
    for _ in range(100):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


STATE_CHANGES = {
    "descriptors": leak_descriptors,
    "their limit": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)),
    "a closed stream": lambda: sys.stdout.close(),
    "a replaced stream": lambda: setattr(sys, "stderr", io.StringIO()),
    "a redirected stream": lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2),
    "a closed input": lambda: sys.stdin.close(),
    "a stream that does not block": lambda: os.set_blocking(1, False),
    "torch's threads": lambda: torch.set_num_threads(torch.get_num_threads() + 1),
    "threads": leak_threads,
    "the CUDA stream": lambda: torch.cuda.set_stream(torch.cuda.Stream()),
}


@pytest.mark.parametrize("name", STATE_CHANGES)
def test_a_worker_whose_state_a_config_has_changed_is_replaced(device, pool, tmp_path, name):
    if name == "the CUDA stream" and device == "cpu":
        pytest.skip("needs a GPU")
    journal = Journal(tmp_path)
    change_state = STATE_CHANGES[name]

    def fn(config):
        if config == "changes" and not journal.read():
            journal.add(os.getpid())
            change_state()
        elif config == "next":
            assert journal.read() != [str(os.getpid())]

    assert statuses(tunepool.tune(fn, ["changes", "next"], pool=pool)) == ["ok", "ok"]


def test_state_that_an_args_function_sets_lasts_only_for_its_search(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def make():
        torch.set_num_threads(7)
        journal.add(os.getpid())
        return ()

    def fn(threads):
        assert (torch.get_num_threads() == 7) == (threads == 7)

    assert statuses(tunepool.tune(fn, [7, 7.0], make, pool=cpu_pool)) == ["ok", "ok"]
    assert len(journal.read()) == 1
    assert statuses(tunepool.tune(fn, [0, 1], pool=cpu_pool))[-1] == "ok"


@pytest.mark.parametrize("handled", [FileNotFoundError, ImportError, MemoryError, tunepool.TooLarge])
def test_a_compile_error_inside_an_except_block_is_blamed_on_the_config(cpu_pool, handled):
    def build(config):
        try:
            raise handled("no cached binary")
        except handled as error:
            if config == "own":
                subprocess.run(["false"], check=True)
            if config == "from the host":
                raise RuntimeError("cannot compile") from error

    result = tunepool.tune(bool, ["sound", "own", "from the host"], build=build, pool=cpu_pool)
    expected = {MemoryError: "out_of_memory", tunepool.TooLarge: "too_large"}.get(handled, "error")
    assert statuses(result) == ["ok", "compile_error", expected]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to take a user id that has no entry")
def test_a_user_without_a_home_searches_and_keeps_results(tmp_path_factory):
    uid = max(entry.pw_uid for entry in pwd.getpwall() if entry.pw_uid < 60_000) + 1
    code = f"""if True:
    import os, tunepool
    os.setresuid({uid}, 0, 0)  # Only the real id changes, so that this Python stays readable.
    with tunepool.Pool(["cpu"]):
        print([tunepool.tune(abs, [1, 2], key=1).cache_hit for _ in range(2)])
    """
    unset = ("HOME", "TUNEPOOL_HOME", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment["TMPDIR"] = str(tmp_path_factory.mktemp("t"))
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.stdout == "[False, True]\n", process.stderr
    assert process.stderr.count("Set TUNEPOOL_HOME") == 1


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/cpu.max": "250000 100000", "slurm/job/step/cpu.max": "max 100000"}, [3]),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 5 << 30, "other/memory.max": 1}, [5]),
        ("0::/not/mounted/here", {"cpu.max": "200000 100000"}, [2]),
        (
            "5:memory:/job\n4:cpu,cpuacct:/job/task\n1:name=systemd:/",
            {
                "memory/job/memory.limit_in_bytes": 6 << 30,
                "cpu/job/cpu.cfs_quota_us": 400_000,
                "cpu/job/cpu.cfs_period_us": 100_000,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100_000,
            },
            [4, 6],
        ),
    ],
)
def test_the_limits_of_every_cgroup_above_the_process_count(tmp_path, membership, files, limits):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert sorted(cgroup_limits(tmp_path, tmp_path / "membership")) == limits


def test_the_gpu_watchdogs_error_is_a_timeout():
    found = [cuda_driver.DriverError("", code).status for code in (702, 700, 999)]
    assert found == [Status.TIMEOUT, Status.CRASHED, Status.ERROR]


@pytest.mark.seam
def test_the_limit_on_shared_memory_comes_from_tritons_attribute():
    import triton

    has_oversized = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
    assert cuda_driver._shared_memory_attribute(10, 7) == (150 if has_oversized else 97)
    assert cuda_driver._shared_memory_attribute(9, 0) == 97


@pytest.mark.parametrize(("has_pipe", "attribute"), [(False, 0), (True, 0), (False, 1)])
def test_mps_is_warned_of_once(tmp_path, monkeypatch, caplog, has_pipe, attribute):
    monkeypatch.setattr(env, "mps_pipe_folder", lambda: tmp_path)
    monkeypatch.setattr(cuda_driver, "visible_gpus", lambda: ["a GPU"])
    monkeypatch.setattr(cuda_driver, "_integer", lambda function, *arguments: attribute * (arguments[0] == 133))
    if has_pipe:
        (tmp_path / "control").touch()
    cuda_driver.warn_if_under_mps.cache_clear()
    for _ in range(2):
        cuda_driver.warn_if_under_mps()
    assert caplog.text.count("NVIDIA MPS") == (has_pipe or attribute)


@pytest.mark.parametrize("is_under_mps", [False, True])
def test_under_mps_only_host_memory_gets_guard_pages(monkeypatch, is_under_mps):
    gpu = types.SimpleNamespace(id="a GPU")
    monkeypatch.setattr(cuda_driver, "visible_gpus", lambda: [gpu])
    monkeypatch.setattr(cuda_driver, "is_under_mps", lambda: is_under_mps)
    monkeypatch.setattr(cuda_backend, "flush_buffer", lambda: None)
    monkeypatch.setattr(cuda_backend, "triton", mock.Mock())
    backend = cuda_backend.CudaBackend(gpu)
    assert (backend.page_allocator(MemoryKind.GPU) is None) == is_under_mps
    assert backend.page_allocator(MemoryKind.HOST) is not None


def test_the_package_and_the_command_report_the_installed_version(tmp_path):
    from importlib.metadata import version

    assert tunepool.__version__ == version("tunepool")
    assert tunepool_command(tmp_path, "--version") == f"tunepool {tunepool.__version__}\n"
