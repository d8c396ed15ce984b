"""What goes into the store and what comes out."""

import enum
import time
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from tunepool.protocol.types import Outcome, Problem, Status


class LaunchScope(str, enum.Enum):
    """These stand in a record's `launch`, in place of a hash, if the record is not about one particular launch."""

    ANY = ""  # a timing, or a compiler's verdict
    # The config faulted in a caller's own process. That holds for every launch, since a second try would cost the
    # program again.
    IN_CALLER = "caller"
    RETRIED = "pardoned"  # such a fault was put down to the inputs once, and the config has had its second try


WHOLE_SEARCH = ""  # in place of a trial: a search of the problem was under way
MAX_CRASH_COUNT = 3
GIVEN_UP = Outcome(
    Status.ERROR,
    f"not run again: it was in flight {MAX_CRASH_COUNT} times when its pool or host went down. "
    "force=True or `tunepool results clear` gives it another try",
)


class Record(Struct, frozen=True):
    """A trial's outcome. `launch` is LaunchScope.ANY for a timing and for a compiler's verdict."""

    trial: str
    launch: str
    label: str
    outcome: Outcome
    deadline: float | None = None  # the seconds that a timeout was given
    # How its outputs were checked; empty if they were not. With IN_CALLER, the inputs, if they may be to blame.
    check: str = ""


class InFlight(Struct, frozen=True):
    label: str
    crash_count: int = msgspec.field(name="strikes")  # how often it was in flight when a pool went down


class ConfigSelection(Struct, frozen=True):
    """The part of a larger space that is searched."""

    positions: tuple[int, ...] = ()
    fingerprints: tuple[str, ...] = ()  # of the configs that were there
    chosen_by: str = ""  # a hash of the strategy, the seed and the space
    spent: str = ""  # the budget that its search has come to an end with; empty if it was interrupted


@dataclass(frozen=True)
class StoredResults:
    """All that is stored about one problem."""

    records: dict[tuple[str, str], Record] = field(default_factory=dict)  # by trial and launch
    winners: dict[str, str] = field(default_factory=dict)  # the winning trial of each field of trials, oldest first
    in_flight: dict[str, InFlight] = field(default_factory=dict)  # by trial
    selections: dict[str, ConfigSelection] = field(default_factory=dict)  # by `chosen_by`
    concluded_at: float = 0  # when a winner was last named

    def about(self, trial: str, launch: str) -> Record | None:
        found = (self.records.get((trial, scope)) for scope in (LaunchScope.IN_CALLER, launch, LaunchScope.ANY))
        return next(filter(None, found), None)

    def selection(self, chosen_by: str = "") -> ConfigSelection:
        return self.selections.get(chosen_by, ConfigSelection())

    def crash_count(self, trial: str) -> int:
        return self.in_flight[trial].crash_count if trial in self.in_flight else 0

    def gave_up_on(self, trial: str) -> bool:
        return self.crash_count(trial) >= MAX_CRASH_COUNT

    def __or__(self, newer: "StoredResults") -> "StoredResults":
        return StoredResults(
            self.records | newer.records, self.winners | newer.winners, self.in_flight | newer.in_flight
        )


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
    candidate_set: str = msgspec.field(name="field")  # a hash of the trials that competed
    trial: str


class SaveInFlight(Change, frozen=True, tag="SaveSuspect"):
    """With no strikes, it is a suspect no more."""

    trial: str
    in_flight: InFlight = msgspec.field(name="suspect")


class SaveSelection(Change, frozen=True, tag="SaveSample"):
    selection: ConfigSelection = msgspec.field(name="sample")
