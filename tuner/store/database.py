"""The SQLite file of trials."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tunepool.protocol.jobs import Finding, Outcome, Status
from tunepool.store.records import Change, EraseRecord, Recollection, Record, SaveRecord

FILE_NAME = "trials.sqlite"
_LOCK_WAIT_SECONDS = 20
_FORMAT_1 = (
    """CREATE TABLE problems (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL
    ) WITHOUT ROWID""",
    """CREATE TABLE trials (
        problem TEXT NOT NULL, trial TEXT NOT NULL, launch TEXT NOT NULL, config TEXT NOT NULL,
        status TEXT NOT NULL, detail TEXT NOT NULL, samples_us TEXT NOT NULL, deadline_s REAL,
        saved_at REAL NOT NULL, PRIMARY KEY (problem, trial, launch)
    )""",
    """CREATE TABLE winners (
        problem TEXT NOT NULL, field TEXT NOT NULL, trial TEXT NOT NULL, PRIMARY KEY (problem, field)
    ) WITHOUT ROWID""",
)
_FORMAT_2 = (
    "ALTER TABLE trials ADD COLUMN checked_by TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE trials ADD COLUMN findings TEXT NOT NULL DEFAULT '{}'",
)
_UPGRADES = (_FORMAT_1, _FORMAT_2)  # each from the format before it; an empty file has format 0
FORMAT = len(_UPGRADES)


class UnknownFormat(Exception):
    pass


class Database:
    """It keeps SQLite's default rollback journal: WAL mode is unsound on a network file system."""

    def __init__(self, home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self._connection = sqlite3.connect(home / FILE_NAME, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def _format(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    def _prepare(self) -> None:
        if 0 <= self._format() < FORMAT:
            with self._transaction():
                for number in range(self._format(), FORMAT):  # another process may have been first
                    for statement in (*_UPGRADES[number], f"PRAGMA user_version = {number + 1}"):
                        self._connection.execute(statement)
        if (found := self._format()) != FORMAT:
            raise UnknownFormat(f"it has format {found}, and this tunepool reads format {FORMAT}")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        # A transaction that reads before it writes would fail at once when locked, whatever the timeout.
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def recall(self, problem: str) -> Recollection:
        trials = self._connection.execute(
            """SELECT trial, launch, config, deadline_s, checked_by, status, detail, samples_us, findings
            FROM trials WHERE problem = ?""",
            (problem,),
        )
        records = {
            (trial, launch): Record(trial, launch, label, _outcome(*outcome), deadline, check)
            for trial, launch, label, deadline, check, *outcome in trials
        }
        winners = self._connection.execute("SELECT field, trial FROM winners WHERE problem = ?", (problem,))
        return Recollection(records, dict(winners))

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all of the changes, or none."""
        with self._transaction():
            for problem in {change.problem for change in changes}:
                self._write("problems", problem.id, problem.name, problem.key, problem.model)
            for change in changes:
                self._apply(change)

    def _apply(self, change: Change) -> None:
        problem = change.problem.id
        if isinstance(change, SaveRecord):
            record, outcome = change.record, change.record.outcome
            self._erase(problem, record.trial, change.replaces)
            result = outcome.status.value, outcome.detail, json.dumps(outcome.samples)
            self._write(
                "trials",
                problem,
                record.trial,
                record.launch,
                record.label,
                *result,
                record.deadline,
                time.time(),
                record.check,
                json.dumps(outcome.findings, default=vars),
            )
        elif isinstance(change, EraseRecord):
            self._erase(problem, change.record.trial, change.record.launch)
        else:
            self._write("winners", problem, change.field, change.trial)

    def _erase(self, *key: str) -> None:
        self._connection.execute("DELETE FROM trials WHERE problem = ? AND trial = ? AND launch = ?", key)

    def _write(self, table: str, *row: object) -> None:
        # SQLite refuses lone surrogates, which a file name in a message may hold.
        values = [v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v for v in row]
        self._connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", values)


def _outcome(status: str, detail: str, samples: str, findings: str) -> Outcome:
    found = {name: Finding(**fields) for name, fields in json.loads(findings).items()}
    return Outcome(Status(status), detail, tuple(json.loads(samples)), found)
