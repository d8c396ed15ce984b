"""The processes of one `tunepool run` command share a pool, which ends with the last of them."""

import logging
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import uuid

import cloudpickle
import psutil
import pytest

import tunepool
from cluster import until
from support import (
    PATIENCE,
    Doorbell,
    Journal,
    act,
    in_a_fork,
    is_gone,
    start_fork,
    start_tunepool_run,
    statuses,
    survivors,
    torchrun,
    tunepool_run,
)
from tunepool.pool import job as job_pool
from tunepool.pool.local import cpu
from tunepool.pool.pool import handle_for
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import FROZEN_SECONDS, is_stopped, kill_unless_ended


class Rank:
    """A Rank is a process of the job, forked by multiprocessing, that calls the functions which it is sent."""

    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def _serve(self, pipe):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: warnings.append(record.getMessage())
        logging.getLogger("tunepool").addHandler(handler)
        while (function := cloudpickle.loads(pipe.recv_bytes())) is not None:
            try:
                value = function()
            except BaseException:
                value = traceback.format_exc()
            pipe.send((value, "\n".join(warnings)))
            warnings.clear()

    def begin(self, function):
        self._pipe.send_bytes(cloudpickle.dumps(function))

    def result(self):
        """Return what the function returned, or its traceback. tunepool's warnings meanwhile are kept in `warnings`."""
        assert self._pipe.poll(PATIENCE)
        value, self.warnings = self._pipe.recv()
        return value

    def call(self, function):
        self.begin(function)
        return self.result()

    def exit(self):
        self.begin(None)
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0


class Job:
    """A Job has the variables that `tunepool run` gives its command, and a temporary folder of its own."""

    def __init__(self, temporary):
        self.temporary = temporary
        self.ranks = []

    def rank(self):
        self.ranks.append(Rank())
        return self.ranks[-1]

    @property
    def pool_folders(self):
        return [path for path in self.temporary.glob("tunepool-*") if "locks" not in path.name]


