"""The codec turns messages into frames of bytes and back. It does no I/O.

A frame is the msgpack of `[version, tag, fields]`, and msgspec checks the fields against their annotations. A small
blob is written into its field. A large one is only named there, and a `Link` sends it ahead of the message in chunks.
"""

import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import msgspec

from tunepool.protocol import limits
from tunepool.protocol.messages import (
    TAG_FIELD,
    VERSION,
    Chunk,
    ForgetBlobs,
    Heartbeat,
    Load,
    Message,
    Phase,
    Progress,
    Release,
    StoreUpdates,
)
from tunepool.protocol.types import Blob

INLINE_BLOB_BYTES = 2048  # a larger blob is sent in chunks
CHUNK_BYTES = 4 << 20
# No ping can pass a frame, so over a slow link each must arrive well within the heartbeat timeout.
NETWORK_CHUNK_BYTES = 128 << 10

_MESSAGE_TYPES: dict[object, type[Message]] = {kind.__struct_config__.tag: kind for kind in Message.__subclasses__()}
_UNICODE_ERRORS = "surrogatepass"  # paths and environment variables may hold lone surrogates
_TOO_DEEP = f"a message is nested deeper than the limit of {limits.NESTING} levels"
_LONGEST_ERROR_TEXT = 500  # msgspec quotes the value that it refuses, however long that is
_SHORT_FRAME_BYTES = 64  # a longer frame is none of the frequent messages, and is not worth hashing
# In msgpack, a value's first byte gives its type.
_LIST_TYPES = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_DICT_TYPES = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_TEXT_TYPES = frozenset((*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB))

# ZeroMQ delivers these frames together: a message, and after a Chunk its bytes, which are sent without being copied.
Frames = Sequence[bytes | memoryview]


class ProtocolError(Exception):
    """The bytes are not a message of this version."""


def _frame_of(message: Message, write_blob: Callable[[Blob], bytes | str] | None = None) -> bytes:
    fields = msgspec.to_builtins(message, builtin_types=(bytes,), enc_hook=write_blob)
    tag = fields.pop(TAG_FIELD)
    frame: bytes = msgpack.packb([VERSION, tag, fields], unicode_errors=_UNICODE_ERRORS)
    return frame


# Most messages are one of these few, so they are looked up instead of being encoded and decoded.
_FREQUENT_FRAMES = {message: _frame_of(message) for message in (Heartbeat(), *map(Progress, Phase))}
_FREQUENT_MESSAGES: dict[object, Message] = {frame: message for message, frame in _FREQUENT_FRAMES.items()}


def encode(message: Message) -> tuple[bytes, list[Blob]]:
    """Return the message's frame, and the large blobs that the frame only names."""
    if type(message) in (Progress, Heartbeat):
        return _FREQUENT_FRAMES[message], []
    named: list[Blob] = []

    def write_blob(blob: Blob) -> bytes | str:
        if len(blob.data) <= INLINE_BLOB_BYTES:
            return blob.data
        named.append(blob)
        return blob.name

    return _frame_of(message, write_blob), named


def decode(frame: bytes | memoryview, blobs: Mapping[str, Blob]) -> Message:
    """Return the message in a frame. `blobs` holds the large blobs that have arrived, by name."""
    if len(frame) < _SHORT_FRAME_BYTES and frame in _FREQUENT_MESSAGES:
        return _FREQUENT_MESSAGES[frame]
    try:
        envelope = msgpack.unpackb(frame, unicode_errors=_UNICODE_ERRORS)
    except (msgpack.StackError, RecursionError) as error:
        raise ProtocolError(_TOO_DEEP) from error
    except (ValueError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"not a tunepool message: {type(error).__name__}") from error
    try:
        return _message_in(envelope, blobs)
    except ProtocolError:
        count_values(frame, limit=math.inf)  # if the message is too deep, this raises that as the cause
        raise


