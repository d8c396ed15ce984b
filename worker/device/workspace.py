"""A worker runs every config on its own copies of the caller's inputs, which this module makes and restores."""

import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends.base import Backend, round_up
from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.payload.arguments import DICT, OBJECT, SEQUENCE, children
from tunepool.runtime.payload.tensors import (
    Span,
    View,
    array_span,
    as_bytes,
    is_plain_array,
    is_plain_tensor,
    locate,
    merge_spans,
    over_storage,
    storage_span,
    views_over,
)
from tunepool.worker.device.copies import BlockCopy, Fetch, NeedsWholeCopy, WholeCopy
from tunepool.worker.device.differences import differences
from tunepool.worker.device.guard_bands import GUARD_BYTES, GuardBands

_ALIGNMENT = 1024
LARGE_BYTES = 1 << 30  # from this size, a second copy costs more in memory than hashing its blocks does in time


class _NotShared(RuntimeError):
    """The caller's memory cannot be reached by CUDA IPC."""


class Workspace:
    """A Workspace holds a worker's copies of one search's inputs: one for each region, between guard bands."""

    def __init__(self, backend: Backend) -> None:
        self.copies: list[WholeCopy | BlockCopy] = []
        self.memory_kinds: list[MemoryKind] = []  # one for each copy
        self.views: list[View] = []
        self.tensors: list[torch.Tensor] = []  # all tensors among the inputs, as configs see them
        self._backend = backend
        self._bands = GuardBands(backend)
        self._borrowed: list[object] = []  # arrays whose own memory is a working copy

    def fill(self, regions: tuple[Region, ...], contents: tuple[Blob, ...] | None) -> bool:
        """Copy the caller's regions. Return False if that takes contents that were not given."""
        for index, region in enumerate(regions):
            sent = None if contents is None else contents[index]
            fetch = functools.partial(_fetch, self._backend, region, sent)
            try:
                self.copies.append(self._copy_of(region, fetch))
            except _NotShared:
                return False
            self.memory_kinds.append(region.kind)
        return True

    def _copy_of(self, region: Region, fetch: Fetch) -> WholeCopy | BlockCopy:
        working = self._allocate_guarded(region)
        if region.kind is MemoryKind.GPU and region.size >= LARGE_BYTES and region.address % 16 == 0:
            fetch(working, [(0, 0, region.size)])
            return BlockCopy(working, fetch)
        copy = self._fetched_whole(region.kind, working, fetch)
        working.copy_(copy.pristine)
        return copy

    def _fetched_whole(self, kind: MemoryKind, working: torch.Tensor, fetch: Fetch) -> WholeCopy:
        copy = self._whole(kind, working)
        fetch(copy.pristine, [(0, 0, len(working))])
        copy.expected_checksum = int(copy.checksum())
        return copy

    def take_over(self, made_here: dict[str, object]) -> None:
        """Make copies of arguments that were made in this worker. Tensors move between bands; arrays cannot."""
        buffers = [(name, buffer) for name, value in made_here.items() for buffer in _buffers_in(value, set())]
        arrays = [(array_span(each), each) for _, each in buffers if isinstance(each, numpy.ndarray)]
        tensors = [
            (storage_span(each.untyped_storage()), each) for _, each in buffers if isinstance(each, torch.Tensor)
        ]
        regions = merge_spans([span for span, _ in arrays + tensors])
        self._borrowed += [array for _, array in arrays]
        self.tensors += [tensor for _, tensor in tensors]
        first = len(self.copies)
        for view in views_over(buffers, regions):
            self.views.append(View(view.argument, first + view.region, view.offset, view.layout))
        for region in regions:
            if any(locate(span, [region]) for span, _ in arrays):
                copy = self._add_copy_in_place(region)
            else:
                copy = self._add_copy_between_bands(region, tensors)
            copy.expected_checksum = int(copy.checksum())
            self.memory_kinds.append(region.kind)

    def _add_copy_in_place(self, region: Span) -> WholeCopy:
        """Use this worker's own host memory as the region's working copy."""
        copy = self._whole(region.kind, torch.frombuffer(region.on_host(), dtype=torch.uint8))
        self.copies.append(copy)
        copy.pristine.copy_(copy.working)
        return copy

    def _add_copy_between_bands(self, region: Span, tensors: list[tuple[Span, torch.Tensor]]) -> WholeCopy:
        """Give the region a new working copy, and move those of the tensors there that lie in it."""
        working = self._allocate_guarded(Region(region.kind, region.address, region.size))
        copy = self._whole(region.kind, working)
        self.copies.append(copy)
        for span, tensor in tensors:
            position = locate(span, [region])
            if position is not None:
                _, offset = position
                self._move(tensor, copy, offset)
        working.copy_(copy.pristine)
        return copy

    def _move(self, tensor: torch.Tensor, copy: WholeCopy, offset: int) -> None:
        """Put a tensor's storage into the latest copy."""
        original = as_bytes(tensor.untyped_storage())
        copy.pristine[offset : offset + len(original)] = original
        storage = self.view(len(self.copies) - 1, offset, len(original))
        if tensor.is_cuda and not copy.working.is_cuda:
            storage = self.cuda_view(storage)
        tensor.data = over_storage(tensor, storage)

    def _allocate_guarded(self, region: Region) -> torch.Tensor:
        """Return memory for a working copy, between guard bands, and aligned as the region is."""
        arena = self._backend.allocate(region.kind, 2 * GUARD_BYTES + _ALIGNMENT + region.size)
        start = GUARD_BYTES + (region.address - arena.data_ptr()) % _ALIGNMENT
        end = start + region.size
        self._bands.add(len(self.copies), arena[start - GUARD_BYTES : start], arena[end : end + GUARD_BYTES])
        return arena[start:end]

    def _whole(self, kind: MemoryKind, working: torch.Tensor) -> WholeCopy:
        return WholeCopy(working, self._backend.allocate(kind, round_up(len(working), 8)))

    def views_of(self, region: int) -> list[View]:
        """Return the views that lie in one region."""
        return [view for view in self.views if view.region == region]

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage:
        """Return a part of a working copy as a storage of its own."""
        working = self.copies[region].working
        start = int(working.storage_offset()) + offset
        storage: torch.UntypedStorage = working.untyped_storage()[start : start + size]
        return storage

    def upload(self, kind: MemoryKind, data: bytes) -> torch.UntypedStorage:
        """Return a new storage with these bytes, for a tensor that lies outside all regions."""
        buffer = self._backend.allocate(kind, len(data))
        if data:
            self._backend.write(buffer, data)
        return buffer.untyped_storage()

    def cuda_view(self, pinned: torch.UntypedStorage) -> torch.UntypedStorage:
        return self._backend.cuda_view(as_bytes(pinned)).untyped_storage()

    def note_changes(self) -> None:
        """Find the copies that launches have written to. From now on `restore` covers them."""
        self._note_changed_whole_copies()
        self.note_changed_blocks()

    def _note_changed_whole_copies(self) -> None:
        unchanged = self._unchanged_whole_copies()
        for copy, differs in zip(unchanged, differences([copy.pair for copy in unchanged]), strict=True):
            copy.changed = differs

    def _unchanged_whole_copies(self) -> list[WholeCopy]:
        return [copy for copy in self.copies if isinstance(copy, WholeCopy) and not copy.changed]

    def note_changed_blocks(self) -> None:
        """Do the part of `note_changes` that `damage` leaves out, which may take memory for a large input."""
        for region, copy in enumerate(self.copies):
            if not isinstance(copy, BlockCopy):
                continue
            try:
                copy.note_changes()
            except NeedsWholeCopy:
                self.copies[region] = self._fetched_whole(MemoryKind.GPU, copy.working, copy.fetch)
                self.copies[region].changed = True

    def restore(self) -> None:
        for copy in self.copies:
            if copy.changed:
                copy.restore()

    def damage(self) -> str | None:
        """Return a text that says what a store out of bounds has hit, if anything.

        If there is nothing, it has also noted which whole copies have changed, as `note_changes` does.
        """
        inputs = [copy.pair for copy in self._unchanged_whole_copies()]
        if any(differences(self._bands.pairs + inputs)):  # usually none differs, which one call shows soonest
            change = self._bands.first_change()
            if change is not None:
                region, where = change
                names = dict.fromkeys(view.argument for view in self.views_of(region))
                return f"wrote out of bounds, {where} of the storage of {' and '.join(names) or 'an input'}"
            self._note_changed_whole_copies()
        # A store into a pristine copy makes it differ from the working one, so an input that is only read needs no sum.
        doubtful = [copy for copy in self.copies if isinstance(copy, BlockCopy) or copy.changed or copy.was_restored]
        queued = [copy.checksum() for copy in doubtful]
        if list(map(int, queued)) != [copy.expected_checksum for copy in doubtful]:
            return "a store out of bounds changed the worker's pristine copy of the inputs"
        return None


def _fetch(
    backend: Backend, region: Region, contents: Blob | None, destination: torch.Tensor, pieces: Sequence[Piece]
) -> None:
    """Copy pieces of the caller's region by CUDA IPC, or else from the contents that it has sent."""
    if backend.copy_shared(region, destination, pieces):
        return
    if contents is None:
        raise _NotShared("the caller's memory cannot be read by CUDA IPC")
    for source, offset, size in pieces:
        backend.write(destination[offset : offset + size], contents.data[source : source + size])


def _buffers_in(value: Any, seen: set[int]) -> Iterator[object]:
    """Yield the tensors and writable arrays that the value holds, in any container or object."""
    if id(value) in seen or isinstance(value, type | types.ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, numpy.ndarray):
        if value.flags.writeable and is_plain_array(numpy.asarray(value)):
            yield value
    elif isinstance(value, torch.Tensor):
        if is_plain_tensor(value):
            yield value
    else:
        for _, child in children(value, (SEQUENCE, DICT, OBJECT)):
            yield from _buffers_in(child, seen)
