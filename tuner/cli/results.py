"""The command `tunepool results` works on stored results.

What these commands call a result is a `Problem` in the store: one kernel, key and GPU model.
"""

import math
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from tunepool.cli.chosen import (
    ChosenArgument,
    check_trial_prefix,
    find_problems,
    find_some_problems,
    home_store,
    load_results,
    on_gpu,
    require_one_trial,
)
from tunepool.cli.export import Format, ship, write_archive
from tunepool.cli.output import (
    USAGE_ERROR,
    JsonOption,
    exit_on_setup_error,
    exit_on_store_error,
    fail,
    format_time,
    print_json,
    print_table,
    warn,
)
from tunepool.pool.pool import also_in_daemon
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import SHORT_ID_LENGTH, Problem
from tunepool.recordings import kept
from tunepool.runtime.host import env
from tunepool.store import archive, overview
from tunepool.store.clearing import forget_problems, forget_trial
from tunepool.store.records import AUDIT, is_audit
from tunepool.store.store import INPUTS_FOLDER
from tunepool.text import counted, printable

results = typer.Typer(no_args_is_help=True, help="Inspect, clear, export, import or compare results in TUNEPOOL_HOME.")

_SECONDS_PER_DAY = 86_400
# `show` has a column with this heading and format for each resource that one of a result's trials has.
_RESOURCE_COLUMNS = {
    "registers": ("registers", "d"),
    "spills": ("spills", ",d"),
    "shared_memory": ("shared", ",d"),
    "occupancy": ("occupancy", ".1%"),
}


@results.command("list")
@exit_on_store_error()
def list_results(chosen: ChosenArgument = None, as_json: JsonOption = False) -> None:
    """Print one line for each result, which is one kernel, key and GPU model."""
    summaries = [overview.summary(*result) for result in load_results(chosen)]
    if as_json:
        print_json(summaries)
    elif not summaries:
        _print_empty_store()
    else:
        headings = ["id", "name", "key", "model", "triton", "last used", "timed", "failed", "us", "best"]
        print_table(headings, [_summary_row(summary) for summary in summaries])


def _summary_row(summary: dict[str, Any]) -> list[object]:
    last_used = datetime.fromisoformat(summary["last_used"]).astimezone()
    no_winner = f"audit, {summary['passed']} passed" if summary["origin"] == AUDIT else "none"
    best = summary["best"] or {"time_us": None, "config": no_winner}
    return [
        summary["id"][:SHORT_ID_LENGTH],
        summary["name"],
        summary["key"],
        summary["model"],
        summary["triton"] or "unknown",
        f"{last_used:%Y-%m-%d %H:%M}",
        summary["timed"],
        summary["failed"],
        format_time(best["time_us"]),
        best["config"],
    ]


@results.command()
@exit_on_store_error()
def show(chosen: ChosenArgument = None, as_json: JsonOption = False) -> None:
    """Print every trial of each result, with its time and resources, or the reason why it failed."""
    found = [overview.details(env.home(), *result, on_error=warn) for result in load_results(chosen)]
    if as_json:
        print_json(found)
    elif not found:
        _print_empty_store()
    else:
        for details in found:
            _print_details(details)


def _print_details(details: dict[str, Any]) -> None:
    short_id = details["id"][:SHORT_ID_LENGTH]
    typer.echo(printable(f"{short_id}  {details['name']}, key {details['key']}, on {details['model']}"))
    best = details["best"]
    if best:
        facts = {
            "best": best["config"],
            "verified by": best["verified"],
            "reference": f"{format_time(best['reference_us'])} us" if best["reference_us"] else None,
            "folder": best["folder"],
        }
        for name, fact in facts.items():
            if fact:
                typer.echo(printable(f"  {name}: {fact}"))
    trials = details["trials"]
    columns = {
        "trial": [trial["id"][:SHORT_ID_LENGTH] for trial in trials],
        "status": [trial["status"] for trial in trials],
    }
    if details["origin"] == AUDIT:
        typer.echo(f"  audit: {details['passed']} passed, {details['failed']} failed")
    else:
        columns["us"] = [format_time(trial["time_us"]) for trial in trials]
    for name, (heading, form) in _RESOURCE_COLUMNS.items():
        if any(trial[name] is not None for trial in trials):
            columns[heading] = ["" if trial[name] is None else format(trial[name], form) for trial in trials]
    columns["config"] = [trial["config"] for trial in trials]
    print_table(list(columns), list(zip(*columns.values(), strict=True)), notes=[trial["detail"] for trial in trials])
    typer.echo()


