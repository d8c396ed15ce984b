"""The command `tunepool report` makes an HTML page of the results in the store, or of those in a JSON export."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tunepool.cli.chosen import find_some_problems, home_store
from tunepool.cli.output import USAGE_ERROR, exit_on_store_error, fail, warn
from tunepool.text import printable

_DEFAULT_PAGE = Path("tunepool-report.html")


@exit_on_store_error()
def report(
    chosen: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RESULT]... | FILE.json",
            help="Choose stored results by their kernel's name, or by the first four or more characters of their id. "
            "The default is all of them. Or give one file that tunepool.export.to_json wrote.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE.html",
            help=f"Write the page here. The default is {_DEFAULT_PAGE}, or for a JSON file a page beside it.",
        ),
    ] = None,
) -> None:
    """Make an HTML report of the results in TUNEPOOL_HOME, or of results that were exported as JSON."""
    chosen = chosen or []
    files = [name for name in chosen if _is_a_file(name)]
    if files and len(chosen) > 1:
        fail(printable(f"{files[0]} names a file: give either one file, or results by name or id"), USAGE_ERROR)
    try:
        page = _report_on_file(Path(files[0]), output) if files else _report_on_store(chosen, output or _DEFAULT_PAGE)
    except (ValueError, OSError) as error:
        fail(printable(str(error)))
    typer.echo(printable(f"Wrote {page}."))


def _is_a_file(name: str) -> bool:
    """Return whether an argument means a file. A folder does not, since it may well be named after its kernel."""
    if os.sep in name or name.lower().endswith(".json"):
        return True
    return os.path.exists(name) and not os.path.isdir(name)


def _report_on_file(file: Path, output: Path | None) -> Path:
    # The other commands should not wait for these imports.
    from tunepool.reports.json_file import read_cases
    from tunepool.reports.kernels import by_kernel
    from tunepool.reports.page import write_page

    cases = read_cases(file)
    output = (output or file.with_suffix(".html")).expanduser()
    if os.path.realpath(output) == os.path.realpath(file):
        raise ValueError(f"the page would overwrite {file}: give it another name with -o")
    return write_page(by_kernel(cases), output)


def _report_on_store(chosen: list[str], output: Path) -> Path:
    from tunepool.reports.page import write_page
    from tunepool.reports.stored import stored_kernels

    problems = find_some_problems(chosen)
    return write_page(stored_kernels(home_store(), problems, warn), output, is_of_store=True)
