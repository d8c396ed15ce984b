"""These are the values that messages carry."""

import dataclasses
import enum
import hashlib
import math
import statistics
from dataclasses import dataclass, replace

from msgspec import Struct, field
from msgspec.structs import force_setattr

# Special values of `OutputCheck.group`.
UNCHANGED = ""  # doing nothing would have produced this output too
UNREADABLE = "unreadable"  # the output was not compared
ABSENT = "absent"  # the reference leaves this output, such as a gradient, and the job does not
GROUP_SEPARATOR = "/"  # groups whose names are the same up to this character were made by one worker

CUT_SHORT = "..."  # this ends a job's label that does not show all of its config
SHORT_ID_LENGTH = 8  # of the ids that are printed for people
UNKNOWN_VERSION = "of an unknown version"  # a package that states none; it is taken to match any
ALLOCATORS_ALIGNMENT = 512  # torch aligns GPU allocations to this many bytes, and a config may rely on that
MOST_REGISTERS = 255  # of one thread
HEAVY_PRESSURE = 2 * MOST_REGISTERS  # a kernel's pressure is only an estimate, but with this much it spills heavily

# A set of an output's cells, as ascending pairs of flat indices: the first of each run, and the one after its last.
Runs = tuple[int, ...]


class Blob:
    """A Blob holds bulk bytes, such as a pickle or a binary. Its name is its hash, so a connection carries it once."""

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


@dataclass(frozen=True)
class Versions:
    """Versions name a process's Python and Triton. Clients and nodes send theirs to the coordinator.

    They must be the same on every host, since code travels as Python's bytecode and kernels as Triton's own objects.
    """

    python: str
    triton: str

    def mismatch(self, theirs: "Versions", role: str) -> str:
        """Return why a coordinator with these versions refuses a peer that has `theirs`, or "" if it does not."""
        versions = [("Python", theirs.python, self.python), ("Triton", theirs.triton, self.triton)]
        return "; ".join(
            f"this {role} has {name} {peers}, and the coordinator has {name} {own}"
            for name, peers, own in versions
            if peers != own
        )


@dataclass(frozen=True)
class Target:
    """A Target holds all that a compiler needs to know about a GPU."""

    arch: int  # 90 for sm_90
    shared_memory: int  # the bytes that one block may use


@dataclass(frozen=True)
class Device:
    """A Device is a GPU, a MIG instance or a cpu device. A node lists its devices when it joins."""

    id: str  # a GPU's or MIG instance's UUID, or "cpu:<n>"
    model: str
    target: Target | None = None  # None for a cpu device

    @property
    def timing_method(self) -> str:
        """Return the name of the default way to take a sample on this device."""
        return "wall-clock" if self.target is None else "held-flushed-events"


class Problem(Struct, frozen=True):
    """A Problem identifies one workload on one device model. A client names it, and the store files trials under it."""

    id: str
    name: str
    key: str
    model: str
    origin: str = ""  # the front end's name, and then after slashes whatever it looks its own results up by
    triton: str = ""  # the version that it was tuned with; empty for a result from before store format 5


class TimingMode(str, enum.Enum):
    """A timing mode says how a search shares its samples among the configs."""

    RACE = "race"  # the faster a config is, the more samples it gets
    FULL = "full"  # every config gets a finalist's samples and a winner's checks
    USER_TIMER = "user timer"  # each config is timed once, by the user's own `do_bench`
    AUDIT = "audit"  # no config is timed, and each gets repeated checks and guard pages
    COMPILE_ONLY = "compile only"  # no config is launched


class PoolKind(str, enum.Enum):
    """A pool's kind says whose store its coordinator uses, and who chooses the devices."""

    PRIVATE = "private"  # a child of the client, which names the devices and shares its store
    DAEMON = "daemon"  # it chooses among its devices of one model, and has a store of its own


@dataclass(frozen=True)
class Checking:
    """A client sends a Checking with a search, to say how its outputs are checked."""

    id: str  # stored output checks are reused only under the same id
    by_reference: bool  # if False, the majority decides
    # This names the inputs that are all zeros. Uninformative stored checks are reused only if it is the same.
    zeros: str = ""


@dataclass(frozen=True)
class Environment:
    """A client sends an Environment, which a worker adopts before it runs that client's code."""

    client: str
    settings: dict[str, str]  # the compiler's environment variables
    variables: dict[str, str]  # all other variables; for a daemon, only those that the client has chosen
    path: tuple[str, ...]  # the client's `sys.path`; empty for a worker on another host
    folder: str  # the client's working folder; empty for a worker on another host

    # Only a daemon's client sets the rest.
    modules: Blob | None = None  # the source of the user's own modules that the code imports
    files: dict[str, Blob] = dataclasses.field(default_factory=dict)  # those that Triton's compiler may read, by alias
    packages: dict[str, str] = dataclasses.field(default_factory=dict)  # the versions that a node needs, by import name
    optional_packages: tuple[str, ...] = ()  # those of them that the code may never import, so a node may lack them
    host: str = ""  # the id of the host on which `path` and `folder` hold

    def without_paths(self) -> "Environment":
        return replace(self, path=(), folder="", host="")

    def on_host(self, host: str) -> "Environment":
        """Return the environment as a worker on the host with this id gets it."""
        return self if self.host in ("", host) else self.without_paths()