@pytest.fixture
def job(tmp_path_factory, monkeypatch):
    job = Job(tmp_path_factory.mktemp("t"))
    variables = {"TMPDIR": str(job.temporary), "TUNEPOOL_DEVICES": "cpu", **env.for_job(uuid.uuid4().hex)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", str(job.temporary))
    monkeypatch.setattr("tunepool.pool.pool._defaults", {})
    yield job
    for rank in job.ranks:
        rank.process.kill()
        rank.process.join()


def join():
    """Join the default pool as a search would, and return its supervisor's pid."""
    provider = handle_for(None, None).provider
    provider.start()
    return provider._membership._supervisor


def search(fn=act, configs=(0,), **options):
    return statuses(tunepool.tune(fn, configs, **options))


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def program_of(supervisor, module):
    return next(each for each in psutil.Process(supervisor).children() if f"tunepool.{module}" in each.cmdline())


class HeldSearch:
    """A HeldSearch is a rank's search whose config "held" blocks on its first launch, until `gate` is rung."""

    def __init__(self, folder, rank, **options):
        folder.mkdir()
        self.journal = journal = Journal(folder)
        self.gate = gate = Doorbell(folder, "gate")
        bell = Doorbell(folder)

        def fn(config):
            if journal.first_time(config) and config == "held":
                bell.ring(os.getpid())
                gate.wait()
            act(1 if config == "held" else config)

        rank.begin(lambda: search(fn, [60, 20, "held"], check=None, **options))
        self.worker = psutil.Process(int(bell.wait()))


def test_ranks_share_a_pool_that_ends_with_the_last_and_survives_the_first(job, tmp_path):
    first, second, last = job.rank(), job.rank(), job.rank()
    cores = os.sched_getaffinity(0)
    first.call(lambda: os.sched_setaffinity(0, [min(cores)]))
    held = HeldSearch(tmp_path / "first", first, timeout=600)
    supervisor = second.call(join)
    assert held.worker in family(supervisor)
    assert all(set(each.cpu_affinity()) == cores for each in family(supervisor))
    assert psutil.Process(first.process.pid).children() == []
    assert [folder.stat().st_mode & 0o777 for folder in job.pool_folders] == [0o700]

    # The first rank's config holds the only device, which its death must free.
    second.begin(search)
    first.process.kill()
    assert second.result() == ["ok"]
    assert second.warnings == ""
    assert is_gone(held.worker)

    assert last.call(join) == supervisor
    second.exit()
    assert last.call(search) == ["ok"]
    assert last.call(join) == supervisor
    pool = family(supervisor)
    last.exit()
    assert [each for each in pool[1:] if not is_gone(each)] == []
    assert job.pool_folders == []
    assert survivors(pool) == []


def test_a_forked_child_joins_by_itself_and_keeps_no_dead_parents_pool(job, tmp_path):
    bell = Doorbell(tmp_path)

    def searching_child():
        bell.ring(join())
        signal.pause()

    rank = job.rank()
    supervisor = rank.call(join)
    idle = psutil.Process(rank.call(lambda: start_fork(signal.pause).pid))
    try:
        searching = psutil.Process(rank.call(lambda: start_fork(searching_child).pid))
        assert int(bell.wait()) == supervisor
        rank.process.kill()
        assert survivors([psutil.Process(rank.process.pid)]) == []
        latecomer = job.rank()
        assert latecomer.call(join) == supervisor
        latecomer.exit()

        pool = family(supervisor)
        searching.kill()
        assert survivors(pool) == []
        assert job.pool_folders == []
    finally:
        idle.kill()


def test_ranks_that_join_while_others_leave_all_get_a_pool(job):
    def come_and_go():
        for _ in range(5):
            provider = job_pool.JobPoolProvider(env.job(), "cpu", env.home())
            assert provider.start().trouble() is None
            provider.close()

    ranks = [job.rank() for _ in range(3)]
    for rank in ranks:
        rank.begin(come_and_go)
    assert [rank.result() for rank in ranks] == [None] * 3
    assert job.pool_folders == []


def test_the_last_rank_is_let_go_if_another_joins_at_that_moment(job):
    leaver = job_pool.JobPoolProvider(env.job(), "cpu", env.home())
    leaver.start()
    supervisor = leaver._membership._supervisor
    connection = leaver._membership._connection
    with job_pool.JobSocket() as newcomer:
        os.kill(supervisor, signal.SIGSTOP)
        until(lambda: is_stopped(supervisor))
        connection.shutdown(socket.SHUT_WR)
        newcomer.connect(job_pool._socket_name(env.job(), env.home()))
        os.kill(supervisor, signal.SIGCONT)
        connection.settimeout(PATIENCE)
        assert connection.recv(1) == b""
        pool = family(supervisor)
    leaver.close()
    assert survivors(pool) == []


def test_a_rank_that_closes_its_descriptors_joins_again_and_keeps_the_files_that_it_then_opens(job):
    def put_a_file_in_place_of_the_connection():
        descriptor = handle_for(None, None).provider._membership._connection.fileno()
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return descriptor

    rank, other = job.rank(), job.rank()
    supervisor = other.call(join)
    rank.call(join)
    descriptor = rank.call(put_a_file_in_place_of_the_connection)
    assert rank.call(lambda: in_a_fork(lambda: os.write(descriptor, b""))) == 0
    assert rank.call(join) == supervisor
    assert rank.call(lambda: os.readlink(f"/proc/self/fd/{descriptor}")) == os.devnull
    rank.call(lambda: os.close(handle_for(None, None).provider._membership._connection.fileno()))
    assert rank.call(join) == supervisor
    rank.exit()
    other.exit()


def test_a_process_that_has_taken_over_the_supervisors_pid_is_not_killed():
    for has_ended, ending in ((lambda: True, signal.SIGTERM), (lambda: False, signal.SIGKILL)):
        with subprocess.Popen(["sleep", "600"]) as process:
            kill_unless_ended(process.pid, has_ended)
            process.terminate()
            assert process.wait() == -ending


def test_processes_whose_pools_would_differ_do_not_share_one(job, tmp_path, monkeypatch):
    def name():
        return job_pool._socket_name(env.job(), env.home())

    usual = name()
    for variable in ("RANK", "CUDA_VISIBLE_DEVICES", "TUNEPOOL_DEVICES", "TRITON_CACHE_DIR", "PYTHONPATH"):
        monkeypatch.setenv(variable, "1")
    monkeypatch.syspath_prepend(tmp_path)
    assert name() == usual

    names = {usual}
    changes = {"TUNEPOOL_HOME": "/elsewhere", "TRITON_INTERPRET": "1", "LD_PRELOAD": "a.so", "PYTHONOPTIMIZE": "1"}
    for variable, value in (changes | env.for_job("another")).items():
        monkeypatch.setenv(variable, value)
        names.add(name())
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "triton.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "own")
    names.add(name())
    rank = job.rank()
    for change in (lambda: os.umask(0o707), lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 45, 1 << 45))):
        rank.call(change)
        names.add(rank.call(name))
    assert len(names) == len(changes) + 5


