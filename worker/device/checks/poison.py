"""A checked launch has its allocations filled with NaNs, since recycled memory may hold an earlier config's answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from tunepool.runtime.payload.tensors import UNINITIALIZED, as_bytes, is_plain_tensor
from tunepool.worker import errors
from tunepool.worker.device.workspace import Workspace

_Result = TypeVar("_Result")
_CANNOT_FILL = '"fill_empty_deterministic_" not implemented'


class Poisoner:
    """A Poisoner runs one search's checked launches with their allocations filled.

    torch's deterministic mode fills every allocation, also inside its operators, but raises for FP4 and other packed
    dtypes. Once it has, the search's own calls of `torch.empty` and the like are filled by their bytes instead.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._fills_bytes = False

    def run(self, launch: Callable[[], _Result]) -> _Result:
        if not self._fills_bytes:
            try:
                with deterministic_mode():
                    return launch()
            except Exception as error:
                if _CANNOT_FILL not in errors.describe(error):
                    raise
            self._fills_bytes = True
            self._workspace.note_changes()
            self._workspace.restore()
        with _FillBytes():
            return launch()


@contextmanager
def deterministic_mode() -> Iterator[None]:
    """Turn on torch's deterministic mode within the block. It only warns, unless the user had made it strict."""
    # The public setter imports the compiler stack, which takes seconds.
    was_on = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=was_warn_only or not was_on)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=was_warn_only)


class _FillBytes(TorchFunctionMode):
    """This mode sets every bit of the tensors that `torch.empty` and the like return."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in UNINITIALIZED and is_plain_tensor(result):
            as_bytes(result.untyped_storage()).fill_(0xFF)  # a NaN in each ordinary float
        return result
