"""This module hands batches to devices. Each device takes the next batch when it is free, so none waits for another."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from tunepool.coordinator.blame import MAX_ATTEMPTS, WorkerFailure
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.fairness import FairShare
from tunepool.coordinator.race import Batch
from tunepool.coordinator.retries import Eligibility, NodeHealth, RetryQueue
from tunepool.coordinator.search import ActiveSearch
from tunepool.coordinator.workers import (
    DeviceWork,
    LoadWork,
    Node,
    NodeFailures,
    RunWork,
    Worker,
    WorkerGroup,
    WorkerRegistry,
    worker_key,
)
from tunepool.protocol.messages import (
    CompileWanted,
    ContentsWanted,
    Failed,
    Load,
    Message,
    Notice,
    Ready,
    Release,
    Timed,
    WorkerCount,
)
from tunepool.protocol.types import Blob, Outcome, Status

# A round trip matters only to batches that are quicker than this, so only those are sent ahead.
_QUICK_SECONDS = 0.02
# This many quick batches in a row keep nobody else waiting for long.
_MAX_SENT_AHEAD = 16


def can_serve(group: WorkerGroup, search: ActiveSearch) -> bool:
    """Return whether the search has asked for the group's device, and its node has the packages that it needs."""
    return has_the_device(group, search) and search.requirements.allow(group.node)


def has_the_device(group: WorkerGroup, search: ActiveSearch) -> bool:
    """Return whether the group's device is one of those that the search has asked for."""
    device = group.device
    request = search.request
    if device is None or device.model != request.problem.model:
        return False
    return not request.devices or any(each.id == device.id for each in request.devices)


@dataclass(frozen=True)
class _Retry:
    """A _Retry is a batch that has failed, perhaps because of its node."""

    batch: Batch
    job: int  # the one that failed
    failures: NodeFailures


@dataclass(eq=False)
class _Placement:
    """A _Placement records how one search stands with the devices: where its inputs load, and what has failed where.

    Devices are known here by the names of their groups.
    """

    search: ActiveSearch
    worker_key: str
    health: NodeHealth
    retries: RetryQueue[_Retry] = field(default_factory=RetryQueue)
    offered_to: set[WorkerGroup] = field(default_factory=set)  # the devices that it has ever waited for
    excluded: dict[str, str] = field(default_factory=dict)  # why each of these devices cannot take part
    contents: tuple[Blob, ...] | None = None  # the inputs' bytes, for devices that CUDA IPC does not reach
    awaiting_contents: set[str] = field(default_factory=set)  # the devices that wait for the client to send those
    workers_lost_loading: dict[str, int] = field(default_factory=dict)  # in a row, by device
    nodes_lost_loading: dict[Node, str] = field(default_factory=dict)  # since its last batch, with the causes
    load_failures: list[Outcome] = field(default_factory=list)
    check_error: Outcome | None = None  # what the user's check has raised
    reported_workers: int | None = None  # the last WorkerCount that the client was sent
    last_batch_was_quick: bool = False
    device_seconds: float = 0  # of the orders that have ended

    def can_use(self, group: WorkerGroup) -> bool:
        """Return whether the search wants a device now, and this one can load its inputs."""
        if group.name in self.excluded or group.name in self.awaiting_contents:
            return False
        return self.search.wants_a_device and can_serve(group, self.search)

    def has_a_batch_for(self, node: Node) -> bool:
        return bool(self.search.ready or self.retries.open_to(node))


