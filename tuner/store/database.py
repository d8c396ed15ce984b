"""This module reads and writes the store's SQLite file. `schema.py` defines its tables."""

import functools
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import astuple

from tunepool.protocol.types import Outcome, OutputChecks, Problem, Resources, Status
from tunepool.store.errors import UnknownFormat
from tunepool.store.records import (
    AUDIT,
    CLEAN_AUDIT,
    WHOLE_SEARCH,
    Change,
    ConfigSelection,
    Description,
    EraseRecord,
    InFlight,
    LaunchScope,
    Record,
    RuledOut,
    SaveInFlight,
    SaveRecord,
    SaveSelection,
    SaveWinner,
    StoredResults,
)
from tunepool.store.schema import FORMAT, TABLES, UPGRADES

FILE_NAME = "trials.sqlite"
_LOCK_WAIT_SECONDS = 20
_TRIAL_COLUMNS = (
    "trial, launch, config, deadline_s, checked_by, compile_s, "
    "status, detail, samples_us, findings, exceptions, resources"
)


class Database:
    """A Database is one open connection to the SQLite file, which it upgrades to the current format.

    The file keeps SQLite's default rollback journal, because WAL mode is unsound on a network file system.
    """

    def __init__(self, path: Path | None) -> None:
        """Open or create the file, or make an empty database in memory if `path` is None."""
        self._connection = sqlite3.connect(path or ":memory:", timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            found = self._format()
            if not 0 <= found <= FORMAT:
                raise UnknownFormat(f"the store {path}", found, FORMAT)
            if found < FORMAT:
                self._upgrade_on_disk_or_in_memory()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def problems(self, *, with_empty: bool = False) -> list[Problem]:
        """List the problems that have a stored or in-flight trial. `with_empty` adds the rest and clean audits."""
        rows = self._connection.execute(
            """SELECT id, name, key, model, origin, triton FROM problems
            WHERE ? OR EXISTS (SELECT 1 FROM trials WHERE problem = id AND origin NOT LIKE ?)
                OR EXISTS (SELECT 1 FROM suspects WHERE problem = id AND trial != ?)
            ORDER BY name, key, model, id""",
            (with_empty, f"{CLEAN_AUDIT}/%", WHOLE_SEARCH),
        )
        return [Problem(*row) for row in rows]

    def saved_at(self, problem: str) -> float:
        """Return when anything about the problem was last written, in seconds since 1970."""
        return max(self._last_saved(table, problem) for table in TABLES.keys() - {"problems"})

    def load(self, problem: str, since: float = 0) -> StoredResults:
        """Return what was saved about a problem at the time `since` or later."""

        def rows(table: str, columns: str) -> sqlite3.Cursor:
            query = f"SELECT {columns} FROM {table} WHERE problem = ? AND saved_at >= ? ORDER BY saved_at"
            return self._connection.execute(query, (problem, since))

        with self._transaction("DEFERRED"):
            records = {}
            for trial, launch, label, deadline, check, seconds, *columns in rows("trials", _TRIAL_COLUMNS):
                outcome = _parse_outcome(*columns)
                records[trial, launch] = Record(trial, launch, label, outcome, deadline, check, float(seconds))
            in_flight = {
                trial: InFlight(label, crash_count)
                for trial, label, crash_count in rows("suspects", "trial, config, strikes")
            }
            selections = {
                chosen_by: _parse_selection(configs, chosen_by, spent)
                for configs, chosen_by, spent in rows("samples", "configs, chosen_by, spent")
            }
            return StoredResults(
                records=records,
                winners=dict(rows("winners", "field, trial")),
                in_flight=in_flight,
                selections=selections,
                concluded_at=self._last_saved("winners", problem),
            )

    def description(self, problem: str) -> Description | None:
        """Return a problem's description. One that was stored in format 6 or earlier, or by a daemon, has none."""
        row = self._connection.execute("SELECT description FROM descriptions WHERE problem = ?", (problem,)).fetchone()
        if row is None:
            return None
        try:
            return msgspec.convert(json.loads(row[0]), Description)
        except (TypeError, msgspec.ValidationError) as error:
            raise ValueError(f"a description is malformed: {error}") from error

    def describe(self, problem: Problem, description: Description) -> None:
        """Store a problem's description, in place of any earlier one."""
        with self._transaction():
            self._describe(problem, description)

    def save_audit(self, problem: Problem, records: Sequence[Record], description: Description) -> None:
        """Store an audit, in place of any earlier one of the same launch."""
        with self._transaction():
            self._forget(problem.id)
            self._describe(problem, description)
            for record in records:
                self._apply(SaveRecord(problem, record))

    def ruled_out(self, name: str) -> list[RuledOut]:
        """Return the configs that audits have ruled out for the kernels with this name."""
        rows = self._connection.execute(
            """SELECT id, name, key, model, origin, triton FROM problems
            WHERE name = ? AND origin LIKE ? ORDER BY key, id""",
            (name, f"{AUDIT}/%"),
        )
        found = []
        for audit in [Problem(*row) for row in rows]:
            description = self.description(audit.id)
            for record in self.load(audit.id).records.values():
                if record.launch == LaunchScope.RULED_OUT and description is not None:
                    found.append(RuledOut(audit, description.configs[record.trial], record.outcome))
        return found

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all of the changes, or none."""
        problems = {change.problem.id: change.problem for change in changes}
        with self._transaction():
            for problem in problems.values():
                self._insert("problems", astuple(problem))
            for change in changes:
                self._apply(change)

    def forget(self, problem: str) -> None:
        """Delete every row about a problem."""
        with self._transaction():
            self._forget(problem)

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system."""
        self._connection.execute("VACUUM")

    def copy_from(self, source: "Database", problems: Iterable[str]) -> None:
        """Copy these problems' rows from another database, replacing the rows that have the same key.

        In-flight entries are not copied, since they are about crashes of the host that wrote them.
        """
        with self._transaction():
            for problem in problems:
                for table in TABLES.keys() - {"suspects"}:
                    query = f"SELECT * FROM {table} WHERE {TABLES[table]} = ?"
                    for row in source._connection.execute(query, (problem,)):
                        self._insert(table, row)

    def _format(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    def _upgrade_on_disk_or_in_memory(self) -> None:
        """Upgrade the file. If it is read-only, as in a container's image, upgrade and read a copy in memory."""
        try:
            self._upgrade()
        except sqlite3.OperationalError as error:
            if "readonly" not in str(error):
                raise
            with closing(self._connection) as on_disk:
                self._connection = sqlite3.connect(":memory:", isolation_level=None)
                on_disk.backup(self._connection)
            self._upgrade()
            self._connection.execute("PRAGMA query_only = ON")

    def _upgrade(self) -> None:
        with self._transaction():
            # The format is read again under the lock, since another process may have upgraded the file meanwhile.
            for number in range(self._format(), FORMAT):
                for statement in UPGRADES[number]:
                    self._connection.execute(statement)
                self._connection.execute(f"PRAGMA user_version = {number + 1}")

    @contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[None]:
        # A deferred transaction that reads before it writes would fail at once when locked, whatever the timeout.
        self._connection.execute(f"BEGIN {kind}")
        with self._connection:
            yield

    def _last_saved(self, table: str, problem: str) -> float:
        """Return the time of the problem's latest row in a table, or 0 if it has none."""
        query = f"SELECT max(saved_at) FROM {table} WHERE problem = ?"
        ((latest,),) = self._connection.execute(query, (problem,))
        return float(latest or 0)

    def _describe(self, problem: Problem, description: Description) -> None:
        self._insert("problems", astuple(problem))
        self._insert("descriptions", (problem.id, json.dumps(msgspec.to_builtins(description)), time.time()))

    def _forget(self, problem: str) -> None:
        for table, column in TABLES.items():
            self._connection.execute(f"DELETE FROM {table} WHERE {column} = ?", (problem,))

    def _apply(self, change: Change) -> None:
        problem = change.problem.id
        if isinstance(change, SaveRecord):
            compile_seconds = max(change.record.compile_seconds, self._longest_compile(problem, change.record.trial))
            for launch in change.replaces:
                self._erase_record(problem, change.record.trial, launch)
            self._insert("trials", _trial_row(change, compile_seconds))
        elif isinstance(change, EraseRecord):
            self._erase_record(problem, change.trial, change.launch)
        elif isinstance(change, SaveWinner):
            self._insert("winners", (problem, change.candidate_set, change.trial, change.at))
        elif isinstance(change, SaveSelection):
            selection = change.selection
            configs = json.dumps(list(zip(selection.positions, selection.fingerprints, strict=True)))
            self._insert("samples", (problem, configs, change.at, selection.chosen_by, selection.spent))
        elif isinstance(change, SaveInFlight):
            entry = change.in_flight
            if entry.crash_count:
                self._insert("suspects", (problem, change.trial, entry.label, entry.crash_count, change.at))
            else:
                query = "DELETE FROM suspects WHERE problem = ? AND trial = ?"
                self._connection.execute(query, (problem, change.trial))

    def _longest_compile(self, problem: str, trial: str) -> float:
        query = "SELECT max(compile_s) FROM trials WHERE problem = ? AND trial = ?"
        ((seconds,),) = self._connection.execute(query, (problem, trial))
        return float(seconds or 0)

    def _erase_record(self, problem: str, trial: str, launch: str) -> None:
        query = "DELETE FROM trials WHERE problem = ? AND trial = ? AND launch = ?"
        self._connection.execute(query, (problem, trial, launch))

    def _insert(self, table: str, row: Sequence[object]) -> None:
        """Insert or replace a row, whose values are in the order of the table's columns."""
        values = list(row)
        for index, value in enumerate(values):
            if isinstance(value, str) and not value.isascii():
                # SQLite refuses lone surrogates, which a file name in a message may hold.
                values[index] = value.encode(errors="backslashreplace").decode()
        placeholders = ", ".join("?" * len(values))
        self._connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({placeholders})", values)


def _trial_row(change: SaveRecord, compile_seconds: float) -> tuple[object, ...]:
    """Return a record as a row of the table `trials`."""
    record = change.record
    outcome = record.outcome
    return (
        change.problem.id,
        record.trial,
        record.launch,
        record.label,
        outcome.status.value,
        outcome.detail,
        json.dumps(outcome.samples),
        record.deadline,
        change.at,
        record.check,
        json.dumps(msgspec.to_builtins(outcome.output_checks)),
        " ".join(outcome.exceptions),
        json.dumps(msgspec.to_builtins(outcome.resources)),
        compile_seconds,
    )


def _parse_outcome(
    status: str, detail: str, samples: str, output_checks: str, exceptions: str, resources: str
) -> Outcome:
    try:
        return Outcome(
            status=Status(status),
            detail=detail,
            samples=tuple(map(float, json.loads(samples))),
            output_checks=dict(_parse_output_checks(output_checks)),
            exceptions=tuple(exceptions.split()),
            resources=_parse_resources(resources),
        )
    except (TypeError, msgspec.ValidationError) as error:
        raise ValueError(f"a trial is malformed: {error}") from error


@functools.lru_cache  # Trials whose outputs agree have the same text.
def _parse_output_checks(text: str) -> OutputChecks:
    return msgspec.convert(json.loads(text), OutputChecks)


def _parse_resources(text: str) -> Resources | None:
    fields = json.loads(text)
    return None if fields is None else msgspec.convert(fields, Resources)


def _parse_selection(configs: str, chosen_by: str, spent: str) -> ConfigSelection:
    pairs = json.loads(configs)
    return ConfigSelection(
        positions=tuple(int(position) for position, _ in pairs),
        fingerprints=tuple(str(fingerprint) for _, fingerprint in pairs),
        chosen_by=chosen_by,
        spent=spent,
    )
