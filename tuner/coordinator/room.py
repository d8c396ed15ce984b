"""A daemon holds its clients' inputs and code in memory, up to a limit. This module shares out that room.

A client reserves room before it sends a search, and waits while there is none. A search that outgrows its reservation
takes more if some is free. If not, it gives up all that it holds and asks again. So no search waits for more room
while it holds some, and no two can wait for each other. This does no I/O.
"""

import enum
from dataclasses import dataclass

from tunepool.protocol import limits
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.messages import ReserveRoom

# A reservation is made this much larger, for the headers of chunks and for the configs that a strategy adds later.
_MARGIN_SHARE = 1 / 64
_MARGIN_BYTES = 64 << 10


class NoRoom(Exception):
    """A client needs `size` bytes in all. That is within the limit, but other clients hold too much just now."""

    def __init__(self, size: int) -> None:
        self.size = size


class ReservationState(enum.Enum):
    """A reservation goes through these states in turn."""

    WAITING = enum.auto()
    GRANTED = enum.auto()  # its search is being sent
    USED = enum.auto()  # its search has arrived


@dataclass(eq=False)
class Reservation:
    """A Reservation is a client's request for room, which lasts until that client leaves."""

    peer: str
    request: ReserveRoom
    size: int
    asked_at: float
    state: ReservationState = ReservationState.WAITING

    @property
    def is_waiting(self) -> bool:
        return self.state is ReservationState.WAITING


class Room:
    """A Room counts the bytes that are held for each client's connection. A private pool's has no `limit`."""

    def __init__(self, limit: int | None) -> None:
        self.used = 0
        self.reservations: dict[str, Reservation] = {}  # by peer, oldest first
        self._limit = limit
        self._held: dict[str, int] = {}  # by peer: what it has reserved, or what it has sent if that is more
        self._received: dict[str, int] = {}

    def ask(self, peer: str, request: ReserveRoom, now: float) -> None:
        """Queue a request for room. Raise a ProtocolError if it could never be granted."""
        if peer in self.reservations:
            raise ProtocolError("this connection has asked for room already")
        if request.size < 0 or request.inputs < 0:
            raise ProtocolError("a reservation's size is negative")
        self._require_within_limit(request.size)
        size = request.size + request.inputs
        if self._limit is not None:
            if size > self._limit:
                size = request.size  # the store may have the answer, and then nobody asks for the inputs
            size = min(size + int(size * _MARGIN_SHARE) + _MARGIN_BYTES, self._limit)
        self.reservations[peer] = Reservation(peer, request, size, asked_at=now)

    def grant(self) -> list[Reservation]:
        """Grant the waiting reservations for which there is room now, and return them.

        One may pass an earlier one, but only within the room that the earlier one will leave. So a large search neither
        holds up the small ones, nor waits for any that came after it.
        """
        granted = []
        # This is what the reservations behind the one at hand hold.
        held_by_later = sum(self._held.get(peer, 0) for peer in self.reservations)
        # This is what may still be granted without taking room that an earlier, waiting one needs.
        room_to_pass = float("inf")
        for reservation in self.reservations.values():
            held_by_later -= self._held.get(reservation.peer, 0)
            if not reservation.is_waiting:
                continue
            if reservation.size <= room_to_pass and self._try_to_hold(reservation.peer, reservation.size):
                reservation.state = ReservationState.GRANTED
                granted.append(reservation)
                room_to_pass -= reservation.size
            elif self._limit is not None:
                room_to_pass = min(room_to_pass, self._limit - reservation.size - held_by_later)
        return granted

    def count_received(self, peer: str, size: int) -> None:
        """Count bytes that a client has sent. Raise NoRoom, or a ProtocolError if they could never fit."""
        self.hold_for(peer, size)
        self._received[peer] = self._received.get(peer, 0) + size

    def hold_for(self, peer: str, size: int) -> None:
        """Hold room for so many more bytes from a client. Raise NoRoom, or a ProtocolError if they could never fit."""
        total = self._received.get(peer, 0) + size
        self._require_within_limit(total)
        if not self._try_to_hold(peer, total):
            raise NoRoom(total)

    def release(self, peer: str) -> None:
        """Free all that a client holds, and drop its reservation."""
        self.used -= self._held.pop(peer, 0)
        self._received.pop(peer, None)
        self.reservations.pop(peer, None)

    def unused_reservations(self) -> list[Reservation]:
        """Return the reservations whose searches have not arrived, since they wait for room or are being sent."""
        return [each for each in self.reservations.values() if each.state is not ReservationState.USED]

    def _try_to_hold(self, peer: str, total: int) -> bool:
        more = total - self._held.get(peer, 0)
        if more <= 0:
            return True
        if self._limit is not None and self.used + more > self._limit:
            return False
        self._held[peer] = total
        self.used += more
        return True

    def _require_within_limit(self, size: int) -> None:
        if self._limit is not None and size > self._limit:
            raise ProtocolError(
                f"a search with {limits.format_bytes(size)} of inputs and code is over its limit of "
                f"{limits.format_bytes(self._limit)} (--max-queued-mib). An `args` function makes inputs in the "
                "worker, and sends none"
            )
