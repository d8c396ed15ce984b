"""What a daemon and its client tell each other of their stores, as the lines of a journal."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

from msgspec import structs

from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.jobs import Problem
from tunepool.store import journal
from tunepool.store.database import Database
from tunepool.store.records import ANY_LAUNCH, PARDONED, Change, EraseRecord, Recollection, SaveRecord, SaveWinner

RESULTS = (SaveRecord, EraseRecord, SaveWinner)  # suspicion is stored only by the coordinator that had it


def lines_of(problem: Problem, stored: Recollection) -> bytes:
    changes: list[Change] = [SaveRecord(problem, record) for record in stored.records.values()]
    changes += (SaveWinner(problem, field, trial) for field, trial in stored.winners.items())
    return b"".join(map(journal.line_of, changes))


def results_in(lines: bytes, now: float) -> list[Change]:
    """Dated by this host's clock."""
    return [structs.replace(change, at=now) for change in _changes_in(lines) if isinstance(change, RESULTS)]


def merged(problem: Problem, stored: Recollection, lines: bytes) -> tuple[Recollection, bytes]:
    """The daemon's records over the client's, and the lines of those that are new to the client."""
    known = Recollection()
    if lines:
        try:
            with closing(Database(None)) as database:
                database.apply(_changes_in(lines))
                known = database.recall(problem.id)
        except (sqlite3.Error, ValueError, OverflowError) as error:
            _refuse(f"a peer's trials are damaged: {error}")
    # A config that has faulted in this client has to run again, whatever others have found.
    void = {(trial, ANY_LAUNCH) for trial, launch in known.records if launch == PARDONED} - known.records.keys()
    news = {
        key: record for key, record in stored.records.items() if key not in void and record != known.records.get(key)
    }
    if news.keys() & known.records.keys():
        known = replace(known, winners={})  # they won by other timings
    return known | replace(stored, records=news), lines_of(problem, Recollection(news))


def _changes_in(lines: bytes) -> list[Change]:
    return journal.changes_from(lines, "a peer's trials", _refuse)


def _refuse(reason: str) -> NoReturn:
    raise ProtocolError(reason)
