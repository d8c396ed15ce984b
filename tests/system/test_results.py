"""`tunepool results`."""

import datetime
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import triton

import tunepool
from support import act, contents, segfault, statuses, tunepool_command
from tunepool.store import winners
from tunepool.store.records import ConfigSelection
from tunepool.store.store import Store

DATA = Path(__file__).parents[1] / "data"
ODD_KEY = "[bold]'; DROP TABLE trials; \x1b[2J"


def work(config):
    act(segfault if config == "crash" else config)


def search(key, home, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_HOME", str(home))
    monkeypatch.setenv("TUNEPOOL_DEVICES", "cpu")
    return tunepool.tune(work, [20, "crash", 1], key=key)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEPOOL_HOME", str(home))
        with tunepool.Pool(["cpu"]):
            for key in ("plain", ODD_KEY):
                search(key, home, patch)
    return home


@pytest.fixture
def home(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "home"))


def results(home, *arguments):
    return json.loads(tunepool_command(home, "results", *arguments, "--json").replace(str(home), ""))


def id_of(home, key):
    return next(each["id"] for each in results(home, "list") if key in each["key"])


def test_list_and_show_give_each_trial_and_its_reason(home):
    assert [
        (each["name"], each["timed"], each["failed"], each["best"]["config"]) for each in results(home, "list")
    ] == [("work", 2, 1, "1")] * 2
    (shown,) = results(home, "show", id_of(home, "plain")[:6])
    assert [(trial["config"], trial["status"]) for trial in shown["trials"]] == [
        ("1", "ok"),
        ("20", "ok"),
        ("'crash'", "crashed"),
    ]
    assert "SIGSEGV" in shown["trials"][2]["detail"]
    listing, showing = (tunepool_command(home, "results", command, "work") for command in ("list", "show"))
    assert len(listing.splitlines()) == 3
    assert showing.count("the worker died of SIGSEGV") == 2
    assert all("[bold]'; DROP TABLE trials;" in text and "\x1b" not in text for text in (listing, showing))


def test_looking_into_an_empty_store_makes_nothing(tmp_path):
    assert results(tmp_path / "none", "list") == []
    assert "Nothing is stored" in tunepool_command(tmp_path / "none", "results", "list")
    assert contents(tmp_path) == {}


def test_a_single_verdict_is_forgotten(home, monkeypatch):
    problem = id_of(home, "plain")
    trials = results(home, "show", problem)[0]["trials"]
    assert "name one result" in tunepool_command(home, "results", "clear", "--trial", trials[2]["id"], status=1)
    results(home, "clear", problem, "--trial", trials[2]["id"][:8])
    assert results(home, "show", problem)[0]["trials"] == trials[:2]
    assert search(ODD_KEY, home, monkeypatch).cache_hit
    with tunepool.Pool(["cpu"]):
        result = search("plain", home, monkeypatch)
    assert (result.cache_hit, statuses(result)) == (False, ["ok", "crashed", "ok"])


def test_clear_forgets_what_is_named_with_its_folder(home):
    plain, odd = id_of(home, "plain"), id_of(home, "bold")
    assert "say what to forget" in tunepool_command(home, "results", "clear", status=2)
    assert "no results" in tunepool_command(home, "results", "clear", plain, "typo", status=1)
    assert results(home, "clear", plain) == {"cleared": [plain]}
    assert [each["id"] for each in results(home, "list")] == [p.name for p in (home / "winners").iterdir()] == [odd]
    results(home, "clear", "--all")
    assert results(home, "list") == list((home / "winners").iterdir()) == []


def without_folders(shown):
    """Importing a result also counts as a use of it."""
    return [each | {"last_used": "", "best": each["best"] | {"folder": bool(each["best"]["folder"])}} for each in shown]


