"""The strategies that learn nothing. Every case gets the same configs, so that they share their binaries."""

import itertools
from collections.abc import Iterator
from typing import Any

from tunepool.strategies.base import Scope, Strategy


class Exhaustive(Strategy):
    def start(self, scope: Scope) -> None:
        super().start(scope)
        self._unasked = itertools.tee(self._order(), scope.cases)

    def ask(self, case: int, count: int) -> Iterator[Any]:
        return itertools.islice(self._unasked[case], count)

    def _order(self) -> Iterator[Any]:
        return iter(self.scope.space)


class Random(Exhaustive):
    def _order(self) -> Iterator[Any]:
        return self.scope.space.shuffled(self.scope.seed)