class InputCache:
    """An InputCache limits how many of a client's searches have their inputs in one device worker.

    There is no limit until memory has run short. The limit then holds until that client has no search open.
    """

    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._limits: dict[tuple[WorkerGroup, str | None], int] = {}  # by device and worker key

    def keep_only(self, worker_keys: Container[str | None]) -> None:
        """Forget the limits of all other worker keys."""
        self._limits = {(group, key): limit for (group, key), limit in self._limits.items() if key in worker_keys}

    def lower_limit(self, worker: Worker, searches: int) -> None:
        """Allow at most so many searches in this worker, and in those that replace it for the same client."""
        known = self._limits.get((worker.group, worker.key), searches)
        self._limits[worker.group, worker.key] = min(searches, known)

    def lift_limit(self, worker: Worker) -> None:
        self._limits.pop((worker.group, worker.key), None)

    def is_full(self, worker: Worker) -> bool:
        limit = self._limits.get((worker.group, worker.key))
        return limit is not None and len(worker.searches) >= limit

    def make_room(self, worker: Worker, search: str, stalest_first: Iterable[str]) -> None:
        """Release other searches' inputs until there is room for this one's, which the worker may hold already."""
        limit = self._limits.get((worker.group, worker.key))
        if limit is None:
            return
        for other in stalest_first:
            if other != search and other in worker.searches and len(worker.searches | {search}) > limit:
                worker.searches.remove(other)
                self._effects.append(Send(worker.name, Release(other)))


