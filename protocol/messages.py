"""This file defines every message on the wire.

Clients, nodes and workers each talk only to the coordinator. A worker takes its orders (`Build`, `Load` and `Run`) in
turn, and gives each one answer. In all messages, `search` is the id that the client gave its search, and `job` is the
number of a job within that search.
"""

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
    Resources,
    SamplingPlan,
    TimingMode,
    Versions,
)

VERSION = 12
TAG_FIELD = "type"
HEARTBEAT_SECONDS = 0.25


class Message(Struct, frozen=True, forbid_unknown_fields=True, tag_field=TAG_FIELD):
    """Message is the base of all messages. The wire knows each by its tag, whatever its class is called."""


# Messages that any connection may carry.


class Chunk(Message, frozen=True, tag="Chunk"):
    """Either end sends a piece of a large blob, ahead of the message that names it. The bytes are in a second frame."""

    name: str  # the blob's name
    last: bool


class ForgetBlobs(Message, frozen=True, tag="ForgetBlobs"):
    """Either end tells the other to drop the blobs that it has received. They are sent again if they are needed."""


class Refusal(Message, frozen=True, tag="Refusal"):
    """The coordinator refuses a peer or one of its messages, and reads nothing more from that connection."""

    reason: str


# Messages from a client to the coordinator.


class ReserveRoom(Message, frozen=True, tag="ReserveRoom"):
    """A daemon's client asks for room for a search, and sends nothing more until it gets `RoomReserved`."""

    search: str
    problem: Problem
    client: str  # as in its Environment
    sweep: str  # as in OpenSearch
    size: int  # the bytes of its OpenSearch and of the jobs that it has made
    inputs: int  # the bytes that it expects to send besides, such as regions that CUDA IPC cannot reach
    replaces: str = ""  # the search's id on a connection that has broken, which the coordinator may not know yet


class OpenSearch(Message, frozen=True, tag="OpenSearch"):
    """A client begins a search, and sends all that its jobs have in common."""

    search: str
    problem: Problem
    stored: bool  # if False, nothing is read from the store or written to it
    since: float  # results that were stored before this time are ignored
    resumes: float | None  # when the search first began, if that was under a coordinator that has died
    published: tuple[str, ...]  # the trials whose winner's folder the client has
    devices: tuple[Device, ...]  # those that a private pool is to use; a daemon uses all of the problem's model
    environment: Environment
    program: Blob  # a pickled WorkloadPayload
    regions: tuple[Region, ...]
    timeout: float  # seconds
    compile_timeout: float  # seconds
    wants_artifacts: bool  # SearchDone is to carry the winner's artifacts
    checking: Checking | None  # None if outputs are not checked
    timing: TimingMode
    versions: Versions
    pool: PoolKind = PoolKind.PRIVATE
    known: Blob | None = None  # for a daemon, the results in the client's own store, as journal lines
    steered: bool = False  # the client adds jobs as results come in, and is sent WorkerCount and Straggling
    sweep: str = ""  # searches with the same sweep id share their artifacts
    wants_timeline: bool = False
    audit_launches: int = 0  # under TimingMode.AUDIT, how often each job is launched and compared
    skips_spills: bool = False  # jobs that would spill too heavily to win may be left out


class AddJobs(Message, frozen=True, tag="AddJobs"):
    """A client adds jobs to its search. They are numbered from 0, in the order in which they are added."""

    search: str
    jobs: tuple[Job, ...]


class FinishSearch(Message, frozen=True, tag="FinishSearch"):
    """A client says that it will add no more jobs, so that the search can name a winner."""

    search: str
    drop_pending: bool = False  # jobs that are still waiting for their first launch are dropped, and get no outcome


class RegionContents(Message, frozen=True, tag="RegionContents"):
    """A client answers `ContentsWanted` with the bytes of each of its search's regions."""

    search: str
    contents: tuple[Blob, ...]


class Goodbye(Message, frozen=True, tag="Goodbye"):
    """A client leaves, which cancels its unfinished searches."""


class AskStatus(Message, frozen=True, tag="AskStatus"):
    """A client asks for a `StatusReport`."""


class CancelSearch(Message, frozen=True, tag="CancelSearch"):
    """An operator asks the coordinator to end any client's search. The answer is `CancelAnswer`."""

    search: str


class Forget(Message, frozen=True, tag="Forget"):
    """A client asks the coordinator to clear results from its store. The answer is `Forgotten`."""

    problems: tuple[Problem, ...]
    trial: str | None  # if given, only this trial's verdicts are cleared


# Messages from the coordinator to a client.


class StatusReport(Message, frozen=True, tag="StatusReport"):
    """The coordinator answers `AskStatus` with a snapshot of the pool."""

    status: PoolStatus
    hosts: tuple[str, ...]  # those of the nodes, as in `NodeJoined`; they are no part of what users are shown


class CancelAnswer(Message, frozen=True, tag="CancelAnswer"):
    """The coordinator answers `CancelSearch`."""

    was_open: bool


class RoomReserved(Message, frozen=True, tag="RoomReserved"):
    """The coordinator tells a client to send the search for which it has asked for room."""


