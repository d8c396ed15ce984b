"""Loading the kernels that copying, checking and timing use, so that a standby is ready at once.

CUDA loads each of torch's kernels at its first launch. Together that takes twice as long as making the context.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.check import Check
from tunepool.runtime.payload.tensors import Layout
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.comparison import Expected, Output, Rules
from tunepool.worker.device.produced import finding_of
from tunepool.worker.device.workspace import Workspace

_BYTES = 1 << 20


class _Needed(Exception):
    """An order has come."""


class _Interruptible(TorchFunctionMode):
    def __init__(self, is_needed: Callable[[], bool]) -> None:
        self._is_needed = is_needed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_needed():
            raise _Needed
        return function(*args, **kwargs or {})


def rehearse(backend: Backend, place: MemoryKind, is_needed: Callable[[], bool]) -> bool:
    """Return False if it has given way to an order. Another try is soon past what is loaded by then."""
    try:
        with _Interruptible(is_needed):
            _go_through_a_trial(backend, place)
    except _Needed:
        return False
    except RuntimeError:
        pass  # memory is short, most likely. A search that meets the same error reports it, and a standby could not
    finally:
        backend.synchronize()
    return True


def _go_through_a_trial(backend: Backend, place: MemoryKind) -> None:
    workspace = Workspace(backend)
    workspace.fill((Region(place, 0, _BYTES),), (Blob(bytes(_BYTES)),))
    workspace.note_changes()
    workspace.damage()
    backend.stopwatch(workspace.restore).sample(workspace.restore)
    copy = workspace.copies[0]
    layout = Layout(torch.float16, (_BYTES // 2,), (1,))
    before, values = copy.before(layout, 0), layout.over(copy.working, 0)
    values[:1].fill_(1)
    values[1:2].fill_(2)
    expected, rules = Expected(Output(values.view(-1, 512), before.view(-1, 512))), Rules(Check(), 0)
    finding_of(expected, "", rules)
    expected.difference(before.view(-1, 512), rules)
