"""The values that messages carry."""

import enum
import hashlib
import math
import statistics
from dataclasses import dataclass

from msgspec import Struct, field
from msgspec.structs import force_setattr

Runs = tuple[int, ...]  # a set of cells, ascending: each run's first index, and the one after its last


class Blob:
    """Bulk bytes, named by their hash so that a link carries them once."""

    def __init__(self, data: bytes, name: str | None = None) -> None:
        self.data = data
        self._name = name

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = hashlib.sha256(self.data).hexdigest()
        return self._name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Blob({len(self.data)} bytes)"


class Status(str, enum.Enum):
    """How a trial ended. Each member equals its string."""

    OK = "ok"
    COMPILE_ERROR = "compile_error"
    COMPILE_CRASH = "compile_crash"
    COMPILE_TIMEOUT = "compile_timeout"
    TOO_LARGE = "too_large"
    CRASHED = "crashed"
    OUT_OF_BOUNDS = "out_of_bounds"
    WRONG_RESULT = "wrong_result"
    TIMEOUT = "timeout"
    ERROR = "error"
    OUT_OF_MEMORY = "out_of_memory"

    @property
    def is_config_fault(self) -> bool:
        """Whether it is a failure that says something about the config."""
        return self not in (Status.OK, Status.ERROR, Status.OUT_OF_MEMORY)

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


UNCHANGED = ""  # the group of an output that doing nothing would have produced too
UNREADABLE = "unreadable"  # the group of an output that was not compared
ABSENT = "absent"  # the group of a gradient or the like that the reference leaves, and the job does not
GROUP_SEPARATOR = "/"  # groups whose names are the same up to it are of one worker


class OutputCheck(Struct, frozen=True):
    """What checking showed about one output of one job. An output without a finding is unchanged."""

    group: str = UNCHANGED  # a worker gives the same name to all that agree; other workers have other names
    informative: bool = field(
        default=False, name="telling"
    )  # it is more than what was there before, and more than zeros and NaNs
    deterministic: bool = field(default=True, name="steady")  # the job's launches agree with each other
    difference: str = ""  # from the largest group, or if its launches vary, from the first one
    varies: Runs = ()  # the few cells in which its launches differ; the rest is what `group` and `deterministic` are about
    is_nan: bool = False  # all of it is NaN, though the inputs are finite
    fills: bool = False  # it is telling, and its memory was new or held only zeros and NaNs
    is_tentative: bool = False  # it may be partial sums, so its group depends on which jobs the worker has seen


OutputChecks = dict[str, OutputCheck]  # by output


@dataclass(frozen=True)
class Checking:
    """How a search's outputs are checked."""

    id: str  # stored findings hold only for the same
    by_reference: bool
    zeros: str = ""  # names the inputs that are all zeros: stored findings that tell nothing hold only for the same


