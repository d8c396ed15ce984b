"""This module writes the advice that a warning gives, as Python or as lines of a settings file to paste."""

import json
from collections.abc import Iterable


def advice_to_ignore(paths: Iterable[str | int], kernel: str) -> str:
    """Return how to leave outputs unchecked. `kernel` is the name by which a settings file reaches it, or is empty."""
    listed = _quoted(list(dict.fromkeys(paths)))
    advice = f"  If it is scratch, pass check=tunepool.Check(ignore={listed})"
    return advice + (_or_in_a_file(kernel, f"ignore = {listed}") if kernel else ".")


def advice_to_share_searches(argument: str, kernel: str) -> str:
    """Return how to put a key argument's values into buckets."""
    name = _quoted(argument)
    advice = f"  To let them share, pass buckets={{{name}: triton.next_power_of_2}}"
    return advice + _or_in_a_file(kernel, f'buckets.{name} = "triton:next_power_of_2"')


def table_header(kernel: str) -> str:
    """Return the line that begins a kernel's table in a settings file."""
    return f"[kernels.{_quoted(kernel)}]"


def _or_in_a_file(kernel: str, line: str) -> str:
    return f", or put this in the file of `tunepool run --settings`:\n    {table_header(kernel)}\n    {line}"


def _quoted(value: object) -> str:
    """Write a text or a list of them, as both Python and TOML read it."""
    return json.dumps(value, ensure_ascii=False)
