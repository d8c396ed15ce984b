"""These strategies learn nothing. Every case gets the same configs, so that the cases share their binaries."""

import itertools
from collections.abc import Iterator
from typing import Any

from tunepool.strategies.base import Scope, Strategy


class Exhaustive(Strategy):
    """Exhaustive tries every config, in the order of the space."""

    def start(self, scope: Scope) -> None:
        super().start(scope)
        self._unasked = itertools.tee(self._order(), scope.cases)

    def ask(self, case: int, count: int) -> Iterator[Any]:
        return itertools.islice(self._unasked[case], count)

    def _order(self) -> Iterator[Any]:
        return iter(self.scope.space)


class Random(Exhaustive):
    """Random tries the configs in an order that the seed decides."""

    def _order(self) -> Iterator[Any]:
        return self.scope.space.shuffled(self.scope.seed)
