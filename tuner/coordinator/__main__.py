"""The coordinator program of a pool."""

from contextlib import closing
from pathlib import Path

from tunepool.coordinator.server import Server
from tunepool.protocol.lifetime import Lifetime
from tunepool.protocol.startup import Startup


def main() -> None:
    startup = Startup.from_command_line()
    lifetime = Lifetime(startup.owner)
    with closing(Server(startup.address, Path(startup.home), Path(startup.handover))) as server:
        server.serve(lifetime)


if __name__ == "__main__":
    main()
