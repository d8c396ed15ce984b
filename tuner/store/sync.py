"""A daemon and its client each have a store, and they keep the two in step by sending each other journal lines.

The client (`StoreSync`) sends what it has stored when it opens a search. The daemon merges that with its own results
(`merged`), and sends back the records that the client lacks, followed by each new result.
"""

import io
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

from msgspec import structs

from tunepool.protocol import limits
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.types import Blob, Problem
from tunepool.store import journal
from tunepool.store.database import Database
from tunepool.store.records import Change, EraseRecord, LaunchScope, SaveRecord, SaveWinner, StoredResults
from tunepool.store.store import ProblemStore

# These changes are stored on both sides. An in-flight entry is stored only by the coordinator that made it.
RESULTS = (SaveRecord, EraseRecord, SaveWinner)
_LEAST_BYTES_PER_VALUE = 8  # real lines have more
_LONGEST_LINE = 4 << 20


class StoreSync:
    """A StoreSync is the client's side: it collects the lines of one search, and saves those that the daemon sent."""

    def __init__(self, store: ProblemStore, since: float) -> None:
        self._store = store
        self._lines = [lines_of(store.problem, store.load(since))]
        self._saved_count = len(self._lines)

    @property
    def known(self) -> Blob:
        """Return all lines so far, which the client sends whenever it opens or reopens the search."""
        return Blob(b"".join(self._lines))

    def add(self, lines: Blob) -> None:
        """Keep lines that the daemon has sent. They are safe in the daemon's store until `save` is called."""
        self._lines.append(lines.data)

    def save(self) -> None:
        """Write the results that have arrived since the last call to the client's store."""
        unsaved = b"".join(self._lines[self._saved_count :])
        self._saved_count = len(self._lines)
        if self._store.in_use:
            self._store.save(*results_in(unsaved, time.time()))


def merged(problem: Problem, stored: StoredResults, lines: bytes) -> tuple[StoredResults, bytes]:
    """Merge the daemon's `stored` results with a client's `lines`. The daemon's record wins where both have one.

    Return the merged results, and the lines of the records that are new to the client.
    """
    client = _load_lines(problem, lines)
    # A config that has faulted in this client has to run again, whatever timing other clients have found for it.
    retried = {(trial, LaunchScope.ANY) for trial, launch in client.records if launch == LaunchScope.RETRIED}
    must_run_again = retried - client.records.keys()
    new_records = {
        key: record
        for key, record in stored.records.items()
        if key not in must_run_again and record != client.records.get(key)
    }
    if new_records.keys() & client.records.keys():
        client = replace(client, winners={})  # They won by timings that are now being replaced.
    both = client | replace(stored, records=new_records)
    return both, lines_of(problem, StoredResults(records=new_records))


def lines_of(problem: Problem, stored: StoredResults) -> bytes:
    """Return the stored records and winners as journal lines."""
    changes: list[Change] = [SaveRecord(problem, record) for record in stored.records.values()]
    changes += [SaveWinner(problem, candidate_set, trial) for candidate_set, trial in stored.winners.items()]
    return b"".join(map(journal.line_of, changes))


def results_in(lines: bytes, now: float) -> list[Change]:
    """Return the `RESULTS` among a peer's lines. They are dated `now`, because the peer's clock may differ."""
    return [structs.replace(change, at=now) for change in _parse(lines) if isinstance(change, RESULTS)]


def _load_lines(problem: Problem, lines: bytes) -> StoredResults:
    """Return what an empty store would hold about the problem after the changes in these lines."""
    if not lines:
        return StoredResults()
    _require_little_memory(lines)
    try:
        with closing(Database(None)) as database:
            database.apply(_parse(lines))
            return database.load(problem.id)
    except (sqlite3.Error, ValueError, OverflowError) as error:
        raise ProtocolError(f"a peer's trials are damaged: {error}") from error


def _require_little_memory(lines: bytes) -> None:
    """Raise a ProtocolError if parsing these lines could take far more memory than their size."""
    # Each value in JSON follows one of these characters, and a dict takes as much memory as several other values.
    values = sum(map(lines.count, b",[\n")) + 4 * lines.count(b"{")
    if values > limits.MESSAGE_VALUES + len(lines) // _LEAST_BYTES_PER_VALUE:
        raise ProtocolError(f"a peer's trials are damaged: they hold {values:,} values in {len(lines):,} bytes")
    if any(len(line) > _LONGEST_LINE for line in io.BytesIO(lines)):
        raise ProtocolError(f"a peer's trials are damaged: a line is over {limits.format_bytes(_LONGEST_LINE)} long")


def _parse(lines: bytes) -> list[Change]:
    """Parse a peer's lines, and raise ProtocolError if one is damaged."""

    def refuse(reason: str) -> NoReturn:
        raise ProtocolError(reason)

    return journal.changes_from(lines, "a peer's trials", refuse)
