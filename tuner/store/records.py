"""What goes into the store and what comes out."""

import time
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from tunepool.protocol.jobs import Outcome, Problem, Status

ANY_LAUNCH = ""
# In place of a launch: it faulted in a caller's own process. That holds for every launch, since a second try
# would cost the program again.
IN_CALLER = "caller"
PARDONED = "pardoned"  # in place of a launch: such a fault has once been put down to the inputs
WHOLE_SEARCH = ""  # in place of a trial: a search of the problem was under way
MOST_STRIKES = 3
GIVEN_UP = Outcome(
    Status.ERROR,
    f"not run again: it was in flight {MOST_STRIKES} times when its pool or host went down. "
    "force=True or `tunepool results clear` gives it another try",
)


class Record(Struct, frozen=True):
    """A trial's outcome. `launch` is ANY_LAUNCH for a timing and for a compiler's verdict."""

    trial: str
    launch: str
    label: str
    outcome: Outcome
    deadline: float | None = None  # the seconds that a timeout was given
    # How its outputs were checked; empty if they were not. With IN_CALLER, the inputs, if they may be to blame.
    check: str = ""


class Suspect(Struct, frozen=True):
    label: str
    strikes: int  # how often it was in flight when a pool went down


class Sample(Struct, frozen=True):
    """The part of a larger space that is searched."""

    positions: tuple[int, ...] = ()
    fingerprints: tuple[str, ...] = ()  # of the configs that were there
    chosen_by: str = ""  # a hash of the strategy, the seed and the space
    spent: str = ""  # the budget that its search has come to an end with; empty if it was interrupted


@dataclass(frozen=True)
class Recollection:
    """All that is stored about one problem."""

    records: dict[tuple[str, str], Record] = field(default_factory=dict)  # by trial and launch
    winners: dict[str, str] = field(default_factory=dict)  # the winning trial of each field of trials, oldest first
    suspects: dict[str, Suspect] = field(default_factory=dict)  # by trial
    samples: dict[str, Sample] = field(default_factory=dict)  # by `chosen_by`
    concluded_at: float = 0  # when a winner was last named

    def about(self, trial: str, launch: str) -> Record | None:
        found = (self.records.get((trial, scope)) for scope in (IN_CALLER, launch, ANY_LAUNCH))
        return next(filter(None, found), None)

    def sample(self, chosen_by: str = "") -> Sample:
        return self.samples.get(chosen_by, Sample())

    def strikes(self, trial: str) -> int:
        return self.suspects[trial].strikes if trial in self.suspects else 0

    def gave_up_on(self, trial: str) -> bool:
        return self.strikes(trial) >= MOST_STRIKES

    def __or__(self, newer: "Recollection") -> "Recollection":
        return Recollection(self.records | newer.records, self.winners | newer.winners, self.suspects | newer.suspects)


class _Dated(Struct, frozen=True, kw_only=True):
    at: float = msgspec.field(default_factory=time.time)


class Change(_Dated, frozen=True):
    """A change is one write to the store, and making it twice is the same as making it once.

    Journals know a change by its tag and its fields' stored names, which must stay as they are.
    """

    problem: Problem


class SaveRecord(Change, frozen=True, tag="SaveRecord"):
    record: Record
    replaces: tuple[str, ...] = ()  # the launches whose earlier failures this outcome overrules


class EraseRecord(Change, frozen=True, tag="EraseRecord"):
    trial: str
    launch: str


class SaveWinner(Change, frozen=True, tag="SaveWinner"):
    field: str
    trial: str


class SaveSuspect(Change, frozen=True, tag="SaveSuspect"):
    """With no strikes, it is a suspect no more."""

    trial: str
    suspect: Suspect


class SaveSample(Change, frozen=True, tag="SaveSample"):
    sample: Sample
