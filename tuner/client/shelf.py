"""One problem's place in the store, as a client uses it. Trouble there is logged, and never fails a search."""

import functools
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tunepool.client.progress import logger
from tunepool.protocol.digest import digest
from tunepool.protocol.jobs import Device, Problem
from tunepool.protocol.versions import own_versions
from tunepool.store import winners
from tunepool.store.errors import StoreError, UnknownFormat
from tunepool.store.home import Home
from tunepool.store.locks import during_turn
from tunepool.store.manifest import Files
from tunepool.store.records import Change, Recollection


def problem_on(device: Device, identity: str | None, name: str, key: str, origin: str) -> Problem:
    """`identity` is that of all but the config and the device. Without one the problem is like no other."""
    identity = uuid.uuid4().hex if identity is None else identity
    problem_id = digest(identity, device.model, device.timing_method)
    return Problem(problem_id, name, key, device.model, origin, own_versions().triton)


class Shelf:
    def __init__(self, home: Path, problem: Problem, in_use: bool = True, title: str | None = None) -> None:
        self.home, self.problem = home, problem
        self.title = title or problem.name  # for messages
        self.in_use = in_use  # False: nothing is read or written
        self._home = Home(home, self.complain)
        self._winners = winners.Winners(home, problem.id)
        self._complaints: set[str] = set()

    def complain(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            logger.error("%s: %s", self.title, text)

    def recall(self, since: float) -> Recollection:
        """Call it first: it finds out whether the store is one to leave alone."""
        with self._trouble_logged():
            if self.in_use:
                return self._home.recall(self.problem.id, since)
        return Recollection()

    def save(self, *changes: Change) -> bool:
        """Return whether that was done."""
        with self._trouble_logged():
            if self.in_use and changes:
                self._home.apply(changes)
                return True
        return False

    def published(self) -> dict[str, winners.Winner]:
        with self._trouble_logged():
            if self.in_use:
                return self._winners.intact(self.complain)
        return {}

    def note_use(self) -> None:
        if self.in_use:
            self._winners.note_use()

    def publish(self, trial: str, files: Files) -> None:
        """Only during this process's turn."""
        with self._trouble_logged():
            if self.in_use:
                self._winners.publish(trial, files)
                self._winners.prune(keep={trial, *self._home.recall(self.problem.id).winners.values()})

    @contextmanager
    def turn(self, purpose: str = "") -> Iterator[None]:
        """Wait until no other process or thread that shares the store searches this problem."""
        say = functools.partial(logger.info, "%s: waiting for another search of the same key", self.title)
        with ExitStack() as stack:
            with self._trouble_logged():
                if self.in_use:
                    stack.enter_context(during_turn(self.home, self.problem.id + purpose, say))
            yield

    @contextmanager
    def _trouble_logged(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.in_use &= not isinstance(error, UnknownFormat)
            self.complain(str(error))
