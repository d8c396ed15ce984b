"""These tests check that temporary folders go with their owners, and no sooner."""

import os
import signal
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from support import in_a_fork, kill_self
from tunepool.runtime.host import env
from tunepool.runtime.host.files import PrivateFolder, remove_abandoned, temporary_files_end_with_the_worker


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    """Return an empty folder in which private folders are made."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setattr("tunepool.runtime.host.files._LONGEST_PARENT", 1000)
    return folder


def test_only_the_folders_of_dead_processes_of_this_host_are_removed(temporary):
    def die():
        Path(PrivateFolder().path, "log").touch()
        kill_self()

    assert [in_a_fork(die), in_a_fork(die)] == [-signal.SIGKILL] * 2
    dead, of_another_host = temporary.iterdir()
    next(of_another_host.glob("lock-*")).rename(of_another_host / "lock-elsewhere")
    users_own = temporary / "tunepool-notes"
    users_own.mkdir()
    with closing(PrivateFolder()) as live:
        remove_abandoned()
        assert set(temporary.iterdir()) == {of_another_host, users_own, Path(live.path)}
    assert not dead.exists()
    assert not os.path.exists(live.path)


def test_a_fork_leaves_its_parents_folder_in_place_and_locked(temporary):
    def close_and_clean_up():
        folder.close()
        remove_abandoned()

    with closing(PrivateFolder()) as folder:
        assert in_a_fork(close_and_clean_up) == 0
        assert os.path.exists(folder.path)


@pytest.mark.parametrize("tmpdir", [None, "/var/tmp"])
def test_a_compilers_own_programs_keep_their_files_in_the_workers_folder(tmp_path, monkeypatch, tmpdir):
    monkeypatch.setattr(env, "worker_scratch", lambda: tmp_path / "worker")
    if tmpdir is None:
        monkeypatch.delenv("TMPDIR", raising=False)
    else:
        monkeypatch.setenv("TMPDIR", tmpdir)
    with temporary_files_end_with_the_worker():
        made = subprocess.check_output("mktemp", text=True), tempfile.mkdtemp()
    assert {Path(path).parent for path in made} == {tmp_path / "worker"}
    assert os.environ.get("TMPDIR") == tmpdir
