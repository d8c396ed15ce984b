"""What a coordinator says of itself."""

from dataclasses import dataclass

from tunepool.protocol.types import Device, Versions


@dataclass(frozen=True)
class NodeStatus:
    name: str
    state: str  # "up" or "leaving"
    cores: int
    restarts: int  # of its compile workers
    silent_seconds: float


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    node: str
    device: Device
    state: str  # "idle", "busy", "leaving" or "out of service"
    restarts: int
    complaint: str  # why its workers cannot start


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    node: str
    device: str | None  # None for a compile worker
    state: str  # "starting", "idle", "standby", "loading", "running", "compiling" or "stopping"
    client: str | None


@dataclass(frozen=True)
class SearchStatus:
    id: str
    name: str
    key: str
    model: str
    client: str
    state: str  # "waiting", "no node", "screening" or "racing"
    configs: int
    done: int
    failed: int
    seconds: float


@dataclass(frozen=True)
class Queue:
    compiles: int
    batches: int
    bytes: int


@dataclass(frozen=True)
class Totals:
    """Since the coordinator started."""

    searches: dict[str, int]  # by their ends: "done", "failed" or "cancelled"
    trials: dict[str, int]  # by status, counted when their search ends
    restarts: int  # workers that crashed, hung or were killed
    recycled: int
    nodes_lost: int
    refusals: int


@dataclass(frozen=True)
class About:
    versions: Versions
    addresses: tuple[str, ...]
    uptime_seconds: float
    draining: bool


@dataclass(frozen=True)
class PoolStatus:
    coordinator: About
    nodes: tuple[NodeStatus, ...]
    devices: tuple[DeviceStatus, ...]
    workers: tuple[WorkerStatus, ...]
    searches: tuple[SearchStatus, ...]
    queue: Queue
    totals: Totals
