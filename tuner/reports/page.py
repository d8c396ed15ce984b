"""The report: one page that needs nothing else."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tunepool.protocol.types import Status
from tunepool.reports.causes import causes
from tunepool.reports.effects import effects
from tunepool.reports.files import AnyPath, publish
from tunepool.reports.ranking import Scale, rank
from tunepool.reports.records import Case, Results, cases_of, parameter_names
from tunepool.reports.timeline import timeline
from tunepool.reports.values import as_text

_RANKED_IN_ALL_CASES = 2000
_MOST = {"winners": 1000, "cases": 48, "parameters": 16, "causes": 40, "examples": 8}


def to_html(results: Results, path: AnyPath) -> Path:
    """Write the report."""
    return write_page(cases_of(results), path)


def write_page(cases: Sequence[Case], path: AnyPath) -> Path:
    detailed = cases[: _MOST["cases"]]
    gains = [case.gain for case in cases if case.gain]
    page = _template().render(
        cases=cases,
        detailed=detailed,
        rankings=[rank(case, _RANKED_IN_ALL_CASES // len(detailed)) for case in detailed],
        gains=gains,
        mean_gain=statistics.geometric_mean(gains) if gains else None,
        causes=causes(cases),
        timeline=timeline(cases),
    )
    return publish(path, page.encode())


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
        "counted": _count,
        "micros": _micros,
        "times": _times,
        "duration": _duration,
        "failures": _failures,
    }
    environment.globals |= {"Scale": Scale, "effects": effects, "parameter_names": parameter_names, "most": _MOST}
    return environment.get_template("page.html")


def _text(value: Any, most: int = 80) -> str:
    """A traceback has its point at the end, so the middle is cut."""
    text = as_text(value)
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def _label(case: Case) -> str:
    return _text(case.name or "result" if case.label is None else case.label)


def _count(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'s' if noun and number != 1 else ''}".strip()


def _micros(time_us: float | None) -> str:
    return "" if time_us is None else f"{time_us:,.{2 if time_us < 100 else 1 if time_us < 1000 else 0}f}"


def _times(factor: float) -> str:
    return f"{factor:,.{2 if factor < 10 else 1 if factor < 100 else 0}f}\N{MULTIPLICATION SIGN}"


def _duration(seconds: float) -> str:
    for unit, length, least in (("h", 3600, 3600), ("min", 60, 120), ("s", 1, 0.1)):
        if seconds >= least:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms" if seconds else "0"


def _failures(case: Case) -> int:
    return sum(trial.status is not Status.OK for trial in case.trials)
