"""What differs between kinds of device."""

from collections.abc import Callable
from typing import Protocol

import torch

from tunepool.protocol.jobs import Outcome, Place, Region
from tunepool.protocol.stopwatch import Stopwatch


class Backend(Protocol):
    def allocate(self, place: Place, size: int) -> torch.Tensor:
        """Uninitialized bytes, as near to the caller's `place` as this device has."""

    def copy_shared(self, region: Region, destination: torch.Tensor) -> bool:
        """Copy the region straight out of the caller's memory, if that is possible."""

    def write(self, destination: torch.Tensor, data: bytes) -> None: ...

    def synchronize(self) -> None: ...

    def stopwatch(self, work: Callable[[], object]) -> Stopwatch: ...

    def probe(self) -> Outcome | None:
        """What killed the context, or None if it is healthy."""

    def memory_short(self) -> bool: ...

    def give_memory_back(self) -> None: ...
