"""Walking a launch's arguments: to list their tensors, to copy them, or to find raw pointers among them."""

import copy
import dataclasses
import gc
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy
import torch

from tunepool.protocol.types import digest
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.payload.tensors import copy_of, is_plain_tensor, pieces, small_integers


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    elif _is_record(value):
        yield from leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return like(value, (map_leaves(function, item) for item in value))
    if not _is_record(value):
        return function(value)
    record = copy.copy(value)
    for field in dataclasses.fields(value):
        object.__setattr__(record, field.name, map_leaves(function, getattr(value, field.name)))
    return record


def like(original: tuple[Any, ...] | list[Any], items: Iterable[Any]) -> Any:
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def _is_record(value: Any) -> bool:
    """Triton's descriptors are dataclasses too, but not frozen."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and value.__dataclass_params__.frozen  # type: ignore[attr-defined]


def leaves_of(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What a kernel gets, out of its tuples and wrappers, each with the name of its argument."""
    return ((name, leaf) for name, value in named.items() for leaf in _leaves(value))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
        return
    inside = list(leaves(value))
    has_tensors = any(hasattr(leaf, "data_ptr") for leaf in inside)  # one without is a constant
    for leaf in inside if has_tensors else [value]:
        yield from _unwrapped(leaf)


def _unwrapped(value: Any) -> Iterator[Any]:
    """Give the tensors of a descriptor or of a pointer that follows them, such as a `triton.reinterpret`."""
    import torch

    if isinstance(value, torch.Tensor):
        yield value
    elif not hasattr(value, "data_ptr"):
        base = getattr(value, "base", value)
        yield from _unwrapped(base) if hasattr(base, "data_ptr") else [base]
    else:
        yield from (field for field in getattr(value, "__dict__", {}).values() if isinstance(field, torch.Tensor))
        if not _follows_its_tensors(value):
            yield value


def _follows_its_tensors(pointer: Any) -> bool:
    """Return whether its address would move with its tensors. Many keep the address as a number."""

    try:
        return bool(on_other_storages(pointer, on_meta).data_ptr() != pointer.data_ptr())
    except Exception:  # what cannot be copied here cannot be rebuilt in a worker either
        return False


_Result = TypeVar("_Result")
_OtherStorage = Callable[[torch.UntypedStorage], torch.UntypedStorage]
_LARGE_BYTES = 1 << 30


class StandIns:
    """Copies of one launch's storages. Each is made when it is first needed, and serves every config."""

    def __init__(self) -> None:
        self._copies: dict[int, torch.UntypedStorage] = {}
        self._needs_all_values = False

    def call(self, function: Callable[[Any], _Result], arguments: Any) -> _Result:
        """Call the function with stand-ins for the arguments. A large storage is copied only if it fails without."""
        spared: list[torch.UntypedStorage] = []

        def other(storage: torch.UntypedStorage) -> torch.UntypedStorage:
            if storage.nbytes() >= _LARGE_BYTES and not self._needs_all_values:
                spared.append(storage)
                return on_meta(storage)
            if storage.data_ptr() not in self._copies:
                self._copies[storage.data_ptr()] = copy_of(storage)
            return self._copies[storage.data_ptr()]

        try:
            return function(on_other_storages(arguments, other))
        except Exception:
            if not spared:
                raise
        self._needs_all_values = True
        return self.call(function, arguments)


def on_meta(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a storage of the same size that has no memory, and whose address is 0."""
    return torch.UntypedStorage(storage.nbytes(), device="meta")


def on_other_storages(value: Any, other: _OtherStorage) -> Any:
    """An argument like this one, with each of its tensors over the storage that `other` gives for its own."""
    return map_leaves(lambda leaf: _on_other_storage(leaf, other), value)


def _on_other_storage(value: Any, other: _OtherStorage) -> Any:
    if isinstance(value, torch.Tensor):
        storage = other(value.untyped_storage())
        tensor = torch.empty(0, dtype=value.dtype, device=storage.device)
        vars(tensor).update(vars(value))  # a hook may read one
        return tensor.set_(storage, value.storage_offset(), value.shape, value.stride())
    # A descriptor, a `triton.reinterpret`, or a library's own pointer.
    if (hasattr(value, "base") or hasattr(value, "data_ptr")) and hasattr(value, "__dict__"):
        wrapper = copy.copy(value)
        for name, field in vars(value).items():
            setattr(wrapper, name, on_other_storages(field, other))
        return wrapper
    return value


_LOWEST, _HIGHEST = 1 << 32, 1 << 57
_LOOKED_UP = 64  # of one tensor's values
_LONGEST_TABLE = 4096  # of distances
_FAR = 1 << 16  # a smaller index often leads to a neighbouring tensor by chance


def find_raw_pointer(leaves: Iterable[tuple[str, Any]], on_gpu: bool) -> str | None:
    """The name of an argument that holds the address of memory in this process."""
    is_allocated = cuda_driver.is_allocated if on_gpu else _in_a_host_tensor()
    for name, value in leaves:
        # Triton takes any object with `data_ptr` for a pointer.
        is_pointer = not isinstance(value, torch.Tensor) and callable(getattr(value, "data_ptr", None))
        if (is_pointer and value.data_ptr()) or any(map(is_allocated, _suspects(value))):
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


def input_signature(named: Mapping[str, object]) -> str:
    """A hash of what can lead a sound kernel astray: sizes, strides and indices."""
    facts: list[object] = []
    for _, leaf in leaves_of(named):
        if isinstance(leaf, int):
            facts.append(leaf)
        elif is_plain_tensor(leaf):
            facts += leaf.shape, leaf.stride()
            if leaf.dtype in (torch.int32, torch.int64) and (values := small_integers(leaf)) is not None:
                facts += int(values.min()), int(values.max()), int(values.sum(dtype=values.dtype))
    return digest(repr(facts))
