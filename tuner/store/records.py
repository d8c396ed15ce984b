"""What goes into the store and what comes out."""

from dataclasses import dataclass, field

from tunepool.protocol.jobs import Outcome, Problem

ANY_LAUNCH = ""


@dataclass(frozen=True)
class Record:
    """A trial's outcome. `launch` is ANY_LAUNCH unless it is a failure at launch."""

    trial: str
    launch: str
    label: str
    outcome: Outcome
    deadline: float | None = None  # the seconds that a timeout was given
    check: str = ""  # how its outputs were checked; empty if they were not


@dataclass(frozen=True)
class Recollection:
    """All that is stored about one problem."""

    records: dict[tuple[str, str], Record] = field(default_factory=dict)  # by trial and launch
    winners: dict[str, str] = field(default_factory=dict)  # the winning trial of each field of trials

    def about(self, trial: str, launch: str) -> Record | None:
        return self.records.get((trial, launch)) or self.records.get((trial, ANY_LAUNCH))


@dataclass(frozen=True)
class SaveRecord:
    problem: Problem
    record: Record
    replaces: str  # the launch whose earlier failure this outcome overrules


@dataclass(frozen=True)
class EraseRecord:
    problem: Problem
    record: Record


@dataclass(frozen=True)
class SaveWinner:
    problem: Problem
    field: str
    trial: str


Change = SaveRecord | EraseRecord | SaveWinner
