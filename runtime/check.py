"""`tunepool.Check`: how outputs are compared."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tunepool.runtime.output_names import RETURN, is_within, path_of
from tunepool.runtime.validation import check_function, plain_number

Tolerance = float | Mapping[Any, float] | None
_OTHERS = "*"  # among tolerances by name, it stands for the outputs that are not named
_TOLERANCES = "rtol", "atol"


@dataclass(frozen=True)
class Check:
    """Outputs are what a config returns and the tensors that it changes. By default the majority is right.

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
            if (function := getattr(self, name)) is not None:
                check_function(name, function)
        for name in _TOLERANCES:
            if (given := getattr(self, name)) is None:
                continue
            object.__setattr__(self, name, _plain_tolerance(name, given))
            if self.compare is not None:
                raise ValueError(f"{name} has no effect beside compare: give one or the other")
        ignore: Any = self.ignore
        ignore = tuple(ignore) if isinstance(ignore, list | tuple | set | frozenset | range) else (ignore,)
        ignore = [_plain_name("ignore", each) for each in ignore]
        object.__setattr__(self, "ignore", tuple(sorted(ignore, key=str)))


def _plain_tolerance(name: str, given: object) -> Tolerance:
    if not isinstance(given, Mapping):
        return _plain_size(name, given)
    return {_plain_name(name, output): _plain_size(f"{name} of {output!r}", size) for output, size in given.items()}


def _plain_size(name: str, given: object) -> float:
    size = plain_number(given)
    if isinstance(size, bool) or not isinstance(size, int | float):
        raise TypeError(f"{name} must be a number, not {size!r}")
    if not 0 <= size < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {size!r}")
    return size


def _plain_name(name: str, given: object) -> str | int:
    output = plain_number(given)
    if isinstance(output, bool) or not isinstance(output, str | int):
        raise TypeError(f"{name} takes the names or positions of arguments, not {type(output).__name__}")
    return output


DEFAULT_CHECK = Check()


def argument_names(parameters: Sequence[str], count: int) -> tuple[str, ...]:
    """Return names for at least `count` positional arguments."""
    return (*parameters, *(f"args[{position}]" for position in range(len(parameters), count)))


def outputs_named(check: Check) -> list[tuple[str, str | int]]:
    """Return each output that the check picks, after the field that picks it."""
    named = [("ignore", output) for output in check.ignore]
    for name in _TOLERANCES:
        if isinstance(by_output := getattr(check, name), Mapping):
            named += [(name, output) for output in by_output if output != _OTHERS]
    return named


def can_exist(output: str | int, names: Sequence[str]) -> bool:
    """Return whether a launch whose arguments have these names can have the output."""
    if isinstance(output, int):
        return 0 <= output < len(names)
    return any(is_within(output, name) for name in (RETURN, *names))


def with_paths(check: Check, names: Sequence[str], skips_unknown: bool = False) -> Check:
    """Return the check with each output picked by its path, for a launch whose arguments have these names."""
    paths: dict[str | int, str] = {}
    for name, output in outputs_named(check):
        if can_exist(output, names):
            paths[output] = names[output] if isinstance(output, int) else output
        elif not skips_unknown:
            raise ValueError(f"{name} names {output!r}, and the arguments are: {', '.join(names) or 'none'}")

    def by_path(tolerance: Tolerance) -> Tolerance:
        if not isinstance(tolerance, Mapping):
            return tolerance
        return {paths.get(each, each): size for each, size in tolerance.items() if each in paths or each == _OTHERS}

    ignore = [paths[output] for output in check.ignore if output in paths]
    return replace(check, rtol=by_path(check.rtol), atol=by_path(check.atol), ignore=ignore)


def ignored_names(check: Check, names: Sequence[str]) -> set[str]:
    """Return the paths that the check leaves out. Raise ValueError if it picks an output that cannot exist."""
    return set(map(str, with_paths(check, names).ignore))


def tolerance_of(output: str, tolerance: Tolerance) -> float | None:
    """Return what a field of a check from `with_paths` gives for one output. The longest path counts."""
    if not isinstance(tolerance, Mapping):
        return tolerance
    matching = [path for path in tolerance if is_within(path_of(output), path)]
    return tolerance.get(max(matching, key=len, default=_OTHERS))
