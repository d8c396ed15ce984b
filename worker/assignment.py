"""What a node tells its templates."""

import enum
from dataclasses import dataclass

from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.types import Device


class Kind(str, enum.Enum):
    """A node has one template for each kind of worker that it needs."""

    COMPILE = "compile"
    CPU = "cpu"
    GPU = "gpu"

    @classmethod
    def of(cls, device: Device | None) -> "Kind":
        if device is None:
            return cls.COMPILE
        return cls.CPU if device.target is None else cls.GPU


@dataclass(frozen=True)
class Assignment:
    name: str
    endpoint: Endpoint
    device: Device | None
    visible_gpu: str
    locks: tuple[str, ...]  # the worker holds one of these files while it works
    scratch: str  # a folder in the node's, which it may make, and which is removed when it ends
    growth_bytes: int  # beyond this it asks to be replaced
