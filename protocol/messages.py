"""Every message on the wire. A worker takes its orders in turn, and gives each one answer."""

import enum
from dataclasses import dataclass

from msgspec import Struct, field

from tunepool.protocol.status import PoolStatus
from tunepool.protocol.types import (
    Activity,
    Blob,
    Checking,
    Compile,
    Device,
    Environment,
    Job,
    Outcome,
    OutputChecks,
    PoolKind,
    Problem,
    Region,
    SamplingPlan,
    TimingMode,
    Versions,
)

VERSION = 6
TAG_FIELD = "type"
HEARTBEAT_SECONDS = 0.25


class Message(Struct, frozen=True, forbid_unknown_fields=True, tag_field=TAG_FIELD):
    """This is the base of all messages. Each has a tag, by which the wire knows it whatever its class is called."""


# Between the two ends of any link.


class Chunk(Message, frozen=True, tag="Chunk"):
    """Its bytes follow in a second frame."""

    name: str
    last: bool


class ForgetBlobs(Message, frozen=True, tag="ForgetBlobs"):
    pass


class Refusal(Message, frozen=True, tag="Refusal"):
    """From the coordinator, which reads nothing more of that connection."""

    reason: str


# From a client.


class OpenSearch(Message, frozen=True, tag="OpenSearch"):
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
    timing: TimingMode
    versions: Versions
    pool: PoolKind = PoolKind.PRIVATE
    known: Blob | None = None  # for a daemon: what the client's own store has, as the lines of a journal
    steered: bool = False  # the client adds jobs as results come in, and is told the Staffing
    sweep: str = ""  # searches of one sweep keep each other's artifacts
    wants_timeline: bool = False


class AddJobs(Message, frozen=True, tag="AddJobs"):
    """Jobs are numbered from 0, in the order in which they are added."""

    search: str
    jobs: tuple[Job, ...]


class FinishSearch(Message, frozen=True, tag="FinishSearch"):
    search: str
    drop_pending: bool = False  # jobs that are still waiting for their first launch are dropped, and get no outcome


class RegionContents(Message, frozen=True, tag="RegionContents"):
    search: str
    contents: tuple[Blob, ...]


class Goodbye(Message, frozen=True, tag="Goodbye"):
    """Cancels the client's unfinished searches."""


class AskStatus(Message, frozen=True, tag="AskStatus"):
    pass


class Forget(Message, frozen=True, tag="Forget"):
    """Clears results from the coordinator's store."""

    problems: tuple[Problem, ...]
    trial: str | None  # only this one's verdicts


# To a client.


class StatusReport(Message, frozen=True, tag="StatusReport"):
    status: PoolStatus


class Forgotten(Message, frozen=True, tag="Forgotten"):
    pass


class StoreUpdates(Message, frozen=True, tag="StoreUpdates"):
    """From a daemon, for the client's own store: the lines of a journal."""

    search: str
    lines: Blob


class TrialDone(Message, frozen=True, tag="TrialDone"):
    """Sent again whenever the race learns more about the job."""

    search: str
    job: int
    outcome: Outcome
    compile_seconds: float = 0
    stored: bool = False  # it has not run in this search


class Straggling(Message, frozen=True, tag="Straggling"):
    """A steered search's job waits for a compile that has taken far longer than its others."""

    search: str
    job: int


class WorkerCount(Message, frozen=True, tag="WorkerCount"):
    """How many workers the search can have at once, compiling or timing. Sent again whenever that changes."""

    search: str
    workers: int


class Timeline(Message, frozen=True, tag="Timeline"):
    """More of it."""

    search: str
    activities: tuple[Activity, ...]


class ContentsWanted(Message, frozen=True, tag="ContentsWanted"):
    """The regions cannot be reached through CUDA IPC. Also a worker's answer to Load."""

    search: str


class Notice(Message, frozen=True, tag="Notice"):
    text: str
    is_error: bool = False
    output: str = ""  # the one that the user may want to have ignored
    once: bool = False  # it is about the kernel, and is not repeated for each of its keys


