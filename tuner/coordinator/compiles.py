"""The queue of compiles. Each is done once, however many of a client's jobs and searches want it.

Clients share none, so that one's imports cannot change another's binaries. Triton's own cache spares the work.
"""

import math
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass, field

from tunepool.coordinator.blame import ATTEMPTS, Death
from tunepool.coordinator.effects import Effect
from tunepool.coordinator.opinions import Failures, Lanes, Standing
from tunepool.coordinator.roster import Crew, Node, Roster, Worker, binding
from tunepool.coordinator.search import Search
from tunepool.coordinator.shares import SLICE_SECONDS
from tunepool.protocol.messages import Build
from tunepool.protocol.types import Blob, Compile, Outcome, Status


@dataclass(eq=False)
class CompileTask:
    order: Build
    timeout: float
    binding: str
    depth: int  # how many kernels its job had launched before it needed this one
    wanted_by: list[Search] = field(default_factory=list)
    result: Blob | Outcome | None = None
    workers_lost: int = 0
    failures: Failures = field(default_factory=dict)
    seconds: float = 0  # that its last try took
    sweep: str = ""  # while that has a search open, the result is kept


class Compiles:
    def __init__(self, roster: Roster, effects: list[Effect]) -> None:
        self._roster, self._effects = roster, effects
        self._tasks: dict[tuple[object, ...], CompileTask] = {}
        self._queues: dict[str, Lanes[CompileTask]] = {}  # by binding; the one served longest ago comes first
        self._clients: dict[str, str] = {}  # of the bindings
        self._standings: dict[Search, Standing] = {}
        self._deliveries: deque[tuple[Search, CompileTask]] = deque()

    @property
    def queued(self) -> int:
        return sum(map(len, self._queues.values()))

    def want(self, search: Search, wanted: Compile, depth: int) -> None:
        request = search.request
        # Triton's workers are kept apart from those of `build`, which may import anything.
        use = binding(request.environment, wanted.builder.value)
        # Triton's hash, which is in the id, misses some of the constants that the code reads.
        key = wanted.id, wanted.code.name, request.compile_timeout, use
        if key not in self._tasks:
            self._tasks[key] = CompileTask(Build(request.environment, wanted), request.compile_timeout, use, depth)
            self._enqueue(self._tasks[key])
        if search not in self._standings:
            self._standings[search] = Standing(search.client, self._effects)
        task = self._tasks[key]
        task.sweep = request.sweep or task.sweep
        if search not in task.wanted_by:
            task.wanted_by.append(search)
            if task.result is not None:
                self._deliveries.append((search, task))

    def on_answer(self, worker: Worker, task: CompileTask, result: Blob | Outcome) -> None:
        now, node, standing = self._roster.now, worker.crew.node, self._standings[task.wanted_by[0]]
        task.seconds = now - worker.given_at
        if worker.slice_ends is None:  # its first compile has paid for the client's imports
            worker.slice_ends = now + max(SLICE_SECONDS, task.seconds)
        if isinstance(result, Blob) or result.status is Status.TOO_LARGE:
            standing.note_success(node, task.failures)
            self._finish(task, result)
            return
        task.failures[node] = result
        if standing.is_settled(task.failures):
            self._fail(task)
        else:
            self._enqueue(task)

    def on_death(self, worker: Worker, task: CompileTask, death: Death) -> None:
        task.seconds = self._roster.now - worker.given_at
        task.workers_lost += death.counts
        if not death.from_outside:
            self._finish(task, death.outcome)
        elif task.workers_lost == ATTEMPTS:
            self._finish(task, death.given_up())
        elif task.wanted_by:
            self._enqueue(task, first=True)

    def deliver(self) -> None:
        nodes = {crew.node for crew in self._roster.compilers if not crew.out_of_service}
        for lanes in self._queues.values():
            for task in lanes.closed_to(nodes):
                self._fail(task)
        while self._deliveries:
            search, task = self._deliveries.popleft()
            if task.result is not None and search in task.wanted_by:
                search.on_compiled(task.order.compile.id, task.result, task.seconds)

    def withdraw(self, search: Search, open_sweeps: Container[str]) -> None:
        """Drop the tasks that only this search wanted, and stop those of them that are running."""
        self._standings.pop(search, None)
        for task in self._tasks.values():
            if search in task.wanted_by:
                task.wanted_by.remove(search)
        self._tasks = {
            key: task
            for key, task in self._tasks.items()
            if task.wanted_by or (task.result is not None and task.sweep in open_sweeps)
        }
        queued, self._queues, self._clients = self._queued_tasks(), {}, {}
        for task in queued:
            if task.wanted_by:
                self._enqueue(task)
        for worker in self._roster.workers.values():
            if isinstance(worker.work, CompileTask) and not worker.work.wanted_by:
                self._roster.stop(worker)

    def stranded(self) -> set[Search]:
        """The searches that wait for a compile when no compile worker can start."""
        crews = self._roster.compilers
        if crews and all(crew.out_of_service for crew in crews):
            return {search for task in self._queued_tasks() for search in task.wanted_by}
        return set()

    def dispatch(self) -> None:
        """A worker keeps its client for a slice of time. Then its core goes to whoever has the fewest."""
        if not (uses := self._uses()):
            return
        crews = self._roster.compilers
        contended = len(uses) > 1 and not any(len(crew.workers) < crew.room for crew in crews)
        for worker in [worker for crew in crews for worker in crew.workers if worker.idle]:
            yields = contended and worker.slice_ends is not None and worker.slice_ends <= self._roster.now
            if worker.binding in uses and self._queues[worker.binding].open_to(worker.crew.node) and not yields:
                self._give(worker, worker.binding)
        self._share_out(crews, self._uses())

    def _uses(self) -> list[str]:
        paused = self._roster.paused
        return [use for use, lanes in self._queues.items() if lanes.queues and self._clients[use] not in paused]

    def _share_out(self, crews: list[Crew], uses: list[str]) -> None:
        """The free cores, then those that are about to be, then those of idle workers."""
        workers = [worker for crew in crews for worker in crew.workers]
        held = Counter(worker.binding for worker in workers if not worker.idle and not worker.stopping)
        demand = {(use, lane): len(queue) for use in uses for lane, queue in self._queues[use].queues.items()}

        def claim(node: Node, among: list[str], own: str | None = None) -> str | None:
            for use in sorted(among, key=lambda use: (held[use], held[use] and use != own)):
                for lane in self._queues[use].open_to(node):
                    if demand[use, lane]:
                        demand[use, lane] -= 1
                        return use
            return None

        def share(node: Node, own: str | None = None) -> str | None:
            held[use := claim(node, uses, own)] += 1
            return use

        for worker in workers:
            if not worker.ready and not worker.stopping and worker.binding in uses:
                claim(worker.crew.node, [worker.binding])
        for worker in workers:
            if worker.idle and worker.client is None and (use := share(worker.crew.node)):
                self._give(worker, use)
        for crew in crews:
            while len(crew.workers) < crew.room and (use := share(crew.node)):
                self._roster.hire(crew)
                crew.workers[-1].binding = use
        for worker in sorted(workers, key=lambda worker: not worker.stopping):
            if (worker.stopping or worker.idle) and (use := share(worker.crew.node, worker.binding)) and worker.idle:
                self._give(worker, use) if use == worker.binding else self._roster.stop(worker)

    def _give(self, worker: Worker, use: str) -> None:
        self._queues[use] = self._queues.pop(use)
        task = self._queues[use].take(worker.crew.node)
        worker.binding, worker.client = use, task.order.environment.client
        worker.searches.update(search.request.search for search in task.wanted_by)
        self._roster.give(worker, task.order, task, task.timeout)

    def _enqueue(self, task: CompileTask, *, first: bool = False) -> None:
        if task.binding not in self._queues:  # a newcomer is served next
            self._queues = {task.binding: Lanes()} | self._queues
            self._clients[task.binding] = task.order.environment.client
        # Jobs that are begun are finished first, so that the devices have trials to run while the rest compile.
        self._queues[task.binding].add(task, task.failures, math.inf if first else task.depth)

    def _queued_tasks(self) -> list[CompileTask]:
        return [task for lanes in reversed(self._queues.values()) for task in lanes]

    def _fail(self, task: CompileTask) -> None:
        self._finish(task, self._standings[task.wanted_by[0]].verdict(task.failures, names_node=self._roster.shared))

    def _finish(self, task: CompileTask, result: Blob | Outcome) -> None:
        task.result = result
        self._deliveries += ((search, task) for search in task.wanted_by)
