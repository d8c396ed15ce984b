"""This module queues compiles. Each is done once, however many of a client's jobs and searches want it.

Clients share none, so that one's imports cannot change another's binaries. Triton's own cache spares the work.
"""

import math
from collections import Counter, deque
from collections.abc import Container, Mapping

from tunepool.coordinator.blame import MAX_ATTEMPTS, WorkerFailure
from tunepool.coordinator.effects import Effect
from tunepool.coordinator.fairness import claim_rank, slice_end
from tunepool.coordinator.retries import Eligibility, NodeHealth, RetryQueue
from tunepool.coordinator.search import ActiveSearch
from tunepool.coordinator.workers import CompileWork, Node, Worker, WorkerRegistry, worker_key
from tunepool.protocol.messages import Build, Built
from tunepool.protocol.types import HEAVY_PRESSURE, Builder, Compile, Outcome, Status, TimingMode

_LEADING_COMPILES = 2
_STARTED_AHEAD = 3  # this many read binaries from Triton's cache as fast as a GPU screens them
# All other priorities are 0 or more.
_POSTPONED_PRIORITY = -1
_HEAVY_PRIORITY = -2
_LOWEST_PRIORITY = -3


class CompileDispatcher:
    """A CompileDispatcher gives compiles to compile workers, and their results to the searches that want them."""

    def __init__(self, registry: WorkerRegistry, effects: list[Effect]) -> None:
        self._registry = registry
        self._effects = effects
        self._compiles: dict[tuple[str, str, float, str], CompileWork] = {}  # queued, running or finished
        self._queues: dict[str, RetryQueue[CompileWork]] = {}  # by worker key; the one served longest ago comes first
        self._clients: dict[str, str] = {}  # by worker key
        self._health: dict[ActiveSearch, NodeHealth] = {}
        self._leading: dict[ActiveSearch, list[CompileWork]] = {}  # each search's first compiles, which are its longest
        self._has_new_priorities = False
        self._deliveries: deque[tuple[ActiveSearch, CompileWork]] = deque()

    @property
    def queued(self) -> int:
        """Return how many compiles are waiting for a worker."""
        return sum(map(len, self._queues.values()))

    @property
    def known(self) -> int:
        """Return how many compiles are waiting, are running, or have a result that is kept."""
        return len(self._compiles)

    def start_workers_ahead(self, search: ActiveSearch) -> None:
        """Start a few workers while the client records its first launch, unless one can take that compile already."""
        usable_keys = (None, worker_key(search.request.environment, Builder.TRITON.value))
        groups = self._registry.compilers_for(search)
        if groups and not any(worker.key in usable_keys for group in groups for worker in group.workers):
            for _ in range(_STARTED_AHEAD):
                self._registry.start(groups[0])

    def request(self, search: ActiveSearch, wanted: Compile, depth: int) -> None:
        """Ask for a compile on behalf of a search, which gets the result in a later `deliver`.

        `depth` is how many kernels the job had launched before it needed this one.
        """
        request = search.request
        # Triton's workers are kept apart from those of `build`, which may import anything.
        key = worker_key(request.environment, wanted.builder.value)
        # Triton's hash, which is in the id, misses some of the constants that the code reads.
        identity = (wanted.id, wanted.code.name, request.compile_timeout, key)
        work = self._compiles.get(identity)
        if work is None:
            order = Build(request.environment, wanted)
            work = CompileWork(order, request.compile_timeout, key, depth, search.requirements, wanted_by=[search])
            # Only the searches of a sweep with fixed configs may overtake each other, since they are wanted together.
            if request.sweep and not request.steered:
                leading = self._leading.setdefault(search, [])
                if len(leading) < _LEADING_COMPILES:
                    leading.append(work)
            self._compiles[identity] = work
            self._enqueue(work)
        if search not in self._health:
            self._health[search] = NodeHealth(search.peer, self._effects)
        work.sweep = request.sweep or work.sweep
        if search not in work.wanted_by:
            self._has_new_priorities |= work.result is None and _has_no_trial_waiting(work)
            work.wanted_by.append(search)
            self._deliveries.append((search, work))

    def on_lowered(self, work: CompileWork, pressure: int) -> None:
        """Take the register pressure that a worker has found in the middle of a compile."""
        work.pressure = pressure
        self._deliveries.extend((search, work) for search in work.wanted_by)

    def on_postponed(self, work: CompileWork) -> None:
        """Queue a compile again, behind those that are sure to be needed."""
        work.was_postponed = True
        self._enqueue(work)

    def on_reply(self, worker: Worker, work: CompileWork, result: Built | Outcome) -> None:
        """Take a worker's artifact or error. An error is tried again on another node, until it is conclusive."""
        now = self._registry.now
        node = worker.group.node
        health = self._health[work.wanted_by[0]]
        work.seconds = now - worker.began_at
        if worker.slice_ends is None:  # its first compile has paid for the client's imports
            worker.slice_ends = slice_end(now, setup_seconds=work.seconds)
        if isinstance(result, Built) or result.status is Status.TOO_LARGE:
            health.note_success(node, work.failures)
            self._finish(work, result)
            return
        work.failures[node] = result
        if health.is_conclusive(work.failures):
            self._fail(work)
        else:
            self._enqueue(work)

    def on_worker_failure(self, worker: Worker, work: CompileWork, failure: WorkerFailure) -> None:
        """Fail a compile whose worker has ended, or queue it again if the cause lies elsewhere."""
        work.seconds = self._registry.now - worker.began_at
        if failure.uses_attempt:
            work.workers_lost += 1
        if not failure.is_external:
            self._finish(work, failure.outcome)
        elif work.workers_lost == MAX_ATTEMPTS:
            self._finish(work, failure.given_up())
        elif work.wanted_by:
            self._enqueue(work, first=True)

    def deliver(self) -> None:
        """Fail the compiles that no node is left to try, and pass all news of compiles to their searches."""
        nodes = {group.node for group in self._registry.compilers if not group.out_of_service}
        for queue in self._queues.values():
            for work in queue.pop_exhausted(nodes):
                self._fail(work)
        while self._deliveries:
            search, work = self._deliveries.popleft()
            if search not in work.wanted_by:
                continue
            if work.pressure is not None:
                search.on_lowered(work.order.compile.id, work.pressure, is_compiled=work.result is not None)
            if work.result is not None:
                search.on_compiled(work.order.compile.id, work.result, work.seconds)

    def remove_search(self, search: ActiveSearch, open_sweeps: Container[str]) -> None:
        """Drop the compiles that only this search wanted, and stop those of them that are running."""
        self._health.pop(search, None)
        self._leading.pop(search, None)
        for work in self._compiles.values():
            if search in work.wanted_by:
                work.wanted_by.remove(search)
        self.drop_unwanted(open_sweeps)
        self._requeue()
        for worker in self._registry.workers.values():
            if isinstance(worker.work, CompileWork) and not worker.work.wanted_by:
                self._registry.stop(worker)

    def drop_unwanted(self, open_sweeps: Container[str]) -> None:
        """Forget the compiles that no search wants, but for the results that a later case of a sweep may want."""
        self._compiles = {
            identity: work
            for identity, work in self._compiles.items()
            if work.wanted_by or (work.result is not None and work.sweep in open_sweeps)
        }

    def stuck_searches(self) -> dict[ActiveSearch, str]:
        """Return the searches that wait for a compile when no compile worker can start, with the reason."""
        groups = self._registry.compilers
        if not groups or not all(group.out_of_service for group in groups):
            return {}
        reason = f"no compile worker can start: {groups[0].start_error}"
        return {search: reason for work in self._queued_work() for search in work.wanted_by}

    def dispatch(self) -> None:
        """Give waiting compiles to workers.

        A worker keeps its client for a slice of time. Then its core goes to the client that has the fewest.
        """
        if self._has_new_priorities:
            self._has_new_priorities = False
            self._requeue()
        keys = self._waiting_keys()
        if not keys:
            return
        groups = self._registry.compilers
        contended = len(keys) > 1 and all(len(group.workers) >= group.usable_capacity for group in groups)
        idle = [worker for group in groups for worker in group.workers if worker.is_idle]
        for worker in idle:
            slice_is_over = worker.slice_ends is not None and worker.slice_ends <= self._registry.now
            if contended and slice_is_over:
                continue
            if worker.key in keys and self._queues[worker.key].open_to(worker.group.node):
                self._assign(worker, worker.key)
        self._share_other_cores()

    def _waiting_keys(self) -> list[str]:
        """Return the worker keys that have compiles waiting, but for those of paused clients."""
        paused = self._registry.paused_clients
        return [key for key, queue in self._queues.items() if queue.heaps and self._clients[key] not in paused]

    def _share_other_cores(self) -> None:
        """Share out the cores that are free, then those that are about to be, and then those of idle workers."""
        groups = self._registry.compilers
        workers = [worker for group in groups for worker in group.workers]
        keys = self._waiting_keys()
        demand = _Demand({key: self._queues[key] for key in keys}, workers)

        # A worker that is still starting will take one of the compiles that it was started for.
        for worker in workers:
            if not worker.became_ready and not worker.is_stopping and worker.key in keys:
                demand.reserve(worker.key, worker.group.node)

        # A worker that has run no client's code yet can serve any.
        for worker in workers:
            if worker.is_idle and worker.client is None:
                key = demand.grant_core(worker.group.node)
                if key is not None:
                    self._assign(worker, key)

        for group in groups:
            while len(group.workers) < group.usable_capacity:
                key = demand.grant_core(group.node)
                if key is None:
                    break
                started = self._registry.start(group)
                assert started is not None
                started.key = key

        # A later dispatch starts the new worker on each of these cores, once the old one has been reaped.
        for worker in workers:
            if worker.is_stopping:
                demand.grant_core(worker.group.node, holder=worker.key)

        for worker in workers:
            if worker.is_idle:
                key = demand.grant_core(worker.group.node, holder=worker.key)
                if key is None:
                    continue
                if key == worker.key:
                    self._assign(worker, key)
                else:
                    self._registry.stop(worker)

    def _assign(self, worker: Worker, key: str) -> None:
        self._queues[key] = self._queues.pop(key)  # it moves to the back
        work = self._queues[key].pop(worker.group.node)
        worker.key = key
        worker.client = work.order.environment.client
        worker.searches.update(search.request.search for search in work.wanted_by)
        order = Build(
            environment=work.order.environment.on_host(worker.group.node.host),
            compile=work.order.compile,
            wants_pressure=any(search.request.skips_spills for search in work.wanted_by),
            may_postpone=not work.was_postponed,
        )
        self._registry.assign(worker, order, work, work.timeout)

    def _enqueue(self, work: CompileWork, *, first: bool = False) -> None:
        key = work.worker_key
        if key not in self._queues:  # a new client is served next
            self._queues = {key: RetryQueue()} | self._queues
            self._clients[key] = work.order.environment.client
        priority = math.inf if first else self._priority_of(work)
        self._queues[key].add(work, Eligibility(frozenset(work.failures), work.requirements), priority)

    def _priority_of(self, work: CompileWork) -> float:
        """Return a compile's priority. The highest starts first.

        Jobs that are begun are finished first, so that the devices have trials to run while the rest compile. Otherwise
        long compiles go first, so that none is left to run alone at the end. A search's leading ones show how long its
        others are. Postponed compiles follow, with those that would spill at the back. Those for which no trial waits
        come last.
        """
        if _has_no_trial_waiting(work):
            return _LOWEST_PRIORITY
        if work.was_postponed:
            would_spill = work.pressure is not None and work.pressure >= HEAVY_PRESSURE
            return _HEAVY_PRIORITY if would_spill else _POSTPONED_PRIORITY
        # What is added to the depth stays below 1, so it only orders the compiles of one depth.
        leading = self._leading.get(work.wanted_by[0], [])
        if work in leading:
            return work.depth + 0.75
        is_known = leading and all(each.result is not None for each in leading)
        seconds = max(each.seconds for each in leading) if is_known else math.inf
        return work.depth + 0.5 - 0.5 / (1 + seconds)  # the addition grows from 0 to 0.5 with the seconds

    def _requeue(self) -> None:
        """Rebuild the queues from the compiles that are still wanted, with their present priorities."""
        queued = self._queued_work()
        self._queues = {}
        self._clients = {}
        for work in queued:
            if work.wanted_by:
                work.requirements = work.wanted_by[0].requirements
                self._enqueue(work)

    def _queued_work(self) -> list[CompileWork]:
        """Return all waiting compiles, in an order that rebuilds the same queues if they are enqueued again."""
        return [work for queue in reversed(self._queues.values()) for work in queue]

    def _fail(self, work: CompileWork) -> None:
        health = self._health[work.wanted_by[0]]
        self._finish(work, health.final_outcome(work.failures, names_node=self._registry.is_daemon))

    def _finish(self, work: CompileWork, result: Built | Outcome) -> None:
        work.result = result
        self._deliveries.extend((search, work) for search in work.wanted_by)
        self._has_new_priorities |= any(work in self._leading.get(search, ()) for search in work.wanted_by)