class WaitsFor(str, enum.Enum):
    """A queued search waits for one of these. Each value is shown to the user."""

    ROOM = "room for its inputs"
    SAME_KEY = "another client's search of the same key"
    DEVICE = "a device"
    CORE = "a core to compile on"


class Queued(Message, frozen=True, tag="Queued"):
    """The coordinator tells a daemon's client that its search waits for others, and again when its place changes."""

    search: str
    ahead: int  # how many searches it is behind; 0 once it waits no longer
    waits_for: WaitsFor


class Forgotten(Message, frozen=True, tag="Forgotten"):
    """The coordinator confirms that it has carried out a `Forget`."""


class StoreUpdates(Message, frozen=True, tag="StoreUpdates"):
    """A daemon's coordinator sends a client the changes to make in the client's own store, as journal lines."""

    search: str
    lines: Blob


class TrialDone(Message, frozen=True, tag="TrialDone"):
    """The coordinator tells a client the outcome of a job, and sends it again whenever the race learns more."""

    search: str
    job: int
    outcome: Outcome
    compile_seconds: float = 0
    stored: bool = False  # the outcome comes from the store, and the job has not run in this search


class Straggling(Message, frozen=True, tag="Straggling"):
    """The coordinator tells the client of a steered search that a job's compile is far slower than the others."""

    search: str
    job: int


class WorkerCount(Message, frozen=True, tag="WorkerCount"):
    """The coordinator tells the client of a steered search how many workers the search can have at once.

    Both compile workers and device workers count. The message is sent again whenever the number changes.
    """

    search: str
    workers: int


class Timeline(Message, frozen=True, tag="Timeline"):
    """The coordinator tells a client what workers have done for its search since the last such message."""

    search: str
    activities: tuple[Activity, ...]


class ContentsWanted(Message, frozen=True, tag="ContentsWanted"):
    """A worker answers `Load` that CUDA IPC cannot reach the regions, and the coordinator asks the client for them."""

    search: str


class Notice(Message, frozen=True, tag="Notice"):
    """The coordinator sends a client a warning or an error to show to the user."""

    text: str
    is_error: bool = False
    output: str = ""  # the output that the text is about, which the user may want to ignore
    once: bool = False  # the text is about the kernel, so it is not repeated for each of the kernel's keys


class SearchDone(Message, frozen=True, tag="SearchDone"):
    """The coordinator tells a client that its search has ended, and which job has won, if any."""

    search: str
    winner: int | None
    cache_hit: bool
    artifacts: dict[str, Blob] | None  # None if they are not wanted, or if the client's folder is up to date
    unverified_reason: str  # why the checks could not verify the winner; empty if they did
    reference_us: float | None  # the time of the check's reference, if it was timed


class SearchFailed(Message, frozen=True, tag="SearchFailed"):
    """The coordinator tells a client that its search cannot go on, through no fault of any config."""

    search: str
    reason: str
    # Loading the inputs or running the check has failed, other than for lack of memory. Both may run the user's code.
    in_users_code: bool = False


class SearchCancelled(Message, frozen=True, tag="SearchCancelled"):
    """The coordinator tells a client that an operator has ended its search."""

    search: str
    by: str  # who that was


class StartOver(Message, frozen=True, tag="StartOver"):
    """The coordinator ends a search that has outgrown its room. The client is to ask for more, on a new connection."""

    search: str
    size: int  # the bytes that it is known to need


Ending = SearchDone | SearchFailed | SearchCancelled | StartOver


# Messages between a node and the coordinator.


class NodeJoined(Message, frozen=True, tag="NodeJoined"):
    """A node offers its devices and cores to the coordinator. The answer is `Welcome`."""

    devices: tuple[Device, ...]
    cores: int
    versions: Versions
    name: str  # a node takes a new name for each connection
    host: str = ""  # processes that see the same files have the same id


class Welcome(Message, frozen=True, tag="Welcome"):
    """The coordinator accepts a node."""


class Heartbeat(Message, frozen=True, tag="Heartbeat"):
    """A node tells the coordinator that it is alive, every `HEARTBEAT_SECONDS`."""


class AskPackages(Message, frozen=True, tag="AskPackages"):
    """The coordinator asks a node for its versions of the packages that a search needs, by their import names."""

    packages: tuple[str, ...]


class PackageVersions(Message, frozen=True, tag="PackageVersions"):
    """A node answers `AskPackages`."""

    versions: dict[str, str | None]  # None for a package that it lacks


class NodeLeaving(Message, frozen=True, tag="NodeLeaving"):
    """A node asks for no more work. The coordinator dismisses it once its workers have finished their orders."""


class Dismissed(Message, frozen=True, tag="Dismissed"):
    """The coordinator tells a node that it has forgotten the node and its workers. The node may join again."""

    reason: str


class StartWorker(Message, frozen=True, tag="StartWorker"):
    """The coordinator tells a node to start a worker.

    A worker's name is never used twice, so a late message from a stopped worker cannot be taken for its successor's.
    """

    worker: str
    device: Device | None  # None for a compile worker


