"""Results that earlier versions stored are still found: their ids are the same, and their winners' folders load."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from support import PATIENCE, tunepool_command

TESTS = Path(__file__).parents[1]
ONLY_3_11 = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the ids hash Python 3.11's bytecode")
ONLY_3_9_0 = pytest.mark.skipif(triton.__version__ != "3.9.0", reason="the binary is of Triton 3.9.0")


@pytest.fixture
def home(tmp_path):
    shutil.unpack_archive(TESTS / "data" / "store_5f47eb7.zip", tmp_path / "home")
    return tmp_path / "home"


def test_the_store_of_release_5f47eb7_opens_whole(home):
    shown = json.loads(tunepool_command(home, "results", "show", "--json"))
    assert sorted(each["origin"] for each in shown) == ["autotune", "autotune", "sweep", "sweep", "tune", "tune"]
    assert [(each["timed"], Path(each["best"]["folder"], "result.json").exists()) for each in shown] == [(2, True)] * 6
    assert sum(each["failed"] for each in shown) == 1


@pytest.mark.seam
@pytest.mark.parametrize(
    ("part", "variables", "winners"),
    [
        pytest.param("interpreted", {"TRITON_INTERPRET": "1"}, {"BLOCK": 16, "STRAY": 0}, marks=ONLY_3_9_0),
        pytest.param("compiled", {"TRITON_DISABLE_LINE_INFO": "1"}, 1, marks=ONLY_3_9_0),
        pytest.param("callables", {}, ["fast"] * 4, marks=ONLY_3_11),
    ],
)
@pytest.mark.slow
def test_the_program_that_wrote_it_keeps_its_timings_and_is_checked_once_more(home, part, variables, winners):
    before = trials_in(home)
    for pool in ("pool", "no pool"):
        assert run_stored_program(home, part, variables) == [winners, pool]
    after = trials_in(home)
    assert any(trial["config_values"] for trial in after.values())  # which that release did not store
    assert any(trial["registers"] for trial in after.values()) == (part == "compiled")  # nor did it store these
    added = dict.fromkeys(("config_values", "registers", "spills", "shared_memory", "occupancy"))
    assert {name: trial | added for name, trial in after.items()} == before


def trials_in(home):
    shown = json.loads(tunepool_command(home, "results", "show", "--json"))
    return {(each["id"], trial["id"]): trial for each in shown for trial in each["trials"]}


@pytest.mark.seam
@pytest.mark.parametrize(
    ("part", "variables", "winners"),
    [
        pytest.param("interpreted", {"TRITON_INTERPRET": "1"}, {"BLOCK": 16, "STRAY": 0}, marks=ONLY_3_9_0),
        pytest.param("compiled", {"TRITON_DISABLE_LINE_INFO": "1"}, 1, marks=ONLY_3_9_0),
        pytest.param("hooked", {"TRITON_INTERPRET": "1"}, {"BLOCK": 32, "STRAY": 0}, marks=[ONLY_3_9_0, ONLY_3_11]),
        pytest.param("sampled", {"TRITON_INTERPRET": "1"}, [64, 256], marks=ONLY_3_9_0),
        pytest.param("callables", {}, ["fast"] * 4, marks=ONLY_3_11),
        pytest.param("pickled", {}, ["fast", True], marks=ONLY_3_11),
    ],
)
@pytest.mark.slow
def test_a_store_whose_checks_are_current_is_a_hit_that_needs_no_pool(tmp_path, part, variables, winners):
    shutil.unpack_archive(TESTS / "data" / "store_52ac450.zip", tmp_path)
    assert run_stored_program(tmp_path, part, variables) == [winners, "no pool"]


def run_stored_program(home, part, variables):
    environment = os.environ | variables | {"TUNEPOOL_HOME": str(home), "TUNEPOOL_DEVICES": "cpu"}
    command = sys.executable, TESTS / "stored_program.py", part
    process = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=PATIENCE)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
