"""A pool starts during a program's imports if it is likely to be needed, and does the program no harm by that."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import PATIENCE, run_script, tunepool_run
from tunepool.cli.run import job_environment
from tunepool.pool import early
from tunepool.runtime.host import env
from tunepool.store.clearing import forget_problems
from tunepool.store.store import Store

PROGRAM = """
import os, psutil, torch, triton, triton.language as tl, tunepool
from tunepool.pool import job, local

@AUTOTUNE([triton.Config({"BLOCK": size}) for size in (1, 2, 4)], key=[])
@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK) * 0, 7.0)

(membership,) = job._joined_early
assert membership._wait_until(lambda: membership._pool)  # asking for the pool would start it
early_address = membership._pool.address
assert not psutil.Process().children(), "a program that waits for all its children would hang"
assert not local.cuda_driver.visible_gpus.cache_info().misses, "the driver was asked for its GPUs"
assert not torch.cuda.is_initialized()
BEFORE_THE_SEARCH
x = torch.zeros(1, device=DEVICE)
fill[(1,)](x)
used = tunepool.pool.pool._default()._provider.start()
print(x.item(), "same pool" if used.address == early_address else "new pool")
assert os.path.exists(early_address.removeprefix("ipc://")) == (used.address == early_address)
"""


@pytest.fixture
def run(tmp_path, device, monkeypatch):
    """Return a function that runs the program with the decorator, or under `tunepool run` with Triton's."""
    monkeypatch.setenv("TUNEPOOL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TUNEPOOL_EARLY_START", "1")
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")

    def run(way, before_the_search=""):
        source = PROGRAM.replace("AUTOTUNE", "triton.autotune" if way == "run" else "tunepool.autotune")
        source = source.replace("DEVICE", repr(device)).replace("BEFORE_THE_SEARCH", before_the_search)
        if way == "decorator":
            return run_script(tmp_path, source)[0]
        (tmp_path / "program.py").write_text(source)
        status, output, errors = tunepool_run("--", sys.executable, tmp_path / "program.py")
        assert status == 0, errors
        return output

    return run


@pytest.mark.slow
@pytest.mark.parametrize("way", ["decorator", "run"])
def test_the_first_search_uses_the_pool_that_started_without_cuda(run, way):
    assert run(way) == "7.0 same pool\n"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("way", "change"),
    [
        ("run", 'os.environ["PYTHONHASHSEED"] = "1"'),
        ("decorator", "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"),
    ],
)
def test_a_pool_that_has_inherited_other_settings_is_replaced(run, way, change):
    assert run(way, change) == "7.0 new pool\n"


def test_the_variable_starts_it_for_any_program_but_not_for_its_children_and_tmpdir_stays_open(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_EARLY_START", "1")
    monkeypatch.setenv("TUNEPOOL_DEVICES", "cpu")
    program = """
    import importlib.util, os, sys, tempfile
    assert "tunepool" not in sys.modules
    importlib.util.find_spec("torch")
    from tunepool.pool import job
    print(len(job._joined_early), "torch" in sys.modules, "_TUNEPOOL_START_EARLY" in os.environ, tempfile.tempdir)
    (membership,) = job._joined_early
    assert membership._wait_until(lambda: membership._pool)
    print(membership._pool.address.removeprefix("ipc://"))
    """
    status, output, errors = tunepool_run("--", sys.executable, "-c", textwrap.dedent(program))
    state, socket = output.splitlines()
    assert (status, state, errors) == (0, "1 False False None", "")
    assert not os.path.exists(os.path.dirname(socket))


KERNELS = """
import triton

@triton.autotune([triton.Config({"BLOCK": size}) for size in SIZES], key=[])
@triton.jit
def fill(x, BLOCK):
    pass
"""
# An early pool is noted, and not started, since the tests above have real ones.
PROBE = """
import sys
from tunepool.pool import job
job.join_early = lambda *_: print("a pool starts", "after" if "triton" in sys.modules else "before", "Triton's import")
"""


@pytest.fixture
def first_run(tmp_path, monkeypatch):
    """Return a function that runs a program as on a command's first `tunepool run`, whatever the host's cores."""
    monkeypatch.delenv("TUNEPOOL_EARLY_START")
    monkeypatch.setenv("TUNEPOOL_DEVICES", "cpu")
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "library.py").write_text(KERNELS.replace("SIZES", "(1, 2)"))
    (tmp_path / "untuned_library.py").write_text(KERNELS.replace("SIZES", "(1,)"))

    def run(source):
        (tmp_path / "program.py").write_text(f"import probe\n{textwrap.dedent(source)}")
        environment = job_environment() | env.for_early_start(True)
        command = [sys.executable, tmp_path / "program.py"]
        return subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE).splitlines()

    return run


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("import library", ["a pool starts before Triton's import"]),
        ("import triton, library, untuned_library", ["a pool starts after Triton's import"]),
        ("import triton, untuned_library", []),
        ("import triton, tunepool; tunepool.uninstall(); import library", []),
    ],
)
def test_a_first_run_starts_it_when_a_tuned_kernel_is_declared(first_run, program, expected):
    assert first_run(program) == expected


