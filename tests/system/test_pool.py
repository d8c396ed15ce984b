"""Private pools: how their devices share work, and how they start, recover and end."""

import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tunepool
from support import Doorbell, Journal, act, run_script, start_script, statuses, survivors


def test_free_devices_take_the_work_and_the_finalists_are_timed_on_one(tmp_path):
    journal = Journal(tmp_path)
    bell = Doorbell(tmp_path)

    def fn(config):
        # The device that takes config 0 is stuck until the other has done all the rest.
        is_first_on_this_worker = journal.first_time(f"{config} {os.getpid()}")
        new = is_first_on_this_worker and sum(entry.startswith(f"{config} ") for entry in journal.read()) == 1
        if new and config == 0:
            bell.wait()
        elif new and config == 5:
            bell.ring()
        act(1)

    with tunepool.Pool(["cpu", "cpu"]):
        result = tunepool.tune(fn, range(6))
    launches = [entry.split() for entry in journal.read()]
    first_worker = dict(reversed(launches))
    assert statuses(result) == ["ok"] * 6
    assert len({first_worker[str(config)] for config in range(1, 6)} - {first_worker["0"]}) == 1
    finalists = [trial for trial in result.trials if len(trial.samples) == len(result.best.samples)]
    in_final = len(finalists) * len(result.best.samples)
    assert len({worker for _, worker in launches[-in_final:]}) == 1


def test_a_device_that_cannot_load_is_reported_and_its_work_moves(tmp_path, caplog):
    bell = Doorbell(tmp_path)

    def make():
        try:
            os.mkdir(tmp_path / "taken")
        except FileExistsError:
            bell.wait()
            return ()
        bell.ring()
        raise OSError("this device is on fire")

    with tunepool.Pool(["cpu", "cpu"]):
        assert statuses(tunepool.tune(act, [1, 2, 3], make)) == ["ok"] * 3
    assert "is out of service: cannot load the inputs: OSError: this device is on fire" in caplog.text


def test_workers_that_cannot_start_give_their_reason(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('torch is broken today')")
    monkeypatch.syspath_prepend(tmp_path)
    with (
        tunepool.Pool(["cpu"]),
        pytest.raises(RuntimeError, match=r"(?s)cannot start.*torch is broken today"),
    ):
        tunepool.tune(act, [0])


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        (["tpu:0"], "unknown device 'tpu:0'"),
        (["cpu", "cuda:99"], "unknown device 'cuda:99'"),
        ("cpu,gpu", "unknown device 'gpu'"),
        ([], "the list of devices is empty"),
    ],
)
def test_bad_devices_are_named_and_start_nothing(devices, words):
    before = psutil.Process().children()
    with pytest.raises(ValueError, match=words):
        tunepool.Pool(devices)
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_a_pool_outlives_its_thread_a_fork_and_its_coordinator_and_leaves_nothing(tmp_path):
    before = set(psutil.Process().children())
    with ThreadPoolExecutor() as threads:
        pool = threads.submit(tunepool.Pool, ["cpu"]).result()
    with pool:
        assert tunepool.tune(act, [0]).best.status == "ok"
        programs = set(psutil.Process().children()) - before

        # A forked child that closes the pool does not close the parent's.
        child = os.fork()
        if child == 0:
            pool.close()
            os._exit(0)
        os.waitpid(child, 0)
        (coordinator,) = (process for process in programs if "tunepool.coordinator" in process.cmdline())
        mapped = {part for mapping in coordinator.memory_maps() for part in mapping.path.split("/")}
        assert not {"torch", "triton"} & mapped

        coordinator.kill()
        assert tunepool.tune(act, [0]).best.status == "ok"
        programs = set(psutil.Process().children()) - before
        family = [*programs, *(child for process in programs for child in process.children(recursive=True))]
        folder = family[0].cwd()
        assert os.stat(folder).st_mode & 0o777 == 0o700
    assert not any(process.is_running() for process in family)
    assert not os.path.exists(folder)
    with pytest.raises(RuntimeError, match="this pool is closed"):
        tunepool.tune(act, [0], pool=pool)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_client_leaves_no_process_and_keeps_its_trials(tmp_path, number):
    bell = Doorbell(tmp_path)
    journal = Journal(tmp_path)
    source = f"""
    import os, signal, subprocess, support, tunepool
    signal.signal(signal.SIGINT, signal.default_int_handler)
    journal = support.Journal(".")

    def fn(config):
        if journal.first_time(config) and config == 2:
            subprocess.Popen(["sleep", "600"])
            open({bell.path!r}, "w").write("stuck\\n")
            support.spin()
        support.act(config)

    print([str(trial.status) for trial in tunepool.tune(fn, [1, 50, support.segfault, 2], key=0).trials])
    """
    environment = {"TUNEPOOL_DEVICES": "cpu", "TUNEPOOL_HOME": str(tmp_path / "home")}
    with start_script(tmp_path, source, env=environment, start_new_session=True) as client:
        bell.wait()
        family = psutil.Process(client.pid).children(recursive=True)
        folder = family[0].cwd()
        os.killpg(client.pid, number)
        client.communicate(timeout=30)
    assert client.returncode == -number
    assert survivors(family) == []
    assert not os.path.exists(folder)

    before = len(journal.read())
    assert run_script(tmp_path, source, env=environment)[0] == "['ok', 'ok', 'crashed', 'ok']\n"
    assert set(journal.read()[before:]) == {"1", "2"}


def test_an_interrupted_search_is_cancelled_and_the_pool_goes_on(cpu_pool, tmp_path):
    journal = Journal(tmp_path)
    caller = os.getpid()

    def fn(config):
        journal.add(os.getpid())
        os.kill(caller, signal.SIGINT)
        signal.pause()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tunepool.tune(fn, [0], timeout=600, pool=cpu_pool)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert tunepool.tune(act, [0], pool=cpu_pool).best.status == "ok"
    assert not psutil.pid_exists(int(journal.read()[0]))


SLOW_SEARCH = """
import support, tunepool
def slow(config): support.act(config)
slow.__name__ = "[bold]slow"
tunepool.tune(slow, [300, support.segfault, 400], pool=tunepool.Pool(["cpu"]))
"""


@pytest.mark.slow
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_pipe(tmp_path):
    output, lines = run_script(tmp_path, SLOW_SEARCH)
    assert output == ""
    assert "\x1b" not in lines
    assert "tunepool: tuning [bold]slow: " in lines

    ours, theirs = pty.openpty()
    with start_script(tmp_path, SLOW_SEARCH, stderr=theirs, env={"TERM": "xterm", "COLUMNS": "100"}):
        os.close(theirs)
        screen = subprocess.run(["cat"], stdin=ours, capture_output=True, errors="replace").stdout
    os.close(ours)
    assert "3/3" in screen
    assert "tuning [bold]slow" in screen
    assert "configs tried" not in screen
    for text in (lines, screen):
        assert "best is 300 at" in text
        assert "1 x crashed" in text


def test_importing_tunepool_loads_neither_torch_nor_triton(tmp_path):
    source = "import sys, tunepool; tunepool.Pool; print({'torch', 'triton'} & set(sys.modules))"
    assert run_script(tmp_path, source)[0] == "set()\n"


@pytest.mark.slow
def test_the_demo_survives_its_crashing_config(tmp_path):
    demo = subprocess.run([sys.executable, "-m", "tunepool", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "on two cpu workers" in demo.stdout or "on the GPU" in demo.stdout
    assert "7 of 8 configs timed" in demo.stderr
    assert "1 x crashed" in demo.stderr
