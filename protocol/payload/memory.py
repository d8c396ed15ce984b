"""Tensors and arrays travel as layouts over regions of memory, which keeps strides, offsets and aliasing."""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from typing import Any, Protocol

import numpy
import torch

from tunepool.protocol import cuda
from tunepool.protocol.jobs import Blob, Place, Region
from tunepool.protocol.payload.code import CodePickler
from tunepool.protocol.payload.contents import Span, array_span, elements_of, is_all_zeros, storage_span
from tunepool.protocol.payload.views import View, has_own_storage, is_plain_tensor, reinterpreted


def is_plain_array(value: object) -> bool:
    return type(value) is numpy.ndarray and value.size > 0 and not value.dtype.hasobject


def merged(spans: Sequence[Span]) -> list[Span]:
    """Join the spans that overlap."""
    result: list[Span] = []
    for span in sorted(spans):
        last = result[-1] if result else None
        if last is not None and last.gpu == span.gpu and span.address < last.address + last.size:
            result[-1] = replace(last, size=max(last.size, span.address + span.size - last.address))
        elif span.size:
            result.append(span)
    return result


def locate(span: Span, regions: Sequence[Span]) -> tuple[int, int] | None:
    """The index of the region that holds the span, and the span's offset in it."""
    for index, region in enumerate(regions):
        offset = span.address - region.address
        if region.gpu == span.gpu and 0 <= offset <= region.size - span.size:
            return index, offset
    return None


