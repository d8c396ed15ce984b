"""Coordinate descent moves from the fastest config so far to a faster neighbour, until there is none."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunepool.strategies.base import Scope, Strategy
from tunepool.strategies.space import Space, parameters_of

if TYPE_CHECKING:
    from tunepool.results import Trial

# A first round has few samples, so a smaller gain may be noise. The race still compares all that were tried.
_LEAST_GAIN = 0.01
_LEAST_GAIN_US = 0.1
_MOST_LEADS = 2
_FURTHER_VOTERS = 4
_STEPS_TO_A_VOTER = 3  # a config that is further from a start may take far longer to compile and to run


@dataclass
class _Path:
    """A path is one case's progress. It knows configs by their positions."""

    given: set[int] = field(default_factory=set)  # those that were asked for, or have come unasked
    told: set[int] = field(default_factory=set)
    times: dict[int, float] = field(default_factory=dict)  # of those that have passed
    centre: int | None = None  # None until a config has passed


class Descent(Strategy):
    """Descent is the strategy that `strategy="descent"` selects.

    It tries all neighbours of its centre at once. Workers that are left over get the neighbours of those, in case the
    centre moves there. The search does not wait for them.
    """

    def __init__(self, starts: Sequence[Any] = ()) -> None:
        """Begin at these configs. Without any, begin at the first config of the space that passes."""
        self._given_starts = starts

    def choose_voters(self, space: Space) -> list[Any] | None:
        """Return the starts, and a few configs near them that share as few values with those as they can.

        Neighbours would not do. They share all but one value, so a fault of one value would have the majority.
        """
        if not self._given_starts:
            return None
        voters = list(self._given_starts)
        others = _near(space, voters)
        for _ in range(min(_FURTHER_VOTERS, len(others))):
            shared = [_shared_values(config, voters) for config in others]
            voters.append(others.pop(shared.index(min(shared))))
        return voters

    def start(self, scope: Scope) -> None:
        super().start(scope)
        self._starts = scope.space.positions_among([*self._given_starts, *scope.leads[:_MOST_LEADS]])
        self._paths = [_Path() for _ in range(scope.cases)]
        self._known_neighbours: dict[int, list[int]] = {}

    def ask(self, case: int, count: int) -> Iterator[Any]:
        path = self._paths[case]
        for position in self._wanted(path):
            if position not in path.given:
                path.given.add(position)
                yield self.scope.space.at(position)

    def tell(self, case: int, trial: "Trial") -> None:
        path = self._paths[case]
        position = self.scope.space.require_position(trial.config)
        path.given.add(position)
        path.told.add(position)
        if trial.time_us is None:
            path.times.pop(position, None)
        else:
            path.times[position] = trial.time_us
        fastest = min(path.times, key=path.times.__getitem__, default=None)
        if fastest is None or path.centre not in path.times or _is_a_gain(path.times[fastest], path.times[path.centre]):
            path.centre = fastest

    def must_wait_for(self, case: int, config: Any) -> bool:
        path = self._paths[case]
        position = self.scope.space.position(config)
        return path.centre is None or position in self._starts or position in self._neighbours(path.centre)

    def _wanted(self, path: _Path) -> Iterator[int]:
        """Yield the positions that are worth trying now, the most urgent first."""
        yield from self._starts
        if path.centre is not None:
            yield from self._around(path, path.centre)
        elif self._given_starts:
            yield from self._around(path, self._starts[0])
        else:
            yield from self.scope.space.positions()

    def _around(self, path: _Path, centre: int) -> Iterable[int]:
        """Return the neighbours of a centre, and then those of each neighbour that may still become the centre."""
        neighbours = self._neighbours(centre)
        undecided = [position for position in neighbours if position not in path.told]
        return [*neighbours, *(further for position in undecided for further in self._neighbours(position))]

    def _neighbours(self, position: int) -> list[int]:
        if position not in self._known_neighbours:
            self._known_neighbours[position] = self.scope.space.neighbours_at(position)
        return self._known_neighbours[position]


def _near(space: Space, starts: Sequence[Any]) -> list[Any]:
    """Return the other configs that are a few steps from the first start, the nearest first."""
    positions = [space.position_given_by("Descent", start) for start in starts]
    reached = dict.fromkeys(positions[:1])
    for _ in range(_STEPS_TO_A_VOTER):
        reached |= dict.fromkeys(further for position in reached for further in space.neighbours_at(position))
    return [space.at(position) for position in reached if position not in positions]


def _shared_values(config: Any, others: Sequence[Any]) -> int:
    own = parameters_of(config)
    return sum(own.get(name) == value for other in others for name, value in parameters_of(other).items())


def _is_a_gain(time_us: float, centres_us: float) -> bool:
    return centres_us - time_us > max(_LEAST_GAIN * centres_us, _LEAST_GAIN_US)
