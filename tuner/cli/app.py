"""This module assembles the `tunepool` command. Each subcommand's docstring is its help text."""

from typing import Annotated

import typer

from tunepool.cli.audit import audit
from tunepool.cli.cancel import cancel
from tunepool.cli.daemon import keygen, serve, worker
from tunepool.cli.demo import demo
from tunepool.cli.diff import diff
from tunepool.cli.prune import prune
from tunepool.cli.report import report
from tunepool.cli.repro import repro
from tunepool.cli.results import results
from tunepool.cli.run import CONTEXT_SETTINGS, run
from tunepool.cli.status import status
from tunepool.cli.tune import tune
from tunepool.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command(context_settings=CONTEXT_SETTINGS)(run)
for command in (tune, audit, serve, worker, status, cancel, keygen, report):
    app.command()(command)
results.command()(repro)
results.command()(prune)
results.command()(diff)
app.add_typer(results, name="results")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tunepool {__version__}")
        raise typer.Exit


@app.callback()
def tunepool(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """tunepool is a fast GPU kernel autotuner that survives configs that crash."""
