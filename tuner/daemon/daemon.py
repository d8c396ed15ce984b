"""`run` assembles a daemon from a coordinator, its endpoints, its own nodes and its metrics, and then serves."""

import logging
import os
import resource
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.listener import Listener
from tunepool.coordinator.server import Server
from tunepool.daemon.endpoints import Endpoints, KeyAllowList
from tunepool.daemon.ray_driver import ray_driver
from tunepool.protocol.endpoints import Endpoint, host_and_port, is_tcp
from tunepool.protocol.keys import new_pair
from tunepool.protocol.startup import WORKER_GROWTH_MIB, NodeStartup, RayRequest
from tunepool.protocol.types import Device
from tunepool.runtime.host.files import PrivateFolder
from tunepool.runtime.host.processes import Lifetime, command_of, describe_exit, environment_of
from tunepool.store.writer import AsyncWriter

logger = logging.getLogger(__name__)
_NODE_RESTART_SECONDS = 2.0  # the least time from one start of the local node to the next
_NODE_STOP_SECONDS = 10


@dataclass(frozen=True)
class DaemonSetup:
    """A DaemonSetup says where a daemon listens and which nodes it starts. `config` is for its coordinator."""

    addresses: tuple[str, ...]
    home: Path  # the store's folder
    config: DaemonConfig
    allow_list: KeyAllowList | None = None  # A TCP address needs one.
    devices: tuple[Device, ...] = ()  # on this host
    cores: int | None = None  # for compiles; None for all
    growth_mib: int = WORKER_GROWTH_MIB  # A worker whose memory grows by more is replaced.
    metrics: tuple[str, int] | None = None  # the host and port on which to serve them
    ray: RayRequest | None = None  # If this is set, Ray runs all of the daemon's own nodes, and `cores` is for each.
    is_private: bool = False  # It serves one `Pool`. Nobody reads its log, so it exits if a node cannot run.


def run(setup: DaemonSetup, lifetime: Lifetime) -> None:
    """Run a daemon until its lifetime is over. Raise an OSError that names the cause if it cannot start."""
    # Each worker takes a file descriptor, and ZeroMQ aborts when there is none left.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # The listener closes before all else, so that the nodes have nothing to finish when they are stopped.
    with ExitStack() as cleanup, closing(Listener(setup.config.heartbeat_timeout)) as listener:
        endpoints = cleanup.enter_context(closing(Endpoints(listener)))
        periodic: list[Callable[[], None]] = [endpoints.poll]
        addresses = list(setup.addresses)
        allow_list = setup.allow_list
        local_startup = None
        if setup.ray is not None:
            own_host = cleanup.enter_context(ray_driver(setup.ray.address, lifetime))
            if allow_list is None:  # There is no TCP address yet, and Ray's nodes need one.
                addresses.append(_tcp_address(own_host, 0))
                allow_list = KeyAllowList(new_pair(), folder=None)
        elif setup.devices or setup.cores != 0:
            folder = cleanup.enter_context(closing(PrivateFolder())).path
            endpoint = Endpoint(endpoints.open(f"ipc://{folder}/socket"))
            local_startup = NodeStartup(os.getpid(), endpoint, setup.devices, setup.cores, setup.growth_mib, folder)
        addresses = [endpoints.open(address, allow_list) for address in dict.fromkeys(addresses)]

        server = Server(listener, AsyncWriter(setup.home, handover=None), setup.config, addresses)
        if setup.metrics is not None:
            host, port = setup.metrics
            periodic.append(_serve_metrics(host, port, server, cleanup))
        if local_startup is not None:
            local_node = cleanup.enter_context(closing(LocalNode(local_startup)))
            periodic.append(local_node.poll)
        if setup.ray is not None:
            from tunepool.daemon.ray_nodes import RayNodes  # This imports Ray, which `ray_driver` has now set up.

            assert allow_list is not None
            endpoint = _endpoint_for_ray_nodes(addresses, allow_list, own_host)
            startup = NodeStartup(None, endpoint, (), setup.cores, setup.growth_mib)
            ray_nodes = cleanup.enter_context(closing(RayNodes(startup, setup.ray.devices, needs_all=setup.is_private)))
            periodic.append(ray_nodes.poll)
        logger.info("listening on %s, with the store in %s", " and ".join(addresses), setup.home)
        server.serve(lifetime, periodic)
    logger.info("stopped")


def _endpoint_for_ray_nodes(addresses: list[str], allow_list: KeyAllowList, own_host: str) -> Endpoint:
    """Return the endpoint to which Ray's nodes connect, with a new key that is allowed until the daemon exits."""
    host, port = host_and_port(next(filter(is_tcp, addresses)))
    if host in ("*", "0.0.0.0", "::"):
        host = own_host
    node_keys = new_pair()
    allow_list.add(node_keys.public, "ray")
    return Endpoint(_tcp_address(host, port), node_keys, allow_list.server_keys.public)


def _tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _serve_metrics(host: str, port: int, server: Server, cleanup: ExitStack) -> Callable[[], None]:
    """Start the metrics server, and return the function that gives it the coordinator's latest status."""
    try:
        from tunepool.daemon.metrics import Metrics
    except ModuleNotFoundError as error:
        raise OSError(
            f"metrics need tunepool's extra `metrics`, or `pip install prometheus-client`: {error}"
        ) from error
    metrics = cleanup.enter_context(closing(Metrics(host, port, server.status())))
    logger.info("metrics are at http://%s:%d/metrics", host, metrics.port)

    def refresh() -> None:
        metrics.status = server.status()

    return refresh


class LocalNode:
    """A LocalNode runs the node on the daemon's own host, and starts it again whenever it exits."""

    def __init__(self, startup: NodeStartup) -> None:
        self._startup = startup
        self._start()

    def poll(self) -> None:
        """Start the node again if it has exited."""
        returncode = self._process.poll()
        if returncode is not None and time.monotonic() - self._started_at > _NODE_RESTART_SECONDS:
            logger.warning("this host's node %s, and is started again", describe_exit(returncode))
            self._start()

    def close(self) -> None:
        """Stop the node. Call this once the coordinator has stopped listening, so that it has nothing to finish."""
        self._process.terminate()
        try:
            self._process.wait(_NODE_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self._process = subprocess.Popen(
            command_of(self._startup),
            env=environment_of(self._startup),
            cwd="/",
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # After Ctrl-C, the node must go on until the coordinator has drained.
        )
