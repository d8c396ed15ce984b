"""Seeded properties of the codec and of links."""

import dataclasses
import enum
import types
import typing

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunepool.protocol import codec, messages, transport
from tunepool.protocol.jobs import Blob
from tunepool.protocol.transport import Connection, Link, Listener

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
LEAVES = {
    str: st.text(st.characters(), max_size=8) | st.just("\udcff"),
    int: st.integers(-(2**63), 2**64 - 1),
    float: st.floats(allow_nan=False),
    bool: st.booleans(),
    bytes: st.binary(max_size=8),
    Blob: st.builds(lambda data, n: Blob(data * n), st.binary(max_size=4), st.sampled_from([1, 3000])),
}


def values_of(hint):
    origin, parameters = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return st.none() | values_of(parameters[0])
    if origin is tuple:
        return st.lists(values_of(parameters[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(LEAVES[str], values_of(parameters[1]), max_size=2)
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: values_of(each) for name, each in typing.get_type_hints(hint).items()})
    return st.sampled_from(hint) if issubclass(hint, enum.Enum) else LEAVES[hint]


KINDS = [kind for kind in messages.Message.__subclasses__() if kind not in (messages.Chunk, messages.ForgetBlobs)]
any_message = st.one_of([values_of(kind) for kind in KINDS])


@seeded
@given(st.lists(any_message, max_size=4))
def test_any_conversation_arrives_unchanged(conversation):
    sender, receiver = Link(), Link()
    frames = [frame for message in conversation * 2 for frame in sender.frames(message)]
    assert [message for message in map(receiver.read, frames) if message] == conversation * 2


@seeded
@given(any_message, st.data())
def test_a_damaged_frame_is_a_message_or_a_protocol_error(message, data):
    frame = bytearray(codec.encode(message)[0])
    start = data.draw(st.integers(0, len(frame)))
    frame[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    try:
        decoded = codec.decode(bytes(frame), {})
    except codec.ProtocolError as error:
        assert str(error)
    else:
        assert isinstance(decoded, messages.Message)


@pytest.mark.parametrize(
    ("envelope", "words"),
    [
        ([7, "Goodbye", {}], "protocol 7, and this side speaks 1"),
        ([1, "Blob", {}], "unknown message type 'Blob'"),
        ([1, "Release", {}], "has the fields"),
        ([1, "Release", {"search": 3}], "expected str, got int"),
        ([1, "Built", {"artifact": "abc"}], "never sent"),
    ],
)
def test_refusals_name_their_cause(envelope, words):
    with pytest.raises(codec.ProtocolError, match=words):
        codec.decode(msgpack.packb(envelope), {})


def test_a_blob_travels_in_chunks_and_once_until_it_is_released():
    link, message = Link(), messages.Built(Blob(bytes(2 * transport.CHUNK_BYTES + 1)))
    assert [len(list(link.frames(message))) for _ in range(2)] == [4, 1]
    list(link.frames(messages.Release("search")))
    assert len(list(link.frames(message))) == 4


def test_no_message_is_dropped_on_the_way_to_a_slow_reader(tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('s')}/socket"
    connection, listener = Connection(address, "reader"), Listener(address)
    connection.send(messages.Ready())
    assert listener.receive(30) == ("reader", messages.Ready())
    sent = [messages.Notice(str(n) * 100) for n in range(10_000)]
    for message in sent:
        listener.send("reader", message)
    assert [connection.receive(30) for _ in sent] == sent
    connection.close()
    listener.close()
