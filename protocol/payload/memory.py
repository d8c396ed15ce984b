"""Tensors and arrays travel as layouts over regions of memory, which keeps strides, offsets and aliasing."""

import ctypes
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy
import torch

from tunepool.protocol import cuda
from tunepool.protocol.jobs import Blob, Place, Region
from tunepool.protocol.payload.code import CodePickler
from tunepool.protocol.payload.views import Layout, View, array_layout, is_plain_tensor, reinterpreted, tensor_layout


@dataclass(frozen=True, order=True)
class Span:
    """The memory behind one torch storage or numpy array."""

    gpu: int  # -1 for host memory
    address: int
    size: int
    place: Place

    def on_host(self) -> "ctypes.Array[ctypes.c_char]":
        return (ctypes.c_char * self.size).from_address(self.address)

    def read(self) -> bytes:
        if self.place is not Place.GPU:
            return bytes(self.on_host())
        with _settled(self.gpu):
            return cuda.read(self.address, self.size)


@contextmanager
def _settled(gpu: int) -> Iterator[None]:
    """Make the GPU's context current, with the work of every stream finished."""
    with torch.cuda.device(gpu):
        torch.cuda.synchronize()
        yield


def storage_span(storage: torch.UntypedStorage) -> Span:
    if storage.device.type == "cuda":
        return Span(storage.device.index, storage.data_ptr(), storage.nbytes(), Place.GPU)
    if storage.device.type != "cpu":
        raise TypeError(f"tensors on {storage.device} are not supported")
    pinned = torch.cuda.is_initialized() and as_bytes(storage).is_pinned()
    return Span(-1, storage.data_ptr(), storage.nbytes(), Place.PINNED if pinned else Place.HOST)


def array_span(array: "numpy.ndarray[Any, Any]") -> Span:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return Span(-1, array.ctypes.data + below, above - below + array.itemsize, Place.HOST)


def elements_of(buffer: Any) -> tuple[Span, Layout]:
    """Where the elements of a plain tensor or array are, and how they lie."""
    if isinstance(buffer, numpy.ndarray):
        span = array_span(buffer)
        return span, array_layout(buffer, span.size)
    layout = tensor_layout(buffer)
    return replace(storage_span(buffer.untyped_storage()), address=buffer.data_ptr(), size=layout.size), layout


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

    def __init__(self, regions: Sequence[Span] | None) -> None:
        super().__init__()
        self._regions = regions
        self.found: list[tuple[Span, object]] = []
        self.buffers: dict[int, Any] = {}  # the tensors and arrays, by id

    def persistent_id(self, value: Any) -> Any:
        if is_plain_tensor(value) or is_plain_array(value):
            self.buffers.setdefault(id(value), value)
        elif (floats := reinterpreted(value)) is not None:
            self.buffers[id(value.base)] = floats
        if isinstance(value, torch.TypedStorage):
            return "storage", self._reference(storage_span(value._untyped_storage), value), value.dtype
        if isinstance(value, torch.UntypedStorage):
            return "storage", self._reference(storage_span(value), value), torch.uint8
        if is_plain_array(value):
            span = array_span(value)
            layout = value.shape, value.dtype, value.ctypes.data - span.address, value.strides
            return "array", self._reference(span, value), layout
        return None

    def _reference(self, span: Span, owner: object) -> Any:
        self.found.append((span, owner))
        if self._regions is None:
            return None
        if span.size and (position := locate(span, self._regions)):
            return (*position, span.size)
        return span.place.value, span.read() if span.size else b""


class Exporter:
    """The client's side: the regions that a search's inputs live in, kept alive while it lasts."""

    def __init__(self, inputs: dict[str, object], describe: Callable[[str], str] = str) -> None:
        """`inputs` are by name. `describe` turns a name into the subject of an error."""
        self._found: list[tuple[Span, object]] = []
        self.buffers: list[tuple[str, Any]] = []  # each tensor and array, with the input that is or holds it
        for name, value in inputs.items():
            survey = _LayoutPickler(None)
            survey.pack(value, describe(name))
            self._found += survey.found
            self.buffers += [(name, buffer) for buffer in survey.buffers.values()]
        self._spans = merged([span for span, _ in self._found])

    def pack(self, value: object, what: str) -> Blob:
        """Pickle `value`. Any tensor outside the inputs' regions takes its bytes along."""
        return _LayoutPickler(self._spans).pack(value, what)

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
    with _settled(span.gpu):
        try:
            return replace(region, share=cuda.share(cuda.visible_gpus()[span.gpu], span.address))
        except cuda.DriverError:
            # Not every allocator's memory can be shared. The worker then asks for the contents.
            return region


class Memory(Protocol):
    """A worker's copy of the regions."""

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage: ...

    def upload(self, place: Place, data: bytes) -> torch.UntypedStorage: ...


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from its first element to its last."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return as_bytes(tensor.untyped_storage())[start : start + tensor_layout(tensor).size]


def is_all_zeros(buffer: Any) -> bool:
    if isinstance(buffer, numpy.ndarray):
        return not numpy.frombuffer(memoryview(array_span(buffer).on_host()), numpy.uint8).any()
    return not bytes_of(buffer).any()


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
        if kind == "storage":
            return torch.TypedStorage(wrap_storage=storage, dtype=layout, _internal=True)
        shape, dtype, offset, strides = layout
        return numpy.ndarray(shape, dtype, as_bytes(storage).numpy(), offset, strides)


def unpack(blob: Blob, memory: Memory) -> Any:
    """Rebuild what an Exporter packed, over the worker's copies."""
    return _LayoutUnpickler(blob, memory).load()
