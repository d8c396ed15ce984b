"""A space that is sampled rather than listed, and is read no further than need be."""

import functools
import itertools
import random
from collections.abc import Iterable, Sequence
from typing import Any

from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.store.records import ConfigSelection
from tunepool.strategies.space import SpaceLike, configs_of, unlisted

MOST_READ = 100_000  # of an iterator, which may have no end
_MOST_SAMPLES = 10  # bad inputs fail every config, however many there are


class Population:
    def __init__(self, space: SpaceLike) -> None:
        self._space = space

    @functools.cached_property
    def _opened(self) -> tuple[Any, Iterable[Any]]:
        """The first config, and all of them."""
        given = unlisted(self._space)
        (first,) = configs_of(itertools.islice(rest := iter(given), 1))
        return first, given if isinstance(given, Sequence) else itertools.chain([first], rest)

    @property
    def first(self) -> Any:
        return self._opened[0]

    @functools.cached_property
    def configs(self) -> Sequence[Any]:
        given = self._opened[1]
        return given if isinstance(given, Sequence) else list(itertools.islice(given, MOST_READ))

    def samples(self, size: int, seed: int | str | None) -> list[list[int]]:
        """Each has positions, in order. The later ones are for when all before them have failed."""
        drawn = random.Random(seed).sample(range(len(self.configs)), min(size * _MOST_SAMPLES, len(self.configs)))
        return [sorted(drawn[start : start + size]) for start in range(0, len(drawn), size)]

    def at(self, positions: Iterable[int]) -> list[Any]:
        return [self.configs[position] for position in positions]

    def fingerprint_at(self, position: int) -> str:
        return fingerprint(self.configs[position], contents=True)

    def find(self, earlier: ConfigSelection) -> list[int] | None:
        """Where its configs are now, if all of them are still here."""
        sample = list(zip(earlier.positions, earlier.fingerprints, strict=True))
        if all(position < len(self.configs) and self.fingerprint_at(position) == name for position, name in sample):
            return [position for position, _ in sample]
        places = {self.fingerprint_at(position): position for position in range(min(len(self.configs), MOST_READ))}
        return [places[name] for _, name in sample] if all(name in places for _, name in sample) else None