def test_the_supervisor_starts_without_the_slow_imports():
    program = "import sys, tunepool.pool.job_supervisor; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"tunepool.protocol.messages", "psutil", "numpy"}.isdisjoint(modules)


def test_a_pool_that_a_rank_opens_is_its_own(job):
    with tunepool.Pool(["cpu"]):
        assert handle_for(None, None).provider.start().owner == os.getpid()


def test_a_supervisor_that_cannot_start_gives_its_reason(job, tmp_path, monkeypatch):
    (tmp_path / "msgspec.py").write_text("raise ImportError('msgspec is broken today')")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        with pytest.raises(ConnectionError, match=r"(?s)supervisor exited with status 1.*msgspec is broken today"):
            search()
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null/tmp")
    with pytest.raises(ConnectionError, match=r"(?s)supervisor has failed.*Not a directory: '/dev/null/tmp'"):
        search()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_neither_end_talks_to_another_user(job):
    name = job_pool._socket_name(env.job(), env.home())
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as theirs:
        theirs.bind(name)
        assert start_fork(lambda: (os.seteuid(1), theirs.listen())[1]).wait(PATIENCE) == 0
        with pytest.raises(PermissionError, match="another user listens"):
            search()

    def connect_as_another_user():
        os.seteuid(1)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(name)
            connection.settimeout(PATIENCE)
            return connection.recv(1)

    member = job.rank()
    member.call(join)
    assert job.rank().call(connect_as_another_user) == b""
    member.exit()


@pytest.mark.slow
def test_every_ranks_search_outlives_the_pool_and_says_how_it_died(job, tmp_path, monkeypatch):
    monkeypatch.setattr(job_pool, "FROZEN_SECONDS", 2)
    ranks = [job.rank(), job.rank()]
    ranks[1].call(lambda: os.environ.update(TUNEPOOL_DEVICES="cpu,cpu"))
    accidents = {
        "node died of SIGKILL": lambda: program_of(supervisor, "worker.node").kill(),
        "has been removed": lambda: job.temporary.rename(tmp_path / "swept"),
        "supervisor has ended": lambda: os.kill(supervisor, signal.SIGKILL),
        "supervisor has": lambda: os.kill(supervisor, signal.SIGSTOP),
    }
    for words, accident in accidents.items():
        supervisor = ranks[0].call(join)
        searches = [HeldSearch(tmp_path / f"{words} {number}", rank) for number, rank in enumerate(ranks)]
        old = family(supervisor)
        accident()
        for rank in ranks:
            assert rank.result() == ["ok"] * 3
            assert "goes on with a new pool" in rank.warnings
            assert words in rank.warnings
        assert survivors(old[1:]) == []
        assert ranks[0].call(join) == ranks[1].call(join)
        if "node" in words:  # The finished trials were handed over, although they are not stored.
            launches = searches[0].journal.read()
            assert "60" not in launches[launches.index("held") :]
    for rank in ranks:
        rank.exit()
    assert job.pool_folders == []


@pytest.mark.slow
def test_a_config_that_kills_the_pool_is_given_up_and_no_other_ranks_config_is(job, tmp_path):
    culprit, bystander = job.rank(), job.rank()
    bystander.call(lambda: setattr(handle_for(None, None).provider, "_devices", (cpu(1),)))  # as if another GPU
    supervisor = culprit.call(join)
    journal = Journal(tmp_path)

    def killer(config):
        if config == "killer":
            journal.add(config)
            act(1000)
            program_of(supervisor, "worker.node").kill()
            signal.pause()

    def long(config):
        # The first launch in each worker is long enough to be in flight whenever the killer runs beside it.
        act(4000 if journal.first_time(os.getpid()) else 0)

    bystander.begin(lambda: search(long, [0], key=0))
    culprit.begin(lambda: search(killer, ["killer", "sound"], key=0))
    assert culprit.result() == ["error", "ok"]
    assert bystander.result() == ["ok"]
    assert journal.read().count("killer") == 3


