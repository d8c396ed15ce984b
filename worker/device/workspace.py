"""A worker's copies of one search's inputs."""

import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.payload.tensors import (
    View,
    array_span,
    as_bytes,
    is_plain_array,
    is_plain_tensor,
    locate,
    merged,
    storage_span,
    views_over,
)
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.copies import BlockCopy, Fetch, MostlyWritten, WholeCopy
from tunepool.worker.device.guards import GUARD_BYTES, Guards
from tunepool.worker.device.pages import over_storage

_ALIGNMENT = 1024
LARGE_BYTES = 1 << 30  # from this size, a second copy costs more in memory than hashing its blocks does in time


class _NotShared(RuntimeError):
    """The caller's memory cannot be reached by CUDA IPC."""


class Workspace:
    def __init__(self, backend: Backend) -> None:
        self.copies: list[WholeCopy | BlockCopy] = []
        self.places: list[MemoryKind] = []  # of each copy
        self.views: list[View] = []
        self.tensors: list[torch.Tensor] = []  # all those among the inputs, as candidates see them
        self._backend = backend
        self._guards = Guards(backend)
        self._borrowed: list[object] = []  # arrays whose own memory is a working copy

    def fill(self, regions: tuple[Region, ...], contents: tuple[Blob, ...] | None) -> bool:
        """Copy the caller's regions. Return False if that takes contents that were not given."""
        for index, region in enumerate(regions):
            fetch = functools.partial(_fetch, self._backend, region, None if contents is None else contents[index])
            try:
                self.copies.append(self._copy_of(region, fetch))
            except _NotShared:
                return False
            self.places.append(region.kind)
        return True

    def _copy_of(self, region: Region, fetch: Fetch) -> WholeCopy | BlockCopy:
        working = self._guarded(region)
        if region.kind is MemoryKind.GPU and region.size >= LARGE_BYTES and region.address % 16 == 0:
            fetch(working, [(0, 0, region.size)])
            return BlockCopy(working, fetch)
        copy = self._fetched_whole(region.kind, working, fetch)
        copy.restore()
        return copy

    def _fetched_whole(self, place: MemoryKind, working: torch.Tensor, fetch: Fetch) -> WholeCopy:
        copy = self._whole(place, working)
        fetch(copy.pristine, [(0, 0, len(working))])
        copy.expected_checksum = int(copy.checksum())
        return copy

    def take_over(self, made_here: dict[str, object]) -> None:
        """Give copies to arguments that were made in this worker. Tensors move between guards; arrays cannot."""
        buffers = [(name, buffer) for name, value in made_here.items() for buffer in _buffers_in(value, set())]
        arrays = [(array_span(a), a) for _, a in buffers if isinstance(a, numpy.ndarray)]
        tensors = [(storage_span(t.untyped_storage()), t) for _, t in buffers if isinstance(t, torch.Tensor)]
        regions = merged([span for span, _ in arrays + tensors])
        self._borrowed += [array for _, array in arrays]
        self.tensors += [tensor for _, tensor in tensors]
        first = len(self.copies)
        for view in views_over(buffers, regions):
            self.views.append(View(view.argument, first + view.region, view.offset, view.layout))
        for region in regions:
            self.places.append(region.kind)
            if any(locate(span, [region]) for span, _ in arrays):
                copy = self._whole(region.kind, torch.frombuffer(region.on_host(), dtype=torch.uint8))
                self.copies.append(copy)
                copy.pristine.copy_(copy.working)
            else:
                copy = self._whole(region.kind, self._guarded(Region(region.kind, region.address, region.size)))
                self.copies.append(copy)
                for span, tensor in tensors:
                    if position := locate(span, [region]):
                        self._move(tensor, copy, position[1])
                copy.restore()
            copy.expected_checksum = int(copy.checksum())

    def _move(self, tensor: torch.Tensor, copy: WholeCopy, offset: int) -> None:
        """Put a tensor's storage into the latest copy."""
        original = as_bytes(tensor.untyped_storage())
        copy.pristine[offset : offset + len(original)] = original
        storage = self.view(len(self.copies) - 1, offset, len(original))
        if tensor.is_cuda and not copy.working.is_cuda:
            storage = self.cuda_view(storage)
        tensor.data = over_storage(tensor, storage)

    def _guarded(self, region: Region) -> torch.Tensor:
        """Room for a working copy, aligned as the region is."""
        arena = self._backend.allocate(region.kind, 2 * GUARD_BYTES + _ALIGNMENT + region.size)
        start = GUARD_BYTES + (region.address - arena.data_ptr()) % _ALIGNMENT
        end = start + region.size
        self._guards.post(len(self.copies), arena[start - GUARD_BYTES : start], arena[end : end + GUARD_BYTES])
        return arena[start:end]

    def _whole(self, place: MemoryKind, working: torch.Tensor) -> WholeCopy:
        return WholeCopy(working, self._backend.allocate(place, -(-len(working) // 8) * 8))

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage:
        working = self.copies[region].working
        start = int(working.storage_offset()) + offset
        storage: torch.UntypedStorage = working.untyped_storage()[start : start + size]
        return storage

    def upload(self, place: MemoryKind, data: bytes) -> torch.UntypedStorage:
        buffer = self._backend.allocate(place, len(data))
        if data:
            self._backend.write(buffer, data)
        return buffer.untyped_storage()

    def cuda_view(self, pinned: torch.UntypedStorage) -> torch.UntypedStorage:
        return self._backend.cuda_view(as_bytes(pinned)).untyped_storage()

    def note_changes(self) -> None:
        """Find the copies that candidates write to. From now on `restore` covers them."""
        for region, copy in enumerate(self.copies):
            try:
                copy.note_changes()
            except MostlyWritten:
                assert isinstance(copy, BlockCopy)
                self.copies[region] = self._fetched_whole(MemoryKind.GPU, copy.working, copy.fetch)
                self.copies[region].changed = True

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
        queued = [copy.checksum() for copy in self.copies]
        if list(map(int, queued)) != [copy.expected_checksum for copy in self.copies]:
            return "a store out of bounds changed the worker's pristine copy of the inputs"
        return None


def _fetch(
    backend: Backend, region: Region, contents: Blob | None, destination: torch.Tensor, pieces: Sequence[Piece]
) -> None:
    if backend.copy_shared(region, destination, pieces):
        return
    if contents is None:
        raise _NotShared("the caller's memory cannot be read by CUDA IPC")
    for source, offset, size in pieces:
        backend.write(destination[offset : offset + size], contents.data[source : source + size])


def _buffers_in(value: Any, seen: set[int]) -> Iterator[object]:
    if id(value) in seen or isinstance(value, type | types.ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, numpy.ndarray):
        yield from [value] if value.flags.writeable and is_plain_array(numpy.asarray(value)) else []
        return
    if isinstance(value, torch.Tensor):
        yield from [value] if is_plain_tensor(value) else []
        return
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    for item in value:
        yield from _buffers_in(item, seen)
