"""The commands print their tables, JSON, warnings and errors through these functions."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

from tunepool.runtime.backends.cuda_driver import DriverError
from tunepool.store.errors import StoreError
from tunepool.text import printable

USAGE_ERROR = 2  # the exit status for wrong arguments
JsonOption = Annotated[bool, typer.Option("--json", help="Print the output as JSON.")]


def warn(text: str) -> None:
    """Print a message on stderr."""
    typer.echo(f"tunepool: {text}", err=True)


def fail(text: str, status: int = 1) -> NoReturn:
    """Print a message on stderr, and exit with this status."""
    warn(text)
    raise typer.Exit(status)


@contextmanager
def exit_on_store_error(status: int = 1) -> Iterator[None]:
    """Print a StoreError without a traceback, and exit."""
    try:
        yield
    except StoreError as error:
        fail(str(error), status)


@contextmanager
def exit_on_setup_error(status: int = 1) -> Iterator[None]:
    """Print an error about an address, a key, a device or a connection without a traceback, and exit."""
    try:
        yield
    except BrokenPipeError:
        raise  # A reader such as `head` has closed the pipe, and typer then exits quietly.
    except (ValueError, OSError, DriverError) as error:
        fail(str(error), status)


def format_time(microseconds: float | None) -> str:
    """Return a time as a table's cell has it, which is empty if there is none."""
    return "" if microseconds is None else f"{microseconds:,.2f}"


def print_json(value: object) -> None:
    """Print a value as indented JSON."""
    typer.echo(json.dumps(_without_infinities(value), indent=2))


def _without_infinities(value: Any) -> Any:
    """Replace each float that is not finite by None. A `do_bench` may return infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {name: _without_infinities(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_infinities(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def print_table(headings: list[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = ()) -> None:
    """Print aligned columns. A row is one line however wide it is, so that `grep` finds all of it.

    `notes` has a text for each row, if it is given, which is printed indented below the row.
    """
    lines = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    notes = notes or [""] * len(rows)
    for cells, note in zip(lines, ["", *notes], strict=True):
        typer.echo("  ".join(map(str.ljust, cells, widths)).rstrip())
        for line in note.splitlines():
            typer.echo(f"    {printable(line)}")
