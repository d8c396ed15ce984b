"""This module takes a snapshot of the coordinator's state, as `tunepool status` shows it."""

from tunepool.coordinator.admission import AdmissionQueue, PendingSearch
from tunepool.coordinator.room import Reservation, Room
from tunepool.coordinator.scheduler import Scheduler
from tunepool.coordinator.search import ActiveSearch, SearchPhase
from tunepool.coordinator.waiting import queued_searches
from tunepool.coordinator.workers import Counters, Node, Worker, WorkerGroup, WorkerState
from tunepool.protocol.status import (
    CoordinatorInfo,
    DeviceStatus,
    NodeStatus,
    PoolStatus,
    Queue,
    SearchStatus,
    Totals,
    WorkerStatus,
)


def pool_status(
    room: Room, admission: AdmissionQueue, scheduler: Scheduler, about: CoordinatorInfo, now: float
) -> PoolStatus:
    """Return the state of every node, device, worker and search."""
    registry = scheduler.registry
    nodes = registry.nodes.values()
    ready_batches = sum(len(search.ready) for search in scheduler.searches.values())
    ahead = {search: place.ahead for search, place in queued_searches(room, admission, scheduler, now).items()}
    searches = [_search(scheduler, pending, ahead, now) for pending in admission.searches.values()]
    searches += [_announced_search(reservation, ahead, now) for reservation in room.unused_reservations()]
    return PoolStatus(
        coordinator=about,
        nodes=tuple(_node(node, now) for node in nodes),
        devices=tuple(_device(group) for node in nodes for group in node.groups if group.device is not None),
        workers=tuple(_worker(worker) for worker in registry.workers.values()),
        searches=tuple(searches),
        queue=Queue(compiles=scheduler.compiles.queued, batches=ready_batches, bytes=room.used),
        totals=_totals(registry.counters),
    )


def _node(node: Node, now: float) -> NodeStatus:
    compilers = [group for group in node.groups if group.device is None]
    return NodeStatus(
        name=node.name,
        state="leaving" if node.leaving else "up",
        cores=sum(group.capacity for group in compilers),
        restarts=sum(group.restarts for group in compilers),
        silent_seconds=now - node.heard_at,
    )


def _device(group: WorkerGroup) -> DeviceStatus:
    assert group.device is not None
    return DeviceStatus(
        name=group.name,
        node=group.node.name,
        device=group.device,
        state=_device_state(group),
        restarts=group.restarts,
        complaint=group.start_error,
    )


def _device_state(group: WorkerGroup) -> str:
    if group.node.leaving:
        return "leaving"
    if group.out_of_service:
        return "out of service"
    return "busy" if any(worker.work is not None for worker in group.workers) else "idle"


def _worker(worker: Worker) -> WorkerStatus:
    return WorkerStatus(
        name=worker.name,
        node=worker.group.node.name,
        device=worker.group.name if worker.group.device else None,
        state=_worker_state(worker),
        client=worker.client,
    )


def _worker_state(worker: Worker) -> str:
    """Return the name of the worker's state. An operator sees both ways of being stopped as one."""
    return WorkerState.STOPPING.value if worker.is_stopping else worker.state.value


def _search(scheduler: Scheduler, pending: PendingSearch, ahead: dict[str, int], now: float) -> SearchStatus:
    request = pending.request
    search = scheduler.searches.get(request.search)
    statuses = [] if search is None else search.statuses
    return SearchStatus(
        id=request.search,
        name=request.problem.name,
        key=request.problem.key,
        model=request.problem.model,
        client=request.environment.client,
        state="waiting" if request.search in ahead else _search_state(scheduler, search),
        configs=pending.configs,
        done=len(statuses),
        failed=sum(status.is_failure for status in statuses),
        seconds=now - pending.opened_at,
        device_seconds=0.0 if search is None else scheduler.device_seconds(search, now),
        ahead=ahead.get(request.search, 0),
    )


def _announced_search(reservation: Reservation, ahead: dict[str, int], now: float) -> SearchStatus:
    request = reservation.request
    return SearchStatus(
        id=request.search,
        name=request.problem.name,
        key=request.problem.key,
        model=request.problem.model,
        client=request.client,
        state="waiting",
        configs=0,
        done=0,
        failed=0,
        seconds=now - reservation.asked_at,
        device_seconds=0.0,
        ahead=ahead.get(request.search, 0),
    )


def _search_state(scheduler: Scheduler, search: ActiveSearch | None) -> str:
    if search is None or search.client in scheduler.registry.paused_clients:
        return "waiting"
    if search in scheduler.node_waits.since:
        return "no node"
    return "racing" if search.phase in (SearchPhase.RACING, SearchPhase.DONE) else "screening"


def _totals(counters: Counters) -> Totals:
    return Totals(
        searches=dict(counters.searches),
        trials=dict(counters.trials),
        restarts=counters.restarts,
        recycled=counters.recycled,
        nodes_lost=counters.nodes_lost,
        refusals=counters.refusals,
    )
