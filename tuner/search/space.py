"""The ways of writing down the configs to try."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

SpaceLike = Iterable[Any] | Mapping[str, Iterable[Any]] | Callable[[], Iterable[Any]]


def configs_of(space: SpaceLike) -> list[Any]:
    return _items(unlisted(space), "the search space")


def unlisted(space: SpaceLike) -> Iterable[Any]:
    """The configs, without going through them: there may be no end of them."""
    given = space() if callable(space) and not isinstance(space, Iterable) else space
    if isinstance(given, Mapping):
        axes = {name: _items(values, f"the axis {name!r}") for name, values in given.items()}
        return (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()) if point)
    return _iterable(given, "the search space")


def _iterable(values: object, what: str) -> Iterable[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or another iterable of values, not {type(values).__name__}")
    return values


def _items(values: object, what: str) -> list[Any]:
    if not (items := list(_iterable(values, what))):
        raise ValueError(f"{what} is empty")
    return items
