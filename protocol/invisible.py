"""Keeping a search from the caller's torch, so that its first call of a kernel is like any later one."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

_DRAWS = re.compile(r"rand|normal|uniform|bernoulli|binomial|dropout|multinomial|poisson|exponential|cauchy|geometric")


@contextmanager
def outside_torch_modes() -> Iterator[None]:
    """Suspend this thread's dispatch and function modes, but for the one that sets the default device.

    Selective checkpointing, for one, records the operators that it sees and replays their results by position.
    """
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    kept = [mode for mode in modes if isinstance(mode, DeviceContext)]
    try:
        for mode in kept:
            _push_mode(mode)
        # `_disable_current_modes` imports torch's tracing stack, which takes a second.
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            yield
    finally:
        for _ in kept:
            _pop_mode()
        for mode in modes:
            _push_mode(mode)


@contextmanager
def without_traces() -> Iterator[None]:
    """Run the user's hooks or heuristics for a trial, unseen by a checkpoint and by the random generators.

    The grad mode stays the caller's, since a heuristic may choose the kernel's variant by it.
    """
    with ExitStack() as undoing, _UndoDraws(undoing):
        # A checkpoint counts the tensors that its hooks save. `torch.func` refuses hooks, so none is added otherwise.
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            undoing.enter_context(saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        yield


class _UndoDraws(TorchFunctionMode):
    """Saves the generators only once this thread draws, since putting them back would repeat other threads' numbers."""

    def __init__(self, undoing: ExitStack) -> None:
        self._undoing: ExitStack | None = undoing

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._undoing is not None and _DRAWS.search(getattr(function, "__name__", "")):
            gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            self._undoing.enter_context(torch.random.fork_rng(gpus))
            self._undoing = None
        return function(*args, **kwargs or {})
