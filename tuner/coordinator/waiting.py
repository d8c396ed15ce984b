"""This module works out which of a daemon's searches are queued, for what, and behind how many others."""

from collections import defaultdict
from collections.abc import Iterator

from tunepool.coordinator.admission import AdmissionQueue
from tunepool.coordinator.devices import can_serve
from tunepool.coordinator.room import Room
from tunepool.coordinator.scheduler import Scheduler
from tunepool.coordinator.search import ActiveSearch
from tunepool.coordinator.workers import WorkerGroup
from tunepool.protocol.messages import Queued, WaitsFor

# Clients that share a device take turns all the time. Only a wait beyond one turn of each other client is reported.
_LONGER_THAN_A_TURN = 3.0
_MOST_TURNS = 3  # a longer wait is reported however many clients there are


def queued_searches(room: Room, admission: AdmissionQueue, scheduler: Scheduler, now: float) -> dict[str, Queued]:
    """Return the place of each search that waits for others, by its id."""
    places = [*_waiting_for_room(room), *_waiting_for_the_same_key(admission), *_waiting_for_workers(scheduler, now)]
    return {place.search: place for place in places if place.ahead}


def _waiting_for_room(room: Room) -> Iterator[Queued]:
    ahead = sum(not reservation.is_waiting for reservation in room.reservations.values())
    for reservation in room.reservations.values():
        if reservation.is_waiting:
            yield Queued(reservation.request.search, ahead, WaitsFor.ROOM)
            ahead += 1


def _waiting_for_the_same_key(admission: AdmissionQueue) -> Iterator[Queued]:
    for search, pending in admission.searches.items():
        if pending.admitted_at is None:
            yield Queued(search, admission.count_ahead(pending), WaitsFor.SAME_KEY)


def _waiting_for_workers(scheduler: Scheduler, now: float) -> Iterator[Queued]:
    """Yield the searches whose clients have had no worker for a while, since other clients hold them.

    Workers go to each client in turn, so a client counts as one search ahead however many it has open.
    """
    served_at: defaultdict[str, float] = defaultdict(float)  # by client
    for search, moment in scheduler.served_at.items():
        served_at[search.client] = max(served_at[search.client], moment)
    other_clients = max(1, len(served_at) - 1)
    patience = _LONGER_THAN_A_TURN * min(other_clients, _MOST_TURNS)
    needs = {
        search: _groups_needed(scheduler, search)
        for search in scheduler.searches.values()
        if now - served_at[search.client] > patience
    }
    for search, groups in needs.items():
        holders = {worker.client for group in groups for worker in group.workers if worker.work is not None}
        if not holders:
            continue
        waiting_longer = {
            other.client
            for other, its_groups in needs.items()
            if served_at[other.client] < served_at[search.client] and not groups.isdisjoint(its_groups)
        }
        waits_for = WaitsFor.CORE if all(group.device is None for group in groups) else WaitsFor.DEVICE
        yield Queued(search.request.search, len((holders | waiting_longer) - {search.client}), waits_for)


def _groups_needed(scheduler: Scheduler, search: ActiveSearch) -> set[WorkerGroup]:
    """Return the groups of which one must take the search's next piece of work."""
    registry = scheduler.registry
    if search.waits_for_a_compile and not search.ready:
        return set(registry.compilers_for(search))
    return {group for group in registry.devices.values() if search.wants_a_device and can_serve(group, search)}
