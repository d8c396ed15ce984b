"""What a second run finds in the store, and what makes a stored result stale."""

import hashlib
import importlib.util
import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import torch

import tunepool
from kernels import blocks, failed
from support import (
    Doorbell,
    Journal,
    act,
    contents,
    raise_value_error,
    run_script,
    segfault,
    spin,
    statuses,
    tunepool_command,
)
from tunepool.runtime.payload.fingerprint import fingerprint


@pytest.fixture
def search(cpu_pool, tmp_path):
    """Return a function that runs a search, and returns its result and the configs that it launched."""
    journal = Journal(tmp_path)

    def fn(config, *args):
        journal.add(getattr(config, "__name__", config))
        if args and args[0].any():
            segfault()
        act(config)

    def run(space, args=(), **options):
        before = len(journal.read())
        result = tunepool.tune(fn, space, args, **{"key": "k", "pool": cpu_pool} | options)
        return result, set(journal.read()[before:])

    return run


def test_a_second_run_is_a_hit_in_any_order(search):
    first, _ = search([1, segfault, 30])
    second, launched = search([30, segfault, 1])
    assert first.cache_hit is False
    assert second.cache_hit is True
    assert launched == set()
    assert second.trials == first.trials[::-1]
    assert second.best == first.best


def test_another_shape_another_key_no_key_or_force_makes_a_miss(search, monkeypatch):
    def is_hit(*args, **options):
        result, _ = search([0], args, **options)
        return result.cache_hit

    assert not is_hit(torch.zeros(2))
    assert is_hit(torch.zeros(2))
    assert not is_hit(torch.zeros(3))
    assert not is_hit(torch.zeros(2), key="other")
    assert not is_hit(torch.zeros(2), force=True)
    assert not is_hit(key=None)
    assert not is_hit(key=None)
    monkeypatch.setenv("TUNEPOOL_FORCE", "1")
    assert not is_hit(torch.zeros(2))


def test_an_added_config_is_raced_only_against_the_stored_finalists(search):
    space = [1, *range(20, 39)]
    search(space)
    result, launched = search([*space, 50])
    assert launched == {"1", "50"}
    assert result.best.config == 1


def test_errors_are_tried_again_and_timeouts_only_with_more_time(search):
    space = [0, raise_value_error, spin]
    search(space, timeout=1)
    assert search(space, timeout=1)[1] == {"raise_value_error"}
    assert "spin" in search(space, timeout=1.5)[1]
    result, launched = search(space, timeout=1.5)
    assert statuses(result) == ["ok", "error", "timeout"]
    assert launched == {"raise_value_error"}


def test_inputs_that_crash_every_config_leave_no_verdict(search):
    with pytest.raises(tunepool.NoValidConfig):
        search([0, 1], (torch.ones(1),))
    assert statuses(search([0, 1], (torch.zeros(1),))[0]) == ["ok", "ok"]


def test_configs_that_differ_only_in_their_order_keep_their_own_trials(cpu_pool):
    space = [{"slow": 30, "fast": 1}, {"fast": 1, "slow": 30}]
    for hit in (False, True):
        result = tunepool.tune(lambda config: act(next(iter(config.values()))), space, key=0, pool=cpu_pool)
        assert result.best.config is space[1]
        assert result.cache_hit == hit


def test_a_stored_failure_says_so_and_a_missing_tool_is_not_stored(cpu_pool):
    def message(command):
        with pytest.raises(tunepool.NoValidConfig) as caught:
            tunepool.tune(act, [command], build=lambda c: subprocess.check_call(c, shell=True), key=0, pool=cpu_pool)
        return str(caught.value)

    assert ["force=True" in message("false") for _ in range(2)] == [False, True]
    assert ["force=True" in message("no-such-compiler") for _ in range(2)] == [False, False]


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Return a function that writes a module of the user's own, and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        # Cached bytecode would hide an edit that comes within the same second.
        shutil.rmtree(Path(importlib.util.cache_from_source(f"{tmp_path}/{name}.py")).parent, ignore_errors=True)
        importlib.invalidate_caches()
        sys.modules.pop(name, None)
        names.add(name)
        return importlib.import_module(name)

    names = set()
    yield write
    for name in names:
        del sys.modules[name]