class DeviceDispatcher:
    """A DeviceDispatcher loads searches' inputs into device workers, sends them batches, and routes their replies."""

    def __init__(self, registry: WorkerRegistry, effects: list[Effect]) -> None:
        self._registry = registry
        self._effects = effects
        self._placements: dict[ActiveSearch, _Placement] = {}  # the one served longest ago comes first
        self._fair_share = FairShare()
        self._input_cache = InputCache(effects)

    def add_search(self, search: ActiveSearch) -> None:
        key = worker_key(search.request.environment)
        self._placements[search] = _Placement(search, key, NodeHealth(search.peer, self._effects))
        self._fair_share.set_clients(self._worker_keys())

    def remove_search(self, search: ActiveSearch) -> None:
        """Forget a search, and stop the workers that are busy with it."""
        del self._placements[search]
        keys = self._worker_keys()
        self._fair_share.set_clients(keys)
        self._input_cache.keep_only(keys)
        for worker in self._workers_busy_with(search):
            self._registry.stop(worker)

    def device_seconds(self, search: ActiveSearch, now: float) -> float:
        """Return for how long a search has held devices, added up over all of them."""
        under_way = sum(now - worker.began_at for worker in self._workers_busy_with(search))
        return self._placements[search].device_seconds + under_way

    def _workers_busy_with(self, search: ActiveSearch) -> list[Worker]:
        workers = self._registry.workers.values()
        return [worker for worker in workers if isinstance(worker.work, DeviceWork) and worker.work.search is search]

    def on_contents(self, search: ActiveSearch, contents: tuple[Blob, ...]) -> None:
        """Take the inputs' bytes from the client, so that the devices that wait for them can load again."""
        placement = self._placements[search]
        placement.contents = contents
        placement.awaiting_contents.clear()

    def _worker_keys(self) -> set[str]:
        return {placement.worker_key for placement in self._placements.values()}

    # Orders

    def dispatch(self) -> None:
        """Give each free device its next order, and start the workers that a wanted device lacks."""
        paused = self._registry.paused_clients
        for group in self._registry.devices.values():
            if group.workers:
                self._send_ahead(group.workers[0])
            if len(group.workers) == group.capacity and not group.workers[0].is_idle and not group.memory_short:
                continue  # there is no worker to start, to stop or to give an order
            waiting = [
                placement
                for placement in self._placements.values()
                if placement.can_use(group) and placement.search.client not in paused
            ]
            if waiting:
                self._serve(group, waiting)

    def _send_ahead(self, worker: Worker) -> None:
        """Send a busy worker its search's next batch, so that it need not wait. Every other device is left one."""
        if not isinstance(worker.work, RunWork) or worker.next_work is not None:
            return
        if worker.is_stopping or worker.restart_requested or worker.sent_ahead == _MAX_SENT_AHEAD:
            return
        search = worker.work.search
        if not self._placements[search].last_batch_was_quick or search.client in self._registry.paused_clients:
            return
        if len(search.ready) >= len(self._registry.devices):
            batch = search.ready.popleft()
            self._registry.send_ahead(worker, search.run_order(batch), RunWork(search, len(worker.searches), batch))

    def _serve(self, group: WorkerGroup, waiting: list[_Placement]) -> None:
        """Give a device's worker, if it is idle, an order from one of the searches that wait for it."""
        for placement in waiting:
            placement.offered_to.add(group)
        worker = self._registry.active_worker(group)
        if worker is None:
            return
        ready = [placement for placement in waiting if placement.has_a_batch_for(group.node)]
        if ready:
            placement = self._choose(worker, ready)
            if placement.search.request.search in worker.searches:
                self._run(worker, placement)
            else:
                self._load(worker, placement)
        elif not worker.searches:
            # Nothing can run yet, so the inputs are loaded while the first compiles finish.
            same_key = (placement for placement in waiting if placement.worker_key == worker.key)
            self._load(worker, next(same_key, waiting[0]))

    def _choose(self, worker: Worker, ready: list[_Placement]) -> _Placement:
        """Return the search that runs next: the stalest one of the client whose turn it is."""
        keys = dict.fromkeys(placement.worker_key for placement in ready)
        key = self._fair_share.choose(worker.group, keys, self._registry.now)
        candidates = [placement for placement in ready if placement.worker_key == key]
        if self._input_cache.is_full(worker):  # a change of search may cost a load, so the loaded ones go first
            candidates.sort(key=lambda placement: placement.search.request.search not in worker.searches)
        return candidates[0]

    def _run(self, worker: Worker, placement: _Placement) -> None:
        search = placement.search
        node = worker.group.node
        if placement.retries.open_to(node):
            retry = placement.retries.pop(node)
            work = RunWork(search, len(worker.searches), retry.batch, retry.failures)
        else:
            work = RunWork(search, len(worker.searches), search.ready.popleft())
        self._fair_share.on_batch_started(worker.group, self._registry.now)
        self._registry.assign(worker, search.run_order(work.batch), work, search.request.timeout)
        self._placements[search] = self._placements.pop(search)  # it moves to the back

    def _load(self, worker: Worker, placement: _Placement) -> None:
        """Have a worker load a search's inputs, or have it replaced if it has run under another key."""
        if worker.key not in (None, placement.worker_key):
            self._registry.stop(worker)
            return
        search = placement.search
        request = search.request
        worker.key = placement.worker_key
        worker.client = search.client
        self._make_room(worker, search)
        worker.searches.add(request.search)
        order = Load(
            search=request.search,
            environment=request.environment.on_host(worker.group.node.host),
            program=request.program,
            regions=request.regions,
            contents=placement.contents,
            times_reference=request.stored and search.reference_us is None,
        )
        work = LoadWork(search, len(worker.searches), has_contents=placement.contents is not None)
        self._registry.assign(worker, order, work)

    def _make_room(self, worker: Worker, search: ActiveSearch) -> None:
        stalest_first = (other.request.search for other in self._placements)
        self._input_cache.make_room(worker, search.request.search, stalest_first)

    # Replies

    def on_reply(self, worker: Worker, work: DeviceWork, reply: Message) -> None:
        """Act on a device worker's reply to a Load or a Run."""
        placement = self._placements[work.search]
        self._charge(placement, worker)
        own_seconds = self._registry.now - (worker.first_report_at or worker.began_at)
        placement.last_batch_was_quick = isinstance(work, RunWork) and own_seconds < _QUICK_SECONDS

        out_of_memory = isinstance(reply, Failed) and reply.outcome.status is Status.OUT_OF_MEMORY
        if out_of_memory and work.loaded_searches == 1:  # so other searches' inputs were not the cause
            self._input_cache.lift_limit(worker)
        if out_of_memory and work.loaded_searches > 1:
            self._retry_with_more_room(worker, work)
        elif isinstance(work, LoadWork):
            self._on_load_reply(worker, placement, reply)
        else:
            self._on_run_reply(worker, placement, work, reply)
        placement.workers_lost_loading.pop(worker.group.name, None)

        if worker.restart_requested:  # it is about to be stopped, and may no longer be fit to run anything
            self._take_back_next(worker)
        else:
            self._registry.begin_next(worker)

    def _charge(self, placement: _Placement, worker: Worker) -> None:
        """Count the time of a worker's order, which has just ended, towards its search and its client's share."""
        seconds = self._registry.now - worker.began_at
        placement.device_seconds += seconds
        self._fair_share.charge(placement.worker_key, seconds)

    def _on_load_reply(self, worker: Worker, placement: _Placement, reply: Message) -> None:
        if isinstance(reply, Failed):
            self._fail_load(placement, worker.group.name, reply.outcome)
        elif isinstance(reply, ContentsWanted):
            worker.searches.remove(reply.search)
            if placement.contents is None:
                if not placement.awaiting_contents:  # the client is asked only once
                    self._effects.append(Send(placement.search.peer, reply))
                placement.awaiting_contents.add(worker.group.name)
        elif isinstance(reply, Ready):
            if reply.memory_short:
                self._input_cache.lower_limit(worker, len(worker.searches))
            if reply.reference_us is not None:
                placement.search.reference_us = reply.reference_us

    def _on_run_reply(self, worker: Worker, placement: _Placement, work: RunWork, reply: Message) -> None:
        search = placement.search
        node = worker.group.node
        if isinstance(reply, Timed):
            placement.health.note_success(node, work.failures)
            placement.nodes_lost_loading.clear()
            search.on_timed(work.batch, worker.group.name, reply)
        elif isinstance(reply, CompileWanted):
            search.on_compile_wanted(work.batch, reply)
        elif isinstance(reply, Failed) and reply.ends_search:
            placement.check_error = reply.outcome
        elif isinstance(reply, Failed) and reply.job is not None:
            retry = _Retry(work.batch, reply.job, work.failures | {node: reply.outcome})
            if reply.outcome.status.is_config_fault:
                search.on_failed(work.batch, reply.job, reply.outcome)
            elif placement.health.is_conclusive(retry.failures):
                self._fail_batch(placement, retry)
            else:
                placement.retries.add(retry, Eligibility(frozenset(retry.failures), search.requirements))

    def _retry_with_more_room(self, worker: Worker, work: DeviceWork) -> None:
        """Try work that ran out of memory again, beside fewer other searches and in the end alone."""
        if isinstance(work, LoadWork):
            worker.searches.remove(work.search.request.search)
            self._input_cache.lower_limit(worker, work.loaded_searches - 1)
        else:
            self._input_cache.lower_limit(worker, work.loaded_searches // 2)
            self._make_room(worker, work.search)
            work.search.ready.appendleft(work.batch)

    def _take_back_next(self, worker: Worker) -> None:
        """Put the batch that the worker was sent ahead, if any, back at the front of its search's queue."""
        if worker.next_work is not None:
            worker.next_work.search.ready.appendleft(worker.next_work.batch)
            worker.next_work = None

    # Failures

    def on_worker_failure(self, worker: Worker, work: DeviceWork, failure: WorkerFailure) -> None:
        """Act on the end of a device worker that held an order."""
        placement = self._placements.get(work.search)
        if placement is None:
            return
        self._take_back_next(worker)
        if not failure.is_external:
            self._charge(placement, worker)
        if isinstance(work, RunWork):
            placement.nodes_lost_loading.clear()
            work.search.on_worker_failure(work.batch, failure)
        elif failure.node_lost:
            # A node comes back under another name, so these losses cannot be counted by device.
            if failure.uses_attempt:
                placement.nodes_lost_loading[worker.group.node] = failure.outcome.detail
        else:
            device = worker.group.name
            workers_lost = placement.workers_lost_loading.get(device, 0) + 1
            placement.workers_lost_loading[device] = workers_lost
            if failure.stalled or not failure.is_external or workers_lost == MAX_ATTEMPTS:
                self._fail_load(placement, device, failure.outcome)

    def fail_exhausted_retries(self) -> None:
        """Fail the batches that no node is left to try."""
        for placement in self._placements.values():
            if placement.retries.heaps:
                nodes = {group.node for group in self._usable_devices(placement)}
                for retry in placement.retries.pop_exhausted(nodes):
                    self._fail_batch(placement, retry)

    def _fail_batch(self, placement: _Placement, retry: _Retry) -> None:
        outcome = placement.health.final_outcome(retry.failures, names_node=self._registry.is_daemon)
        placement.search.on_failed(retry.batch, retry.job, outcome)

    def _fail_load(self, placement: _Placement, device: str, outcome: Outcome) -> None:
        placement.load_failures.append(outcome)
        checking = placement.search.request.checking
        steps = "load the inputs"
        if checking is not None and checking.by_reference:  # a worker that has died cannot say at which step
            steps += " or run the reference"
        self._exclude(placement, device, f"cannot {steps}: {outcome.detail}")

    def _exclude(self, placement: _Placement, device: str, reason: str) -> None:
        """Take a device out of one search. If it was the last, the client hears the reason when the search fails."""
        placement.excluded[device] = reason
        if not self._all_are_excluded(placement):
            self._effects.append(Send(placement.search.peer, Notice(f"{device} is out of service: {reason}")))

    def stuck_searches(self) -> dict[ActiveSearch, str]:
        """Exclude the devices whose workers cannot start. Return the searches that cannot go on, with the reasons."""
        broken = [group for group in self._registry.devices.values() if group.out_of_service]
        reasons = {}
        for search, placement in self._placements.items():
            for group in broken:
                if placement.can_use(group):
                    self._exclude(placement, group.name, f"its worker cannot start: {group.start_error}")
            if placement.check_error is not None:
                reasons[search] = placement.check_error.detail
            elif len(placement.nodes_lost_loading) > MAX_ATTEMPTS:
                # If a compile had been the cause, it would have been given up by now.
                last = next(reversed(placement.nodes_lost_loading.values()))
                reasons[search] = f"every node that loads the inputs goes down; the last time, {last}"
            elif search.open_batches and self._all_are_excluded(placement):
                by_reason = {reason: device for device, reason in placement.excluded.items()}
                reasons[search] = "\n".join(f"{device}: {reason}" for reason, device in by_reason.items())
        return reasons

    def failed_in_users_code(self, search: ActiveSearch) -> bool:
        """Return whether loading the inputs or running the check has failed, other than for lack of memory."""
        placement = self._placements[search]
        failures = placement.load_failures if placement.check_error is None else [placement.check_error]
        return bool(failures) and all(each.status is not Status.OUT_OF_MEMORY for each in failures)

    # The devices that a search can use

    def has_a_device(self, search: ActiveSearch) -> bool:
        return any(self._usable_devices(self._placements[search]))

    def report_worker_counts(self) -> None:
        """Tell each client that steers its search how many workers it can have, whenever that number changes."""
        for search, placement in self._placements.items():
            if not search.request.steered:
                continue
            cores = sum(group.usable_capacity for group in self._registry.compilers_for(search))
            workers = cores + len(list(self._usable_devices(placement)))
            if workers != placement.reported_workers:
                placement.reported_workers = workers
                self._effects.append(Send(search.peer, WorkerCount(search.request.search, workers)))

    def _usable_devices(self, placement: _Placement) -> Iterator[WorkerGroup]:
        for group in self._registry.devices.values():
            if group.name not in placement.excluded and can_serve(group, placement.search):
                yield group

    def _all_are_excluded(self, placement: _Placement) -> bool:
        """Return whether every device has been excluded. One that has merely left does not count: it may be back."""
        if not placement.excluded or any(self._usable_devices(placement)):
            return False
        return not any(group.node.leaving and group.name not in placement.excluded for group in placement.offered_to)
