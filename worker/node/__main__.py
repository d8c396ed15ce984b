"""This is the node program, which a private pool, `tunepool serve` and `tunepool worker` all start."""

import logging
import shutil
import sys
from contextlib import ExitStack, closing

from tunepool.protocol.startup import REFUSED, NodeStartup
from tunepool.protocol.transport import Refused
from tunepool.runtime.backends.cuda_driver import warn_if_under_mps
from tunepool.runtime.host.files import PrivateFolder, remove_abandoned
from tunepool.runtime.host.processes import LOG_FORMAT, Lifetime, take_startup
from tunepool.worker.node.session import serve
from tunepool.worker.node.supervisor import Supervisor


def main() -> int:
    startup = take_startup(NodeStartup)
    logging.basicConfig(format=LOG_FORMAT, level=logging.WARNING if startup.endpoint.private else logging.INFO)
    if not startup.endpoint.private and any(device.target is not None for device in startup.devices):
        warn_if_under_mps()  # a private pool's owner has said so already
    lifetime = Lifetime(startup.owner)
    try:
        with ExitStack() as stack:
            scratch = startup.folder or stack.enter_context(closing(PrivateFolder())).path
            supervisor = stack.enter_context(closing(Supervisor(startup, scratch)))
            remove_abandoned()  # while the fork servers do their imports
            serve(startup, supervisor, lifetime)
    except Refused as error:
        logging.error("%s", error)
        return REFUSED
    finally:
        if lifetime.orphaned and startup.folder is not None:
            shutil.rmtree(startup.folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
