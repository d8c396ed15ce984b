"""Every message on the wire. A worker takes its orders in turn, and gives each one answer."""

import enum
from dataclasses import dataclass, field

from tunepool.protocol.jobs import (
    Activity,
    Blob,
    Checking,
    Compile,
    Device,
    Effort,
    Environment,
    Findings,
    Job,
    Outcome,
    Problem,
    Region,
)
from tunepool.protocol.status import PoolStatus
from tunepool.protocol.versions import Versions

VERSION = 5
HEARTBEAT_SECONDS = 0.25


class Message:
    """The base of all messages."""


# Between the two ends of any link.


@dataclass(frozen=True)
class Chunk(Message):
    """Its bytes follow in a second frame."""

    name: str
    last: bool


@dataclass(frozen=True)
class ForgetBlobs(Message):
    pass


@dataclass(frozen=True)
class Refusal(Message):
    """From the coordinator, which reads nothing more of that connection."""

    reason: str


# From a client.


@dataclass(frozen=True)
class OpenSearch(Message):
    search: str
    problem: Problem
    stored: bool  # False: nothing is read from the store or written to it
    since: float  # what was stored before this time is ignored
    resumes: float | None  # when it first began, if that was under a coordinator that has died
    published: tuple[str, ...]  # the trials whose winner's folder the client has
    devices: tuple[str, ...]  # none for all of the problem's model
    environment: Environment
    program: Blob
    regions: tuple[Region, ...]
    timeout: float
    compile_timeout: float
    wants_artifacts: bool
    checking: Checking | None
    race: bool  # False: each job is timed once, by the program's own timer
    versions: Versions
    known: Blob | None = None  # for a daemon: what the client's own store has, as the lines of a journal
    thorough: bool = False  # every job gets a finalist's samples and a winner's checks
    steered: bool = False  # the client adds jobs as results come in, and is told the Staffing
    sweep: str = ""  # searches of one sweep keep each other's artifacts, and are sent their Timeline


@dataclass(frozen=True)
class AddJobs(Message):
    """Jobs are numbered from 0, in the order in which they are added."""

    search: str
    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class FinishSearch(Message):
    search: str
    impatient: bool = False  # jobs that are still waiting for their first launch are dropped, and get no outcome


@dataclass(frozen=True)
class RegionContents(Message):
    search: str
    contents: tuple[Blob, ...]


@dataclass(frozen=True)
class Goodbye(Message):
    """Cancels the client's unfinished searches."""


@dataclass(frozen=True)
class AskStatus(Message):
    pass


@dataclass(frozen=True)
class Forget(Message):
    """Clears results from the coordinator's store."""

    problems: tuple[Problem, ...]
    trial: str | None  # only this one's verdicts


# To a client.


@dataclass(frozen=True)
class StatusReport(Message):
    status: PoolStatus


@dataclass(frozen=True)
class Forgotten(Message):
    pass


@dataclass(frozen=True)
class Learned(Message):
    """From a daemon, for the client's own store: the lines of a journal."""

    search: str
    lines: Blob


@dataclass(frozen=True)
class TrialDone(Message):
    """Sent again whenever the race learns more about the job."""

    search: str
    job: int
    outcome: Outcome
    compile_seconds: float = 0
    stored: bool = False  # it has not run in this search


@dataclass(frozen=True)
class Straggling(Message):
    """A steered search's job waits for a compile that has taken far longer than its others."""

    search: str
    job: int


@dataclass(frozen=True)
class Staffing(Message):
    """How many workers the search can have at once, compiling or timing. Sent again whenever that changes."""

    search: str
    workers: int


@dataclass(frozen=True)
class Timeline(Message):
    """More of it."""

    search: str
    activities: tuple[Activity, ...]


@dataclass(frozen=True)
class ContentsWanted(Message):
    """The regions cannot be reached through CUDA IPC. Also a worker's answer to Load."""

    search: str


@dataclass(frozen=True)
class Notice(Message):
    text: str
    is_error: bool = False
    output: str = ""  # the one that the user may want to have ignored
    once: bool = False  # it is about the kernel, and is not repeated for each of its keys


