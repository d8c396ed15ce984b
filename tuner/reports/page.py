"""This module renders the HTML report, which is a single page without scripts or links to other files."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tunepool.protocol.types import Status
from tunepool.reports.analysis import LogScale, causes, effects, rank
from tunepool.reports.cases import ExportedCase, Results, as_text, cases_of, parameter_names
from tunepool.reports.files import AnyPath, write_export
from tunepool.reports.timeline import timeline

# The page shows at most this many of each thing, so that it stays small however large the sweep is.
_LIMITS = {"winners": 1000, "cases": 48, "parameters": 16, "causes": 40, "examples": 8}
_MAX_RANKED_ROWS = 2000  # in all cases together


def to_html(results: Results, path: AnyPath) -> Path:
    """Write a report on the results as one HTML page, and return its path."""
    return write_page(cases_of(results), path)


def write_page(cases: Sequence[ExportedCase], path: AnyPath) -> Path:
    """Write the report on cases that are already plain data, and return its path."""
    detailed = cases[: _LIMITS["cases"]]
    gains = [case.gain for case in cases if case.gain]
    page = _template().render(
        cases=cases,
        detailed=detailed,
        rankings=[rank(case, _MAX_RANKED_ROWS // len(detailed)) for case in detailed],
        gains=gains,
        mean_gain=statistics.geometric_mean(gains) if gains else None,
        causes=causes(cases),
        timeline=timeline(cases),
    )
    return write_export(path, page.encode())


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": _text,
        "label": _label,
        "counted": _counted,
        "microseconds": _microseconds,
        "factor": _factor,
        "duration": _duration,
        "failure_count": _failure_count,
    }
    environment.globals |= {
        "LogScale": LogScale,
        "effects": effects,
        "parameter_names": parameter_names,
        "limits": _LIMITS,
    }
    return environment.get_template("page.html")


def _text(value: Any, max_length: int = 80) -> str:
    """Return a value as text. Long text loses its middle, since the end of a traceback matters most."""
    text = as_text(value)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]} … {text[-max_length // 2 :]}"


def _label(case: ExportedCase) -> str:
    """Return a case's label, or the kernel's name for a single result."""
    if case.label is None:
        return _text(case.name or "result")
    return _text(case.label)


def _counted(number: int, noun: str = "") -> str:
    """Return text such as "1,200", "1 trial" or "2 trials"."""
    if not noun:
        return f"{number:,}"
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _microseconds(time_us: float | None) -> str:
    return "" if time_us is None else _rounded(time_us, two_decimals_below=100)


def _factor(factor: float) -> str:
    return _rounded(factor, two_decimals_below=10) + "\N{MULTIPLICATION SIGN}"


def _rounded(number: float, two_decimals_below: float) -> str:
    """Format a number with two decimals, and with one fewer for each further digit before the point."""
    if number < two_decimals_below:
        return f"{number:,.2f}"
    if number < 10 * two_decimals_below:
        return f"{number:,.1f}"
    return f"{number:,.0f}"


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.3g} h"
    if seconds >= 120:
        return f"{seconds / 60:.3g} min"
    if seconds >= 0.1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1000:.3g} ms" if seconds else "0"


def _failure_count(case: ExportedCase) -> int:
    return sum(trial.status is not Status.OK for trial in case.trials)
