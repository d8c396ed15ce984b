"""Finding raw addresses among a launch's arguments. In a worker they would point at nothing."""

import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tunepool.protocol import cuda
from tunepool.protocol.payload.views import is_plain_tensor, tensor_layout

_LOWEST, _HIGHEST = 1 << 32, 1 << 57
_AT_ONCE = 1 << 20  # elements: memory may be short
_LOOKED_UP = 64  # of one tensor's values


def holder_of_addresses(leaves: Iterable[tuple[str, Any]], on_gpu: bool) -> str | None:
    """The name of an argument that holds the address of memory in this process."""
    is_allocated = cuda.is_allocated if on_gpu else _in_a_host_tensor()
    return next((name for name, value in leaves if any(map(is_allocated, _suspects(value)))), None)


def _suspects(value: Any) -> Iterator[int]:
    if isinstance(value, torch.Tensor):
        if value.dtype in (torch.int64, torch.uint64) and is_plain_tensor(value):
            yield from _large_values(value.as_strided(tensor_layout(value).shape, value.stride()).view(torch.int64))
    elif callable(getattr(value, "data_ptr", None)):  # Triton takes any such object for a pointer
        yield from _suspects(value.data_ptr())
    elif isinstance(value, int) and _LOWEST <= value < _HIGHEST:
        yield value


def _large_values(tensor: torch.Tensor) -> Iterator[int]:
    if int(tensor.max()) >= _LOWEST:
        for piece in tensor.reshape(-1).split(_AT_ONCE):
            if len(large := piece[(piece >= _LOWEST) & (piece < _HIGHEST)]):
                yield from large[:_LOOKED_UP].tolist()
                return


def _in_a_host_tensor() -> Callable[[int], bool]:
    """For Triton's interpreter. Any mapped address will not do: uninitialized host memory is full of those."""
    spans: list[range] = []

    def is_allocated(address: int) -> bool:
        if not spans:
            tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
            storages = [tensor.untyped_storage() for tensor in tensors if is_plain_tensor(tensor)]
            spans.extend(range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        return any(address in span for span in spans)

    return is_allocated
