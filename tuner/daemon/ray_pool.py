"""`Pool(ray_address=...)` starts this program, which is a daemon for that one pool with its nodes on Ray."""

import logging
import shutil
import sys
from pathlib import Path

from tunepool.coordinator.config import DaemonConfig
from tunepool.daemon import daemon
from tunepool.protocol.endpoints import socket_path
from tunepool.protocol.startup import RayPoolStartup
from tunepool.runtime.host.processes import LOG_FORMAT, Lifetime, take_startup


def main() -> None:
    startup = take_startup(RayPoolStartup)
    logging.basicConfig(format=LOG_FORMAT, level=logging.WARNING)
    lifetime = Lifetime(startup.owner)
    setup = daemon.DaemonSetup(
        addresses=(startup.address,),
        home=Path(startup.home),
        config=DaemonConfig(drain_seconds=0),
        ray=startup.request,
        is_private=True,
    )
    try:
        daemon.run(setup, lifetime)
    except OSError as error:
        sys.exit(str(error))
    finally:
        if lifetime.orphaned:  # The pool's owner has died, and cannot remove its folder.
            shutil.rmtree(socket_path(startup.address).parent, ignore_errors=True)


if __name__ == "__main__":
    main()
