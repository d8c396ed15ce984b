"""Putting a daemon together, and running it until it is told to end."""

import logging
import os
import resource
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.listener import Listener
from tunepool.coordinator.server import Server
from tunepool.daemon.doors import Doors, Guard
from tunepool.daemon.local_node import LocalNode
from tunepool.daemon.ray_driver import ray_driver
from tunepool.protocol.endpoints import Endpoint, KeyPair, host_and_port, is_tcp
from tunepool.protocol.startup import WORKER_GROWTH_MIB, NodeStartup, RayRequest
from tunepool.protocol.types import Device
from tunepool.runtime.host.files import PrivateFolder
from tunepool.runtime.host.processes import Lifetime
from tunepool.store.writer import AsyncWriter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    addresses: tuple[str, ...]
    guard: Guard | None  # needed for TCP
    home: Path
    terms: DaemonConfig
    devices: tuple[Device, ...] = ()  # of this host
    cores: int | None = None
    growth_mib: int = WORKER_GROWTH_MIB
    metrics: tuple[str, int] | None = None  # a host and a port
    ray: RayRequest | None = None  # then all its own nodes are Ray's, and `cores` is for each
    private: bool = False  # nobody reads its log, so it ends if a node cannot run


def run(setup: Setup, lifetime: Lifetime) -> None:
    """An OSError names what keeps it from starting."""
    # Each worker takes a descriptor, and ZeroMQ aborts without one.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
    with ExitStack() as after_closing, closing(Listener(setup.terms.heartbeat_timeout)) as listener:
        doors = after_closing.enter_context(closing(Doors(listener)))
        chores: list[Callable[[], None]] = [doors.tend]
        own_route, addresses, guard = None, list(setup.addresses), setup.guard
        if setup.ray is not None:
            ray_host = after_closing.enter_context(ray_driver(setup.ray.address, lifetime))
            if guard is None:
                addresses, guard = [*addresses, _tcp(ray_host, 0)], Guard(KeyPair.new(), None)
        elif setup.devices or setup.cores != 0:
            folder = after_closing.enter_context(closing(PrivateFolder())).path
            own_route = Endpoint(f"ipc://{folder}/socket")
            doors.open(own_route.address)
        addresses = [doors.open(address, guard) for address in dict.fromkeys(addresses)]
        server = Server(listener, AsyncWriter(setup.home, None), setup.terms, addresses)
        if setup.metrics is not None:
            chores.append(_serve_metrics(*setup.metrics, server, after_closing))
        if own_route is not None:
            startup = NodeStartup(os.getpid(), own_route, setup.devices, setup.cores, setup.growth_mib, folder)
            chores.append(after_closing.enter_context(closing(LocalNode(startup))).tend)
        if setup.ray is not None:
            from tunepool.daemon.ray_nodes import RayNodes

            assert guard is not None
            startup = NodeStartup(None, _admit_nodes(addresses, guard, ray_host), (), setup.cores, setup.growth_mib)
            nodes = RayNodes(startup, setup.ray.devices, needs_all=setup.private)
            chores.append(after_closing.enter_context(closing(nodes)).tend)
        logger.info("listening on %s, with the store in %s", " and ".join(addresses), setup.home)
        server.serve(lifetime, chores)
    logger.info("stopped")


def _admit_nodes(addresses: list[str], guard: Guard, own_host: str) -> Endpoint:
    """The route of the daemon's own nodes on other hosts, with a key that lasts as long as it does."""
    host, port = host_and_port(next(filter(is_tcp, addresses)))
    guard.own_nodes.add((keys := KeyPair.new()).public)
    return Endpoint(_tcp(own_host if host in ("*", "0.0.0.0", "::") else host, port), keys, guard.keys.public)


def _tcp(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _serve_metrics(host: str, port: int, server: Server, stack: ExitStack) -> Callable[[], None]:
    try:
        from tunepool.daemon.metrics import Metrics
    except ModuleNotFoundError as error:
        raise OSError(
            f"metrics need tunepool's extra `metrics`, or `pip install prometheus-client`: {error}"
        ) from error
    metrics = stack.enter_context(closing(Metrics(host, port, server.status())))
    logger.info("metrics are at http://%s:%d/metrics", host, metrics.port)

    def refresh() -> None:
        metrics.status = server.status()

    return refresh
