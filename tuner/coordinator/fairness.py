"""Clients share devices and cores by these rules.

A worker serves one client, so a change of client costs a new worker and its setup. A client therefore keeps a device or
a core for a slice of time, after which it goes to the client that holds the fewest. `slice_end` and `claim_rank` are
those two rules.

`FairShare` applies them to one device at a time, and breaks ties by the time used, since one batch can hold a device
for long. `compiles.py` applies them to all cores at once, since it must also start only as many workers as there are
compiles waiting.

A "client" here is a worker key, so one client with two sets of compiler settings counts as two.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from tunepool.coordinator.workers import WorkerGroup

_SLICE_SECONDS = 2.0


def slice_end(now: float, setup_seconds: float) -> float:
    """Return when a slice that begins now ends. It lasts at least as long as its setup, so setup never dominates."""
    return now + max(_SLICE_SECONDS, setup_seconds)


def claim_rank(held: int, is_holder: bool) -> tuple[int, bool]:
    """Return the rank of a client's claim to a device or core, given how many others it holds. The lowest wins.

    The present holder wins a tie, which spares a new worker. Clients that hold no other take turns instead.
    """
    return held, held > 0 and not is_holder


@dataclass
class TimeSlice:
    """A TimeSlice is one client's hold on one device."""

    client: str
    began: float
    ends: float | None = None  # set when its first batch starts


class FairShare:
    """A FairShare decides which client each device serves next."""

    def __init__(self) -> None:
        self._seconds_used: dict[str, float] = {}  # by client
        self._slices: dict[WorkerGroup, TimeSlice] = {}

    def set_clients(self, clients: Collection[str]) -> None:
        """Say which clients have searches open. A new one starts level with the one that has used the least time."""
        used = self._seconds_used
        least = min((used[client] for client in clients if client in used), default=0)
        self._seconds_used = {client: used.get(client, least) for client in clients}
        self._slices = {group: each for group, each in self._slices.items() if each.client in clients}

    def choose(self, group: WorkerGroup, ready: Collection[str], now: float) -> str:
        """Return the client that the device serves next, among those that have a batch `ready` for it."""
        current = self._slices.get(group)
        holder = None
        if current is not None:
            holder = current.client
            has_time_left = current.ends is None or now < current.ends
            if holder in ready and (has_time_left or len(ready) == 1):
                return holder
        held = Counter(each.client for other, each in self._slices.items() if _is_alternative(other, group))
        chosen = min(ready, key=lambda client: (claim_rank(held[client], client == holder), self._seconds_used[client]))
        if chosen != holder:
            self._slices[group] = TimeSlice(chosen, began=now)
        return chosen

    def on_batch_started(self, group: WorkerGroup, now: float) -> None:
        """Start the clock of the device's slice, if this is its first batch."""
        current = self._slices[group]
        if current.ends is None:
            current.ends = slice_end(now, setup_seconds=now - current.began)

    def charge(self, client: str, seconds: float) -> None:
        """Add to the device time that a client has used."""
        if client in self._seconds_used:
            self._seconds_used[client] += seconds


def _is_alternative(other: WorkerGroup, group: WorkerGroup) -> bool:
    """Return whether `other` is another device that takes the same work as `group`."""
    assert other.device is not None and group.device is not None
    return other is not group and other.device.model == group.device.model and not other.node.leaving
