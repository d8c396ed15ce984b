"""`tunepool results`."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from tunepool.cli.failure import fail, say, setup_errors_explained, store_errors_explained
from tunepool.cli.tables import print_table, printable
from tunepool.pool.pool import also_in_daemon
from tunepool.protocol.types import Problem
from tunepool.runtime.host import env
from tunepool.store import archive, overview
from tunepool.store.clearing import forget_problems, forget_trial
from tunepool.store.records import StoredResults
from tunepool.store.store import Store

results = typer.Typer(
    no_args_is_help=True, help="Look into the store in TUNEPOOL_HOME, clear it, or carry it elsewhere."
)

Chosen = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RESULT]...", help="A kernel's name, or the start of an id.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_SHORT_ID, _SHORTEST_ID = 8, 4
_SECONDS_A_DAY = 86_400


@results.command("list")
@store_errors_explained()
def list_results(chosen: Chosen = None, as_json: AsJson = False) -> None:
    """One line for each kernel, key and GPU model."""
    summaries = [overview.summary(*each) for each in _recalled(chosen)]
    if as_json:
        _print_json(summaries)
    elif not summaries:
        _print_nothing()
    else:
        heads = ["id", "name", "key", "model", "triton", "last used", "timed", "failed", "us", "best"]
        print_table(heads, [_row(each) for each in summaries])


def _row(summary: dict[str, Any]) -> list[object]:
    last_used = datetime.fromisoformat(summary["last_used"]).astimezone()
    best = summary["best"] or {"time_us": None, "config": "none"}
    return [
        *(summary["id"][:_SHORT_ID], summary["name"], summary["key"], summary["model"]),
        *(summary["triton"] or "unknown", f"{last_used:%Y-%m-%d %H:%M}"),
        *(summary["timed"], summary["failed"], _time(best["time_us"]), best["config"]),
    ]


@results.command()
@store_errors_explained()
def show(chosen: Chosen = None, as_json: AsJson = False) -> None:
    """Each trial, and for a bad one the reason."""
    found = [overview.details(env.home(), *each, say) for each in _recalled(chosen)]
    if as_json:
        _print_json(found)
        return
    if not found:
        _print_nothing()
    for each in found:
        typer.echo(printable(f"{each['id'][:_SHORT_ID]}  {each['name']}, key {each['key']}, on {each['model']}"))
        if best := each["best"]:
            reference = best["reference_us"] and f"{_time(best['reference_us'])} us"
            facts = {"best": best["config"], "verified by": best["verified"], "reference": reference}
            for name, fact in (facts | {"folder": best["folder"]}).items():
                if fact:
                    typer.echo(printable(f"  {name}: {fact}"))
        trials = each["trials"]
        rows = [[t["id"][:_SHORT_ID], t["status"], _time(t["time_us"]), t["config"]] for t in trials]
        print_table(["trial", "status", "us", "config"], rows, [trial["detail"] for trial in trials])
        typer.echo()


@results.command()
@store_errors_explained()
@setup_errors_explained()
def clear(
    chosen: Chosen = None,
    trial: Annotated[str | None, typer.Option(metavar="ID", help="Forget only this trial's verdict.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Forget every result.")] = False,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Forget only results that have not been used for DAYS.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Forget results, or a single verdict. With TUNEPOOL_ADDRESS and no --older-than, that daemon forgets them too."""
    is_named = bool(chosen) or trial is not None
    if (everything and is_named) or not (everything or is_named or older_than is not None):
        fail("say what to forget: either results by name or id, or a --trial, or --older-than, or --all", status=2)
    if trial is None:
        _clear_results(chosen, older_than, as_json)
    elif older_than is None:
        _clear_trial(chosen, trial, as_json)
    else:
        fail("--older-than is for whole results, and cannot be given with --trial", status=2)


