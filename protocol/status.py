"""These are the parts of the report that a coordinator sends a client in `StatusReport`."""

from dataclasses import dataclass

from tunepool.protocol.types import Device, Versions


@dataclass(frozen=True)
class NodeStatus:
    """A NodeStatus describes one node that has joined the coordinator."""

    name: str
    state: str  # "up" or "leaving"
    cores: int
    restarts: int  # how often its compile workers were restarted
    silent_seconds: float  # since the coordinator last heard from it


@dataclass(frozen=True)
class DeviceStatus:
    """A DeviceStatus describes one device of a node."""

    name: str
    node: str
    device: Device
    state: str  # "idle", "busy", "leaving" or "out of service"
    restarts: int
    complaint: str  # why its workers cannot start


@dataclass(frozen=True)
class WorkerStatus:
    """A WorkerStatus describes one compile worker or device worker."""

    name: str
    node: str
    device: str | None  # None for a compile worker
    state: str  # "starting", "idle", "standby", "loading", "running", "compiling" or "stopping"
    client: str | None


@dataclass(frozen=True)
class SearchStatus:
    """A SearchStatus describes one search that is waiting or running."""

    id: str
    name: str
    key: str
    model: str
    client: str  # "KEY@HOST:PID:TOKEN", without the key's name over a Unix socket
    state: str  # "waiting", "no node", "screening" or "racing"
    configs: int
    done: int
    failed: int
    seconds: float
    device_seconds: float
    ahead: int  # how many searches it is queued behind


@dataclass(frozen=True)
class Queue:
    """A Queue measures the work that the coordinator holds for its clients."""

    compiles: int
    batches: int
    bytes: int


@dataclass(frozen=True)
class Totals:
    """Totals count the events since the coordinator started."""

    searches: dict[str, int]  # by how they ended: "done", "failed" or "cancelled"
    trials: dict[str, int]  # by status, counted when their search ends
    restarts: int  # workers that crashed, hung or were killed
    recycled: int  # workers that were replaced at their own request
    nodes_lost: int
    refusals: int


@dataclass(frozen=True)
class CoordinatorInfo:
    """A CoordinatorInfo describes the coordinator's own process."""

    versions: Versions
    addresses: tuple[str, ...]
    uptime_seconds: float
    draining: bool


@dataclass(frozen=True)
class PoolStatus:
    """A PoolStatus is a snapshot of a whole pool, which `tunepool status` prints."""

    coordinator: CoordinatorInfo
    nodes: tuple[NodeStatus, ...]
    devices: tuple[DeviceStatus, ...]
    workers: tuple[WorkerStatus, ...]
    searches: tuple[SearchStatus, ...]
    queue: Queue
    totals: Totals
