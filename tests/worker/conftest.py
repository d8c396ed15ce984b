"""These fixtures connect a worker's loop to a socket that stands in for the coordinator."""

from contextlib import closing

import pytest

from tunepool.coordinator.listener import Listener
from tunepool.protocol.endpoints import Endpoint
from tunepool.worker.loop import WorkerLoop
from tunepool.worker.spec import SharedState, WorkerSpec


@pytest.fixture
def lock_file(tmp_path_factory):
    return tmp_path_factory.mktemp("locks") / "gpu"


@pytest.fixture
def socket_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("s")  # a socket's path must be short


@pytest.fixture
def coordinator(socket_folder):
    with closing(Listener()) as listener:
        listener.bind(f"ipc://{socket_folder}/socket")
        yield listener


@pytest.fixture
def loop(coordinator, socket_folder, lock_file):
    spec = WorkerSpec(
        name="worker",
        endpoint=Endpoint(f"ipc://{socket_folder}/socket", private=True),
        device=None,
        visible_gpu="",
        locks=(str(lock_file),),
        scratch=str(socket_folder),
        growth_bytes=0,
    )
    loop = WorkerLoop(spec, SharedState())
    with closing(loop._connection):
        yield loop
