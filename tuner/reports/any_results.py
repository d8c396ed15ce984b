"""This module reads the results in a store's folder or in any export, and changes none of their files."""

import json
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from tunepool.protocol.types import Outcome, Problem, Status
from tunepool.reports import json_file
from tunepool.reports.cases import ExportedCase, as_text
from tunepool.reports.measured import Config, Failure, Measured, failures_of, read_result, timings_of
from tunepool.store import archive, journal, overview
from tunepool.store.database import FILE_NAME, Database
from tunepool.store.errors import StoreError, UnknownFormat
from tunepool.store.records import AUDIT
from tunepool.store.store import Store
from tunepool.tables import loader, table

JSON_EXPORT = "to_json"  # the origin of the results in such a file
_ZIP_MAGIC = b"PK"
_KINDS = "a store's folder, an archive, a table or a file of tunepool.export.to_json"


def read_results(path: Path, on_error: Callable[[str], None]) -> list[Measured]:
    """Return the results at this path, or raise a StoreError or a ValueError that names it and the cause."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if path.is_dir():
                return _read_store(path, Path(scratch), on_error)
            if path.name == FILE_NAME:
                raise StoreError(f"{path} is only a part of a store: name its folder")
            with path.open("rb") as file:
                is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
            return _read_archive(path, Store(Path(scratch), on_error)) if is_zip else _read_json(path)
    except OSError as error:
        raise StoreError(f"cannot read {error.filename or path}: {error.strerror or error}") from error


def _read_store(folder: Path, scratch: Path, on_error: Callable[[str], None]) -> list[Measured]:
    """Read a copy, since opening a store upgrades its format, takes in its journals and sets a damaged file aside."""
    original = folder / FILE_NAME
    journals = journal.paths(folder)
    if not original.exists() and not journals:
        raise StoreError(f"{folder} is no store: it has no {FILE_NAME}")
    changes = []
    for path in journals:
        try:
            changes += journal.changes_in(path, on_error)
        except FileNotFoundError:
            continue  # Its writer has just put its changes into the database.
    try:
        if original.exists():
            _copy_database(original, scratch / FILE_NAME)
        with closing(Database(scratch / FILE_NAME)) as database:
            database.apply(changes)
            # Clean audits show that a config has passed, and a key on which every launch has faulted has no trials.
            return [
                read_result(database, problem, overview.last_used_by_a_program(database, folder, problem))
                for problem in database.problems(with_empty=True)
            ]
    except UnknownFormat as error:
        raise UnknownFormat(f"the store {original}", error.found, error.known) from None
    except (sqlite3.Error, ValueError) as error:
        raise StoreError(f"cannot read the store {original}: {error}") from error


def _copy_database(original: Path, copy: Path) -> None:
    """Copy an SQLite file as of its last commit, even while another process writes to it."""
    read_only = f"{original.absolute().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(read_only, uri=True, timeout=20)) as source:
            source.execute("BEGIN")
            source.execute("SELECT count(*) FROM sqlite_master")  # `backup` would wait for its lock without a limit
            with closing(sqlite3.connect(copy)) as target:
                source.backup(target)
    except sqlite3.OperationalError as error:
        if "readonly" not in str(error):
            raise
        # A writer has died in the middle of a commit, and SQLite must undo that in the copy.
        for suffix in ("", "-journal"):
            shutil.copyfile(f"{original}{suffix}", f"{copy}{suffix}")


def _read_archive(path: Path, scratch: Store) -> list[Measured]:
    problems = archive.read_into(scratch, path)
    with scratch.opened("read") as database:
        return [read_result(database, problem, database.saved_at(problem.id)) for problem in problems]


def _read_json(path: Path) -> list[Measured]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not {_KINDS}: {error}") from error
    kind = content.get("kind") if isinstance(content, dict) else None
    if kind == loader.KIND:
        results: list[Measured] = []
        for kernel, entries in table.read(path).kernels.items():
            for model, entry in entries.items():
                results += _from_table(kernel, model, entry)
        return results
    if kind == json_file.KIND:
        return list(map(_from_case, json_file.read_cases(path)))
    raise ValueError(f"{path} is not {_KINDS}")


def _from_table(kernel: str, model: str, entry: table.Entry) -> Iterator[Measured]:
    """Yield a result for each pick. The bad configs belong to no key, and so come as if from an audit."""
    module, _, name = kernel.rpartition(".")
    problem = Problem("", name, "", model, "autotune", entry.triton)
    for pick in entry.picks:
        winners = [Config.of(pick.config)]
        yield Measured(
            problem=problem, module=module, source=entry.source, key=pick.key, dtypes=pick.dtypes, winners=winners
        )
    if entry.bad:
        failures = dict.fromkeys(map(Config.of, entry.bad), Failure("bad", "", is_bad=True))
        audit = Problem("", name, "", model, f"{AUDIT}/", entry.triton)  # a table does not name the build
        yield Measured(problem=audit, module=module, failures=failures)


def _from_case(case: ExportedCase) -> Measured:
    configs = [Config.of(trial.config) for trial in case.trials]
    trials = list(zip(configs, case.trials, strict=True))
    samples = {config: trial.samples_us for config, trial in trials if trial.status is Status.OK}
    failed = [
        (config, Outcome(trial.status, trial.detail))
        for config, trial in trials
        if trial.status.is_config_fault or trial.status is Status.ERROR
    ]
    key = "no key" if case.label is None else as_text(case.label)
    return Measured(
        problem=Problem("", case.name, key, case.gpu, JSON_EXPORT),
        timer=case.timer,
        winners=[] if case.best is None else [configs[case.best]],
        passed=set(samples),
        timings=timings_of(samples),
        failures=failures_of(failed),
    )
