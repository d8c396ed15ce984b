"""Moving the tensors that a callable allocates against guard pages, as they are made."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tunepool.protocol.jobs import GuardPages, Place
from tunepool.protocol.payload.containers import leaves
from tunepool.protocol.payload.memory import as_bytes
from tunepool.protocol.payload.views import has_own_storage, is_plain_tensor
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.pages import MOST_STORAGES, copy_to_edge

_ONLY_USERS = 2  # of a storage that one tensor has: that tensor, and the Python object through which it is asked


class GuardedAllocations(TorchDispatchMode):
    """Within it, each new tensor that an operator returns has its storage against a guard page."""

    supports_higher_order_operators = True

    def __init__(self, backend: Backend, at_end: bool, plan: GuardPages) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend, self._at_end, self._plan = backend, at_end, plan
        self._moves_left = MOST_STORAGES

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
        if _is_custom(operator) and inputs and all(map(has_own_storage, inputs)):
            # torch suspends a mode while it handles a call, and the operator's own body is where it allocates.
            key = torch.DispatchKey.CUDA if any(each.is_cuda for each in inputs) else torch.DispatchKey.CPU
            with self:
                result = operator.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        for output in leaves(result):
            if self._moves_left and _is_new(output) and not any(output is each for each in inputs):
                self._move(output)
        return result

    def _move(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        place = Place.GPU if tensor.is_cuda else Place.PINNED if tensor.is_pinned() else Place.HOST
        if (pages := self._backend.pages(place)) is not None:
            storage = copy_to_edge(as_bytes(tensor.untyped_storage()), pages, self._at_end, self._plan)
            tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            self._moves_left -= 1


def _is_custom(operator: object) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and operator.namespace not in ("aten", "prim", "prims")


def _is_new(value: Any) -> bool:
    """Return whether it is a tensor with a storage from torch's allocator that no other tensor views."""
    if not is_plain_tensor(value):
        return False
    storage = value.untyped_storage()
    return bool(storage.resizable()) and torch._C._storage_Use_Count(storage._cdata) <= _ONLY_USERS
