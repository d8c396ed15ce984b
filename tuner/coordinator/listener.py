"""The listener is the coordinator's end of every connection."""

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
_WARNING_SECONDS = 10  # between warnings of refused keys, so that a stranger cannot fill the log


class Arrival(NamedTuple):
    """An Arrival is what one peer has sent in one piece."""

    peer: str
    content: Message | ProtocolError | None  # None for a chunk of a blob, and for whatever a refused peer sends
    size: int  # in bytes


@dataclass
class _Peer:
    """A _Peer is the state of one connection."""

    link: Link = field(default_factory=Link)
    refused: bool = False


class Listener:
    """A Listener is the one socket through which the coordinator talks to all its clients, nodes and workers.

    A private pool's listener has no `heartbeat_timeout`, and no limits.
    """

    def __init__(self, heartbeat_timeout: float | None = None) -> None:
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
        """Listen on a Unix socket."""
        assert not endpoints.is_tcp(address)
        self._socket.curve_server = False  # each address keeps the options that were set when it was bound
        self._socket.bind(address)

    def bind_tcp(self, address: str, keys: KeyPair, is_allowed: Callable[[str], bool]) -> str:
        """Listen on TCP for the public keys that are allowed. Return the address, with a free port in place of 0."""
        self._is_allowed = is_allowed
        self._socket.curve_secretkey = keys.secret.encode()
        self._socket.curve_server = True
        numeric = endpoints.resolve_address(address)
        self._socket.ipv6 = numeric.startswith("tcp://[")
        self._socket.bind(numeric)
        port = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        return f"{address.rpartition(':')[0]}:{port}"

    def wait(self, timeout: float) -> None:
        """Wait until something may have arrived, and answer ZeroMQ's requests to authenticate new peers."""
        self._poller.poll(int(timeout * 1000))
        while (request := receive_parts(self._zap)) is not None:
            self._zap.send_multipart([*request[:2], *self._authenticate(request), b"", b""])

    def receive(self) -> Arrival | None:
        """Return the next arrival, or None if nothing is waiting."""
        received = receive_parts(self._socket)
        if received is None:
            return None
        name = received[0].decode("latin-1")
        parts = received[1:]
        size = sum(map(len, parts))
        if name not in self._peers:
            self._peers[name] = _Peer()
        peer = self._peers[name]
        if peer.refused:
            return Arrival(name, None, 0)
        if self._limited and size > limits.MESSAGE_BYTES:
            return Arrival(name, ProtocolError(limits.message_too_large(size)), 0)
        try:
            return Arrival(name, peer.link.read(parts), size)
        except ProtocolError as error:
            return Arrival(name, error, 0)

    def send(self, name: str, message: Message) -> None:
        """Send a message. It is dropped if the peer is gone, which `is_connected` finds out."""
        peer = self._peers.get(name)
        if peer is not None and not peer.refused:
            for parts in peer.link.write(message):
                self._send(name, parts)

    def is_connected(self, name: str) -> bool:
        """Return whether the peer is still there. ZeroMQ says no only after all that it sent has been read."""
        return self._send(name, (b"",))

    def refuse(self, name: str, reason: str) -> None:
        """Tell a peer why it is refused, and drop all else that it sends, since a ROUTER cannot close a connection."""
        self.disconnect(name)
        self._peers[name] = _Peer(refused=True)
        for parts in Link().write(Refusal(reason)):
            self._send(name, parts)

    def disconnect(self, name: str) -> None:
        """Forget a peer, so that nothing more is sent to it."""
        self._peers.pop(name, None)

    def close(self) -> None:
        context = self._socket.context
        self._socket.close(linger=_LINGER_MS if self._limited else 0)
        self._zap.close(linger=0)
        context.term()

    def _send(self, name: str, parts: Frames) -> bool:
        """Send frames, and return whether the peer was still connected."""
        try:
            send_parts(self._socket, (name.encode("latin-1"), *parts))
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # the second, while its connection is being closed
                raise
            return False
        return True

    def _authenticate(self, request: list[bytes]) -> tuple[bytes, bytes]:
        """Return the status code and text with which a ZAP request is answered."""
        _version, _sequence, _domain, host, _identity, mechanism, *credentials = request
        key = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        if self._is_allowed is not None and self._is_allowed(key):
            return b"200", b"OK"
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("refused %s, whose public key %s is not allowed", host.decode(errors="replace"), key)
        return b"400", b"the key is not allowed"
