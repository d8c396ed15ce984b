"""This module tracks the nodes and workers with their work and deadlines, and decides when workers start and stop.

The node handles the processes. The policy is here, so that it can be tested without any.
"""

import enum
import itertools
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tunepool.coordinator.blame import WorkerFailure, diagnose_exit, diagnose_lost_node, diagnose_stall
from tunepool.coordinator.effects import Disconnect, Effect, Log, Send
from tunepool.coordinator.packages import Requirements
from tunepool.coordinator.race import Batch
from tunepool.coordinator.search import ActiveSearch
from tunepool.protocol.messages import (
    HEARTBEAT_SECONDS,
    Build,
    Built,
    Dismissed,
    Fatal,
    Load,
    NodeJoined,
    Phase,
    Run,
    StartWorker,
    StopWorker,
    Welcome,
    WorkerExited,
)
from tunepool.protocol.types import Device, Environment, Outcome

# This is the timeout for starting, importing and loading, none of which is a config's doing.
SETUP_SECONDS = 600.0
_START_ATTEMPTS = 3
# These are the capacities of a device's group: one active worker, and its standbys.
_WITH_ONE_STANDBY = 2
_WITH_TWO_STANDBYS = 3


def worker_key(environment: Environment, builder: str = "") -> str:
    """Return the key that work must have in common in order to reuse a worker.

    Triton caches its settings in a process, and Python its modules. So a worker that has run under one key is replaced
    rather than given work of another.
    """
    return repr((environment.client, sorted(environment.settings.items()), builder))


@dataclass(eq=False)
class Node:
    """A Node is the process on one host that starts, kills and reaps workers for the coordinator."""

    peer: str
    name: str
    heard_at: float  # the time of its last heartbeat
    host: str = ""  # as in `NodeJoined`
    groups: list["WorkerGroup"] = field(default_factory=list)
    leaving: bool = False

    @property
    def workers(self) -> list["Worker"]:
        return [worker for group in self.groups for worker in group.workers]

    @property
    def clients(self) -> set[str]:
        """Return the clients whose work the node's workers hold right now."""
        return {worker.client for worker in self.workers if worker.client is not None and worker.work is not None}

    def postpone_deadlines(self, seconds: float) -> None:
        for worker in self.workers:
            if worker.deadline is not None:
                worker.deadline += seconds


@dataclass(eq=False)
class WorkerGroup:
    """A WorkerGroup holds the workers of one device, or the compile workers of one node."""

    node: Node
    name: str
    device: Device | None  # None for compile workers
    capacity: int
    workers: list["Worker"] = field(default_factory=list)  # oldest first
    failed_starts: int = 0  # in a row; workers that were started together count once
    start_error: str = ""  # why the last of those failed
    memory_short: bool = False  # the device has no room for a standby
    restarts: int = 0
    needed_at: float = 0  # when an open search last had use for it

    @property
    def out_of_service(self) -> bool:
        return self.failed_starts >= _START_ATTEMPTS and not self.workers

    @property
    def usable_capacity(self) -> int:
        """Return how many workers the group can have, which is no more than it has once they fail to start."""
        return self.capacity if self.failed_starts < _START_ATTEMPTS else len(self.workers)


# The nodes on which one piece of work has failed, and how, in the order of the failures.
NodeFailures = dict[Node, Outcome]


@dataclass(eq=False)
class CompileWork:
    """A CompileWork is one compile, from when it is first wanted until no search has use for its result."""

    order: Build
    timeout: float
    worker_key: str
    depth: int  # how many kernels its job had launched before it needed this one
    requirements: Requirements  # those of the first search that wants it
    wanted_by: list[ActiveSearch] = field(default_factory=list)
    result: Built | Outcome | None = None
    workers_lost: int = 0
    failures: NodeFailures = field(default_factory=dict)
    seconds: float = 0  # how long its last attempt took
    sweep: str = ""  # the result is kept while this sweep has a search open
    pressure: int | None = None  # the kernel's register pressure, once a worker has reported it
    was_postponed: bool = False  # a worker has left it for later, which happens only once


