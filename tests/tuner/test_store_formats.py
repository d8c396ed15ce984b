"""These tests check that the store reads what earlier versions wrote, and that what it writes keeps its format.

The files in tests/data were written by the versions that had those formats. store_format_5.zip and store_format_6.sql
hold the same search, whose configs are named after how they end.
"""

import json
import math
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from tunepool.protocol.types import Blob, Outcome, OutputCheck, Problem, Resources, Status
from tunepool.store import archive, journal, sync
from tunepool.store.records import (
    Change,
    ConfigSelection,
    EraseRecord,
    InFlight,
    LaunchScope,
    Record,
    SaveInFlight,
    SaveRecord,
    SaveSelection,
    SaveWinner,
)
from tunepool.store.schema import FORMAT
from tunepool.store.store import ProblemStore, Store
from tunepool.store.tuned_keys import tuned_keys
from tunepool.store.winners import Winners

DATA = Path(__file__).parents[1] / "data"

# The config "wrapped" raised a ValueError from a KeyError. Only the outermost name is recovered from format 5.
EXCEPTIONS_AFTER_UPGRADE = {
    "'fast'": (),
    "'slow'": (),
    "'bad syntax'": ("SyntaxError",),
    "'wrapped'": ("ValueError",),
    "'too large'": ("TooLarge",),
    "'crash'": (),
    "'hang'": (),
}


def only_problem(folder):
    with Store(folder, pytest.fail).opened("read") as database:
        (problem,) = database.problems()
    return problem


def exceptions_in(folder):
    """Return the `exceptions` of each config in a store that holds one problem."""
    stored = Store(folder, pytest.fail).load(only_problem(folder).id)
    return {record.label: record.outcome.exceptions for record in stored.records.values()}


def records_in(folder):
    return list(Store(folder, pytest.fail).load(only_problem(folder).id).records.values())


def restored(folder, number):
    """Make the store of that format in the folder, and return the folder."""
    with closing(sqlite3.connect(folder / "trials.sqlite")) as connection:
        connection.executescript((DATA / f"store_format_{number}.sql").read_text())
    return folder


def query(folder, statement):
    with closing(sqlite3.connect(folder / "trials.sqlite")) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def format_5(tmp_path):
    """Return a folder with a store of format 5 in `home`, and its archive in `exported.zip`."""
    shutil.unpack_archive(DATA / "store_format_5.zip", tmp_path)
    return tmp_path


def test_upgrading_format_5_takes_each_exception_from_the_detail(format_5):
    assert query(format_5 / "home", "PRAGMA user_version") == [(5,)]
    assert exceptions_in(format_5 / "home") == EXCEPTIONS_AFTER_UPGRADE
    assert query(format_5 / "home", "PRAGMA user_version") == [(FORMAT,)]


def test_upgrading_format_5_keeps_every_other_column(format_5):
    before = query(format_5 / "home", "SELECT * FROM trials")
    only_problem(format_5 / "home")
    after = query(format_5 / "home", "SELECT * FROM trials")
    assert [row[: len(before[0])] for row in after] == before


@pytest.mark.parametrize(
    ("status", "detail", "expected"),
    [
        ("out_of_memory", "OutOfMemoryError: CUDA out of memory", ("OutOfMemoryError",)),
        ("error", "_Private2: message", ("_Private2",)),
        ("compile_error", "AssertionError:", ("AssertionError",)),
        ("compile_error", "no colon", ()),
        ("compile_error", ": no name", ()),
        ("error", "lost its worker 3 times; the last time: timeout", ()),
        ("timeout", "timeout: not finished after 2 s", ()),
    ],
)
def test_upgrading_finds_an_exception_only_in_a_detail_that_begins_with_one(format_5, status, detail, expected):
    with closing(sqlite3.connect(format_5 / "home" / "trials.sqlite")) as connection, connection:
        connection.execute("UPDATE trials SET status = ?, detail = ?", (status, detail))
    assert set(exceptions_in(format_5 / "home").values()) == {expected}


