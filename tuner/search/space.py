"""The ways of writing down the configs to try."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

SpaceLike = Iterable[Any] | Mapping[str, Iterable[Any]] | Callable[[], Iterable[Any]]


def configs_of(space: SpaceLike) -> list[Any]:
    listed = space() if callable(space) and not isinstance(space, Iterable) else space
    if isinstance(listed, Mapping):
        axes = {name: _items(values, f"the axis {name!r}") for name, values in listed.items()}
        listed = (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()) if point)
    return _items(listed, "the search space")


def _items(values: object, what: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or another iterable of values, not {type(values).__name__}")
    if not (items := list(values)):
        raise ValueError(f"{what} is empty")
    return items