@dataclass(frozen=True)
class LoadWork:
    """A LoadWork is the loading of a search's inputs into a device worker."""

    search: ActiveSearch
    # This counts the searches with inputs in the worker when it was ordered. Some may be released before the reply.
    loaded_searches: int
    has_contents: bool  # the inputs' bytes were sent along


@dataclass(frozen=True)
class RunWork:
    """A RunWork is the running of one batch on a device worker."""

    search: ActiveSearch
    loaded_searches: int  # as in LoadWork
    batch: Batch
    failures: NodeFailures = field(default_factory=dict)  # the batch's earlier failures on other nodes


DeviceWork = LoadWork | RunWork
Work = CompileWork | LoadWork | RunWork


class WorkerState(enum.Enum):
    """A worker is in one of these states from when it is started until its node reports its exit."""

    STARTING = "starting"
    STANDBY = "standby"  # it is ready, and takes over a device once the older workers there have been reaped
    IDLE = "idle"
    COMPILING = "compiling"
    LOADING = "loading"
    RUNNING = "running"
    STOPPING = "stopping"  # its node has been told to kill it, and its messages are ignored
    ABORTING = "aborting"  # the same, for a worker that never became ready


_TRANSITIONS = {
    WorkerState.STARTING: (WorkerState.IDLE, WorkerState.STANDBY, WorkerState.ABORTING),
    WorkerState.STANDBY: (WorkerState.IDLE, WorkerState.STOPPING),
    WorkerState.IDLE: (WorkerState.COMPILING, WorkerState.LOADING, WorkerState.RUNNING, WorkerState.STOPPING),
    WorkerState.COMPILING: (WorkerState.IDLE, WorkerState.STOPPING),
    WorkerState.LOADING: (WorkerState.IDLE, WorkerState.STOPPING),
    WorkerState.RUNNING: (WorkerState.IDLE, WorkerState.STOPPING),
    WorkerState.STOPPING: (),
    WorkerState.ABORTING: (),
}
_STATE_OF_WORK = {CompileWork: WorkerState.COMPILING, LoadWork: WorkerState.LOADING, RunWork: WorkerState.RUNNING}
_IDLE_STATES = (WorkerState.IDLE, WorkerState.STANDBY)
_STOPPING_STATES = (WorkerState.STOPPING, WorkerState.ABORTING)
_NEVER_READY_STATES = (WorkerState.STARTING, WorkerState.ABORTING)


class StopReason(enum.Enum):
    """A StopReason says why the coordinator has stopped a worker."""

    UNWANTED = enum.auto()  # nothing has gone wrong
    OVERDUE = enum.auto()  # it has missed its deadline
    FATAL = enum.auto()  # it cannot go on, and its `report` says why


@dataclass(eq=False)
class Worker:
    """A Worker is the coordinator's record of one worker process. Its name is never used again."""

    name: str
    group: WorkerGroup
    deadline: float | None
    failed_starts_before: int  # its group's count when it was started
    state: WorkerState = WorkerState.STARTING

    # These say whose code and inputs the process holds.
    key: str | None = None  # see `worker_key`
    client: str | None = None
    searches: set[str] = field(default_factory=set)  # the searches that have left something in it
    slice_ends: float | None = None  # until then, no other client takes a compile worker's core

    # These describe the order that it is carrying out.
    work: Work | None = None
    began_at: float = 0
    first_report_at: float | None = None  # unlike `began_at`, this leaves out the round trip to the worker
    timeout: float = SETUP_SECONDS  # for the compile, or for each launch
    phase: Phase = Phase.SETUP  # as it has last reported
    next_work: RunWork | None = None  # an order that was sent ahead, and that it begins as soon as it has replied
    sent_ahead: int = 0  # how many orders in a row were sent ahead
    runs: int = 0  # how many Run orders it has been sent in all

    # These say how it ends.
    restart_requested: bool = False  # it is replaced as soon as it is idle
    stop_reason: StopReason | None = None
    report: Fatal | None = None

    @property
    def is_idle(self) -> bool:
        return self.state in _IDLE_STATES

    @property
    def is_stopping(self) -> bool:
        return self.state in _STOPPING_STATES

    @property
    def became_ready(self) -> bool:
        """Return whether the worker has finished starting, whatever has happened to it since."""
        return self.state not in _NEVER_READY_STATES

    def enter(self, state: WorkerState) -> None:
        """Move to another state, along one of the allowed transitions."""
        assert state in _TRANSITIONS[self.state], f"a worker cannot go from {self.state} to {state}"
        self.state = state


