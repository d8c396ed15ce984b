"""`Workload` is the interface between a front end and a search.

A workload is a value. For one device and one set of configs it gives a `PreparedWorkload`, which turns each config into
a `RecordedLaunch`. This file must not import torch, since the fallback needs it while torch may still be loading.
"""

import abc
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from tunepool.protocol.types import Blob, Compile, Device, Outcome, Problem
from tunepool.results import NoValidConfig

if TYPE_CHECKING:
    from tunepool.options import Timing
    from tunepool.runtime.check import Check
    from tunepool.runtime.payload.entries import Runnable
    from tunepool.runtime.payload.tensors import Exporter
    from tunepool.store.records import AutotunerDescription
    from tunepool.store.winners import FolderContents
    from tunepool.strategies.space import Space

# An InProcessTimer times one config in the caller. It returns milliseconds as a `do_bench` does, or the failure.
InProcessTimer = Callable[[Any], Any]


class Fallback(enum.Enum):
    """A workload's fallback says when it is tuned in the caller's own process, in place of a pool."""

    NEVER = enum.auto()
    IF_NOT_ISOLATED = enum.auto()  # if its launch cannot be repeated in a worker
    ON_ANY_ERROR = enum.auto()  # also if the pool or tunepool itself fails: the program would have run under Triton


@dataclass(frozen=True)
class FallbackReason:
    """A fallback's reason says why a search runs in the caller. Unlike an exception, it keeps no tensors alive."""

    cause: str  # for the user
    # These configs must not run in the caller. None stands for all that the pool has found at fault.
    known_bad: dict[int, Outcome] | None = None
    # If the cause is only a guess, this is the error to raise should the launch fail in the caller too.
    error_if_wrong: NoValidConfig | None = None
    unexpected_error: str = ""  # its `repr`, if one was the cause


class CannotIsolate(Exception):
    """The launch cannot be repeated in a worker, through no fault of any config."""

    def __init__(
        self, cause: str, known_bad: dict[int, Outcome] | None = None, error_if_wrong: NoValidConfig | None = None
    ) -> None:
        super().__init__(cause)
        self.reason = FallbackReason(cause, known_bad, error_if_wrong)


@dataclass(frozen=True)
class TrialId:
    """A trial's id is the names by which the store knows one config."""

    trial_hash: str  # of the config, and of the binary that it compiles to
    launch_hash: str  # of the arguments and grid, since a failure at launch holds only for the same ones
    label: str  # for people


class Configs(Protocol):
    """Configs gives a search's configs by their positions in its space. The cases of a sweep share one."""

    id: str  # it differs for each sweep
    space: "Space"
    shared: dict[object, Any]  # a prepared workload keeps here what it makes once for all cases

    def config_at(self, position: int) -> Any: ...

    def label_at(self, position: int) -> str: ...

    def fingerprint_at(self, position: int) -> str: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload(abc.ABC):
    """A workload is what is tuned: code, inputs, check, timer, and how a config becomes compiles and a launch.

    It knows no pool, store or front end, and no search changes it.
    """

    key: object  # results are stored for each key
    check: "Check | None"
    timing: "Timing"

    has_timeline: ClassVar[bool] = False  # its result says what each worker did, and when
    isolation_errors: ClassVar[tuple[type[Exception], ...]] = ()  # lower layers raise these for `CannotIsolate`

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Return the name of the kernel or function."""

    @property
    @abc.abstractmethod
    def title(self) -> str:
        """Return how messages refer to the workload."""

    @property
    @abc.abstractmethod
    def is_stored(self) -> bool:
        """Return whether its results are read from the store and written to it."""

    @property
    @abc.abstractmethod
    def fallback(self) -> Fallback:
        """Return when it is tuned in the caller's own process."""

    @abc.abstractmethod
    def required_model(self) -> str | None:
        """Return the model of device on which it must be tuned, or None if any will do."""

    @abc.abstractmethod
    def problem_on(self, device: Device) -> Problem:
        """Return its entry in the store for this model of device. The entry's id is the same in every process."""

    @abc.abstractmethod
    def compile_cost(self, config: Any) -> float:
        """Return a rough measure of a config's compile time, so that the longest compiles can start first."""

    @abc.abstractmethod
    def prepare(self, device: Device, configs: Configs, planned: Sequence[int]) -> "PreparedWorkload":
        """Get ready for one search on this device. `planned` has the positions that are known to be tried."""

    @property
    def name_in_settings(self) -> str:
        """Return the name by which a settings file reaches it, or "" if none can."""
        return ""

    def build_on(self, device: Device) -> str:
        """Return the hash of its code and compiler under which audits keep their findings, or "" if it has none."""
        return ""

    def describe(self, device: Device, configs: Iterable[Any]) -> tuple[object, "AutotunerDescription | None"]:
        """Return its key as people should read it, and what the exports need if it is a Triton autotuner's."""
        return self.key, None

    # Only a workload that falls back needs the rest.

    @property
    def owner(self) -> object:
        """Return the kernel or autotuner that the workload is of. The fallback is announced once for each."""
        raise NotImplementedError

    @property
    def expected_errors(self) -> tuple[type[Exception], ...]:
        """Return the errors that the program expects from tunepool, and that therefore lead to no fallback."""
        return ()

    def timer_in_process(self, configs: Configs) -> AbstractContextManager[InProcessTimer]:
        """Give a timer that launches in this process. The inputs are as they were once the block ends."""
        raise NotImplementedError


