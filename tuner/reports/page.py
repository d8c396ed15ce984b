"""This module renders the HTML report, which is a single page without scripts or links to other files."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from tunepool.reports.analysis import Cause, LogScale, Ranking, causes, effects, rank
from tunepool.reports.cases import (
    ExportedCase,
    ExportedTrial,
    LabelledTrial,
    Results,
    as_text,
    cases_of,
    parameter_names,
)
from tunepool.reports.files import AnyPath, write_export
from tunepool.reports.kernels import KernelCases, by_kernel
from tunepool.reports.resource_plot import ResourcePlot, resource_plot
from tunepool.reports.timeline import timeline
from tunepool.text import counted

# The page shows at most this many of each thing for one kernel, so that it stays small however large the sweep is.
_LIMITS = {"winners": 1000, "cases": 48, "parameters": 16, "causes": 40, "examples": 8}
# All kernels share these limits.
_MAX_KERNELS = 500
_MAX_WINNERS = 5000
_MAX_DETAILED_CASES = 300
_MAX_RANKED_ROWS = 2000
_MIN_RANKED_ROWS = 10  # for one case
_MAX_PLOTTED_CONFIGS = 4000
_MIN_PLOTTED_CONFIGS = 24  # for one case
_MAX_LABEL_LENGTH = 240  # Keys are long, and may differ only in their middle.


@dataclass(frozen=True)
class _Part:
    """A _Part is what the page shows of one kernel on one GPU model."""

    kernel: KernelCases
    winners: int  # how many of its cases have a row
    rankings: list[Ranking | None]  # for its first cases, which are shown in full
    plots: list[tuple[ExportedCase, ResourcePlot]]  # for those of them that have resources
    causes: list[Cause]


def to_html(results: Results, path: AnyPath) -> Path:
    """Write a report on the results as one HTML page, and return its path. Each kernel has a part of its own."""
    return write_page(by_kernel(cases_of(results)), path)


def write_page(kernels: Sequence[KernelCases], path: AnyPath, *, is_of_store: bool = False) -> Path:
    """Write the report on cases that are already plain data, and return its path."""
    all_cases = [case for kernel in kernels for case in kernel.cases]
    page = _template().render(
        kernels=kernels,
        parts=_parts(kernels[:_MAX_KERNELS]),
        all_cases=all_cases,
        timeline=timeline(all_cases),
        gpus=list(dict.fromkeys(kernel.gpu for kernel in kernels if kernel.gpu)),
        kernel_count=len({(kernel.name, kernel.variant) for kernel in kernels}),
        has_several=len(kernels) > 1,
        is_of_store=is_of_store,
        noun="result" if is_of_store else "case",
    )
    return write_export(path, page.encode())


def _parts(kernels: Sequence[KernelCases]) -> list[_Part]:
    sizes = [len(kernel.cases) for kernel in kernels]
    winners = _share(sizes, _MAX_WINNERS, most=_LIMITS["winners"])
    detailed = _share(sizes, _MAX_DETAILED_CASES, most=_LIMITS["cases"])
    all_detailed = sum(min(size, detailed) for size in sizes)
    rows = max(_MAX_RANKED_ROWS // all_detailed, _MIN_RANKED_ROWS)
    points = max(_MAX_PLOTTED_CONFIGS // all_detailed, _MIN_PLOTTED_CONFIGS)
    parts = []
    for kernel in kernels:
        shown = kernel.cases[:detailed]
        rankings = [rank(case, rows) for case in shown]
        plots = [(case, resource_plot(case, points)) for case in shown]
        drawn = [(case, plot) for case, plot in plots if plot is not None]
        parts.append(_Part(kernel, winners, rankings, drawn, causes(kernel.cases)))
    return parts


def _share(sizes: Sequence[int], total: int, most: int) -> int:
    """Return the highest limit for each kernel at which they together stay within the total. It is at least 1."""
    limit = most
    while limit > 1 and sum(min(size, limit) for size in sizes) > total:
        limit -= 1
    return limit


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
        "kibibytes": _kibibytes,
        "percent": _percent,
        "failure_count": _failure_count,
    }
    environment.tests["labelled"] = _is_labelled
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
    return _text(case.label, _MAX_LABEL_LENGTH)


def _counted(number: int, noun: str = "") -> str:
    """Return text such as "1,200", "1 trial" or "2 trials"."""
    if not noun:
        return f"{number:,}"
    return counted(number, noun)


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


def _kibibytes(size: int) -> str:
    kibibytes = size / 1024
    return f"{kibibytes:,.0f}" if kibibytes >= 100 else f"{kibibytes:.3g}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _is_labelled(trial: ExportedTrial) -> bool:
    return isinstance(trial, LabelledTrial)


def _failure_count(case: ExportedCase) -> int:
    return sum(trial.status.is_failure for trial in case.trials)
