"""Tensors and arrays as layouts over regions of memory, which keeps their strides, offsets and aliasing in a worker.

The caller's tensors are read and written without torch's operators. The caller may have replaced those, as FlagGems
does, or forbidden them to wait for the GPU. So the bytes go through the CUDA driver, and numpy does any arithmetic.
"""

import ctypes
import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.payload.code import CodePickler

# The functions that allocate a tensor without filling it.
UNINITIALIZED = frozenset(
    [torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty, torch.Tensor.new_empty_strided]
)
_TRITON_DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        """The bytes from its first element to the end of its last."""
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (reach + 1) * self.dtype.itemsize

    @property
    def cell_bytes(self) -> int:
        """The bytes of its elements, without any gaps between them."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return self.size == self.cell_bytes

    def without_overlap(self) -> "Layout":
        """Sliding windows become the flat run that they cover."""
        cells = self.size // self.dtype.itemsize
        return Layout(self.dtype, (cells,), (1,)) if math.prod(self.shape) > cells else self

    def over(self, memory: torch.Tensor, offset: int) -> torch.Tensor:
        """This layout at an offset in some bytes. Unlike `Tensor.view`, it takes any offset."""
        start = int(memory.storage_offset()) + offset
        storage = memory.untyped_storage()[start : start + self.size]
        return torch.empty(0, dtype=self.dtype, device=memory.device).set_(storage, 0, self.shape, self.strides)


@dataclass(frozen=True)
class View:
    argument: str  # the one that is or holds it
    region: int
    offset: int
    layout: Layout


def is_plain_tensor(value: object) -> bool:
    """Whether it has elements, in a storage of its own."""
    return isinstance(value, torch.Tensor) and has_own_storage(value) and value.numel() > 0


def has_own_storage(tensor: torch.Tensor) -> bool:
    """Return whether it is a strided tensor over real memory, and no wrapper of others."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def reinterpreted(value: Any) -> torch.Tensor | None:
    """The floats that a `triton.reinterpret` stands for, which may differ as floats do."""
    if type(value).__name__ != "TensorWrapper" or not is_plain_tensor(getattr(value, "base", None)):
        return None
    dtype = _TRITON_DTYPES.get(str(value.dtype))
    base: torch.Tensor = value.base
    return base.detach().view(dtype) if dtype and dtype.itemsize == base.itemsize else None


