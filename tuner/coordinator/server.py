"""The socket loop around the coordinator's logic."""

import gc
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunepool.coordinator import census
from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.effects import Effect, HangUp, Log, Remember, Send
from tunepool.coordinator.listener import Arrival, Listener
from tunepool.coordinator.lobby import FromClient, Lobby, Ticket
from tunepool.coordinator.machine import Coordinator
from tunepool.protocol import messages as m
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.status import About, PoolStatus
from tunepool.protocol.types import Blob, PoolKind
from tunepool.runtime.host.processes import POLL_SECONDS, Lifetime
from tunepool.store import sync
from tunepool.store.errors import StoreError
from tunepool.store.journal import line_of
from tunepool.store.records import StoredResults
from tunepool.store.writer import AsyncWriter

logger = logging.getLogger(__name__)
_READ_AT_ONCE = 512  # so that a flood of jobs keeps no device waiting
_ROUND_SECONDS = 0.5
_YOUNG_OBJECTS = 50_000  # between collections: the logic makes many objects, and no cycles
_QUEUED = (m.OpenSearch, m.AddJobs, m.RegionContents)
_WAITING = "waiting for another client's search of the same key"
_DRAINING = "the coordinator is shutting down; waiting for the next one"


class Server:
    def __init__(
        self, listener: Listener, store: AsyncWriter, terms: DaemonConfig | None = None, addresses: Sequence[str] = ()
    ) -> None:
        self._listener, self._store, self._terms, self._addresses = listener, store, terms, tuple(addresses)
        self._coordinator = Coordinator(terms)
        self._lobby = Lobby(terms)
        self._started_at = self._woke_at = time.monotonic()
        self._drained_by: float | None = None

    def serve(self, lifetime: Lifetime, chores: Sequence[Callable[[], None]] = ()) -> None:
        """Serve until the lifetime is over, and do the chores twice a second."""
        gc.set_threshold(_YOUNG_OBJECTS)
        round_at, busy = 0.0, False
        try:
            while not self._is_over(lifetime):
                busy = self.turn(0 if busy else POLL_SECONDS)
                if time.monotonic() - round_at > _ROUND_SECONDS:
                    round_at = time.monotonic()
                    if self._terms is not None:
                        self._drop_the_departed()
                    for chore in chores:
                        chore()
            self._perform(self._coordinator.shut_down())
        finally:
            for complaint in self._store.flush():
                logger.error("%s", complaint)

    def turn(self, timeout: float) -> bool:
        """Read, decide and act, once. Return whether there is more to do at once."""
        deadline = self._coordinator.next_deadline
        self._listener.wait(timeout if deadline is None else min(timeout, max(0, deadline - time.monotonic())))
        before, self._woke_at = self._woke_at, time.monotonic()
        if (pause := self._woke_at - before - timeout - POLL_SECONDS) > 0:
            self._coordinator.roster.note_pause(pause, self._woke_at)
        # Nobody is judged on a time of which anything is unread: that delay is this loop's own.
        read_up_to: float | None = self._woke_at
        for _ in range(_READ_AT_ONCE):
            if (arrival := self._listener.receive()) is None:
                break
            self._take(arrival)
        else:
            read_up_to = None
        self._perform(self._coordinator.step(time.monotonic(), read_up_to))
        if self._coordinator.idle and not self._lobby.tickets:
            self._store.drop_handover()
        admitted = [] if self._drained_by is not None else list(self._lobby.admissible())
        for ticket in admitted:
            self._admit(ticket)
        return bool(admitted) or read_up_to is None

    def status(self) -> PoolStatus:
        now, terms = time.monotonic(), self._terms or DaemonConfig()
        about = About(terms.versions, self._addresses, now - self._started_at, self._drained_by is not None)
        return census.status_of(self._coordinator, self._lobby, about, now)

    def _is_over(self, lifetime: Lifetime) -> bool:
        if self._terms is None or not lifetime.over:
            return lifetime.over
        if self._drained_by is None:
            logger.info("draining for up to %g s; another signal ends it now", self._terms.drain_seconds)
            self._drained_by = time.monotonic() + self._terms.drain_seconds
        return lifetime.urgent or self._coordinator.idle or time.monotonic() > self._drained_by

    def _take(self, arrival: Arrival) -> None:
        peer, content = arrival.peer, arrival.content
        try:
            if isinstance(content, ProtocolError):
                raise content
            if not self._coordinator.employs(peer):
                self._lobby.charge(peer, arrival.size if content is None or isinstance(content, _QUEUED) else 0)
                self._from_client(peer, content)
            elif content is not None:
                self._coordinator.handle(peer, content, time.monotonic())
        except ProtocolError as error:
            self._refuse(peer, str(error))

    def _from_client(self, peer: str, message: m.Message | None) -> None:
        if isinstance(message, m.OpenSearch):
            waits = self._lobby.enter(peer, message, time.monotonic())
            if self._terms is not None and (waits or self._drained_by is not None):
                self._listener.send(peer, m.Notice(_WAITING if self._drained_by is None else _DRAINING))
        elif isinstance(message, FromClient):
            if self._lobby.passes(peer, message):
                self._coordinator.handle(peer, message, time.monotonic())
        elif isinstance(message, m.AskStatus):
            self._listener.send(peer, m.StatusReport(self.status()))
        elif isinstance(message, m.Forget):
            try:
                self._store.forget(message.problems, message.trial)
            except StoreError as error:
                raise ProtocolError(str(error)) from error
            self._listener.send(peer, m.Forgotten())
        elif message is not None:  # a goodbye, a node that joins, or the late word of one that has been buried
            self._lobby.leave(peer)
            self._coordinator.handle(peer, message, time.monotonic())

    def _admit(self, ticket: Ticket) -> None:
        if ticket.request.search not in self._lobby.tickets:
            return  # its client has just been refused for another
        request, stored = ticket.request, StoredResults()
        ticket.admitted_on = time.time()
        if request.stored:
            stored = self._store.load(request.problem.id, ticket.since)
        if (companion := self._lobby.companion(ticket)) is not None:  # what that one has in flight is no suspect
            stored = replace(stored, in_flight=companion.suspects)
        ticket.suspects = stored.in_flight
        if request.resumes is not None:
            stored |= self._store.recall_handover(request.problem.id, request.resumes)
        if request.known is not None:
            try:
                stored, news = sync.merged(request.problem, stored, request.known.data)
            except ProtocolError as error:
                self._refuse(ticket.client, str(error))
                return
            self._listener.send(ticket.client, m.StoreUpdates(request.search, Blob(news)))
        self._coordinator.open(ticket.client, request, stored)
        for message in ticket.held:
            self._coordinator.handle(ticket.client, message, time.monotonic())
        ticket.held.clear()

    def _refuse(self, peer: str, reason: str) -> None:
        logger.warning("refused %a: %.1000a", peer, reason)  # both may hold a peer's own text
        self._coordinator.roster.tally.refusals += 1
        self._listener.refuse(peer, reason)
        self._lose(peer, f"it was refused: {reason}")

    def _drop_the_departed(self) -> None:
        for peer in self._listener.peers:
            if not self._coordinator.is_worker(peer) and not self._listener.is_connected(peer):
                self._listener.hang_up(peer)
                self._lose(peer, "its connection has ended")

    def _lose(self, peer: str, reason: str) -> None:
        self._lobby.leave(peer)
        self._coordinator.lose(peer, reason)

    def _perform(self, effects: list[Effect]) -> None:
        self._remember([effect for effect in effects if isinstance(effect, Remember)])
        for effect in effects:
            if isinstance(effect, Send):
                self._send(effect.peer, effect.message)
            elif isinstance(effect, HangUp):
                self._listener.hang_up(effect.peer)
            elif isinstance(effect, Log):
                logger.info("%s", effect.text)

    def _remember(self, effects: list[Remember]) -> None:
        lines = {each: line_of(each.change) for each in effects}
        if stored := [each for each in effects if each.stored]:
            self._store.save([each.change for each in stored], b"".join(lines[each] for each in stored))
        if any(each.synced for each in stored):
            self._store.sync()
        if lines:
            self._store.note(b"".join(lines.values()))
        news: defaultdict[Ticket, list[bytes]] = defaultdict(list)
        for each, line in lines.items():
            if (ticket := self._lobby.tickets.get(each.search)) is None or ticket.request.pool is PoolKind.PRIVATE:
                continue
            # A search that will not read the store has only its client to remember its suspects.
            if isinstance(each.change, sync.RESULTS) or not each.stored or ticket.request.since > 0:
                news[ticket].append(line)
        for ticket, its_lines in news.items():
            self._listener.send(ticket.client, m.StoreUpdates(ticket.request.search, Blob(b"".join(its_lines))))

    def _send(self, peer: str, message: m.Message) -> None:
        if isinstance(message, m.SearchDone | m.SearchFailed):
            self._lobby.end(message.search, concluded=isinstance(message, m.SearchDone))
            for complaint in self._store.flush():  # a result that is reported is stored
                if self._terms is not None:
                    logger.error("%s", complaint)
                self._listener.send(peer, m.Notice(complaint, is_error=True))
        elif isinstance(message, m.ContentsWanted) and (ticket := self._lobby.tickets.get(message.search)):
            try:  # before the client has sent them all in vain
                self._lobby.require_room(sum(region.size for region in ticket.request.regions))
            except ProtocolError as error:
                self._refuse(peer, str(error))
        self._listener.send(peer, message)
