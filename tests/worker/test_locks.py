"""The locks that the pools of one host share."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import filelock

from tunepool.protocol.messages import Phase, Progress
from tunepool.protocol.transport import Listener
from tunepool.worker.assignment import Assignment
from tunepool.worker.post import Post


def test_a_worker_waits_for_another_pools_lock_and_its_deadline_starts_afterwards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    address, path = f"ipc://{folder}/socket", str(folder / "gpu")

    def take_turn():
        post = Post(Assignment("worker", address, None, "", (path,), str(folder)))
        with post.turn():
            try:
                filelock.FileLock(path).acquire(blocking=False)
            except filelock.Timeout:
                return post
        return None

    with closing(Listener(address)) as coordinator, ThreadPoolExecutor() as threads:
        with filelock.FileLock(path):
            turn = threads.submit(take_turn)
            assert coordinator.receive(30) == ("worker", Progress(Phase.WAITING))
            assert not turn.done()
        assert coordinator.receive(30) == ("worker", Progress(Phase.RUNNING))
        assert turn.result() is not None
        turn.result()._connection.close()
