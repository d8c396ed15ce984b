"""A worker's copies of one search's inputs."""

import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from tunepool.protocol.jobs import Blob, Place, Region
from tunepool.protocol.payload import memory
from tunepool.protocol.payload.views import View, is_plain_tensor
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.guards import GUARD_BYTES, Guards

_ALIGNMENT = 1024
_COMPARED_AT_ONCE = 16 << 20  # elements; a comparison allocates a byte for each


class Copy:
    """One region twice: the working copy that candidates see, and the pristine one that restores it."""

    def __init__(self, working: torch.Tensor, pristine: torch.Tensor) -> None:
        self.working, self.pristine = working, pristine
        self.changed = False
        kind = torch.uint8 if len(working) % 8 or working.storage_offset() % 8 else torch.int64
        self._pieces = [each.view(kind).split(_COMPARED_AT_ONCE) for each in (working, pristine)]

    def restore(self) -> None:
        self.working.copy_(self.pristine)

    def differs(self) -> bool:
        return not all(map(torch.equal, *self._pieces))


class Workspace:
    def __init__(self, backend: Backend) -> None:
        self.copies: list[Copy] = []
        self.views: list[View] = []
        self._backend = backend
        self._guards = Guards(backend)
        self._pristine_words: list[torch.Tensor] = []
        self._checksums: list[int] = []
        self._borrowed: list[object] = []  # arrays whose own memory is a working copy

    def fill(self, regions: tuple[Region, ...], contents: tuple[Blob, ...] | None) -> bool:
        """Copy the caller's regions. Return False if that takes contents that were not given."""
        for index, region in enumerate(regions):
            copy = self._add(region.place, self._guarded(region))
            if not self._backend.copy_shared(region, copy.pristine):
                if contents is None:
                    return False
                self._backend.write(copy.pristine, contents[index].data)
            copy.restore()
        self._checksums = self._measure()
        return True

    def take_over(self, made_here: dict[str, object]) -> None:
        """Give copies to arguments that were made in this worker. Tensors move between guards; arrays cannot."""
        buffers = [(name, buffer) for name, value in made_here.items() for buffer in _buffers_in(value, set())]
        arrays = [(memory.array_span(a), a) for _, a in buffers if isinstance(a, numpy.ndarray)]
        tensors = [(memory.storage_span(t.untyped_storage()), t) for _, t in buffers if isinstance(t, torch.Tensor)]
        regions = memory.merged([span for span, _ in arrays + tensors])
        self._borrowed += [array for _, array in arrays]
        first = len(self.copies)
        for view in memory.views_over(buffers, regions):
            self.views.append(View(view.argument, first + view.region, view.offset, view.layout))
        for region in regions:
            if any(memory.locate(span, [region]) for span, _ in arrays):
                copy = self._add(region.place, torch.frombuffer(region.on_host(), dtype=torch.uint8))
                copy.pristine.copy_(copy.working)
                continue
            copy = self._add(region.place, self._guarded(Region(region.place, region.address, region.size)))
            for span, tensor in tensors:
                if position := memory.locate(span, [region]):
                    offset = position[1]
                    copy.pristine[offset : offset + span.size] = memory.as_bytes(tensor.untyped_storage())
                    storage = self.view(len(self.copies) - 1, offset, span.size)
                    tensor.data = tensor.new_empty(0).set_(
                        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
                    )
            copy.restore()
        self._checksums = self._measure()

    def _guarded(self, region: Region) -> torch.Tensor:
        """Room for a working copy, aligned as the region is."""
        arena = self._backend.allocate(region.place, 2 * GUARD_BYTES + _ALIGNMENT + region.size)
        start = GUARD_BYTES + (region.address - arena.data_ptr()) % _ALIGNMENT
        end = start + region.size
        self._guards.post(len(self.copies), arena[start - GUARD_BYTES : start], arena[end : end + GUARD_BYTES])
        return arena[start:end]

    def _add(self, place: Place, working: torch.Tensor) -> Copy:
        padded = self._backend.allocate(place, -(-len(working) // 8) * 8)
        self._pristine_words.append(padded.view(torch.int64))
        self.copies.append(Copy(working, padded[: len(working)]))
        return self.copies[-1]

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage:
        working = self.copies[region].working
        start = int(working.storage_offset()) + offset
        storage: torch.UntypedStorage = working.untyped_storage()[start : start + size]
        return storage

    def upload(self, place: Place, data: bytes) -> torch.UntypedStorage:
        buffer = self._backend.allocate(place, len(data))
        if data:
            self._backend.write(buffer, data)
        return buffer.untyped_storage()

    def note_changes(self) -> None:
        """Find the copies that candidates write to. From now on `restore` covers them."""
        for copy in self.copies:
            copy.changed = copy.changed or copy.differs()

    def restore(self) -> None:
        for copy in self.copies:
            if copy.changed:
                copy.restore()

    def damage(self) -> str | None:
        """What a store out of bounds has hit, if anything."""
        if (breach := self._guards.breach()) is not None:
            region, where = breach
            names = dict.fromkeys(view.argument for view in self.views if view.region == region)
            return f"wrote out of bounds, {where} of the storage of {' and '.join(names) or 'an input'}"
        if self._measure() != self._checksums:
            return "a store out of bounds changed the worker's pristine copy of the inputs"
        return None

    def _measure(self) -> list[int]:
        queued = [words.sum() for words in self._pristine_words]
        return [int(checksum) for checksum in queued]


def _buffers_in(value: Any, seen: set[int]) -> Iterator[object]:
    if id(value) in seen or isinstance(value, type | types.ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, numpy.ndarray):
        yield from [value] if value.flags.writeable and memory.is_plain_array(numpy.asarray(value)) else []
        return
    if isinstance(value, torch.Tensor):
        yield from [value] if is_plain_tensor(value) else []
        return
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    for item in value:
        yield from _buffers_in(item, seen)
