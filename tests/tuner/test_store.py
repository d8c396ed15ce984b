"""The store's files, under faults and in every format."""

import errno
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
# The calls through which Python reaches a file system.
DISK_CALLS = {"open", "write", "flush", "__exit__", "fsync", "fdatasync", "mkdir", "rename", "unlink", "rmdir"}
DISK_CALLS |= {"connect", "execute"}


def timing(trial, time_us=1.0):
    return SaveRecord(PROBLEM, Record(trial, "", trial, Outcome(Status.OK, samples=(time_us,))))


def trials_in(folder):
    return {trial for trial, _ in Store(folder, pytest.fail).load(PROBLEM.id).records}


def faulted(save, number, fault):
    """Run `save` in a child, with a fault before its call of that number. Return whether it came that far."""

    def child():
        calls = itertools.count()

        def meddle(frame, event, function):
            if event == "c_call" and function.__name__ in DISK_CALLS and next(calls) == number:
                if fault == "death":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        sys.setprofile(meddle)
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
        shelf, folder = winners.Winners(tmp_path / str(number), "problem"), tmp_path / str(number) / "winners"
        if before:
            shelf.publish("trial", before)
        if not faulted(lambda shelf=shelf: shelf.publish("trial", NEW), number, fault):
            break
        found = shelf.intact(pytest.fail).get("trial")
        seen.append(found and found.files)
        if fault == "full disk" and seen[-1] != NEW:
            assert not list(folder.glob("*/.staging*"))
        shelf.publish("trial", NEW)
        shelf.prune(keep={"trial"})
        assert [sorted(os.listdir(each)) for each in folder.glob("*/*")] == [sorted([*NEW, "manifest.json"])]
    assert [files for files, _ in itertools.groupby(seen)] == [before, NEW]


@pytest.mark.parametrize("fault", ["death", "full disk"])
@pytest.mark.parametrize("through", ["the database", "a journal"])
def test_a_fault_at_any_write_of_trials_leaves_all_of_them_or_none(tmp_path, through, fault):
    changes, seen = [timing("old", 2.0), timing("new"), SaveWinner(PROBLEM, "field", "new")], []
    for number in itertools.count():
        home = Store(tmp_path / str(number), print)
        home.apply([timing("old")])
        if through == "a journal":
            (path := journal.new_path(home.folder)).parent.mkdir()
            path.write_bytes(b"".join(map(journal.line_of, changes)))
        if not faulted(
            lambda home=home: home.load("") if through == "a journal" else home.apply(changes), number, fault
        ):
            break
        stored = home.load(PROBLEM.id)
        seen.append(({trial: each.outcome.time_us for (trial, _), each in stored.records.items()}, stored.winners))
    old, new = ({"old": 1}, {}), ({"old": 2, "new": 1}, {"field": "new"})
    assert seen and all(each in ([new] if through == "a journal" else [old, new]) for each in seen)


def test_a_part_that_goes_missing_while_it_is_saved_publishes_nothing(tmp_path, monkeypatch):
    write = winners.write_synced
    monkeypatch.setattr(winners, "write_synced", lambda path, data: path.name == "binary" or write(path, data))
    with pytest.raises(StoreError, match="it lacks binary"):
        winners.Winners(tmp_path, "problem").publish("trial", NEW)
    assert not any((tmp_path / "winners").iterdir())


def test_a_trial_outlives_a_coordinator_that_never_reached_the_database(tmp_path):
    Store(tmp_path, pytest.fail).apply([timing("first")])

    def coordinator():
        with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as rival:
            rival.execute("BEGIN EXCLUSIVE")
            AsyncWriter(tmp_path, tmp_path / "handover").save([timing("second")], journal.line_of(timing("second")))
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_a_fork(coordinator) == -signal.SIGKILL
    assert trials_in(tmp_path) == {"first", "second"}
    assert not journal.paths(tmp_path)


def test_a_journal_is_read_up_to_any_tear_and_past_a_damaged_line(tmp_path):
    plain, odd = timing("first"), timing("a\nb\udc80")
    first, second = journal.line_of(plain), journal.line_of(odd)
    path, complaints = tmp_path / "journal", []
    for length in range(len(second)):
        path.write_bytes(first + second[:length])
        assert journal.changes_in(path, pytest.fail) == [plain]
    path.write_bytes(b'\0\0\xff\n["SaveRecord", {}]\n' + second)
    assert journal.changes_in(path, complaints.append) == [odd]
    assert [text[:6] for text in complaints] == ["line 1", "line 2"]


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
        journal.CrashEntry(tmp_path).leave(journal.line_of(timing(trial)))
        with ThreadPoolExecutor(8) as threads:
            assert all(trial in seen for seen in threads.map(reader, range(8)))


def test_a_lock_ends_with_its_holder_though_a_forked_child_lives_on(tmp_path):
    started, release = Doorbell(tmp_path, "started"), Doorbell(tmp_path, "release")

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
    journal.CrashEntry(tmp_path).leave(b'["SomethingNew", {}]\n')
    home, before = Store(tmp_path, pytest.fail), contents(tmp_path)
    for use in (lambda: home.load("problem"), lambda: home.apply([timing("first")])):
        with pytest.raises(UnknownFormat, match=r"trials\.sqlite has format 99"):
            use()
    assert contents(tmp_path) == before


def test_a_newer_winners_folder_is_refused_by_name_and_left_alone(tmp_path):
    shelf, complaints = winners.Winners(tmp_path, "problem"), []
    shelf.publish("trial", OLD)
    folder = shelf.intact(pytest.fail)["trial"].folder
    (folder / "manifest.json").write_text(json.dumps({"format": 99}))
    before = contents(folder)
    assert shelf.intact(complaints.append) == {}
    assert f"{folder} has format 99" in complaints[0]
    shelf.publish("trial", NEW)
    shelf.prune()
    assert contents(folder) == before
