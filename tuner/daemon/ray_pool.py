"""The daemon program of `Pool(ray_address=...)`."""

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
    terms = DaemonConfig(drain_seconds=0)
    try:
        daemon.run(
            daemon.Setup((startup.address,), None, Path(startup.home), terms, ray=startup.request, private=True),
            lifetime,
        )
    except OSError as error:
        sys.exit(str(error))
    finally:
        if lifetime.orphaned:
            shutil.rmtree(socket_path(startup.address).parent, ignore_errors=True)


if __name__ == "__main__":
    main()
