"""The coordinator's end of every connection."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import zmq
from zmq.utils import z85

from tunepool.protocol import endpoints, limits
from tunepool.protocol.codec import Frames, Link, ProtocolError
from tunepool.protocol.endpoints import KeyPair
from tunepool.protocol.messages import Message, Refusal
from tunepool.protocol.transport import new_socket, receive_parts, send_parts

logger = logging.getLogger(__name__)
_ZAP = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether a peer may connect (its RFC 27)
_LINGER_MS = 2000
_WARNING_SECONDS = 10  # a stranger must not fill the log


class Arrival(NamedTuple):
    peer: str
    content: Message | ProtocolError | None  # None for a chunk
    size: int


@dataclass
class _Peer:
    link: Link = field(default_factory=Link)
    refused: bool = False


class Listener:
    def __init__(self, heartbeat_timeout: float | None = None) -> None:
        """Without a timeout it is a private pool's, and has no limits."""
        self._limited = heartbeat_timeout is not None
        self._peers: dict[str, _Peer] = {}
        self._is_allowed: Callable[[str], bool] | None = None
        self._warned_at = -float("inf")
        self._socket = new_socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # so that sending to a peer that is gone says so
        # Without this socket ZeroMQ admits any key, so it is opened first and closed last. It is not served by
        # pyzmq's authenticator, whose thread could die alone.
        self._zap = self._socket.context.socket(zmq.REP)
        self._zap.bind(_ZAP)
        self._poller = zmq.Poller()
        for source in (self._socket, self._zap):
            self._poller.register(source, zmq.POLLIN)
        if heartbeat_timeout is not None:
            self._socket.heartbeat_timeout = int(heartbeat_timeout * 1000)
            self._socket.heartbeat_ivl = int(heartbeat_timeout * 1000 / 5)
            self._socket.maxmsgsize = 2 * limits.MESSAGE_BYTES  # beyond it, the connection is dropped unread
            self._socket.backlog = 4096

    @property
    def peers(self) -> list[str]:
        return list(self._peers)

    def bind(self, address: str) -> None:
        """A Unix socket."""
        assert not endpoints.is_tcp(address)
        self._socket.curve_server = False  # each binding keeps the options of its time
        self._socket.bind(address)

    def bind_tcp(self, address: str, keys: KeyPair, is_allowed: Callable[[str], bool]) -> str:
        """Return the address with its port, which is a free one in place of 0."""
        self._is_allowed = is_allowed
        self._socket.curve_secretkey, self._socket.curve_server = keys.secret.encode(), True
        self._socket.ipv6 = (numeric := endpoints.resolved(address)).startswith("tcp://[")
        self._socket.bind(numeric)
        port = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        return f"{address.rpartition(':')[0]}:{port}"

    def wait(self, timeout: float) -> None:
        """Until something may have arrived."""
        self._poller.poll(int(timeout * 1000))
        while (request := receive_parts(self._zap)) is not None:
            self._zap.send_multipart([*request[:2], *self._verdict(request), b"", b""])

    def receive(self) -> Arrival | None:
        """None if nothing is waiting."""
        if (received := receive_parts(self._socket)) is None:
            return None
        name, parts = received[0].decode("latin-1"), received[1:]
        peer, size = self._peers.get(name) or self._peers.setdefault(name, _Peer()), sum(map(len, parts))
        if peer.refused:
            return Arrival(name, None, 0)
        if self._limited and size > limits.MESSAGE_BYTES:
            return Arrival(name, ProtocolError(limits.message_too_large(size)), 0)
        try:
            return Arrival(name, peer.link.read(parts), size)
        except ProtocolError as error:
            return Arrival(name, error, 0)

    def send(self, name: str, message: Message) -> None:
        """To a peer that is gone, it is dropped: `is_connected` finds those."""
        if (peer := self._peers.get(name)) is not None and not peer.refused:
            for parts in peer.link.write(message):
                self._send(name, parts)

    def is_connected(self, name: str) -> bool:
        """ZeroMQ says no only after all that the peer sent has been read."""
        return self._send(name, (b"",))

    def refuse(self, name: str, reason: str) -> None:
        """A ROUTER cannot close a connection, so whatever else comes of it is dropped."""
        self.hang_up(name)
        self._peers[name] = _Peer(refused=True)
        for parts in Link().write(Refusal(reason)):
            self._send(name, parts)

    def hang_up(self, name: str) -> None:
        self._peers.pop(name, None)

    def close(self) -> None:
        context = self._socket.context
        self._socket.close(linger=_LINGER_MS if self._limited else 0)
        self._zap.close(linger=0)
        context.term()

    def _send(self, name: str, parts: Frames) -> bool:
        try:
            send_parts(self._socket, (name.encode("latin-1"), *parts))
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # the second, while its connection is being closed
                raise
            return False
        return True

    def _verdict(self, request: list[bytes]) -> tuple[bytes, bytes]:
        _version, _sequence, _domain, host, _identity, mechanism, *credentials = request
        key = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        if self._is_allowed is not None and self._is_allowed(key):
            return b"200", b"OK"
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("refused %s, whose public key %s is not allowed", host.decode(errors="replace"), key)
        return b"400", b"the key is not allowed"
