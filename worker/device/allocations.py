"""Moving the tensors that a callable allocates against guard pages, as they are made."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tunepool.protocol.types import GuardPages, MemoryKind
from tunepool.runtime.payload.arguments import leaves
from tunepool.runtime.payload.tensors import as_bytes, has_own_storage, is_plain_tensor
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.pages import MOST_STORAGES, copy_to_edge

_ONLY_USERS = 2  # of a storage that one tensor has: that tensor, and the Python object through which it is asked
_RESIZES = torch.ops.aten.resize_.default, torch.ops.aten.resize_as_.default
_FROM_A_LIST = torch.ops.aten.lift_fresh.default  # `torch.tensor` passes its result through this


class GuardedAllocations(TorchDispatchMode):
    """This dispatch mode puts the storage of each new tensor that an operator returns against a guard page."""

    supports_higher_order_operators = True

    def __init__(self, backend: Backend, at_end: bool, plan: GuardPages) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend, self._at_end, self._plan = backend, at_end, plan
        self._moves_left = MOST_STORAGES
        self._own: set[int] = set()  # torch's handles of the storages that it has moved, and of new empty ones

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep compiled functions compiled. torch would otherwise run them eagerly from then on."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Decline torch's wrapper, which imports the compiler stack and takes seconds."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handle: Callable[..., Any] = self._call
        if "torch._dynamo" in sys.modules:
            handle = torch.compiler.disable(handle)
        return handle(operator, args, kwargs or {})

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = [each for each in leaves([args, list(kwargs.values())]) if isinstance(each, torch.Tensor)]
        kept = [each for each in inputs if not self._gets_new_memory(operator, each)]
        if operator in _RESIZES and self._is_own(args[0]):
            _move_back(args[0])
        if _is_custom(operator) and inputs and all(map(has_own_storage, inputs)):
            # torch suspends a mode while it handles a call, and the operator's own body is where it allocates.
            key = torch.DispatchKey.CUDA if any(each.is_cuda for each in inputs) else torch.DispatchKey.CPU
            with self:
                result = operator.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        for output in leaves(result):
            if any(output is each for each in kept):
                continue
            if _is_new(output):
                self._move(output)
            elif _has_no_memory(output):
                self._own.add(output.untyped_storage()._cdata)
        return result

    def _is_own(self, tensor: torch.Tensor) -> bool:
        """Return whether this launch has made the tensor's storage, and no other tensor views it."""
        return has_own_storage(tensor) and tensor.untyped_storage()._cdata in self._own and _is_alone(tensor)

    def _gets_new_memory(self, operator: object, argument: torch.Tensor) -> bool:
        """Return whether the argument counts as an allocation if the operator returns it."""
        may_grow = operator in _RESIZES or _has_no_memory(argument)  # the latter as an `out=`
        return operator is _FROM_A_LIST or (may_grow and self._is_own(argument))

    def _move(self, tensor: torch.Tensor) -> None:
        if not self._moves_left or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        place = MemoryKind.GPU if tensor.is_cuda else MemoryKind.PINNED if tensor.is_pinned() else MemoryKind.HOST
        if (pages := self._backend.pages(place)) is not None:
            storage = copy_to_edge(as_bytes(tensor.untyped_storage()), pages, self._at_end, self._plan)
            tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            self._own.add(storage._cdata)
            self._moves_left -= 1


def _is_custom(operator: object) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and operator.namespace not in ("aten", "prim", "prims")


def _is_new(value: Any) -> bool:
    """Return whether it is a tensor with a storage from torch's allocator that no other tensor views."""
    return is_plain_tensor(value) and bool(value.untyped_storage().resizable()) and _is_alone(value)


def _is_alone(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= _ONLY_USERS


def _has_no_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and has_own_storage(value) and not value.untyped_storage().nbytes()


def _move_back(tensor: torch.Tensor) -> None:
    """Give the tensor a storage from torch's allocator again, since only those can be resized."""
    storage = as_bytes(tensor.untyped_storage()).clone().untyped_storage()
    tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
