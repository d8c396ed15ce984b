"""These functions say when stored problems were last used, and describe them as `tunepool results` prints them."""

from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from msgspec import structs

from tunepool.protocol.types import Outcome, Problem, Resources, Status
from tunepool.store.database import Database
from tunepool.store.records import GIVEN_UP, WHOLE_SEARCH, Description, StoredResults, front_end_of
from tunepool.store.store import Store
from tunepool.store.winners import Winners

_IN_FLIGHT = Outcome(Status.ERROR, "in flight now, or when a pool or host went down: the next search runs it alone")


def last_used(store: Store, problems: Iterable[Problem]) -> dict[Problem, float]:
    """Return when each problem was last searched or read by a program, in seconds since 1970."""
    with store.opened("read") as database:
        return {
            problem: max(database.saved_at(problem.id), Winners(store.folder, problem.id).used_at())
            for problem in problems
        }


def last_used_by_a_program(database: Database, home: Path, problem: Problem) -> float:
    """Return when a problem was last used, as `last_used` does, except that copying the store does not count."""
    saved_at = database.saved_at(problem.id)
    winners = Winners(home, problem.id)
    return saved_at if winners.is_unused_copy() else max(saved_at, winners.used_at())


def summary(problem: Problem, stored: StoredResults, used_at: float, description: Description | None) -> dict[str, Any]:
    """Return the object that `tunepool results list` prints for a problem."""
    all_trials = trials(stored, description)
    passed = [trial for trial in all_trials if trial["status"] == Status.OK]
    timed = [trial for trial in passed if trial["samples"]]
    best = None  # A winner that has since faulted in its caller is not among the timed trials.
    for trial in timed:
        if trial["id"] == stored.latest_winner:
            best = {name: trial[name] for name in ("id", "config", "config_values", "time_us")}
    autotuner = description.autotuner if description else None
    return {
        "id": problem.id,
        "name": problem.name,
        "key": problem.key,
        "key_values": description.key if description else None,
        "dtypes": autotuner.dtypes if autotuner else None,
        "model": problem.model,
        "origin": front_end_of(problem) or None,
        "triton": problem.triton or None,
        "last_used": datetime.fromtimestamp(used_at, timezone.utc).isoformat(timespec="milliseconds"),
        "timed": len(timed),
        "passed": len(passed),
        "failed": sum(Status(trial["status"]).is_failure for trial in all_trials),
        "best": best,
    }


def details(
    home: Path,
    problem: Problem,
    stored: StoredResults,
    used_at: float,
    description: Description | None,
    on_error: Callable[[str], None],
) -> dict[str, Any]:
    """Return the object that `tunepool results show` prints: the summary, the winner's folder and every trial."""
    shown = summary(problem, stored, used_at, description)
    best = shown["best"]
    if best is not None:
        winner = Winners(home, problem.id).intact(on_error).get(best["id"])
        result = winner.result if winner else {}
        best["reference_us"] = result.get("reference_us")
        best["verified"] = result.get("verified")
        best["folder"] = str(winner.folder) if winner else None
    return shown | {"trials": trials(stored, description)}


def trials(stored: StoredResults, description: Description | None = None) -> list[dict[str, Any]]:
    """Return an object for each trial, with the fastest first and the failed ones last."""
    outcomes = _current_outcomes(stored)
    configs = description.configs if description else {}

    def rank(trial: str) -> tuple[bool, bool, float, str]:
        label, outcome = outcomes[trial]
        return outcome.time_us is None, outcome.status is not Status.OK, outcome.time_us or 0, label

    objects = []
    for trial in sorted(outcomes, key=rank):
        label, outcome = outcomes[trial]
        objects.append(
            {
                "id": trial,
                "config": label,
                "config_values": configs.get(trial),
                "status": outcome.status.value,
                "time_us": outcome.time_us,
                "samples": len(outcome.samples),
                "detail": outcome.detail,
                **structs.asdict(outcome.resources or Resources()),
            }
        )
    return objects


def _current_outcomes(stored: StoredResults) -> dict[str, tuple[str, Outcome]]:
    """Return each trial's label and its latest outcome, unless a fault in a caller or repeated crashes overrule it."""
    outcomes = {record.trial: (record.label, record.outcome) for record in stored.records_by_precedence()}
    for trial, entry in stored.in_flight.items():
        if stored.gave_up_on(trial):
            outcomes[trial] = entry.label, GIVEN_UP
        elif trial != WHOLE_SEARCH:
            outcomes.setdefault(trial, (entry.label, _IN_FLIGHT))
    return outcomes
