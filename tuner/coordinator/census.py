"""The coordinator's state, as `tunepool status` shows it."""

from tunepool.coordinator.devices import DeviceWork
from tunepool.coordinator.lobby import Lobby, Ticket
from tunepool.coordinator.machine import Coordinator
from tunepool.coordinator.roster import Crew, Node, Worker
from tunepool.protocol.status import (
    About,
    DeviceStatus,
    NodeStatus,
    PoolStatus,
    Queue,
    SearchStatus,
    Totals,
    WorkerStatus,
)
from tunepool.protocol.types import Status


def status_of(coordinator: Coordinator, lobby: Lobby, about: About, now: float) -> PoolStatus:
    roster, tally = coordinator.roster, coordinator.roster.tally
    crews = [crew for node in roster.nodes.values() for crew in node.crews]
    batches = sum(len(search.ready) for search in coordinator.searches.values())
    return PoolStatus(
        about,
        tuple(_node(node, now) for node in roster.nodes.values()),
        tuple(
            DeviceStatus(crew.name, crew.node.name, crew.device, _device_state(crew), crew.restarts, crew.complaint)
            for crew in crews
            if crew.device is not None
        ),
        tuple(
            WorkerStatus(w.name, w.crew.node.name, w.crew.name if w.crew.device else None, _worker_state(w), w.client)
            for w in roster.workers.values()
        ),
        tuple(_search(coordinator, ticket, now) for ticket in lobby.tickets.values()),
        Queue(coordinator.compiles.queued, batches, lobby.queued_bytes),
        Totals(
            dict(tally.searches), dict(tally.trials), tally.restarts, tally.recycled, tally.nodes_lost, tally.refusals
        ),
    )


def _node(node: Node, now: float) -> NodeStatus:
    compilers = [crew for crew in node.crews if crew.device is None]
    cores, restarts = sum(crew.capacity for crew in compilers), sum(crew.restarts for crew in compilers)
    return NodeStatus(node.name, "leaving" if node.leaving else "up", cores, restarts, now - node.heard_at)


def _device_state(crew: Crew) -> str:
    if crew.node.leaving:
        return "leaving"
    if crew.out_of_service:
        return "out of service"
    return "busy" if any(worker.work is not None for worker in crew.workers) else "idle"


def _worker_state(worker: Worker) -> str:
    if worker.stopping or not worker.ready:
        return "stopping" if worker.stopping else "starting"
    if isinstance(worker.work, DeviceWork):
        return "loading" if worker.work.batch is None else "running"
    if worker.work is not None:
        return "compiling"
    return "standby" if worker.crew.device is not None and worker is not worker.crew.workers[0] else "idle"


def _search(coordinator: Coordinator, ticket: Ticket, now: float) -> SearchStatus:
    request, problem = ticket.request, ticket.request.problem
    search = coordinator.searches.get(request.search)
    statuses = [] if search is None else search.statuses
    if search is None or request.environment.client in coordinator.roster.paused:
        state = "waiting"
    elif search in coordinator.unstaffed_since:
        state = "no node"
    else:
        state = "racing" if ticket.finished and len(statuses) == ticket.configs else "screening"
    counts = ticket.configs, len(statuses), sum(status is not Status.OK for status in statuses)
    about = request.search, problem.name, problem.key, problem.model, request.environment.client
    return SearchStatus(*about, state, *counts, now - ticket.opened_at)
