"""This module writes results as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tunepool.reports.cases import RESOURCES, ExportedCase, Results, as_text, cases_of, parameter_names
from tunepool.reports.files import AnyPath, write_export

# The parameters' columns come between these two groups.
_FIRST_COLUMNS = ("case", "status", "time_us", "best", "baseline")
_LAST_COLUMNS = ("samples", "compile_s", "name", "gpu", "timer", "detail")
# A spreadsheet would change or evaluate text that matches this.
_NOT_READ_AS_TEXT = re.compile(
    r"""[\t\r\n']
    | \s* [-=+@\uff0d\uff1d\uff0b\uff20]                # a formula, also in full width
    | [\s($.]* \d [-+\d\s.,:/%)e]* $ | (true|false) $   # a number, a date or a truth value
    """,
    re.VERBOSE | re.IGNORECASE,
)


def to_csv(results: Results, path: AnyPath) -> Path:
    """Write a row for each trial and for each failed case, with a column for each parameter. Return the path."""
    cases = cases_of(results)
    trials = [trial for case in cases for trial in case.trials]
    resources = RESOURCES if any(trial.has_resources for trial in trials) else ()
    parameter_headings = _headings(parameter_names(trials), {*_FIRST_COLUMNS, *_LAST_COLUMNS}, "config.")
    # A parameter such as `occupancy` keeps its heading, since programs read it from files that have no resources too.
    resource_headings = _headings(resources, parameter_headings.values(), "trial.")
    headings = [*_FIRST_COLUMNS, *parameter_headings.values(), *_LAST_COLUMNS, *resource_headings.values()]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, headings))
    for case in cases:
        for row in _rows(case, parameter_headings, resource_headings):
            writer.writerow(_cell(row.get(heading)) for heading in headings)
    return write_export(path, text.getvalue().encode("utf-8-sig"))  # Excel needs the byte order mark to read UTF-8.


def _headings(names: Iterable[str], taken: Collection[str], prefix: str) -> dict[str, str]:
    """Return the heading for each name. That is the name, with the prefix before it if another column has taken it."""
    headings = {name: name for name in names}
    for name in headings.keys() & taken:
        heading = prefix + name
        while heading in headings or heading in taken:
            heading = prefix + heading
        headings[name] = heading
    return headings


def _rows(
    case: ExportedCase, parameter_headings: dict[str, str], resource_headings: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """Yield the rows of one case, each as its values by heading."""
    shared = {"case": case.label, "name": case.name, "gpu": case.gpu, "timer": case.timer}
    if case.best is None:
        yield shared | {"status": "case_failed", "best": False, "baseline": False, "detail": case.error}
    for index, trial in enumerate(case.trials):
        yield {
            **shared,
            **{heading: getattr(trial, name) for name, heading in resource_headings.items()},
            **{parameter_headings[name]: value for name, value in trial.config.items()},
            "status": trial.status.value,
            "time_us": trial.time_us,
            "best": index == case.best,
            "baseline": index == case.baseline,
            "samples": len(trial.samples_us),
            "compile_s": trial.compile_s,
            "detail": trial.detail,
        }


def _cell(value: Any) -> str | float | None:
    """Return a value for a cell. Text gets a leading apostrophe if a spreadsheet would take it for something else."""
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if _NOT_READ_AS_TEXT.match(text) else text
