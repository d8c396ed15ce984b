"""These tests cover a table's file, and the loader under Triton's own autotuner."""

import contextlib
import importlib.util
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.autotuner import Autotuner

from stores_by_hand import H100, HALF, config
from support import PATIENCE
from tunepool.pool import local
from tunepool.protocol.errors import BadValue
from tunepool.runtime.host import env
from tunepool.tables import loader, table
from tunepool.tables.table import Entry, Pick, Table

FORMAT_1 = Path(__file__).parents[1] / "data" / "table_format_1.json"
TEXT = FORMAT_1.read_text()


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Return a copy of the loader, beside a copy of the table in `table.json`, on a machine with an H100."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: H100)
    shutil.copy(FORMAT_1, tmp_path / "table.json")
    spec = importlib.util.spec_from_file_location("tuned", shutil.copy(loader.__file__, tmp_path / "tuned.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def configs_of(*blocks):
    return [triton.Config({"BLOCK": block}, num_warps=8 if block == 128 else 4) for block in blocks]


def left_by(prune, size, dtype=torch.float16, blocks=(16, 32, 64, 128)):
    left = prune(configs_of(*blocks), {"x": torch.zeros(1, dtype=dtype)}, size=size, grid=(1,), warmup=False)
    return [each.kwargs["BLOCK"] for each in left]


def test_a_table_of_format_1_is_read_and_printed_as_it_was():
    read = table.read(FORMAT_1)
    assert read.kernels["lib.ops.scale"][H100].picks[0] == Pick(key={"size": 64}, dtypes=HALF, config=config(16))
    assert table.to_text(read) == TEXT


def test_a_kernel_is_found_by_its_full_name_then_by_its_source_then_by_its_bare_name():
    full, moved, bare = (Entry(source=source, picks=[]) for source in ("old", "same", ""))
    found = Table({"a.f": {H100: full}, "b.f": {H100: moved}, "f": {H100: bare}, "c.self": {"A100": moved}})
    assert found.entry_for("a", "f", "same", H100) is full
    assert found.entry_for("c", "f", "same", H100) is moved
    assert found.entry_for("c", "f", "new", H100) is bare
    assert found.entry_for("a", "f", "same", "A100") is None


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        json.dumps(json.loads(TEXT), sort_keys=True, indent="\t").encode(),
        TEXT.replace(": 64", ": 64.0").replace('"format": 1', '"format": 1.0').encode(),
    ],
    ids=["notepad", "utf-16", "utf-16-be", "reordered", "floats"],
)
def test_a_table_as_users_save_it_reads_the_same(tuned, tmp_path, data):
    (tmp_path / "table.json").write_bytes(data)
    assert table.to_text(table.read(tmp_path / "table.json")) == TEXT
    assert left_by(tuned.prune("scale"), 64) == [16]