def tensor_layout(tensor: torch.Tensor) -> Layout:
    # An expanded dimension counts once, however long it is.
    shape = tuple(length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Layout(tensor.dtype, shape, tensor.stride())


def array_layout(array: "numpy.ndarray[Any, Any]", size: int) -> Layout:
    """Torch has no negative strides, so all but a contiguous array is the flat run of its `size` bytes."""
    dtype = getattr(torch, array.dtype.name, None) if array.dtype.isnative else None
    if not isinstance(dtype, torch.dtype) or any(stride % array.itemsize for stride in array.strides):
        return Layout(torch.uint8, (size,), (1,))
    if array.flags.c_contiguous and min(array.strides, default=0) >= 0:
        return Layout(dtype, array.shape, tuple(stride // array.itemsize for stride in array.strides))
    return Layout(dtype, (size // array.itemsize,), (1,))


Array = numpy.ndarray[Any, Any]
_MOST_READ = 64 << 20  # bytes of one tensor, beyond which it is only sampled
_PIECE = 1 << 20
_FIRST_PIECE = 4096
_WIDE_STRIDE = 64 << 10  # bytes, from which reading rows one by one is quicker than reading the gaps between them


@dataclass(frozen=True, order=True)
class Span:
    """The memory behind one torch storage or numpy array, or a part of it."""

    gpu: int  # -1 for host memory
    address: int
    size: int
    kind: MemoryKind

    def part(self, offset: int, size: int) -> "Span":
        return replace(self, address=self.address + offset, size=min(size, self.size - offset))

    def on_host(self) -> "ctypes.Array[ctypes.c_char]":
        return (ctypes.c_char * self.size).from_address(self.address)

    def read(self) -> bytes:
        with self.settled():
            return cuda_driver.read(self.address, self.size) if self.kind is MemoryKind.GPU else bytes(self.on_host())

    def write(self, data: bytes) -> None:
        with self.settled():
            if self.kind is MemoryKind.GPU:
                cuda_driver.write(self.address, data)
                cuda_driver.synchronize()  # the copy may return before it is done, and other streams do not wait for it
            else:
                ctypes.memmove(self.address, data, len(data))

    def has_the_bytes_of(self, other: "Span") -> bool:
        offsets = range(0, self.size, 16 * _PIECE)
        return all(self.part(at, offsets.step).read() == other.part(at, offsets.step).read() for at in offsets)

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Make its GPU's context current, with the work of every stream finished."""
        with torch.cuda.device(self.gpu) if self.kind is MemoryKind.GPU else nullcontext():
            if self.kind is not MemoryKind.HOST:
                torch.cuda.synchronize()
            yield


def storage_span(storage: torch.UntypedStorage) -> Span:
    if storage.device.type not in ("cpu", "cuda"):
        raise TypeError(f"tensors on {storage.device} are not supported")
    address, size = storage.data_ptr(), storage.nbytes()
    # A CUDA tensor may be a view of pinned host memory, as offloaded weights are.
    if torch.cuda.is_initialized() and cuda_driver.is_pinned(address):
        return Span(-1, address, size, MemoryKind.PINNED)
    if storage.device.type == "cuda":
        return Span(storage.device.index, address, size, MemoryKind.GPU)
    return Span(-1, address, size, MemoryKind.HOST)


def array_span(array: Array) -> Span:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return Span(-1, array.ctypes.data + below, above - below + array.itemsize, MemoryKind.HOST)


def elements_of(buffer: Any) -> tuple[Span, Layout]:
    """Return where the elements of a plain tensor or array are, and how they lie."""
    if isinstance(buffer, numpy.ndarray):
        span = array_span(buffer)
        return span, array_layout(buffer, span.size)
    layout = tensor_layout(buffer)
    return storage_span(buffer.untyped_storage()).part(buffer.storage_offset() * buffer.itemsize, layout.size), layout


def copy_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    source = storage_span(storage)
    copy = torch.UntypedStorage(source.size, device=storage.device)
    if source.kind is MemoryKind.GPU and source.size:
        with source.settled():
            cuda_driver.copy(copy.data_ptr(), source.address, source.size)
            cuda_driver.synchronize()
    elif source.size:
        storage_span(copy).write(source.read())
    return copy


def element_bytes(tensor: torch.Tensor) -> bytes:
    """Return the elements of any tensor, in the order of a contiguous one."""
    if not is_plain_tensor(tensor) or tensor.is_conj() or tensor.is_neg():
        dense = tensor.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return dense.view(torch.uint8).numpy().tobytes()
    return numpy.broadcast_to(_elements(tensor, numpy.dtype(f"V{tensor.itemsize}")), tensor.shape).tobytes()


def small_integers(tensor: torch.Tensor) -> Array | None:
    """Return the elements of a plain tensor of integers as signed ones, or None if reading them would take long.

    An expanded dimension has the length 1.
    """
    if tensor_layout(tensor).size > _MOST_READ:
        return None
    return _elements(tensor, numpy.dtype(f"i{tensor.itemsize}"))


def pieces(buffer: Any) -> Iterator[bytes]:
    """Give the bytes from a buffer's first element to its last. Of a large one, give pieces that are evenly spread."""
    span, _ = elements_of(buffer)
    step = max(1, span.size // _MOST_READ) * _PIECE
    return (span.part(offset, _PIECE).read() for offset in range(0, span.size, step))


def is_all_zeros(buffer: Any) -> bool:
    """Return whether a plain tensor or array holds only zeros, as far as `pieces` shows."""
    if any(elements_of(buffer)[0].part(0, _FIRST_PIECE).read()):  # which settles it for most inputs
        return False
    return not any(numpy.frombuffer(piece, numpy.uint8).any() for piece in pieces(buffer))


def _elements(tensor: torch.Tensor, dtype: "numpy.dtype[Any]") -> Array:
    """Read its elements. An expanded dimension has the length 1."""
    span, layout = elements_of(tensor)
    strides = tuple(stride * dtype.itemsize for stride in layout.strides)
    return _read(span, layout.shape, strides, dtype)


def _read(span: Span, shape: tuple[int, ...], strides: tuple[int, ...], dtype: "numpy.dtype[Any]") -> Array:
    steps = [stride * (length > 1) for length, stride in zip(shape, strides, strict=True)]
    widest = max(steps, default=0)
    if widest < _WIDE_STRIDE or span.size <= 2 * int(numpy.prod(shape)) * dtype.itemsize:
        return numpy.ndarray(shape, dtype, span.read(), 0, strides)
    axis = steps.index(widest)
    row_shape, row_size = (*shape[:axis], 1, *shape[axis + 1 :]), span.size - (shape[axis] - 1) * widest
    rows = [_read(span.part(row * widest, row_size), row_shape, strides, dtype) for row in range(shape[axis])]
    return numpy.concatenate(rows, axis)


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
        is_cuda_view = span.kind is MemoryKind.PINNED and storage.device.type == "cuda"
        return "cuda view" if is_cuda_view else "storage", self._reference(span, storage), dtype

    def _reference(self, span: Span, owner: object) -> Any:
        self.found.append((span, owner))
        if self._regions is None:
            return None
        if span.size and (position := locate(span, self._regions)):
            return (*position, span.size)
        return span.kind.value, span.read() if span.size else b""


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
    region = Region(span.kind, span.address, span.size)
    if span.kind is not MemoryKind.GPU:
        return region
    with span.settled():
        try:
            return replace(region, ipc=cuda_driver.ipc_handle(cuda_driver.visible_gpus()[span.gpu], span.address))
        except cuda_driver.DriverError:
            # Not every allocator's memory can be shared. The worker then asks for the contents.
            return region


class Memory(Protocol):
    """A worker's copy of the regions."""

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage: ...

    def upload(self, place: MemoryKind, data: bytes) -> torch.UntypedStorage: ...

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
            storage = self._memory.upload(MemoryKind(reference[0]), reference[1])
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