def _clear_results(chosen: list[str] | None, older_than: float | None, as_json: bool) -> None:
    listed = set(_problems(chosen))
    problems = _problems(chosen, with_empty=not chosen)
    if older_than is not None:
        if math.isnan(older_than):
            fail("--older-than must be a number of days", status=2)
        cutoff = time.time() - older_than * _SECONDS_A_DAY
        problems = [problem for problem, used_at in overview.last_used(_home(), problems).items() if used_at < cutoff]
    # What is old in this store may be in daily use by the daemon's other clients.
    with also_in_daemon(problems if older_than is None else []):
        forget_problems(_home(), (problem.id for problem in problems))
    _print_done("cleared", [problem for problem in problems if problem in listed], as_json)


def _clear_trial(chosen: list[str] | None, trial: str, as_json: bool) -> None:
    if len(trial) < _SHORTEST_ID:
        fail(f"give at least {_SHORTEST_ID} characters of the trial's id", status=2)
    matches = [
        (problem, stored, each)
        for problem, stored, _ in _recalled(chosen)
        for each in overview.trials(stored)
        if _begins(each["id"], trial)
    ]
    if len(matches) != 1:
        owners = ", ".join(dict.fromkeys(problem.id[:_SHORT_ID] for problem, _, _ in matches))
        fail(f"{trial!r} matches trials of {owners}: name one result" if matches else f"no trial has the id {trial!r}")
    ((problem, stored, found),) = matches
    with also_in_daemon([problem], found["id"]):
        forget_trial(_home(), problem, stored, found["id"])
    if as_json:
        _print_json({"cleared": [problem.id], "trial": found})
    else:
        typer.echo(printable(f"Forgot that {found['config']} of {problem.name} was {found['status']}."))


@results.command()
@store_errors_explained()
def export(
    file: Annotated[Path, typer.Argument(dir_okay=False)], chosen: Chosen = None, as_json: AsJson = False
) -> None:
    """Write results, all by default, into one file."""
    if not (problems := _problems(chosen)):
        fail(f"nothing is stored in {env.home()}")
    archive.write(_home(), problems, file, say)
    _print_done("exported", problems, as_json)


@results.command("import")
@store_errors_explained()
def import_results(file: Path, as_json: AsJson = False) -> None:
    """Add the results of an exported file. If it is damaged, nothing changes."""
    _print_done("imported", archive.read_into(_home(), file), as_json)


def _home() -> Store:
    return Store(env.home(), say)


def _begins(identifier: str, start: str) -> bool:
    return len(start) >= _SHORTEST_ID and identifier.startswith(start)


def _problems(chosen: list[str] | None, with_empty: bool = False) -> list[Problem]:
    with _home().up_to_date("read") as database:
        problems = database.problems(with_empty=with_empty)
    picked = set()
    for name in chosen or ():
        if not (matches := [problem for problem in problems if problem.name == name]):
            matches = [problem for problem in problems if _begins(problem.id, name)]
            if len(matches) != 1:
                fail(f"{len(matches) or 'no'} results in {env.home()} have the name or id {name!r}")
        picked.update(matches)
    return [problem for problem in problems if problem in picked or not chosen]


def _recalled(chosen: list[str] | None) -> Iterable[tuple[Problem, StoredResults, float]]:
    """Give each chosen result, with all that is stored of it and the time of its last use."""
    last_used = overview.last_used(_home(), _problems(chosen))
    with _home().up_to_date("read") as database:
        for problem, used_at in last_used.items():
            yield problem, database.load(problem.id), used_at


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.2f}"


def _print_nothing() -> None:
    typer.echo(f"Nothing is stored in {env.home()}.")


def _print_json(value: object) -> None:
    typer.echo(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    """A `do_bench` may answer infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_done(verb: str, problems: Sequence[Problem], as_json: bool) -> None:
    if as_json:
        _print_json({verb: [problem.id for problem in problems]})
    else:
        typer.echo(f"{verb.capitalize()} {len(problems)} result{'' if len(problems) == 1 else 's'}.")
