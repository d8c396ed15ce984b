"""The transport connects a client, a node or a worker to its coordinator, over ZeroMQ."""

import zmq

from tunepool.protocol import endpoints, limits
from tunepool.protocol.codec import CHUNK_BYTES, NETWORK_CHUNK_BYTES, Frames, Link, ProtocolError
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.messages import Message, Refusal

_HANDSHAKE_SECONDS = 10
_PING_SECONDS = 2
_SILENCE_SECONDS = 30  # a connection counts as lost when its pings have gone unanswered for this long
_MOST_FRAMES = 16  # no valid message has this many, and any more would only take memory
_NEVER_MS = 10**9
# These flags are plain ints, since arithmetic on enums is slow.
_NO_WAIT = int(zmq.NOBLOCK)
_NO_WAIT_MORE_FOLLOWS = int(zmq.NOBLOCK | zmq.SNDMORE)
_HANDSHAKE_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_DISCONNECTED
)


class Disconnected(ConnectionError):
    """The coordinator is out of reach, for now."""


class HandshakeFailed(Disconnected):
    """The server key is wrong or the coordinator is just going down. The two cannot be told apart."""


class Refused(ConnectionError):
    """The coordinator does not accept this peer, and trying again will not help."""


def new_socket(kind: int) -> "zmq.Socket[bytes]":
    """Return a socket with a ZeroMQ context of its own, so that a forked child never shares a context."""
    socket: zmq.Socket[bytes] = zmq.Context().socket(kind)
    socket.hwm = 0  # at a high-water mark ROUTER silently drops messages
    return socket


def send_parts(socket: "zmq.Socket[bytes]", parts: Frames) -> None:
    """Send the frames of one message without waiting. A last frame that is a large memoryview is not copied."""
    *leading, last = parts
    for part in leading:
        socket.send(part, _NO_WAIT_MORE_FOLLOWS)
    # pyzmq starts a thread for a process's first uncopied frame, which would delay a new worker's first reply.
    is_large = isinstance(last, memoryview) and last.nbytes >= NETWORK_CHUNK_BYTES
    socket.send(last, _NO_WAIT, copy=not is_large)


def receive_frames(socket: "zmq.Socket[bytes]") -> list[zmq.Frame] | None:
    """Return the frames of the next message, or None if no message is waiting."""
    try:
        frame = socket.recv(_NO_WAIT, copy=False)
    except zmq.Again:
        return None
    frames = [frame]
    while frame.more:
        frame = socket.recv(copy=False)
        if len(frames) < _MOST_FRAMES:
            frames.append(frame)
    return frames


def receive_parts(socket: "zmq.Socket[bytes]") -> list[bytes] | None:
    """Return the bytes of each frame of the next message, or None if no message is waiting."""
    frames = receive_frames(socket)
    return None if frames is None else [frame.bytes for frame in frames]


