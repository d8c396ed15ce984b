"""The command `tunepool results repro` writes a script that shows one trial's failure."""

from pathlib import Path
from typing import Annotated

import typer

from tunepool.cli.chosen import MIN_ID_LENGTH, ChosenArgument, home_store, load_results
from tunepool.cli.output import USAGE_ERROR, exit_on_store_error, fail
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import SHORT_ID_LENGTH, Problem
from tunepool.repros.writing import write_repro
from tunepool.results import printable


@exit_on_store_error()
def repro(
    trial: Annotated[str, typer.Option(metavar="ID", help="Reproduce this trial, whose id `results show` prints.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Write the files into this folder.")],
    chosen: ChosenArgument = None,
    recording: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Take the inputs from this recording of `tunepool run --record`."),
    ] = None,
) -> None:
    """Write a script and its inputs, which show a trial's failure with only torch and Triton.

    A recording holds code, which this runs.
    """
    problem, whole_id = _find_trial(chosen, trial)
    try:
        script = write_repro(home_store(), problem, whole_id, output, recording)
    except BadValue as error:
        fail(printable(str(error)))
    typer.echo(printable(f"Wrote {script}. Its first lines say how to run it."))


def _find_trial(chosen: list[str] | None, id_prefix: str) -> tuple[Problem, str]:
    """Return the one trial whose id begins so, after its problem. Trials that have passed count only if none failed."""
    if len(id_prefix) < MIN_ID_LENGTH:
        fail(f"give at least {MIN_ID_LENGTH} characters of the trial's id", USAGE_ERROR)
    records = [
        (problem, record)
        for problem, stored, _ in load_results(chosen)
        for record in stored.records.values()
        if record.trial.startswith(id_prefix)
    ]
    failed = [(problem, record) for problem, record in records if record.outcome.status.is_failure]
    matches = list(dict.fromkeys((problem, record.trial) for problem, record in failed or records))
    if not matches:
        fail(f"no trial has the id {id_prefix!r}")
    problem_ids = dict.fromkeys(problem.id[:SHORT_ID_LENGTH] for problem, _ in matches)
    if len(problem_ids) > 1:
        fail(f"{id_prefix!r} matches trials of {', '.join(problem_ids)}: name one result")
    if len(matches) > 1:
        fail(f"{id_prefix!r} matches {len(matches)} trials: give more of the id")
    return matches[0]
