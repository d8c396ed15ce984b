"""Configs that crash, hang or raise in real workers, and workers that are killed from outside."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import tunepool
from support import Doorbell, Journal, act, kill_self, raise_value_error, segfault, spin, statuses


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (segfault, "crashed", "SIGSEGV"),
        (os.abort, "crashed", "SIGABRT"),
        (lambda: os._exit(3), "crashed", "exited with status 3"),
        (spin, "timeout", "not finished after 2 s"),
        (kill_self, "error", "lost its worker 3 times"),
        (raise_value_error, "error", "ValueError: this tile is too odd"),
        (sys.exit, "error", "SystemExit"),
        (lambda: bytearray(1 << 50), "out_of_memory", "MemoryError"),
        (lambda: torch.empty(1 << 50), "out_of_memory", "allocate memory"),
    ],
)
def test_one_bad_config_of_eight_gets_its_status_and_harms_no_other(cpu_pool, fault, status, words):
    x = torch.ones(4)
    result = tunepool.tune(act, [40, 40, 40, fault, 1, 40, 40, 40], (x,), timeout=2, pool=cpu_pool)
    assert statuses(result) == ["ok"] * 3 + [status] + ["ok"] * 4
    assert words in result.trials[3].detail
    assert result.trials[3].time_us is None
    assert result.trials[3].samples == ()
    assert result.best is result.trials[4]


def test_a_crash_is_reported_with_its_own_output_only(cpu_pool):
    def fn(words):
        print(words, file=sys.stderr)
        if words != "fine":
            os.abort()

    result = tunepool.tune(fn, ["first says no", "fine", "second says no"], pool=cpu_pool)
    assert statuses(result) == ["crashed", "ok", "crashed"]
    assert "first says no" in result.trials[0].detail
    assert "second says no" in result.trials[2].detail
    assert "fine" not in result.trials[2].detail


def test_an_exception_needs_no_restart(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def fn(config):
        journal.add(os.getpid())
        act(config)

    tunepool.tune(fn, [0, raise_value_error, 0], pool=cpu_pool)
    assert len(set(journal.read())) == 1


def test_a_hung_config_and_its_children_are_gone_before_anything_else_is_timed(cpu_pool, tmp_path):
    spinners = Journal(tmp_path)

    def fn(config):
        assert not any(psutil.pid_exists(int(pid)) for pid in spinners.read())
        if config == "spin":
            spinners.add(os.getpid())
            spinners.add(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            spin()

    assert statuses(tunepool.tune(fn, ["spin", "fine"], timeout=1, pool=cpu_pool)) == ["timeout", "ok"]
    assert len(spinners.read()) == 2


def test_the_timeout_applies_to_each_call(cpu_pool):
    assert statuses(tunepool.tune(act, [400, 410], timeout=1.5, pool=cpu_pool)) == ["ok", "ok"]


def test_a_compiler_that_raises_aborts_or_hangs_gets_the_matching_status(cpu_pool, tmp_path):
    children = Journal(tmp_path)

    def hang():
        child = subprocess.Popen(["sleep", "600"])
        children.add(child.pid)
        child.wait()

    def abort():
        print("LLVM ERROR: no luck", file=sys.stderr)
        os.abort()

    def build(config):
        return config() if callable(config) else config

    def run_tool(number):
        return lambda: subprocess.run(["sh", "-c", f"kill -{number:d} $$"], check=True)

    expected = {
        raise_value_error: "compile_error",
        abort: "compile_crash",
        hang: "compile_timeout",
        run_tool(signal.SIGSEGV): "compile_crash",
        run_tool(signal.SIGKILL): "error",
        lambda: open("/no/such/file").close(): "error",
        lambda: (n for n in "not picklable"): "error",
        0: "ok",
    }
    result = tunepool.tune(act, list(expected), build=build, compile_timeout=2, pool=cpu_pool)
    assert statuses(result) == list(expected.values())
    assert "LLVM ERROR: no luck" in result.trials[1].detail
    assert "the result of build cannot be pickled" in result.trials[6].detail
    assert not psutil.pid_exists(int(children.read()[0]))


def test_time_in_the_queue_does_not_count_towards_the_compile_timeout(cpu_pool):
    space = [500] * (5 * len(os.sched_getaffinity(0)))
    result = tunepool.tune(lambda _: None, space, build=act, compile_timeout=2, pool=cpu_pool)
    assert set(statuses(result)) == {"ok"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGSTOP])
@pytest.mark.parametrize("stage", ["build", "fn"])
def test_a_signal_from_outside_blames_no_config(cpu_pool, tmp_path, stage, number):
    bell = Doorbell(tmp_path)
    journal = Journal(tmp_path)

    def victim(config):
        if config == 1 and journal.first_time("victim"):
            bell.ring(os.getpid())
            signal.pause()

    def build_as_victim(config):
        victim(config)
        return config

    fn = victim if stage == "fn" else abs
    build = build_as_victim if stage == "build" else None
    with ThreadPoolExecutor() as threads:
        search = threads.submit(tunepool.tune, fn, [0, 1, 2], build=build, timeout=2, compile_timeout=2, pool=cpu_pool)
        os.kill(int(bell.wait()), number)
        assert statuses(search.result()) == ["ok"] * 3


@pytest.mark.slow
def test_a_worker_that_is_frozen_while_it_sets_up_is_replaced_long_before_its_deadline(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def make_arguments():
        if journal.first_time("set-up"):
            os.kill(os.getpid(), signal.SIGSTOP)
        return ()

    assert statuses(tunepool.tune(abs, [0, 1], make_arguments, pool=cpu_pool)) == ["ok", "ok"]


def test_a_killed_fork_server_is_replaced(cpu_pool, tmp_path):
    bell = Doorbell(tmp_path)
    journal = Journal(tmp_path)

    def fn(config):
        if journal.first_time("launch"):
            bell.ring(os.getppid())
            signal.pause()

    with ThreadPoolExecutor() as threads:
        search = threads.submit(tunepool.tune, fn, [0, 1], pool=cpu_pool)
        os.kill(int(bell.wait()), signal.SIGKILL)
        assert statuses(search.result()) == ["ok", "ok"]


def test_a_crash_during_the_race_is_blamed_on_the_config_that_caused_it(cpu_pool):
    calls = {"late": 0}

    def fn(config):
        act(1)
        if config == "late":
            calls["late"] += 1
            if calls["late"] > 6:
                segfault()

    assert statuses(tunepool.tune(fn, ["a", "late", "b"], pool=cpu_pool))[1] == "crashed"


def test_a_crash_during_the_race_that_does_not_recur_blames_no_config(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def fn(config):
        journal.add(config)
        act(2)
        if len(journal.read()) == 15:
            segfault()

    assert statuses(tunepool.tune(fn, ["a", "b", "c"], pool=cpu_pool)) == ["ok"] * 3
    assert len(journal.read()) > 15


def test_a_store_into_the_pristine_copy_is_blamed_and_harms_no_other_config(cpu_pool):
    def fn(config, indices):
        if config == "corrupts":
            frame = sys._getframe()
            while not hasattr(frame.f_locals.get("self"), "workspace"):
                frame = frame.f_back
            frame.f_locals["self"].workspace.copies[0].pristine[0] = 99
        assert indices.tolist() == [0, 1, 2]
        indices.zero_()

    result = tunepool.tune(fn, ["a", "corrupts", "b"], (torch.arange(3),), pool=cpu_pool)
    assert statuses(result) == ["ok", "out_of_bounds", "ok"]


def test_no_valid_config_groups_the_causes(cpu_pool, caplog):
    def build(config):
        if config:
            raise SyntaxError(f"no tile of {config} rows")

    with pytest.raises(ValueError, match=r"^No valid config") as caught:
        tunepool.tune(lambda _: segfault(), range(100), build=build, pool=cpu_pool)
    assert isinstance(caught.value, tunepool.NoValidConfig)
    assert [trial.status for trial in caught.value.trials] == ["crashed"] + ["compile_error"] * 99
    assert (str(caught.value) + caplog.text).count("no tile of") == 1
    assert "99 x compile_error" in str(caught.value)
    assert "SIGSEGV" in str(caught.value)
