"""What is stored about a problem, as plain data for people and their scripts."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tunepool.protocol.types import Outcome, Problem, Status
from tunepool.store import winners
from tunepool.store.records import GIVEN_UP, WHOLE_SEARCH, LaunchScope, StoredResults
from tunepool.store.store import Store


def last_used(home: Store, problems: Iterable[Problem]) -> dict[Problem, float]:
    """Return when each result was last searched or read by a program, in seconds since 1970."""
    with home.up_to_date("read") as database:
        return {
            problem: max(database.saved_at(problem.id), winners.Winners(home.folder, problem.id).used_at())
            for problem in problems
        }


def summary(problem: Problem, stored: StoredResults, used_at: float) -> dict[str, Any]:
    found, winner = trials(stored), next(reversed(stored.winners.values()), None)
    # A winner that has since faulted in its caller is none.
    best = next((each for each in found if each["id"] == winner and each["status"] == Status.OK), None)
    return {
        "id": problem.id,
        "name": problem.name,
        "key": problem.key,
        "model": problem.model,
        "origin": problem.origin.partition("/")[0] or None,
        "triton": problem.triton or None,
        "last_used": datetime.fromtimestamp(used_at, timezone.utc).isoformat(timespec="milliseconds"),
        "timed": sum(each["status"] == Status.OK for each in found),
        "failed": sum(each["status"] != Status.OK for each in found),
        "best": best and {name: best[name] for name in ("id", "config", "time_us")},
    }


def details(
    home: Path, problem: Problem, stored: StoredResults, used_at: float, on_error: Callable[[str], None]
) -> dict[str, Any]:
    shown = summary(problem, stored, used_at)
    if best := shown["best"]:
        winner = winners.Winners(home, problem.id).intact(on_error).get(best["id"])
        account = json.loads(winner.files.get(winners.RESULT, "{}")) if winner else {}
        best |= {name: account.get(name) for name in ("reference_us", "verified")}
        best["folder"] = winner and str(winner.folder)
    return shown | {"trials": trials(stored)}


def trials(stored: StoredResults) -> list[dict[str, Any]]:
    """One for each config, with its latest outcome unless a graver one holds. The fastest come first."""
    latest = {record.trial: record for record in stored.records.values()}
    latest |= {record.trial: record for record in stored.records.values() if record.launch == LaunchScope.IN_CALLER}
    known = {trial: (record.label, record.outcome) for trial, record in latest.items()}
    for trial, suspect in stored.in_flight.items():
        if stored.gave_up_on(trial):
            known[trial] = suspect.label, GIVEN_UP
        elif trial != WHOLE_SEARCH:
            detail = "in flight now, or when a pool or host went down: the next search runs it alone"
            known.setdefault(trial, (suspect.label, Outcome(Status.ERROR, detail)))
    return [
        {
            "id": trial,
            "config": config,
            "status": outcome.status.value,
            "time_us": outcome.time_us,
            "samples": len(outcome.samples),
            "detail": outcome.detail,
        }
        for trial, (config, outcome) in sorted(known.items(), key=lambda item: _rank(*item[1]))
    ]


def _rank(config: str, outcome: Outcome) -> tuple[bool, float, str]:
    return outcome.time_us is None, outcome.time_us or 0, config
