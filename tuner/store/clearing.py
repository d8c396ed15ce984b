"""Forgetting."""

from collections.abc import Iterable

from tunepool.protocol.types import Problem
from tunepool.store import winners
from tunepool.store.records import Change, EraseRecord, InFlight, SaveInFlight, StoredResults
from tunepool.store.store import Store, locked


def forget_problems(home: Store, problems: Iterable[str]) -> None:
    """Delete the results and give their space back. This waits for any search of them that is under way."""
    for problem in problems:
        with locked(home.folder, problem), home.up_to_date("write") as database:
            database.forget(problem)
            winners.Winners(home.folder, problem).prune()
    with home.up_to_date("shrink") as database:
        database.shrink()


def forget_trial(home: Store, problem: Problem, stored: StoredResults, trial: str) -> None:
    """Its verdicts, if it has any. A timing from before them then holds again."""
    records = [record for record in stored.records.values() if record.trial == trial]
    failures = [record for record in records if record.outcome.time_us is None]
    doomed = failures if failures or trial in stored.in_flight else records
    changes: list[Change] = [EraseRecord(problem, trial, record.launch) for record in doomed]
    home.apply([*changes, SaveInFlight(problem, trial, InFlight("", 0))])
