"""Guard bands: known bytes on both sides of each working copy, which show a store that is just out of bounds."""

import functools
from collections import defaultdict

import numpy
import torch

from tunepool.protocol.types import MemoryKind
from tunepool.worker.device.backend import Backend

GUARD_BYTES = 64 << 10


@functools.cache
def _pattern() -> bytes:
    """As floats of any width these are small and of either sign, so that no sum or product leaves them as they are.

    NaNs would do that, and would spoil a kernel that reads too far and multiplies by a mask.
    """
    chance = numpy.random.default_rng(0)
    magnitudes, signs = chance.integers([[0x21], [0]], [[0x3C], [2]], (2, 2 * GUARD_BYTES), numpy.uint8)
    return bytes(magnitudes | signs << 7)


class Guards:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._patterns: dict[torch.device, torch.Tensor] = {}
        self._bands: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._regions: defaultdict[torch.device, list[int]] = defaultdict(list)
        self._expected: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)

    def post(self, region: int, before: torch.Tensor, after: torch.Tensor) -> None:
        device = before.device
        if device not in self._patterns:
            self._patterns[device] = self._backend.allocate(
                MemoryKind.GPU if before.is_cuda else MemoryKind.HOST, len(_pattern())
            )
            self._backend.write(self._patterns[device], _pattern())
        for band in (before, after):
            # No two bands are alike, or a kernel that copies too much would copy one onto another unnoticed.
            shift = len(self._bands[device]) * 1009 % GUARD_BYTES
            self._expected[device].append(self._patterns[device][shift : shift + GUARD_BYTES])
            self._bands[device].append(band.copy_(self._expected[device][-1]))
        self._regions[device].append(region)

    def breach(self) -> tuple[int, str] | None:
        """The first region with a changed band, and where the changes are."""
        for device, bands in self._bands.items():
            if len(parts := self._expected[device]) > 1:
                parts[:] = [torch.cat(parts)]
            found, expected = torch.cat(bands), parts[0]
            if not torch.equal(found, expected):
                changed = (found.cpu() != expected.cpu()).view(-1, 2, GUARD_BYTES).nonzero()
                index, is_after, _ = changed[0].tolist()
                offsets = changed[(changed[:, 0] == index) & (changed[:, 1] == is_after), 2]
                if is_after:
                    return self._regions[device][index], f"up to {int(offsets[-1]) + 1} bytes past the end"
                return self._regions[device][index], f"up to {GUARD_BYTES - int(offsets[0])} bytes before the start"
        return None
