"""`tunepool.Check`: how outputs are compared."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tunepool.protocol.arguments import check_function, make_numbers_plain, plain_number

RETURN = "return"  # names what `fn` returns; no parameter can be called so


@dataclass(frozen=True)
class Check:
    """Outputs are what a config returns and the tensors that it changes. By default the majority is right.

    Args:
        reference: `reference(*args)` produces the right outputs, in a worker.
        rtol: the relative tolerance. By default it follows the dtypes.
        atol: the absolute tolerance. By default it follows the relative one and each output's scale.
        ignore: names or positions of arguments that may differ between configs, or "return".
        compare: `compare(actual, expected)` judges one output, in place of the tolerances. It rejects by
            returning False or by raising AssertionError.
    """

    reference: Callable[..., object] | None = None
    rtol: float | None = None
    atol: float | None = None
    ignore: Sequence[str | int] = ()
    compare: Callable[[Any, Any], object] | None = None

    def __post_init__(self) -> None:
        for name in ("reference", "compare"):
            if (function := getattr(self, name)) is not None:
                check_function(name, function)
        make_numbers_plain(self, "rtol", "atol")
        for name in ("rtol", "atol"):
            if (tolerance := getattr(self, name)) is None:
                continue
            if isinstance(tolerance, bool) or not isinstance(tolerance, int | float):
                raise TypeError(f"{name} must be a number, not {tolerance!r}")
            if not 0 <= tolerance < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {tolerance!r}")
            if self.compare is not None:
                raise ValueError(f"{name} has no effect beside compare: give one or the other")
        ignore: Any = self.ignore
        ignore = tuple(ignore) if isinstance(ignore, list | tuple | set | frozenset | range) else (ignore,)
        ignore = tuple(map(plain_number, ignore))
        for each in ignore:
            if isinstance(each, bool) or not isinstance(each, str | int):
                raise TypeError(f"ignore takes the names or positions of arguments, not {type(each).__name__}")
        object.__setattr__(self, "ignore", tuple(sorted(ignore, key=str)))


DEFAULT_CHECK = Check()


def argument_names(parameters: Sequence[str], count: int) -> tuple[str, ...]:
    """Names for at least `count` positional arguments."""
    return (*parameters, *(f"args[{position}]" for position in range(len(parameters), count)))


def ignored_names(check: Check, names: Sequence[str]) -> set[str]:
    """What `check` leaves out, of the arguments with these names and the return value."""
    known: dict[object, str] = {name: name for name in (*names, RETURN)}
    known.update(enumerate(names))
    if unknown := [each for each in check.ignore if each not in known]:
        raise ValueError(f"ignore names {unknown[0]!r}, and the arguments are: {', '.join(names) or 'none'}")
    return {known[each] for each in check.ignore}
