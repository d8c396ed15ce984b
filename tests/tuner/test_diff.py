"""`tunepool results diff` compares two stores or exports, changes neither, and can be a gate."""

import json
import os
import shutil
import sqlite3
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from results_by_hand import failed, result, small_sweep, timed
from stores_by_hand import export
from support import contents, tunepool_command
from timed_stores import add_audit, add_times
from tunepool.export import to_json
from tunepool.protocol.types import Status
from tunepool.results import Trial
from tunepool.store.database import FILE_NAME

DATA = Path(__file__).parents[1] / "data"
NEWER = {"triton": "3.9.0"}


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


def diff(old, new, *arguments, status=0):
    return tunepool_command(old.parent / "unused", "results", "diff", old, new, *arguments, status=status)


def differences(old, new, *arguments, status=0):
    """Return the command's JSON, without the warnings around it."""
    output = diff(old, new, "--json", *arguments, status=status)
    return json.JSONDecoder().raw_decode(output, output.index("{\n"))[0]


def sizes(entries):
    return [entry["key_values"]["size"] for entry in entries]


def failures(found):
    return [(each["config_values"]["BLOCK"], each["before"], each["status"]) for each in found["new_failures"]]


@pytest.fixture
def upgrade(old, new):
    """Fill two stores, with one key for each kind of difference."""
    for size in (1, 2, 3, 4, 5):
        add_times(old, size, {16: 10, 32: 11})
    add_times(new, 1, {16: 10.1, 32: 11}, **NEWER)
    add_times(new, 2, {16: 12, 32: 13}, **NEWER)
    add_times(new, 3, {16: 10, 32: 8}, **NEWER)
    add_times(new, 4, {16: 10, 32: "wrong_result"}, **NEWER)
    add_times(new, 6, {16: 10, 32: 11}, **NEWER)


@pytest.mark.parametrize("form", ["folder", "archive"])
def test_it_finds_each_kind_of_difference(upgrade, old, new, form):
    if form == "archive":
        export(old, old.with_suffix(".zip"), form)
        old = old.with_suffix(".zip")
    found = differences(old, new)
    assert (found["matched"], found["timed"], found["gate"]) == (4, 4, None)
    listed = {name: sizes(found[name]) for name in ("slower", "faster", "changed", "only_old", "only_new")}
    assert listed == {"slower": [2], "faster": [3], "changed": [3], "only_old": [5], "only_new": [6]}
    assert (found["slower"][0]["slower_percent"], found["slower"][0]["is_certain"]) == (20, True)
    assert found["changed"][0]["old_pick_now_us"] == 10
    assert failures(found) == [(32, "ok", "wrong_result")]
    assert found["mean_slower_percent"] == pytest.approx(100 * (1.01 * 1.2 * 0.8) ** 0.25 - 100)
    text = " ".join(diff(old, new).split())
    for part in ("size=2 (float16) 10.00 12.00 +20.0%", "new: BLOCK: 32,", "why it was wrong_result", "Only in OLD"):
        assert part in text


def test_the_gate_fails_only_above_its_limit(old, new):
    add_times(old, 1, {16: 10})
    add_times(new, 1, {16: 10.1}, **NEWER)
    assert "The gate has passed" in diff(old, new, "--fail-above", 1)
    output = diff(old, new, "--fail-above", 0.9, status=1)
    assert "1 key more than 0.9% slower" in output
    assert "+1.0%" in output.partition("Keys:")[0]


@pytest.mark.parametrize("limit", ["nan", "inf", "-1"])
def test_a_limit_that_is_no_percentage_is_refused(old, limit):
    add_times(old, 1, {16: 10})
    assert "0 or more" in diff(old, old, "--fail-above", limit, status=2)


def test_a_slowdown_on_few_samples_fails_the_gate_and_is_marked(old, new):
    add_times(old, 1, {16: [10.0]})
    add_times(new, 1, {16: [11.0]}, **NEWER)
    assert "too few samples to tell" in diff(old, new, "--fail-above", 5, status=1)


