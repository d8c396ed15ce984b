"""The listener is the coordinator's end of every connection."""

import logging
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import zmq
from zmq.utils import z85

from tunepool.protocol import endpoints, limits
from tunepool.protocol.codec import CHUNK_BYTES, NETWORK_CHUNK_BYTES, Frames, Link, ProtocolError, count_values
from tunepool.protocol.endpoints import KeyPair
from tunepool.protocol.messages import Message, Refusal, Run
from tunepool.protocol.transport import new_socket, receive_frames, receive_parts, send_parts

logger = logging.getLogger(__name__)
_ZAP = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether a peer may connect (its RFC 27)
_LINGER_MS = 2000
_HARMLESS_BYTES = 4096  # a frame of this size takes little memory whatever is in it, so its values are not counted
# At most this many refused handshakes are logged in so many seconds, so that a stranger cannot fill the log.
_MOST_WARNINGS = 50
_WARNING_SECONDS = 10

KeyNames = Mapping[str, str]  # the name of each public key that is allowed


class Arrival(NamedTuple):
    """An Arrival is what one peer has sent in one piece."""

    peer: str
    content: Message | ProtocolError | None  # None for a chunk of a blob, and for whatever an ignored peer sends
    size: int  # about the bytes that it takes to keep it


@dataclass
class _Peer:
    """A _Peer is the state of one connection. One over a Unix socket has neither a key nor a host."""

    link: Link
    key: str = ""
    key_name: str = ""
    host: str = ""
    descriptor: int = -1
    value_limit: int = limits.MESSAGE_VALUES
    is_ignored: bool = False
    is_refused: bool = False
    checks_without_key: int = 0  # how often in a row its key has been found missing


