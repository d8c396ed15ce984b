"""What a daemon and its client tell each other of their stores, as the lines of a journal."""

import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

from msgspec import structs

from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.types import Blob, Problem
from tunepool.store import journal
from tunepool.store.database import Database
from tunepool.store.records import Change, EraseRecord, LaunchScope, SaveRecord, SaveWinner, StoredResults
from tunepool.store.store import ProblemStore

RESULTS = (SaveRecord, EraseRecord, SaveWinner)  # suspicion is stored only by the coordinator that had it


def lines_of(problem: Problem, stored: StoredResults) -> bytes:
    changes: list[Change] = [SaveRecord(problem, record) for record in stored.records.values()]
    changes += (SaveWinner(problem, field, trial) for field, trial in stored.winners.items())
    return b"".join(map(journal.line_of, changes))


def results_in(lines: bytes, now: float) -> list[Change]:
    """Dated by this host's clock."""
    return [structs.replace(change, at=now) for change in _changes_in(lines) if isinstance(change, RESULTS)]


def merged(problem: Problem, stored: StoredResults, lines: bytes) -> tuple[StoredResults, bytes]:
    """The daemon's records over the client's, and the lines of those that are new to the client."""
    known = StoredResults()
    if lines:
        try:
            with closing(Database(None)) as database:
                database.apply(_changes_in(lines))
                known = database.load(problem.id)
        except (sqlite3.Error, ValueError, OverflowError) as error:
            _refuse(f"a peer's trials are damaged: {error}")
    # A config that has faulted in this client has to run again, whatever others have found.
    void = {
        (trial, LaunchScope.ANY) for trial, launch in known.records if launch == LaunchScope.RETRIED
    } - known.records.keys()
    news = {
        key: record for key, record in stored.records.items() if key not in void and record != known.records.get(key)
    }
    if news.keys() & known.records.keys():
        known = replace(known, winners={})  # they won by other timings
    return known | replace(stored, records=news), lines_of(problem, StoredResults(news))


def _changes_in(lines: bytes) -> list[Change]:
    return journal.changes_from(lines, "a peer's trials", _refuse)


def _refuse(reason: str) -> NoReturn:
    raise ProtocolError(reason)


class StoreSync:
    def __init__(self, shelf: ProblemStore, since: float) -> None:
        self._shelf = shelf
        self._lines = [lines_of(shelf.problem, shelf.load(since))]
        self._saved = len(self._lines)

    @property
    def known(self) -> Blob:
        return Blob(b"".join(self._lines))

    def learn(self, lines: Blob) -> None:
        self._lines.append(lines.data)

    def save(self) -> None:
        """Until then, what is learned is safe in the daemon's store."""
        unsaved, self._saved = self._lines[self._saved :], len(self._lines)
        if self._shelf.in_use:
            self._shelf.save(*results_in(b"".join(unsaved), time.time()))
