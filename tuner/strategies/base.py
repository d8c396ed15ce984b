"""`tunepool.Strategy`: the interface for choosing which configs to try."""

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
    """What a strategy knows of a search before it begins."""

    space: Space
    cases: int  #: how many; they are numbered from 0, in the order given
    max_trials: int | None  #: for each case
    seed: int
    spent: Callable[[int], float]  #: the share of a case's budget that is used, from 0 to 1; 0 without a budget
    leads: tuple[Any, ...] = ()  #: the configs that have won for the same kernel's other keys, the latest first


class Strategy(abc.ABC):
    """Chooses the configs of a search, or of all cases of a sweep. Its methods are never called at the same time."""

    scope: Scope
    _made_with: object  # with its class, this names it in the store: its attributes change as it learns

    def __new__(cls, *args: Any, **kwargs: Any) -> "Self":
        strategy = super().__new__(cls)
        object.__setattr__(strategy, "_made_with", (args, kwargs))  # a subclass may be frozen
        return strategy

    def start(self, scope: Scope) -> None:
        """A new search begins."""
        self.scope = scope

    @abc.abstractmethod
    def ask(self, case: int, count: int) -> Iterable[Any]:
        """Configs of the space to try next. The first `count` that the case has not had are taken.

        After giving none, it is asked again when there is news. The case ends once there can be no more.
        """

    def tell(self, case: int, trial: "Trial") -> None:  # noqa: B027 - a strategy need not learn
        """A trial has ended, or its verdict has changed. It may be one that was not asked for, such as a stored one."""