class Listener:
    """A Listener is the one socket through which the coordinator talks to all its clients, nodes and workers.

    A private pool's listener has no `heartbeat_timeout`, and no limits.
    """

    def __init__(self, heartbeat_timeout: float | None = None) -> None:
        self._limited = heartbeat_timeout is not None
        self._peers: dict[str, _Peer] = {}
        self._read_keys: Callable[[], KeyNames] | None = None
        self._key_names: KeyNames = {}  # as they were last read
        self._warnings = _RateLimitedWarnings()
        self._socket = new_socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # so that sending to a peer that is gone says so
        # Without this socket ZeroMQ admits any key, so it is opened first and closed last. It is not served by
        # pyzmq's authenticator, whose thread could die alone.
        self._zap = self._socket.context.socket(zmq.REP)
        self._zap.bind(_ZAP)
        self._monitor: zmq.Socket[bytes] | None = None  # it reports the handshakes that fail before a key is known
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

    def key_name(self, name: str) -> str:
        """Return the name of the key with which a peer has connected, or "" if it has used a Unix socket."""
        return self._peers[name].key_name if name in self._peers else ""

    def describe(self, name: str) -> str:
        """Return who a peer is, for the log."""
        peer = self._peers.get(name)
        if peer is None or not peer.key:
            return "a process on this host"
        return f"{peer.key_name or peer.key} at {peer.host}"

    def wake_on(self, descriptor: int) -> None:
        """Have `wait` also return when this descriptor is readable."""
        self._poller.register(descriptor, zmq.POLLIN)

    def bind(self, address: str) -> None:
        """Listen on a Unix socket."""
        assert not endpoints.is_tcp(address)
        self._socket.curve_server = False  # each address keeps the options that were set when it was bound
        self._socket.bind(address)

    def bind_tcp(self, address: str, keys: KeyPair, read_keys: Callable[[], KeyNames]) -> str:
        """Listen on TCP for the public keys that are allowed. Return the address, with a free port in place of 0."""
        if self._read_keys is None:
            self._monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
            self._poller.register(self._monitor, zmq.POLLIN)
        self._read_keys = read_keys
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
            self._zap.send_multipart([*request[:2], *self._authenticate(request), b""])
        while self._monitor is not None and receive_parts(self._monitor) is not None:
            self._warnings.warn("refused a connection that has the wrong server key, or is none of tunepool's")
        self._warnings.report_skipped()

    def receive(self) -> Arrival | None:
        """Return the next arrival, or None if nothing is waiting."""
        frames = receive_frames(self._socket)
        if frames is None:
            return None
        name = frames[0].bytes.decode("latin-1")
        peer = self._peers.get(name)
        if peer is None:
            peer = self._peers[name] = self._new_peer(frames[-1])
            if peer.key and not peer.key_name:  # it has connected before the key was removed
                return Arrival(name, ProtocolError("its key has been removed from the --allow folder"), 0)
        if peer.is_ignored:
            return Arrival(name, None, 0)
        parts = [frame.bytes for frame in frames[1:]]
        del frames  # ZeroMQ's own copy is freed before the message is decoded
        try:
            size = self._checked_size(parts, peer)
            return Arrival(name, peer.link.read(parts), size)
        except ProtocolError as error:
            return Arrival(name, ProtocolError(str(error)), 0)  # a traceback would keep the whole message alive

    def send(self, name: str, message: Message) -> None:
        """Send a message. It is dropped if the peer is gone, which `is_connected` finds out."""
        peer = self._peers.get(name)
        if peer is None or peer.is_refused:
            return
        if isinstance(message, Run):  # the answer has the samples and checks of each task
            peer.value_limit = max(peer.value_limit, len(message.tasks) * limits.VALUES_PER_TASK)
        for parts in peer.link.write(message):
            self._send(name, parts)

    def is_connected(self, name: str) -> bool:
        """Return whether the peer is still there. ZeroMQ says no only after all that it sent has been read."""
        return self._send(name, (b"",))

    def ignore(self, name: str) -> None:
        """Drop the blobs that a peer has sent, and all that it sends from now on."""
        peer = self._peers.setdefault(name, _Peer(Link()))
        peer.link.forget_received()
        peer.is_ignored = True

    def refuse(self, name: str, reason: str) -> None:
        """Tell a peer why it is refused, and ignore it. It closes the connection itself, once it has read why."""
        self.ignore(name)
        self.send(name, Refusal(reason))
        self._peers[name].is_refused = True

    def disconnect(self, name: str) -> None:
        """Forget a peer, so that nothing more is sent to it."""
        self._peers.pop(name, None)

    def check_keys(self) -> list[str]:
        """Read the allowed keys again, and return the peers that must be refused since theirs has been removed.

        The next call closes the connections of those that have not left by then.
        """
        with_keys = {name: peer for name, peer in self._peers.items() if peer.key}
        if self._read_keys is None or not with_keys:
            return []
        self._key_names = self._read_keys()
        removed = []
        for name, peer in with_keys.items():
            peer.checks_without_key = 0 if peer.key in self._key_names else peer.checks_without_key + 1
            if peer.checks_without_key < 2:  # a file that is being rewritten is missing for a moment
                continue
            if peer.is_refused:
                self._close_connection(name)
            else:
                removed.append(name)
        return removed

    def close(self) -> None:
        context = self._socket.context
        if self._monitor is not None:
            self._socket.disable_monitor()
            self._monitor.close(linger=0)
        self._socket.close(linger=_LINGER_MS if self._limited else 0)
        self._zap.close(linger=0)
        context.term()

    def _new_peer(self, frame: zmq.Frame) -> _Peer:
        try:
            key = str(frame.get("User-Id"))
        except zmq.ZMQError:  # only a connection over TCP has been authenticated
            return _Peer(Link(CHUNK_BYTES))
        host = str(frame.get("Peer-Address"))
        descriptor = int(frame.get(zmq.SRCFD))
        return _Peer(Link(NETWORK_CHUNK_BYTES), key, self._key_names.get(key, ""), host, descriptor)

    def _checked_size(self, parts: list[bytes], peer: _Peer) -> int:
        """Return about how many bytes it takes to keep a message. Raise a ProtocolError if it is over a limit."""
        size = sum(map(len, parts))
        if not self._limited:
            return size
        if size > limits.MESSAGE_BYTES:
            raise ProtocolError(limits.message_too_large(size))
        if len(parts[0]) <= _HARMLESS_BYTES:
            return size
        return max(size, count_values(parts[0], peer.value_limit) * limits.BYTES_PER_VALUE)

    def _close_connection(self, name: str) -> None:
        """End a peer's TCP connection. ZeroMQ has no call for that, but cleans up once it sees the connection end."""
        if self.is_connected(name):  # otherwise the descriptor may be another connection's by now
            with suppress(OSError), socket.fromfd(self._peers[name].descriptor, socket.AF_INET, 0) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def _send(self, name: str, parts: Frames) -> bool:
        """Send frames, and return whether the peer was still connected."""
        try:
            send_parts(self._socket, (name.encode("latin-1"), *parts))
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # the second, while its connection is being closed
                raise
            return False
        return True

    def _authenticate(self, request: list[bytes]) -> tuple[bytes, bytes, bytes]:
        """Return the status code, its text and the user id with which a ZAP request is answered."""
        _version, _sequence, _domain, host, _identity, mechanism, *credentials = request
        key = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        if self._read_keys is not None:
            self._key_names = self._read_keys()
        if key in self._key_names:
            return b"200", b"OK", key.encode()
        self._warnings.warn(f"refused {host.decode(errors='replace')}, whose public key {key} is not allowed")
        return b"400", b"the key is not allowed", b""


class _RateLimitedWarnings:
    """This class logs a limited number of warnings in each period, and then says how many it has left out."""

    def __init__(self) -> None:
        self._count = 0
        self._period_ends = 0.0

    def warn(self, text: str) -> None:
        if not self._count:
            self._period_ends = time.monotonic() + _WARNING_SECONDS
        self._count += 1
        if self._count <= _MOST_WARNINGS:
            logger.warning("%s", text)

    def report_skipped(self) -> None:
        """Begin a new period if this one is over."""
        if self._count and time.monotonic() > self._period_ends:
            if self._count > _MOST_WARNINGS:
                logger.warning("refused %d more connections in %d s", self._count - _MOST_WARNINGS, _WARNING_SECONDS)
            self._count = 0
