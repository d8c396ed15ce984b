"""`tunepool run`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from tunepool.cli.failure import fail, store_errors_explained
from tunepool.cli.relaunch import end_as, run_with_relaunches
from tunepool.protocol.errors import BadValue
from tunepool.runtime.host import env

_USAGE, _NOT_RUNNABLE, _NOT_FOUND = 2, 126, 127  # as in a shell
_ATTEMPTS = 10


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    checkpoint_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the store here, and launch the command again if a config faults in it."),
    ] = None,
    max_attempts: Annotated[
        int | None, typer.Option(metavar="N", min=1, help=f"Launch it at most N times; {_ATTEMPTS} by default.")
    ] = None,
    settings_file: Annotated[
        Path | None, typer.Option("--settings", metavar="FILE", help="A TOML file of options for kernels, by name.")
    ] = None,
) -> None:
    """Run a command so that Triton's autotuners search through tunepool, in it and in every Python that it starts."""
    if max_attempts is not None and checkpoint_dir is None:
        fail("--max-attempts needs --checkpoint-dir: without that, nothing is launched again", _USAGE)
    environment = env.with_python_path(Path(__file__).absolute().with_name("boot"))
    if chosen := settings_file or env.settings_file():
        environment[env.SETTINGS_FILE] = str(_validated(Path(chosen).expanduser().absolute()))
    try:
        if checkpoint_dir is not None:
            checkpoint = checkpoint_dir.expanduser().absolute()
            with store_errors_explained():
                end_as(run_with_relaunches(command, environment, checkpoint, max_attempts or _ATTEMPTS))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        # The command takes this process's place, so its streams, signals and exit status need no passing on.
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        fail(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", status)


def _validated(settings_file: Path) -> Path:
    from tunepool.api.settings_file import read_tables  # which only a command with settings should wait for

    try:
        read_tables(settings_file)
    except BadValue as error:
        fail(str(error), _USAGE)
    return settings_file
