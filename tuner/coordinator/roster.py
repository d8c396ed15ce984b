"""The nodes and workers that exist, their deadlines, and the policy for starting and replacing them."""

import itertools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from tunepool.coordinator import blame
from tunepool.coordinator.effects import Effect, HangUp, Log, Send
from tunepool.coordinator.tally import Tally
from tunepool.protocol.messages import (
    HEARTBEAT_SECONDS,
    Dismissed,
    Fatal,
    Message,
    NodeJoined,
    Phase,
    Run,
    StartWorker,
    StopWorker,
    Welcome,
    WorkerExited,
)
from tunepool.protocol.types import Device, Environment

# For starting, importing and loading, which are no config's doing.
SETUP_SECONDS = 600.0
_START_ATTEMPTS = 3
_WITH_A_STANDBY, _WITH_TWO = 2, 3


def binding(environment: Environment, use: str = "") -> str:
    """A worker that has run under one binding is replaced rather than given another."""
    return repr((environment.client, sorted(environment.settings.items()), use))


@dataclass(eq=False)
class Node:
    peer: str
    name: str
    heard_at: float
    crews: list["Crew"] = field(default_factory=list)
    leaving: bool = False

    @property
    def workers(self) -> list["Worker"]:
        return [worker for crew in self.crews for worker in crew.workers]

    @property
    def clients(self) -> set[str]:
        """Those that it is working for."""
        return {worker.client for worker in self.workers if worker.client is not None and worker.work is not None}

    def postpone_deadlines(self, seconds: float) -> None:
        for worker in self.workers:
            if worker.deadline is not None:
                worker.deadline += seconds


@dataclass(eq=False)
class Crew:
    """The workers of one device, or the compile workers of one node."""

    node: Node
    name: str
    device: Device | None
    capacity: int
    workers: list["Worker"] = field(default_factory=list)
    failed_starts: int = 0
    complaint: str = ""
    memory_short: bool = False
    restarts: int = 0
    wanted_at: float = 0  # when an open search last had use for it

    @property
    def out_of_service(self) -> bool:
        return self.failed_starts >= _START_ATTEMPTS and not self.workers

    @property
    def room(self) -> int:
        """How many workers it has, or can come to have."""
        return self.capacity if self.failed_starts < _START_ATTEMPTS else len(self.workers)


@dataclass(eq=False)
class Worker:
    name: str
    crew: Crew
    deadline: float | None
    ready: bool = False
    stopping: bool = False
    binding: str | None = None
    searches: set[str] = field(default_factory=set)  # those that have left something in it
    work: object = None  # what its order in flight is about
    next_work: object = None  # and the one that it has been sent ahead
    runs: int = 0  # how many Run orders it has been sent
    sent_ahead: int = 0  # orders, since it was last idle
    allowance: float = SETUP_SECONDS  # for each of that order's launches, or its compile
    phase: Phase = Phase.SETUP
    report: Fatal | None = None
    overdue: bool = False
    bloated: bool = False
    client: str | None = None
    given_at: float = 0
    slice_ends: float | None = None  # of a compile worker: until then, no other client takes its core

    @property
    def idle(self) -> bool:
        return self.ready and not self.stopping and self.work is None