class Outcome(Struct, frozen=True):
    status: Status
    detail: str = ""
    samples: tuple[float, ...] = ()  # microseconds
    output_checks: OutputChecks = field(default_factory=dict, name="findings")
    # If it failed by raising: the class names of the exception and of those that led to it, outermost first.
    exceptions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if "\0" in self.detail:  # many tools take a NUL byte for the end of the text, or the text for binary
            force_setattr(self, "detail", self.detail.replace("\0", ""))

    @property
    def time_us(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


@dataclass(frozen=True)
class Target:
    """All that a compiler needs to know of a GPU."""

    arch: int  # 90 for sm_90
    shared_memory: int  # bytes a block may use


@dataclass(frozen=True)
class Device:
    id: str  # a GPU's or MIG instance's UUID, or "cpu:<n>"
    model: str
    target: Target | None = None  # None for a cpu device

    @property
    def timing_method(self) -> str:
        return "wall-clock" if self.target is None else "held-flushed-events"


@dataclass(frozen=True)
class Environment:
    """What a worker takes over from the client before it runs that client's code."""

    client: str
    settings: dict[str, str]  # the compiler's environment variables
    variables: dict[str, str]  # all others; for a daemon, those that the client has chosen
    path: tuple[str, ...]
    folder: str
    modules: Blob | None = None  # for a daemon: the text of the client's own that its code imports


@dataclass(frozen=True)
class IpcHandle:
    """Where to find a piece of GPU memory through CUDA IPC."""

    device: str
    handle: bytes
    offset: int


class MemoryKind(str, enum.Enum):
    HOST = "host"
    PINNED = "pinned"
    GPU = "gpu"


@dataclass(frozen=True)
class Region:
    """A run of the caller's memory that one or more arguments view."""

    kind: MemoryKind
    address: int
    size: int
    ipc: IpcHandle | None = None


class Builder(str, enum.Enum):
    TRITON = "triton"
    PYTHON = "python"


@dataclass(frozen=True)
class Compile:
    """A task for a compile worker. Its result is an artifact, known by the same id."""

    id: str
    builder: Builder
    code: Blob  # the kernel or the `build` function
    request: Blob  # the specialization, or the config and the target


CUT_SHORT = "..."  # ends a label that does not tell all of its config


@dataclass(frozen=True)
class Job:
    """One config, ready to be compiled and run."""

    id: str  # its identity within the search's problem
    label: str
    launch: str  # the shapes, strides, scalars and grid for which a failure at launch holds
    entry: Blob
    compiles: tuple[Compile, ...] = ()
    is_baseline: bool = False
    votes: bool = True  # False: it is judged by the majority, and is no part of it
    is_callable: bool = False  # it runs any Python, and not just one kernel, so it can keep an earlier result


class Problem(Struct, frozen=True):
    """What a set of stored trials is about."""

    id: str
    name: str
    key: str
    model: str
    origin: str = ""  # the front end that asked, and after slashes whatever it finds its own results by
    triton: str = ""  # the version that it was tuned with; empty for a result from before store format 5


class TimingMode(str, enum.Enum):
    """A timing mode says how a search shares its samples among the configs."""

    RACE = "race"  # the faster a config is, the more samples it gets
    FULL = "full"  # every config gets a finalist's samples and a winner's checks
    USER_TIMER = "user timer"  # each config is timed once, by the user's own `do_bench`


class PoolKind(str, enum.Enum):
    """A pool's kind says whose store its coordinator uses, and who chooses the devices."""

    PRIVATE = "private"  # a child of the client, which names the devices and shares its store
    DAEMON = "daemon"  # it chooses among its devices of one model, and has a store of its own


class ActivityKind(str, enum.Enum):
    COMPILE = "compile"
    LOAD = "load"  # making the arguments, running the reference, or finding which kernel a config needs
    TRIAL = "trial"  # one config's first checks and samples
    RACE = "race"  # any later samples and checks
    RESTART = "restart"  # the moment at which a lost worker was reaped


@dataclass(frozen=True)
class Activity:
    """What one worker did for a search."""

    kind: ActivityKind
    place: str  # its device, or for a compile worker its node
    worker: str
    began: float  # seconds since 1970, by the coordinator's clock
    ended: float
    subject: str  # the config, or how many there were
    failure: str = ""  # a status, if it failed


ALLOCATORS_ALIGNMENT = 512  # torch's on a GPU, on which a config may rely


@dataclass(frozen=True)
class GuardPages:
    """A job is launched against unmapped pages once for each edge, which is one side of an argument's storages.

    Edges are tried in the order of their names, so a job that faults at one has got past those before it.
    """

    skipped: tuple[str, ...] = ()  # edges
    alignment: int = 16  # a moved storage keeps its address modulo this; Triton specializes on 16
    control: str = ""  # if given, only this edge is tried, and its guard pages are mapped
    whole: tuple[str, ...] = ()  # the edges at which a large storage keeps all its values, and not just its ends


@dataclass(frozen=True)
class SamplingPlan:
    """How often each job is checked, and then timed. Either stops at `at_least` once `seconds` a job are spent."""

    samples: int
    at_least: int
    seconds: float
    checks: int = 0
    probes: bool = False  # the first job is launched on other values, to see that it computes anew where the rest do
    guard_pages: GuardPages | None = None


@dataclass(frozen=True)
class Versions:
    python: str
    triton: str

    def mismatch(self, theirs: "Versions", role: str) -> str:
        """Why a coordinator with these versions refuses a peer with those. Empty if it does not."""
        pairs = {"Python": (theirs.python, self.python), "Triton": (theirs.triton, self.triton)}
        return "; ".join(
            f"this {role} has {name} {its}, and the coordinator has {name} {own}"
            for name, (its, own) in pairs.items()
            if its != own
        )


def digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def quantiles_ms(samples_us: tuple[float, ...]) -> list[float]:
    """The median and the 20th and 80th percentiles, as Triton keeps them."""
    ordered = sorted(samples_us) or [math.inf]
    return [ordered[int(len(ordered) * fraction)] / 1000 for fraction in (0.5, 0.2, 0.8)]
