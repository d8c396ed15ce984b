"""The locks that the pools of one host share."""

import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor

from tunepool.protocol.messages import Phase, Progress


def is_held(path):
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def heard(coordinator):
    coordinator.wait(30)
    return coordinator.receive().content


def held_in_a_turn(post, path):
    with post.turn():
        return is_held(path)


def test_a_worker_waits_for_another_pools_lock_and_its_deadline_starts_afterwards(linked):
    coordinator, post, path = linked
    with ThreadPoolExecutor() as threads:
        with path.open("w") as other_pool:
            fcntl.flock(other_pool, fcntl.LOCK_EX)
            turn = threads.submit(held_in_a_turn, post, path)
            assert heard(coordinator) == Progress(Phase.WAITING)
            assert not turn.done()
        assert heard(coordinator) == Progress(Phase.RUNNING)
        assert turn.result()
    assert not is_held(path)


def test_the_lock_folder_may_be_swept_between_turns(linked):
    _, post, path = linked
    assert held_in_a_turn(post, path)
    shutil.rmtree(path.parent)
    assert held_in_a_turn(post, path)
