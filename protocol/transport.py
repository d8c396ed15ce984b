"""ZeroMQ links that carry messages, and each blob once."""

from collections import defaultdict
from collections.abc import Iterator

import zmq

from tunepool.protocol import codec
from tunepool.protocol.jobs import Blob
from tunepool.protocol.messages import Chunk, ForgetBlobs, Load, Message, Release

CHUNK_BYTES = 4 << 20


class Link:
    """One end's memory of the blobs that have crossed a connection. It does no I/O."""

    def __init__(self) -> None:
        self._sent: set[str] = set()
        self._received: dict[str, Blob] = {}
        self._chunks: list[bytes] = []

    def frames(self, message: Message) -> Iterator[bytes]:
        frame, blobs = codec.encode(message)
        for blob in blobs:
            if blob.name not in self._sent:
                self._sent.add(blob.name)
                for start in range(0, len(blob.data), CHUNK_BYTES):
                    end = start + CHUNK_BYTES
                    yield codec.encode(Chunk(blob.name, blob.data[start:end], end >= len(blob.data)))[0]
        yield frame
        if isinstance(message, Load | Release):  # what came with these is not needed again
            yield from self.frames(ForgetBlobs())
        elif isinstance(message, ForgetBlobs):
            self._sent.clear()

    def read(self, frame: bytes) -> Message | None:
        """Return the message in the frame, or None if the frame was the link's own business."""
        message = codec.decode(frame, self._received)
        if isinstance(message, ForgetBlobs):
            self._received.clear()
        elif isinstance(message, Chunk):
            self._chunks.append(message.data)
            if message.last:
                self._received[message.name] = Blob(b"".join(self._chunks), message.name)
                self._chunks.clear()
        else:
            return message
        return None


class _Endpoint:
    def __init__(self, kind: int) -> None:
        # A context of its own, so that a forked child never shares one.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.socket = self._context.socket(kind)
        self.socket.hwm = 0  # at a high-water mark ROUTER drops messages without a word

    def close(self, linger_seconds: float = 0) -> None:
        self.socket.close(linger=int(linger_seconds * 1000))
        self._context.term()

    def _readable(self, timeout: float | None) -> bool:
        return bool(self.socket.poll(None if timeout is None else int(timeout * 1000)))


class Connection(_Endpoint):
    """The link of a client, a node or a worker to its coordinator. `name` must never be reused."""

    def __init__(self, address: str, name: str) -> None:
        super().__init__(zmq.DEALER)
        self._link = Link()
        self.socket.routing_id = name.encode()
        self.socket.reconnect_ivl = 10  # the coordinator may still be starting
        self.socket.connect(address)

    def send(self, message: Message) -> None:
        for frame in self._link.frames(message):
            self.socket.send(frame)

    def receive(self, timeout: float | None = None) -> Message | None:
        while self._readable(timeout):
            if (message := self._link.read(self.socket.recv())) is not None:
                return message
        return None


class Listener(_Endpoint):
    """The coordinator's end of every link."""

    def __init__(self, address: str) -> None:
        super().__init__(zmq.ROUTER)
        self._links: defaultdict[str, Link] = defaultdict(Link)
        self.socket.bind(address)

    def send(self, peer: str, message: Message) -> None:
        for frame in self._links[peer].frames(message):
            self.socket.send_multipart([peer.encode("latin-1"), frame])

    def receive(self, timeout: float) -> tuple[str, Message] | None:
        while self._readable(timeout):
            identity, *frames = self.socket.recv_multipart()
            peer = identity.decode("latin-1")
            if (message := self._links[peer].read(b"".join(frames))) is not None:
                return peer, message
        return None

    def hang_up(self, peer: str) -> None:
        self._links.pop(peer, None)