def test_an_archive_of_format_5_is_imported_with_its_exceptions_and_its_winner(format_5):
    imported = format_5 / "imported"
    (problem,) = archive.read_into(Store(imported, pytest.fail), format_5 / "exported.zip")
    assert exceptions_in(imported) == EXCEPTIONS_AFTER_UPGRADE
    (trial,) = Store(imported, pytest.fail).load(problem.id).winners.values()
    winner = Winners(imported, problem.id).intact(pytest.fail)[trial]
    assert json.loads(winner.files["result.json"])["config"] == "'fast'"


def test_a_store_of_format_6_has_the_whole_chain_of_exceptions(tmp_path):
    restored(tmp_path, 6)
    assert exceptions_in(tmp_path) == EXCEPTIONS_AFTER_UPGRADE | {"'wrapped'": ("ValueError", "KeyError")}


def test_a_store_of_format_7_has_an_autotuners_key_and_winner_as_objects(tmp_path):
    restored(tmp_path, 7)
    (tuned,) = tuned_keys(Store(tmp_path, pytest.fail), [only_problem(tmp_path)])
    assert tuned.key == {"size": 10}
    assert tuned.autotuner.dtypes == {"x": "torch.float32"}
    assert tuned.winners == [{"BLOCK": 32, "num_warps": 4, "num_ctas": 1, "num_stages": 3}]


def test_a_store_of_format_7_has_no_resources_and_no_compile_times(tmp_path):
    records = records_in(restored(tmp_path, 7))
    assert [(record.outcome.resources, record.compile_seconds) for record in records] == [(None, 0)] * 2


def test_a_store_of_format_8_has_resources_and_compile_times(tmp_path):
    records = {record.outcome.status: record for record in records_in(restored(tmp_path, 8))}
    assert records[Status.OK].outcome.resources == Resources(43, 0, 4096, 0.5)
    assert records[Status.TOO_LARGE].outcome.resources == Resources(shared_memory=1048576)
    assert all(record.compile_seconds > 0 for record in records.values())


def test_the_current_format_has_a_file_that_later_versions_must_open():
    assert (DATA / f"store_format_{FORMAT}.sql").exists()


RAISED = SaveRecord(
    Problem("a" * 32, "kernel", "()", "model"),
    Record("trial", "", "config", Outcome(Status.COMPILE_ERROR, "no name here", exceptions=("ValueError", "KeyError"))),
)
RAISED_EXCEPTIONS = {"config": ("ValueError", "KeyError")}


def test_exceptions_survive_the_database(tmp_path):
    Store(tmp_path, pytest.fail).apply([RAISED])
    assert exceptions_in(tmp_path) == RAISED_EXCEPTIONS


def test_exceptions_survive_a_journal(tmp_path):
    journal.CrashEntry(tmp_path).write(journal.line_of(RAISED))
    assert exceptions_in(tmp_path) == RAISED_EXCEPTIONS


def test_exceptions_survive_an_archive(tmp_path):
    source = Store(tmp_path / "source", pytest.fail)
    source.apply([RAISED])
    archive.write(source, [RAISED.problem], tmp_path / "exported.zip", pytest.fail)
    archive.read_into(Store(tmp_path / "imported", pytest.fail), tmp_path / "exported.zip")
    assert exceptions_in(tmp_path / "imported") == RAISED_EXCEPTIONS


@pytest.mark.parametrize("holder", ["client", "daemon"])
def test_exceptions_survive_the_sync_with_a_daemon(tmp_path, holder):
    Store(tmp_path / holder, pytest.fail).apply([RAISED])
    client = sync.StoreSync(ProblemStore(tmp_path / "client", RAISED.problem), since=0)
    in_daemon = Store(tmp_path / "daemon", pytest.fail).load(RAISED.problem.id)
    both, new_lines = sync.merged(RAISED.problem, in_daemon, client.known.data)
    client.add(Blob(new_lines))
    client.save()
    assert list(both.records.values()) == [RAISED.record]
    assert exceptions_in(tmp_path / "client") == RAISED_EXCEPTIONS


