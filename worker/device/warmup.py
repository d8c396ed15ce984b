"""An idle GPU worker warms up, so that it is ready at once when it has to replace one that has died.

CUDA loads each of torch's kernels at its first launch. For those that copying, checking and timing use, that takes
twice as long as making the context.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends.base import Backend
from tunepool.runtime.check import Check
from tunepool.runtime.payload.tensors import Layout
from tunepool.worker.device.checks.base import describe_output
from tunepool.worker.device.checks.comparison import Expected, Output, Rules
from tunepool.worker.device.workspace import Workspace

_BYTES = 1 << 20
_ROW_LENGTH = 512


class _Interrupted(Exception):
    """A request has arrived during the warm-up."""


class _Interruptible(TorchFunctionMode):
    """This mode raises _Interrupted before any of torch's functions, once a request is waiting."""

    def __init__(self, has_request: Callable[[], bool]) -> None:
        self._has_request = has_request

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._has_request():
            raise _Interrupted
        return function(*args, **kwargs or {})


def warm_up(backend: Backend, kind: MemoryKind, has_request: Callable[[], bool]) -> bool:
    """Launch the kernels that a trial needs, and return False if a request has interrupted that.

    Another call soon gets past the kernels that are loaded by then.
    """
    try:
        with _Interruptible(has_request):
            _run_dummy_trial(backend, kind)
    except _Interrupted:
        return False
    except RuntimeError:
        pass  # memory is short, most likely. A search that meets the same error reports it, which a standby cannot
    finally:
        backend.synchronize()
    return True


def _run_dummy_trial(backend: Backend, kind: MemoryKind) -> None:
    workspace = Workspace(backend)
    workspace.fill((Region(kind, 0, _BYTES),), (Blob(bytes(_BYTES)),))
    workspace.damage()
    backend.timer(workspace.restore).sample(workspace.restore)

    copy = workspace.copies[0]
    layout = Layout(torch.float16, (_BYTES // 2,), (1,))
    before = copy.before(layout, 0).view(-1, _ROW_LENGTH)
    values = layout.over(copy.working, 0)
    values[:1].fill_(1)
    values[1:2].fill_(2)
    expected = Expected(Output(values.view(-1, _ROW_LENGTH), before))
    rules = Rules(Check(), 0)
    describe_output(expected, "", rules)
    expected.difference(before, rules)
