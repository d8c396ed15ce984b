"""The command `tunepool results repro` writes a script that shows one trial's failure."""

from pathlib import Path
from typing import Annotated

import typer

from tunepool.cli.chosen import ChosenArgument, check_trial_prefix, find_problems, home_store, require_one_trial
from tunepool.cli.output import exit_on_store_error, fail
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Problem
from tunepool.repros.writing import write_repro
from tunepool.text import printable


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
    """Return the problem and whole id of the one trial whose id begins so. Passed ones count only if none failed."""
    check_trial_prefix(id_prefix)
    problems = find_problems(chosen)
    with home_store().opened("read") as database:
        records = [
            (problem, record)
            for problem in problems
            for record in database.load(problem.id).records.values()
            if record.trial.startswith(id_prefix)
        ]
    failed = [(problem, record) for problem, record in records if record.outcome.status.is_failure]
    matches = list(dict.fromkeys((problem, record.trial) for problem, record in failed or records))
    require_one_trial(id_prefix, [problem for problem, _ in matches])
    return matches[0]
