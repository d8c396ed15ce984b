"""The `tunepool results` commands, and the older store formats that they must open."""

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
    """Tune `work` under this key, with the store `home`."""
    monkeypatch.setenv("TUNEPOOL_HOME", str(home))
    monkeypatch.setenv("TUNEPOOL_DEVICES", "cpu")
    return tunepool.tune(work, [20, "crash", 1], key=key)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Return a store with two results, under the keys "plain" and ODD_KEY."""
    home = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEPOOL_HOME", str(home))
        with tunepool.Pool(["cpu"]):
            for key in ("plain", ODD_KEY):
                search(key, home, patch)
    return home


@pytest.fixture
def home(original, tmp_path):
    """Return a copy of that store, which the test may change."""
    return Path(shutil.copytree(original, tmp_path / "home"))


def results(home, *arguments):
    """Run a `tunepool results` command and return its JSON, in which paths are relative to the store."""
    return json.loads(tunepool_command(home, "results", *arguments, "--json").replace(str(home), ""))


def id_of(home, key):
    """Return the id of the result whose key contains this text."""
    return next(each["id"] for each in results(home, "list") if key in each["key"])


def test_list_gives_each_results_counts_and_winner(home):
    listed = [(each["name"], each["timed"], each["failed"], each["best"]["config"]) for each in results(home, "list")]
    assert listed == [("work", 2, 1, "1")] * 2
    assert len(tunepool_command(home, "results", "list", "work").splitlines()) == 3


def test_show_gives_each_trial_and_why_it_failed(home):
    (shown,) = results(home, "show", id_of(home, "plain")[:6])
    trials = [(trial["config"], trial["status"]) for trial in shown["trials"]]
    assert trials == [("1", "ok"), ("20", "ok"), ("'crash'", "crashed")]
    assert "SIGSEGV" in shown["trials"][2]["detail"]
    assert tunepool_command(home, "results", "show", "work").count("the worker died of SIGSEGV") == 2


@pytest.mark.parametrize("command", ["list", "show"])
def test_a_key_is_printed_literally_but_without_escape_codes(home, command):
    text = tunepool_command(home, "results", command, "work")
    assert "[bold]'; DROP TABLE trials;" in text
    assert "\x1b" not in text


def test_listing_an_empty_store_creates_no_files(tmp_path):
    assert results(tmp_path / "none", "list") == []
    assert "Nothing is stored" in tunepool_command(tmp_path / "none", "results", "list")
    assert contents(tmp_path) == {}


def test_clear_can_forget_a_single_trial(home, monkeypatch):
    problem = id_of(home, "plain")
    trials = results(home, "show", problem)[0]["trials"]
    assert "name one result" in tunepool_command(home, "results", "clear", "--trial", trials[2]["id"], status=1)
    results(home, "clear", problem, "--trial", trials[2]["id"][:8])
    assert results(home, "show", problem)[0]["trials"] == trials[:2]
    assert search(ODD_KEY, home, monkeypatch).cache_hit
    with tunepool.Pool(["cpu"]):
        result = search("plain", home, monkeypatch)
    assert result.cache_hit is False
    assert statuses(result) == ["ok", "crashed", "ok"]


def test_clear_forgets_what_is_named_with_its_folder(home):
    plain = id_of(home, "plain")
    odd = id_of(home, "bold")
    assert "say what to forget" in tunepool_command(home, "results", "clear", status=2)
    assert "no results" in tunepool_command(home, "results", "clear", plain, "typo", status=1)
    assert results(home, "clear", plain) == {"cleared": [plain]}
    assert [each["id"] for each in results(home, "list")] == [odd]
    assert [path.name for path in (home / "winners").iterdir()] == [odd]
    results(home, "clear", "--all")
    assert results(home, "list") == list((home / "winners").iterdir()) == []


def without_folders(shown):
    """Return the results without their folders' paths and their times of last use, which an import changes."""
    return [each | {"last_used": "", "best": each["best"] | {"folder": bool(each["best"]["folder"])}} for each in shown]


def test_exported_results_are_hits_elsewhere(home, tmp_path, monkeypatch):
    archive = tmp_path / "tuned results.zip"
    elsewhere = tmp_path / "elsewhere"
    for chosen in ([id_of(home, "plain")], [], []):
        exported = results(home, "export", archive, *chosen)["exported"]
        assert results(elsewhere, "import", archive) == {"imported": exported}
        assert without_folders(results(elsewhere, "show")) == without_folders(results(home, "show", *chosen))
    assert len(list(elsewhere.glob("winners/*/*"))) == 2
    monkeypatch.setattr("tunepool.pool.local.PrivatePoolProcesses", lambda *_: pytest.fail("a pool was started"))
    assert search("plain", elsewhere, monkeypatch).cache_hit


