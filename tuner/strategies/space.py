"""A space holds the configs to try. This file has the ways to write one down, and finds a config's parameters.

Three kinds of index are used here. A point's *position* is its number in the order of the space, counting the points
that `where` refuses. A value's *place* is its index on an axis as the user gave it. Its *rank* is its index in
`Axis.values`, which has no repeats and is sorted if it can be.
"""

import dataclasses
import functools
import itertools
import math
import numbers
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tunepool.protocol.errors import BadValue
from tunepool.runtime.validation import plain_number
from tunepool.tables.loader import plain

SpaceLike = Iterable[Any] | Mapping[str, Iterable[Any]] | Callable[[], Iterable[Any]]
Where = Callable[[dict[str, Any]], object]

WHOLE = "config"  # the name of the one parameter of a config that has no parts
MOST_LISTED = 1_000_000  # configs that are taken from an iterator, which may have no end
_MOST_REJECTIONS = 2_000_000  # points in a row that `where` may refuse
_SPACE = "the search space"  # the subject of error messages


class Axis:
    """An Axis is one parameter of a space. `values` has each given value once, sorted if all are numbers."""

    def __init__(self, given: Sequence[Any]) -> None:
        first_places: dict[Hashable, int] = {}
        for place, value in enumerate(given):
            first_places.setdefault(_key(value), place)
        self._given = given
        self._places = list(first_places.values())  # by rank
        self.ordered = all(is_number(given[place]) for place in self._places)
        if self.ordered:
            self._places.sort(key=given.__getitem__)
        self.values: Sequence[Any] = [given[place] for place in self._places]
        self._ranks = {_key(value): rank for rank, value in enumerate(self.values)}

    def rank_of(self, value: object) -> int | None:
        """Return the rank of a value, or None if it is not on the axis."""
        return self._ranks.get(_key(value))

    def rank_at(self, place: int) -> int:
        """Return the rank of the value that was given in a place."""
        return self._ranks[_key(self._given[place])]

    def place_of(self, rank: int) -> int:
        """Return the first place in which the value of a rank was given."""
        return self._places[rank]


class RangeAxis(Axis):
    """A RangeAxis is an axis over a range, which may be too long to list."""

    def __init__(self, given: range) -> None:
        self.ordered = True
        self._descends = given.step < 0
        self._ascending = given[::-1] if self._descends else given
        self.values = self._ascending

    def rank_of(self, value: Any) -> int | None:
        # Given anything but an int, a range compares it with each of its items.
        is_whole = is_number(value) and value % 1 == 0
        if is_whole and int(value) in self._ascending:
            return self._ascending.index(int(value))
        return None

    def rank_at(self, place: int) -> int:
        return len(self.values) - 1 - place if self._descends else place

    def place_of(self, rank: int) -> int:
        return self.rank_at(rank)