class StopWorker(Message, frozen=True, tag="StopWorker"):
    """The coordinator tells a node to kill a worker."""

    worker: str


class WorkerExited(Message, frozen=True, tag="WorkerExited"):
    """A node reports that a worker has ended, once the worker and all processes that it started have been reaped."""

    worker: str
    returncode: int  # minus the signal's number, if a signal ended it
    output: str  # the end of what it printed during its last order
    runs: int = 0  # how many Run orders it had begun
    edge: str = ""  # the edge that had guard pages, if the worker ended during such a launch


# Messages from the coordinator to a worker.


class Build(Message, frozen=True, tag="Build"):
    """The coordinator orders a compile worker to run one compile. The answer is `Built`, `Postponed` or `Failed`."""

    environment: Environment
    compile: Compile
    wants_pressure: bool = False  # the worker is to send `Lowered`, if it can
    may_postpone: bool = False


class Load(Message, frozen=True, tag="Load"):
    """The coordinator orders a device worker to load a search's code and inputs.

    The answer is `Ready`, `ContentsWanted` or `Failed`.
    """

    search: str
    environment: Environment
    program: Blob  # a pickled WorkloadPayload
    regions: tuple[Region, ...]
    contents: tuple[Blob, ...] | None  # the bytes of each region, once they have been asked for
    times_reference: bool  # the worker is to time the check's reference


@dataclass(frozen=True)
class Task:
    """A Task is one job within a `Run`, with the artifacts that the worker needs for it, by id."""

    job: int
    entry: Blob  # a pickled Runnable
    artifacts: dict[str, Blob]


class Run(Message, frozen=True, tag="Run"):
    """The coordinator orders a device worker to check and time some jobs of a search that it has loaded.

    The answer is `Timed`, `CompileWanted` or `Failed`.
    """

    search: str
    tasks: tuple[Task, ...]
    sampling: SamplingPlan


class Release(Message, frozen=True, tag="Release"):
    """The coordinator tells a device worker to free all that it holds for a search. There is no answer."""

    search: str


# Messages from a worker to the coordinator.


class Ready(Message, frozen=True, tag="Ready"):
    """A worker reports that it has started, or that it has carried out a `Load`."""

    memory_short: bool = False  # its device has too little free memory for a standby worker
    reference_us: float | None = None  # the time of the check's reference, if the Load asked for it


class Phase(str, enum.Enum):
    """A phase says what a worker is doing within an order, and so which deadline applies."""

    SETUP = "setup"  # imports and loading, which say nothing about the config
    WAITING = "waiting"  # the worker waits for a lock that another pool or worker holds
    RUNNING = "running"  # the config is being compiled or launched


class Progress(Message, frozen=True, tag="Progress"):
    """A worker reports that it has entered a phase, which restarts its clock with that phase's deadline."""

    phase: Phase


class RestartRequested(Message, frozen=True, tag="RestartRequested"):
    """A worker asks to be replaced once it is idle. This message is not the answer to an order."""


class Lowered(Message, frozen=True, tag="Lowered"):
    """A compile worker reports what it has found in a Triton kernel's TTGIR. This is not the answer to its order."""

    pressure: int  # an estimate of the registers that each thread needs


class Postponed(Message, frozen=True, tag="Postponed"):
    """A compile worker answers `Build` that other compiles should go first, since this one may never be needed in full.

    The kernel would spill heavily, or another worker is lowering the same TTGIR.
    """


class Built(Message, frozen=True, tag="Built"):
    """A compile worker answers `Build` with the artifact."""

    artifact: Blob
    resources: Resources | None = None  # those of a Triton kernel


class Timed(Message, frozen=True, tag="Timed"):
    """A device worker answers `Run` with the samples and the output checks of each task."""

    samples: tuple[tuple[float, ...], ...]  # microseconds, per task
    output_checks: tuple[OutputChecks, ...]
    launched: tuple[tuple[str, ...], ...] = ()  # per task, the artifacts of its Triton kernels
    untested_edges: dict[str, str] = field(default_factory=dict)  # for each edge without guard pages, the reason
    warnings: tuple[str, ...] = ()
    wants_peers: bool = False  # a probe for skipped stores has had one job, and cannot decide without others


class CompileWanted(Message, frozen=True, tag="CompileWanted"):
    """A device worker answers `Run` that a job has launched a kernel that must be compiled first."""

    job: int
    compile: Compile
    launched: tuple[str, ...] = ()  # the artifacts of the kernels that the job launched before this one


class Failed(Message, frozen=True, tag="Failed"):
    """A worker answers that its order has failed. The worker itself is healthy."""

    outcome: Outcome
    job: int | None = None
    ends_search: bool = False  # the check itself has failed, so no job can be judged


class Fatal(Message, frozen=True, tag="Fatal"):
    """A worker reports, in place of any answer, that it cannot go on. It then waits to be stopped.

    If it exited instead, the node's `WorkerExited` could overtake this message.
    """

    outcome: Outcome  # its status is `error` if the cause lies outside the config
    job: int | None = None