@results.command()
@exit_on_store_error()
@exit_on_setup_error()
def clear(
    chosen: ChosenArgument = None,
    trial: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Forget only this trial's failures, or its timing if it has not failed."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Forget every result.")] = False,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Forget only the results that have not been used for this many days."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Forget results, or a single trial.

    If TUNEPOOL_ADDRESS is set, that daemon forgets them too, unless you give --older-than.
    """
    is_named = bool(chosen) or trial is not None
    is_contradictory = everything and is_named
    is_unspecified = not everything and not is_named and older_than is None
    if is_contradictory or is_unspecified:
        fail("say what to forget: either results by name or id, or a --trial, or --older-than, or --all", USAGE_ERROR)
    if trial is None:
        _clear_results(chosen, older_than, as_json)
    elif older_than is None:
        _clear_trial(chosen, trial, as_json)
    else:
        fail("--older-than is for whole results, and cannot be given with --trial", USAGE_ERROR)


def _clear_results(chosen: list[str] | None, older_than: float | None, as_json: bool) -> None:
    # Problems that `list` does not show, such as passed audits, are cleared too. They do not count as results.
    listed = set(find_problems(None))
    problems = find_problems(chosen, with_empty=True)
    if older_than is not None:
        if math.isnan(older_than):
            fail("--older-than must be a number of days", USAGE_ERROR)
        cutoff = time.time() - older_than * _SECONDS_PER_DAY
        last_used = overview.last_used(home_store(), problems)
        problems = [problem for problem in problems if last_used[problem] < cutoff]
    # A result that is old in this store may be in daily use by the daemon's other clients.
    with also_in_daemon(problems if older_than is None else []):
        # The inputs go first, since once a result is forgotten no command could name them again.
        _forget_inputs(problems)
        forget_problems(home_store(), (problem.id for problem in problems))
    _print_done("cleared", [problem for problem in problems if problem in listed], as_json)
    audits = sum(is_audit(problem) for problem in problems if problem not in listed)
    if audits and not as_json:
        typer.echo(f"Forgot {counted(audits, 'audit')} that had found nothing.")


def _forget_inputs(problems: Sequence[Problem]) -> None:
    try:
        kept.forget(env.home(), (problem.id for problem in problems))
    except (OSError, BadValue) as error:
        fail(printable(f"cannot delete the inputs in {env.home() / INPUTS_FOLDER}, so no result is cleared: {error}"))


def _clear_trial(chosen: list[str] | None, id_prefix: str, as_json: bool) -> None:
    check_trial_prefix(id_prefix)
    matches = [
        (problem, stored, trial)
        for problem, stored, _, description in load_results(chosen)
        for trial in overview.trials(stored, description)
        if trial["id"].startswith(id_prefix)
    ]
    require_one_trial(id_prefix, [problem for problem, _, _ in matches])
    problem, stored, trial = matches[0]
    with also_in_daemon([problem], trial["id"]):
        forget_trial(home_store(), problem, stored, trial["id"])
    if as_json:
        print_json({"cleared": [problem.id], "trial": trial})
    else:
        typer.echo(printable(f"Forgot that {trial['config']} of {problem.name} was {trial['status']}."))


@results.command()
@exit_on_store_error()
@exit_on_setup_error()
def export(
    target: Annotated[Path, typer.Argument(help="Write to this file, or for triton and fla into this folder.")],
    chosen: ChosenArgument = None,
    form: Annotated[
        Format,
        typer.Option(
            "--format",
            help="Write an archive for another store, a table to ship, Triton's autotune cache, or fla's config files.",
        ),
    ] = Format.ARCHIVE,
    loader: Annotated[
        Path | None,
        typer.Option(metavar="FILE.py", help="Also write a module that reads the table without tunepool."),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Export only the results of this GPU model. A part of its name will do."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write the chosen results, or by default all of them, for another store or for programs without tunepool."""
    if loader is not None and form is not Format.TABLE:
        fail("--loader is for a table: give --format table too", USAGE_ERROR)
    problems = find_some_problems(chosen)
    if gpu is not None:
        problems = on_gpu(problems, gpu)
    if form is Format.ARCHIVE:
        write_archive(problems, target)
        _print_done("exported", problems, as_json)
        return
    done = ship(problems, target, form, loader)
    if as_json:
        print_json(done)
    else:
        _print_count("exported", len(done["exported"]))


@results.command("import")
@exit_on_store_error()
def import_results(
    file: Annotated[Path, typer.Argument(help="Read this archive, which `tunepool results export` wrote.")],
    as_json: JsonOption = False,
) -> None:
    """Add the results in an archive to the store. If the archive is damaged, nothing changes."""
    _print_done("imported", archive.read_into(home_store(), file), as_json)


def _print_empty_store() -> None:
    typer.echo(f"Nothing is stored in {env.home()}.")


def _print_done(verb: str, problems: Sequence[Problem], as_json: bool) -> None:
    if as_json:
        print_json({verb: [problem.id for problem in problems]})
    else:
        _print_count(verb, len(problems))


def _print_count(verb: str, count: int) -> None:
    typer.echo(f"{verb.capitalize()} {counted(count, 'result')}.")