@pytest.mark.parametrize(
    ("before", "after", "is_listed", "status"),
    [
        (20, "crashed", True, 1),
        (20, "compile_crash", True, 1),
        ("too_large", "out_of_bounds", True, 1),
        (None, "timeout", True, 1),
        (20, "too_large", True, 0),
        (20, "compile_error", True, 0),
        (None, "too_large", False, 0),
        ("crashed", "out_of_bounds", False, 0),
        (20, "error", True, 0),
        ("error", "error", False, 0),
        (20, "out_of_memory", False, 0),
    ],
)
def test_only_a_config_that_has_gone_bad_fails_the_gate(old, new, before, after, is_listed, status):
    add_times(old, 1, {16: 10} | ({32: before} if before else {}))
    add_times(new, 1, {16: 10, 32: after}, **NEWER)
    assert len(differences(old, new, "--fail-above", 5, status=status)["new_failures"]) == is_listed


def test_a_key_that_nothing_fits_any_more_fails_the_gate(old, new):
    add_times(old, 1, {16: 10})
    add_times(new, 1, {16: "too_large"}, **NEWER)
    assert "1 key left without a winner" in diff(old, new, "--fail-above", 5, status=1)


def test_an_audits_finding_is_new_unless_the_old_side_knew_the_config_as_bad(old, new):
    add_times(old, 1, {16: 10, 32: "crashed"})
    add_audit(old, 7, {16: "ok", 64: "ok", 128: "wrong_result"})
    add_times(new, 1, {16: 10}, **NEWER)
    add_audit(new, 7, {16: "ok", 64: "wrong_result", 128: "wrong_result"}, **NEWER)
    add_audit(new, 8, {32: "crashed", 128: "wrong_result", 256: "out_of_bounds"}, **NEWER)
    found = differences(old, new, "--fail-above", 5, status=1)
    assert failures(found) == [(64, "ok", "wrong_result"), (256, None, "out_of_bounds")]
    assert found["only_new"] == []


def test_audited_launches_that_print_alike_all_count(old, new):
    for home in (old, new):
        add_times(home, 1, {16: 10})
    add_audit(new, 7, {16: "ok", 32: "out_of_bounds"}, signature="unaligned")
    add_audit(new, 7, {16: "ok", 32: "ok"}, signature="aligned")
    assert failures(differences(old, new, "--fail-above", 5, status=1)) == [(32, None, "out_of_bounds")]


def test_findings_with_a_harmless_status_fail_the_gate_too(old, new):
    for home in (old, new):
        add_times(home, 1, {16: 10})
    add_audit(old, 7, {16: "ok", 32: "ok"})
    add_audit(new, 7, {16: "ok", 32: "compile_error"}, **NEWER)
    assert failures(differences(old, new, "--fail-above", 5, status=1)) == [(32, "ok", "compile_error")]
    add_audit(new, 7, {16: "ok", 32: "ok"}, disagree=True, source="edited", **NEWER)
    found = differences(old, new, "--fail-above", 5, status=1)
    assert failures(found) == [(16, "ok", "disagreement"), (32, "ok", "disagreement")]


def test_a_finding_that_a_later_audit_no_longer_has_is_not_new(old, new):
    add_times(old, 1, {16: 10})
    add_audit(new, 7, {16: "crashed"}, source="before the fix")
    add_audit(new, 7, {16: "ok"})
    assert differences(old, new)["new_failures"] == []


@pytest.mark.parametrize(
    ("other", "is_matched"),
    [
        ({"source": "edited"}, True),
        ({"module": "lib.moved"}, True),
        ({"is_described": False}, True),
        ({"module": "lib.other", "source": "other"}, False),
        ({"model": "NVIDIA H200"}, False),
        ({"dtypes": {"x": "torch.float32"}}, False),
        ({"name": "other"}, False),
    ],
)
def test_keys_match_across_versions_and_a_gate_without_any_match_fails(old, new, other, is_matched):
    add_times(old, 1, {16: 10}, **other)
    add_times(new, 1, {16: 10}, **NEWER)
    found = differences(old, new, "--fail-above", 5, status=0 if is_matched else 2)
    assert (found["matched"], found["changed"]) == (is_matched, [])
    assert ("no key is on both sides" not in diff(old, new)) == is_matched