def test_a_script_with_a_tuned_kernel_starts_it_before_its_import_of_torch(first_run):
    program = """
    import importlib.util
    importlib.util.find_spec("torch")
    raise SystemExit
    import triton
    triton.autotune
    """
    assert first_run(program) == ["a pool starts before Triton's import"]


@pytest.mark.slow
def test_a_plain_torch_compile_starts_no_pool_on_its_first_run(first_run, device, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    program = f"""
    import sys, torch, triton
    sys.path.append({str(Path(__file__).parents[1])!r})
    import compiled
    with compiled.set_up(lambda *args, raising=True: setattr(*args), {device!r}):
        print(torch.compile(lambda x: x.cos() + 1)(torch.zeros(1, device={device!r})).item())
    """
    assert first_run(program) == ["2.0"]


@pytest.fixture
def large_host(monkeypatch, tmp_path):
    monkeypatch.delenv("TUNEPOOL_EARLY_START")
    monkeypatch.setenv("TUNEPOOL_DEVICES", "cpu")
    monkeypatch.setenv("TUNEPOOL_HOME", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


def test_it_is_worthwhile_once_for_each_command_until_results_are_cleared(large_host, tmp_path):
    commands = [("a", "b"), ("a", "b"), ("a", "c")]
    assert [early.is_worthwhile(None, *command) for command in commands] == [True, False, True]
    assert early.is_worthwhile(tmp_path / "checkpoint", "a", "b")
    store = Store(tmp_path, pytest.fail)
    with store.opened("write", create=True):
        pass
    (tmp_path / "seen" / "the user's").touch()
    forget_problems(store, [])
    assert [file.name for file in (tmp_path / "seen").iterdir()] == ["the user's"]
    assert early.is_worthwhile(None, "a", "b")


@pytest.mark.parametrize(
    "variable", ["EARLY_START=0", "FROZEN=1", "DISABLE=1", "RECORD=job", "TABLE=table.json", "ADDRESS=ipc:///daemon"]
)
def test_it_is_not_worthwhile_if_no_private_pool_is_expected(large_host, monkeypatch, tmp_path, variable):
    monkeypatch.setenv(*f"TUNEPOOL_{variable}".split("="))
    assert not early.is_worthwhile(None, "command")
    assert not list(tmp_path.iterdir())


def test_it_is_not_worthwhile_on_few_cores_or_without_a_store(large_host, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    assert not early.is_worthwhile(tmp_path / "file", "command")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert not early.is_worthwhile(None, "command")


def test_a_wrong_value_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("TUNEPOOL_EARLY_START", "soon")
    status, _, errors = tunepool_run("--", "true")
    assert status == 2
    assert "TUNEPOOL_EARLY_START must be 1 or 0, not 'soon'" in errors
