"""`tunepool worker`."""

import os

from tunepool.cli import options
from tunepool.cli.failure import setup_errors_explained
from tunepool.protocol.startup import WORKER_GROWTH_MIB, NodeStartup
from tunepool.runtime.host.addresses import endpoint_for
from tunepool.runtime.host.processes import command_of, environment_of


@setup_errors_explained()
def worker(
    connect: options.Connect = None,
    devices: options.Devices = None,
    cores: options.Cores = None,
    key: options.Key = None,
    server_key: options.ServerKey = None,
    max_worker_growth_mib: options.Growth = WORKER_GROWTH_MIB,
) -> None:
    """Add this host's GPUs and cores to a daemon; with --devices none, only its cores."""
    endpoint, offered = endpoint_for(connect, key, server_key), options.devices_of_this_host(devices)
    if not offered and cores == 0:
        raise ValueError("with no device and --cores 0, this node has nothing to add")
    startup = NodeStartup(None, endpoint, offered, cores, max_worker_growth_mib)
    os.execve(command_of(startup)[0], command_of(startup), environment_of(startup))