def test_exported_results_are_hits_elsewhere(home, tmp_path, monkeypatch):
    archive, elsewhere = tmp_path / "tuned results.zip", tmp_path / "elsewhere"
    for chosen in ([id_of(home, "plain")], [], []):
        exported = results(home, "export", archive, *chosen)["exported"]
        assert results(elsewhere, "import", archive) == {"imported": exported}
        assert without_folders(results(elsewhere, "show")) == without_folders(results(home, "show", *chosen))
    assert len(list(elsewhere.glob("winners/*/*"))) == 2
    monkeypatch.setattr("tunepool.pool.local.PrivatePoolProcesses", lambda *_: pytest.fail("a pool was started"))
    assert search("plain", elsewhere, monkeypatch).cache_hit


def test_a_damaged_archive_changes_nothing(home, tmp_path):
    archive, elsewhere, chance = tmp_path / "archive", tmp_path / "elsewhere", random.Random(0)
    results(home, "export", archive)
    results(elsewhere, "import", archive)
    whole, expected = archive.read_bytes(), without_folders(results(elsewhere, "show"))
    results(home, "clear", "--all")
    before = contents(home)
    for at in [0, *chance.sample(range(len(whole)), 60)]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]):
            archive.write_bytes(damaged)
            if str(archive) in tunepool_command(elsewhere, "results", "import", archive, status=None):
                tunepool_command(home, "results", "import", archive, status=1)
            assert without_folders(results(elsewhere, "show")) == expected  # a date, say, is of no account
    assert contents(home) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"../outside": b""}, "does not belong in it"),
        ({"trials.sqlite": b"rubbish" * 999}, "not a database"),
        ({"trials.sqlite": b""}, "it lacks trials.sqlite"),
        ({"manifest.json": b'{"format": 99}'}, "has format 99"),
    ],
)
def test_an_archive_with_good_checksums_and_bad_contents_changes_nothing(home, tmp_path, change, words):
    results(home, "export", archive := tmp_path / "archive")
    with zipfile.ZipFile(archive) as zipped:
        files = {name: zipped.read(name) for name in zipped.namelist() if name != winners.MANIFEST} | change
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, data in ({winners.MANIFEST: winners.manifest_of(files)} | files).items():
            zipped.writestr(name, data)
    before = contents(tmp_path)
    assert words in tunepool_command(tmp_path / "elsewhere", "results", "import", archive, status=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", [["list"], ["show"], ["clear", "--all"], ["export", "new"], ["import", "archive"]])
def test_a_newer_store_is_refused_by_name(home, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results(home, "export", "archive")
    with closing(sqlite3.connect(home / "trials.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = contents(tmp_path)
    assert f"{home}/trials.sqlite has format 99" in tunepool_command(home, "results", *command, status=1)
    assert contents(tmp_path) == before


def test_a_store_of_format_1_is_read_in_a_read_only_image(tmp_path, unshare):
    with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as connection:
        connection.executescript((DATA / "store_format_1.sql").read_text())
    before = contents(tmp_path)
    script = 'mount --bind -o ro "$1" "$1" && TUNEPOOL_HOME=$1 "$0" -m tunepool results show --json'
    (shown,) = json.loads(subprocess.check_output([*unshare, "sh", "-c", script, sys.executable, tmp_path]))
    assert [(trial["config"], trial["time_us"]) for trial in shown["trials"]] == [
        ("good:1000", 1000),
        ("good:1001", 1001),
        ("fault:1002", None),
    ]
    assert shown["best"]["config"] == "good:1000"
    assert contents(tmp_path) == before


def test_a_store_of_format_4_opens_with_its_strategys_choices(tmp_path):
    with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as connection:
        connection.executescript((DATA / "store_format_4.sql").read_text())
    (shown,) = results(tmp_path, "show")
    assert (shown["origin"], shown["key"], shown["timed"], shown["best"]["config"]) == ("sweep", "1['small']", 2, "1")
    (sample,) = Store(tmp_path, pytest.fail).load(shown["id"]).selections.values()
    assert (sample.positions, sample.spent) == ((0, 1), "2 60.0")


def test_a_store_of_format_3_opens_whole_with_its_folder_journal_and_archive(tmp_path):
    shutil.unpack_archive(DATA / "store_format_3.zip", tmp_path)
    results(tmp_path / "imported", "import", tmp_path / "exported.zip")
    exported = {"fast": "ok", "slow": "ok", "hung": "timeout"}
    for name, expected in [("home", exported | {"faulty": "crashed", "killer": "error"}), ("imported", exported)]:
        (shown,) = results(tmp_path / name, "show")
        assert {trial["config"]: trial["status"] for trial in shown["trials"]} == expected
        assert (shown["best"]["time_us"], shown["best"]["reference_us"], shown["origin"]) == (2, 9, "autotune_launch")
        assert Store(tmp_path / name, pytest.fail).load(shown["id"]).selection() == ConfigSelection(
            (0, 2), ("first", "third")
        )


def test_list_gives_the_triton_version_and_a_hit_counts_as_a_use(home, monkeypatch):
    before = {each["key"]: each for each in results(home, "list")}
    assert {each["triton"] for each in before.values()} == {triton.__version__}
    assert search("plain", home, monkeypatch).cache_hit
    after = {each["key"]: each["last_used"] > before[each["key"]]["last_used"] for each in results(home, "list")}
    assert [key for key, is_later in after.items() if is_later] == ["'plain'"]
    heads, row, _ = tunepool_command(home, "results", "list").splitlines()
    assert row[heads.index("triton") :].startswith(triton.__version__)
    assert row[heads.index("last used") :].startswith(str(datetime.date.today().year))


def test_clear_older_than_keeps_what_is_in_use(home, monkeypatch):
    with closing(sqlite3.connect(home / "trials.sqlite")) as connection, connection:
        for table in ("trials", "winners"):
            connection.execute(f"UPDATE {table} SET saved_at = saved_at - 40 * 86400")
    for folder in (home / "winners").iterdir():
        os.utime(folder, (0, time.time() - 40 * 86400))
    unused = id_of(home, "DROP")
    search("plain", home, monkeypatch)
    assert results(home, "clear", "--older-than", 41) == {"cleared": []}
    assert results(home, "clear", "work", "--older-than", 39.5) == {"cleared": [unused]}
    assert [path.name for path in (home / "winners").iterdir()] == [id_of(home, "plain")]
    for flags in (["--older-than", "-1"], ["--older-than", "nan"], ["--older-than", "1", "--trial", "abcd"]):
        tunepool_command(home, "results", "clear", *flags, status=2)


def test_clearing_gives_the_space_back(home):
    with closing(sqlite3.connect(home / "trials.sqlite")) as connection, connection:
        connection.execute("UPDATE trials SET detail = ?", ("x" * 100_000,))
    full = (home / "trials.sqlite").stat().st_size
    results(home, "clear", id_of(home, "plain"))
    assert (home / "trials.sqlite").stat().st_size < 0.6 * full


@pytest.mark.parametrize("name", ["trials.sqlite", "winners/../trials.sqlite", "journals/1.jsonl", "../link"])
@pytest.mark.parametrize("is_in_use", [True, False])
def test_no_export_overwrites_a_store(original, home, monkeypatch, name, is_in_use):
    (home.parent / "link").symlink_to(home / "trials.sqlite")
    result, before = search("plain", original, monkeypatch), contents(home)
    source = home if is_in_use else original
    assert "part of a store" in tunepool_command(source, "results", "export", home / name, status=1)
    with pytest.raises(ValueError, match="part of a store"):
        tunepool.export.to_json(result, home / name)
    assert contents(home) == before
    results(source, "export", home / "tuned.zip")


def test_a_store_of_format_5_opens_with_its_triton_version(tmp_path):
    with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as connection:
        connection.executescript((DATA / "store_format_5.sql").read_text())
    (shown,) = results(tmp_path, "show")
    assert (shown["triton"], shown["timed"], shown["best"]["config"]) == ("3.9.0", 2, "1")
