"""Messages to msgpack and back: `[version, type name, fields]`, checked against the annotations."""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgpack

from tunepool.protocol import messages
from tunepool.protocol.jobs import Blob
from tunepool.protocol.messages import VERSION, Message

INLINE_BLOB_BYTES = 2048
_MESSAGE_TYPES: dict[str, Any] = {
    name: kind
    for name, kind in vars(messages).items()
    if isinstance(kind, type) and issubclass(kind, Message) and kind is not Message
}
# Paths and environment variables may hold lone surrogates.
_UNICODE_ERRORS = "surrogatepass"

_Reader = Callable[[Any, Mapping[str, Blob]], Any]


class ProtocolError(Exception):
    """Bytes that are not a message of this version."""


def encode(message: Message) -> tuple[bytes, list[Blob]]:
    """Return the frame, and the blobs that it only names."""
    named: list[Blob] = []

    def flatten(value: Any) -> Any:
        if not isinstance(value, Blob):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if len(value.data) <= INLINE_BLOB_BYTES:
            return value.data
        named.append(value)
        return value.name

    envelope = [VERSION, type(message).__name__, message]
    return msgpack.packb(envelope, default=flatten, unicode_errors=_UNICODE_ERRORS), named


def decode(frame: bytes, blobs: Mapping[str, Blob]) -> Message:
    try:
        version, name, fields = _expect(list, msgpack.unpackb(frame, unicode_errors=_UNICODE_ERRORS))
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"not a tunepool message: {error!r}") from error
    if version != VERSION:
        raise ProtocolError(f"the peer speaks protocol {version!r}, and this side speaks {VERSION}")
    if _expect(str, name) not in _MESSAGE_TYPES:
        raise ProtocolError(f"unknown message type {name!r}")
    message: Message = _reader(_MESSAGE_TYPES[name])(fields, blobs)
    return message


def rebuild(kind: type, fields: object) -> Any:
    """A dataclass without blobs from plain data, checked as a message is."""
    return _reader(kind)(fields, {})


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ProtocolError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _read_blob(value: Any, blobs: Mapping[str, Blob]) -> Blob:
    if isinstance(value, bytes):
        return Blob(value)
    if _expect(str, value) not in blobs:
        raise ProtocolError(f"blob {value!r} was never sent")
    return blobs[value]


def _read_enum(kind: type[enum.Enum], value: Any) -> enum.Enum:
    try:
        return kind(value)
    except ValueError as error:
        raise ProtocolError(str(error)) from None


def _record_reader(kind: type) -> _Reader:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}

    def read(value: Any, blobs: Mapping[str, Blob]) -> Any:
        if _expect(dict, value).keys() != readers.keys():
            raise ProtocolError(f"{kind.__name__} has the fields {list(readers)}, not {list(value)}")
        return kind(**{name: reader(value[name], blobs) for name, reader in readers.items()})

    return read


@functools.cache
def _reader(hint: Any) -> _Reader:
    origin, parameters = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        present = _reader(parameters[0])
        return lambda value, blobs: None if value is None else present(value, blobs)
    if origin is tuple:
        item = _reader(parameters[0])
        return lambda value, blobs: tuple(item(each, blobs) for each in _expect(list, value))
    if origin is dict:
        item = _reader(parameters[1])
        return lambda value, blobs: {_expect(str, k): item(v, blobs) for k, v in _expect(dict, value).items()}
    if hint is Blob:
        return _read_blob
    if issubclass(hint, enum.Enum):
        return lambda value, _: _read_enum(hint, value)
    if dataclasses.is_dataclass(hint):
        return _record_reader(typing.cast(type, hint))
    if hint is float:
        return lambda value, _: float(value) if type(value) is int else _expect(float, value)
    return lambda value, _: _expect(hint, value)
