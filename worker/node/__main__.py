"""The node program of a pool."""

import shutil

from tunepool.protocol.lifetime import Lifetime
from tunepool.protocol.startup import Startup
from tunepool.worker.node.supervisor import Node


def main() -> None:
    startup = Startup.from_command_line()
    lifetime = Lifetime(startup.owner)
    node = Node(startup.address, startup.devices, startup.folder)
    try:
        node.serve(lifetime)
    finally:
        node.close()
        if lifetime.orphaned:
            shutil.rmtree(startup.folder, ignore_errors=True)


if __name__ == "__main__":
    main()
