"""This file defines `tunepool.Strategy`, the interface for choosing which configs to try."""

import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunepool.strategies.space import Space

if TYPE_CHECKING:
    from typing_extensions import Self

    from tunepool.results import Trial


@dataclass(frozen=True)
class Scope:
    """A Scope is what a strategy knows about a search before the search begins."""

    space: Space
    cases: int  #: the number of cases, which are numbered from 0, in the order given
    max_trials: int | None  #: the limit for each case
    seed: int
    spent: Callable[[int], float]  #: gives the share of a case's budget that is used, from 0 to 1; 0 without a budget
    leads: tuple[Any, ...] = ()  #: the configs that have won for the same kernel's other keys, the latest first


class Strategy(abc.ABC):
    """A Strategy chooses the configs of a search, or of all cases of a sweep, by ask and tell.

    Its methods are never called at the same time.
    """

    scope: Scope
    # The store knows a strategy by its class and these arguments, since its attributes change as it learns.
    _made_with: object

    def __new__(cls, *args: Any, **kwargs: Any) -> "Self":
        strategy = super().__new__(cls)
        object.__setattr__(strategy, "_made_with", (args, kwargs))  # a subclass may be frozen
        return strategy

    def start(self, scope: Scope) -> None:
        """Begin a new search."""
        self.scope = scope

    @abc.abstractmethod
    def ask(self, case: int, count: int) -> Iterable[Any]:
        """Return the configs of the space to try next. The first `count` that are new to the case are taken.

        A strategy that returns none is asked again after the next result. The case ends once no more results can come.
        """

    def tell(self, case: int, trial: "Trial") -> None:  # noqa: B027 - a strategy need not learn
        """Learn that a trial has ended, or that its verdict has changed.

        The trial may be one that was not asked for, such as a stored one.
        """

    def must_wait_for(self, case: int, config: Any) -> bool:
        """Return whether a case that has nothing new to try must still wait for this config's trial."""
        return True

    def choose_voters(self, space: Space) -> Iterable[Any] | None:
        """Return the configs whose majority judges the outputs, or None to have them drawn at random.

        They are chosen before `start`, so that no timing can affect them. Every case tries them first.
        """
        return None
