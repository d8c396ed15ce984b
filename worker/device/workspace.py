"""A worker's copies of one search's inputs."""

import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from tunepool.protocol.jobs import Blob, Place, Region
from tunepool.protocol.payload import memory
from tunepool.worker.device.backend import Backend

# Room around each copy, so that a store just out of bounds lands in nobody's data.
_GUARD_BYTES = 64 << 10
_ALIGNMENT = 1024
_COMPARED_AT_ONCE = 16 << 20  # elements; a comparison allocates a byte for each


class _Copy:
    """One region twice: the working copy that candidates see, and the pristine one that restores it."""

    def __init__(self, backend: Backend, region: Region) -> None:
        words = -(-region.size // 8)
        self.pristine = backend.allocate(region.place, words * 8)
        self.pristine[region.size :] = 0
        self._arena = backend.allocate(region.place, 2 * _GUARD_BYTES + _ALIGNMENT + words * 8)
        self._start = _GUARD_BYTES + (region.address - self._arena.data_ptr()) % _ALIGNMENT
        self._working = self._arena[self._start : self._start + words * 8]
        kind = torch.int64 if self._start % 8 == 0 else torch.uint8
        self._pieces = [each.view(kind).split(_COMPARED_AT_ONCE) for each in (self._working, self.pristine)]
        self._pristine_words = self.pristine.view(torch.int64)
        self.changed = False

    def view(self, offset: int, size: int) -> torch.UntypedStorage:
        start = self._start + offset
        storage: torch.UntypedStorage = self._arena.untyped_storage()[start : start + size]
        return storage

    def restore(self) -> None:
        self._working.copy_(self.pristine)

    def differs(self) -> bool:
        return not all(map(torch.equal, *self._pieces))

    def checksum(self) -> torch.Tensor:
        return self._pristine_words.sum()


class Workspace:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._copies: list[_Copy] = []
        self._checksums: list[int] = []
        self._arrays: list[tuple[Any, Any]] = []  # those made here, each with its pristine copy

    def fill(self, regions: tuple[Region, ...], contents: tuple[Blob, ...] | None) -> bool:
        """Copy the caller's regions. Return False if that takes contents that were not given."""
        for index, region in enumerate(regions):
            copy = _Copy(self._backend, region)
            if not self._backend.copy_shared(region, copy.pristine):
                if contents is None:
                    return False
                self._backend.write(copy.pristine, contents[index].data)
            self._keep(copy)
        return True

    def take_over(self, made_here: object) -> None:
        """Move the tensors of arguments that were made in this worker onto copies that can be restored."""
        found = list(_buffers_in(made_here, set()))
        self._arrays = [(a, a.copy()) for a in found if isinstance(a, numpy.ndarray) and a.flags.writeable]
        tensors = [(t, memory.storage_span(t.untyped_storage())) for t in found if isinstance(t, torch.Tensor)]
        regions = memory.merged([span for _, span in tensors])
        first = len(self._copies)
        for region in regions:
            self._keep(_Copy(self._backend, Region(region.place, region.address, region.size)))
        for tensor, span in tensors:
            if span.size and (position := memory.locate(span, regions)):
                copy, offset = self._copies[first + position[0]], position[1]
                copy.pristine[offset : offset + span.size] = memory.as_bytes(tensor.untyped_storage())
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = tensor.new_empty(0).set_(copy.view(offset, span.size), *layout)
        for copy in self._copies[first:]:
            copy.restore()
        self._checksums = self._measure()

    def _keep(self, copy: _Copy) -> None:
        copy.restore()
        self._copies.append(copy)
        self._checksums.append(int(copy.checksum()))

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage:
        return self._copies[region].view(offset, size)

    def upload(self, place: Place, data: bytes) -> torch.UntypedStorage:
        buffer = self._backend.allocate(place, len(data))
        if data:
            self._backend.write(buffer, data)
        return buffer.untyped_storage()

    def note_changes(self) -> None:
        """Find the copies that candidates write to. From now on `restore` covers them."""
        for copy in self._copies:
            copy.changed = copy.changed or copy.differs()

    def restore(self) -> None:
        for copy in self._copies:
            if copy.changed:
                copy.restore()
        for array, pristine in self._arrays:
            numpy.copyto(array, pristine)

    def intact(self) -> bool:
        """Whether no stray store has hit a pristine copy."""
        return self._measure() == self._checksums

    def _measure(self) -> list[int]:
        queued = [copy.checksum() for copy in self._copies]
        return [int(checksum) for checksum in queued]


def _buffers_in(value: Any, seen: set[int]) -> Iterator[object]:
    if id(value) in seen or isinstance(value, type | types.ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor | numpy.ndarray):
        if isinstance(value, numpy.ndarray) or (value.layout is torch.strided and not value.is_meta):
            yield value
        return
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    for item in value:
        yield from _buffers_in(item, seen)


def warm_up(backend: Backend, place: Place) -> None:
    """Load the kernels that a workspace and a stopwatch use, so that a standby is ready at once."""
    workspace = Workspace(backend)
    size = 1 << 20
    workspace.fill((Region(place, 0, size),), (Blob(bytes(size)),))
    workspace.note_changes()
    backend.stopwatch(workspace.intact).sample(workspace.restore)