@dataclass(frozen=True)
class SearchDone(Message):
    search: str
    winner: int | None
    cache_hit: bool
    artifacts: dict[str, Blob] | None  # None if they are not wanted, or if the client's folder is up to date
    doubt: str  # why the checks do not vouch for the winner; empty if they do
    reference_us: float | None


@dataclass(frozen=True)
class SearchFailed(Message):
    search: str
    reason: str


# Between a node and the coordinator.


@dataclass(frozen=True)
class NodeJoined(Message):
    devices: tuple[Device, ...]
    cores: int
    versions: Versions
    name: str  # another one for each connection


@dataclass(frozen=True)
class Welcome(Message):
    pass


@dataclass(frozen=True)
class Heartbeat(Message):
    pass


@dataclass(frozen=True)
class NodeLeaving(Message):
    """It is dismissed once its workers have finished what they hold."""


@dataclass(frozen=True)
class Dismissed(Message):
    """The coordinator has forgotten the node and its workers. It may join again."""

    reason: str


@dataclass(frozen=True)
class StartWorker(Message):
    """A name is never used twice, so it is also the worker's generation."""

    worker: str
    device: Device | None  # None for a compile worker


@dataclass(frozen=True)
class StopWorker(Message):
    worker: str


@dataclass(frozen=True)
class WorkerExited(Message):
    """Sent once the worker and all that it started have been reaped."""

    worker: str
    returncode: int  # minus the signal, if one ended it
    output: str  # the end of what it printed during its last order
    runs: int = 0  # how many Run orders it had begun
    edge: str = ""  # where its last launch had guard pages, if it ended in such a launch


# Orders to a worker.


@dataclass(frozen=True)
class Build(Message):
    environment: Environment
    compile: Compile


@dataclass(frozen=True)
class Load(Message):
    search: str
    environment: Environment
    program: Blob
    regions: tuple[Region, ...]
    contents: tuple[Blob, ...] | None
    times_reference: bool


@dataclass(frozen=True)
class Task:
    job: int
    entry: Blob
    artifacts: dict[str, Blob]


@dataclass(frozen=True)
class Run(Message):
    search: str
    tasks: tuple[Task, ...]
    effort: Effort


@dataclass(frozen=True)
class Release(Message):
    """Frees what a search left in the worker. It has no answer."""

    search: str


# From a worker.


@dataclass(frozen=True)
class Ready(Message):
    """The worker has started, or has carried out a Load."""

    memory_short: bool = False
    reference_us: float | None = None


class Phase(str, enum.Enum):
    SETUP = "setup"  # imports and loading, which say nothing about the config
    WAITING = "waiting"  # for a lock that another pool holds
    RUNNING = "running"


@dataclass(frozen=True)
class Progress(Message):
    """Restarts the clock, with the deadline that belongs to the phase."""

    phase: Phase


@dataclass(frozen=True)
class Bloated(Message):
    """The worker asks to be replaced once it is idle. It is no answer."""


@dataclass(frozen=True)
class Built(Message):
    artifact: Blob


@dataclass(frozen=True)
class Timed(Message):
    samples: tuple[tuple[float, ...], ...]  # microseconds, per task
    findings: tuple[Findings, ...]
    launched: tuple[tuple[str, ...], ...] = ()  # per task, the artifacts of its Triton kernels
    untested_edges: dict[str, str] = field(default_factory=dict)  # why each could not be given guard pages
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompileWanted(Message):
    job: int
    compile: Compile
    launched: tuple[str, ...] = ()  # the artifacts of the kernels that came before it


@dataclass(frozen=True)
class Failed(Message):
    """The order failed and the worker is healthy."""

    outcome: Outcome
    job: int | None = None
    ends_search: bool = False  # the fault is the check's own


@dataclass(frozen=True)
class Broken(Message):
    """The worker cannot go on, and waits to be stopped.

    Were it to exit, the node's report could overtake this one.
    """

    outcome: Outcome  # of status `error` if the cause lies outside the config
    job: int | None = None