class Connection:
    """A Connection sends messages to a coordinator and receives its messages.

    `name` identifies this end to the coordinator, and must never be reused. A connection to a daemon is never made
    again once it breaks: the messages that were on their way are lost, so both ends start over.
    """

    def __init__(self, endpoint: Endpoint, name: str) -> None:
        self._endpoint = endpoint
        self._link = Link(CHUNK_BYTES if endpoint.keys is None else NETWORK_CHUNK_BYTES)  # only TCP has keys
        self._monitor: zmq.Socket[bytes] | None = None  # it reports when a connection to a daemon ends
        self.broken = False
        self._socket = new_socket(zmq.DEALER)
        self._socket.routing_id = name.encode()
        self._poller = zmq.Poller()
        try:
            if endpoint.private:
                self._socket.reconnect_ivl = 10  # the coordinator may still be starting
                self._socket.connect(endpoint.address)
            else:
                self._connect_to_daemon()
        except BaseException:
            self.close()
            raise
        for source in self.sources:
            self._poller.register(source, zmq.POLLIN)

    @property
    def sources(self) -> list["zmq.Socket[bytes]"]:
        """Return the sockets to poll. When one of them is readable, `receive` has something to do."""
        return [self._socket] if self._monitor is None else [self._socket, self._monitor]

    def send(self, message: Message) -> None:
        for parts in self._link.write(message):
            if len(parts[0]) > limits.MESSAGE_BYTES and not self._endpoint.private:
                raise Refused(f"cannot send to {self._endpoint.address}: {limits.message_too_large(len(parts[0]))}")
            try:
                send_parts(self._socket, parts)
            except zmq.Again:
                raise self._lost() from None

    def has_input(self, within_seconds: float = 0) -> bool:
        """Return whether `receive` has something to do, waiting for at most `within_seconds`."""
        return bool(self._poller.poll(int(within_seconds * 1000)))

    def receive(self, timeout: float | None = None) -> Message | None:
        """Return the next message, or None after `timeout` seconds. Raise Disconnected or Refused if none can come."""
        while ready := self._poller.poll(None if timeout is None else int(timeout * 1000)):
            parts = receive_parts(self._socket)
            if parts is None:
                if any(source is self._monitor for source, _ in ready):
                    raise self._lost()
                continue
            try:
                message = self._link.read(parts)
            except ProtocolError as error:
                raise self._refused(str(error)) from error
            if isinstance(message, Refusal):
                raise self._refused(message.reason)
            if message is not None:
                return message
            if timeout is not None:
                timeout = 0  # the coordinator's empty test frames must not keep the caller waiting
        return None

    def close(self, linger_seconds: float = 0) -> None:
        """Close the connection, waiting for at most `linger_seconds` for unsent messages to leave."""
        if self._monitor is not None:
            self._socket.disable_monitor()
            self._monitor.close(linger=0)
        self._socket.close(linger=0 if self.broken else int(linger_seconds * 1000))
        self._socket.context.term()

    def _lost(self) -> Disconnected:
        self.broken = True
        return Disconnected(f"the connection to the coordinator at {self._endpoint.address} is lost")

    def _refused(self, reason: str) -> Refused:
        self.broken = True
        return Refused(f"refused by the coordinator at {self._endpoint.address}: {reason}")

    def _connect_to_daemon(self) -> None:
        """Connect once, and wait for the handshake."""
        address = self._address_to_connect_to()
        socket = self._socket
        keys = self._endpoint.keys
        if keys is not None and self._endpoint.server_key is not None:
            socket.curve_publickey = keys.public.encode()
            socket.curve_secretkey = keys.secret.encode()
            socket.curve_serverkey = self._endpoint.server_key.encode()
        socket.ipv6 = address.startswith("tcp://[")
        socket.reconnect_ivl = _NEVER_MS  # with -1, messages that have arrived would be dropped with the connection
        # ZeroMQ's own thread pings and answers, however busy Python is.
        socket.heartbeat_ivl = _PING_SECONDS * 1000
        socket.heartbeat_timeout = _SILENCE_SECONDS * 1000
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED | _HANDSHAKE_FAILURES
        self._monitor = socket.get_monitor_socket(events)
        socket.connect(address)
        self._await_handshake(self._monitor)

    def _address_to_connect_to(self) -> str:
        """Return the daemon's address, after resolving its host name or checking its socket's folder."""
        address = self._endpoint.address
        try:
            if endpoints.is_tcp(address):
                return endpoints.resolve_address(address)
            endpoints.require_private_folder(address)
        except PermissionError as error:
            raise Refused(str(error)) from error
        except OSError as error:
            raise Disconnected(f"no coordinator answers at {address}: {error.strerror or error}") from error
        return address

    def _await_handshake(self, monitor: "zmq.Socket[bytes]") -> None:
        from zmq.utils.monitor import recv_monitor_message  # it imports asyncio, which would delay a private pool

        address = self._endpoint.address
        keys = self._endpoint.keys
        if not monitor.poll(_HANDSHAKE_SECONDS * 1000):
            raise Disconnected(f"no coordinator answers at {address} within {_HANDSHAKE_SECONDS} s")
        event = recv_monitor_message(monitor)["event"]
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and keys is not None:
            raise self._refused(f"the public key {keys.public} is not in its --allow folder")
        if event & _HANDSHAKE_FAILURES:
            cause = "the server key is not its public key, or " if keys else ""
            raise HandshakeFailed(f"the handshake with {address} failed: {cause}it is no running coordinator")
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise Disconnected(f"no coordinator answers at {address}: is `tunepool serve` running there?")
