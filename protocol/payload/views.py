"""Which typed, named part of a region each tensor or array is. Outputs are compared view by view."""

import math
from dataclasses import dataclass
from typing import Any

import numpy
import torch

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
