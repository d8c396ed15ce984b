"""Guard bands are known bytes on both sides of each working copy. They show a store that is just out of bounds."""

import functools
from dataclasses import dataclass, field

import numpy
import torch

from tunepool.protocol.types import MemoryKind
from tunepool.runtime.backends.base import Backend

GUARD_BYTES = 64 << 10


@functools.cache
def _pattern() -> bytes:
    """Return bytes that are small floats of either sign, in any width, so that no sum or product leaves them unchanged.

    NaNs would be left unchanged, and would break a kernel that reads too far and multiplies by a mask.
    """
    generator = numpy.random.default_rng(0)
    # The first row is drawn from 0x21 up to 0x3C, and the second from 0 and 1.
    magnitudes, signs = generator.integers([[0x21], [0]], [[0x3C], [2]], (2, 2 * GUARD_BYTES), numpy.uint8)
    return bytes(magnitudes | signs << 7)


@dataclass
class _DeviceBands:
    """These are the bands in the memory of one torch device, which are all compared at once."""

    pattern: torch.Tensor
    regions: list[int] = field(default_factory=list)
    bands: list[torch.Tensor] = field(default_factory=list)  # two for each region
    expected: list[torch.Tensor] = field(default_factory=list)  # together these hold what the bands should


class GuardBands:
    """GuardBands fills the bands of one workspace, and finds those that a launch has changed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._by_device: dict[torch.device, _DeviceBands] = {}

    def add(self, region: int, before: torch.Tensor, after: torch.Tensor) -> None:
        """Fill the two bands around a region's working copy, and watch them from now on."""
        if before.device not in self._by_device:
            kind = MemoryKind.GPU if before.is_cuda else MemoryKind.HOST
            pattern = self._backend.allocate(kind, len(_pattern()))
            self._backend.write(pattern, _pattern())
            self._by_device[before.device] = _DeviceBands(pattern)
        watched = self._by_device[before.device]
        for band in (before, after):
            # No two bands are alike, or a kernel that copies too much would copy one onto another unnoticed.
            shift = len(watched.bands) * 1009 % GUARD_BYTES
            contents = watched.pattern[shift : shift + GUARD_BYTES]
            watched.expected.append(contents)
            watched.bands.append(band.copy_(contents))
        watched.regions.append(region)

    def first_change(self) -> tuple[int, str] | None:
        """Return the first region with a changed band, and a text that says where the changes are."""
        for watched in self._by_device.values():
            if len(watched.expected) > 1:
                watched.expected = [torch.cat(watched.expected)]
            found = torch.cat(watched.bands)
            expected = watched.expected[0]
            if not torch.equal(found, expected):
                changed = (found.cpu() != expected.cpu()).view(-1, 2, GUARD_BYTES).nonzero()
                index, is_after, _ = changed[0].tolist()
                offsets = changed[(changed[:, 0] == index) & (changed[:, 1] == is_after), 2]
                if is_after:
                    return watched.regions[index], f"up to {int(offsets[-1]) + 1} bytes past the end"
                return watched.regions[index], f"up to {GUARD_BYTES - int(offsets[0])} bytes before the start"
        return None
