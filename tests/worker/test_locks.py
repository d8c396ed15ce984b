"""The pools of one host take turns on its devices through lock files."""

import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor

from tunepool.protocol.messages import Phase, Progress


def is_held(lock_file):
    with lock_file.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def next_message(coordinator):
    coordinator.wait(30)
    return coordinator.receive().content


def is_held_while_locked(loop, lock_file):
    with loop.device_locked():
        return is_held(lock_file)


def test_a_worker_waits_for_another_pools_lock_and_its_deadline_starts_afterwards(coordinator, loop, lock_file):
    with ThreadPoolExecutor() as threads:
        with lock_file.open("w") as other_pool:
            fcntl.flock(other_pool, fcntl.LOCK_EX)
            was_held = threads.submit(is_held_while_locked, loop, lock_file)
            assert next_message(coordinator) == Progress(Phase.WAITING)
            assert not was_held.done()
        assert next_message(coordinator) == Progress(Phase.RUNNING)
        assert was_held.result()
    assert not is_held(lock_file)


def test_the_lock_folder_may_be_deleted_between_batches(loop, lock_file):
    assert is_held_while_locked(loop, lock_file)
    shutil.rmtree(lock_file.parent)
    assert is_held_while_locked(loop, lock_file)
