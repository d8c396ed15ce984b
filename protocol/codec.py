"""Messages as msgpack frames of `[version, tag, fields]`. msgspec checks the fields against their annotations."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgpack
import msgspec

from tunepool.protocol import codec, limits
from tunepool.protocol.messages import TAG_FIELD, VERSION, Chunk, ForgetBlobs, Load, Message, Release, StoreUpdates
from tunepool.protocol.types import Blob

INLINE_BLOB_BYTES = 2048
_MESSAGE_TYPES: dict[object, type[Message]] = {kind.__struct_config__.tag: kind for kind in Message.__subclasses__()}
# Paths and environment variables may hold lone surrogates.
_UNICODE_ERRORS = "surrogatepass"
_TOO_DEEP = f"a message is nested deeper than the limit of {limits.NESTING} levels"
_LONGEST_COMPLAINT = 500  # msgspec quotes the value that it refuses, however long that is


class ProtocolError(Exception):
    """The bytes are not a message of this version."""


def encode(message: Message) -> tuple[bytes, list[Blob]]:
    """Return the message's frame, and the large blobs that the frame only names."""
    named: list[Blob] = []

    def write_blob(blob: Blob) -> bytes | str:
        if len(blob.data) <= INLINE_BLOB_BYTES:
            return blob.data
        named.append(blob)
        return blob.name

    fields = msgspec.to_builtins(message, builtin_types=(bytes,), enc_hook=write_blob)
    tag = fields.pop(TAG_FIELD)
    return msgpack.packb([VERSION, tag, fields], unicode_errors=_UNICODE_ERRORS), named


def decode(frame: bytes | memoryview, blobs: Mapping[str, Blob]) -> Message:
    """Return the message in a frame. `blobs` holds those that have arrived, by name."""
    try:
        envelope = msgpack.unpackb(frame, unicode_errors=_UNICODE_ERRORS)
    except (msgpack.StackError, RecursionError) as error:
        raise ProtocolError(_TOO_DEEP) from error
    except (ValueError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"not a tunepool message: {type(error).__name__}") from error
    try:
        return _message_in(envelope, blobs)
    except ProtocolError:
        if _is_too_deep(envelope):  # no well-formed message is, so only the others are measured
            raise ProtocolError(_TOO_DEEP) from None
        raise


def _message_in(envelope: Any, blobs: Mapping[str, Blob]) -> Message:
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
        raise ProtocolError(f"malformed {tag}: {str(error)[:_LONGEST_COMPLAINT]}") from None


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        containers = (each.values() if type(each) is dict else each for each in level if isinstance(each, list | dict))
        level = [item for container in containers for item in container]
    return any(isinstance(each, list | dict) for each in level)


CHUNK_BYTES = 4 << 20

# What ZeroMQ delivers at once: a message, and after a Chunk its bytes, which are sent without being copied.
Frames = Sequence[bytes | memoryview]


class Link:
    def __init__(self) -> None:
        self._sent: set[str] = set()
        self._received: dict[str, Blob] = {}
        self._chunks: list[bytes | memoryview] = []

    def write(self, message: Message) -> Iterator[Frames]:
        frame, blobs = codec.encode(message)
        for blob in blobs:
            if blob.name not in self._sent:
                self._sent.add(blob.name)
                for start in range(0, len(blob.data), CHUNK_BYTES):
                    end = start + CHUNK_BYTES
                    yield codec.encode(Chunk(blob.name, end >= len(blob.data)))[0], memoryview(blob.data)[start:end]
        yield (frame,)
        # What came with these is not needed again.
        if isinstance(message, Load | Release) or (blobs and isinstance(message, StoreUpdates)):
            yield from self.write(ForgetBlobs())
        elif isinstance(message, ForgetBlobs):
            self._sent.clear()

    def read(self, parts: Frames) -> Message | None:
        """Return None for what is the link's own business."""
        if len(parts) == 1 and not parts[0]:
            return None  # a probe, for whether the connection is still there
        message = codec.decode(parts[0], self._received)
        if len(parts) != (expected := 2 if isinstance(message, Chunk) else 1):
            raise codec.ProtocolError(f"{type(message).__name__} has {expected} frames, not {len(parts)}")
        if isinstance(message, ForgetBlobs):
            self._received.clear()
        elif isinstance(message, Chunk):
            self._chunks.append(parts[1])
            if message.last:
                self._received[message.name] = Blob(b"".join(self._chunks), message.name)
                self._chunks.clear()
        else:
            return message
        return None
