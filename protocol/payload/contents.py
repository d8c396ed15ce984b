"""Reading and writing the caller's tensors without torch's operators.

The caller may have replaced those, as FlagGems does, or forbidden them to wait for the GPU. So the bytes go through the
CUDA driver, and numpy does any arithmetic.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch

from tunepool.protocol import cuda
from tunepool.protocol.jobs import Place
from tunepool.protocol.payload.views import Layout, array_layout, is_plain_tensor, tensor_layout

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
    place: Place

    def part(self, offset: int, size: int) -> "Span":
        return replace(self, address=self.address + offset, size=min(size, self.size - offset))

    def on_host(self) -> "ctypes.Array[ctypes.c_char]":
        return (ctypes.c_char * self.size).from_address(self.address)

    def read(self) -> bytes:
        with self.settled():
            return cuda.read(self.address, self.size) if self.place is Place.GPU else bytes(self.on_host())

    def write(self, data: bytes) -> None:
        with self.settled():
            if self.place is Place.GPU:
                cuda.write(self.address, data)
                cuda.synchronize()  # the copy may return before it is done, and other streams do not wait for it
            else:
                ctypes.memmove(self.address, data, len(data))

    def has_the_bytes_of(self, other: "Span") -> bool:
        offsets = range(0, self.size, 16 * _PIECE)
        return all(self.part(at, offsets.step).read() == other.part(at, offsets.step).read() for at in offsets)

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Make its GPU's context current, with the work of every stream finished."""
        with torch.cuda.device(self.gpu) if self.place is Place.GPU else nullcontext():
            if self.place is not Place.HOST:
                torch.cuda.synchronize()
            yield


def storage_span(storage: torch.UntypedStorage) -> Span:
    if storage.device.type not in ("cpu", "cuda"):
        raise TypeError(f"tensors on {storage.device} are not supported")
    address, size = storage.data_ptr(), storage.nbytes()
    # A CUDA tensor may be a view of pinned host memory, as offloaded weights are.
    if torch.cuda.is_initialized() and cuda.is_pinned(address):
        return Span(-1, address, size, Place.PINNED)
    if storage.device.type == "cuda":
        return Span(storage.device.index, address, size, Place.GPU)
    return Span(-1, address, size, Place.HOST)


def array_span(array: Array) -> Span:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return Span(-1, array.ctypes.data + below, above - below + array.itemsize, Place.HOST)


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
    if source.place is Place.GPU and source.size:
        with source.settled():
            cuda.copy(copy.data_ptr(), source.address, source.size)
            cuda.synchronize()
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