def test_a_damaged_archive_changes_nothing(home, tmp_path):
    archive = tmp_path / "archive"
    elsewhere = tmp_path / "elsewhere"
    rng = random.Random(0)
    results(home, "export", archive)
    results(elsewhere, "import", archive)
    whole = archive.read_bytes()
    expected = without_folders(results(elsewhere, "show"))
    results(home, "clear", "--all")
    before = contents(home)
    for at in [0, *rng.sample(range(len(whole)), 60)]:
        truncated = whole[:at]
        flipped = whole[:at] + bytes([whole[at] ^ (1 << rng.randrange(8))]) + whole[at + 1 :]
        for damaged in (truncated, flipped):
            archive.write_bytes(damaged)
            if str(archive) in tunepool_command(elsewhere, "results", "import", archive, status=None):
                tunepool_command(home, "results", "import", archive, status=1)
            # Some damage is harmless, such as to a file's date, and then the import succeeds.
            assert without_folders(results(elsewhere, "show")) == expected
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
    archive = tmp_path / "archive"
    results(home, "export", archive)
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
    assert shown["origin"] == "sweep"
    assert shown["key"] == "1['small']"
    assert shown["timed"] == 2
    assert shown["best"]["config"] == "1"
    (sample,) = Store(tmp_path, pytest.fail).load(shown["id"]).selections.values()
    assert sample.positions == (0, 1)
    assert sample.spent == "2 60.0"


def test_a_store_of_format_3_opens_whole_with_its_folder_journal_and_archive(tmp_path):
    shutil.unpack_archive(DATA / "store_format_3.zip", tmp_path)
    results(tmp_path / "imported", "import", tmp_path / "exported.zip")
    exported = {"fast": "ok", "slow": "ok", "hung": "timeout"}
    for name, expected in [("home", exported | {"faulty": "crashed", "killer": "error"}), ("imported", exported)]:
        (shown,) = results(tmp_path / name, "show")
        assert {trial["config"]: trial["status"] for trial in shown["trials"]} == expected
        assert shown["best"]["time_us"] == 2
        assert shown["best"]["reference_us"] == 9
        assert shown["origin"] == "autotune_launch"
        selection = Store(tmp_path / name, pytest.fail).load(shown["id"]).selection()
        assert selection == ConfigSelection((0, 2), ("first", "third"))


def test_list_gives_the_triton_version_and_the_last_use(home):
    assert {each["triton"] for each in results(home, "list")} == {triton.__version__}
    header, row, _ = tunepool_command(home, "results", "list").splitlines()
    assert row[header.index("triton") :].startswith(triton.__version__)
    assert row[header.index("last used") :].startswith(str(datetime.date.today().year))


def test_a_hit_counts_as_a_use(home, monkeypatch):
    before = {each["key"]: each["last_used"] for each in results(home, "list")}
    assert search("plain", home, monkeypatch).cache_hit
    used_since = [each["key"] for each in results(home, "list") if each["last_used"] > before[each["key"]]]
    assert used_since == ["'plain'"]


def test_clear_older_than_keeps_what_is_in_use(home, monkeypatch):
    with closing(sqlite3.connect(home / "trials.sqlite")) as connection, connection:
        for table in ("trials", "winners", "descriptions"):
            connection.execute(f"UPDATE {table} SET saved_at = saved_at - 40 * 86400")
    for folder in (home / "winners").iterdir():
        os.utime(folder, (0, time.time() - 40 * 86400))
    unused = id_of(home, "DROP")
    search("plain", home, monkeypatch)
    assert results(home, "clear", "--older-than", 41) == {"cleared": []}
    assert results(home, "clear", "work", "--older-than", 39.5) == {"cleared": [unused]}
    assert [path.name for path in (home / "winners").iterdir()] == [id_of(home, "plain")]


def test_clear_refuses_a_bad_use_of_older_than(home):
    for flags in (["--older-than", "-1"], ["--older-than", "nan"], ["--older-than", "1", "--trial", "abcd"]):
        tunepool_command(home, "results", "clear", *flags, status=2)


def test_clearing_shrinks_the_database(home):
    with closing(sqlite3.connect(home / "trials.sqlite")) as connection, connection:
        connection.execute("UPDATE trials SET detail = ?", ("x" * 100_000,))
    full = (home / "trials.sqlite").stat().st_size
    results(home, "clear", id_of(home, "plain"))
    assert (home / "trials.sqlite").stat().st_size < 0.6 * full


@pytest.mark.parametrize("name", ["trials.sqlite", "winners/../trials.sqlite", "journals/1.jsonl", "../link"])
@pytest.mark.parametrize("is_in_use", [True, False])
def test_no_export_overwrites_a_store(original, home, monkeypatch, name, is_in_use):
    (home.parent / "link").symlink_to(home / "trials.sqlite")
    result = search("plain", original, monkeypatch)
    before = contents(home)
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
    assert shown["triton"] == "3.9.0"
    assert shown["timed"] == 2
    assert shown["best"]["config"] == "1"
