"""A node joins its coordinator, sends heartbeats, joins again after losing it, and finally leaves."""

import logging
import socket
import time
import uuid
from contextlib import closing

import zmq

from tunepool.protocol.messages import (
    HEARTBEAT_SECONDS,
    AskPackages,
    Dismissed,
    Heartbeat,
    NodeJoined,
    NodeLeaving,
    PackageVersions,
    StartWorker,
    StopWorker,
    Welcome,
)
from tunepool.protocol.startup import NodeStartup
from tunepool.protocol.transport import Connection, Disconnected, HandshakeFailed, Refused
from tunepool.runtime.host.addresses import host_id
from tunepool.runtime.host.env import own_versions
from tunepool.runtime.host.processes import POLL_SECONDS, Lifetime
from tunepool.worker.node import host
from tunepool.worker.node.supervisor import Supervisor

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.25
# After this many failed handshakes in a row, a node that has never joined takes its server key to be wrong.
_FAILED_HANDSHAKES = 8


def serve(startup: NodeStartup, supervisor: Supervisor, lifetime: Lifetime) -> None:
    """Serve the coordinator until the node is told to end, or is refused. Wait for it however long that takes."""
    has_joined = False
    failed_handshakes = 0
    last_warning = ""
    # A program's exit waits for its private pool's. Other nodes go on after a signal, until their workers finish.
    wakeups = [lifetime.wakeup_descriptor()] if startup.endpoint.private else []
    while not lifetime.over:
        try:
            with closing(Connection(startup.endpoint, f"node-{uuid.uuid4().hex}")) as connection:
                has_joined = True
                last_warning = ""
                NodeSession(startup, connection, supervisor, lifetime).run(wakeups)
        except Disconnected as error:
            failed_handshakes = failed_handshakes + 1 if isinstance(error, HandshakeFailed) else 0
            if failed_handshakes == _FAILED_HANDSHAKES and not has_joined:
                raise Refused(str(error)) from error
            supervisor.stop_all()
            time.sleep(_RETRY_SECONDS)
            if str(error) != last_warning and not lifetime.over:
                last_warning = str(error)
                logger.warning("%s (trying again)", last_warning)


class NodeSession:
    """A NodeSession is a node's time on one connection to its coordinator. No worker outlasts it."""

    def __init__(
        self, startup: NodeStartup, connection: Connection, supervisor: Supervisor, lifetime: Lifetime
    ) -> None:
        self._startup = startup
        self._connection = connection
        self._supervisor = supervisor
        self._lifetime = lifetime
        self._name = f"{socket.gethostname()}-{uuid.uuid4().hex[:6]}"
        self._cores = host.usable_cores() if startup.cores is None else startup.cores
        self._is_leaving = False

    def run(self, wakeups: list[int]) -> None:
        """Join, and then start and stop workers as the coordinator asks. Raise Disconnected if it is lost.

        A wait also ends when one of the descriptors in `wakeups` is readable.
        """
        self._connection.send(NodeJoined(self._startup.devices, self._cores, own_versions(), self._name, host_id()))
        sends_heartbeats = not self._startup.endpoint.private
        last_heartbeat = time.monotonic()
        while not self._must_end_now():
            if self._lifetime.over and not self._is_leaving:
                logger.info("leaving once the workers have finished what they hold; another signal ends them now")
                self._is_leaving = True
                self._connection.send(NodeLeaving())
            if sends_heartbeats and time.monotonic() - last_heartbeat >= HEARTBEAT_SECONDS - POLL_SECONDS:
                self._connection.send(Heartbeat())
                last_heartbeat = time.monotonic()
            self._wait_and_report_exits(wakeups)
            while (message := self._connection.receive(0)) is not None:
                if isinstance(message, StartWorker):
                    self._supervisor.start(message)
                elif isinstance(message, StopWorker):
                    self._supervisor.stop(message.worker)
                elif isinstance(message, AskPackages):
                    self._connection.send(PackageVersions(self._supervisor.versions_of(message.packages)))
                elif isinstance(message, Welcome):
                    self._log_joined()
                elif isinstance(message, Dismissed):
                    if self._is_leaving:
                        return
                    raise Disconnected(f"dismissed by the coordinator: {message.reason}")

    def _must_end_now(self) -> bool:
        """Return whether to end without letting the workers finish, as a private pool's node always does."""
        return self._lifetime.over if self._startup.endpoint.private else self._lifetime.urgent

    def _log_joined(self) -> None:
        address = self._startup.endpoint.address
        devices = len(self._startup.devices)
        logger.info("joined %s as %s (devices: %d, cores: %d)", address, self._name, devices, self._cores)

    def _wait_and_report_exits(self, wakeups: list[int]) -> None:
        poller = zmq.Poller()
        pipes = self._supervisor.pipes
        for source in (*self._connection.sources, *pipes, *wakeups):
            poller.register(source, zmq.POLLIN)
        for source, _ in poller.poll(int(POLL_SECONDS * 1000)):
            if source in pipes:
                for report in self._supervisor.read_exits(pipes[source]):
                    self._connection.send(report)
