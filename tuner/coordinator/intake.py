"""This module takes a client's search from its request for room to the scheduler, and ends it early if need be."""

import logging
import time
from dataclasses import replace

from msgspec import structs

from tunepool.coordinator import log
from tunepool.coordinator.admission import AdmissionQueue, PendingSearch
from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.listener import Listener
from tunepool.coordinator.room import Reservation, ReservationState, Room
from tunepool.coordinator.scheduler import Scheduler
from tunepool.coordinator.waiting import queued_searches
from tunepool.protocol import messages as m
from tunepool.protocol.types import Status

logger = logging.getLogger(__name__)


class Intake:
    """An Intake knows where each search is: waiting for `room`, in the `admission` queue, or with the scheduler.

    A private pool's intake has no `config`, and its clients reserve no room.
    """

    def __init__(self, listener: Listener, scheduler: Scheduler, config: DaemonConfig | None) -> None:
        self.room = Room(config.queued_bytes if config else None)
        self.admission = AdmissionQueue(config)
        self._listener = listener
        self._scheduler = scheduler
        self._config = config
        self._reported_places: dict[str, m.Queued] = {}  # by search

    def reserve(self, peer: str, request: m.ReserveRoom) -> None:
        """Queue a request for room, and drop the search that it replaces."""
        request = structs.replace(request, client=self._client_name(peer, request.client))
        for earlier in list(self.room.reservations.values()):
            if (earlier.request.search, earlier.request.client) == (request.replaces, request.client):
                self._listener.ignore(earlier.peer)
                self.remove(earlier.peer)
                self._scheduler.on_peer_lost(earlier.peer, "its client has connected again")
        self.room.ask(peer, request, time.monotonic())

    def share_room(self) -> None:
        """Let in the searches for which there is room now, and keep the artifacts of sweeps that are still to come."""
        for reservation in self.room.grant():
            self._listener.send(reservation.peer, m.RoomReserved())
        self._scheduler.expect_sweeps({each.request.sweep for each in self.room.reservations.values()})

    def open(self, peer: str, request: m.OpenSearch) -> None:
        """Queue a new search, under its client's full name and with no more time than this daemon gives."""
        environment = replace(request.environment, client=self._client_name(peer, request.environment.client))
        allowed = structs.replace(request, environment=environment)
        if self._config is not None:
            allowed = structs.replace(
                allowed,
                timeout=min(request.timeout, self._config.max_timeout),
                compile_timeout=min(request.compile_timeout, self._config.max_compile_timeout),
            )
        pending = self.admission.add(peer, allowed, time.monotonic())
        timeouts = [
            (Status.TIMEOUT, "launch", request.timeout, allowed.timeout),
            (Status.COMPILE_TIMEOUT, "compile", request.compile_timeout, allowed.compile_timeout),
        ]
        for status, work, wanted, given in timeouts:
            if given < wanted:
                pending.warnings[status] = (
                    f"the daemon gives a {work} {given:g} s (--max-timeout), and not {wanted:g} s"
                )
        if peer in self.room.reservations:
            self.room.reservations[peer].state = ReservationState.USED

    def report_places(self) -> None:
        """Tell each client whose search waits for others of its place, if that has changed."""
        places = queued_searches(self.room, self.admission, self._scheduler, time.monotonic())
        peers = {each.request.search: each.peer for each in self.room.reservations.values()}
        peers |= {search: pending.peer for search, pending in self.admission.searches.items()}
        for search, peer in peers.items():
            before = self._reported_places.get(search)
            place = places.get(search)
            if place is not None and place != before:
                self._listener.send(peer, place)
            elif place is None and before is not None:
                self._listener.send(peer, structs.replace(before, ahead=0))
        self._reported_places = places

    def end_early(self, ending: m.SearchCancelled | m.StartOver) -> bool:
        """End a search with this message, however far it has come. Return whether it was open."""
        if ending.search in self._scheduler.searches:
            self._scheduler.end(ending)
            return True
        pending = self.admission.searches.get(ending.search)
        if pending is not None and pending.admitted_at is None:
            self._drop_pending(pending, ending)
            self._listener.send(pending.peer, ending)
            return True
        for reservation in self.room.unused_reservations():
            if reservation.request.search == ending.search:
                self._drop_reservation(reservation, ending)
                self._listener.ignore(reservation.peer)
                self._listener.send(reservation.peer, ending)
                return True
        return False

    def start_over(self, client: str, size: int) -> None:
        """Free all that is held for a client that has outgrown its room, and have it ask for enough."""
        searches = [pending.request.search for pending in self.admission.searches_of(client)]
        if not searches and client in self.room.reservations:
            searches = [self.room.reservations[client].request.search]
        were_open = [self.end_early(m.StartOver(search, size)) for search in searches]
        if not any(were_open):
            self._listener.send(client, m.StartOver("", size))
        self._listener.ignore(client)
        self.room.release(client)

    def remove(self, peer: str) -> None:
        """Forget a client that has left, with all that waits for it. The scheduler has to be told too."""
        for pending in self.admission.searches_of(peer):
            self._drop_pending(pending, ending=None)
        reservation = self.room.reservations.get(peer)
        if reservation is not None and reservation.state is not ReservationState.USED:
            self._drop_reservation(reservation, ending=None)
        self.room.release(peer)

    def _client_name(self, peer: str, own_name: str) -> str:
        """Return the name that a client has given itself, after that of its key, which it cannot choose."""
        key_name = self._listener.key_name(peer)
        return f"{key_name}@{own_name}" if key_name else own_name

    def _drop_pending(self, pending: PendingSearch, ending: m.Ending | None) -> None:
        """Take a search out of the admission queue. The scheduler logs the end of one that it has been given."""
        request = pending.request
        self.admission.remove(request.search, completed=False)
        if pending.admitted_at is None:
            seconds = time.monotonic() - pending.opened_at
            line = log.search_ended(request.search, request.problem, request.environment.client, ending, seconds)
            logger.info("%s", line)

    def _drop_reservation(self, reservation: Reservation, ending: m.Ending | None) -> None:
        """Free the room of a search that has not arrived."""
        request = reservation.request
        self.room.release(reservation.peer)
        seconds = time.monotonic() - reservation.asked_at
        logger.info("%s", log.search_ended(request.search, request.problem, request.client, ending, seconds))