@pytest.mark.slow
def test_a_pause_of_the_whole_job_and_one_ranks_interrupt_cost_another_rank_nothing(job, tmp_path):
    rank, interrupted = job.rank(), job.rank()
    supervisor = interrupted.call(join)
    HeldSearch(tmp_path / "interrupted", interrupted, timeout=600)
    os.kill(interrupted.process.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in interrupted.result()

    held = HeldSearch(tmp_path / "paused", rank, timeout=5)
    everything = [*family(supervisor), psutil.Process(rank.process.pid)]
    for process in everything:
        process.suspend()
    time.sleep(FROZEN_SECONDS + 1)
    for process in reversed(everything):
        process.resume()
    held.gate.ring()
    assert rank.result() == ["ok"] * 3
    assert rank.warnings == ""
    assert interrupted.call(search) == ["ok"]
    assert interrupted.call(join) == supervisor


@pytest.mark.slow
def test_eight_ranks_finish_although_one_hangs_in_a_build_and_one_in_a_launch(job):
    def build(config):
        if config == "hangs in build":
            signal.pause()
        return config

    def fn(config):
        if config == "hangs in launch":
            signal.pause()

    ranks = [job.rank() for _ in range(8)]
    # The sound ranks wait for a core and for the device for longer than their own deadlines.
    ranks[0].begin(lambda: search(fn, ["hangs in build", 0], build=build, key=0, compile_timeout=6))
    ranks[1].begin(lambda: search(fn, ["hangs in launch", 0], build=build, key=1, timeout=6))
    for key, rank in enumerate(ranks[2:], start=2):
        rank.begin(lambda key=key: search(fn, [0, 1], build=build, key=key, timeout=3, compile_timeout=3))
    assert [rank.result() for rank in ranks] == [["compile_timeout", "ok"], ["timeout", "ok"]] + [["ok", "ok"]] * 6
    assert [rank.warnings for rank in ranks[2:]] == [""] * 6
    assert len({rank.call(join) for rank in ranks}) == 1


TRAINING = """
import os, signal, psutil, support, torch, torch.distributed as dist, triton, triton.language as tl

rank = int(os.environ["RANK"])
os.environ["TUNEPOOL_DEVICES"] = ",".join(["cpu"] * (rank + 1))
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun sends this to every rank once one has died.
journal = support.Journal(".")

def hold(arguments):
    if journal.first_time(rank):
        with open(f"running {rank}", "w") as bell:
            print(os.getpid(), RANKS_PID, file=bell)
        open(f"gate {rank}").readline()

@triton.autotune([triton.Config({"STRAY": each}, pre_hook=hold) for each in (0, support.FAR)], key=["rank"])
@triton.jit
def kernel(x, rank, STRAY: tl.constexpr):
    tl.store(x + STRAY, tl.load(x) + 1)

RANKS_PID = os.getpid()
dist.init_process_group("gloo")
dist.barrier()
if rank == 1:
    open("turn").readline()
x = torch.ones(1)
kernel[(1,)](x, rank)
print(f"rank {rank}: {x.item()}", flush=True)
"""


@pytest.mark.slow
def test_under_torchrun_a_rank_outlives_the_one_that_started_the_pool(job, tmp_path, monkeypatch):
    monkeypatch.delenv("_TUNEPOOL_JOB")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(TRAINING)
    bells = {name: Doorbell(tmp_path, name) for name in ("running 0", "running 1", "gate 0", "gate 1", "turn")}
    with start_tunepool_run("--", *torchrun(2), "train.py", cwd=tmp_path) as launcher:
        first_worker, first_rank = (psutil.Process(int(pid)) for pid in bells["running 0"].wait().split())
        bells["turn"].ring()
        second_worker = psutil.Process(int(bells["running 1"].wait().split()[0]))
        assert first_worker.parent() == second_worker.parent()
        supervisor = next(each for each in first_worker.parents() if "tunepool.pool.job_supervisor" in each.cmdline())
        pool = family(supervisor.pid)

        tree = family(first_rank.pid)
        os.killpg(first_rank.pid, signal.SIGKILL)
        for process in tree[1:]:
            process.kill()
        assert survivors([first_worker]) == []
        bells["gate 1"].ring()
        output, errors = launcher.communicate(timeout=PATIENCE)
    assert output == "rank 1: 2.0\n", errors
    assert "1 x crashed" in errors
    assert "new pool" not in errors
    assert [each for each in pool if not is_gone(each)] == []
    assert job.pool_folders == []


@pytest.mark.slow
def test_a_stored_result_starts_no_pool_for_the_job(program):
    program.write({"best": 1, "second": 3})
    under_run = (sys.executable, "-m", "tunepool", "run", "--")
    assert [program.run(*under_run) for _ in range(2)] == [(0, "best, 1, pool"), (0, "best, 1, no pool")]


def test_a_command_that_confines_itself_to_some_cores_confines_its_pool():
    core = min(os.sched_getaffinity(0))
    program = "from tunepool.pool import job; print(job._cores_of(job.env.job()))"
    status, output, errors = tunepool_run("--", "taskset", "--cpu-list", str(core), sys.executable, "-c", program)
    assert (status, output) == (0, f"({core},)\n"), errors
