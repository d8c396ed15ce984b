"""Finding the data in what a launch has returned, or has left on its arguments."""

import collections
import dataclasses
import itertools
import numbers
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy
import torch

from tunepool.runtime.output_names import is_within, path_of
from tunepool.runtime.payload.tensors import is_plain_array, is_plain_tensor

_MOST_LEAVES = 256
_MOST_UNFOLDED_BYTES = 64 << 20  # of a sparse or expanded tensor
_ARRAY_PROTOCOLS = "__array__", "__dlpack__", "__cuda_array_interface__"


class Leaves:
    """The tensors, numbers and texts in some values, each as a tensor, and the parts that cannot be compared."""

    def __init__(self, ignored: Collection[str]) -> None:
        self.found: dict[str, torch.Tensor] = {}
        self.unreadable: dict[str, str] = {}  # with the reasons. That is no fault of the config's.
        self._ignored = ignored
        self._objects: set[int] = set()

    def add(self, value: object, name: str, arrays_only: bool = False) -> None:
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
        elif isinstance(value, str | bytes | numbers.Number | numpy.generic):
            if not arrays_only:
                yield name, _scalar_as_tensor(value)
        elif (array := _as_array(value)) is not None:
            if isinstance(value, numpy.ndarray) or not arrays_only:
                yield name, _as_tensor(array)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from self._leaves(item, f"{name}[{key!r}]", arrays_only)
        elif isinstance(value, list | tuple | collections.deque):
            for index, item in enumerate(value):
                yield from self._leaves(item, f"{name}[{index}]", arrays_only)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            for field in dataclasses.fields(value):
                yield from self._leaves(getattr(value, field.name), f"{name}.{field.name}", arrays_only)
        elif _is_other_data(value, arrays_only):
            self.unreadable[name] = f"it is a {type(value).__module__}.{type(value).__qualname__}"
        elif is_plain_object(value) and id(value) not in self._objects:
            self._objects.add(id(value))
            # Its numbers and texts may be anything, such as a time or an id.
            for attribute, item in _attributes(value).items():
                yield from self._leaves(item, f"{name}.{attribute}", arrays_only=True)

    def _dense(self, value: torch.Tensor, name: str) -> Iterator[tuple[str, torch.Tensor]]:
        if value.is_nested:
            yield from self._leaves(value.unbind(), name, arrays_only=True)
        elif not value.is_meta:
            held = value.untyped_storage().nbytes() if is_plain_tensor(value) else 0
            folded = value.layout is not torch.strided or held > 0
            if folded and value.numel() * value.itemsize > max(held, _MOST_UNFOLDED_BYTES):
                self.unreadable[name] = "it is too large to make dense"
                return
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            yield name, dense.resolve_conj().resolve_neg()


def is_plain_object(value: object) -> bool:
    """Return whether it may hold data. Code does not, nor do a launch's compiled kernel, a logger and the like."""
    if isinstance(value, types.SimpleNamespace | torch.nn.Module):
        return True
    package = type(value).__module__.partition(".")[0]
    is_machinery = package in sys.stdlib_module_names or package in ("triton", "tunepool")
    return not (is_machinery or isinstance(value, type | torch.Tensor))


def _attributes(value: object) -> dict[str, object]:
    slots = (
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind)
    )
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _is_other_data(value: object, arrays_only: bool) -> bool:
    """Return whether it holds results that torch cannot be given, such as another library's array."""
    if isinstance(value, numpy.ndarray):
        return value.size > 0
    if isinstance(value, set | frozenset | Iterator):
        return not arrays_only
    return any(hasattr(type(value), protocol) for protocol in _ARRAY_PROTOCOLS)


def _scalar_as_tensor(value: Any) -> torch.Tensor:
    if (array := _as_array(value)) is None:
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
    return array if is_plain_array(array) and isinstance(getattr(torch, array.dtype.name, None), torch.dtype) else None


def _as_tensor(array: Any) -> torch.Tensor:
    shareable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    if not shareable or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
