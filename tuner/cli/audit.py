"""The command `tunepool audit` checks every config on every distinct launch of a program or a recording."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunepool.audit.plan import DEFAULT_REPEATS, Plan
from tunepool.cli.chosen import home_store
from tunepool.cli.output import USAGE_ERROR, exit_on_setup_error, exit_on_store_error, fail, print_json, warn
from tunepool.cli.run import (
    SettingsOption,
    exit_like_the_command,
    job_environment,
    refuse_missing_values,
    run_to_its_end,
    settings_variables,
)
from tunepool.cli.tune import pool_for_a_recording
from tunepool.pool import local
from tunepool.protocol.errors import BadState, BadValue
from tunepool.recordings.folder import Recording
from tunepool.runtime.host import env
from tunepool.store.errors import StoreError
from tunepool.store.store import is_part_of_a_store
from tunepool.text import printable

if TYPE_CHECKING:  # every command loads this file
    from tunepool.audit.accepted import Acceptance
    from tunepool.audit.findings import LaunchReport
    from tunepool.audit.summary import Summary

_FINDINGS = 1
_INCOMPLETE = 3


@exit_on_setup_error(_INCOMPLETE)
@exit_on_store_error(_INCOMPLETE)
def audit(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="DIR | -- COMMAND...", show_default=False)],
    max_launches: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Audit only the first N distinct launches of each kernel.")
    ] = None,
    compile_for: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Also compile every config for these GPUs, such as sm_80,sm_100."),
    ] = None,
    repeats: Annotated[
        int,
        typer.Option(metavar="N", min=2, help="Run and compare each config N times. More finds rarer races."),
    ] = DEFAULT_REPEATS,
    settings_file: SettingsOption = None,
    force: Annotated[bool, typer.Option("--force", help="Also audit the launches that have passed before.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result as JSON. The command's own output then goes to stderr.")
    ] = False,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write the result as JUnit XML.")
    ] = None,
    repros: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Write a reproducer for each finding here.")
    ] = None,
    devices: Annotated[
        str | None, typer.Option(metavar="LIST", help='Use these devices: "all", or names such as cuda:0,cuda:1.')
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Audit a recording on this GPU model, if the pool has several.")
    ] = None,
) -> None:
    """Run and check every config on every distinct launch of a command, or of the recording in DIR.

    The exit status is 1 if there is a finding, 3 if the audit itself has failed, and the command's own if that failed.
    """
    from tunepool.audit.summary import Summary
    from tunepool.runtime.triton.targets import targets_named

    refuse_missing_values(context)
    try:
        plan = Plan(max_launches, () if compile_for is None else targets_named(compile_for), repeats)
        if env.disabled():
            raise BadValue("TUNEPOOL_DISABLE is set, so no launch would be audited")
        if devices is not None:
            local.resolve(devices)
        for path in filter(None, [junit, repros]):
            _check_destination(path)
    except BadValue as error:
        fail(str(error), USAGE_ERROR)
    os.environ.update(settings_variables(settings_file))
    os.environ.update(env.for_an_audit(force, devices))
    env.allow_searches()
    with home_store().opened("write", create=True):
        if not os.access(env.home(), os.W_OK):  # this is refused before any work is done
            raise StoreError(f"cannot keep findings in {env.home()}, which is read-only. Set TUNEPOOL_HOME")

    returncode = 0
    folder = Path(command[0]).expanduser()
    if len(command) == 1 and folder.is_dir():
        reports = _audit_recording(Recording(folder.absolute()), plan, devices, gpu)
    elif gpu is not None:
        fail("--gpu is for a recording: a command is audited on the GPU model that it uses", USAGE_ERROR)
    else:
        reports, returncode = _audit_command(command, plan, prints_to_stderr=as_json)

    summary = Summary(reports, _accepted_for)
    is_complete = not any(report.has_failed for report in reports)
    if junit is not None:
        is_complete &= _write_junit(summary, junit)
    if repros is not None:
        is_complete &= _write_repros(summary, repros)
    _show(summary, as_json)
    if returncode:
        exit_like_the_command(returncode)
    if summary.fails:
        raise typer.Exit(_FINDINGS)
    if not is_complete:
        fail("the audit is incomplete, for the reasons above", _INCOMPLETE)


def _check_destination(path: Path) -> None:
    """Raise now if a file or folder could not be written once the audit is over."""
    if is_part_of_a_store(path):
        raise BadValue(f"cannot write {path}: it is part of a store")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadValue(f"cannot write {path}: {error.strerror}") from error


def _audit_command(command: list[str], plan: Plan, prints_to_stderr: bool) -> tuple[list["LaunchReport"], int]:
    """Run the command, and return the reports of its launches and its return code."""
    from tunepool.audit.folder import AuditFolder

    with tempfile.TemporaryDirectory(prefix="tunepool-audit-") as path:
        folder = AuditFolder(Path(path))
        folder.create(plan)
        environment = job_environment() | {env.AUDIT_FOLDER: path}
        returncode = run_to_its_end(command, environment, stdout=sys.stderr.fileno() if prints_to_stderr else None)
        return folder.reports(), returncode


def _audit_recording(recording: Recording, plan: Plan, devices: str | None, gpu: str | None) -> list["LaunchReport"]:
    by_file = recording.launches()
    if not by_file:
        return []
    with pool_for_a_recording(recording, by_file, devices) as pool:
        from tunepool.api.audited_recording import audit_recording

        try:
            return audit_recording(recording, list(by_file.values()), plan, pool, gpu)
        except BadState as error:
            fail(str(error), _INCOMPLETE)


def _accepted_for(module: str, kernel: str) -> list["Acceptance"]:
    from tunepool.api.settings import tables

    return [entry for table in tables() if table.matches(module, kernel) for entry in table.overrides.acceptances()]


def _write_repros(summary: "Summary", folder: Path) -> bool:
    """Write a reproducer of each finding's first launch and config, and return whether all of them are written."""
    from tunepool.repros.writing import write_repro

    store = home_store()
    with store.opened("read") as database:
        problems = {problem.id: problem for problem in database.problems()}
    names: Counter[str] = Counter()
    for group in summary.findings:
        launch, configs = group.launches[0]
        name = f"{launch.kernel}-{group.cause.value}"
        names[name] += 1
        if names[name] > 1:
            name += f"-{names[name]}"
        try:
            if launch.id not in problems:
                raise BadValue(
                    f"its audit is not in {store.folder}. The command may have set a TUNEPOOL_HOME of its own"
                )
            group.repro = str(write_repro(store, problems[launch.id], configs[0].trial, folder.absolute() / name))
        except (BadValue, StoreError) as error:
            warn(printable(f"there is no reproducer {name}: {error}"))
    return all(group.repro for group in summary.findings)


def _write_junit(summary: "Summary", path: Path) -> bool:
    """Write the JUnit file, and return whether it is written."""
    from tunepool.audit.junit import junit_of

    try:
        path.write_bytes(junit_of(summary))
    except OSError as error:
        warn(f"cannot write {path}: {error.strerror}")
        return False
    return True


def _show(summary: "Summary", as_json: bool) -> None:
    from tunepool.audit.text import summary_lines

    for line in summary_lines(summary):
        typer.echo(printable(line), err=as_json)
    if as_json:
        print_json(summary.as_json())
