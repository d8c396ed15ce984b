"""The server is the coordinator's loop. It reads the sockets, feeds the scheduler, and carries out its effects."""

import gc
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunepool.coordinator import log
from tunepool.coordinator.admission import PendingSearch
from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.effects import Disconnect, Effect, Log, Persist, Send
from tunepool.coordinator.intake import Intake
from tunepool.coordinator.listener import Arrival, Listener
from tunepool.coordinator.room import NoRoom
from tunepool.coordinator.scheduler import Scheduler, SearchMessage
from tunepool.coordinator.status import pool_status
from tunepool.protocol import messages as m
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.status import CoordinatorInfo, PoolStatus
from tunepool.protocol.types import Blob, PoolKind
from tunepool.runtime.host.processes import POLL_SECONDS, Lifetime
from tunepool.store import sync
from tunepool.store.errors import StoreError
from tunepool.store.journal import line_of
from tunepool.store.records import StoredResults
from tunepool.store.writer import AsyncWriter

logger = logging.getLogger(__name__)
_MESSAGES_PER_STEP = 512  # so that a flood of jobs keeps no device waiting
_PERIODIC_SECONDS = 0.5
_GC_THRESHOLD = 50_000  # new objects between collections, since the scheduler makes many objects and no cycles
_KEPT_IN_MEMORY = (m.OpenSearch, m.AddJobs, m.RegionContents)  # these count towards a daemon's limit on queued bytes
# A connection is logged with its purpose, which its first message shows. The connections of workers are not logged.
_PURPOSES = {
    m.ReserveRoom: "to search",
    m.OpenSearch: "to search",
    m.AskStatus: "for the status",
    m.CancelSearch: "to cancel a search",
    m.Forget: "to clear results",
    m.NodeJoined: "as a node",
}
_DRAINING = "the coordinator is shutting down; waiting for the next one"