@dataclass(frozen=True)
class IpcHandle:
    """An IpcHandle tells a worker how to map a piece of the client's GPU memory through CUDA IPC."""

    device: str
    handle: bytes
    offset: int


class MemoryKind(str, enum.Enum):
    """A memory kind says where a region is: in ordinary host memory, in pinned host memory, or on a GPU."""

    HOST = "host"
    PINNED = "pinned"
    GPU = "gpu"


@dataclass(frozen=True)
class Region:
    """A Region is a range of the client's memory that one or more arguments view. Each device worker copies it."""

    kind: MemoryKind
    address: int
    size: int
    ipc: IpcHandle | None = None


class Builder(str, enum.Enum):
    """A builder says what runs a compile: Triton's compiler, or the user's `build` function."""

    TRITON = "triton"
    PYTHON = "python"


@dataclass(frozen=True)
class Compile:
    """A Compile is a task for a compile worker. Its result is an artifact, which has the same id.

    A client sends the compiles that it knows of with each job. A device worker asks for others with `CompileWanted`.
    """

    id: str
    builder: Builder
    code: Blob  # the kernel or the `build` function
    request: Blob  # the specialization, or the config and the target
    files: dict[str, Blob] = dataclasses.field(default_factory=dict)  # those that its options name, by alias


@dataclass(frozen=True)
class Job:
    """A Job is one config as a client sends it, ready to be compiled and run."""

    id: str  # its identity within the search's problem
    label: str
    launch: str  # the shapes, strides, scalars and grid for which a failure at launch holds
    entry: Blob  # a pickled Runnable
    compiles: tuple[Compile, ...] = ()
    is_baseline: bool = False
    votes: bool = True  # if False, the majority judges the job, but the job does not count towards the majority
    is_callable: bool = False  # it runs any Python and not just one kernel, so it could return a cached result
    is_reference: bool = False  # it is timed for comparison and not checked, and wins only if no other job passes


@dataclass(frozen=True)
class GuardPages:
    """The coordinator sends GuardPages to have a job launched with unmapped pages beside its arguments.

    The job is launched once for each edge, which is one side of an argument's storages. Edges are tried in the order of
    their names, so a job that faults at one edge has passed those before it.
    """

    skipped: tuple[str, ...] = ()  # the edges that are not tried
    alignment: int = 16  # a moved storage keeps its address modulo this; Triton specializes on 16
    control: str = ""  # if given, only this edge is tried, and its guard pages are mapped
    whole: tuple[str, ...] = ()  # the edges at which a large storage keeps all its values, and not just its ends
    at_once: bool = False  # the batch has any number of jobs, and each launch has all edges of one side guarded


@dataclass(frozen=True)
class SamplingPlan:
    """The coordinator sends a SamplingPlan with each `Run`, to say how often each job is checked and then timed.

    The checks and the samples each stop early, but not before `at_least`, once they have taken `seconds` for each job.
    """

    samples: int
    at_least: int
    seconds: float
    checks: int = 0
    repeats: int = 0  # further launches of a kernel, whose outputs must agree with those of its checked ones
    # The first job is also launched on other input values, to see that it recomputes the outputs that the rest do.
    probes: bool = False
    # The first job is also launched on altered outputs, to see that it writes as much of them as the rest do.
    probes_stores: bool = False
    guard_pages: GuardPages | None = None


class Status(str, enum.Enum):
    """A status says how a trial ended. Each member equals its string."""

    OK = "ok"
    COMPILE_ERROR = "compile_error"  # the compiler raised
    COMPILE_CRASH = "compile_crash"  # the compiler died
    COMPILE_TIMEOUT = "compile_timeout"
    TOO_LARGE = "too_large"  # it needs more shared memory, registers or threads than the device has
    CRASHED = "crashed"  # a launch faulted
    OUT_OF_BOUNDS = "out_of_bounds"  # it read or wrote outside its arguments
    WRONG_RESULT = "wrong_result"  # its outputs failed the check
    TIMEOUT = "timeout"  # a launch missed its deadline
    ERROR = "error"  # it raised, or its worker was lost; the host may be the cause
    OUT_OF_MEMORY = "out_of_memory"
    LEFT_OUT = "left_out"  # it would spill too heavily to win, so its compile was not waited for

    @property
    def is_failure(self) -> bool:
        """Return whether something has gone wrong, through the config's fault or not."""
        return self not in (Status.OK, Status.LEFT_OUT)

    @property
    def is_config_fault(self) -> bool:
        """Return whether this is a failure that says something about the config."""
        return self.is_failure and self not in (Status.ERROR, Status.OUT_OF_MEMORY)

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


