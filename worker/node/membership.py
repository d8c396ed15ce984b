"""A node's life with its coordinator: joining, heartbeats, joining again, and leaving."""

import logging
import socket
import time
import uuid
from contextlib import closing

import zmq

from tunepool.protocol import messages as m
from tunepool.protocol.startup import NodeStartup
from tunepool.protocol.transport import Connection, Disconnected, HandshakeFailed, Refused
from tunepool.runtime.host.env import own_versions
from tunepool.runtime.host.processes import POLL_SECONDS, Lifetime
from tunepool.worker.node import host
from tunepool.worker.node.supervisor import Supervisor

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.25
_FAILED_HANDSHAKES = 8  # in a row, before it has ever joined: then the server key is taken to be wrong


def serve(startup: NodeStartup, supervisor: Supervisor, lifetime: Lifetime) -> None:
    """Until it is told to end, or is refused. It waits for its coordinator however long that takes."""
    has_joined, failed_handshakes, last_trouble = False, 0, ""
    while not lifetime.over:
        try:
            with closing(Connection(startup.endpoint, f"node-{uuid.uuid4().hex}")) as connection:
                has_joined, last_trouble = True, ""
                _Stay(connection, supervisor, lifetime).run(startup)
        except Disconnected as error:
            failed_handshakes = failed_handshakes + 1 if isinstance(error, HandshakeFailed) else 0
            if failed_handshakes == _FAILED_HANDSHAKES and not has_joined:
                raise Refused(str(error)) from error
            supervisor.stop_all()
            time.sleep(_RETRY_SECONDS)
            if str(error) != last_trouble and not lifetime.over:
                logger.warning("%s (trying again)", last_trouble := str(error))


class _Stay:
    """The time on one connection. No worker outlasts it."""

    def __init__(self, connection: Connection, supervisor: Supervisor, lifetime: Lifetime) -> None:
        self._connection, self._supervisor, self._lifetime = connection, supervisor, lifetime
        self._leaving = False

    def run(self, startup: NodeStartup) -> None:
        name = f"{socket.gethostname()}-{uuid.uuid4().hex[:6]}"
        cores = host.usable_cores() if startup.cores is None else startup.cores
        self._connection.send(m.NodeJoined(startup.devices, cores, own_versions(), name))
        beat_at = time.monotonic()
        while not (self._lifetime.over if startup.endpoint.private else self._lifetime.urgent):
            if self._lifetime.over and not self._leaving:
                logger.info("leaving once the workers have finished what they hold; another signal ends them now")
                self._leaving = True
                self._connection.send(m.NodeLeaving())
            if not startup.endpoint.private and time.monotonic() - beat_at >= m.HEARTBEAT_SECONDS - POLL_SECONDS:
                self._connection.send(m.Heartbeat())
                beat_at = time.monotonic()
            self._wait()
            while (order := self._connection.receive(0)) is not None:
                if isinstance(order, m.StartWorker):
                    self._supervisor.start(order)
                elif isinstance(order, m.StopWorker):
                    self._supervisor.stop(order.worker)
                elif isinstance(order, m.Welcome):
                    offer = len(startup.devices), cores
                    logger.info("joined %s as %s (devices: %d, cores: %d)", startup.endpoint.address, name, *offer)
                elif isinstance(order, m.Dismissed):
                    if self._leaving:
                        return
                    raise Disconnected(f"dismissed by the coordinator: {order.reason}")

    def _wait(self) -> None:
        poller, pipes = zmq.Poller(), self._supervisor.pipes
        for source in (*self._connection.sources, *pipes):
            poller.register(source, zmq.POLLIN)
        for source, _ in poller.poll(int(POLL_SECONDS * 1000)):
            for report in self._supervisor.hear(pipes[source]) if source in pipes else ():
                self._connection.send(report)
