"""This file defines `tunepool.Check`, and finds the outputs that a check's fields pick."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tunepool.runtime.output_names import RETURN, is_within, path_of
from tunepool.runtime.validation import check_function, plain_number

Tolerance = float | Mapping[Any, float] | None
_OTHERS = "*"  # in a dict of tolerances, this key stands for the outputs that are not named
_TOLERANCES = "rtol", "atol"


class ReferenceReturns(TypeError):
    """The reference returns its result where a config writes into the arguments, so nothing can be compared."""


@dataclass(frozen=True)
class Check:
    """A Check says how a config's outputs are judged: against a reference, or by default against the majority.

    The outputs are the value that a config returns and the tensors that it changes.
    An output is picked by its argument's name or position, or as "return", "return[0]" or "x.grad".

    Args:
        reference: `reference(*args)` produces the right outputs, in a worker.
        rtol: the relative tolerance of floats, or a dict of them by output. By default it follows the dtypes.
        atol: the absolute tolerance, or a dict of them by output. By default each part of an output has its own.
        ignore: the outputs that may differ between configs.
        compare: `compare(actual, expected)` judges one output, in place of the tolerances. It rejects by
            returning False or by raising AssertionError.
    """

    reference: Callable[..., object] | None = None
    rtol: Tolerance = field(default=None, hash=False)
    atol: Tolerance = field(default=None, hash=False)
    ignore: Sequence[str | int] = ()
    compare: Callable[[Any, Any], object] | None = None

    def __post_init__(self) -> None:
        for name in ("reference", "compare"):
            function = getattr(self, name)
            if function is not None:
                check_function(name, function)
        for name in _TOLERANCES:
            tolerance = getattr(self, name)
            if tolerance is None:
                continue
            object.__setattr__(self, name, _plain_tolerance(name, tolerance))
            if self.compare is not None:
                raise ValueError(f"{name} has no effect beside compare: give one or the other")
        is_collection = isinstance(self.ignore, list | tuple | set | frozenset | range)
        given = self.ignore if is_collection else [self.ignore]
        ignored = [_plain_output("ignore", output) for output in given]
        object.__setattr__(self, "ignore", tuple(sorted(ignored, key=str)))


def _plain_tolerance(name: str, given: object) -> Tolerance:
    """Check the field called `name`, and return it with Python's own numbers in place of numpy's."""
    if not isinstance(given, Mapping):
        return _plain_tolerance_value(name, given)
    return {
        _plain_output(name, output): _plain_tolerance_value(f"{name} of {output!r}", value)
        for output, value in given.items()
    }


def _plain_tolerance_value(name: str, given: object) -> float:
    value = plain_number(given)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return value


def _plain_output(name: str, given: object) -> str | int:
    output = plain_number(given)
    if isinstance(output, bool) or not isinstance(output, str | int):
        raise TypeError(f"{name} takes the names or positions of arguments, not {type(output).__name__}")
    return output


DEFAULT_CHECK = Check()


def argument_names(parameters: Sequence[str], count: int) -> tuple[str, ...]:
    """Return names for at least `count` positional arguments."""
    return (*parameters, *(f"args[{position}]" for position in range(len(parameters), count)))


def outputs_named(check: Check) -> list[tuple[str, str | int]]:
    """Return a pair of the field's name and the output, for each output that the check picks."""
    named = [("ignore", output) for output in check.ignore]
    for name in _TOLERANCES:
        tolerance = getattr(check, name)
        if isinstance(tolerance, Mapping):
            named += [(name, output) for output in tolerance if output != _OTHERS]
    return named


def can_exist(output: str | int, names: Sequence[str]) -> bool:
    """Return whether a launch whose arguments have these names can have the output."""
    if isinstance(output, int):
        return 0 <= output < len(names)
    return any(is_within(output, name) for name in (RETURN, *names))


def with_paths(check: Check, names: Sequence[str], skips_unknown: bool = False) -> Check:
    """Return the check with each output picked by its path, for a launch whose arguments have these names.

    An output that cannot exist raises ValueError, or is dropped if `skips_unknown` is set.
    """
    paths: dict[str | int, str] = {}
    for name, output in outputs_named(check):
        if can_exist(output, names):
            paths[output] = names[output] if isinstance(output, int) else output
        elif not skips_unknown:
            raise ValueError(f"{name} names {output!r}, and the arguments are: {', '.join(names) or 'none'}")

    def by_path(tolerance: Tolerance) -> Tolerance:
        if not isinstance(tolerance, Mapping):
            return tolerance
        kept = [output for output in tolerance if output in paths or output == _OTHERS]
        return {paths.get(output, output): tolerance[output] for output in kept}

    ignore = [paths[output] for output in check.ignore if output in paths]
    return replace(check, rtol=by_path(check.rtol), atol=by_path(check.atol), ignore=ignore)


def ignored_names(check: Check, names: Sequence[str]) -> set[str]:
    """Return the paths that the check leaves out. Raise ValueError if it picks an output that cannot exist."""
    return set(map(str, with_paths(check, names).ignore))


def tolerance_of(output: str, tolerance: Tolerance) -> float | None:
    """Return one output's tolerance, from a field of a check that `with_paths` gave. The longest path decides."""
    if not isinstance(tolerance, Mapping):
        return tolerance
    matching = [path for path in tolerance if is_within(path_of(output), path)]
    return tolerance.get(max(matching, key=len, default=_OTHERS))
