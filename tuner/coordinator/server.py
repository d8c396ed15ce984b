"""The socket loop around the coordinator's logic."""

import logging
import time
from pathlib import Path

from tunepool.coordinator.effects import Effect, HangUp, Send
from tunepool.coordinator.machine import Coordinator
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.lifetime import POLL_SECONDS, Lifetime
from tunepool.protocol.messages import Notice, OpenSearch, SearchDone, SearchFailed
from tunepool.protocol.transport import Listener
from tunepool.store.keeper import Keeper
from tunepool.store.records import Recollection

logger = logging.getLogger(__name__)


class Server:
    def __init__(self, address: str, home: Path) -> None:
        self._listener = Listener(address)
        self._store = Keeper(home)
        self._coordinator = Coordinator()

    def serve(self, lifetime: Lifetime) -> None:
        while not lifetime.over:
            deadline = self._coordinator.next_deadline
            timeout = POLL_SECONDS if deadline is None else min(POLL_SECONDS, max(0, deadline - time.monotonic()))
            # All that has arrived is read first, so that no worker is overdue for this loop's own delay.
            while self._receive(timeout):
                timeout = 0
            for effect in self._coordinator.step(time.monotonic()):
                self._perform(effect)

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
        if not isinstance(message, OpenSearch):
            self._coordinator.handle(peer, message, time.monotonic())
        elif message.problem is None or message.force:
            self._coordinator.open(peer, message, Recollection())
        else:
            self._coordinator.open(peer, message, self._store.recall(message.problem.id))
        return True

    def _perform(self, effect: Effect) -> None:
        if isinstance(effect, Send):
            if isinstance(effect.message, SearchDone | SearchFailed):  # a result that is reported is stored
                for complaint in self._store.flush():
                    self._listener.send(effect.peer, Notice(complaint))
            self._listener.send(effect.peer, effect.message)
        elif isinstance(effect, HangUp):
            self._listener.hang_up(effect.peer)
        else:
            self._store.save(effect)
