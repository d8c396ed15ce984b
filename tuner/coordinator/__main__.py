"""The coordinator program of a private pool."""

import os
import sys
from contextlib import closing
from pathlib import Path

from tunepool.coordinator.listener import Listener
from tunepool.coordinator.server import Server
from tunepool.protocol.lifetime import Lifetime
from tunepool.protocol.routes import socket_path
from tunepool.protocol.startup import CoordinatorStartup
from tunepool.store.keeper import Keeper


def main() -> None:
    startup = CoordinatorStartup.take()
    lifetime = Lifetime(startup.owner)
    with closing(Listener()) as listener:
        listener.bind(startup.address)
        server = Server(listener, Keeper(Path(startup.home), Path(startup.handover)))
        server.serve(lifetime, [lambda: _touch(socket_path(startup.address))])


def _touch(socket: Path) -> None:
    """Show the owner that this loop runs, and cleaners of temporary files that the socket is in use."""
    try:
        os.utime(socket)
    except FileNotFoundError:
        sys.exit(f"its socket {socket} has been removed, so nothing can connect to it")


if __name__ == "__main__":
    main()