def test_a_hand_written_table_needs_only_keys_and_parts_of_configs(tuned, tmp_path):
    picks = [{"config": {"BLOCK": 32}, "key": {"size": 8}}, {"key": {"size": 512}, "config": {"BLOCK": 64}}]
    path = tmp_path / "table.json"
    path.write_text(json.dumps({"kind": "tunepool table", "format": 1, "kernels": {"scale": {H100: {"picks": picks}}}}))
    assert left_by(tuned.prune("lib.ops.scale", guess=False), 8, torch.int8) == [32]
    entry = table.read(path).entry_for("lib.ops", "scale", "source", H100)
    configs = configs_of(32, 64)
    assert list(loader.choices(msgspec.to_builtins(entry), {"size": 512}, HALF, configs)) == [
        (configs[1], True),
        (configs[0], False),
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"dtypes"', '"dtype"', f"pick 1 of lib.ops.scale on {H100} has the unknown field 'dtype'"),
        ('"bad"', '"Bad"', "unknown field 'Bad'; it may have picks, triton, source, bad"),
        ('"key": {"size": 64}, ', "", "pick 1 of .* has no 'key'"),
        ('{"size": 64}', "[64]", r"'key' in pick 1 of .* must be an object, not \[64\]"),
        ('"3.6.0"', "3.6", "'triton' in .* must be a string"),
        ('{"size": 64}', '{"size": 1024.0}', "picks 1 and 2 of .* have the same key"),
        ("NVIDIA H200", H100, f"has '{H100}' twice"),
        ('"format": 1', '"format": 2, "new": 0', "has format 2, which takes a newer tunepool"),
        ('"kind": "tunepool table",', "", "'kind' must be 'tunepool table', not None"),
        (": 64}", ": NaN}", "NaN is not a finite number"),
        ("}},\n", "}}\n", "line 11 column 11"),
        (TEXT, "[" * 100_000, "recursion"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_table_gets_the_same_error_from_tunepool_and_the_loader(tuned, tmp_path, old, new, cause):
    path = tmp_path / "table.json"
    path.write_text(TEXT.replace(old, new, 1))
    with pytest.raises(BadValue, match=f"table.json as a table: .*{cause}"):
        table.read(path)
    with pytest.raises(ValueError, match=cause):
        left_by(tuned.prune("scale"), 64)


def test_a_missing_table_is_named(tmp_path):
    with pytest.raises(BadValue, match=r"none\.json: No such file"):
        table.read(tmp_path / "none.json")


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.dictionaries(st.text(max_size=3), LEAVES | st.lists(LEAVES, max_size=2), max_size=3)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(name=st.text(), key=VALUES, values=VALUES)
def test_any_plain_values_come_back_from_a_table(tmp_path_factory, name, key, values):
    path = tmp_path_factory.getbasetemp() / "any.json"
    written = Table({name: {name: Entry(picks=[Pick(key=key, config=values)], bad=[values])}})
    path.write_text(table.to_text(written))
    assert table.read(path) == written


@settings(max_examples=100, derandomize=True, deadline=None)
@given(at=st.integers(0, len(TEXT)), length=st.integers(0, 30), junk=st.binary(max_size=2))
def test_a_damaged_table_is_read_or_refused_but_breaks_nothing(tmp_path_factory, at, length, junk):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(TEXT[:at].encode() + junk + TEXT[at + length :].encode())
    with contextlib.suppress(BadValue):
        assert table.to_text(table.read(path)).startswith('{\n  "kind": "tunepool table"')


def test_the_loader_leaves_the_nearest_keys_config_but_guesses_no_bad_one(tuned):
    prune = tuned.prune("scale")
    assert [left_by(prune, size) for size in (64, 100, 256, 16384, 16000)] == [[16], [16], [64], [128], [64]]
    assert left_by(prune, 64, torch.float32) == [32]
    assert left_by(prune, 64, blocks=(64, 256)) == [64]
    assert left_by(prune, 64, blocks=(128, 256, 512)) == [256, 512]
    assert left_by(tuned.prune("scale", guess=False), 100) == [16, 32, 64]


def test_the_kernels_own_pruning_comes_first(tuned):
    def large_only(configs, named_args, **kwargs):
        return [each for each in configs if each.kwargs["BLOCK"] >= kwargs["size"]]

    assert left_by(tuned.prune("scale", large_only), 64) == [64]
    assert left_by(tuned.prune("other", large_only), 64) == [64, 128]


@pytest.mark.parametrize("cause", ["TUNEPOOL_FORCE", "TUNEPOOL_RECORD", env.AUDIT_FOLDER, "another GPU"])
def test_the_loader_leaves_all_configs_to_be_tuned(tuned, monkeypatch, cause):
    if cause == "another GPU":
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100")
    else:
        monkeypatch.setenv(cause, "1")
    assert left_by(tuned.prune("scale"), 64) == [16, 32, 64, 128]


def test_the_loader_finds_the_interpreters_results(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "table.json").write_text(TEXT.replace("NVIDIA H200", local.cpu(0).model))
    assert left_by(tuned.prune("scale"), 64) == [32]


def test_two_kernels_of_one_name_need_their_modules(tuned, tmp_path):
    (tmp_path / "table.json").write_text(TEXT.replace('"kernels": {', '"kernels": {"lib.other.scale": {},'))
    assert left_by(tuned.prune("ops.scale"), 64) == [16]
    with pytest.raises(ValueError, match=r"lib\.other\.scale and lib\.ops\.scale"):
        left_by(tuned.prune("scale"), 64)


class Kernel:
    """This stands in for a JIT function under a real autotuner, and notes each launch's BLOCK."""

    def __init__(self):
        self.fn = left_by
        self.launched = []

    def run(self, *args, BLOCK, **kwargs):
        self.launched.append(BLOCK)

    warmup = run


def autotuner(prune, **options):
    def launch_once(launch, quantiles):
        launch()
        return [1, 1, 1]

    options |= {"prune_configs_by": {"early_config_prune": prune}, "do_bench": launch_once}
    return Autotuner(Kernel(), ["x", "size", "BLOCK"], configs_of(16, 32, 64), ["size"], ["x"], None, **options)


@pytest.mark.seam
@pytest.mark.parametrize("cache_results", [False, True])
def test_triton_neither_times_the_pick_nor_resets_its_arguments(tuned, cache_results):
    tuner = autotuner(tuned.prune("scale"), cache_results=cache_results)
    x = torch.ones(1, dtype=torch.float16)
    tuner.warmup(x, 64)
    assert "check_disk_cache" not in vars(tuner)
    for size in (64, 2000, 64):
        tuner.run(x, size)
    assert tuner.fn.launched == [16, 16, 64, 16]
    assert x.item() == 1
    assert "check_disk_cache" not in vars(tuner)
    assert tuner.cache_results is cache_results


@pytest.mark.seam
def test_a_thread_without_a_pick_still_tunes_while_others_skip_their_timing(tuned):
    exact = tuned.prune("scale", guess=False)
    all_pruned = threading.Barrier(3, timeout=PATIENCE)

    def prune(*args, **kwargs):
        left = exact(*args, **kwargs)
        all_pruned.wait()
        return left

    class SharedAutotuner(Autotuner):
        """Triton's own forgets its arguments when any thread's launch ends."""

        nargs = property(lambda self: {"x": x}, lambda self, value: None)

    x = torch.ones(1, dtype=torch.float16)
    tuner = autotuner(prune)
    tuner.__class__ = SharedAutotuner
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda size: tuner.run(x, size=size), (64, 1024, 5)))
    timed = [16, 32, 64]
    assert sorted(tuner.fn.launched) == sorted([16, 64, *timed, 16])
    assert "check_disk_cache" not in vars(tuner)
    assert tuner.cache_results is False


def test_a_size_of_zero_is_nearest_to_the_smallest():
    assert min((1, 100_000), key=lambda size: loader.distance({"size": 0}, {"size": size})) == 1