@dataclass
class Counters:
    """Counters are the running totals that `tunepool status` shows. `protocol.status.Totals` describes each."""

    searches: Counter[str] = field(default_factory=Counter)
    trials: Counter[str] = field(default_factory=Counter)
    restarts: int = 0
    recycled: int = 0
    nodes_lost: int = 0
    refusals: int = 0


class WorkerRegistry:
    """A WorkerRegistry knows every node and worker. It starts and stops workers, and sends them their orders.

    A private pool's registry has no `heartbeat_timeout`, since its node sends no heartbeats.
    """

    def __init__(self, effects: list[Effect], heartbeat_timeout: float | None = None) -> None:
        self.now = 0.0
        self.nodes: dict[str, Node] = {}  # by peer
        self.devices: dict[str, WorkerGroup] = {}  # by name, while they take work
        self.compilers: list[WorkerGroup] = []  # while they take work
        self.workers: dict[str, Worker] = {}  # by name
        self.counters = Counters()
        self.is_daemon = heartbeat_timeout is not None
        self.paused_clients: set[str] = set()  # they get no worker for now
        self._effects = effects
        self._heartbeat_timeout = heartbeat_timeout
        prefix = f"worker-{uuid.uuid4().hex[:8]}"
        self._names = (f"{prefix}-{generation}" for generation in itertools.count())

    @property
    def groups(self) -> Iterator[WorkerGroup]:
        """Return all the groups that take work."""
        return itertools.chain(self.compilers, self.devices.values())

    def compilers_for(self, search: ActiveSearch) -> list[WorkerGroup]:
        """Return the groups of compile workers whose nodes have the packages that the search needs."""
        return [group for group in self.compilers if search.requirements.allow(group.node)]

    # Nodes

    def add_node(self, peer: str, joined: NodeJoined) -> None:
        """Welcome a node, with a group for its cores and one for each of its devices."""
        node = Node(peer, joined.name, heard_at=self.now, host=joined.host)
        self.nodes[peer] = node
        if joined.cores:
            group = WorkerGroup(node, node.name, device=None, capacity=joined.cores)
            self.compilers.append(group)
            node.groups.append(group)
        self.add_devices(node, joined.devices)
        self._effects.append(Send(peer, Welcome()))
        self._effects.append(Log(f"the node {node.name!a} has joined"))

    def add_devices(self, node: Node, devices: Iterable[Device]) -> None:
        """Give a node a group for each of these devices that it does not have yet."""
        for device in devices:
            name = f"{node.name}/{device.id}" if self.is_daemon else device.id
            if name not in self.devices:
                self.devices[name] = WorkerGroup(node, name, device, capacity=_WITH_ONE_STANDBY)
                node.groups.append(self.devices[name])

    def on_heartbeat(self, node: Node) -> None:
        """Note that the node is alive. The time for which its heartbeats were missing counts against no worker.

        If its link was down, a worker's own connection may stay silent for as long again, since TCP doubles its pause
        each time that it has resent in vain. So that time is given twice.
        """
        silence = self.now - node.heard_at
        if silence > 2 * HEARTBEAT_SECONDS:
            node.postpone_deadlines(2 * silence - 2 * HEARTBEAT_SECONDS)
        node.heard_at = self.now

    def note_pause(self, seconds: float, now: float) -> None:
        """Count against nobody the time for which the coordinator stood still, since the whole job may have."""
        for node in self.nodes.values():
            node.postpone_deadlines(seconds)
            node.heard_at = min(node.heard_at + seconds, now)

    def silent_nodes(self, read_up_to: float) -> list[Node]:
        """Return the nodes whose heartbeats had been missing for too long at that time."""
        if self._heartbeat_timeout is None:
            return []
        return [node for node in self.nodes.values() if node.heard_at + self._heartbeat_timeout < read_up_to]

    def drain_node(self, node: Node) -> None:
        """Give a node no more work, and stop those of its workers that have none."""
        node.leaving = True
        self.compilers = [group for group in self.compilers if group.node is not node]
        self.devices = {name: group for name, group in self.devices.items() if group.node is not node}
        for worker in node.workers:
            if worker.work is None:
                self.stop(worker)

    def remove_node(self, node: Node, reason: str) -> list[tuple[Worker, WorkerFailure]]:
        """Forget a node, and return the workers that it had. Nothing that they say counts from now on."""
        cause = f"the node {node.name} is lost: {reason}"
        single_client = len(node.clients) == 1
        lost = [(worker, diagnose_lost_node(cause, worker.report, single_client)) for worker in node.workers]
        for worker, _ in lost:
            self._remove(worker)
        self.drain_node(node)
        del self.nodes[node.peer]
        self._effects.append(Send(node.peer, Dismissed(reason)))
        self._effects.append(Log(f"the node {node.name!a} is gone: {reason}"))
        return lost

    # Starting workers

    def start(self, group: WorkerGroup) -> Worker | None:
        """Start one more worker and return it, unless the group is full or its workers cannot start."""
        if len(group.workers) >= group.usable_capacity:
            return None
        worker = Worker(next(self._names), group, self.now + SETUP_SECONDS, group.failed_starts)
        group.workers.append(worker)
        self.workers[worker.name] = worker
        self._effects.append(Send(group.node.peer, StartWorker(worker.name, group.device)))
        return worker

    def active_worker(self, group: WorkerGroup) -> Worker | None:
        """Start the workers that a device lacks, and return the one that takes its orders if that one is idle.

        Only the oldest worker takes orders, so a standby takes over once the one before it has been reaped.
        """
        if not group.workers and self.start(group) is None:
            return None
        active = group.workers[0]
        if group.memory_short:
            for standby in group.workers[1:]:
                self.stop(standby)
        elif active.became_ready or group.capacity == _WITH_TWO_STANDBYS:
            while len(group.workers) < group.usable_capacity:
                self.start(group)
        return active if active.is_idle else None

    def drop_spare(self, group: WorkerGroup) -> None:
        """Go back to one standby on a device that no search has use for, since each holds a context's memory."""
        if group.device is not None:
            group.capacity = _WITH_ONE_STANDBY
            for worker in group.workers[group.capacity :]:
                self.stop(worker)

    # Orders and replies

    def assign(self, worker: Worker, order: Build | Load | Run, work: Work, timeout: float = SETUP_SECONDS) -> None:
        """Send an order to an idle worker."""
        worker.timeout = timeout
        worker.sent_ahead = 0
        self._send(worker, order)
        self._begin(worker, work)

    def send_ahead(self, worker: Worker, order: Run, work: RunWork) -> None:
        """Send a busy worker its next order, which has the same timeout as its current one."""
        worker.next_work = work
        worker.sent_ahead += 1
        self._send(worker, order)

    def begin_next(self, worker: Worker) -> None:
        """Note that a worker which has just replied goes on to the order that was sent ahead, if there is one."""
        if worker.next_work is not None:
            self._begin(worker, worker.next_work)
            worker.next_work = None

    def on_progress(self, worker: Worker, phase: Phase) -> None:
        """Restart the worker's clock, with the timeout that belongs to the phase."""
        if worker.first_report_at is None:
            worker.first_report_at = self.now
        self._restart_clock(worker, phase)

    def _restart_clock(self, worker: Worker, phase: Phase) -> None:
        worker.phase = phase
        if phase is Phase.RUNNING:
            worker.deadline = self.now + worker.timeout
        elif phase is Phase.SETUP:
            worker.deadline = self.now + SETUP_SECONDS
        else:
            worker.deadline = None

    def on_reply(self, worker: Worker) -> Work | None:
        """Make a worker idle, and return the work that it has replied to. A worker that has just started had none."""
        group = worker.group
        if not worker.became_ready:
            group.failed_starts = 0
        is_standby = group.device is not None and worker is not group.workers[0]
        worker.enter(WorkerState.STANDBY if is_standby else WorkerState.IDLE)
        work = worker.work
        worker.work = None
        worker.deadline = None
        return work

    def _begin(self, worker: Worker, work: Work) -> None:
        worker.enter(_STATE_OF_WORK[type(work)])
        worker.work = work
        worker.began_at = self.now
        worker.first_report_at = None
        self._restart_clock(worker, Phase.SETUP)

    def _send(self, worker: Worker, order: Build | Load | Run) -> None:
        if isinstance(order, Run):
            worker.runs += 1
        self._effects.append(Send(worker.name, order))

    # Stopping workers

    def stop(self, worker: Worker, reason: StopReason = StopReason.UNWANTED) -> None:
        """Tell the node to kill a worker, unless it has been told already."""
        if worker.is_stopping:
            return
        worker.enter(WorkerState.STOPPING if worker.became_ready else WorkerState.ABORTING)
        worker.stop_reason = reason
        worker.deadline = None
        self._effects.append(Send(worker.group.node.peer, StopWorker(worker.name)))

    def stop_broken(self, worker: Worker, report: Fatal) -> None:
        """Stop a worker that cannot go on, and keep the reason for when it has been reaped."""
        worker.report = report
        self.stop(worker, StopReason.FATAL)

    def stop_if_finished(self, worker: Worker) -> None:
        """Stop an idle worker if it has asked to be replaced, or if its node is leaving."""
        if not worker.is_idle:
            return
        if worker.restart_requested:
            self.counters.recycled += 1
        if worker.restart_requested or worker.group.node.leaving:
            self.stop(worker)

    def stop_overdue(self, read_up_to: float) -> None:
        """Stop the workers that had missed their deadlines at that time.

        In a daemon, a worker is late only once its node has been heard from after the deadline.
        """
        for worker in self.workers.values():
            if worker.deadline is None or worker.deadline > read_up_to:
                continue
            if not self.is_daemon or worker.deadline <= worker.group.node.heard_at:
                self.stop(worker, StopReason.OVERDUE)

    def on_exit(self, worker: Worker, exited: WorkerExited) -> WorkerFailure:
        """Forget a worker that its node has reaped, and return what that means for `worker.work`."""
        group = worker.group
        self._remove(worker)
        failure = self._diagnose(worker, exited)
        if worker.became_ready:
            group.failed_starts = 0  # whatever kept a second worker from starting may be gone with this one
        if worker.stop_reason is StopReason.UNWANTED:
            return failure
        group.restarts += 1
        self.counters.restarts += 1
        if not worker.became_ready:
            # One kill of a fork server ends all the workers that it is starting, and must not use up every attempt.
            if worker.failed_starts_before >= group.failed_starts:
                group.failed_starts += 1
            group.start_error = failure.outcome.detail
        elif group.device is not None and not any(other.became_ready for other in group.workers):
            group.capacity = _WITH_TWO_STANDBYS  # faults come faster than one standby starts
        return failure

    def _diagnose(self, worker: Worker, exited: WorkerExited) -> WorkerFailure:
        """Work out why the worker ended, and make `worker.work` the order that it was carrying out then."""
        overdue = worker.stop_reason is StopReason.OVERDUE
        if worker.next_work is not None and worker.report is None and exited.runs == worker.runs:
            # It had gone on to its next order, and the news of its exit has overtaken its reply to the one before.
            assert isinstance(worker.work, RunWork)
            worker.work, worker.next_work = worker.next_work, worker.work
            overdue = False
        if overdue and worker.phase is not Phase.RUNNING:
            return diagnose_stall(exited, SETUP_SECONDS)
        missed_timeout = worker.timeout if overdue else None
        return diagnose_exit(exited, worker.report, missed_timeout, compiling=worker.group.device is None)

    def _remove(self, worker: Worker) -> None:
        del self.workers[worker.name]
        others = worker.group.workers
        others.remove(worker)
        if others and others[0].state is WorkerState.STANDBY:
            others[0].enter(WorkerState.IDLE)
        self._effects.append(Disconnect(worker.name))
