"""These tests check that the store's files survive crashes, full disks, damage and concurrent readers."""

import errno
import functools
import itertools
import json
import os
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support import Doorbell, contents, in_a_fork
from tunepool.protocol.types import Outcome, Problem, Status
from tunepool.runtime.host.files import Lock
from tunepool.store import journal, winners
from tunepool.store.errors import StoreError, UnknownFormat
from tunepool.store.records import Record, SaveRecord, SaveWinner
from tunepool.store.store import Store
from tunepool.store.writer import AsyncWriter

PROBLEM = Problem("problem", "kernel", "()", "model")
OLD = {"result.json": b"old", "binary": b"old" * 9000, "only in the old": b""}
NEW = {"result.json": b"new", "binary": b"new" * 9000}
# Python reaches a file system through these calls.
DISK_CALLS = {"open", "write", "flush", "__exit__", "fsync", "fdatasync", "mkdir", "rename", "unlink", "rmdir"}
DISK_CALLS |= {"connect", "execute"}


def timing(trial, time_us=1.0):
    return SaveRecord(PROBLEM, Record(trial, "", trial, Outcome(Status.OK, samples=(time_us,))))


def trials_in(folder):
    return {trial for trial, _ in Store(folder, pytest.fail).load(PROBLEM.id).records}


