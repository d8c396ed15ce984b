"""Forgetting."""

from collections.abc import Iterable

from tunepool.protocol.jobs import Problem
from tunepool.store import winners
from tunepool.store.home import Home
from tunepool.store.locks import during_turn
from tunepool.store.records import Change, EraseRecord, Recollection, SaveSuspect, Suspect


def forget_problems(home: Home, problems: Iterable[str]) -> None:
    """Delete the results and give their space back. This waits for any search of them that is under way."""
    for problem in problems:
        with during_turn(home.folder, problem), home.up_to_date("write") as database:
            database.forget(problem)
            winners.Winners(home.folder, problem).prune()
    with home.up_to_date("shrink") as database:
        database.shrink()


def forget_trial(home: Home, problem: Problem, stored: Recollection, trial: str) -> None:
    """Its verdicts, if it has any. A timing from before them then holds again."""
    records = [record for record in stored.records.values() if record.trial == trial]
    failures = [record for record in records if record.outcome.time_us is None]
    doomed = failures if failures or trial in stored.suspects else records
    changes: list[Change] = [EraseRecord(problem, trial, record.launch) for record in doomed]
    home.apply([*changes, SaveSuspect(problem, trial, Suspect("", 0))])
