"""Filling what a checked launch allocates with NaNs, lest recycled memory hold an earlier config's answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from tunepool.runtime.payload.tensors import UNINITIALIZED, as_bytes, is_plain_tensor
from tunepool.worker import failures
from tunepool.worker.device.workspace import Workspace

_Result = TypeVar("_Result")
_CANNOT_FILL = '"fill_empty_deterministic_" not implemented'


class Poison:
    """Runs one search's checked launches.

    torch's deterministic mode fills every allocation, also inside its operators, but raises for FP4 and other packed
    dtypes. Once it has, the search's own calls of `torch.empty` and the like are filled by their bytes instead.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._by_bytes = False

    def run(self, launch: Callable[[], _Result]) -> _Result:
        if not self._by_bytes:
            try:
                with deterministic_mode():
                    return launch()
            except Exception as error:
                if _CANNOT_FILL not in failures.describe(error):
                    raise
            self._by_bytes = True
            self._workspace.note_changes()
            self._workspace.restore()
        with _FillBytes():
            return launch()


@contextmanager
def deterministic_mode() -> Iterator[None]:
    # The public setter imports the compiler stack, which takes seconds.
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=before[1] or not before[0])
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


class _FillBytes(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in UNINITIALIZED and is_plain_tensor(result):
            as_bytes(result.untyped_storage()).fill_(0xFF)  # a NaN in each ordinary float
        return result