def run_with_fault(save, number, fault):
    """Run `save` in a child process, and inject a fault before its disk call of this number.

    Return whether it made that many calls.
    """

    def child():
        calls = itertools.count()

        def inject(frame, event, function):
            if event == "c_call" and function.__name__ in DISK_CALLS and next(calls) == number:
                if fault == "death":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        sys.setprofile(inject)
        try:
            save()
        except StoreError as error:
            assert "No space left on device" in str(error)
        sys.setprofile(None)
        return int(next(calls) > number)

    status = in_a_fork(child)
    assert status in (0, 1, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize("fault", ["death", "full disk"])
@pytest.mark.parametrize("before", [None, OLD])
def test_a_fault_at_any_write_of_a_winner_leaves_the_old_folder_or_the_new(tmp_path, before, fault):
    seen = []
    for number in itertools.count():
        home = tmp_path / str(number)
        folders = winners.Winners(home, "problem")
        if before:
            folders.publish("trial", before)
        if not run_with_fault(functools.partial(folders.publish, "trial", NEW), number, fault):
            break
        found = folders.intact(pytest.fail).get("trial")
        seen.append(found and found.files)
        if fault == "full disk" and seen[-1] != NEW:
            assert not list(home.glob("winners/*/.staging*"))
        folders.publish("trial", NEW)
        folders.prune(keep={"trial"})
        assert [sorted(os.listdir(each)) for each in home.glob("winners/*/*")] == [sorted([*NEW, "manifest.json"])]
    assert [files for files, _ in itertools.groupby(seen)] == [before, NEW]


@pytest.mark.parametrize("fault", ["death", "full disk"])
@pytest.mark.parametrize("through", ["the database", "a journal"])
def test_a_fault_at_any_write_of_trials_leaves_all_of_them_or_none(tmp_path, through, fault):
    changes = [timing("old", 2.0), timing("new"), SaveWinner(PROBLEM, "candidates", "new")]
    unchanged = {"old": 1}, {}
    changed = {"old": 2, "new": 1}, {"candidates": "new"}
    for number in itertools.count():
        store = Store(tmp_path / str(number), print)
        store.apply([timing("old")])
        if through == "a journal":
            path = journal.new_path(store.folder)
            path.parent.mkdir()
            path.write_bytes(b"".join(map(journal.line_of, changes)))
            write = functools.partial(store.load, "")  # Any read moves the journal into the database.
            allowed = [changed]
        else:
            write = functools.partial(store.apply, changes)
            allowed = [unchanged, changed]
        if not run_with_fault(write, number, fault):
            break
        stored = store.load(PROBLEM.id)
        times = {record.trial: record.outcome.time_us for record in stored.records.values()}
        assert (times, stored.winners) in allowed
    assert number > 0


def test_a_file_that_goes_missing_while_it_is_saved_publishes_nothing(tmp_path, monkeypatch):
    write_synced = winners.write_synced

    def write_all_but_the_binary(path, data):
        if path.name != "binary":
            write_synced(path, data)

    monkeypatch.setattr(winners, "write_synced", write_all_but_the_binary)
    with pytest.raises(StoreError, match="it lacks binary"):
        winners.Winners(tmp_path, "problem").publish("trial", NEW)
    assert not any((tmp_path / "winners").iterdir())


def test_a_trial_outlives_a_coordinator_that_never_reached_the_database(tmp_path):
    Store(tmp_path, pytest.fail).apply([timing("first")])

    def coordinator():
        with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as other_writer:
            other_writer.execute("BEGIN EXCLUSIVE")
            change = timing("second")
            AsyncWriter(tmp_path, tmp_path / "handover").save([change], journal.line_of(change))
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_a_fork(coordinator) == -signal.SIGKILL
    assert trials_in(tmp_path) == {"first", "second"}
    assert not journal.paths(tmp_path)


def test_a_journals_unfinished_last_line_is_ignored(tmp_path):
    first = timing("first")
    second_line = journal.line_of(timing("a\nb\udc80"))
    path = tmp_path / "journal"
    for length in range(len(second_line)):
        path.write_bytes(journal.line_of(first) + second_line[:length])
        assert journal.changes_in(path, pytest.fail) == [first]


def test_a_journals_damaged_lines_are_reported_and_skipped(tmp_path):
    change = timing("a\nb\udc80")
    path = tmp_path / "journal"
    path.write_bytes(b'\0\0\xff\n["SaveRecord", {}]\n' + journal.line_of(change))
    errors = []
    assert journal.changes_in(path, errors.append) == [change]
    assert [text[:6] for text in errors] == ["line 1", "line 2"]


def test_a_live_writers_journal_is_left_alone(tmp_path):
    writer = journal.Journal(tmp_path, pytest.fail)
    writer.append(journal.line_of(timing("first")))
    assert trials_in(tmp_path) == set()
    writer.close(keep=True)
    assert trials_in(tmp_path) == {"first"}


def test_readers_that_start_together_all_see_what_a_dead_process_left(tmp_path):
    Store(tmp_path, pytest.fail).apply([timing("first")])
    together = threading.Barrier(8)

    def reader(_):
        together.wait()
        return trials_in(tmp_path)

    for trial in map(str, range(5)):
        journal.CrashEntry(tmp_path).write(journal.line_of(timing(trial)))
        with ThreadPoolExecutor(8) as threads:
            assert all(trial in seen for seen in threads.map(reader, range(8)))


def test_a_lock_ends_with_its_holder_though_a_forked_child_lives_on(tmp_path):
    started = Doorbell(tmp_path, "started")
    release = Doorbell(tmp_path, "release")

    def holder():
        Lock(tmp_path / "lock").acquire(wait=True)
        if os.fork() == 0:
            started.ring()
            release.wait()
        else:
            started.wait()
            assert not Lock(tmp_path / "lock").acquire(wait=False)

    assert in_a_fork(holder) == 0
    lock = Lock(tmp_path / "lock")
    assert lock.acquire(wait=False)
    lock.release()
    release.ring()
    assert not lock.path.exists()


def test_a_damaged_database_is_set_aside_whole(tmp_path):
    (tmp_path / "trials.sqlite").write_bytes(b"rubbish" * 999)
    with pytest.raises(StoreError, match=r"not a database\. It is now trials\.sqlite\.damaged-"):
        trials_in(tmp_path)
    Store(tmp_path, pytest.fail).apply([timing("first")])
    assert trials_in(tmp_path) == {"first"}
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [b"rubbish" * 999]


def test_a_newer_database_is_refused_by_name_and_left_alone_with_its_journals(tmp_path):
    with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    journal.CrashEntry(tmp_path).write(b'["SomethingNew", {}]\n')
    store = Store(tmp_path, pytest.fail)
    before = contents(tmp_path)
    for use in (lambda: store.load("problem"), lambda: store.apply([timing("first")])):
        with pytest.raises(UnknownFormat, match=r"trials\.sqlite has format 99"):
            use()
    assert contents(tmp_path) == before


def test_a_newer_winners_folder_is_refused_by_name_and_left_alone(tmp_path):
    folders = winners.Winners(tmp_path, "problem")
    folders.publish("trial", OLD)
    folder = folders.intact(pytest.fail)["trial"].folder
    (folder / "manifest.json").write_text(json.dumps({"format": 99}))
    before = contents(folder)
    errors = []
    assert folders.intact(errors.append) == {}
    assert f"{folder} has format 99" in errors[0]
    folders.publish("trial", NEW)
    folders.prune()
    assert contents(folder) == before


def test_an_error_while_looking_for_journals_in_a_new_store_is_a_store_error(tmp_path, monkeypatch):
    def stale_handle(folder):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    store = Store(tmp_path, pytest.fail)
    assert store.is_empty()
    monkeypatch.setattr(journal, "paths", stale_handle)
    with pytest.raises(StoreError, match=r"cannot read the store.*Stale file handle"):
        store.load(PROBLEM.id)