def test_calls_of_tune_that_share_a_key_are_not_mistaken_for_each_other(old, new):
    for home, version in ((old, {}), (new, NEWER)):
        add_times(home, 1, {16: 10}, origin="tune", call="small", **version)
        add_times(home, 1, {16: 99}, origin="tune", call="large", **version)
        add_times(home, 2, {16: 10}, origin="tune", **version)
    found = differences(old, new)
    assert (found["matched"], len(found["only_old"]), found["slower"]) == (1, 2, [])
    assert differences(old, old)["matched"] == 3


@pytest.mark.parametrize("is_described", [True, False])
def test_a_store_with_several_tritons_counts_as_its_latest_unless_one_is_named(old, new, is_described):
    add_times(old, 1, {16: 10}, is_described=is_described)
    add_times(old, 2, {16: 10}, is_described=is_described)
    shutil.copytree(old, new)
    assert "same samples: 2" in diff(old, new)
    add_times(new, 1, {16: 20}, **NEWER)
    for found in (differences(old, new), differences(new, new, "--old-triton", "3.6", "--new-triton", "3.9.0")):
        assert (found["matched"], sizes(found["slower"]), len(found["only_old"])) == (1, [1], 1)
    assert "Left out for later results: 0 in OLD, 2 in NEW" in diff(old, new)
    assert "only of 3.6.0, 3.9.0" in diff(old, new, "--new-triton", "3.1", status=2)


def test_tables_have_picks_and_bad_configs_but_no_times_for_a_gate(upgrade, old, new):
    tables = [home.with_suffix(".json") for home in (old, new)]
    export(old, tables[0], "table")
    export(new, tables[1], "table")
    for sides in (tables, (tables[0], new), (old, tables[1])):
        found = differences(*sides)
        assert (found["matched"], found["timed"], sizes(found["changed"])) == (4, 0, [3])
        assert [block for block, _, _ in failures(found)] == [32]
    assert "no key has a time" in diff(tables[1], tables[1], "--fail-above", 5, status=2)


def test_json_exports_are_matched_by_their_cases_labels(old, new):
    trials = timed({"BLOCK": 64, "warps": 8}, 15), failed({"BLOCK": 64, "warps": 4}, "illegal access")
    to_json(small_sweep(), old)
    to_json(small_sweep() | {16: result(*trials)}, new)
    found = differences(old, new, "--fail-above", 5, status=1)
    assert [(each["key"], each["slower_percent"]) for each in found["slower"]] == [("16", 50)]
    assert failures(found) == [(64, "ok", "crashed")]
    to_json({16: result(*trials, timer="events")}, new)
    assert differences(old, new)["timed"] == 0
    assert "compared with another" in diff(old, DATA / "table_format_1.json", status=2)


@pytest.mark.parametrize(
    ("fixture", "inside"),
    [("store_5f47eb7", ""), ("store_format_3", "home"), ("store_format_3", "exported.zip"), ("store_format_5", "home")],
)
def test_an_old_store_is_read_and_left_as_it_was(old, fixture, inside):
    with zipfile.ZipFile(DATA / f"{fixture}.zip") as archive:
        archive.extractall(old)
    before = contents(old)
    found = differences(old / inside, old / inside, "--fail-above", 0)
    assert found["timed"] == found["same_samples"] > 0
    assert contents(old) == before


def test_what_is_still_in_a_journal_counts(old, new):
    with zipfile.ZipFile(DATA / "store_format_3.zip") as archive:
        archive.extractall(old)
    shutil.copytree(old / "home", new)
    shutil.rmtree(old / "home" / "journals")
    assert [each["status"] for each in differences(old / "home", new)["new_failures"]] == ["crashed"]


def test_a_commit_that_its_writer_left_unfinished_is_undone_only_in_a_copy(old, new):
    add_times(old, 1, dict.fromkeys(range(1, 200), 10))
    with closing(sqlite3.connect(old / FILE_NAME)) as connection:
        connection.execute("PRAGMA cache_size = 1")  # so that changes reach the file before their commit
        connection.execute("UPDATE trials SET samples_us = '[99]'")
        shutil.copytree(old, new)
    before = contents(new)
    assert differences(old, new)["same_samples"] == 1
    assert contents(new) == before


