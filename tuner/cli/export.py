"""These functions carry out `tunepool results export` for each format, and say what was left out."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from tunepool.cli.chosen import home_store
from tunepool.cli.output import USAGE_ERROR, fail, warn
from tunepool.protocol.types import Problem
from tunepool.store import archive
from tunepool.store.store import is_part_of_a_store
from tunepool.text import printable

_BEFORE_JSON = b"\xef\xbb\xbf\xfe\xff\0 \t\r\n"  # byte order marks, UTF-16's zeros and white space


class Format(str, enum.Enum):
    """A format says who can read an export."""

    ARCHIVE = "archive"
    TABLE = "table"
    TRITON = "triton"
    FLA = "fla"


def write_archive(problems: Sequence[Problem], target: Path) -> None:
    """Write an archive, unless that would overwrite a table because `--format` was forgotten."""
    if target.is_dir():
        fail(printable(f"{target} is a folder. An archive is a file; for a folder give --format"), USAGE_ERROR)
    if target.is_file():
        with target.open("rb") as file:
            is_json = file.read(4096).lstrip(_BEFORE_JSON).startswith(b"{")
        if is_json and not is_part_of_a_store(target):
            fail(printable(f"an archive would overwrite the JSON in {target}. For a table give --format table"))
    archive.write(home_store(), problems, target, warn)
    if target.suffix == ".json":
        warn(printable(f"{target} is a zip archive, despite its name. For a table remove it, and give --format table"))


def ship(problems: Sequence[Problem], target: Path, form: Format, loader: Path | None) -> dict[str, Any]:
    """Export the problems' winners for others to read, and return the object that `--json` prints."""
    # The other commands should not wait for these imports.
    from tunepool.reports.fla import add_fla_configs
    from tunepool.reports.shipping import Shipment
    from tunepool.reports.table_file import add_table
    from tunepool.reports.triton_cache import add_triton_cache

    target = target.expanduser()
    shipment = Shipment(home_store(), warn)
    shipment.load(problems)
    if form is Format.TABLE:
        add_table(shipment, target, loader and loader.expanduser())
    elif form is Format.TRITON:
        add_triton_cache(shipment, target)
    else:
        add_fla_configs(shipment, target)
    _warn_by_kernel("left out", shipment.left_out)
    if not shipment.files and not shipment.removed:
        fail("no result can be exported in this format, so nothing was written")
    shipment.write()
    _warn_by_kernel("exported", dict.fromkeys(shipment.unverified, "nothing has verified its winner's outputs"))
    for note in shipment.notes:
        first, *rest = map(printable, note.splitlines())
        warn(first)
        for line in rest:
            typer.echo(line, err=True)
    return {
        "exported": [problem.id for problem in shipment.exported],
        "unverified": [problem.id for problem in shipment.unverified],
        "left_out": {problem.id: reason for problem, reason in shipment.left_out.items()},
        "files": [str(path) for path in shipment.files],
    }


def _warn_by_kernel(verb: str, reasons: dict[Problem, str]) -> None:
    """Print one line for each kernel, GPU model and reason."""
    groups = defaultdict(list)
    for problem, reason in reasons.items():
        groups[problem.name, problem.model, reason].append(problem)
    for (name, model, reason), problems in sorted(groups.items()):
        keys = f"key {problems[0].key}" if len(problems) == 1 else f"{len(problems)} keys"
        warn(printable(f"{verb} {name} on {model}, {keys}: {reason}"))
