"""Guard bands are known bytes on both sides of each working copy. They show a store that is just out of bounds."""

import functools

import numpy
import torch

from tunepool.protocol.types import MemoryKind
from tunepool.runtime.backends.base import Backend
from tunepool.worker.device.differences import Pair, differences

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


class GuardBands:
    """GuardBands fills the bands of one workspace, and finds those that a launch has changed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._patterns: dict[torch.device, torch.Tensor] = {}
        self.pairs: list[Pair] = []  # each band with what it should hold; a region has two
        self._regions: list[int] = []

    def add(self, region: int, before: torch.Tensor, after: torch.Tensor) -> None:
        """Fill the two bands around a region's working copy, and watch them from now on."""
        if before.device not in self._patterns:
            kind = MemoryKind.GPU if before.is_cuda else MemoryKind.HOST
            self._patterns[before.device] = self._backend.allocate(kind, len(_pattern()))
            self._backend.write(self._patterns[before.device], _pattern())
        for band in (before, after):
            # No two bands are alike, or a kernel that copies too much would copy one onto another unnoticed.
            shift = len(self.pairs) * 1008 % GUARD_BYTES  # a multiple of 16, which is the quickest to compare
            contents = self._patterns[before.device][shift : shift + GUARD_BYTES]
            self.pairs.append((band.copy_(contents), contents))
        self._regions.append(region)

    def first_change(self) -> tuple[int, str] | None:
        """Return the first region with a changed band, and a text that says where the changes are."""
        changed = differences(self.pairs)
        if not any(changed):
            return None
        index = changed.index(True)
        band, contents = self.pairs[index]
        offsets = (band.cpu() != contents.cpu()).nonzero()
        region = self._regions[index // 2]
        if index % 2:
            return region, f"up to {int(offsets[-1]) + 1} bytes past the end"
        return region, f"up to {GUARD_BYTES - int(offsets[0])} bytes before the start"