def run_sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "is no store"),
        (lambda file: file.write_bytes(b"x" * 5000), "not a database"),
        (lambda file: file.write_bytes(file.read_bytes()[:6000]), "malformed"),
        (lambda file: file.write_bytes(b""), "has no results"),
        (lambda file: run_sql(file, "PRAGMA user_version = 99"), "has format 99"),
        (lambda file: run_sql(file, "UPDATE trials SET samples_us = 5"), "a trial is malformed"),
    ],
)
def test_a_damaged_store_gets_a_clear_error_and_stays_in_place(old, new, damage, message):
    add_times(old, 1, {16: 10})
    shutil.copytree(old, new)
    damage(new / FILE_NAME)
    before = contents(new)
    output = diff(old, new, status=2)
    assert message in output
    assert str(new) in output
    assert contents(new) == before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"a,b\n1,2\n", "is not a store's folder"),
        (b"[1]", "is not a store's folder"),
        (b"PK\x03\x04 cut short", "is damaged"),
        ((DATA / "recording_format_1.zip").read_bytes(), "manifest"),
        (b'{"kind": "tunepool table", "format": 1}', "kernels"),
        (b'{"kind": "tunepool.export", "format": 1, "cases": [{}]}', ".cases[0].label"),
    ],
    ids=range(7),
)
def test_a_damaged_or_foreign_file_gets_a_clear_error(old, new, data, message):
    add_times(old, 1, {16: 10})
    if data is not None:
        new.write_bytes(data)
    output = diff(old, new, status=2)
    assert message in output
    assert str(new) in output


def test_a_users_text_cannot_control_the_terminal(old, new):
    hostile = {"name": "\x1b[2J", "model": "\x1b[2J"}
    add_times(old, "\x1b[2J", {16: 10, 32: 11}, **hostile)
    add_times(new, "\x1b[2J", {16: "crashed", 32: 11}, **hostile)
    assert diff(old, new).count("\\x1b[2J") == 9


def test_an_export_has_the_configs_that_now_raise_too(old, new):
    before = to_json(result(timed({"BLOCK": 16}, 10), timed({"BLOCK": 32}, 20)), old)
    after = to_json(result(timed({"BLOCK": 16}, 10), Trial({"BLOCK": 32}, Status.ERROR)), new)
    assert failures(differences(before, after, "--fail-above", 5)) == [(32, "ok", "error")]


def test_a_key_on_which_every_launch_now_faults_fails_the_gate(old, new):
    for size in (1, 2):
        add_times(old, size, {16: 10, 32: 20})
    add_times(new, 1, {16: 10, 32: 20}, **NEWER)
    add_times(new, 2, {}, **NEWER)  # Such a search stores no trials, since its inputs may be to blame.
    assert "1 key left without a winner" in diff(old, new, "--fail-above", 5, status=1)


def test_copying_a_store_does_not_make_an_earlier_version_the_current_one(old, new):
    add_times(old, 1, {16: 10})
    earlier = add_times(new, 1, {16: 50}, source="before an edit")
    add_times(new, 1, {16: 10})
    folder = new / "winners" / earlier
    (folder / "trial.1").mkdir(parents=True)
    copied_at = time.time() + 100
    for path in (folder, folder / "trial.1"):
        os.utime(path, (copied_at, copied_at))
    assert differences(old, new)["slower"] == []
    assert "takes 10.00 us" in tunepool_command(new, "results", "prune", "scale")

    os.utime(folder, (copied_at + 1, copied_at + 1))  # as a cache hit does
    assert sizes(differences(old, new)["slower"]) == [1]


def test_a_wrong_path_is_not_taken_for_a_failed_gate(old):
    add_times(old, 1, {16: 10})
    assert "No such file" in diff(old, "~nobody by this name/store", status=2)
    assert "name its folder" in diff(old, old / FILE_NAME, status=2)
