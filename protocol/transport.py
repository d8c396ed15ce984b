"""The connection of a client, a node or a worker to its coordinator."""

import zmq
from zmq.utils.monitor import recv_monitor_message

from tunepool.protocol import endpoints, limits
from tunepool.protocol.codec import Frames, Link, ProtocolError
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.messages import Message, Refusal

_HANDSHAKE_SECONDS = 10
_PING_SECONDS, _SILENCE_SECONDS = 2, 30
_NEVER_MS = 10**9
_AT_ONCE, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)  # arithmetic on enums is slow
_HANDSHAKE_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class Disconnected(ConnectionError):
    """The coordinator is out of reach, for now."""


class HandshakeFailed(Disconnected):
    """A wrong server key, which cannot be told from a coordinator that is just going down."""


class Refused(ConnectionError):
    """The coordinator will not have this peer, and trying again will not help."""


def new_socket(kind: int) -> "zmq.Socket[bytes]":
    # A context of its own, so that a forked child never shares one.
    socket: zmq.Socket[bytes] = zmq.Context().socket(kind)
    socket.hwm = 0  # at a high-water mark ROUTER drops messages without a word
    return socket


def send_parts(socket: "zmq.Socket[bytes]", parts: Frames) -> None:
    *leading, last = parts
    for part in leading:
        socket.send(part, _MORE)
    socket.send(last, _AT_ONCE, copy=not isinstance(last, memoryview))


def receive_parts(socket: "zmq.Socket[bytes]") -> list[bytes] | None:
    """None if nothing is waiting."""
    try:
        frames = [socket.recv(_AT_ONCE, copy=False)]
    except zmq.Again:
        return None
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return [frame.bytes for frame in frames]


class Connection:
    """`name` must never be reused.

    A connection to a daemon is never made again once it breaks: what was on its way is lost, so both ends start over.
    """

    def __init__(self, endpoint: Endpoint, name: str) -> None:
        self._endpoint = endpoint
        self._link = Link()
        self._monitor: zmq.Socket[bytes] | None = None
        self.broken = False
        self._socket = new_socket(zmq.DEALER)
        self._socket.routing_id = name.encode()
        self._poller = zmq.Poller()
        try:
            if endpoint.private:
                self._socket.reconnect_ivl = 10  # the coordinator may still be starting
                self._socket.connect(endpoint.address)
            else:
                self._dial()
        except BaseException:
            self.close()
            raise
        for source in self.sources:
            self._poller.register(source, zmq.POLLIN)

    @property
    def sources(self) -> list["zmq.Socket[bytes]"]:
        """When one of them is readable, `receive` has something to do."""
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
        return bool(self._poller.poll(int(within_seconds * 1000)))

    def receive(self, timeout: float | None = None) -> Message | None:
        while ready := self._poller.poll(None if timeout is None else int(timeout * 1000)):
            if (parts := receive_parts(self._socket)) is None:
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
            timeout = timeout and 0  # probes must not keep the caller waiting
        return None

    def close(self, linger_seconds: float = 0) -> None:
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

    def _dial(self) -> None:
        endpoint, socket, unreachable = (
            self._endpoint,
            self._socket,
            f"no coordinator answers at {self._endpoint.address}",
        )
        try:
            if endpoints.is_tcp(address := endpoint.address):
                address = endpoints.resolved(address)
            else:
                endpoints.require_private_folder(address)
        except PermissionError as error:
            raise Refused(str(error)) from error
        except OSError as error:
            raise Disconnected(f"{unreachable}: {error.strerror or error}") from error
        if endpoint.keys is not None and endpoint.server_key is not None:
            socket.curve_publickey, socket.curve_secretkey = (
                endpoint.keys.public.encode(),
                endpoint.keys.secret.encode(),
            )
            socket.curve_serverkey = endpoint.server_key.encode()
        socket.ipv6 = address.startswith("tcp://[")
        socket.reconnect_ivl = _NEVER_MS  # with -1, what has arrived would be dropped with the connection
        # ZeroMQ's own thread pings and answers, however busy Python is.
        socket.heartbeat_ivl, socket.heartbeat_timeout = _PING_SECONDS * 1000, _SILENCE_SECONDS * 1000
        endings = zmq.EVENT_HANDSHAKE_FAILED_AUTH | _HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED
        self._monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED | endings)
        socket.connect(address)
        if not self._monitor.poll(_HANDSHAKE_SECONDS * 1000):
            raise Disconnected(f"{unreachable} within {_HANDSHAKE_SECONDS} s")
        event = recv_monitor_message(self._monitor)["event"]
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and endpoint.keys is not None:
            raise self._refused(f"the public key {endpoint.keys.public} is not in its --allow folder")
        if event & endings:
            cause = "the server key is not its public key, or " if endpoint.keys else ""
            raise HandshakeFailed(f"the handshake with {endpoint.address} failed: {cause}it is no running coordinator")
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise Disconnected(f"{unreachable}: is `tunepool serve` running there?")
