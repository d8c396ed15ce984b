"""This module walks a launch's arguments: to list their tensors, to copy them, or to find raw pointers among them.

It is the one place that knows the children of each kind of container. A walk chooses the `ContainerKind`s that it
enters, and takes any other value for a leaf.
"""

import collections
import copy
import dataclasses
import gc
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy
import torch

from tunepool.protocol.types import digest
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.payload.tensors import copy_of, is_plain_tensor, over_storage, pieces, small_integers


@dataclasses.dataclass(frozen=True)
class ContainerKind:
    """A ContainerKind is one kind of value that holds others. It knows their keys, and how their paths are written."""

    matches: Callable[[Any], bool]
    children: Callable[[Any], Iterable[tuple[Any, Any]]]  # gives each child after its index, key or attribute name
    has_attributes: bool = False

    def path(self, parent: str, key: Any) -> str:
        """Return the path of a child, as Python would spell it: `x[0]`, `x['lse']` or `x.grad`."""
        return f"{parent}.{key}" if self.has_attributes else f"{parent}[{key!r}]"


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_frozen_dataclass(value: Any) -> bool:
    return _is_dataclass(value) and value.__dataclass_params__.frozen


def _has_dict(value: Any) -> bool:
    return isinstance(getattr(value, "__dict__", None), dict)


def _is_wrapper(value: Any) -> bool:
    return (hasattr(value, "base") or hasattr(value, "data_ptr")) and hasattr(value, "__dict__")


def _items(value: Any) -> Any:
    return value.items()


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))


def _attributes(value: Any) -> Any:
    return vars(value).items()


def _slots_and_attributes(value: Any) -> Iterable[tuple[str, Any]]:
    found = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            slots = [name for name, member in vars(cls).items() if isinstance(member, types.MemberDescriptorType)]
            found.update({name: getattr(value, name, None) for name in slots})
    found.update(getattr(value, "__dict__", {}))
    return found.items()


SEQUENCE = ContainerKind(lambda value: isinstance(value, (tuple, list)), enumerate)
DEQUE = ContainerKind(lambda value: isinstance(value, collections.deque), enumerate)
DICT = ContainerKind(lambda value: isinstance(value, dict), _items)
MAPPING = ContainerKind(lambda value: isinstance(value, Mapping), _items)
DATACLASS = ContainerKind(_is_dataclass, _fields, has_attributes=True)
FROZEN_DATACLASS = ContainerKind(_is_frozen_dataclass, _fields, has_attributes=True)
OBJECT = ContainerKind(_has_dict, _attributes, has_attributes=True)
OBJECT_WITH_SLOTS = ContainerKind(lambda value: True, _slots_and_attributes, has_attributes=True)
# A wrapper is a tensor descriptor, a `triton.reinterpret`, or a library's own pointer.
WRAPPER = ContainerKind(_is_wrapper, _attributes, has_attributes=True)

# A kernel's argument is taken apart at these. Triton's descriptors are dataclasses too, but not frozen ones.
_KERNEL_CONTAINERS = (SEQUENCE, FROZEN_DATACLASS)


def kind_of(value: Any, kinds: Sequence[ContainerKind]) -> ContainerKind | None:
    """Return the first of the kinds that the value is of. It is None for a leaf."""
    for kind in kinds:
        if kind.matches(value):
            return kind
    return None


def children(value: Any, kinds: Sequence[ContainerKind]) -> Iterable[tuple[Any, Any]]:
    """Return the keys and children of a value of one of the kinds. Any other value has none."""
    kind = kind_of(value, kinds)
    return () if kind is None else kind.children(value)


