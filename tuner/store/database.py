"""The SQLite file of trials."""

import functools
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import astuple

from tunepool.protocol.types import Outcome, OutputChecks, Problem, Status
from tunepool.store import records as r
from tunepool.store.errors import UnknownFormat
from tunepool.store.schema import FORMAT, TABLES, UPGRADES

FILE_NAME = "trials.sqlite"
_LOCK_WAIT_SECONDS = 20


class Database:
    """It keeps SQLite's default rollback journal: WAL mode is unsound on a network file system."""

    def __init__(self, path: Path | None) -> None:
        """Without a path it is in memory."""
        self._connection = sqlite3.connect(path or ":memory:", timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            if not 0 <= (found := self._format()) <= FORMAT:
                raise UnknownFormat(f"the store {path}", found, FORMAT)
            if found < FORMAT:
                self._upgrade_or_copy()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def _format(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    def _upgrade_or_copy(self) -> None:
        try:
            self._upgrade()
        except sqlite3.OperationalError as error:
            if "readonly" not in str(error):
                raise
            # An older store in a read-only image is still to be read.
            with closing(self._connection) as on_disk:
                self._connection = sqlite3.connect(":memory:", isolation_level=None)
                on_disk.backup(self._connection)
            self._upgrade()
            self._connection.execute("PRAGMA query_only = ON")

    def _upgrade(self) -> None:
        with self._transaction():
            for number in range(self._format(), FORMAT):  # another process may have been first
                for statement in (*UPGRADES[number], f"PRAGMA user_version = {number + 1}"):
                    self._connection.execute(statement)

    @contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[None]:
        # A deferred transaction that reads before it writes would fail at once when locked, whatever the timeout.
        self._connection.execute(f"BEGIN {kind}")
        with self._connection:
            yield

    def problems(self, *, with_empty: bool = False) -> list[Problem]:
        """List the problems that have a trial or a suspect, and with `with_empty` those of searches that left none."""
        rows = self._connection.execute(
            """SELECT id, name, key, model, origin, triton FROM problems
            WHERE ? OR EXISTS (SELECT 1 FROM trials WHERE problem = id)
                OR EXISTS (SELECT 1 FROM suspects WHERE problem = id AND trial != ?)
            ORDER BY name, key, model, id""",
            (with_empty, r.WHOLE_SEARCH),
        )
        return [Problem(*row) for row in rows]

    def saved_at(self, problem: str) -> float:
        """Return when anything about the problem was last written, in seconds since 1970."""
        queries = (f"SELECT max(saved_at) FROM {table} WHERE problem = ?" for table in TABLES.keys() - {"problems"})
        return float(max(self._connection.execute(query, (problem,)).fetchone()[0] or 0 for query in queries))

    def load(self, problem: str, since: float = 0) -> r.StoredResults:
        """What was saved from that time on."""

        def rows(table: str, columns: str) -> sqlite3.Cursor:
            query = f"SELECT {columns} FROM {table} WHERE problem = ? AND saved_at >= ? ORDER BY saved_at"
            return self._connection.execute(query, (problem, since))

        with self._transaction("DEFERRED"):
            trials = rows(
                "trials",
                "trial, launch, config, deadline_s, checked_by, status, detail, samples_us, findings, exceptions",
            )
            latest = self._connection.execute("SELECT max(saved_at) FROM winners WHERE problem = ?", (problem,))
            return r.StoredResults(
                {
                    (trial, launch): r.Record(trial, launch, label, _outcome(*outcome), deadline, check)
                    for trial, launch, label, deadline, check, *outcome in trials
                },
                dict(rows("winners", "field, trial")),
                {trial: r.InFlight(*suspect) for trial, *suspect in rows("suspects", "trial, config, strikes")},
                {row[1]: _sample(*row) for row in rows("samples", "configs, chosen_by, spent")},
                latest.fetchall()[0][0] or 0,
            )

    def apply(self, changes: Sequence[r.Change]) -> None:
        """Make all of the changes, or none."""
        with self._transaction():
            for problem in {change.problem.id: change.problem for change in changes}.values():
                self._write("problems", *astuple(problem))
            for change in changes:
                self._apply(change)

    def forget(self, problem: str) -> None:
        with self._transaction():
            for table, column in TABLES.items():
                self._connection.execute(f"DELETE FROM {table} WHERE {column} = ?", (problem,))

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system."""
        self._connection.execute("VACUUM")

    def copy_from(self, source: "Database", problems: Iterable[str]) -> None:
        """Rows of the source replace those about the same thing. Suspicion stays with the host that had it."""
        with self._transaction():
            for problem in problems:
                for table in TABLES.keys() - {"suspects"}:
                    query = f"SELECT * FROM {table} WHERE {TABLES[table]} = ?"
                    for row in source._connection.execute(query, (problem,)):
                        self._write(table, *row)

    def _apply(self, change: r.Change) -> None:
        problem = change.problem.id
        if isinstance(change, r.SaveRecord):
            record, outcome = change.record, change.record.outcome
            for launch in change.replaces:
                self._erase(problem, record.trial, launch)
            result = outcome.status.value, outcome.detail, json.dumps(outcome.samples), record.deadline
            checks = record.check, json.dumps(msgspec.to_builtins(outcome.output_checks)), " ".join(outcome.exceptions)
            self._write("trials", problem, record.trial, record.launch, record.label, *result, change.at, *checks)
        elif isinstance(change, r.EraseRecord):
            self._erase(problem, change.trial, change.launch)
        elif isinstance(change, r.SaveWinner):
            self._write("winners", problem, change.candidate_set, change.trial, change.at)
        elif isinstance(change, r.SaveSelection):
            sample = change.selection
            configs = json.dumps(list(zip(sample.positions, sample.fingerprints, strict=True)))
            self._write("samples", problem, configs, change.at, sample.chosen_by, sample.spent)
        elif isinstance(change, r.SaveInFlight) and change.in_flight.crash_count:
            self._write(
                "suspects", problem, change.trial, change.in_flight.label, change.in_flight.crash_count, change.at
            )
        elif isinstance(change, r.SaveInFlight):
            self._connection.execute("DELETE FROM suspects WHERE problem = ? AND trial = ?", (problem, change.trial))

    def _erase(self, *key: str) -> None:
        self._connection.execute("DELETE FROM trials WHERE problem = ? AND trial = ? AND launch = ?", key)

    def _write(self, table: str, *row: object) -> None:
        # SQLite refuses lone surrogates, which a file name in a message may hold.
        values = [
            v.encode(errors="backslashreplace").decode() if isinstance(v, str) and not v.isascii() else v for v in row
        ]
        self._connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", values)


def _outcome(status: str, detail: str, samples: str, output_checks: str, exceptions: str) -> Outcome:
    try:
        samples_us = tuple(map(float, json.loads(samples)))
        return Outcome(Status(status), detail, samples_us, dict(_findings(output_checks)), tuple(exceptions.split()))
    except (TypeError, msgspec.ValidationError) as error:
        raise ValueError(f"a trial is malformed: {error}") from error


def _sample(configs: str, chosen_by: str, spent: str) -> r.ConfigSelection:
    pairs = json.loads(configs)
    return r.ConfigSelection(tuple(int(n) for n, _ in pairs), tuple(str(name) for _, name in pairs), chosen_by, spent)


@functools.lru_cache  # trials that agree have the same ones
def _findings(text: str) -> OutputChecks:
    return msgspec.convert(json.loads(text), OutputChecks)