class PreparedWorkload(abc.ABC):
    """A prepared workload is a workload that is ready for one search on one model of device."""

    check: "Check | None"  # the workload's, less any outputs that cannot be compared between these configs
    has_winner_files: bool  # False if the caller needs nothing of the winner but its config
    trial_ids: dict[int, TrialId]  # of the configs that have been recorded, by position

    @property
    @abc.abstractmethod
    def inputs(self) -> "Exporter":
        """Return the memory that the arguments live in."""

    @property
    @abc.abstractmethod
    def payload(self) -> Blob:
        """Return the pickled `WorkloadPayload`, which a worker loads once for all configs."""

    @abc.abstractmethod
    def record(self, position: int) -> "RecordedLaunch | Outcome":
        """Return a config's launch, or its failure if it has none. Nothing is compiled or launched."""

    @abc.abstractmethod
    def raise_if_isolation_failed(self, outcomes: Mapping[int, Outcome], error: NoValidConfig | None) -> None:
        """Raise `CannotIsolate` if a search's failures came from being in a worker. `error` is set if all failed."""

    @abc.abstractmethod
    def on_stale_binary(self, difference: str) -> None:
        """Raise or warn, since even a new search has given a winner that differs from this process's kernel."""

    # Only a workload that falls back needs the rest.

    def identify_all(self) -> None:
        """Add every config to `trial_ids`, also those that cannot be recorded."""
        raise NotImplementedError

    def input_signature(self, position: int) -> str:
        """Return a hash of the sizes and indices on which a config would be launched in this process."""
        raise NotImplementedError


class RecordedLaunch(abc.ABC):
    """A recorded launch is one config's compiles and launch, reduced to data."""

    runs_python: ClassVar[bool] = False  # it runs any Python and not just one kernel, so it can keep an earlier result
    is_reference: ClassVar[bool] = False  # as in `Job`

    @abc.abstractmethod
    def runnable(self) -> "Runnable":
        """Return what a device worker runs."""

    @abc.abstractmethod
    def compiles(self) -> tuple[Compile, ...]:
        """Return the compiles that must be done before it runs."""

    @abc.abstractmethod
    def description(self) -> tuple[str, Mapping[str, object]]:
        """Return the source text and the launch's parameters, which a winner's folder keeps for people to read."""

    @abc.abstractmethod
    def binaries(self, artifacts: Mapping[str, Blob]) -> "FolderContents":
        """Return the files in which a winner's folder keeps the results of its compiles."""

    @abc.abstractmethod
    def difference(self, files: "FolderContents") -> str:
        """Return how a winner's binary differs from what this process would compile, or "" if it does not.

        A language needs this if its kernels can depend on something that no fingerprint shows.
        """

    @abc.abstractmethod
    def load(self, files: "FolderContents") -> Any:
        """Spare the caller's own launch its compile. Return the kernel to launch, if that takes a new one."""