def leaves(value: Any) -> Iterator[Any]:
    """Yield all that the value holds in tuples, lists and frozen dataclasses, or else the value itself."""
    kind = kind_of(value, _KERNEL_CONTAINERS)
    if kind is None:
        yield value
        return
    for _, child in kind.children(value):
        yield from leaves(child)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of the value in which each of its `leaves` is replaced by what the function returns for it."""
    kind = kind_of(value, _KERNEL_CONTAINERS)
    if kind is None:
        return function(value)
    if kind is SEQUENCE:
        return like(value, (map_leaves(function, child) for _, child in kind.children(value)))
    result = copy.copy(value)
    for name, child in kind.children(value):
        object.__setattr__(result, name, map_leaves(function, child))
    return result


def like(original: tuple[Any, ...] | list[Any], items: Iterable[Any]) -> Any:
    """Return the items in a list, tuple or named tuple of the original's type."""
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def leaves_of(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value that a kernel gets, out of its tuples and wrappers, after the name of its argument."""
    return ((name, leaf) for name, value in named.items() for leaf in _kernel_values(value))


def _kernel_values(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from _kernel_values(item)
        return
    inside = list(leaves(argument))
    if not any(hasattr(leaf, "data_ptr") for leaf in inside):
        inside = [argument]  # a list or dataclass without tensors is one constant
    for leaf in inside:
        yield from _unwrapped(leaf)


def _unwrapped(value: Any) -> Iterator[Any]:
    """Yield the tensors of a descriptor, or of a pointer that follows them, such as a `triton.reinterpret`."""
    if isinstance(value, torch.Tensor):
        yield value
    elif hasattr(value, "data_ptr"):
        yield from (child for _, child in children(value, [WRAPPER]) if isinstance(child, torch.Tensor))
        if not _follows_its_tensors(value):
            yield value
    else:
        base = getattr(value, "base", value)
        if hasattr(base, "data_ptr"):
            yield from _unwrapped(base)
        else:
            yield base


def _follows_its_tensors(pointer: Any) -> bool:
    """Return whether a pointer's address would move with its tensors. Many keep the address as a number."""

    try:
        return bool(on_other_storages(pointer, on_meta).data_ptr() != pointer.data_ptr())
    except Exception:  # what cannot be copied here cannot be rebuilt in a worker either
        return False


_Result = TypeVar("_Result")
_OtherStorage = Callable[[torch.UntypedStorage], torch.UntypedStorage]
_LARGE_BYTES = 1 << 30


class StandIns:
    """StandIns are copies of one launch's storages. Each is made when it is first needed, and serves every config."""

    def __init__(self, saves_memory: bool = False) -> None:
        """Make no copy yet. With `saves_memory`, every storage counts as large."""
        self._large_bytes = 0 if saves_memory else _LARGE_BYTES
        self._copies: dict[int, torch.UntypedStorage] = {}
        self._needs_all_values = False

    def call(self, function: Callable[[Any], _Result], arguments: Any) -> _Result:
        """Call the function with stand-ins for the arguments. A large storage is copied only if it fails without."""
        uncopied: list[torch.UntypedStorage] = []

        def other(storage: torch.UntypedStorage) -> torch.UntypedStorage:
            if storage.nbytes() >= self._large_bytes and not self._needs_all_values:
                uncopied.append(storage)
                return on_meta(storage)
            if storage.data_ptr() not in self._copies:
                self._copies[storage.data_ptr()] = copy_of(storage)
            return self._copies[storage.data_ptr()]

        try:
            return function(on_other_storages(arguments, other))
        except Exception:
            if not uncopied:
                raise
        self._needs_all_values = True
        return self.call(function, arguments)


def on_meta(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a storage of the same size that has no memory, and whose address is 0."""
    return torch.UntypedStorage(storage.nbytes(), device="meta")


def on_other_storages(value: Any, other: _OtherStorage) -> Any:
    """Return an argument like this one, with each tensor over the storage that `other` gives for its own."""
    return map_leaves(lambda leaf: _on_other_storage(leaf, other), value)


def _on_other_storage(value: Any, other: _OtherStorage) -> Any:
    if isinstance(value, torch.Tensor):
        tensor = over_storage(value, other(value.untyped_storage()))
        vars(tensor).update(vars(value))  # a hook may read the tensor's attributes
        return tensor
    if WRAPPER.matches(value):
        wrapper = copy.copy(value)
        for name, child in WRAPPER.children(value):
            setattr(wrapper, name, on_other_storages(child, other))
        return wrapper
    return value


_LOWEST_ADDRESS = 1 << 32
_HIGHEST_ADDRESS = 1 << 57
_MOST_LOOKUPS = 64  # for the values of one tensor
_LONGEST_TABLE = 4096  # entries in a tensor that may hold distances
_FAR = 1 << 16  # a smaller index often leads to a neighbouring tensor by chance


def find_raw_pointer(leaves: Iterable[tuple[str, Any]], on_gpu: bool) -> str | None:
    """Return the name of an argument that holds the address of memory in this process."""
    is_allocated = cuda_driver.is_allocated if on_gpu else _host_address_test()
    for name, value in leaves:
        # Triton takes any object with `data_ptr` for a pointer.
        is_pointer = not isinstance(value, torch.Tensor) and callable(getattr(value, "data_ptr", None))
        if (is_pointer and value.data_ptr()) or any(map(is_allocated, _possible_addresses(value))):
            return name
    return None


def find_pointer_distance(leaves: Sequence[tuple[str, Any]], sizes: Container[str]) -> str | None:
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
        in_elements = [each // tensor.itemsize for each in in_bytes if each % tensor.itemsize == 0]
        distances.update(in_bytes, in_elements)
    distances -= {0, *strides}
    for name, value in leaves:
        if isinstance(value, int) and name not in sizes and value in distances:
            return name
        entries = _distance_table(value)
        if entries:
            found = distances.intersection(entries)
            if found == entries or any(abs(each) >= _FAR for each in found):
                return name
    return None


def _distance_table(value: Any) -> set[int]:
    """Return the entries of a short tensor of integers, other than 0."""
    if not (is_plain_tensor(value) and value.dtype in (torch.int32, torch.int64) and value.numel() <= _LONGEST_TABLE):
        return set()
    entries = small_integers(value)
    return set() if entries is None else set(entries.flatten().tolist()) - {0}


def _possible_addresses(value: Any) -> Iterator[int]:
    """Yield the number, or some of the tensor's entries, if they are in the range of addresses."""
    if isinstance(value, int) and _LOWEST_ADDRESS <= value < _HIGHEST_ADDRESS:
        yield value
    elif is_plain_tensor(value) and value.dtype in (torch.int64, torch.uint64):
        for part in _int64_parts(value):
            if part.max() < _LOWEST_ADDRESS:
                continue
            in_range = part[(part >= _LOWEST_ADDRESS) & (part < _HIGHEST_ADDRESS)]
            if len(in_range):
                yield from in_range[:_MOST_LOOKUPS].tolist()
                return


def _int64_parts(tensor: torch.Tensor) -> Iterable[Any]:
    """Return all entries of a small tensor as one array, or evenly spread pieces of a large one."""
    whole = small_integers(tensor)
    if whole is not None:
        return [whole]
    return (piece.view(numpy.int64) for piece in pieces(tensor))


def _live_tensors() -> list[tuple[int, range]]:
    """Return the address of each tensor in this process, with the addresses of its storage."""
    found = []
    with torch._C.DisableTorchFunctionSubclass():  # a lazy module's parameters, for one, refuse every method
        for each in gc.get_objects():
            if issubclass(type(each), torch.Tensor) and has_address(each):
                storage = each.untyped_storage()
                found.append((each.data_ptr(), range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())))
    return found


def has_address(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's `data_ptr` points at real memory that holds its elements."""
    if not (is_plain_tensor(tensor) and torch._C._has_storage(tensor)):  # those of `torch.func` have none
        return False
    return not (torch._is_functional_tensor(tensor) or tensor._is_zerotensor())  # their storages have no memory


def _host_address_test() -> Callable[[int], bool]:
    """Return a test of whether an address lies in a host tensor, for Triton's interpreter.

    Any mapped address would not do, since uninitialized host memory is full of those.
    """
    spans: list[range] = []

    def is_allocated(address: int) -> bool:
        if not spans:
            spans.extend(storage for _, storage in _live_tensors())
        return any(address in span for span in spans)

    return is_allocated


def input_signature(named: Mapping[str, object]) -> str:
    """Return a hash of what can lead a correct kernel out of bounds: sizes, strides and indices."""
    facts: list[object] = []
    for _, leaf in leaves_of(named):
        if isinstance(leaf, int):
            facts.append(leaf)
        elif is_plain_tensor(leaf):
            facts += leaf.shape, leaf.stride()
            values = small_integers(leaf) if leaf.dtype in (torch.int32, torch.int64) else None
            if values is not None:
                facts += int(values.min()), int(values.max()), int(values.sum(dtype=values.dtype))
    return digest(repr(facts))
