"""The benchmarks' harness works, and no benchmark is without a test or a section in the docs."""

import importlib
import os
from pathlib import Path

import pytest

from benchmark_runs import BENCHMARKS, ROOT, read_tables

# Every other file in benchmarks/ is a benchmark.
SUPPORT_MODULES = {
    "audited_job",
    "bare_loop",
    "checked_ops",
    "compile_times",
    "compiled_job",
    "faults",
    "harness",
    "library_job",
    "other_environment",
    "searches",
    "soak_client",
    "stand_in_library",
    "warm_parts",
    "workloads",
}
BENCHMARK_NAMES = sorted({file.stem for file in BENCHMARKS.glob("*.py")} - SUPPORT_MODULES)

CHILD_FUNCTIONS = """
import os, sys

def describe(word):
    print("what a child prints is no part of its result")
    return {"word": word, "home": os.environ["TUNEPOOL_HOME"], "address": os.environ.get("TUNEPOOL_ADDRESS")}

def fail():
    sys.exit(3)
"""


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", os.environ.get("PYTHONPYCACHEPREFIX", ""))
    return importlib.import_module("harness")


@pytest.fixture(scope="module")
def child_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("children")
    (folder / "child_functions.py").write_text(CHILD_FUNCTIONS)
    return folder


@pytest.fixture
def functions(monkeypatch, child_folder):
    monkeypatch.syspath_prepend(child_folder)
    monkeypatch.setenv("PYTHONPATH", str(child_folder))
    return importlib.import_module("child_functions")


@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_each_benchmark_has_a_tiny_run(name):
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    assert f'run_tiny("{name}"' in tests


@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_each_benchmark_has_its_command_in_the_docs(name):
    assert f"python benchmarks/{name}.py" in (ROOT / "docs" / "benchmarks.md").read_text()


def test_a_child_returns_its_result_and_its_time(harness, functions, tmp_path):
    result = harness.run_child(functions.describe, harness.fresh_environment(tmp_path, "cache"), word="tile")
    assert result["word"] == "tile"
    assert result["process_seconds"] > 0


def test_each_child_has_its_own_store_and_none_of_the_callers_settings(harness, functions, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_ADDRESS", f"ipc://{tmp_path}/socket")
    first = harness.run_child(functions.describe, harness.fresh_environment(tmp_path, "cache"), word="")
    second = harness.run_child(functions.describe, harness.fresh_environment(tmp_path, "cache"), word="")
    assert first["home"] != second["home"]
    assert first["address"] is None


def test_a_child_that_fails_ends_the_benchmark(harness, functions, tmp_path):
    with pytest.raises(SystemExit, match="fail ended with status 3"):
        harness.run_child(functions.fail, harness.fresh_environment(tmp_path, "cache"))


def test_a_table_is_aligned_markdown(harness, capsys):
    harness.print_table(["Op", "Time"], [["matmul", "1 s"]])
    output = capsys.readouterr().out
    assert output == "\n| Op     | Time |\n| ------ | ---- |\n| matmul |  1 s |\n"
    assert read_tables(output) == {"Op": [{"Op": "matmul", "Time": "1 s"}]}
