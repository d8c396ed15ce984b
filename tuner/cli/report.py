"""The command `tunepool report` makes an HTML page of results."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tunepool.cli.output import fail, printable


def report(
    file: Annotated[
        Path, typer.Argument(metavar="FILE.json", help="Read this file, which tunepool.export.to_json wrote.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE.html", help="Write the page here. The default is beside the JSON file."
        ),
    ] = None,
) -> None:
    """Make an HTML report from results that were exported as JSON."""
    # The other commands should not wait for these imports.
    from tunepool.reports.json_file import read_cases
    from tunepool.reports.page import write_page

    try:
        cases = read_cases(file)
        output = (output or file.with_suffix(".html")).expanduser()
        if os.path.realpath(output) == os.path.realpath(file):
            raise ValueError(f"the page would overwrite {file}: give it another name with -o")
        write_page(cases, output)
    except (ValueError, OSError) as error:
        fail(printable(str(error)))
    typer.echo(printable(f"Wrote {output}."))
