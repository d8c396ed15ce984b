"""Searches whose processes are killed."""

import contextlib
import json
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

import tunepool
from support import PATIENCE, Doorbell, Journal, act, segfault, start_fork, statuses, survivors, tunepool_command
from tunepool.store.store import ProblemStore

PROGRAMS = {"coordinator": "tunepool.coordinator", "node": "tunepool.worker.node"}


def pool_process(role):
    """Return the coordinator or the node of the pool that the calling worker belongs to."""
    node = [each for each in psutil.Process().parents() if PROGRAMS["node"] in each.cmdline()][-1]
    siblings = node.parent().children()
    return next(each for each in siblings if PROGRAMS[role] in each.cmdline() and each.cwd() == node.cwd())


@pytest.mark.slow
def test_after_every_process_is_killed_a_rerun_does_only_the_remaining_trials(program):
    bell = Doorbell(program.folder)
    crashers = {"crasher 0", "crasher 1", "crasher 2"}
    rounds = {f"fast {n}": 0 for n in range(3)} | {f"slow {n}": 3 for n in range(14)}
    body = """
    def before(name, arguments):
        if len(set(journal.read())) == 19 and not os.path.exists("killed"):
            print(file=open("bell", "w"), flush=True)
            signal.pause()
    main()
    """
    program.write(rounds, sorted(crashers), body)
    with program.start() as client:
        bell.wait()
        family = [psutil.Process(client.pid), *psutil.Process(client.pid).children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # All stop first, so that none sees another die.
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
    assert survivors(family) == []
    (program.folder / "killed").touch()
    finished = {name for name, status in program.statuses().items() if status != "error"}
    assert len(finished) == 18

    assert program.run() in [(0, f"fast {n}, 1, pool") for n in range(3)]
    # The finalists run again. So does one config from each worker that followed a crash, to compare their outputs.
    others = {name for name in finished & set(program.launches) if not name.startswith("fast")}
    assert others.isdisjoint(crashers)
    assert len(others) <= len(finished & crashers)
    assert program.statuses() == dict.fromkeys(rounds, "ok") | dict.fromkeys(crashers, "crashed")


@pytest.mark.parametrize(
    ("role", "options"), [("coordinator", {}), ("node", {"key": 0}), ("coordinator", {"key": 0, "force": True})]
)
@pytest.mark.slow
def test_a_call_outlives_its_pool_and_repeats_no_trial(cpu_pool, tmp_path, caplog, role, options):
    journal = Journal(tmp_path)

    def fn(config):
        if journal.first_time(getattr(config, "__name__", config)) and config == 50:
            pool_process(role).kill()
            signal.pause()
        act(config)

    result = tunepool.tune(fn, [60, segfault, 1, 50], check=None, pool=cpu_pool, **options)
    assert statuses(result) == ["ok", "crashed", "ok", "ok"]
    assert result.best.config == 1
    assert set(journal.read()[journal.read().index("50") :]) == {"1", "50"}
    assert f"goes on with a new pool, since the pool's {role} died of SIGKILL" in caplog.text


@pytest.mark.slow
def test_a_config_that_kills_the_coordinator_is_given_up_for_good(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def fn(config):
        if config == "killer":
            journal.add(config)
            pool_process("coordinator").kill()
            signal.pause()

    for _ in range(2):
        result = tunepool.tune(fn, ["killer", "sound"], key=0, pool=cpu_pool)
        assert statuses(result) == ["error", "ok"]
        assert len(journal.read()) == 3
        assert "in flight 3 times" in result.trials[0].detail


def test_a_kill_at_any_moment_loses_nothing_and_blames_no_good_config(kill_round, tmp_path, monkeypatch):
    rng = random.Random(kill_round)
    victim = ["client", "coordinator", "node", "worker"][kill_round % 4]
    verdicts = dict.fromkeys(["0", "20", "21", "22", "23"], "ok") | {"crash": "crashed", "typo": "compile_error"}
    space = rng.sample(sorted(verdicts), len(verdicts))
    # A step is a build or a launch. About 30 screen the configs, and 80 check the winner. Then it is saved.
    moment = rng.randint(1, rng.choice([30, 110, 300]))
    delay = rng.uniform(0, 0.2) ** 2
    targets_found = Doorbell(tmp_path, "found")
    publish = ProblemStore.save_winner_folder
    bell = Doorbell(tmp_path)
    steps = str(tmp_path / "steps")
    report = tmp_path / "report"
    monkeypatch.setenv("TUNEPOOL_HOME", str(tmp_path / "home"))

    def step():
        with open(steps, "ab", buffering=0) as file:
            file.write(b".")
            if file.tell() == moment:
                bell.ring(os.getpid())

    def build(config):
        step()
        return segfault if config == "crash" else int(config)

    def fn(work):
        step()
        act(work)
        return torch.ones(1)

    def publish_after_the_test_has_found_its_targets(*arguments):
        # The search may end before the chosen step, and then the kill comes now.
        bell.ring(psutil.Process().children(recursive=True)[-1].pid)
        targets_found.wait()
        publish(*arguments)

    def client():
        with tunepool.Pool(["cpu"] * (1 + kill_round // 4 % 2)):
            result = tunepool.tune(fn, space, build=build, key=0)
        trials = [[trial.config, trial.status] for trial in result.trials]
        report.write_text(json.dumps([result.best.config, trials]))

    def assert_reported():
        assert json.loads(report.read_text()) == ["0", [[config, verdicts[config]] for config in space]]
        report.unlink()

    with monkeypatch.context() as patch:
        patch.setattr(ProblemStore, "save_winner_folder", publish_after_the_test_has_found_its_targets)
        first = start_fork(client)
    worker = int(bell.wait())
    family = first.children(recursive=True)
    targets = {role: next(p for p in first.children() if name in p.cmdline()) for role, name in PROGRAMS.items()}
    targets |= {"client": first, "worker": next((p for p in family if p.pid == worker), None)}
    targets_found.ring()
    time.sleep(delay)  # This lets the kill land in the middle of any step.
    with contextlib.suppress(psutil.NoSuchProcess):
        if targets[victim] is not None:
            targets[victim].kill()
    if first.wait(PATIENCE) == 0 or victim != "client":
        assert_reported()
    assert survivors(family) == []

    assert start_fork(client).wait(PATIENCE) == 0
    assert_reported()
    (stored,) = json.loads(tunepool_command(tmp_path / "home", "results", "show", "--json"))
    stored_verdicts = [(trial["config"].strip("'"), trial["status"]) for trial in stored["trials"]]
    assert sorted(stored_verdicts) == sorted(verdicts.items())
    assert list(Path(tmp_path, "home").glob("winners/*/*")) == [Path(stored["best"]["folder"])]


KILLED_WHILE_STARTING = """
import os, sys
from multiprocessing.connection import Connection

marker = os.path.join(os.path.dirname(__file__), "killed")
if sys.argv[1:2] == ["compile"] and not os.path.exists(marker):
    requests = Connection(int(sys.argv[2]))
    for _ in range(4):
        requests.recv_bytes()
    open(marker, "w").close()
    os.kill(os.getpid(), 9)
"""


def test_a_search_outlasts_a_fork_server_that_is_killed_while_it_starts_many_workers(cluster, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(KILLED_WHILE_STARTING)
    cluster.serve()
    cluster.node(cores=4, path=[site])
    result = tunepool.tune(abs, [1, 2, 3, 4], build=abs, check=None, pool=cluster.connect())
    assert (site / "killed").exists()
    assert statuses(result) == ["ok"] * 4