class Roster:
    def __init__(self, effects: list[Effect], heartbeat_timeout: float | None = None) -> None:
        """Without a timeout it is a private pool's, whose node sends no heartbeats."""
        self.now = 0.0
        self.nodes: dict[str, Node] = {}  # by peer
        self.devices: dict[str, Crew] = {}  # by name, while they take work
        self.compilers: list[Crew] = []
        self.workers: dict[str, Worker] = {}
        self.tally = Tally()
        self.shared = heartbeat_timeout is not None
        self.paused: set[str] = set()  # clients that get no worker for now
        self._effects = effects
        self._heartbeat_timeout = heartbeat_timeout
        prefix = f"worker-{uuid.uuid4().hex[:8]}"
        self._names = (f"{prefix}-{generation}" for generation in itertools.count())

    @property
    def crews(self) -> Iterator[Crew]:
        return itertools.chain(self.compilers, self.devices.values())

    def join(self, peer: str, joined: NodeJoined) -> None:
        node = self.nodes[peer] = Node(peer, joined.name, self.now)
        if joined.cores:
            self.compilers.append(Crew(node, node.name, None, joined.cores))
            node.crews.append(self.compilers[-1])
        for device in joined.devices:
            name = f"{node.name}/{device.id}" if self.shared else device.id
            self.devices[name] = Crew(node, name, device, _WITH_A_STANDBY)
            node.crews.append(self.devices[name])
        self._effects += Send(peer, Welcome()), Log(f"the node {node.name!a} has joined")

    def hear(self, node: Node) -> None:
        """Its workers' clocks have stood still for as long as it has been missed."""
        if (lapse := self.now - node.heard_at - 2 * HEARTBEAT_SECONDS) > 0:
            node.postpone_deadlines(lapse)
        node.heard_at = self.now

    def note_pause(self, seconds: float, now: float) -> None:
        """Count against nobody the time for which the coordinator stood still, since the whole job may have."""
        for node in self.nodes.values():
            node.postpone_deadlines(seconds)
            node.heard_at = min(node.heard_at + seconds, now)

    def silent_nodes(self, read_up_to: float) -> list[Node]:
        timeout = self._heartbeat_timeout
        return [] if timeout is None else [node for node in self.nodes.values() if node.heard_at + timeout < read_up_to]

    def retire(self, node: Node) -> None:
        """It gets no more work."""
        node.leaving = True
        self.compilers = [crew for crew in self.compilers if crew.node is not node]
        self.devices = {name: crew for name, crew in self.devices.items() if crew.node is not node}
        for worker in node.workers:
            if worker.work is None:
                self.stop(worker)

    def dismiss(self, node: Node, reason: str) -> list[tuple[Worker, blame.Death]]:
        """Forget it, and return the workers that it had. Nothing that they say counts from now on."""
        cause, alone = f"the node {node.name} is lost: {reason}", len(node.clients) == 1
        deaths = [(worker, blame.with_its_node(cause, worker.report, alone)) for worker in node.workers]
        for worker, _ in deaths:
            self._remove(worker)
        self.retire(node)
        del self.nodes[node.peer]
        self._effects += Send(node.peer, Dismissed(reason)), Log(f"the node {node.name!a} is gone: {reason}")
        return deaths

    def hire(self, crew: Crew) -> bool:
        """Start one more worker, unless the crew is full or its workers cannot start."""
        if len(crew.workers) >= crew.capacity or crew.failed_starts >= _START_ATTEMPTS:
            return False
        worker = Worker(next(self._names), crew, self.now + SETUP_SECONDS)
        crew.workers.append(worker)
        self.workers[worker.name] = worker
        self._effects.append(Send(crew.node.peer, StartWorker(worker.name, crew.device)))
        return True

    def on_duty(self, crew: Crew) -> Worker | None:
        """Staff a device, and return its worker if that is idle.

        Only the oldest worker takes orders, so a standby takes over once the one before it has been reaped.
        """
        if not crew.workers:
            self.hire(crew)
        while crew.workers and (crew.workers[0].ready or crew.capacity == _WITH_TWO) and not crew.memory_short:
            if not self.hire(crew):
                break
        if crew.memory_short:
            for standby in crew.workers[1:]:
                self.stop(standby)
        return crew.workers[0] if crew.workers and crew.workers[0].idle else None

    def give(self, worker: Worker, order: Message, work: object, allowance: float = SETUP_SECONDS) -> None:
        worker.allowance, worker.sent_ahead = allowance, 0
        self._send(worker, order)
        self.begin(worker, work)

    def send_ahead(self, worker: Worker, order: Run, work: object) -> None:
        """An order with the same allowance, which the worker begins as soon as it has answered."""
        worker.next_work = work
        worker.sent_ahead += 1
        self._send(worker, order)

    def begin(self, worker: Worker, work: object) -> None:
        worker.work, worker.given_at = work, self.now
        self.progress(worker, Phase.SETUP)

    def _send(self, worker: Worker, order: Message) -> None:
        worker.runs += isinstance(order, Run)
        self._effects.append(Send(worker.name, order))

    def rest(self, crew: Crew) -> None:
        """No search has use for it, so one standby is enough."""
        if crew.device is not None:
            crew.capacity = _WITH_A_STANDBY
            for worker in crew.workers[crew.capacity :]:
                self.stop(worker)

    def progress(self, worker: Worker, phase: Phase) -> None:
        seconds = {Phase.SETUP: SETUP_SECONDS, Phase.RUNNING: worker.allowance}.get(phase)
        worker.phase, worker.deadline = phase, None if seconds is None else self.now + seconds

    def answered(self, worker: Worker) -> object:
        """Return the work that the answer is about; None if it is the worker's greeting."""
        if not worker.ready:
            worker.ready, worker.crew.failed_starts = True, 0
        work, worker.work, worker.deadline = worker.work, None, None
        return work

    def stop_if_spent(self, worker: Worker) -> None:
        if worker.idle and (worker.bloated or worker.crew.node.leaving):
            self.tally.recycled += worker.bloated
            self.stop(worker)

    def stop(self, worker: Worker) -> None:
        if not worker.stopping:
            worker.stopping, worker.deadline = True, None
            self._effects.append(Send(worker.crew.node.peer, StopWorker(worker.name)))

    def stop_overdue(self, read_up_to: float) -> None:
        """In a daemon, a worker is late only once its node has been heard from since."""
        for worker in self.workers.values():
            if worker.deadline is None or worker.deadline > read_up_to:
                continue
            if not self.shared or worker.deadline <= worker.crew.node.heard_at:
                worker.overdue = True
                self.stop(worker)

    def bury(self, worker: Worker, exited: WorkerExited) -> blame.Death:
        crew = worker.crew
        self._remove(worker)
        unbidden = worker.overdue or worker.report is not None or not worker.stopping
        crew.restarts += unbidden
        self.tally.restarts += unbidden
        if unbidden and worker.ready and crew.device is not None and not any(each.ready for each in crew.workers):
            crew.capacity = _WITH_TWO  # faults come faster than one standby starts
        if worker.next_work is not None and worker.report is None and exited.runs == worker.runs:
            # It had gone on to its next order, and its death has overtaken its answer to the one before.
            worker.work, worker.next_work, worker.overdue = worker.next_work, worker.work, False
        if worker.overdue and worker.phase is not Phase.RUNNING:
            death = blame.stalled(exited, SETUP_SECONDS)
        else:
            missed = worker.allowance if worker.overdue else None
            death = blame.explain(exited, worker.report, missed, compiling=crew.device is None)
        if worker.ready:
            crew.failed_starts = 0  # whatever kept a second worker from starting may be gone with this one
        elif unbidden:
            crew.failed_starts += 1
            crew.complaint = death.outcome.detail
        return death

    def _remove(self, worker: Worker) -> None:
        del self.workers[worker.name]
        worker.crew.workers.remove(worker)
        self._effects.append(HangUp(worker.name))
