"""`tunepool run`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from tunepool.protocol import settings

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # as in a shell


def run(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)]) -> None:
    """Run a command so that Triton's autotuners search through tunepool, in it and in every Python that it starts."""
    environment = settings.with_python_path(Path(__file__).absolute().with_name("boot"))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command takes this process's place, so its streams, signals and exit status need no passing on.
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        typer.echo(f"tunepool: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", err=True)
        raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE) from None