class Space:
    """A Space holds the dicts that cross `axes`, except those for which `where(config)` is false.

    `where` may also be a list of such functions. A space never lists its configs, so it may be very large.
    """

    def __init__(self, axes: Mapping[str, Iterable[Any]], where: Where | Iterable[Where] | None = None) -> None:
        if not isinstance(axes, Mapping):
            raise TypeError(f"axes must be a dict of each parameter's values, not {type(axes).__name__}")
        if not axes:
            raise ValueError(f"{_SPACE} is empty")
        self._values = {name: _items(values, f"the axis {name!r}") for name, values in axes.items()}
        if where is None:
            where = []
        self._constraints = list(where) if isinstance(where, Iterable) else [where]
        if not all(map(callable, self._constraints)):
            raise TypeError(f"where must be a function of a config, or a list of them, not {where!r}")
        #: The number of points, whether or not `where` allows them.
        self.size: int = math.prod(map(len, self._values.values()))

    def __iter__(self) -> Iterator[Any]:
        """Yield every config, with the last axis changing fastest."""
        return map(self.at, self.positions())

    def __contains__(self, config: object) -> bool:
        return self.position(config) is not None

    def shuffled(self, seed: int | str) -> Iterator[Any]:
        """Yield every config once, in a random order."""
        return map(self.at, self.shuffled_positions(plain_number(seed)))

    def neighbours(self, config: object) -> list[Any]:
        """Return the configs that differ from this one in one parameter.

        For a parameter whose values are numbers, that is the nearest in each direction. For any other, it is all
        values.
        """
        return [self.at(neighbour) for neighbour in self.neighbours_at(self.require_position(config))]

    # The members below are not part of the public interface.

    @functools.cached_property
    def axes(self) -> dict[str, Axis]:
        return {
            name: RangeAxis(values) if isinstance(values, range) else Axis(values)
            for name, values in self._values.items()
        }

    @property
    def parts(self) -> object:
        """Return all the values that the configs are made of."""
        return self._values

    @property
    def definition(self) -> object:
        """Return all that decides which configs the space has, for a fingerprint."""
        return self.parts, self._constraints

    def at(self, position: int) -> Any:
        """Return the config at a position."""
        places = self._places(position)
        return {name: values[place] for (name, values), place in zip(self._values.items(), places, strict=True)}

    def allows(self, position: int) -> bool:
        """Return whether a position is in range, and `where` accepts its config."""
        if not 0 <= position < self.size:
            return False
        config = self.at(position) if self._constraints else {}
        for constraint in self._constraints:
            try:
                if not constraint(config):
                    return False
            except Exception as error:
                raise ValueError(f"where failed on {config}: {type(error).__name__}: {error}") from error
        return True

    def positions(self) -> Iterator[int]:
        """Yield the position of every config, in order."""
        return self._allowed(range(self.size))

    def shuffled_positions(self, seed: int | str) -> Iterator[int]:
        return self._allowed(_shuffled_range(self.size, seed))

    def position(self, config: object) -> int | None:
        """Return the position of a config, or None if it is not in the space."""
        if not isinstance(config, Mapping) or config.keys() != self._values.keys():
            return None
        ranks = []
        for name, axis in self.axes.items():
            rank = axis.rank_of(config[name])
            if rank is None:
                return None
            ranks.append(rank)
        return self.position_at(ranks)

    def require_position(self, config: object) -> int:
        """Return the position of a config, and raise ValueError if it is not in the space."""
        position = self.position(config)
        if position is None:
            raise ValueError(f"{config!r} is not in the space")
        return position

    def positions_among(self, configs: Iterable[object]) -> list[int]:
        """Return the positions of those of the configs that are in the space."""
        return [position for position in map(self.position, configs) if position is not None]

    def position_given_by(self, method: str, config: object) -> int:
        """Return the position of a config that this method of a strategy has given. Raise if it has none."""
        position = self.position(config)
        if position is None:
            raise BadValue(f"{method} gave {config!r}, which is not in the space")
        return position

    def ranks(self, position: int) -> tuple[int, ...]:
        """Return the rank of a config's value on each axis."""
        places = self._places(position)
        return tuple(axis.rank_at(place) for axis, place in zip(self.axes.values(), places, strict=True))

    def position_at(self, ranks: Sequence[int]) -> int | None:
        """Return the position of the config with these ranks, or None if it is not in the space."""
        position = 0
        for values, axis, rank in zip(self._values.values(), self.axes.values(), ranks, strict=True):
            position = position * len(values) + axis.place_of(rank)
        return position if self.allows(position) else None

    def neighbours_at(self, position: int) -> list[int]:
        """Return the positions of the `neighbours` of the config at a position."""
        ranks = self.ranks(position)
        found = []
        for index, axis in enumerate(self.axes.values()):
            below = range(ranks[index] - 1, -1, -1)
            above = range(ranks[index] + 1, len(axis.values))
            for direction in (below, above):
                for rank in direction:
                    neighbour = self.position_at((*ranks[:index], rank, *ranks[index + 1 :]))
                    if neighbour is not None:
                        found.append(neighbour)
                        if axis.ordered:
                            break
        return found

    def _allowed(self, positions: Iterable[int]) -> Iterator[int]:
        rejections = 0
        for position in positions:
            if self.allows(position):
                rejections = 0
                yield position
            else:
                rejections += 1
                if rejections == _MOST_REJECTIONS:
                    raise ValueError(f"where has refused {rejections:,} points in a row: narrow the axes")

    def _places(self, position: int) -> list[int]:
        """Return the place of a config's value on each axis."""
        places = []
        for values in reversed(self._values.values()):
            position, place = divmod(position, len(values))
            places.append(place)
        return places[::-1]


class Listed(Space):
    """A Listed space holds a list of configs of any kind. Its axes are whatever parameters they turn out to have."""

    def __init__(self, configs: Sequence[Any]) -> None:
        self._configs = configs
        self._constraints = []
        self.size = len(configs)

    @functools.cached_property
    def _parameters(self) -> list[dict[str, Any]]:
        return [parameters_of(config) for config in self._configs]

    @functools.cached_property
    def axes(self) -> dict[str, Axis]:
        names = dict.fromkeys(name for parameters in self._parameters for name in parameters)
        return {name: Axis([parameters.get(name) for parameters in self._parameters]) for name in names}

    @functools.cached_property
    def _by_ranks(self) -> dict[tuple[int, ...], int]:
        # Going backwards makes the first of several equal configs the one that is kept.
        return {self.ranks(position): position for position in reversed(range(self.size))}

    @functools.cached_property
    def _by_identity(self) -> dict[int, int]:
        return {id(config): position for position, config in reversed(list(enumerate(self._configs)))}

    @property
    def parts(self) -> object:
        return self._configs

    def at(self, position: int) -> Any:
        return self._configs[position]

    def allows(self, position: int) -> bool:
        return 0 <= position < self.size

    def position(self, config: object) -> int | None:
        if id(config) in self._by_identity:
            return self._by_identity[id(config)]
        for position, listed in enumerate(self._configs):
            if is_same(listed, config):
                return position
        return None

    def ranks(self, position: int) -> tuple[int, ...]:
        return tuple(axis.rank_at(position) for axis in self.axes.values())

    def position_at(self, ranks: Sequence[int]) -> int | None:
        return self._by_ranks.get(tuple(ranks))


