"""Tensors and arrays travel as layouts over regions of memory, which keeps their strides, offsets and aliasing.

The caller's `Exporter` pickles a value without the bytes of its tensors, and lists the regions that hold them. A worker
copies the regions, and `unpack` rebuilds the value over its copies. A `View` says which part of a region each tensor
is, and outputs are compared view by view.

The caller's tensors are read and written without torch's operators. The caller may have replaced those, as FlagGems
does, or forbidden them to wait for the GPU. So the bytes go through the CUDA driver, and numpy does any arithmetic.
"""

import ctypes
import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.payload.code import CodePickler, Pickled

Array = numpy.ndarray[Any, Any]

# These functions allocate a tensor without filling it.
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
_BUILT_IN = frozenset([type(None), bool, int, float, str, tuple, list, dict])
_SHARED_TENSOR = "shared tensor"
_NO_GPU = -1  # the `Span.gpu` of host memory
_MOST_READ_BYTES = 64 << 20  # a larger tensor is only sampled
_PIECE_BYTES = 1 << 20
_FIRST_PIECE_BYTES = 4096
_WIDE_STRIDE = 64 << 10  # bytes; from here on, reading rows one by one is quicker than reading the gaps between them


# Layouts.


@dataclass(frozen=True)
class Layout:
    """A Layout says how the elements of a tensor or array lie in memory. Its strides are in elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        """Return the number of bytes from the first element to the end of the last."""
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (reach + 1) * self.dtype.itemsize

    @property
    def cell_bytes(self) -> int:
        """Return the number of bytes in the elements, without any gaps between them."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return self.size == self.cell_bytes

    def without_overlap(self) -> "Layout":
        """Return this layout, or the flat run that it covers if its elements overlap, as sliding windows do."""
        cells = self.size // self.dtype.itemsize
        return Layout(self.dtype, (cells,), (1,)) if math.prod(self.shape) > cells else self

    def over(self, memory: torch.Tensor, offset: int) -> torch.Tensor:
        """Return a tensor of this layout at a byte offset in `memory`. Unlike `Tensor.view`, it takes any offset."""
        start = int(memory.storage_offset()) + offset
        storage = memory.untyped_storage()[start : start + self.size]
        return torch.empty(0, dtype=self.dtype, device=memory.device).set_(storage, 0, self.shape, self.strides)


@dataclass(frozen=True)
class View:
    """A View is the part of a region that one tensor or array of an argument covers."""

    argument: str  # the name of the argument that is or holds the tensor
    region: int  # its index among the search's regions
    offset: int  # bytes
    layout: Layout


def is_plain_tensor(value: object) -> bool:
    """Return whether the value is a tensor that has elements, in a storage of its own."""
    return isinstance(value, torch.Tensor) and has_own_storage(value) and value.numel() > 0


def is_plain_array(value: object) -> bool:
    """Return whether the value is an ordinary numpy array that has elements, which are not Python objects."""
    return type(value) is numpy.ndarray and value.size > 0 and not value.dtype.hasobject