class Server:
    """A Server connects a Scheduler and an Intake to the sockets, the store and the clock.

    A private pool's server has no `config`. `addresses` are only shown in the status.
    """

    def __init__(
        self, listener: Listener, store: AsyncWriter, config: DaemonConfig | None = None, addresses: Sequence[str] = ()
    ) -> None:
        self._listener = listener
        self._store = store
        self._config = config
        self._addresses = tuple(addresses)
        self._scheduler = Scheduler(config)
        self._intake = Intake(listener, self._scheduler, config)
        self._admission = self._intake.admission
        self._logged_peers: set[str] = set()
        self._started_at = time.monotonic()
        self._woke_at = self._started_at
        self._drain_deadline: float | None = None  # set once a daemon has been told to shut down

    @property
    def _is_draining(self) -> bool:
        return self._drain_deadline is not None

    def serve(self, lifetime: Lifetime, periodic: Sequence[Callable[[], None]] = ()) -> None:
        """Serve until the lifetime is over, and call each `periodic` task twice a second."""
        gc.set_threshold(_GC_THRESHOLD)
        periodic_at = 0.0
        busy = False
        try:
            while not self._should_stop(lifetime):
                busy = self.run_once(0 if busy else POLL_SECONDS)
                if time.monotonic() - periodic_at > _PERIODIC_SECONDS:
                    periodic_at = time.monotonic()
                    self.check_peers()
                    for task in periodic:
                        task()
            self._perform(self._scheduler.shut_down())
        finally:
            for error in self._store.flush():
                logger.error("%s", error)

    def run_once(self, timeout: float) -> bool:
        """Wait for at most `timeout` seconds, and then read, decide and act. Return whether more is waiting."""
        self._wait(timeout)
        read_all = self._read_messages()
        # No deadline is judged while anything is unread, since that delay is this loop's own.
        read_up_to = self._woke_at if read_all else None
        self._intake.share_room()
        self._perform(self._scheduler.step(time.monotonic(), read_up_to))
        if self._scheduler.is_idle and not self._admission.searches:
            self._store.drop_handover()
        admitted = [] if self._is_draining else list(self._admission.admissible())
        for pending in admitted:
            self._admit(pending)
        return bool(admitted) or not read_all

    def check_peers(self) -> None:
        """Drop the peers that are gone or whose keys are, and tell the clients that wait of their places."""
        self._drop_disconnected_peers()
        if self._config is not None:
            self._refuse_removed_keys()
            self._intake.report_places()
            self._logged_peers.intersection_update(self._listener.peers)

    def status(self) -> PoolStatus:
        """Return what `tunepool status` shows."""
        now = time.monotonic()
        config = self._config or DaemonConfig()
        about = CoordinatorInfo(config.versions, self._addresses, now - self._started_at, self._is_draining)
        return pool_status(self._intake.room, self._admission, self._scheduler, about, now)

    def _should_stop(self, lifetime: Lifetime) -> bool:
        """Return whether to stop serving. A daemon first drains: it admits no search, and finishes those it has."""
        if not lifetime.over:
            return False
        if self._config is None:
            return True
        if self._drain_deadline is None:
            logger.info("draining for up to %g s; another signal ends it now", self._config.drain_seconds)
            self._drain_deadline = time.monotonic() + self._config.drain_seconds
        return lifetime.urgent or self._scheduler.is_idle or time.monotonic() > self._drain_deadline

    def _wait(self, timeout: float) -> None:
        """Wait for a message, the next deadline or the timeout, and notice if this process has stood still."""
        seconds = timeout
        deadline = self._scheduler.next_deadline
        if deadline is not None:
            seconds = min(timeout, max(0, deadline - time.monotonic()))
        self._listener.wait(seconds)
        now = time.monotonic()
        pause = now - self._woke_at - timeout - POLL_SECONDS
        self._woke_at = now
        if pause > 0:
            self._scheduler.registry.note_pause(pause, now)

    # Messages

    def _read_messages(self) -> bool:
        """Handle the messages that have arrived, up to a limit. Return whether none is left."""
        for _ in range(_MESSAGES_PER_STEP):
            arrival = self._listener.receive()
            if arrival is None:
                return True
            try:
                self._route(arrival)
            except ProtocolError as error:
                self._refuse(arrival.peer, str(error))
            except NoRoom as error:
                self._intake.start_over(arrival.peer, error.size)
        return False

    def _route(self, arrival: Arrival) -> None:
        peer, content, size = arrival
        if isinstance(content, ProtocolError):
            raise content
        if self._scheduler.is_worker_or_node(peer):
            if content is not None:
                self._scheduler.handle(peer, content, time.monotonic())
            return
        if size and (content is None or isinstance(content, _KEPT_IN_MEMORY)):
            self._intake.room.count_received(peer, size)
        if content is not None:
            self._log_connection(peer, content)
            self._from_client(peer, content)

    def _log_connection(self, peer: str, message: m.Message) -> None:
        if self._config is not None and type(message) in _PURPOSES and peer not in self._logged_peers:
            self._logged_peers.add(peer)
            logger.info("%s has connected %s", log.escaped(self._listener.describe(peer)), _PURPOSES[type(message)])

    def _from_client(self, peer: str, message: m.Message) -> None:
        if isinstance(message, m.ReserveRoom):
            self._intake.reserve(peer, message)
        elif isinstance(message, m.OpenSearch):
            self._intake.open(peer, message)
            if self._is_draining:
                self._listener.send(peer, m.Notice(_DRAINING))
        elif isinstance(message, m.CancelSearch):
            was_open = self._intake.end_early(m.SearchCancelled(message.search, by=self._listener.describe(peer)))
            self._listener.send(peer, m.CancelAnswer(was_open))
        elif isinstance(message, SearchMessage):
            if self._admission.accept(peer, message):
                self._scheduler.handle(peer, message, time.monotonic())
        elif isinstance(message, m.AskStatus):
            hosts = tuple(node.host for node in self._scheduler.registry.nodes.values())
            self._listener.send(peer, m.StatusReport(self.status(), hosts))
        elif isinstance(message, m.Forget):
            try:
                self._store.forget(message.problems, message.trial)
            except StoreError as error:
                raise ProtocolError(str(error)) from error
            self._listener.send(peer, m.Forgotten())
        else:  # a goodbye, a node that joins, or a late message from a worker or node that has been removed
            self._intake.remove(peer)
            self._scheduler.handle(peer, message, time.monotonic())

    def _admit(self, pending: PendingSearch) -> None:
        """Hand a search to the scheduler, with what is stored about it and what its client has sent meanwhile."""
        request = pending.request
        if request.search not in self._admission.searches:
            return  # its client has just been refused for another search
        pending.admitted_at = time.time()
        stored = self._load_stored(pending)
        if request.known is not None:
            try:
                stored, updates = sync.merged(request.problem, stored, request.known.data)
            except ProtocolError as error:
                self._refuse(pending.peer, str(error))
                return
            self._listener.send(pending.peer, m.StoreUpdates(request.search, Blob(updates)))
        self._scheduler.open(pending.peer, request, stored)
        for message in pending.backlog:
            self._scheduler.handle(pending.peer, message, time.monotonic())
        pending.backlog.clear()

    def _load_stored(self, pending: PendingSearch) -> StoredResults:
        """Return what the store holds for a search, with what a coordinator that died has handed over."""
        request = pending.request
        stored = self._store.load(request.problem.id, pending.since) if request.stored else StoredResults()
        other = self._admission.running_beside(pending)
        if other is not None:  # what that one has in flight right now is no suspect
            stored = replace(stored, in_flight=other.in_flight)
        pending.in_flight = stored.in_flight
        if request.resumes is not None:
            stored |= self._store.load_handover(request.problem.id, request.resumes)
        return stored

    # Peers that are lost

    def _refuse_removed_keys(self) -> None:
        peers = self._listener.check_keys()
        # A node goes before its workers, so that their work counts as lost with it and no config is suspected.
        for peer in sorted(peers, key=self._scheduler.is_worker):
            self._refuse(peer, f"the key {self._listener.key_name(peer)} has been removed from its --allow folder")

    def _refuse(self, peer: str, reason: str) -> None:
        logger.warning("refused %s: %s", log.escaped(self._listener.describe(peer)), log.escaped(reason))
        self._scheduler.registry.counters.refusals += 1
        self._listener.refuse(peer, reason)
        self._on_peer_lost(peer, f"it was refused: {reason}")

    def _drop_disconnected_peers(self) -> None:
        """Give up on the clients and nodes whose connections have ended. A worker's end is reported by its node."""
        others = [peer for peer in self._listener.peers if not self._scheduler.is_worker(peer)]
        gone = [peer for peer in others if not self._listener.is_connected(peer)]
        if self._config is None and not all(map(self._listener.is_connected, self._scheduler.registry.nodes)):
            return  # a private pool is replaced as a whole, and the jobs in flight must become suspects
        for peer in gone:
            self._listener.disconnect(peer)
            self._on_peer_lost(peer, "its connection has ended")

    def _on_peer_lost(self, peer: str, reason: str) -> None:
        self._intake.remove(peer)
        self._scheduler.on_peer_lost(peer, reason)

    # Effects

    def _perform(self, effects: list[Effect]) -> None:
        """Carry out the effects of one step, and write all its changes before sending any of its messages."""
        lines = {effect: line_of(effect.change) for effect in effects if isinstance(effect, Persist)}
        if lines:
            self._write(lines)
            self._send_store_updates(lines)
        for effect in effects:
            if isinstance(effect, Send):
                self._send(effect.peer, effect.message)
            elif isinstance(effect, Disconnect):
                self._listener.disconnect(effect.peer)
            elif isinstance(effect, Log):
                logger.info("%s", effect.text)

    def _write(self, lines: dict[Persist, bytes]) -> None:
        """Write changes, given with their journal lines, to the store and to the journal for a successor."""
        stored = [effect for effect in lines if effect.stored]
        if stored:
            self._store.save([effect.change for effect in stored], b"".join(lines[effect] for effect in stored))
        if any(effect.synced for effect in stored):
            self._store.sync()
        self._store.append_handover(b"".join(lines.values()))

    def _send_store_updates(self, lines: dict[Persist, bytes]) -> None:
        """Send each client of a daemon the changes that its own store needs."""
        updates: defaultdict[PendingSearch, list[bytes]] = defaultdict(list)
        for effect, line in lines.items():
            pending = self._admission.searches.get(effect.search)
            if pending is None or pending.request.pool is PoolKind.PRIVATE:
                continue
            # If a search will not read the store when it resumes, only its client can remember what was in flight.
            ignores_store = not effect.stored or pending.request.since > 0
            if ignores_store or isinstance(effect.change, sync.RESULTS):
                updates[pending].append(line)
        for pending, its_lines in updates.items():
            self._listener.send(pending.peer, m.StoreUpdates(pending.request.search, Blob(b"".join(its_lines))))

    def _send(self, peer: str, message: m.Message) -> None:
        if isinstance(message, m.Ending):
            self._admission.remove(message.search, completed=isinstance(message, m.SearchDone))
            self._flush_store(peer)
        elif isinstance(message, m.ContentsWanted) and not self._make_room_for_inputs(peer, message.search):
            return
        elif isinstance(message, m.TrialDone) and message.search in self._admission.searches:
            warning = self._admission.searches[message.search].warnings.pop(message.outcome.status, None)
            if warning is not None:
                self._listener.send(peer, m.Notice(warning, once=True))
        self._listener.send(peer, message)

    def _flush_store(self, client: str) -> None:
        """Wait for the store, so that a result that is reported is also stored. Tell the client of any error."""
        for error in self._store.flush():
            if self._config is not None:
                logger.error("%s", error)
            self._listener.send(client, m.Notice(error, is_error=True))

    def _make_room_for_inputs(self, client: str, search: str) -> bool:
        """Hold room for a search's inputs before its client sends them, and return True. Otherwise end the search."""
        pending = self._admission.searches.get(search)
        if pending is None:
            return False
        try:
            self._intake.room.hold_for(client, sum(region.size for region in pending.request.regions))
        except ProtocolError as error:
            self._refuse(client, str(error))
        except NoRoom as error:
            self._intake.start_over(client, error.size)
        else:
            return True
        return False