class LongRange(Space):
    """A LongRange space holds a range that is too long to list. Each config is a number."""

    def __init__(self, numbers: range) -> None:
        super().__init__({WHOLE: numbers})

    def at(self, position: int) -> Any:
        return self._values[WHOLE][position]

    def position(self, config: object) -> int | None:
        return super().position({WHOLE: config})


def space_of(space: SpaceLike, first: int | None = None) -> Space:
    """Return a Space for anything that a user may give as one. At most `first` configs are taken from an iterator."""
    given = iterable_of(space)
    if isinstance(given, Space):
        return given
    if isinstance(given, range) and len(_items(given, _SPACE)) > MOST_LISTED:
        return LongRange(given)
    if isinstance(given, Sequence):
        configs = list(given)
    else:
        configs = list(itertools.islice(given, first or MOST_LISTED + 1))
        if len(configs) > MOST_LISTED:
            raise ValueError(f"{_SPACE} gives over {MOST_LISTED:,} configs: a tunepool.Space need not list them")
    return Listed(_items(configs, _SPACE))


def configs_of(space: SpaceLike) -> list[Any]:
    """Return a list of all configs of anything that a user may give as a space."""
    return list(_items(iterable_of(space), _SPACE))


def iterable_of(space: SpaceLike) -> Iterable[Any]:
    """Return the configs of anything that a user may give as a space, without iterating: they may have no end."""
    given = space() if callable(space) and not isinstance(space, Iterable) else space
    if isinstance(given, Mapping):
        return Space(given)
    return _iterable(given, _SPACE)


def parameters_of(config: Any) -> dict[str, Any]:
    """Return the parameters of a config of any kind, by name, for models, tables and reports."""
    if isinstance(config, Mapping):
        return {str(name): value for name, value in config.items()}
    if isinstance(config, type):
        return {WHOLE: config}
    if callable(getattr(config, "all_kwargs", None)):  # a triton.Config
        return dict(config.all_kwargs())
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if isinstance(config, tuple | list):
        names = getattr(config, "_fields", map(str, range(len(config))))  # a named tuple has its own
        return dict(zip(names, config, strict=True))
    if isinstance(config, types.SimpleNamespace):
        return dict(vars(config))
    return {WHOLE: config}


def plain_parameters(config: Any) -> Any:
    """Return a config's parameters as JSON values, which is how stores and tables know it."""
    return plain(parameters_of(config))


def is_same(one: object, other: object) -> bool:
    """Return whether two configs are equal. A config that holds arrays cannot be compared, and equals only itself."""
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError, AttributeError):  # a triton.Config raises the last for any other type
        return False


def is_number(value: object) -> bool:
    """Return whether the value is a real number other than NaN."""
    return isinstance(value, numbers.Real) and value == value


def _key(value: Any) -> Hashable:
    """Return a hashable key that is the same for equal values, even if they are lists or dicts."""
    if isinstance(value, list | tuple):
        return type(value), *map(_key, value)
    if isinstance(value, dict):
        return dict, frozenset((name, _key(item)) for name, item in value.items())
    try:
        hash(value)
    except TypeError:
        return id, id(value)
    return value  # type: ignore[no-any-return]


def _shuffled_range(size: int, seed: int | str) -> Iterator[int]:
    """Yield `range(size)` in a random order. This is the Fisher-Yates shuffle, storing only the entries it moves."""
    rng = random.Random(seed)
    moved: dict[int, int] = {}  # any other index holds its own number
    for taken in range(size):
        chosen = rng.randrange(taken, size)
        position = moved.get(chosen, chosen)
        moved[chosen] = moved.get(taken, taken)
        moved.pop(taken, None)
        yield position


def _iterable(values: object, what: str) -> Iterable[Any]:
    """Return the values if they are an iterable other than a string. `what` names them in the error."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or another iterable of values, not {type(values).__name__}")
    return values


def _items(values: object, what: str) -> Sequence[Any]:
    """Return the values as a list, or a range as it is. `what` names them in the error if they are unusable."""
    items = values if isinstance(values, range) else list(_iterable(values, what))
    if not items:
        raise ValueError(f"{what} is empty")
    if isinstance(items, range) and items[sys.maxsize :]:  # `len` would overflow
        raise ValueError(f"{what} has over {sys.maxsize:,} values")
    return items
