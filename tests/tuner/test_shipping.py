"""These tests export stores that were built by hand as tables, as Triton's cache and as fla's configs."""

import importlib.util
import json
import runpy
from pathlib import Path

import pytest

from stores_by_hand import H100, HALF, add_result, config, export
from support import contents, tunepool_command
from tunepool.protocol.types import Outcome, Problem, Status
from tunepool.runtime.host import env
from tunepool.store.records import Description, LaunchScope, Record, SaveRecord, TritonCacheEntry
from tunepool.store.store import Store
from tunepool.tables import table

TRITON = env.own_versions().triton
CACHED = {"module": "fla.ops.gla", "classes": ["fla.ops.utils.cache.CachedAutotuner"]}


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def picks(path, model=H100, kernel="lib.ops.scale"):
    """Return the BLOCK that a table picks for each size."""
    return {pick.key["size"]: pick.config["BLOCK"] for pick in table.read(path).kernels[kernel][model].picks}


def test_json_has_keys_and_configs_as_objects_or_else_null(home):
    described = add_result(home, 8, 16, failed=[32])
    add_result(home, 9, 16, description=None)
    shown = {each["id"]: each for each in json.loads(tunepool_command(home, "results", "show", "--json"))}
    new = shown.pop(described)
    assert (new["key"], new["key_values"], new["dtypes"]) == ("(8, 'torch.float16')", {"size": 8}, HALF)
    assert [trial["config_values"] for trial in new["trials"]] == [config(16), config(32)]
    (old,) = shown.values()
    assert old["key_values"] is old["dtypes"] is old["best"]["config_values"] is None
    (listed,) = json.loads(tunepool_command(home, "results", "list", described, "--json"))
    assert listed["best"]["config_values"] == config(16)


def test_a_table_has_each_keys_winner_and_the_bad_configs(home, out):
    add_result(home, 1024, 16, 64, failed=[256], status=Status.TOO_LARGE)
    add_result(home, 128, 32, failed=[64])
    add_result(home, 128, 16, model="NVIDIA H200")
    assert export(home, out / "t.json", "table") == "Exported 3 results.\n"
    assert list(picks(out / "t.json").items()) == [(128, 32), (1024, 64)]
    assert picks(out / "t.json", "NVIDIA H200") == {128: 16}
    assert table.read(out / "t.json").kernels["lib.ops.scale"][H100].bad == [config(64)]
    before = contents(out)
    export(home, out / "t.json", "table")
    assert contents(out) == before


def fault_in_a_caller(home, problem, block):
    """Store what a frozen program leaves of a fault: a trial that no description has, with its config's label."""
    record = Record("of another specialization", LaunchScope.IN_CALLER, f"BLOCK: {block}", Outcome(Status.CRASHED))
    Store(home, pytest.fail).apply([SaveRecord(Problem(problem, "scale", "", H100, "autotune", TRITON), record)])


def test_a_fault_in_a_frozen_program_reaches_new_and_earlier_exports(home, out):
    add_result(home, 8, 16)
    faulted = add_result(home, 9, 32)
    add_result(home, 10, 64)
    export(home, out / "t.json", "table")
    export(home, out / "cache", "triton")
    fault_in_a_caller(home, faulted, 32)
    fault_in_a_caller(home, "of a key that was never tuned", 64)
    export(home, out / "t.json", "table")
    assert picks(out / "t.json") == {8: 16, 10: 64}
    assert table.read(out / "t.json").kernels["lib.ops.scale"][H100].bad == [config(32), config(64)]
    assert "since a config has failed on its key" in export(home, out / "cache", "triton")
    assert sorted(json.loads(path.read_text())["key"][0] for path in out.glob("cache/*/*")) == [8, 10]


def test_what_is_left_out_or_unverified_is_named(home, out):
    reasons = {
        add_result(home, 1, 16, triton="3.5.0"): "for another Triton",
        add_result(home, 2, 16, source="older"): "for another source",
        add_result(home, 3, 16, description=None): "Run its program once more",
        add_result(home, 4, 16, description=Description(4, {})): "not the result of a Triton autotuner",
        add_result(home, 5, 16, failed=[16]): "its winner has failed since",
        add_result(home, 6, 16, timer="graph"): "same key was used later",
    }
    unverified = add_result(home, 6, 32, verified=None)
    printed = export(home, out / "t.json", "table", "--json")
    done = json.loads(printed[printed.index("{\n") :])
    assert done["exported"] == done["unverified"] == [unverified]
    assert all(reason in done["left_out"][result] and reason in printed for result, reason in reasons.items())
    assert f"exported scale on {H100}, key (6, 'torch.float16'): nothing has verified" in printed
    assert picks(out / "t.json") == {6: 32}


