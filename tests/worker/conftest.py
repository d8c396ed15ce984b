from contextlib import closing

import pytest

from tunepool.coordinator.listener import Listener
from tunepool.protocol.endpoints import Endpoint
from tunepool.worker.assignment import Assignment
from tunepool.worker.post import Post
from tunepool.worker.shared_state import SharedState


@pytest.fixture
def linked(tmp_path_factory):
    """A coordinator's socket, a worker's post, and the worker's lock file."""
    folder = tmp_path_factory.mktemp("s")
    address, path = f"ipc://{folder}/socket", tmp_path_factory.mktemp("locks") / "gpu"
    post = Post(
        Assignment("worker", Endpoint(address, private=True), None, "", (str(path),), str(folder), 0), SharedState()
    )
    with closing(Listener()) as coordinator, closing(post._connection):
        coordinator.bind(address)
        yield coordinator, post, path