def test_an_edit_to_a_kernels_helper_or_constant_makes_its_results_stale(pool, device, edit):
    source = """
    import triton, triton.language as tl, constants
    OWN = tl.constexpr({})

    @triton.jit
    def helper():
        return {}

    @triton.jit
    def kernel(x, BLOCK: tl.constexpr):
        total = tl.full((), 0, tl.int32) + OWN + helper() + constants.THEIRS
        tl.store(x + (total == BLOCK).to(tl.int64) * (1 << 40), total)
    """
    for own, helper, theirs in [(1, 0, 0), (2, 0, 0), (2, -1, 0), (2, -1, 1)]:
        edit("constants", f"import triton.language as tl; THEIRS = tl.constexpr({theirs})")
        kernel = tunepool.autotune(blocks(1, 2), [], pool=pool)(edit("edited", source.format(own, helper)).kernel)
        x = torch.zeros(1, device=device)
        kernel[(1,)](x)
        assert x.item() == own + helper + theirs
        assert failed(kernel) == blocks(own + helper + theirs)


@pytest.mark.parametrize("where", ["at the top", "in its body"])
def test_an_edit_to_a_module_that_a_callable_uses_makes_its_results_stale(cpu_pool, edit, where):
    imports = ("import helpers", "pass") if where == "at the top" else ("", "import helpers")
    for bad, hit in [(0, False), (1, False), (2, False), (2, True)]:
        edit("deeper", f"BAD = {bad}")
        edit("helpers", "import deeper\ndef check(config): assert config != deeper.BAD")
        fn = edit("edited", "{}\ndef fn(config): {}; helpers.check(config)".format(*imports)).fn
        result = tunepool.tune(fn, [0, 1], key=where, pool=cpu_pool)
        assert statuses(result) == ["error" if n == bad else "ok" for n in (0, 1)]
        assert result.cache_hit == hit


def test_a_module_that_is_imported_from_a_zip_file_is_part_of_the_identity(tmp_path, monkeypatch):
    def fn():
        import zipped  # noqa: F401

    fingerprints = set()
    for number, value in enumerate([1, 2, 1]):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr("zipped.py", f"VALUE = {value}")
        monkeypatch.syspath_prepend(tmp_path / f"{number}.zip")
        fingerprints.add(fingerprint(fn))
    assert len(fingerprints) == 2


def test_a_source_file_in_the_middle_of_an_edit_costs_no_result(cpu_pool, edit):
    module = edit("edited", "def half_written(config):\n    pass")
    Path(module.__file__).write_text("def half_written(config,\n")
    assert tunepool.tune(module.half_written, [0], key=0, pool=cpu_pool).best.config == 0
    assert "no source" in (folder_of("half_written") / "source.py").read_text()


@pytest.mark.slow
def test_eight_ranks_share_one_search_and_none_waits_for_the_late_one(program):
    Doorbell(program.folder)
    body = """
    class Ringing(logging.Handler):
        def emit(self, record):
            if "waiting for another search" in record.getMessage():
                os.write(bell, b".")

    def before(name, arguments):
        if len(journal.read()) == 1:
            with open("bell", "rb") as waiting:
                waiting.read(6)

    def rank():
        main()
        sys.exit()

    bell = os.open("bell", os.O_RDWR)
    logging.getLogger("tunepool").addHandler(Ringing())
    for count in (7, 1):
        for child in [os.fork() or rank() for _ in range(count)]:
            assert os.waitpid(child, 0)[1] == 0
    """
    program.write({"one": 1, "twin": 1, "triplet": 1}, ["crasher"], body)
    status, output = program.run()
    winner = output.partition(",")[0]
    assert status == 0
    assert sorted(output.splitlines()) == [f"{winner}, 1, no pool"] * 7 + [f"{winner}, 1, pool"]
    assert program.launches.count("crasher") == 1


def folder_of(name):
    """Return the winner's folder of the stored result with this name."""
    (shown,) = json.loads(tunepool_command(os.environ["TUNEPOOL_HOME"], "results", "show", name, "--json"))
    return Path(shown["best"]["folder"])


