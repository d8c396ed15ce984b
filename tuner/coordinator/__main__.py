"""This program is the coordinator of a private pool."""

import os
import sys
from contextlib import closing
from pathlib import Path

from tunepool.coordinator.listener import Listener
from tunepool.coordinator.server import Server
from tunepool.protocol.endpoints import socket_path
from tunepool.protocol.startup import CoordinatorStartup
from tunepool.runtime.host.processes import Lifetime, take_startup
from tunepool.store.writer import AsyncWriter


def main() -> None:
    """Serve on the pool's socket until its owner ends."""
    startup = take_startup(CoordinatorStartup)
    lifetime = Lifetime(startup.owner)
    with closing(Listener()) as listener:
        listener.bind(startup.address)
        listener.wake_on(lifetime.wakeup_descriptor())  # the program's exit waits for the pool's
        store = AsyncWriter(Path(startup.home), Path(startup.handover))
        server = Server(listener, store)
        server.serve(lifetime, periodic=[lambda: _touch(socket_path(startup.address))])


def _touch(socket: Path) -> None:
    """Update the socket's time, to show the owner that the loop runs and cleaners of /tmp that the file is in use."""
    try:
        os.utime(socket)
    except FileNotFoundError:
        sys.exit(f"its socket {socket} has been removed, so nothing can connect to it")


if __name__ == "__main__":
    main()