def has_own_storage(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is strided and has real memory, and is not a wrapper of other tensors."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def reinterpreted(value: Any) -> torch.Tensor | None:
    """Return the floats that a `triton.reinterpret` stands for, so that they are compared as floats, or else None."""
    if type(value).__name__ != "TensorWrapper" or not is_plain_tensor(getattr(value, "base", None)):
        return None
    dtype = _TRITON_DTYPES.get(str(value.dtype))
    base: torch.Tensor = value.base
    return base.detach().view(dtype) if dtype and dtype.itemsize == base.itemsize else None


def tensor_layout(tensor: torch.Tensor) -> Layout:
    """Return a tensor's layout, in which an expanded dimension has the length 1."""
    shape = tuple(length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Layout(tensor.dtype, shape, tensor.stride())


def array_layout(array: Array, size: int) -> Layout:
    """Return the layout of an array that spans `size` bytes.

    Torch has no negative strides, so any array that is not contiguous counts as the flat run of its bytes.
    """
    dtype = getattr(torch, array.dtype.name, None) if array.dtype.isnative else None
    if not isinstance(dtype, torch.dtype) or any(stride % array.itemsize for stride in array.strides):
        return Layout(torch.uint8, (size,), (1,))
    if array.flags.c_contiguous and min(array.strides, default=0) >= 0:
        return Layout(dtype, array.shape, tuple(stride // array.itemsize for stride in array.strides))
    return Layout(dtype, (size // array.itemsize,), (1,))


# Spans of the caller's memory.


@dataclass(frozen=True, order=True)
class Span:
    """A Span is the memory behind one torch storage or numpy array, or a part of that memory."""

    gpu: int  # the GPU's index, or _NO_GPU
    address: int
    size: int
    kind: MemoryKind
    stands_for: MemoryKind | None = field(default=None, compare=False)  # see `stand_for`

    @property
    def kind_in_a_worker(self) -> MemoryKind:
        return self.stands_for or self.kind

    def part(self, offset: int, size: int) -> "Span":
        """Return at most `size` bytes of this span, from `offset` on."""
        return replace(self, address=self.address + offset, size=min(size, self.size - offset))

    def on_host(self) -> "ctypes.Array[ctypes.c_char]":
        """Return a span of host memory as a ctypes array, without copying it."""
        return (ctypes.c_char * self.size).from_address(self.address)

    def read(self) -> bytes:
        with self.synchronized():
            return cuda_driver.read(self.address, self.size) if self.kind is MemoryKind.GPU else bytes(self.on_host())

    def read_into(self, destination: Array) -> Array:
        """Copy the span to the start of an array of bytes that is long enough, and return that part of the array."""
        with self.synchronized():
            if self.kind is MemoryKind.GPU:
                cuda_driver.read_into(destination.ctypes.data, self.address, self.size)
            else:
                ctypes.memmove(destination.ctypes.data, self.address, self.size)
        return destination[: self.size]

    def write(self, data: bytes) -> None:
        with self.synchronized():
            if self.kind is MemoryKind.GPU:
                cuda_driver.write(self.address, data)
                cuda_driver.synchronize()  # the copy may return before it is done, and other streams do not wait for it
            else:
                ctypes.memmove(self.address, data, len(data))

    def has_the_bytes_of(self, other: "Span") -> bool:
        """Return whether two spans of the same size hold the same bytes. They are compared piece by piece."""
        step = 16 * _PIECE_BYTES
        offsets = range(0, self.size, step)
        return all(self.part(offset, step).read() == other.part(offset, step).read() for offset in offsets)

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """Make the context of the span's GPU current for a block, after the work of every stream has finished."""
        with torch.cuda.device(self.gpu) if self.kind is MemoryKind.GPU else nullcontext():
            if self.kind is not MemoryKind.HOST:
                torch.cuda.synchronize()
            yield


def stand_for(storage: torch.UntypedStorage, kind: MemoryKind, device_type: str) -> torch.UntypedStorage:
    """Have a host storage count as memory of another kind, in workers and in fingerprints, and return it.

    So a process that tunes a recording needs no GPU.
    """
    vars(storage).update(stands_for=kind, device_type=device_type)
    return storage


def device_type_of(tensor: torch.Tensor) -> str:
    """Return "cpu", "cuda" and so on, as a worker would see it."""
    if tensor.is_cpu and has_own_storage(tensor) and torch._C._has_storage(tensor):
        return _device_type(tensor.untyped_storage())
    return tensor.device.type


def _device_type(storage: torch.UntypedStorage) -> str:
    return getattr(storage, "device_type", storage.device.type)


def storage_span(storage: torch.UntypedStorage) -> Span:
    if storage.device.type not in ("cpu", "cuda"):
        raise TypeError(f"tensors on {storage.device} are not supported")
    address = storage.data_ptr()
    size = storage.nbytes()
    # A CUDA tensor may be a view of pinned host memory, as offloaded weights are.
    if torch.cuda.is_initialized() and cuda_driver.is_pinned(address):
        return Span(_NO_GPU, address, size, MemoryKind.PINNED)
    if storage.device.type == "cuda":
        return Span(storage.device.index, address, size, MemoryKind.GPU)
    return Span(_NO_GPU, address, size, MemoryKind.HOST, getattr(storage, "stands_for", None))


def array_span(array: Array) -> Span:
    """Return the memory from an array's lowest element to the end of its highest. Its strides may be negative."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    lowest = sum(reach for reach in reaches if reach < 0)
    highest = sum(reach for reach in reaches if reach > 0)
    return Span(_NO_GPU, array.ctypes.data + lowest, highest - lowest + array.itemsize, MemoryKind.HOST)


def elements_of(buffer: Any) -> tuple[Span, Layout]:
    """Return the span and the layout of the elements of a plain tensor or array."""
    if isinstance(buffer, numpy.ndarray):
        span = array_span(buffer)
        return span, array_layout(buffer, span.size)
    layout = tensor_layout(buffer)
    storage = storage_span(buffer.untyped_storage())
    return storage.part(buffer.storage_offset() * buffer.itemsize, layout.size), layout


def merge_spans(spans: Sequence[Span]) -> list[Span]:
    """Return the spans in order, without the empty ones, and with those that overlap joined into one."""
    result: list[Span] = []
    for span in sorted(spans):
        last = result[-1] if result else None
        if last is not None and last.gpu == span.gpu and span.address < last.address + last.size:
            result[-1] = replace(last, size=max(last.size, span.address + span.size - last.address))
        elif span.size:
            result.append(span)
    return result


def locate(span: Span, regions: Sequence[Span]) -> tuple[int, int] | None:
    """Return the index of the region that holds a span and the span's offset in it, or None if no region does."""
    for index, region in enumerate(regions):
        offset = span.address - region.address
        if region.gpu == span.gpu and 0 <= offset <= region.size - span.size:
            return index, offset
    return None


def views_over(buffers: Sequence[tuple[str, Any]], regions: Sequence[Span]) -> tuple[View, ...]:
    """Return a view for each pair of an argument's name and a tensor or array, if that lies in one of the regions."""
    views = []
    for name, buffer in buffers:
        span, layout = elements_of(buffer)
        position = locate(span, regions)
        if position is not None:
            region, offset = position
            views.append(View(name, region, offset, layout.without_overlap()))
    return tuple(views)


# Reading tensors without torch's operators.


def copy_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a copy of a storage, on the same device."""
    source = storage_span(storage)
    copy = torch.UntypedStorage(source.size, device=storage.device)
    if source.kind is MemoryKind.GPU and source.size:
        with source.synchronized():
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
    raw_elements = _read_elements(tensor, numpy.dtype(f"V{tensor.itemsize}"))
    return numpy.broadcast_to(raw_elements, tensor.shape).tobytes()


def small_integers(tensor: torch.Tensor) -> Array | None:
    """Return the elements of a plain tensor of integers as signed ones, or None if reading them would take long.

    An expanded dimension has the length 1.
    """
    if tensor_layout(tensor).size > _MOST_READ_BYTES:
        return None
    return _read_elements(tensor, numpy.dtype(f"i{tensor.itemsize}"))


def pieces(buffer: Any) -> Iterator[Array]:
    """Yield the bytes from a buffer's first element to its last, or evenly spread pieces of them if there are many.

    Each piece overwrites the one before, since new memory takes longer to fault in than to fill.
    """
    span, _ = elements_of(buffer)
    step = max(1, span.size // _MOST_READ_BYTES) * _PIECE_BYTES
    piece = numpy.empty(_PIECE_BYTES, numpy.uint8)
    return (span.part(offset, _PIECE_BYTES).read_into(piece) for offset in range(0, span.size, step))


def is_all_zeros(buffer: Any) -> bool:
    """Return whether a plain tensor or array holds only zeros, as far as `pieces` shows."""
    span, _ = elements_of(buffer)
    if any(span.part(0, _FIRST_PIECE_BYTES).read()):  # this small read decides for most inputs
        return False
    return not any(piece.max() for piece in pieces(buffer))  # `any` would first convert each byte to a bool


def _read_elements(tensor: torch.Tensor, dtype: "numpy.dtype[Any]") -> Array:
    """Read a plain tensor's elements as `dtype`. An expanded dimension has the length 1."""
    span, layout = elements_of(tensor)
    strides = tuple(stride * dtype.itemsize for stride in layout.strides)
    return _read_strided(span, layout.shape, strides, dtype)


def _read_strided(span: Span, shape: tuple[int, ...], strides: tuple[int, ...], dtype: "numpy.dtype[Any]") -> Array:
    """Read an array whose strides are in bytes: all at once, or row by row if there are wide gaps between the rows."""
    steps = [stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
    widest = max(steps, default=0)
    is_mostly_elements = span.size <= 2 * math.prod(shape) * dtype.itemsize
    if widest < _WIDE_STRIDE or is_mostly_elements:
        return numpy.ndarray(shape, dtype, span.read(), 0, strides)
    axis = steps.index(widest)
    row_shape = (*shape[:axis], 1, *shape[axis + 1 :])
    row_size = span.size - (shape[axis] - 1) * widest
    rows = [_read_strided(span.part(row * widest, row_size), row_shape, strides, dtype) for row in range(shape[axis])]
    return numpy.concatenate(rows, axis)


# Pickling in the caller.


class Exporter:
    """An Exporter finds the regions that hold a search's inputs, keeps them alive, and pickles values over them.

    `inputs` are given by name, and `describe` turns a name into the subject of an error message. If `attributes` is
    given, a tensor takes along only its Python attributes of those names.
    """

    def __init__(
        self, inputs: dict[str, object], describe: Callable[[str], str] = str, attributes: Set[str] | None = None
    ) -> None:
        self._attributes = attributes
        self._found: list[tuple[Span, object]] = []
        self.buffers: list[tuple[str, Any]] = []  # each tensor and array, with the input that is or holds it
        for name, value in inputs.items():
            finder = _LayoutPickler(None, attributes)
            finder.pack(value, describe(name))
            self._found += finder.found
            self.buffers += [(name, buffer) for buffer in finder.buffers.values()]
        self.spans = merge_spans([span for span, _ in self._found])

    def pack(self, value: object, what: str, *, by_tags: bool = False, shares_tensors: bool = False) -> Pickled:
        """Pickle `value`. Any tensor outside the inputs' regions takes its bytes along.

        With `shares_tensors`, a worker makes each input only once for all such values. That is for values that no
        code of the user's gets to see, since that might change a tensor's shape or attributes.
        """
        pickler = _SharingPickler if shares_tensors else _LayoutPickler
        return pickler(self.spans, self._attributes, by_tags).pack(value, what)

    def regions(self) -> tuple[Region, ...]:
        """Return the regions, each with an IPC handle if it can be shared."""
        return tuple(_region_of(span) for span in self.spans)

    def views(self) -> tuple[View, ...]:
        return views_over(self.buffers, self.spans)

    def all_zeros(self) -> list[str]:
        """Return the names of the inputs that are, or hold, a tensor or array of nothing but zeros."""
        return [name for name, buffer in self.buffers if is_all_zeros(buffer)]

    def contents(self) -> tuple[Blob, ...]:
        """Read the bytes of each region, for a worker that cannot use IPC."""
        return tuple(Blob(span.read()) for span in self.spans)


def _region_of(span: Span) -> Region:
    """Describe a span for a worker."""
    region = Region(span.kind_in_a_worker, span.address, span.size)
    if span.kind is not MemoryKind.GPU:
        return region
    with span.synchronized():
        try:
            return replace(region, ipc=cuda_driver.ipc_handle(cuda_driver.visible_gpus()[span.gpu], span.address))
        except cuda_driver.DriverError:
            # Not every allocator's memory can be shared. The worker then asks for the contents.
            return region


class _LayoutPickler(CodePickler):
    """This pickler leaves out the bytes of tensors and arrays, and notes where they are.

    If `regions` is None, it only finds the tensors and arrays, and its pickle is of no use.
    """

    def __init__(self, regions: Sequence[Span] | None, attributes: Set[str] | None, by_tags: bool = False) -> None:
        super().__init__(by_tags=by_tags)
        self._regions = regions
        self._attributes = attributes
        self.found: list[tuple[Span, object]] = []  # each span, with the storage or array that keeps it alive
        self.buffers: dict[int, Any] = {}  # the tensors and arrays, by id

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _BUILT_IN:  # pickle asks about every object, and most are these
            return None
        if is_plain_tensor(value) or is_plain_array(value):
            self.buffers.setdefault(id(value), value)
        else:
            floats = reinterpreted(value)
            if floats is not None:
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
        if self._attributes is None or not _can_be_stripped(value, self._attributes):
            return super().reducer_override(value)
        kind = torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor
        kept = {name: attribute for name, attribute in vars(value).items() if name in self._attributes}
        arguments = (
            kind,
            value.untyped_storage(),
            value.dtype,
            value.storage_offset(),
            tuple(value.shape),
            value.stride(),
            value.requires_grad,
        )
        return _stripped_tensor, arguments, kept or None, None, None, _set_attributes

    def _storage_id(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
        span = storage_span(storage)
        is_cuda_view = span.kind_in_a_worker is MemoryKind.PINNED and _device_type(storage) == "cuda"
        return "cuda view" if is_cuda_view else "storage", self._reference(span, storage), dtype

    def _reference(self, span: Span, owner: object) -> Any:
        """Note a span, and return its place in the regions, or its bytes if it lies outside them."""
        self.found.append((span, owner))
        if self._regions is None:
            return None
        if not span.size:
            return span.kind_in_a_worker.value, b""
        position = locate(span, self._regions)
        if position is None:
            return span.kind_in_a_worker.value, span.read()
        region, offset = position
        return region, offset, span.size


class _SharingPickler(_LayoutPickler):
    """This pickler names each input tensor by its place and layout, for a `_SharingUnpickler` to look up."""

    def persistent_id(self, value: Any) -> Any:
        if not self._is_an_input(value):
            return super().persistent_id(value)
        storage_id = self._storage_id(value.untyped_storage(), value.dtype)
        return _SHARED_TENSOR, storage_id, (value.storage_offset(), tuple(value.shape), value.stride())

    def _is_an_input(self, value: Any) -> bool:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_plain_tensor(value):
            return False
        return locate(storage_span(value.untyped_storage()), self._regions or ()) is not None


def _can_be_stripped(value: Any, attributes: Set[str]) -> bool:
    """Return whether a tensor can travel without its subclass, for code that reads only `attributes`."""
    if not isinstance(value, torch.Tensor) or not has_own_storage(value) or value.is_conj() or value.is_neg():
        return False
    subclasses = [kind for kind in type(value).__mro__ if kind not in torch.nn.Parameter.__mro__]
    added = {name for kind in subclasses for name in (kind.__name__, *vars(kind)) if not name.startswith("__")}
    return attributes.isdisjoint(added)


def _stripped_tensor(
    kind: type,
    storage: Any,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    untyped = storage._untyped_storage
    tensor = torch.empty(0, dtype=dtype, device=untyped.device).set_(untyped, offset, shape, strides)
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


# Unpickling in a worker.


class Memory(Protocol):
    """Memory is the interface to a worker's copy of the regions."""

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage:
        """Return a storage over a part of one region."""

    def upload(self, place: MemoryKind, data: bytes) -> torch.UntypedStorage:
        """Return a new storage that holds `data`."""

    def cuda_view(self, pinned: torch.UntypedStorage) -> torch.UntypedStorage:
        """Return a CUDA storage over the same bytes as a storage in pinned host memory."""


def unpack(
    blob: Blob,
    memory: Memory,
    tensors: list[torch.Tensor] | None = None,
    shared: dict[object, torch.Tensor] | None = None,
) -> Any:
    """Rebuild what an Exporter packed, over the worker's copies, and add each tensor of its own to `tensors`.

    The tensors that it shares with other values are taken from `shared`, or else added there.
    """
    unpickler = _SharingUnpickler(blob, memory, {} if shared is None else shared)
    value = unpickler.load()
    if tensors is not None:
        rebuilt: Iterable[Any] = unpickler.memo.copy().values()
        tensors += [each for each in rebuilt if issubclass(type(each), torch.Tensor)]
    return value


def over_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a plain tensor with the same dtype and layout in another storage."""
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a tensor of the bytes of a storage, without copying them."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class LayoutUnpickler(pickle.Unpickler):
    """This unpickler puts the tensors and arrays of a `_LayoutPickler` over a worker's memory."""

    def __init__(self, blob: Blob, memory: Memory) -> None:
        super().__init__(io.BytesIO(blob.data))
        self._memory = memory

    def persistent_load(self, identifier: Any) -> Any:
        kind, reference, layout = identifier
        if isinstance(reference[0], int):
            region, offset, size = reference
            storage = self._memory.view(region, offset, size)
        else:
            memory_kind, data = reference
            storage = self._memory.upload(MemoryKind(memory_kind), data)
        if kind == "cuda view":
            storage = self._memory.cuda_view(storage)
        if kind != "array":  # a storage's layout is just its dtype
            return torch.TypedStorage(wrap_storage=storage, dtype=layout, _internal=True)
        shape, dtype, offset, strides = layout
        return numpy.ndarray(shape, dtype, as_bytes(storage).numpy(), offset, strides)


class _SharingUnpickler(LayoutUnpickler):
    """This unpickler also loads the tensors of a `_SharingPickler`, and makes each of them only once."""

    def __init__(self, blob: Blob, memory: Memory, shared: dict[object, torch.Tensor]) -> None:
        super().__init__(blob, memory)
        self._shared = shared

    def persistent_load(self, identifier: Any) -> Any:
        kind, storage_id, layout = identifier
        if kind != _SHARED_TENSOR:
            return super().persistent_load(identifier)
        if identifier not in self._shared:
            storage = super().persistent_load(storage_id)
            offset, shape, strides = layout
            tensor = _stripped_tensor(torch.Tensor, storage, storage.dtype, offset, shape, strides, requires_grad=False)
            self._shared[identifier] = tensor
        return self._shared[identifier]
