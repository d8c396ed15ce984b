"""These types are what the store returns (`StoredResults`) and what is written to it (`Change`)."""

import enum
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from tunepool.protocol.types import SHORT_ID_LENGTH, Outcome, Problem, Status


class LaunchScope(str, enum.Enum):
    """A scope takes the place of the hash in `Record.launch` when the record is not about one particular launch."""

    # The record is a timing or a compiler's verdict, and holds for any launch.
    ANY = ""
    # The config faulted in a caller's own process. That holds for every launch, since a second try could crash the
    # user's program again.
    IN_CALLER = "caller"
    # Such a fault was blamed on the inputs once, and the config has had its second try.
    RETRIED = "pardoned"
    # An audit has found the config to be bad on a launch on which another is sound. That holds for every key.
    RULED_OUT = "ruled out"


# The origin of an audit's problem is one of these, `AutotunerDescription.build` and a hash of the launch's arguments,
# with slashes between them.
AUDIT = "audit"
CLEAN_AUDIT = "clean audit"  # it has found nothing, and is stored only so that it need not be repeated

# An `InFlight` entry under this trial id says that a search of the problem was under way.
WHOLE_SEARCH = ""
MAX_CRASH_COUNT = 3
GIVEN_UP = Outcome(
    Status.ERROR,
    f"not run again: it was in flight {MAX_CRASH_COUNT} times when its pool or host went down. "
    "force=True or `tunepool results clear` gives it another try",
)


class Record(Struct, frozen=True):
    """A record is the stored outcome of one trial. A trial has at most one record for each value of `launch`."""

    trial: str  # the trial's id
    launch: str  # a LaunchScope, or a hash of the shapes, strides, scalars and grid for which a failure holds
    label: str  # the config as it is printed
    outcome: Outcome
    deadline: float | None = None  # the seconds that the config was given, if it timed out
    # A hash of the conditions under which the outcome holds. Its meaning varies:
    # - With IN_CALLER, it identifies the inputs on which the config faulted, so that other inputs earn it a second try.
    #   It is empty if the inputs are not to blame, or if the config has had that try.
    # - For a config that was left out, it is the id of the trial that the config could not have beaten.
    # - Otherwise it identifies the check that judged the outputs, and is empty if they were not checked.
    check: str = ""
    # How long the trial's compiles took, or 0 if that is unknown. The store keeps the longest time that it is given for
    # a trial, since a later compile may only have hit Triton's cache.
    compile_seconds: float = 0


class InFlight(Struct, frozen=True):
    """This entry is stored before a config runs and removed afterwards, so a crash of the pool leaves it behind."""

    label: str
    crash_count: int = msgspec.field(name="strikes")  # how often the config was in flight when a pool went down


class ConfigSelection(Struct, frozen=True):
    """A selection is the part of a larger space that a search has chosen. A rerun tries the same configs."""

    positions: tuple[int, ...] = ()  # indices into the space
    fingerprints: tuple[str, ...] = ()  # the hashes of the configs that were at those positions
    chosen_by: str = ""  # a hash of the strategy, the seed and the space
    spent: str = ""  # the budget with which the search ended; empty if it was interrupted


class TritonCacheEntry(Struct, frozen=True):
    """These are the texts from which Triton makes the name of one key's entry in its own autotune cache.

    The hash of Triton's own files is not among them, since it is slow to compute.
    """

    backend: str
    kernel: str  # Triton's hash of it
    variables: str
    key: str
    configs: list[str]  # those that pruning has left, in their order


class AutotunerDescription(Struct, frozen=True):
    """An AutotunerDescription has what is needed to use a Triton autotuner's result without its search."""

    module: str  # in which the kernel is defined
    source: str  # a hash of the kernel's source, which is the same under every Triton
    build: str  # a hash of the code and the compiler; problems that agree in it can use each other's binaries
    dtypes: dict[str, str]  # by argument
    tritons_key: list[Any]  # the key as Triton makes it, without buckets
    classes: list[str]  # the autotuner's class, and its bases down to Triton's `Autotuner`, with their modules
    has_own_loop: bool  # a subclass asks for each config's timing, and chooses by itself
    has_pre_hook: bool  # at least one of the configs has a `pre_hook`
    is_plain: bool  # the key and the configs' values come back from JSON as they were
    cache_entry: TritonCacheEntry | None  # None under Triton's interpreter


class Description(Struct, frozen=True):
    """A description has a problem's key and configs as JSON values. A client stores it, and no search depends on it."""

    key: Any  # an autotuner's is by argument, as in the launch that was tuned
    configs: dict[str, dict[str, Any]]  # each trial's parameters, by its id
    autotuner: AutotunerDescription | None = None


@dataclass(frozen=True)
class RuledOut:
    """This is a config that an audit has ruled out for one build of a kernel, on one GPU model."""

    audit: Problem
    config: dict[str, Any]
    finding: Outcome

    @property
    def outcome(self) -> Outcome:
        """Return the failure that the config has in a search, in place of a trial."""
        origin = f"An audit found that on the launch {self.audit.key}"
        advice = f"`tunepool results clear {self.audit.id[:SHORT_ID_LENGTH]}` forgets it"
        status = self.finding.status if self.finding.status.is_config_fault else Status.CRASHED
        return Outcome(status, f"{self.finding.detail}\n{origin}. {advice}.")

    def applies_to(self, build: str, model: str) -> bool:
        return audited_build(self.audit) == build and self.audit.model == model