def test_a_config_that_has_failed_in_any_result_of_its_key_is_not_exported(home, out):
    chosen = add_result(home, 8, 16, 32)
    export(home, out / "t.json", "table")
    add_result(home, 8, failed=[32], timer="graph")
    export(home, out / "t.json", "table", chosen)
    assert picks(out / "t.json") == {8: 16}
    add_result(home, 8, failed=[16], timer="wall")
    assert "Exported 0 results" in export(home, out / "t.json", "table")
    assert picks(out / "t.json") == {}


@pytest.mark.parametrize(
    ("change", "expected"),
    [({}, {1: 16, 2: 32, 3: 32}), ({"source": "new"}, {2: 32, 3: 32}), ({"triton": "4.0.0"}, {2: 32, 3: 32})],
)
def test_an_export_merges_into_a_table(home, out, change, expected):
    for size, fields in [(1, {}), (2, {}), (1, {"model": "A100"}), (1, {"name": "other"})]:
        add_result(home, size, 16, **fields)
    path = out / "t.json"
    export(home, path, "table")
    path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    for size in (2, 3):
        add_result(out / "second", size, 32, **change)
    assert ("replaced the picks" in export(out / "second", path, "table")) == bool(change)
    assert picks(path) == expected
    assert picks(path, "A100") == picks(path, kernel="lib.ops.other") == {1: 16}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["t.json"], "For a table give --format table"),
        (["t.json", "--loader", "tuned.py"], "--loader is for a table"),
        (["."], "is a folder"),
        (["t.json", "--format", "triton"], "writes into a folder"),
        (["scale.json", "--format", "table", "--loader", "tuned.py"], "scale.json as a table"),
        (["t.json", "--format", "table", "--loader", "mine.py"], "is not a table's loader"),
        (["new.py", "--format", "table", "--loader", "new.py"], "a file of its own"),
        (["../home/winners/t.json", "--format", "table"], "part of a store"),
        (["new", "--format", "fla"], "choose 'NVIDIA H100 80GB HBM3' or 'NVIDIA H200' with --gpu"),
        (["new", "--format", "triton"], "with --gpu"),
        (["new", "--format", "triton", "--gpu", "nvidia"], "must name one of"),
        (["new", "--format", "fla", "plain"], "nothing was written"),
        ([".", "--format", "fla", "--gpu", "h200"], "scale.json as a file of fla's configs"),
    ],
)
def test_a_refused_export_changes_nothing(home, out, monkeypatch, arguments, cause):
    monkeypatch.chdir(out)
    add_result(home, 1, 16, name="plain")
    for model in (H100, "NVIDIA H200"):
        add_result(home, 1, 16, model=model, **CACHED)
    Path("t.json").write_text(table.to_text(table.Table()), encoding="utf-16")
    Path("scale.json").write_text('{"version": 1}')
    Path("mine.py").write_text("precious = 1")
    before = contents(out)
    assert cause in tunepool_command(home, "results", "export", *arguments, status=None)
    assert contents(out) == before


def test_the_loader_is_copied_with_the_tables_path_as_text(home, out):
    add_result(home, 1, 16)
    name = "it's \"é\\\n😀.json"
    for _ in range(2):
        export(home, out / "data" / name, "table", "--loader", out / "code" / "tuned.py")
    copy = runpy.run_path(out / "code" / "tuned.py")
    assert copy["TABLE"] == f"../data/{name}"
    assert list(copy["read_kernels"](out / "code" / copy["TABLE"])) == ["lib.ops.scale"]


@pytest.mark.parametrize(
    ("winner", "fields", "cause"),
    [
        (16, {"cache_entry": None}, "interpreter reads no cache"),
        (16, {"triton": "3.5.0"}, "for Triton 3.5.0, and must be exported with that installed"),
        (16, {"has_pre_hook": True}, "pre_hook"),
        (16, {"has_own_loop": True}, "in its own way"),
        (16, {"tritons_key": []}, "empty key"),
        (16, {"cache_entry": TritonCacheEntry("", "", "", "(<f at 0x7f>,)", [])}, "prints differently"),
        ("fp16", {"is_plain": False}, "that JSON changes"),
        (16, {"cache_entry": TritonCacheEntry("", "", "", "(1,)", ["BLOCK: 160"])}, "not among the configs"),
    ],
)
def test_a_kernel_for_which_triton_would_ignore_its_cache_is_named(home, out, winner, fields, cause):
    add_result(home, 1, winner, **fields)
    (line, _) = export(home, out, "triton", status=1).splitlines()
    assert line.startswith(f"tunepool: left out scale on {H100}")
    assert cause in line
    assert contents(out) == {}