def test_the_winners_folder_has_its_result_source_build_and_launch(cpu_pool):
    def doubled(built, x):
        act(built["pause"])
        return x * 2

    def reference(x):
        act(5)
        return x + x

    arguments = {"build": lambda config: {"pause": config}, "check": tunepool.Check(reference), "key": "told"}
    result = tunepool.tune(doubled, [20, 1], (torch.rand(2, 3),), pool=cpu_pool, **arguments)
    files = {str(name): data for name, data in contents(folder_of("doubled")).items()}
    manifest = json.loads(files.pop("manifest.json"))
    saved_result = json.loads(files["result.json"])
    assert manifest["sha256"] == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert saved_result["config"] == "1"
    assert saved_result["time_us"] == result.best.time_us
    assert saved_result["verified"] == "reference"
    assert saved_result["reference_us"] >= 5000
    assert files["source.py"].startswith(b"def doubled(")
    assert pickle.loads(files["build.pickle"]) == {"pause": 1}
    layout = {"dtype": "torch.float32", "shape": [2, 3], "strides": [3, 1]}
    assert json.loads(files["launch.json"]) == {"config": 1, "arguments": {"x": layout}}


@pytest.mark.parametrize(
    "damage", ["truncate -s 9 source.py", "rm result.json", "rm manifest.json", ": > manifest.json", "rm -r $PWD"]
)
def test_a_damaged_folder_is_a_miss_and_is_replaced_whole(pytestconfig, cpu_pool, damage, caplog):
    def fn(config):
        act(config)

    fn.__name__ = f"damaged by {damage}"
    tunepool.tune(fn, [1, 30], key=damage, pool=cpu_pool)
    folder = folder_of(fn.__name__)
    names = contents(folder).keys()
    subprocess.run(f"touch stale; {damage}", shell=True, cwd=folder, check=True)
    hits = [tunepool.tune(fn, [1, 30], key=damage, pool=cpu_pool).cache_hit for _ in range(2)]
    assert hits == [pytestconfig.getoption("through_daemon"), True]  # A daemon's own store still has the winner.
    assert [contents(each).keys() for each in folder.parent.iterdir()] == [names]
    assert (f"{folder} is damaged" in caplog.text) == ("-r" not in damage)


@pytest.mark.slow
def test_on_a_full_or_read_only_disk_the_caller_gets_its_result(tmp_path, unshare):
    source = """
    import glob, os, subprocess, sys, support, tunepool

    def fn(built):
        support.act(built[0])

    def tune(state, key, padding=0):
        result = tunepool.tune(fn, [30, 1], build=lambda config: (config, bytes(padding)), key=key)
        folders = glob.glob("home/winners/*/*") + glob.glob("home/winners/*/.*")
        print(state, result.best.config, result.cache_hit, len(folders))
        print("after", state, file=sys.stderr)

    def sh(command):
        subprocess.run(command, shell=True)

    sh("mkdir home; mount -t tmpfs -o size=1m none home")
    tune("roomy", 0)
    tune("tight", 1, padding=2_000_000)
    sh("cat /dev/zero > home/ballast 2> /dev/null")
    tune("full", 2)
    sh("rm home/ballast; mount -o remount,ro home")
    tune("read-only", 3)
    tune("stored", 0)
    """
    environment = {"TUNEPOOL_HOME": str(tmp_path / "home"), "TUNEPOOL_DEVICES": "cpu"}
    output, errors = run_script(tmp_path, source, env=environment, wrapper=unshare)
    misses = [f"{state} 1 False 1" for state in ("roomy", "tight", "full", "read-only")]
    assert output.splitlines() == [*misses, "stored 1 True 1"]
    roomy, tight, full, read_only, stored, _ = errors.split("after ")
    assert "cannot" not in roomy + stored
    assert "cannot save a winner" in tight
    assert "No space left" in full
    assert "Read-only file system" in read_only


@pytest.mark.parametrize("trouble", ["is a file", "is newer"])
def test_a_store_that_cannot_be_used_is_named_and_left_alone(tmp_path, monkeypatch, caplog, trouble):
    if trouble == "is a file":
        (tmp_path / "home").write_text("mine")
    else:
        (tmp_path / "home").mkdir()
        with closing(sqlite3.connect(tmp_path / "home" / "trials.sqlite")) as connection:
            connection.execute("PRAGMA user_version = 99")
    monkeypatch.setenv("TUNEPOOL_HOME", str(tmp_path / "home"))
    before = contents(tmp_path)
    with tunepool.Pool(["cpu"]):
        assert tunepool.tune(act, [30, 1], key=0).best.config == 1
    assert f"the store {tmp_path}/home/trials.sqlite" in caplog.text
    assert ("has format 99" in caplog.text) == (trouble == "is newer")
    assert contents(tmp_path) == before
