"""The command `tunepool tune` tunes the launches that `tunepool run --record` has saved."""

import gc
import importlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from tunepool.cli.chosen import home_store
from tunepool.cli.daemon import KeyOption, ServerKeyOption
from tunepool.cli.output import USAGE_ERROR, exit_on_setup_error, exit_on_store_error, fail
from tunepool.cli.run import SettingsOption, settings_variables
from tunepool.pool.pool import Pool, connect
from tunepool.protocol.errors import BadState
from tunepool.recordings.folder import Recording, SavedLaunch
from tunepool.results import Result
from tunepool.runtime.host import env
from tunepool.text import counted, printable


@exit_on_setup_error()
@exit_on_store_error()
def tune(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Tune the recording in this folder.")],
    devices: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help='Use these devices: "all", or names such as cuda:0,cuda:1. The default is one GPU.'
        ),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Tune for this GPU model, if the pool has several.")
    ] = None,
    settings_file: SettingsOption = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Write an HTML report here, or JSON if the name ends in .json."
        ),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            "--connect", metavar="ADDRESS", help="Use the daemon at this address. The default is TUNEPOOL_ADDRESS."
        ),
    ] = None,
    key: KeyOption = None,
    server_key: ServerKeyOption = None,
) -> None:
    """Tune all the launches of a recording side by side, and store their results. It resumes where it was stopped.

    It starts a pool of its own, unless --connect or TUNEPOOL_ADDRESS names a daemon.
    A recording holds code, which this runs.
    """
    began = time.monotonic()
    if devices is not None and address is not None:
        fail("a daemon has its own devices: give either --devices or --connect", USAGE_ERROR)
    os.environ.update(settings_variables(settings_file))
    env.allow_searches()
    recording = Recording(folder.expanduser().absolute())
    by_file = recording.launches()
    launches = list(by_file.values())
    if not launches:
        typer.echo(printable(f"{recording.path} has no launches, so there is nothing to tune."))
        return
    with pool_for_a_recording(recording, by_file, devices, address, key, server_key) as pool:
        from tunepool.api.recording import tune_recording

        try:
            results = tune_recording(recording, launches, pool, gpu)
        except BadState as error:
            fail(str(error))
    tuned = [(launch, result) for launch, result in zip(launches, results, strict=True) if result is not None]
    if not tuned:
        typer.echo("No launch needed a search, so there is no report. Any variants have their binaries now.")
        return
    typer.echo(printable(_summary([result for _, result in tuned], time.monotonic() - began)))
    if report is not None:
        _write_report(tuned, report)
    if any(result.best is None for _, result in tuned):
        raise typer.Exit(1)


@contextmanager
def pool_for_a_recording(
    recording: Recording,
    launches: Mapping[Path, SavedLaunch],
    devices: str | None,
    address: str | None = None,
    key: Path | None = None,
    server_key: Path | None = None,
) -> Iterator[Pool]:
    """Check a recording's files and the store, and give a pool of these devices or else the daemon, if one is named."""
    if env.settings_file() is not None:
        sys.path.append(os.getcwd())  # for the functions that the file names
    # The pool's devices and the import of Triton depend on whether the kernels are interpreted.
    env.adopt_recorded(list(launches.values())[-1].variables)
    uses_daemon = devices is None and (address or env.address())
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_import_torch)  # no compile can start before this is done; the next import repeats any error
            recording.verify(launches)
            with home_store().opened("write", create=True):
                pass  # a store that cannot be used is refused before any work is done
            pool = connect(address, key=key, server_key=server_key) if uses_daemon else Pool(devices)
            stack.callback(pool.close)
        yield pool


def _import_torch() -> None:
    gc.disable()  # collections would take a sixth of the time
    try:
        importlib.import_module("torch")
    finally:
        gc.enable()
    # They would also delay the exit. Triton's objects must not be frozen, since it would report them as leaked.
    if "triton" not in sys.modules:
        gc.freeze()


def _summary(results: Sequence[Result], seconds: float) -> str:
    stored = sum(result.cache_hit for result in results)
    failed = sum(result.best is None for result in results)
    counts = f"{len(results) - stored - failed} tuned, {stored} stored already, {failed} failed"
    models = " and ".join(sorted({result.gpu for result in results}))
    launches = counted(len(results), "launch", "es")
    return f"{launches} on {models} in {seconds:.1f} s: {counts}. The results are in {env.home()}."


def _write_report(tuned: Sequence[tuple[SavedLaunch, Result]], path: Path) -> None:
    from tunepool.export import to_html, to_json

    by_label: dict[str, Result] = {}
    for launch, result in tuned:
        # The page compares the results of one name, which kernels of different modules may share.
        if any(other.name == launch.name and other.module != launch.module for other, _ in tuned):
            launch = structs.replace(launch, name=f"{launch.module}.{launch.name}")
        label = launch.title
        while label in by_label:  # launches of one key may differ in their dtypes or alignment
            label = f"{launch.title}, launch {len(by_label) + 1}"
        by_label[label] = replace(result, name=launch.name)
    write = to_json if path.suffix.lower() == ".json" else to_html
    typer.echo(printable(f"Wrote {write(by_label, path)}."))