# A config with one of these statuses has no binary that the device can launch.
COMPILE_FAILURES = (Status.COMPILE_ERROR, Status.COMPILE_CRASH, Status.COMPILE_TIMEOUT, Status.TOO_LARGE)
# A config with one of these statuses has compiled and was launched, and then did something wrong.
FAULTS_AT_LAUNCH = (Status.CRASHED, Status.OUT_OF_BOUNDS, Status.WRONG_RESULT)


class OutputCheck(Struct, frozen=True):
    """An OutputCheck is what a device worker found when it checked one output of one job.

    An output that has no OutputCheck is unchanged. Journal lines hold these fields under the names given by `name=`.
    """

    # A worker gives one group name to all outputs that agree. Other workers use other names.
    group: str = UNCHANGED
    # The output differs from what was there before, and holds more than zeros and NaNs.
    informative: bool = field(default=False, name="telling")
    # The job's launches agree with each other.
    deterministic: bool = field(default=True, name="steady")
    # How the output differs from the largest group, or from the first launch if the job's launches vary.
    difference: str = ""
    # The few cells in which the job's launches differ. `group` and `deterministic` describe the other cells.
    varies: Runs = ()
    # The whole output is NaN, although the inputs are finite.
    is_nan: bool = False
    # The output is informative, and its memory was new or held only zeros and NaNs.
    fills: bool = False
    # The output may be partial sums, so its group depends on which jobs the worker has seen.
    is_tentative: bool = False
    # It has every cell written, and differs from the largest group only in cells which that group leaves unchanged.
    writes_more: bool = False

    @property
    def differs_between_launches(self) -> bool:
        """Return whether the job's launches differ anywhere in this output, in a few cells or in more."""
        return bool(self.varies) or not self.deterministic


OutputChecks = dict[str, OutputCheck]  # by the output's name


class Resources(Struct, frozen=True):
    """Resources are what a compiled Triton kernel needs of a GPU. A compile worker reads them from its binary.

    A kernel that was refused for its shared memory has no binary, and only that field.
    """

    registers: int | None = None  # for each thread, as Triton's `n_regs`
    spills: int | None = None  # a thread's local memory in words of 4 bytes, as Triton's `n_spills`
    shared_memory: int | None = None  # the bytes for each block
    occupancy: float | None = None  # the share of a multiprocessor's warps that it can fill, from 0 to 1


class Outcome(Struct, frozen=True):
    """An Outcome is the result of one job. Workers report failed ones, and the coordinator sends each to the client."""

    status: Status
    detail: str = ""
    samples: tuple[float, ...] = ()  # microseconds
    output_checks: OutputChecks = field(default_factory=dict, name="findings")
    # If the job raised, these are the class names of the exception and of its causes, outermost first.
    exceptions: tuple[str, ...] = ()
    resources: Resources | None = None  # if the job launches several Triton kernels, each field has the worst of theirs

    def __post_init__(self) -> None:
        if "\0" in self.detail:  # many tools take a NUL byte for the end of the text, or the text for binary
            force_setattr(self, "detail", self.detail.replace("\0", ""))

    @property
    def time_us(self) -> float | None:
        """Return the median sample, or None if there are no samples."""
        return statistics.median(self.samples) if self.samples else None

    @property
    def varies(self) -> bool:
        """Return whether its checks show an output that differs from launch to launch."""
        return any(check.differs_between_launches for check in self.output_checks.values())


class ActivityKind(str, enum.Enum):
    """An activity kind says what a worker was doing."""

    COMPILE = "compile"
    LOAD = "load"  # making the arguments, running the reference, or finding which kernel a config needs
    TRIAL = "trial"  # one config's first checks and samples
    RACE = "race"  # any later samples and checks
    RESTART = "restart"  # the moment at which a lost worker was reaped


@dataclass(frozen=True)
class Activity:
    """An Activity is one thing that a worker did for a search. The coordinator sends them in `Timeline`."""

    kind: ActivityKind
    place: str  # the worker's device, or for a compile worker its node
    worker: str
    began: float  # seconds since 1970, by the coordinator's clock
    ended: float
    subject: str  # the config's label, or the number of configs
    failure: str = ""  # a status, if it failed

    def __setstate__(self, state: dict[str, object]) -> None:
        # In a `Result` that release 5f47eb7 has pickled, `kind` is called `doing`.
        vars(self).update({"kind" if name == "doing" else name: value for name, value in state.items()})


def digest(*parts: str) -> str:
    """Return a short hash of several strings, which is the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def quantiles_ms(samples_us: tuple[float, ...]) -> list[float]:
    """Return the median and the 20th and 80th percentiles in milliseconds, as Triton's autotuner keeps them."""
    ordered = sorted(samples_us) or [math.inf]
    return [ordered[int(len(ordered) * fraction)] / 1000 for fraction in (0.5, 0.2, 0.8)]
