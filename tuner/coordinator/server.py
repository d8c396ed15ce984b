"""The socket loop around the coordinator's logic."""

import logging
import time
from pathlib import Path

from tunepool.coordinator.effects import Effect, HangUp, Remember, Send
from tunepool.coordinator.machine import Coordinator
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.lifetime import POLL_SECONDS, Lifetime
from tunepool.protocol.messages import Notice, OpenSearch, SearchDone, SearchFailed
from tunepool.protocol.transport import Listener
from tunepool.store.keeper import Keeper
from tunepool.store.records import Recollection

logger = logging.getLogger(__name__)


class Server:
    def __init__(self, address: str, home: Path, handover: Path) -> None:
        self._listener = Listener(address)
        self._store = Keeper(home, handover)
        self._coordinator = Coordinator()

    def serve(self, lifetime: Lifetime) -> None:
        while not lifetime.over:
            deadline = self._coordinator.next_deadline
            timeout = POLL_SECONDS if deadline is None else min(POLL_SECONDS, max(0, deadline - time.monotonic()))
            # All that has arrived is read first, so that no worker is overdue for this loop's own delay.
            while self._receive(timeout):
                timeout = 0
            self._perform(self._coordinator.step(time.monotonic()))
            if self._coordinator.idle:
                self._store.drop_handover()
        self._perform(self._coordinator.shut_down())

    def close(self) -> None:
        for complaint in self._store.flush():
            logger.error(complaint)
        self._listener.close()

    def _receive(self, timeout: float) -> bool:
        try:
            received = self._listener.receive(timeout)
        except ProtocolError as error:
            logger.error("dropped a message: %s", error)
            return True
        if received is None:
            return False
        peer, message = received
        if isinstance(message, OpenSearch):
            self._coordinator.open(peer, message, self._recall(message))
        else:
            self._coordinator.handle(peer, message, time.monotonic())
        return True

    def _recall(self, request: OpenSearch) -> Recollection:
        problem = request.problem.id
        stored = self._store.recall(problem, request.since) if request.stored else Recollection()
        return stored if request.resumes is None else stored | self._store.recall_handover(problem, request.resumes)

    def _perform(self, effects: list[Effect]) -> None:
        remembered = [effect for effect in effects if isinstance(effect, Remember)]
        for each in remembered:
            self._store.save(each.change, stored=each.stored)
        if any(each.stored and each.synced for each in remembered):
            self._store.sync()
        for effect in effects:
            if isinstance(effect, Send):
                self._send(effect)
            elif isinstance(effect, HangUp):
                self._listener.hang_up(effect.peer)

    def _send(self, effect: Send) -> None:
        if isinstance(effect.message, SearchDone | SearchFailed):  # a result that is reported is stored
            for complaint in self._store.flush():
                self._listener.send(effect.peer, Notice(complaint, is_error=True))
        self._listener.send(effect.peer, effect.message)