def _message_in(envelope: Any, blobs: Mapping[str, Blob]) -> Message:
    """Check an unpacked frame, and convert it to a message."""
    if type(envelope) is not list or len(envelope) != 3 or type(envelope[0]) is not int:
        raise ProtocolError("not a tunepool message: expected a version, a type and its fields")
    version, tag, fields = envelope
    if version != VERSION:
        raise ProtocolError(f"the peer speaks protocol {version}, and this side speaks {VERSION}")
    if not isinstance(tag, str) or tag not in _MESSAGE_TYPES:
        raise ProtocolError(f"unknown message type {reprlib.repr(tag)}")

    def read_blob(kind: type, value: object) -> Blob:
        if isinstance(value, bytes):
            return Blob(value)
        if not isinstance(value, str) or value not in blobs:
            raise ProtocolError(f"blob {reprlib.repr(value)} was never sent")
        return blobs[value]

    try:
        return msgspec.convert(fields, _MESSAGE_TYPES[tag], builtin_types=(bytes,), dec_hook=read_blob)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProtocolError(f"malformed {tag}: {str(error)[:_LONGEST_ERROR_TEXT]}") from None


def count_values(frame: bytes | memoryview, limit: float) -> int:
    """Return how many values a frame holds, without making any of them. Long text counts as several.

    Raise a ProtocolError if there are more than `limit`, if they are nested too deep, or if the frame is damaged.
    """
    unpacker = msgpack.Unpacker(max_buffer_size=len(frame))
    unpacker.feed(frame)
    count = 1
    unread = [1]  # how many values are left at each level
    try:
        while unread and count <= limit:
            if not unread[-1]:
                unread.pop()
                continue
            unread[-1] -= 1
            start = unpacker.tell()
            kind = frame[start]
            if kind in _LIST_TYPES or kind in _DICT_TYPES:
                if len(unread) > limits.NESTING:
                    raise ProtocolError(_TOO_DEEP)
                items = unpacker.read_array_header() if kind in _LIST_TYPES else 2 * unpacker.read_map_header()
                unread.append(items)
                count += items
            else:
                unpacker.skip()
                if kind in _TEXT_TYPES:
                    count += (unpacker.tell() - start) // limits.BYTES_PER_VALUE
    except (IndexError, ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"not a tunepool message: {type(error).__name__}") from error
    if count > limit:
        raise ProtocolError(f"a message holds more values than the limit of {limit:,}, counting long text as several")
    return count


def size_on_the_wire(messages: Iterable[Message]) -> int:
    """Return how many bytes it takes to send these messages over a new connection."""
    link = Link()
    return sum(len(part) for message in messages for frames in link.write(message) for part in frames)


class Link:
    """A Link is one end of a connection. It remembers the large blobs that have crossed, so that each crosses once."""

    def __init__(self, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._sent: set[str] = set()
        self._received: dict[str, Blob] = {}
        self._chunks: list[bytes | memoryview] = []  # the parts so far of the blob that is arriving

    def write(self, message: Message) -> Iterator[Frames]:
        """Yield all that must be sent for a message, beginning with the blobs that the other end lacks."""
        frame, blobs = encode(message)
        for blob in blobs:
            if blob.name not in self._sent:
                self._sent.add(blob.name)
                yield from _chunks_of(blob, self._chunk_bytes)
        yield (frame,)
        # The blobs that came with these messages are not needed again.
        if isinstance(message, Load | Release) or (blobs and isinstance(message, StoreUpdates)):
            yield from self.write(ForgetBlobs())
        elif isinstance(message, ForgetBlobs):
            self._sent.clear()

    def read(self, parts: Frames) -> Message | None:
        """Return the message in some frames, or None if they concern only the link itself."""
        if len(parts) == 1 and not parts[0]:
            return None  # an empty frame only tests whether the connection is still there
        message = decode(parts[0], self._received)
        expected = 2 if isinstance(message, Chunk) else 1
        if len(parts) != expected:
            raise ProtocolError(f"this {type(message).__name__} has the wrong number of frames: it needs {expected}")
        if isinstance(message, ForgetBlobs):
            self._received.clear()
            return None
        if isinstance(message, Chunk):
            self._chunks.append(parts[1])
            if message.last:
                self._received[message.name] = Blob(b"".join(self._chunks), message.name)
                self._chunks.clear()
            return None
        return message

    def forget_received(self) -> None:
        """Drop all blobs that have arrived, whole or in part. Nothing more can be read after this."""
        self._received.clear()
        self._chunks.clear()


def _chunks_of(blob: Blob, chunk_bytes: int) -> Iterator[Frames]:
    for start in range(0, len(blob.data), chunk_bytes):
        end = start + chunk_bytes
        header, _ = encode(Chunk(blob.name, last=end >= len(blob.data)))
        yield header, memoryview(blob.data)[start:end]
