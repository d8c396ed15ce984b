"""This module writes results as JSON, and reads such a file back for `tunepool report`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tunepool.reports.cases import ExportedCase, Results, cases_of, escape_surrogates
from tunepool.reports.files import AnyPath, write_export

KIND = "tunepool.export"
FORMAT = 1


class _Document(Struct, frozen=True):
    """This is the file's top-level object. Unknown fields are ignored at every level, since they may be added."""

    kind: str
    format: Annotated[int, Meta(ge=1)]
    cases: Annotated[list[ExportedCase], Meta(min_length=1)]


def to_json(results: Results, path: AnyPath) -> Path:
    """Write all that the results hold as JSON, and return the path. `tunepool report` makes a page from the file."""
    document = _Document(kind=KIND, format=FORMAT, cases=cases_of(results))
    return write_export(path, msgspec.json.encode(document) + b"\n")


def read_cases(path: Path) -> list[ExportedCase]:
    """Read a file that `to_json` wrote. The error for a damaged file names the field and the cause."""
    try:
        # Python's parser takes what an editor may have saved, such as UTF-16 or a byte order mark. msgspec's does not.
        content = json.loads(path.read_bytes(), object_hook=_without_surrogates)
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is no JSON file: {error}") from error
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise ValueError(f'{path} is no file of tunepool.export.to_json: it lacks "kind": "{KIND}"')
    number = content.get("format")
    if isinstance(number, int) and number > FORMAT:
        raise ValueError(f"{path} has format {number}, and this tunepool reads up to format {FORMAT}: upgrade it")
    try:
        return msgspec.convert(content, _Document).cases
    except msgspec.ValidationError as error:
        field, cause = _field_and_cause(error)
        raise ValueError(f"{path} is damaged at {field}: {cause}") from error


def _without_surrogates(fields: dict[str, Any]) -> dict[str, Any]:
    """Escape the lone surrogates in a JSON object, as `to_json` does. msgspec would fail without naming the field."""

    def escape(value: Any) -> Any:
        return escape_surrogates(value) if isinstance(value, str) else value

    return {
        escape(name): [escape(item) for item in value] if isinstance(value, list) else escape(value)
        for name, value in fields.items()
    }


def _field_and_cause(error: msgspec.ValidationError) -> tuple[str, str]:
    """Split msgspec's message into the path of the field, such as `.cases[0].best`, and the cause."""
    cause, field = str(error), ""
    located = re.fullmatch(r"(.*) - at `\$(.*)`", cause, re.DOTALL)
    if located:
        cause, field = located.groups()
    missing = re.fullmatch(r"Object missing required field `(\w+)`", cause)
    if missing:
        return f"{field}.{missing[1]}", "Field required"
    # NaN fails a bound too, and "Expected `float` >= 0.0" would not explain that.
    return field, cause.replace("Expected `float` ", "Expected a finite number ")