class SearchDone(Message, frozen=True, tag="SearchDone"):
    search: str
    winner: int | None
    cache_hit: bool
    artifacts: dict[str, Blob] | None  # None if they are not wanted, or if the client's folder is up to date
    unverified_reason: str  # why the checks do not vouch for the winner; empty if they do
    reference_us: float | None


class SearchFailed(Message, frozen=True, tag="SearchFailed"):
    """The search cannot go on, through no fault of any config."""

    search: str
    reason: str
    # Loading the inputs or running the check has failed, other than for lack of memory. Both may run the user's code.
    in_users_code: bool = False


# Between a node and the coordinator.


class NodeJoined(Message, frozen=True, tag="NodeJoined"):
    devices: tuple[Device, ...]
    cores: int
    versions: Versions
    name: str  # another one for each connection


class Welcome(Message, frozen=True, tag="Welcome"):
    pass


class Heartbeat(Message, frozen=True, tag="Heartbeat"):
    pass


class NodeLeaving(Message, frozen=True, tag="NodeLeaving"):
    """It is dismissed once its workers have finished what they hold."""


class Dismissed(Message, frozen=True, tag="Dismissed"):
    """The coordinator has forgotten the node and its workers. It may join again."""

    reason: str


class StartWorker(Message, frozen=True, tag="StartWorker"):
    """A name is never used twice, so it is also the worker's generation."""

    worker: str
    device: Device | None  # None for a compile worker


class StopWorker(Message, frozen=True, tag="StopWorker"):
    worker: str


class WorkerExited(Message, frozen=True, tag="WorkerExited"):
    """Sent once the worker and all that it started have been reaped."""

    worker: str
    returncode: int  # minus the signal, if one ended it
    output: str  # the end of what it printed during its last order
    runs: int = 0  # how many Run orders it had begun
    edge: str = ""  # where its last launch had guard pages, if it ended in such a launch


# Orders to a worker.


class Build(Message, frozen=True, tag="Build"):
    environment: Environment
    compile: Compile


class Load(Message, frozen=True, tag="Load"):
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


class Run(Message, frozen=True, tag="Run"):
    search: str
    tasks: tuple[Task, ...]
    sampling: SamplingPlan


class Release(Message, frozen=True, tag="Release"):
    """Frees what a search left in the worker. It has no answer."""

    search: str


# From a worker.


class Ready(Message, frozen=True, tag="Ready"):
    """The worker has started, or has carried out a Load."""

    memory_short: bool = False
    reference_us: float | None = None


class Phase(str, enum.Enum):
    SETUP = "setup"  # imports and loading, which say nothing about the config
    WAITING = "waiting"  # for a lock that another pool holds
    RUNNING = "running"


class Progress(Message, frozen=True, tag="Progress"):
    """Restarts the clock, with the deadline that belongs to the phase."""

    phase: Phase


class RestartRequested(Message, frozen=True, tag="RestartRequested"):
    """The worker asks to be replaced once it is idle. It is no answer."""


class Built(Message, frozen=True, tag="Built"):
    artifact: Blob


class Timed(Message, frozen=True, tag="Timed"):
    samples: tuple[tuple[float, ...], ...]  # microseconds, per task
    output_checks: tuple[OutputChecks, ...]
    launched: tuple[tuple[str, ...], ...] = ()  # per task, the artifacts of its Triton kernels
    untested_edges: dict[str, str] = field(default_factory=dict)  # why each could not be given guard pages
    warnings: tuple[str, ...] = ()


class CompileWanted(Message, frozen=True, tag="CompileWanted"):
    job: int
    compile: Compile
    launched: tuple[str, ...] = ()  # the artifacts of the kernels that came before it


class Failed(Message, frozen=True, tag="Failed"):
    """The order failed and the worker is healthy."""

    outcome: Outcome
    job: int | None = None
    ends_search: bool = False  # the fault is the check's own


class Fatal(Message, frozen=True, tag="Fatal"):
    """The worker cannot go on, and waits to be stopped.

    Were it to exit, the node's report could overtake this one.
    """

    outcome: Outcome  # of status `error` if the cause lies outside the config
    job: int | None = None
