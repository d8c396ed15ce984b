"""The workers that exist, their deadlines, and the policy for starting and replacing them."""

import itertools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from tunepool.coordinator import blame
from tunepool.coordinator.effects import Effect, HangUp, Send
from tunepool.protocol.jobs import Device, Environment
from tunepool.protocol.messages import (
    Broken,
    Message,
    NodeJoined,
    Phase,
    StartWorker,
    StopWorker,
    WorkerExited,
)

# For starting, importing and loading, which are no config's doing.
SETUP_SECONDS = 600.0
_START_ATTEMPTS = 3


def binding(environment: Environment, use: str = "") -> str:
    """A worker that has run under one binding is replaced rather than given another."""
    return repr((environment.client, sorted(environment.settings.items()), use))


@dataclass(eq=False)
class Crew:
    """The workers of one device, or the compile workers of one node."""

    node: str
    device: Device | None
    capacity: int
    workers: list["Worker"] = field(default_factory=list)
    failed_starts: int = 0
    complaint: str = ""
    memory_short: bool = False

    @property
    def out_of_service(self) -> bool:
        return self.failed_starts >= _START_ATTEMPTS and not self.workers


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
    allowance: float = SETUP_SECONDS  # for each of that order's launches, or its compile
    phase: Phase = Phase.SETUP
    report: Broken | None = None
    overdue: bool = False

    @property
    def idle(self) -> bool:
        return self.ready and not self.stopping and self.work is None


class Roster:
    def __init__(self, effects: list[Effect]) -> None:
        self.now = 0.0
        self.devices: dict[str, Crew] = {}
        self.compilers: list[Crew] = []
        self.workers: dict[str, Worker] = {}
        self._effects = effects
        prefix = f"worker-{uuid.uuid4().hex[:8]}"
        self._names = (f"{prefix}-{generation}" for generation in itertools.count())

    @property
    def crews(self) -> Iterator[Crew]:
        return itertools.chain(self.compilers, self.devices.values())

    def join(self, node: str, joined: NodeJoined) -> None:
        self.compilers.append(Crew(node, None, joined.cores))
        self.devices |= {device.id: Crew(node, device, capacity=2) for device in joined.devices}

    def hire(self, crew: Crew) -> bool:
        """Start one more worker, unless the crew is full or its workers cannot start."""
        if len(crew.workers) >= crew.capacity or crew.failed_starts >= _START_ATTEMPTS:
            return False
        worker = Worker(next(self._names), crew, self.now + SETUP_SECONDS)
        crew.workers.append(worker)
        self.workers[worker.name] = worker
        self._effects.append(Send(crew.node, StartWorker(worker.name, crew.device)))
        return True

    def on_duty(self, crew: Crew) -> Worker | None:
        """Staff a device, and return its worker if that is idle.

        Only the oldest worker takes orders, so a standby takes over once the one before it has been reaped.
        """
        if not crew.workers or (crew.workers[0].ready and not crew.memory_short):
            self.hire(crew)
        if crew.memory_short:
            for standby in crew.workers[1:]:
                self.stop(standby)
        return crew.workers[0] if crew.workers and crew.workers[0].idle else None

    def give(self, worker: Worker, order: Message, work: object, allowance: float = SETUP_SECONDS) -> None:
        worker.work, worker.allowance = work, allowance
        self.progress(worker, Phase.SETUP)
        self._effects.append(Send(worker.name, order))

    def progress(self, worker: Worker, phase: Phase) -> None:
        seconds = {Phase.SETUP: SETUP_SECONDS, Phase.RUNNING: worker.allowance}.get(phase)
        worker.phase, worker.deadline = phase, None if seconds is None else self.now + seconds

    def answered(self, worker: Worker) -> object:
        """Return the work that the answer is about; None if it is the worker's greeting."""
        if not worker.ready:
            worker.ready, worker.crew.failed_starts = True, 0
        work, worker.work, worker.deadline = worker.work, None, None
        return work

    def stop(self, worker: Worker) -> None:
        if not worker.stopping:
            worker.stopping, worker.deadline = True, None
            self._effects.append(Send(worker.crew.node, StopWorker(worker.name)))

    def stop_overdue(self) -> None:
        for worker in self.workers.values():
            if worker.deadline is not None and worker.deadline <= self.now:
                worker.overdue = True
                self.stop(worker)

    def bury(self, worker: Worker, exited: WorkerExited) -> blame.Death:
        crew = worker.crew
        del self.workers[worker.name]
        crew.workers.remove(worker)
        self._effects.append(HangUp(worker.name))
        if worker.overdue and worker.phase is not Phase.RUNNING:
            death = blame.stalled(exited, SETUP_SECONDS)
        else:
            missed = worker.allowance if worker.overdue else None
            death = blame.explain(exited, worker.report, missed, compiling=crew.device is None)
        if worker.ready:
            crew.failed_starts = 0  # whatever kept a second worker from starting may be gone with this one
        elif worker.overdue or not worker.stopping:
            crew.failed_starts += 1
            crew.complaint = death.outcome.detail
        return death
