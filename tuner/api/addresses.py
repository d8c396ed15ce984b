"""Finding raw addresses, and distances between them, among a launch's arguments. In a worker they lead nowhere."""

import gc
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch

from tunepool.protocol import cuda
from tunepool.protocol.payload.contents import pieces, small_integers
from tunepool.protocol.payload.views import is_plain_tensor

_LOWEST, _HIGHEST = 1 << 32, 1 << 57
_LOOKED_UP = 64  # of one tensor's values
_LONGEST_TABLE = 4096  # of distances
_FAR = 1 << 16  # a smaller index often leads to a neighbouring tensor by chance


def holder_of_addresses(leaves: Iterable[tuple[str, Any]], on_gpu: bool) -> str | None:
    """The name of an argument that holds the address of memory in this process."""
    is_allocated = cuda.is_allocated if on_gpu else _in_a_host_tensor()
    for name, value in leaves:
        # Triton takes any object with `data_ptr` for a pointer.
        is_pointer = not isinstance(value, torch.Tensor) and callable(getattr(value, "data_ptr", None))
        if (is_pointer and value.data_ptr()) or any(map(is_allocated, _suspects(value))):
            return name
    return None


def holder_of_distances(leaves: Sequence[tuple[str, Any]], sizes: Container[str]) -> str | None:
    """Return the name of an argument that leads from one of the tensors exactly to the start of another.

    A size or stride may do so by chance, since allocators put tensors side by side. So this is only an explanation for
    a search in which every config has failed. The arguments named in `sizes` are not considered.
    """
    tensors = [value for _, value in leaves if is_plain_tensor(value)]
    strides = {stride for tensor in tensors for stride in tensor.stride()}
    live = _live_tensors()
    distances: set[int] = set()
    for tensor in tensors:
        own = tensor.untyped_storage().data_ptr()
        in_bytes = [start - tensor.data_ptr() for start, storage in live if storage.start != own]
        distances.update(in_bytes, (each // tensor.itemsize for each in in_bytes if each % tensor.itemsize == 0))
    distances -= {0, *strides}
    for name, value in leaves:
        if isinstance(value, int) and name not in sizes and value in distances:
            return name
        if entries := _table(value):
            found = distances.intersection(entries)
            if found == entries or any(abs(each) >= _FAR for each in found):
                return name
    return None


def _table(value: Any) -> set[int]:
    """Return the entries of a short tensor of integers, other than 0."""
    if not (is_plain_tensor(value) and value.dtype in (torch.int32, torch.int64) and value.numel() <= _LONGEST_TABLE):
        return set()
    entries = small_integers(value)
    return set() if entries is None else set(entries.flatten().tolist()) - {0}


def _suspects(value: Any) -> Iterator[int]:
    if isinstance(value, int) and _LOWEST <= value < _HIGHEST:
        yield value
    elif is_plain_tensor(value) and value.dtype in (torch.int64, torch.uint64):
        whole = small_integers(value)
        for part in (numpy.frombuffer(piece, numpy.int64) for piece in pieces(value)) if whole is None else [whole]:
            if part.max() >= _LOWEST and len(large := part[(part >= _LOWEST) & (part < _HIGHEST)]):
                yield from large[:_LOOKED_UP].tolist()
                return


def _live_tensors() -> list[tuple[int, range]]:
    """Return the address of each tensor in this process, with the addresses of its storage."""
    found = []
    with torch._C.DisableTorchFunctionSubclass():  # a lazy module's parameters, for one, refuse every method
        for each in gc.get_objects():
            if issubclass(type(each), torch.Tensor) and _has_address(each):
                storage = each.untyped_storage()
                found.append((each.data_ptr(), range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())))
    return found


def _has_address(tensor: torch.Tensor) -> bool:
    return is_plain_tensor(tensor) and torch._C._has_storage(tensor)  # those of `torch.func` have none


def _in_a_host_tensor() -> Callable[[int], bool]:
    """For Triton's interpreter. Any mapped address will not do: uninitialized host memory is full of those."""
    spans: list[range] = []

    def is_allocated(address: int) -> bool:
        if not spans:
            spans.extend(storage for _, storage in _live_tensors())
        return any(address in span for span in spans)

    return is_allocated
