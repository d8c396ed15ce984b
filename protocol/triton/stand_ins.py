"""Arguments like the caller's over other memory, on which hooks can run in the caller's process and harm nothing."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tunepool.protocol.payload.containers import map_leaves
from tunepool.protocol.payload.contents import copy_of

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
