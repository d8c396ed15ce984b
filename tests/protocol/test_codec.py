"""These tests check the codec and links, mostly with seeded random messages."""

import msgpack
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies import any_data, any_message, seeded
from tunepool.coordinator.listener import Listener
from tunepool.protocol import codec, limits, messages
from tunepool.protocol.codec import CHUNK_BYTES, Link
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.messages import VERSION
from tunepool.protocol.transport import Connection
from tunepool.protocol.types import Blob


def assert_read_or_refused(parts):
    try:
        decoded = Link().read(parts)
    except codec.ProtocolError as error:
        assert 0 < len(str(error)) < 1000
    else:
        assert isinstance(decoded, messages.Message | None)


@seeded
@given(st.lists(any_message, max_size=4))
def test_any_sequence_of_messages_arrives_unchanged(sent):
    sender = Link()
    receiver = Link()
    frames = [frame for message in sent * 2 for frame in sender.write(message)]
    assert [message for message in map(receiver.read, frames) if message] == sent * 2


@seeded
@given(any_message, st.data())
def test_a_damaged_frame_is_a_message_or_a_protocol_error(message, data):
    frame = bytearray(codec.encode(message)[0])
    start = data.draw(st.integers(0, len(frame)))
    frame[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    assert_read_or_refused([bytes(frame)])


@seeded
@given(any_message, any_data, st.data())
def test_any_value_in_place_of_any_other_is_a_message_or_a_protocol_error(message, replacement, data):
    envelope = msgpack.unpackb(codec.encode(message)[0], unicode_errors="surrogatepass")
    holder = envelope
    while True:  # walk down to a random value
        place = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        has_items = isinstance(holder[place], list | dict) and len(holder[place]) > 0
        if not has_items or data.draw(st.integers(0, 3)) == 0:
            break
        holder = holder[place]
    holder[place] = replacement
    assert_read_or_refused([msgpack.packb(envelope, unicode_errors="surrogatepass")])


@seeded
@given(st.lists(st.binary(max_size=40), min_size=1, max_size=3))
def test_any_frames_are_a_message_or_a_protocol_error(parts):
    assert_read_or_refused(parts)


def values_in(data):
    if isinstance(data, dict):
        return 1 + sum(map(values_in, [*data, *data.values()]))
    return 1 + sum(map(values_in, data)) if isinstance(data, list) else 1


@seeded
@given(any_data)
def test_the_values_in_a_frame_are_counted_exactly(data):
    frame = msgpack.packb(data, unicode_errors="surrogatepass")
    count = codec.count_values(frame, limit=10**6)
    assert values_in(data) <= count <= values_in(data) + len(frame) // limits.BYTES_PER_VALUE
    with pytest.raises(codec.ProtocolError, match="more values than the limit"):
        codec.count_values(frame, limit=count - 1)
    with pytest.raises(codec.ProtocolError, match="not a tunepool message"):
        codec.count_values(frame[:-1], limit=10**6)


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 900, 100_000])
def test_nesting_is_refused_by_its_limit(depth):
    for frame in (b"\x91" * depth + b"\x00", b"\x93" + b"\x91" * depth + b"\x00\x00\x00"):
        with pytest.raises(codec.ProtocolError, match="nested deeper than the limit of 16 levels"):
            codec.decode(frame, {})


@pytest.mark.parametrize(
    ("envelope", "words"),
    [
        ([99, "Goodbye", {}], f"protocol 99, and this side speaks {VERSION}"),
        ([VERSION, "Blob", {}], "unknown message type 'Blob'"),
        ([VERSION, "Release", {}], "missing required field `search`"),
        ([VERSION, "Release", {"search": 3}], "Expected `str`, got `int` - at `..search`"),
        ([VERSION, "Built", {"artifact": "abc"}], "never sent"),
    ],
)
def test_refusals_name_their_cause(envelope, words):
    with pytest.raises(codec.ProtocolError, match=words):
        codec.decode(msgpack.packb(envelope), {})


@pytest.mark.parametrize("message", [messages.Heartbeat(), *map(messages.Progress, messages.Phase)], ids=repr)
def test_the_most_frequent_messages_are_ordinary_frames_that_are_looked_up(message):
    frame, blobs = codec.encode(message)
    assert msgpack.unpackb(frame) == [VERSION, type(message).__name__, msgspec.structs.asdict(message)]
    assert blobs == []
    assert codec.decode(frame, {}) == message
    assert codec.decode(frame, {}) is codec.decode(frame, {})


def test_a_blob_travels_in_chunks_and_once_until_it_is_released():
    link = Link()
    message = messages.Built(Blob(bytes(2 * CHUNK_BYTES + 1)))
    assert len(list(link.write(message))) == 4  # three chunks and the message
    assert len(list(link.write(message))) == 1
    list(link.write(messages.Release("search")))
    assert len(list(link.write(message))) == 4


def test_no_message_is_dropped_on_the_way_to_a_slow_reader(tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('s')}/socket"
    connection = Connection(Endpoint(address, private=True), "reader")
    listener = Listener()
    listener.bind(address)
    connection.send(messages.Ready())
    listener.wait(30)
    assert listener.receive().content == messages.Ready()
    sent = [messages.Notice(str(n) * 100) for n in range(10_000)]
    for message in sent:
        listener.send("reader", message)
    assert [connection.receive(30) for _ in sent] == sent
    connection.close()
    listener.close()
