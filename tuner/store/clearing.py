"""These functions delete stored results: whole problems, or the verdicts of one trial."""

from collections.abc import Iterable

from tunepool.protocol.types import Problem
from tunepool.store.records import Change, EraseRecord, InFlight, SaveInFlight, StoredResults
from tunepool.store.store import SEEN_FOLDER, Store, locked
from tunepool.store.winners import Winners


def forget_problems(store: Store, problems: Iterable[str]) -> None:
    """Delete the problems' results and give their space back. This waits for any search of them that is under way."""
    for problem in problems:
        with locked(store.folder, problem), store.opened("write") as database:
            database.forget(problem)
            Winners(store.folder, problem).prune()
    # Programs will search again. The store may be a folder of the user's, so only tunepool's own files are deleted.
    for file in (store.folder / SEEN_FOLDER).glob("[0-9a-f]" * 32):
        file.unlink(missing_ok=True)
    with store.opened("shrink") as database:
        database.shrink()


def forget_trial(store: Store, problem: Problem, stored: StoredResults, trial: str) -> None:
    """Delete a trial's failures and its in-flight entry, so that an earlier timing holds again.

    If the trial has neither, delete its timing.
    """
    records = [record for record in stored.records.values() if record.trial == trial]
    failures = [record for record in records if record.outcome.time_us is None]
    if failures or trial in stored.in_flight:
        records = failures
    changes: list[Change] = [EraseRecord(problem, trial, record.launch) for record in records]
    changes.append(SaveInFlight(problem, trial, InFlight(label="", crash_count=0)))
    store.apply(changes)