def _has_no_trial_waiting(work: CompileWork) -> bool:
    return all(search.request.timing is TimingMode.COMPILE_ONLY for search in work.wanted_by)


class _Demand:
    """A _Demand counts, during one dispatch, the waiting compiles that have not been promised a core yet."""

    def __init__(self, queues: Mapping[str, RetryQueue[CompileWork]], workers: list[Worker]) -> None:
        self._queues = queues
        self._cores_held = Counter(worker.key for worker in workers if not worker.is_idle and not worker.is_stopping)
        self._unserved = {
            (key, eligibility): len(heap) for key, queue in queues.items() for eligibility, heap in queue.heaps.items()
        }

    def reserve(self, key: str, node: Node) -> bool:
        """Set aside one of this key's compiles for a core of the node. Return False if none is left for it."""
        for eligibility in self._queues[key].open_to(node):
            if self._unserved[key, eligibility]:
                self._unserved[key, eligibility] -= 1
                return True
        return False

    def grant_core(self, node: Node, holder: str | None = None) -> str | None:
        """Return the key with the best claim to a core of the node, or None if no compile is left for it."""
        for key in sorted(self._queues, key=lambda key: claim_rank(self._cores_held[key], key == holder)):
            if self.reserve(key, node):
                self._cores_held[key] += 1
                return key
        return None
