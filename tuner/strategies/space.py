"""The ways of writing down the configs to try, and the parameters that a config is made of."""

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

from tunepool.runtime.validation import plain_number

WHOLE = "config"  # names the one parameter of a config that has no parts


def parameters_of(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return {str(name): value for name, value in config.items()}
    if isinstance(config, type):
        return {WHOLE: config}
    if callable(getattr(config, "all_kwargs", None)):  # a triton.Config
        return dict(config.all_kwargs())
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if isinstance(config, tuple | list):
        return dict(zip(getattr(config, "_fields", map(str, range(len(config)))), config, strict=True))
    if isinstance(config, types.SimpleNamespace):
        return dict(vars(config))
    return {WHOLE: config}


def is_same(one: object, other: object) -> bool:
    """Whether they are equal configs. Those that hold arrays cannot say, and are only themselves."""
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError, AttributeError):  # the last is a triton.Config's, beside anything else
        return False


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and value == value


class Axis:
    """One parameter. `values` has each of those given once, in ascending order if all are numbers."""

    def __init__(self, given: Sequence[Any]) -> None:
        first_places: dict[Hashable, int] = {}
        for place, value in enumerate(given):
            first_places.setdefault(_key(value), place)
        self._given, self._places = given, list(first_places.values())
        self.ordered = all(is_number(given[place]) for place in self._places)
        if self.ordered:
            self._places.sort(key=given.__getitem__)
        self.values: Sequence[Any] = [given[place] for place in self._places]
        self._ranks = {_key(value): rank for rank, value in enumerate(self.values)}

    def rank_of(self, value: object) -> int | None:
        return self._ranks.get(_key(value))

    def rank_at(self, place: int) -> int:
        """Of the value that was given in that place."""
        return self._ranks[_key(self._given[place])]

    def place_of(self, rank: int) -> int:
        return self._places[rank]


class RangeAxis(Axis):
    """It may be too long to list."""

    def __init__(self, given: range) -> None:
        self.ordered, self._descends = True, given.step < 0
        self.values = self._ascending = given[::-1] if self._descends else given

    def rank_of(self, value: Any) -> int | None:
        is_whole = is_number(value) and value % 1 == 0  # a range goes through itself to find anything but an int
        return self._ascending.index(int(value)) if is_whole and int(value) in self._ascending else None

    def rank_at(self, place: int) -> int:
        return len(self.values) - 1 - place if self._descends else place

    def place_of(self, rank: int) -> int:
        return self.rank_at(rank)


def _key(value: Any) -> Hashable:
    """Equal lists and dicts have one key, as other equal values do."""
    if isinstance(value, list | tuple):
        return type(value), *map(_key, value)
    if isinstance(value, dict):
        return dict, frozenset((name, _key(item)) for name, item in value.items())
    try:
        hash(value)
    except TypeError:
        return id, id(value)
    return value  # type: ignore[no-any-return]


SpaceLike = Iterable[Any] | Mapping[str, Iterable[Any]] | Callable[[], Iterable[Any]]
Where = Callable[[dict[str, Any]], object]
MOST_LISTED = 1_000_000  # of an iterator, which may have no end
_MOST_REJECTIONS = 2_000_000  # in a row
_SPACE = "the search space"


class Space:
    """The dicts that cross `axes`, less those for which `where(config)` is false. It never lists them.

    `where` may also be a list of such functions.
    """

    def __init__(self, axes: Mapping[str, Iterable[Any]], where: Where | Iterable[Where] | None = None) -> None:
        if not isinstance(axes, Mapping):
            raise TypeError(f"axes must be a dict of each parameter's values, not {type(axes).__name__}")
        if not axes:
            raise ValueError(f"{_SPACE} is empty")
        self._values = {name: _items(values, f"the axis {name!r}") for name, values in axes.items()}
        self._constraints = list(where) if isinstance(where, Iterable) else [] if where is None else [where]
        if not all(map(callable, self._constraints)):
            raise TypeError(f"where must be a function of a config, or a list of them, not {where!r}")
        self.size: int = math.prod(map(len, self._values.values()))  #: of points, whether or not `where` allows them

    def __iter__(self) -> Iterator[Any]:
        """The last axis changes fastest."""
        return map(self.at, self.positions())

    def __contains__(self, config: object) -> bool:
        return self.position(config) is not None

    def shuffled(self, seed: int | str) -> Iterator[Any]:
        """Every config once, in a random order."""
        return map(self.at, self.shuffled_positions(plain_number(seed)))

    def neighbours(self, config: object) -> list[Any]:
        """Those that differ in one parameter: the nearest in each direction, or all if its values are not numbers."""
        if (position := self.position(config)) is None:
            raise ValueError(f"{config!r} is not in the space")
        return [self.at(each) for each in self.neighbours_at(position)]

    # The rest is private. A point's position is its number in the order of the space, counting those not allowed.

    @functools.cached_property
    def axes(self) -> dict[str, Axis]:
        return {name: RangeAxis(v) if isinstance(v, range) else Axis(v) for name, v in self._values.items()}

    @property
    def parts(self) -> object:
        """All that its configs are made of."""
        return self._values

    @property
    def definition(self) -> object:
        return self.parts, self._constraints

    def at(self, position: int) -> Any:
        return {name: values[n] for (name, values), n in zip(self._values.items(), self._places(position), strict=True)}

    def allows(self, position: int) -> bool:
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
        return self._allowed(range(self.size))

    def shuffled_positions(self, seed: int | str) -> Iterator[int]:
        return self._allowed(_shuffled_range(self.size, seed))

    def position(self, config: object) -> int | None:
        if not isinstance(config, Mapping) or config.keys() != self._values.keys():
            return None
        ranks = [axis.rank_of(config[name]) for name, axis in self.axes.items()]
        return None if None in ranks else self.position_at([rank or 0 for rank in ranks])

    def ranks(self, position: int) -> tuple[int, ...]:
        """For each axis, where its value is in `Axis.values`."""
        return tuple(axis.rank_at(n) for axis, n in zip(self.axes.values(), self._places(position), strict=True))

    def position_at(self, ranks: Sequence[int]) -> int | None:
        """None if there is no such config."""
        position = 0
        for values, axis, rank in zip(self._values.values(), self.axes.values(), ranks, strict=True):
            position = position * len(values) + axis.place_of(rank)
        return position if self.allows(position) else None

    def neighbours_at(self, position: int) -> list[int]:
        ranks, found = self.ranks(position), list[int]()
        for n, axis in enumerate(self.axes.values()):
            for direction in (range(ranks[n] - 1, -1, -1), range(ranks[n] + 1, len(axis.values))):
                line = (self.position_at((*ranks[:n], rank, *ranks[n + 1 :])) for rank in direction)
                found += itertools.islice((each for each in line if each is not None), 1 if axis.ordered else None)
        return found

    def _allowed(self, positions: Iterable[int]) -> Iterator[int]:
        rejections = 0
        for position in positions:
            rejections = 0 if (allowed := self.allows(position)) else rejections + 1
            if allowed:
                yield position
            elif rejections == _MOST_REJECTIONS:
                raise ValueError(f"where has refused {rejections:,} points in a row: narrow the axes")

    def _places(self, position: int) -> list[int]:
        places = []
        for values in reversed(self._values.values()):
            position, place = divmod(position, len(values))
            places.append(place)
        return places[::-1]