COMPILED = Record(
    "trial", "", "config", Outcome(Status.OK, resources=Resources(255, 8, 4096, 0.125)), compile_seconds=3
)


def test_resources_and_compile_times_survive_a_journal_the_database_and_an_archive(tmp_path):
    journal.CrashEntry(tmp_path / "source").write(journal.line_of(SaveRecord(RAISED.problem, COMPILED)))
    archive.write(Store(tmp_path / "source", pytest.fail), [RAISED.problem], tmp_path / "exported.zip", pytest.fail)
    archive.read_into(Store(tmp_path / "imported", pytest.fail), tmp_path / "exported.zip")
    assert records_in(tmp_path / "imported") == [COMPILED]


def test_a_compile_that_hits_tritons_cache_does_not_replace_the_time_of_the_real_one(tmp_path):
    failed = replace(COMPILED, launch="launch", outcome=Outcome(Status.ERROR))
    again = replace(COMPILED, compile_seconds=0.01)
    changes = [SaveRecord(RAISED.problem, failed), SaveRecord(RAISED.problem, again, replaces=("launch",))]
    Store(tmp_path, pytest.fail).apply(changes)
    assert records_in(tmp_path) == [COMPILED]


def changes_of_each_kind(problem, output_check):
    """Return the changes that tests/data/journal_format_*.jsonl hold."""
    outcome = Outcome(Status.TIMEOUT, "a\nb\udc80", (1.5, math.inf), {"out": output_check})
    record = Record("trial", "launch", "BLOCK: 64", outcome, deadline=30.0, check="check")
    selection = ConfigSelection((0, 2), ("first", "third"), chosen_by="strategy", spent="2 60.0")
    return [
        SaveRecord(problem, record, replaces=("earlier",), at=1.0),
        EraseRecord(problem, "trial", LaunchScope.IN_CALLER, at=2.0),
        SaveWinner(problem, "candidates", "trial", at=3.0),
        SaveInFlight(problem, "trial", InFlight("BLOCK: 64", crash_count=2), at=4.0),
        SaveSelection(problem, selection, at=5.0),
    ]


PROBLEM_4 = Problem("problem", "kernel", "()", "model", origin="tune")
CHECK_4 = OutputCheck("g1", informative=True, deterministic=False, difference="1 of 8 differ")
CHANGES_4 = changes_of_each_kind(PROBLEM_4, CHECK_4)
CHANGES_5 = changes_of_each_kind(
    replace(PROBLEM_4, triton="3.6.0"), replace(CHECK_4, varies=(0, 2), is_nan=True, fills=True, is_tentative=True)
)


@pytest.mark.parametrize(("number", "expected"), [(4, CHANGES_4), (5, CHANGES_5)])
def test_journal_lines_of_an_earlier_format_are_read(number, expected):
    assert journal.changes_in(DATA / f"journal_format_{number}.jsonl", pytest.fail) == expected


def test_a_journal_line_of_format_3_is_read():
    with zipfile.ZipFile(DATA / "store_format_3.zip") as zipped:
        (name,) = (name for name in zipped.namelist() if name.endswith(".jsonl"))
        (change,) = journal.changes_from(zipped.read(name), name, pytest.fail)
    outcome = Outcome(Status.CRASHED, "in the caller")
    assert change.record == Record("4" * 32, LaunchScope.IN_CALLER, "faulty", outcome, check="inputs")


def test_journal_lines_keep_the_tags_and_field_names_of_format_5():
    assert {type(change) for change in CHANGES_5} == set(Change.__subclasses__())
    expected = [json.loads(line) for line in (DATA / "journal_format_5.jsonl").read_text().splitlines()]
    _, save_record = expected[0]
    save_record["record"]["outcome"]["exceptions"] = []  # Format 6 added only this field.
    save_record["record"]["outcome"]["resources"] = None  # Format 8 added these three.
    save_record["record"]["compile_seconds"] = 0
    for check in save_record["record"]["outcome"]["findings"].values():
        check["writes_more"] = False
    assert [json.loads(journal.line_of(change)) for change in CHANGES_5] == expected
