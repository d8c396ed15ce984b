"""The queue of compiles. Each is done once, however many jobs and searches want it."""

from collections import deque
from dataclasses import dataclass, field

from tunepool.coordinator.blame import ATTEMPTS, Death
from tunepool.coordinator.roster import Roster, Worker, binding
from tunepool.coordinator.search import Search
from tunepool.protocol.jobs import Blob, Compile, Outcome
from tunepool.protocol.messages import Build


@dataclass(eq=False)
class CompileTask:
    order: Build
    timeout: float
    binding: str
    wanted_by: list[Search] = field(default_factory=list)
    result: Blob | Outcome | None = None
    workers_lost: int = 0


class Compiles:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._tasks: dict[tuple[object, ...], CompileTask] = {}
        self._queue: deque[CompileTask] = deque()
        self._deliveries: deque[tuple[Search, CompileTask]] = deque()

    def want(self, search: Search, wanted: Compile) -> None:
        request = search.request
        # Triton's hash, which is in the id, misses some of the constants that the code reads.
        key = wanted.id, wanted.code.name, request.compile_timeout, *sorted(request.environment.settings.items())
        if key not in self._tasks:
            # Triton's workers are kept apart from those of `build`, which may import anything.
            use = binding(request.environment, wanted.builder.value)
            self._tasks[key] = CompileTask(Build(request.environment, wanted), request.compile_timeout, use)
            self._queue.append(self._tasks[key])
        task = self._tasks[key]
        if search not in task.wanted_by:
            task.wanted_by.append(search)
            if task.result is not None:
                self._deliveries.append((search, task))

    def finish(self, task: CompileTask, result: Blob | Outcome) -> None:
        task.result = result
        self._deliveries += ((search, task) for search in task.wanted_by)

    def on_death(self, task: CompileTask, death: Death) -> None:
        task.workers_lost += 1
        if not death.from_outside:
            self.finish(task, death.outcome)
        elif task.workers_lost == ATTEMPTS:
            self.finish(task, death.given_up())
        elif task.wanted_by:
            self._queue.appendleft(task)

    def deliver(self) -> None:
        while self._deliveries:
            search, task = self._deliveries.popleft()
            if task.result is not None and search in task.wanted_by:
                search.on_compiled(task.order.compile.id, task.result)

    def withdraw(self, search: Search) -> None:
        """Drop the tasks that only this search wanted, and stop those of them that are running."""
        for task in self._tasks.values():
            if search in task.wanted_by:
                task.wanted_by.remove(search)
        self._tasks = {key: task for key, task in self._tasks.items() if task.wanted_by}
        self._queue = deque(task for task in self._queue if task.wanted_by)
        for worker in self._roster.workers.values():
            if isinstance(worker.work, CompileTask) and not worker.work.wanted_by:
                self._roster.stop(worker)

    def stranded(self) -> set[Search]:
        """The searches that wait for a compile when no compile worker can start."""
        crews = self._roster.compilers
        if crews and all(crew.out_of_service for crew in crews):
            return {search for task in self._queue for search in task.wanted_by}
        return set()

    def dispatch(self) -> None:
        workers = [worker for crew in self._roster.compilers for worker in crew.workers]
        while self._queue and (worker := _suited(workers, self._queue[0])):
            task = self._queue.popleft()
            worker.binding = task.binding
            worker.searches.update(search.request.search for search in task.wanted_by)
            self._roster.give(worker, task.order, task, task.timeout)
        unserved = len(self._queue) - sum(not worker.ready for worker in workers)
        for crew in self._roster.compilers:
            while unserved > 0 and self._roster.hire(crew):
                unserved -= 1
        # Any worker that is idle now has the wrong binding, and makes room.
        unserved -= sum(worker.stopping for worker in workers)
        for worker in [worker for worker in workers if worker.idle][: max(0, unserved)]:
            self._roster.stop(worker)


def _suited(workers: list[Worker], task: CompileTask) -> Worker | None:
    return next((w for w in workers if w.idle and w.binding in (task.binding, None)), None)
