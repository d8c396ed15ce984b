"""These are the settings that each program of a pool gets from the process that starts it."""

from dataclasses import dataclass
from typing import ClassVar

from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.types import Device

WORKER_GROWTH_MIB = 2048  # the default of `NodeStartup.growth_mib`
REFUSED = 77  # the exit status of a node that its coordinator has refused


@dataclass(frozen=True)
class Startup:
    """A Startup holds one program's settings, and `module` names the program.

    The settings are passed in an environment variable, since any user can read a command line.
    """

    module: ClassVar[str]


@dataclass(frozen=True)
class CoordinatorStartup(Startup):
    """A client starts the coordinator of its private pool with these settings."""

    module: ClassVar[str] = "tunepool.coordinator"

    owner: int  # the pid of the client, or of its job's supervisor; the pool ends when that process does
    address: str
    home: str  # the folder of the store
    handover: str  # where the coordinator keeps the journal from which a successor resumes


@dataclass(frozen=True)
class NodeStartup(Startup):
    """A private pool, a daemon or the `tunepool` command starts a node with these settings."""

    module: ClassVar[str] = "tunepool.worker.node"

    owner: int | None  # the pid of the process with which the node ends, if there is one
    endpoint: Endpoint
    devices: tuple[Device, ...]
    cores: int | None = None  # None means all usable cores
    growth_mib: int = WORKER_GROWTH_MIB  # a worker whose memory grows by more is replaced
    folder: str | None = None  # the owner's temporary folder, which the node removes if it outlives the owner
    expects_gpus: bool = False  # it gets ready for workers on GPUs, although it has not been given any yet


@dataclass(frozen=True)
class JobSupervisorStartup(Startup):
    """The first process under `tunepool run` that needs a pool starts the supervisor of the job's pool with these."""

    module: ClassVar[str] = "tunepool.pool.job_supervisor"

    devices: tuple[Device, ...]  # the pool adds any others that a search names
    home: str  # the folder of the store
    cores: tuple[int, ...]  # those that the whole job may use
    path: tuple[str, ...]  # the import path of the pool's programs
    temporary_folder: str  # where the pool's private folder is made


@dataclass(frozen=True)
class RayRequest:
    """A RayRequest names a Ray cluster, and the devices that a client wants from it."""

    address: str
    devices: tuple[str, ...] | None  # "cuda" or "cpu", one for each node; None for every GPU that the cluster has


@dataclass(frozen=True)
class RayPoolStartup(Startup):
    """A client starts the program that runs its pool on a Ray cluster with these settings."""

    module: ClassVar[str] = "tunepool.daemon.ray_pool"

    owner: int  # the pid of the client
    address: str  # a Unix socket, in a folder that is removed if the owner dies
    home: str  # the folder of the store
    request: RayRequest
