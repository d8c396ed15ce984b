"""The command `tunepool run` starts a program whose Triton autotuners search through tunepool.

It puts `boot/sitecustomize.py` on the program's path, and gives its processes an id by which they share a pool. With
--checkpoint-dir it also supervises the program, and launches it again after a config has faulted in it.
"""

import os
import resource
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tunepool.cli.output import USAGE_ERROR, exit_on_store_error, fail, warn
from tunepool.pool import early
from tunepool.protocol.errors import BadValue
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import FAULT_SIGNALS, describe_exit, die_with_parent
from tunepool.store import journal
from tunepool.store.database import FILE_NAME
from tunepool.store.records import Change, LaunchScope, SaveRecord
from tunepool.store.store import Store

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # options after the command's name are the command's
# A shell has the same exit statuses.
_NOT_RUNNABLE = 126
_NOT_FOUND = 127
_DEFAULT_ATTEMPTS = 10
_STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_AWAITED_SIGNALS = {*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCHLD}

SettingsOption = Annotated[
    Path | None,
    typer.Option("--settings", metavar="FILE", help="Read options for kernels, by name, from this TOML file."),
]


def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    checkpoint_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep the store in this folder, and launch the command again if a config crashes it."
        ),
    ] = None,
    max_attempts: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help=f"Launch the command at most N times. The default is {_DEFAULT_ATTEMPTS}."
        ),
    ] = None,
    settings_file: SettingsOption = None,
    frozen: Annotated[
        bool, typer.Option("--frozen", help="Never search. A key without a result gets the nearest key's winner.")
    ] = False,
    record: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Never search, and save each launch without a result for `tunepool tune`."),
    ] = None,
    record_limit: Annotated[
        int | None,
        typer.Option(
            metavar="MIB", min=1, help=f"Let the recording hold this much. The default is {env.DEFAULT_RECORDING_MIB}."
        ),
    ] = None,
    table_file: Annotated[
        Path | None, typer.Option("--table", metavar="FILE", help="Use the picks of this table in place of searches.")
    ] = None,
) -> None:
    """Run a command so that Triton's autotuners search through tunepool, in it and in every Python that it starts."""
    refuse_missing_values(context)
    if max_attempts is not None and checkpoint_dir is None:
        fail("--max-attempts needs --checkpoint-dir: without that, nothing is launched again", USAGE_ERROR)
    environment = job_environment() | settings_variables(settings_file)
    checkpoint = None if checkpoint_dir is None else checkpoint_dir.expanduser().absolute()
    try:
        environment |= _table_variables(table_file or env.table())
        environment |= _recording_variables(record or env.recording(), record_limit)
        may_search = not (frozen or record or table_file)
        folder = os.readlink("/proc/self/cwd")  # `os.getcwd` raises if it has been deleted
        environment |= env.for_early_start(may_search and early.is_worthwhile(checkpoint, folder, *command))
    except BadValue as error:
        fail(str(error), USAGE_ERROR)
    if frozen:
        environment[env.FROZEN] = "1"
    with _exit_if_not_runnable(command):
        if checkpoint is None:
            _exec(command, environment)
        if (frozen or env.frozen()) and not (checkpoint / FILE_NAME).exists():
            warn(f"{checkpoint} is this frozen program's store, and is empty. Tune with it as TUNEPOOL_HOME first")
        with exit_on_store_error():
            returncode = _run_with_relaunches(command, environment, checkpoint, max_attempts or _DEFAULT_ATTEMPTS)
        exit_like_the_command(returncode)


def refuse_missing_values(context: typer.Context) -> None:
    """Exit if an option has taken the `--` before the command for its value."""
    for option in context.command.params:
        if str(context.params[str(option.name)]) == "--":
            fail(f"{option.opts[0]} needs a value before the --", USAGE_ERROR)


def job_environment() -> dict[str, str]:
    """Return the variables under which a command's Triton autotuners go through tunepool, and share a pool."""
    return env.with_python_path(Path(__file__).absolute().with_name("boot")) | env.for_job(uuid.uuid4().hex)


def run_to_its_end(command: list[str], environment: Mapping[str, str], stdout: int | None) -> int:
    """Run the command with this descriptor for its output, forward signals to it, and return its return code."""
    with _exit_if_not_runnable(command):
        original_mask = _await_signals()
        try:
            returncode, _ = _run_once(command, environment, original_mask, stdout)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
    return returncode