def front_end_of(problem: Problem) -> str:
    """Return the name of the front end that made a problem, such as "autotune". An old store's may be empty."""
    return problem.origin.partition("/")[0]


def is_audit(problem: Problem) -> bool:
    """Return whether a problem is the audit of one launch. Its trials have no samples, and it has no winner."""
    return front_end_of(problem) in (AUDIT, CLEAN_AUDIT)


def audited_build(audit: Problem) -> str:
    """Return the hash of the kernel and the compiler that an audit has checked."""
    return audit.origin.split("/")[1]


def unless_all(ruled_out: list[RuledOut], configs: Iterable[object]) -> list[RuledOut]:
    """Return what audits have ruled out, or nothing if that would leave a program none of these configs."""
    bad = [each.config for each in ruled_out]
    return ruled_out if any(config not in bad for config in configs) else []


@dataclass(frozen=True)
class StoredResults:
    """This is a snapshot of everything that is stored about one problem."""

    records: dict[tuple[str, str], Record] = field(default_factory=dict)  # by trial and launch
    winners: dict[str, str] = field(default_factory=dict)  # the winning trial of each candidate set, oldest first
    in_flight: dict[str, InFlight] = field(default_factory=dict)  # by trial
    selections: dict[str, ConfigSelection] = field(default_factory=dict)  # by `chosen_by`
    concluded_at: float = 0  # when a winner was last saved, in seconds since 1970

    def record_for(self, trial: str, launch: str) -> Record | None:
        """Return the record that holds for this launch of a trial.

        A fault in a caller takes precedence over a failure of this launch, and that over a timing.
        """
        for scope in (LaunchScope.IN_CALLER, launch, LaunchScope.ANY):
            record = self.records.get((trial, scope))
            if record is not None:
                return record
        return None

    def records_by_precedence(self) -> list[Record]:
        """Return the records so that a later one overrules an earlier one: by age, and faults in a caller last."""
        return sorted(self.records.values(), key=lambda record: record.launch == LaunchScope.IN_CALLER)

    def labels(self) -> dict[str, str]:
        """Return the label of each trial that has a record or is in flight."""
        in_flight = {trial: entry.label for trial, entry in self.in_flight.items()}
        return in_flight | {record.trial: record.label for record in self.records.values()}

    @property
    def latest_winner(self) -> str:
        """Return the id of the trial that has won last, or "" if none has."""
        return next(reversed(self.winners.values()), "")

    def selection(self, chosen_by: str = "") -> ConfigSelection:
        """Return the selection that was stored under this hash, or an empty one."""
        return self.selections.get(chosen_by, ConfigSelection())

    def crash_count(self, trial: str) -> int:
        """Return how often the trial was in flight when its pool or host went down."""
        return self.in_flight[trial].crash_count if trial in self.in_flight else 0

    def gave_up_on(self, trial: str) -> bool:
        """Return whether the trial was in flight during so many crashes that it is not run again."""
        return self.crash_count(trial) >= MAX_CRASH_COUNT

    def __or__(self, newer: "StoredResults") -> "StoredResults":
        """Merge the records, winners and in-flight entries, preferring the newer ones. The rest is dropped."""
        return StoredResults(
            records=self.records | newer.records,
            winners=self.winners | newer.winners,
            in_flight=self.in_flight | newer.in_flight,
        )


class _Timestamped(Struct, frozen=True, kw_only=True):
    """This base class makes `at` keyword-only, while the other fields of a change stay positional."""

    at: float = msgspec.field(default_factory=time.time)


class Change(_Timestamped, frozen=True):
    """A change is one write to the store, and making it twice is the same as making it once.

    Journals know a change by its tag and its fields' stored names, which must stay as they are.
    """

    problem: Problem


class SaveRecord(Change, frozen=True, tag="SaveRecord"):
    """Store a record, in place of any earlier one of the same trial and launch."""

    record: Record
    replaces: tuple[str, ...] = ()  # the launches whose earlier failures this outcome overrules


class EraseRecord(Change, frozen=True, tag="EraseRecord"):
    """Delete the record of one trial and launch."""

    trial: str
    launch: str


class SaveWinner(Change, frozen=True, tag="SaveWinner"):
    """Store which trial won among a set of candidates."""

    candidate_set: str = msgspec.field(name="field")  # a hash of the trials that competed
    trial: str


class SaveInFlight(Change, frozen=True, tag="SaveSuspect"):
    """Store a trial's in-flight entry, or delete it if the crash count is 0."""

    trial: str
    in_flight: InFlight = msgspec.field(name="suspect")


class SaveSelection(Change, frozen=True, tag="SaveSample"):
    """Store which configs a search has chosen."""

    selection: ConfigSelection = msgspec.field(name="sample")
