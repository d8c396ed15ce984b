"""What the programs of a pool are told as they start."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from typing import ClassVar, TypeVar

import msgspec

from tunepool.protocol import settings
from tunepool.protocol.jobs import Device
from tunepool.protocol.routes import Route

WORKER_GROWTH_MIB = 2048
REFUSED = 77  # the exit status of a node that its coordinator will not have
_Self = TypeVar("_Self", bound="Startup")


@dataclass(frozen=True)
class Startup:
    """It goes through the environment, since any user can read a command line."""

    module: ClassVar[str]

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", self.module]

    @property
    def environment(self) -> dict[str, str]:
        return settings.for_program(json.dumps(asdict(self)), import_path())

    @classmethod
    def take(cls: type[_Self]) -> _Self:
        return msgspec.convert(json.loads(settings.take_startup()), cls)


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
    route: Route
    devices: tuple[Device, ...]
    cores: int | None = None  # None: all that are usable
    growth_mib: int = WORKER_GROWTH_MIB  # a worker that grows by more is replaced
    folder: str | None = None  # the owner's, for temporary files; the node removes it if it outlives the owner


def import_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(entry) for entry in sys.path)
