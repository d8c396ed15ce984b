"""What the programs of a pool are told as they start."""

from dataclasses import dataclass
from typing import ClassVar

from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.types import Device

WORKER_GROWTH_MIB = 2048
REFUSED = 77  # the exit status of a node that its coordinator will not have


@dataclass(frozen=True)
class Startup:
    """It goes through the environment, since any user can read a command line."""

    module: ClassVar[str]


@dataclass(frozen=True)
class CoordinatorStartup(Startup):
    """Of a private pool."""

    module: ClassVar[str] = "tunepool.coordinator"

    owner: int  # the process whose end is also the pool's
    address: str
    home: str
    handover: str  # where a coordinator leaves what its successor needs


@dataclass(frozen=True)
class NodeStartup(Startup):
    module: ClassVar[str] = "tunepool.worker.node"

    owner: int | None
    endpoint: Endpoint
    devices: tuple[Device, ...]
    cores: int | None = None  # None: all that are usable
    growth_mib: int = WORKER_GROWTH_MIB  # a worker that grows by more is replaced
    folder: str | None = None  # the owner's, for temporary files; the node removes it if it outlives the owner


@dataclass(frozen=True)
class RayRequest:
    address: str
    devices: tuple[str, ...] | None  # "cuda" or "cpu", one for each node; None for every GPU that the cluster has


@dataclass(frozen=True)
class RayPoolStartup(Startup):
    module: ClassVar[str] = "tunepool.daemon.ray_pool"

    owner: int
    address: str  # a Unix socket, in a folder that is removed if the owner dies
    home: str
    request: RayRequest