@contextmanager
def _exit_if_not_runnable(command: list[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        is_a_script = command[0].endswith(".py") and os.path.isfile(command[0])
        advice = ". Put `python` before a script's name" if is_a_script else ""
        fail(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}{advice}", status)


# Each of these three checks its file before the command does any work, and imports only what it needs.


def settings_variables(given: Path | None) -> dict[str, str]:
    """Return the variable that names the settings file, if there is one. Exit if the file is invalid."""
    name = given or env.settings_file()
    if not name:
        return {}
    from tunepool.api.settings import read_tables

    path = Path(name).expanduser().absolute()
    try:
        read_tables(path)
    except BadValue as error:
        fail(str(error), USAGE_ERROR)
    return {env.SETTINGS_FILE: str(path)}


def _table_variables(file: Path | None) -> dict[str, str]:
    if file is None:
        return {}
    from tunepool.tables import table

    path = file.expanduser().absolute()
    table.read(path)
    return {env.TABLE: str(path)}


def _recording_variables(folder: Path | None, limit_mib: int | None) -> dict[str, str]:
    if folder is None:
        if limit_mib is not None:
            raise BadValue("--record-limit needs --record")
        return {}
    from tunepool.recordings.folder import Recording

    path = folder.expanduser().absolute()
    variables = {env.RECORDING: str(path), env.RECORDING_LIMIT: str(limit_mib or env.recording_limit() >> 20)}
    recording = Recording(path)
    recording.create()
    try:
        recording.remove_unused()
    except OSError as error:
        raise BadValue(f"cannot record into {path}: {error.strerror}") from error
    return variables


def _exec(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process by the command, so that its streams, signals and exit status need no forwarding."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def _run_with_relaunches(command: list[str], environment: Mapping[str, str], checkpoint: Path, attempts: int) -> int:
    """Launch the command until it ends for another reason than a config's fault, and return its last return code."""
    store = Store(checkpoint, warn)
    first_launched_at = time.time()
    with store.opened("write", create=True):
        pass  # A store that cannot be used is refused before the command has done any work.
    original_mask = _await_signals()
    for attempt in range(1, attempts + 1):
        # The command appends a journal line to this file when a config faults in it.
        with tempfile.NamedTemporaryFile(prefix="tunepool-report-") as report:
            variables = env.for_attempt(checkpoint, Path(report.name), first_launched_at if attempt > 1 else None)
            returncode, asked_to_stop = _run_once(command, {**environment, **variables}, original_mask)
            changes = journal.changes_in(Path(report.name), warn)
        faulty = _faulty_configs(changes)
        was_killed = returncode < 0 and -returncode not in FAULT_SIGNALS
        if returncode == 0 or not faulty or was_killed or asked_to_stop or signal.sigpending() & _STOP_SIGNALS:
            return returncode
        store.apply(changes)
        if attempt < attempts:
            next_step = f"Launching it again: attempt {attempt + 1} of {attempts}"
        else:
            next_step = "That was the last"
        warn(f"the command {describe_exit(returncode)} after a fault in {'; '.join(faulty)}. {next_step}.")
    fail(
        f"giving up after {attempts} attempts, each ended by a config that faulted and is marked bad in {checkpoint}. "
        "Check the kernel's inputs. If they are sound, run the command again to go on, or raise --max-attempts."
    )


def _faulty_configs(changes: list[Change]) -> list[str]:
    """Name each config that the command reported as having faulted in it, with its kernel and without repeats."""
    names = [
        f"{change.record.label} of {change.problem.name}"
        for change in changes
        if isinstance(change, SaveRecord) and change.record.launch == LaunchScope.IN_CALLER
    ]
    return list(dict.fromkeys(names))


def _await_signals() -> set[int | signal.Signals]:
    """Block the signals that `_run_once` waits for, and return the signal mask as it was."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the exit status would be lost.
    return signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)


def _run_once(
    command: list[str], environment: Mapping[str, str], mask: set[int | signal.Signals], stdout: int | None = None
) -> tuple[int, bool]:
    """Run the command with this signal mask, and forward signals to it.

    Return its return code, and whether one of the signals asked it to stop.
    """
    parent = os.getpid()

    def prepare_child() -> None:
        die_with_parent(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    process = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False, preexec_fn=prepare_child)
    asked_to_stop = False
    while process.poll() is None:
        info = signal.sigwaitinfo(_AWAITED_SIGNALS)
        number = info.si_signo
        if number == signal.SIGCHLD:
            continue
        if number in _STOP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            asked_to_stop = True
        # The kernel sends the keyboard's signals to the whole process group, so the command already has them.
        from_keyboard = info.si_code > 0 and number in (signal.SIGINT, signal.SIGQUIT)
        if not from_keyboard:
            process.send_signal(number)
    return process.returncode, asked_to_stop


def exit_like_the_command(returncode: int) -> NoReturn:
    """End this process with the command's exit status, or by the signal that ended the command."""
    if returncode >= 0:
        raise SystemExit(returncode)
    number = -returncode
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # This process's core dump must not replace the command's.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # A container's first process survives its own signals.