class Listed(Space):
    """Configs of any kind. Its axes are what their parameters turn out to be."""

    def __init__(self, configs: Sequence[Any]) -> None:
        self._configs, self._constraints, self.size = configs, [], len(configs)

    @functools.cached_property
    def _parameters(self) -> list[dict[str, Any]]:
        return [parameters_of(config) for config in self._configs]

    @functools.cached_property
    def axes(self) -> dict[str, Axis]:
        names = dict.fromkeys(name for parameters in self._parameters for name in parameters)
        return {name: Axis([parameters.get(name) for parameters in self._parameters]) for name in names}

    @functools.cached_property
    def _by_ranks(self) -> dict[tuple[int, ...], int]:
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
        return next((position for position, each in enumerate(self._configs) if is_same(each, config)), None)

    def ranks(self, position: int) -> tuple[int, ...]:
        return tuple(axis.rank_at(position) for axis in self.axes.values())

    def position_at(self, ranks: Sequence[int]) -> int | None:
        return self._by_ranks.get(tuple(ranks))


class LongRange(Space):
    """A range of configs that is too long to list. Each config is a number."""

    def __init__(self, numbers: range) -> None:
        super().__init__({WHOLE: numbers})

    def at(self, position: int) -> Any:
        return self._values[WHOLE][position]

    def position(self, config: object) -> int | None:
        return super().position({WHOLE: config})


def space_of(space: SpaceLike, first: int | None = None) -> Space:
    """With `first`, no more than that many configs are wanted of an iterator."""
    if isinstance(given := unlisted(space), Space):
        return given
    if isinstance(given, range) and len(_items(given, _SPACE)) > MOST_LISTED:
        return LongRange(given)
    configs = list(given if isinstance(given, Sequence) else itertools.islice(given, first or MOST_LISTED + 1))
    if len(configs) > MOST_LISTED and not isinstance(given, Sequence):
        raise ValueError(f"{_SPACE} gives over {MOST_LISTED:,} configs: a tunepool.Space need not list them")
    return Listed(_items(configs, _SPACE))


def configs_of(space: SpaceLike) -> list[Any]:
    return list(_items(unlisted(space), _SPACE))


def unlisted(space: SpaceLike) -> Iterable[Any]:
    """The configs, without going through them: there may be no end of them."""
    given = space() if callable(space) and not isinstance(space, Iterable) else space
    return Space(given) if isinstance(given, Mapping) else _iterable(given, _SPACE)


def _shuffled_range(size: int, seed: int | str) -> Iterator[int]:
    """Fisher and Yates's shuffle, which keeps only the places that it has touched."""
    chance, moved = random.Random(seed), dict[int, int]()
    for taken in range(size):
        place = chance.randrange(taken, size)
        position, moved[place] = moved.get(place, place), moved.get(taken, taken)
        moved.pop(taken, None)
        yield position


def _iterable(values: object, what: str) -> Iterable[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or another iterable of values, not {type(values).__name__}")
    return values


def _items(values: object, what: str) -> Sequence[Any]:
    if not (items := values if isinstance(values, range) else list(_iterable(values, what))):
        raise ValueError(f"{what} is empty")
    if isinstance(items, range) and items[sys.maxsize :]:
        raise ValueError(f"{what} has over {sys.maxsize:,} values")
    return items