class _LayoutPickler(CodePickler):
    """Leaves the bytes of tensors and arrays out of the pickle, and notes where they are."""

    def __init__(self, regions: Sequence[Span] | None, attributes: Set[str] | None) -> None:
        super().__init__()
        self._regions, self._attributes = regions, attributes
        self.found: list[tuple[Span, object]] = []
        self.buffers: dict[int, Any] = {}  # the tensors and arrays, by id

    def persistent_id(self, value: Any) -> Any:
        if is_plain_tensor(value) or is_plain_array(value):
            self.buffers.setdefault(id(value), value)
        elif (floats := reinterpreted(value)) is not None:
            self.buffers[id(value.base)] = floats
        if isinstance(value, torch.TypedStorage):
            return self._storage_id(value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return self._storage_id(value, torch.uint8)
        if is_plain_array(value):
            span = array_span(value)
            layout = value.shape, value.dtype, value.ctypes.data - span.address, value.strides
            return "array", self._reference(span, value), layout
        return None

    def reducer_override(self, value: Any) -> Any:
        if self._attributes is None or not _can_go_bare(value, self._attributes):
            return super().reducer_override(value)
        kind = torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor
        layout = value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
        kept = {name: attribute for name, attribute in vars(value).items() if name in self._attributes}
        arguments = kind, value.untyped_storage(), *layout, value.requires_grad
        return _bare_tensor, arguments, kept or None, None, None, _set_attributes

    def _storage_id(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
        span = storage_span(storage)
        is_cuda_view = span.place is Place.PINNED and storage.device.type == "cuda"
        return "cuda view" if is_cuda_view else "storage", self._reference(span, storage), dtype

    def _reference(self, span: Span, owner: object) -> Any:
        self.found.append((span, owner))
        if self._regions is None:
            return None
        if span.size and (position := locate(span, self._regions)):
            return (*position, span.size)
        return span.place.value, span.read() if span.size else b""


def _can_go_bare(value: Any, attributes: Set[str]) -> bool:
    """Return whether it is a tensor that its storage and layout describe, for code that reads only `attributes`."""
    if not isinstance(value, torch.Tensor) or not has_own_storage(value) or value.is_conj() or value.is_neg():
        return False
    subclasses = [kind for kind in type(value).__mro__ if kind not in torch.nn.Parameter.__mro__]
    added = {name for kind in subclasses for name in (kind.__name__, *vars(kind)) if not name.startswith("__")}
    return attributes.isdisjoint(added)


def _bare_tensor(kind: type, storage: Any, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    offset, shape, strides, requires_grad = layout
    untyped = storage._untyped_storage
    tensor = torch.empty(0, dtype=dtype, device=untyped.device).set_(untyped, offset, shape, strides)
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class Exporter:
    """The client's side: the regions that a search's inputs live in, kept alive while it lasts."""

    def __init__(
        self, inputs: dict[str, object], describe: Callable[[str], str] = str, attributes: Set[str] | None = None
    ) -> None:
        """`inputs` are by name. `describe` turns a name into the subject of an error.

        With `attributes`, a tensor takes along only its Python attributes of those names.
        """
        self._attributes = attributes
        self._found: list[tuple[Span, object]] = []
        self.buffers: list[tuple[str, Any]] = []  # each tensor and array, with the input that is or holds it
        for name, value in inputs.items():
            survey = _LayoutPickler(None, attributes)
            survey.pack(value, describe(name))
            self._found += survey.found
            self.buffers += [(name, buffer) for buffer in survey.buffers.values()]
        self._spans = merged([span for span, _ in self._found])

    def pack(self, value: object, what: str) -> Blob:
        """Pickle `value`. Any tensor outside the inputs' regions takes its bytes along."""
        return _LayoutPickler(self._spans, self._attributes).pack(value, what)

    def regions(self) -> tuple[Region, ...]:
        return tuple(_region(span) for span in self._spans)

    def views(self) -> tuple[View, ...]:
        return views_over(self.buffers, self._spans)

    def all_zeros(self) -> list[str]:
        """The names of the inputs that are, or hold, a tensor or array of nothing but zeros."""
        return [name for name, buffer in self.buffers if is_all_zeros(buffer)]

    def contents(self) -> tuple[Blob, ...]:
        return tuple(Blob(span.read()) for span in self._spans)


def views_over(buffers: Sequence[tuple[str, Any]], regions: Sequence[Span]) -> tuple[View, ...]:
    found = [(name, *elements_of(buffer)) for name, buffer in buffers]
    return tuple(
        View(name, *position, layout.without_overlap())
        for name, span, layout in found
        if (position := locate(span, regions))
    )


def _region(span: Span) -> Region:
    region = Region(span.place, span.address, span.size)
    if span.place is not Place.GPU:
        return region
    with span.settled():
        try:
            return replace(region, share=cuda.share(cuda.visible_gpus()[span.gpu], span.address))
        except cuda.DriverError:
            # Not every allocator's memory can be shared. The worker then asks for the contents.
            return region


class Memory(Protocol):
    """A worker's copy of the regions."""

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage: ...

    def upload(self, place: Place, data: bytes) -> torch.UntypedStorage: ...

    def cuda_view(self, pinned: torch.UntypedStorage) -> torch.UntypedStorage: ...


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _LayoutUnpickler(pickle.Unpickler):
    def __init__(self, blob: Blob, memory: Memory) -> None:
        super().__init__(io.BytesIO(blob.data))
        self._memory = memory

    def persistent_load(self, identifier: Any) -> Any:
        kind, reference, layout = identifier
        if isinstance(reference[0], int):
            storage = self._memory.view(*reference)
        else:
            storage = self._memory.upload(Place(reference[0]), reference[1])
        if kind == "cuda view":
            storage = self._memory.cuda_view(storage)
        if kind != "array":
            return torch.TypedStorage(wrap_storage=storage, dtype=layout, _internal=True)
        shape, dtype, offset, strides = layout
        return numpy.ndarray(shape, dtype, as_bytes(storage).numpy(), offset, strides)


def unpack(blob: Blob, memory: Memory, tensors: list[torch.Tensor] | None = None) -> Any:
    """Rebuild what an Exporter packed, over the worker's copies, and add each tensor in it to `tensors`."""
    unpickler = _LayoutUnpickler(blob, memory)
    value = unpickler.load()
    if tensors is not None:
        rebuilt: Iterable[Any] = unpickler.memo.copy().values()
        tensors += [each for each in rebuilt if issubclass(type(each), torch.Tensor)]
    return value