def fla_entries(out, name="scale"):
    """Return the BLOCK of each entry that fla may guess from, by its size, and that of the default config."""
    file = json.loads((out / f"{name}.json").read_text())
    entries = [entry for entry in file["autotune_entries"].values() if "autotune_key" in entry]
    blocks = {entry["autotune_key"][0]: entry["config"]["kwargs"]["BLOCK"] for entry in entries}
    return blocks, file["default_config"] and file["default_config"]["kwargs"]["BLOCK"]


@pytest.fixture
def fla_export(home, out):
    """Export four keys, of which the largest has a winner that was wrong on another."""
    for size, winner in [(1, 16), (2, 16), (3, 32), (4, 64)]:
        add_result(home, size, winner, failed=[64] if size == 1 else [], **CACHED)
    export(home, out, "fla")


def test_fla_gets_entries_by_its_hash_and_guesses_no_bad_config(fla_export, out):
    assert fla_entries(out) == ({3: 32, 2: 16, 1: 16}, 16)
    entry = json.loads((out / "scale.json").read_text())["autotune_entries"]["49b3ca83ad1edbcba6f86ec19f8c985b"]
    options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None, "ir_override": None}
    assert entry["config"] == {"kwargs": {"BLOCK": 64}} | options


@pytest.mark.parametrize(
    ("mode", "expected"), [("strict", [16, 64, None]), ("fuzzy", [16, 64, 32]), ("default", [16] * 3)]
)
def test_flas_own_loader_reads_the_export(fla_export, out, monkeypatch, mode, expected):
    spec = importlib.util.find_spec("fla")
    if spec is None:
        pytest.skip("needs fla")
    monkeypatch.setenv("FLA_CONFIG_DIR", str(out))
    monkeypatch.setenv("FLA_CACHE_MODE", mode)
    cache = runpy.run_path(f"{spec.submodule_search_locations[0]}/ops/utils/cache.py")
    found = [cache["load_cached_config"]("scale", cache["AutotuneKey"]((size, "torch.float16"))) for size in (1, 4, 9)]
    assert [each and each["kwargs"]["BLOCK"] for each in found] == expected


def test_an_export_merges_into_flas_files(fla_export, out, tmp_path):
    file = json.loads((out / "scale.json").read_text())
    theirs = {"kwargs": {"BLOCK": 8}, "num_warps": 1, "num_stages": 1, "num_ctas": 1}
    file["autotune_entries"]["theirs"] = {"autotune_key": [99], "config": theirs}
    (out / "scale.json").write_text(json.dumps(file | {"default_config": theirs}), encoding="utf-8-sig")
    add_result(tmp_path / "second", 2, 32, **CACHED)
    add_result(tmp_path / "second", 3, failed=[32], status=Status.TOO_LARGE, **CACHED)
    export(tmp_path / "second", out, "fla")
    assert fla_entries(out) == ({99: 8, 2: 32, 1: 16}, 8)
    add_result(tmp_path / "third", 5, 16, source="new", **CACHED)
    export(tmp_path / "third", out, "fla")
    assert fla_entries(out) == ({99: 8, 5: 16}, 8)
    add_result(tmp_path / "other", 5, 16, model="A100", **CACHED)
    assert "give A100 a folder of its own" in export(tmp_path / "other", out, "fla", status=1)


def test_two_of_flas_kernels_with_one_name_get_only_exact_entries(home, out):
    for module, size in [("fla.a", 1), ("fla.a", 2), ("fla.b", 2), ("fla.b", 3)]:
        add_result(home, size, 16, **CACHED | {"module": module})
    assert "cannot tell apart the kernels of this name and key in fla.a and fla.b" in export(home, out, "fla")
    assert fla_entries(out) == ({}, None)
    assert len(json.loads((out / "scale.json").read_text())["autotune_entries"]) == 2


def test_the_kernels_that_fla_would_not_serve_are_named(home, out):
    add_result(home, 1, 16, name="hooked", has_pre_hook=True, **CACHED)
    add_result(home, "fp16", 16, name="typed", is_plain=False, **CACHED)
    add_result(home, 1, 16, name="foreign")
    add_result(home, 1, 16, name="uncached", module="fla.ops.common")
    printed = export(home, out, "fla")
    assert [path.name for path in out.iterdir()] == ["uncached.json"]
    for part in ("without its pre_hook", "JSON changes", "not one of fla's", "does not read their files: uncached."):
        assert part in printed
