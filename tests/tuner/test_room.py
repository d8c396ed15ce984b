"""How a daemon shares the room for its clients' inputs."""

import itertools
import random

import pytest

from simulation import PROBLEM
from tunepool.coordinator.room import NoRoom, Room
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.messages import ReserveRoom

MIB = 1 << 20


def ask(room, peer, size, inputs=0):
    """Ask for room, and return the peers that are granted theirs then."""
    room.ask(peer, ReserveRoom(peer, PROBLEM, "client", "", size, inputs), now=0)
    return granted(room)


def granted(room):
    return [reservation.peer for reservation in room.grant()]


@pytest.mark.parametrize("seed", range(100))
def test_every_search_that_fits_alone_is_served_and_the_limit_is_never_passed(seed):
    rng = random.Random(seed)
    room = Room(20 * MIB)
    needs = {f"search {n}": rng.randint(1, 20 * MIB) for n in range(12)}
    not_asked = {peer: rng.choice([size, rng.randint(0, size)]) for peer, size in needs.items()}  # some guess too low
    sent = {}  # by the peers that have been granted room
    for _ in range(10_000):
        if not needs:
            break
        peer = rng.choice([*not_asked, *sent])  # if there is none, all wait for each other
        if peer in not_asked:
            sent |= dict.fromkeys(ask(room, peer, not_asked.pop(peer)), 0)
        elif sent[peer] == needs[peer]:
            room.release(peer)
            del sent[peer], needs[peer]
        else:
            chunk = min(needs[peer] - sent[peer], 4 * MIB)
            try:
                room.count_received(peer, chunk)
                sent[peer] += chunk
            except NoRoom as error:
                room.release(peer)
                del sent[peer]
                not_asked[peer] = error.size
        sent |= dict.fromkeys(granted(room), 0)
        assert sum(sent.values()) <= room.used <= 20 * MIB
    assert (needs, room.used) == ({}, 0)


def test_small_searches_pass_a_large_one_but_never_delay_it():
    room = Room(20 * MIB)
    assert ask(room, "first", 10 * MIB) == ["first"]
    assert ask(room, "large", 14 * MIB) == []
    small = (f"small {n}" for n in itertools.count())
    assert [len(ask(room, next(small), 2 * MIB)) for _ in range(4)] == [1, 1, 0, 0]
    room.release("small 0")
    assert granted(room) == ["small 2"]
    room.release("first")
    assert granted(room) == ["large"]


def test_inputs_over_the_limit_are_refused_only_once_a_worker_needs_them():
    room = Room(20 * MIB)
    assert ask(room, "stored", MIB, inputs=30 * MIB) == ["stored"]
    with pytest.raises(ProtocolError, match=r"30.0 MiB of inputs and code is over its limit of 20.0 MiB"):
        room.hold_for("stored", 30 * MIB)
