"""This module finds the data in what a launch has returned, or has left on its arguments."""

import itertools
import numbers
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy
import torch

from tunepool.runtime.output_names import is_within, path_of
from tunepool.runtime.payload.arguments import (
    DATACLASS,
    DEQUE,
    MAPPING,
    OBJECT_WITH_SLOTS,
    SEQUENCE,
    ContainerKind,
    kind_of,
)
from tunepool.runtime.payload.tensors import is_plain_array, is_plain_tensor

_CONTAINERS = (MAPPING, SEQUENCE, DEQUE, DATACLASS)
_MOST_LEAVES = 256
_MOST_UNFOLDED_BYTES = 64 << 20  # for making a sparse or expanded tensor dense
_ARRAY_PROTOCOLS = "__array__", "__dlpack__", "__cuda_array_interface__"


class TensorCollector:
    """A TensorCollector gathers the tensors, numbers and strings in some values, each as a named tensor."""

    def __init__(self, ignored: Collection[str]) -> None:
        self.found: dict[str, torch.Tensor] = {}
        self.unreadable: dict[str, str] = {}  # why other parts cannot be compared, which is no fault of the config's
        self._ignored = ignored
        self._seen_objects: set[int] = set()  # the ids of those that have been entered

    def add(self, value: object, name: str, arrays_only: bool = False) -> None:
        """Collect the data in a value. If `arrays_only` is set, its numbers and strings are left out."""
        try:
            leaves = dict(itertools.islice(self._leaves(value, name, arrays_only), _MOST_LEAVES + 1))
        except (RecursionError, AttributeError, TypeError, ValueError, NotImplementedError) as error:
            self.unreadable[name] = f"{type(error).__name__}: {error}"
            return
        if len(leaves) > _MOST_LEAVES:
            self.unreadable[name] = f"it has more than {_MOST_LEAVES} parts"
        else:
            self.found |= leaves

    def _leaves(self, value: Any, name: str, arrays_only: bool) -> Iterator[tuple[str, torch.Tensor]]:
        if any(is_within(path_of(name), path) for path in self._ignored):
            return
        if isinstance(value, torch.Tensor):
            yield from self._dense(value, name)
            return
        if isinstance(value, str | bytes | numbers.Number | numpy.generic):
            if not arrays_only:
                yield name, _scalar_as_tensor(value)
            return
        array = _as_array(value)
        if array is not None:
            if isinstance(value, numpy.ndarray) or not arrays_only:
                yield name, _as_tensor(array)
            return
        kind = kind_of(value, _CONTAINERS)
        if kind is not None:
            yield from self._enter(value, kind, name, arrays_only)
        elif _is_other_data(value, arrays_only):
            self.unreadable[name] = f"it is a {type(value).__module__}.{type(value).__qualname__}"
        elif is_plain_object(value) and id(value) not in self._seen_objects:
            self._seen_objects.add(id(value))
            # An object's numbers and strings may be anything, such as a time or an id.
            yield from self._enter(value, OBJECT_WITH_SLOTS, name, arrays_only=True)

    def _enter(
        self, value: Any, kind: ContainerKind, name: str, arrays_only: bool
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for key, child in kind.children(value):
            yield from self._leaves(child, kind.path(name, key), arrays_only)

    def _dense(self, value: torch.Tensor, name: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield a tensor of any layout as dense ones."""
        if value.is_nested:
            yield from self._leaves(value.unbind(), name, arrays_only=True)
        elif not value.is_meta:
            held = value.untyped_storage().nbytes() if is_plain_tensor(value) else 0
            folded = value.layout is not torch.strided or held > 0
            if folded and value.numel() * value.itemsize > max(held, _MOST_UNFOLDED_BYTES):
                self.unreadable[name] = "it is too large to make dense"
                return
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            if dense._is_zerotensor():  # autograd may give a gradient of zeros no memory
                dense = dense.clone()
            yield name, dense.resolve_conj().resolve_neg()


def is_plain_object(value: object) -> bool:
    """Return whether the value may hold data. Code does not, nor do compiled kernels, loggers and the like."""
    if isinstance(value, types.SimpleNamespace | torch.nn.Module):
        return True
    package = type(value).__module__.partition(".")[0]
    is_infrastructure = package in sys.stdlib_module_names or package in ("triton", "tunepool")
    return not (is_infrastructure or isinstance(value, type | torch.Tensor))


def _is_other_data(value: object, arrays_only: bool) -> bool:
    """Return whether the value holds results that torch cannot be given, such as another library's array."""
    if isinstance(value, numpy.ndarray):
        return value.size > 0
    if isinstance(value, set | frozenset | Iterator):
        return not arrays_only
    return any(hasattr(type(value), protocol) for protocol in _ARRAY_PROTOCOLS)


def _scalar_as_tensor(value: Any) -> torch.Tensor:
    """Return a number as a tensor. A string, or a number that torch has no dtype for, becomes its text."""
    array = _as_array(value)
    if array is None:
        text = hex(value) if isinstance(value, int) else ascii(value)
        array = numpy.frombuffer(text.encode(), numpy.uint8)
    return _as_tensor(array)


def _as_array(value: Any) -> Any:
    """Return an array, a number or a list of numbers of one type as an array, if torch has a dtype for it."""
    if isinstance(value, list) and len(set(map(type, value))) == 1 and isinstance(value[0], numbers.Number):
        value = numpy.array(value)
    if not isinstance(value, numpy.ndarray | numpy.generic | numbers.Number):
        return None
    array = numpy.asarray(value)
    if is_plain_array(array) and isinstance(getattr(torch, array.dtype.name, None), torch.dtype):
        return array
    return None


def _as_tensor(array: Any) -> torch.Tensor:
    shareable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    if not shareable or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
