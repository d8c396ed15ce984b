"""These functions check the numbers and functions that users pass as options."""

import functools
import inspect
import math
import numbers
from typing import Any


def plain_number(value: Any) -> Any:
    """Return a numpy scalar as Python's int or float, and any other value as it is."""
    if isinstance(value, int | float) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def make_numbers_plain(record: object, *fields: str) -> None:
    """Apply `plain_number` to these fields of a frozen dataclass."""
    for name in fields:
        object.__setattr__(record, name, plain_number(getattr(record, name)))


def check_function(name: str, function: Any) -> None:
    """Raise TypeError unless the option called `name` is a callable whose body runs when it is called."""
    if not callable(function):
        raise TypeError(f"{name} must be callable, not {type(function).__name__}")
    while isinstance(function, functools.partial):
        function = function.func
    for each in (function, type(function).__call__):
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) or inspect.isgeneratorfunction(each):
            raise TypeError(f"{name} is a coroutine or generator function: calling it would not run its body")


def check_seconds(name: str, given: object) -> None:
    """Raise TypeError or ValueError unless the option called `name` is a positive, finite number."""
    seconds = plain_number(given)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {seconds!r}")
