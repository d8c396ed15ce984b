"""This file handles torch's global modes, in a worker and in the caller.

A worker adopts the caller's switches, since they change what a callable does. In the caller, a search is hidden from
torch's modes, so that the first call of a kernel looks like any later one.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

_RANDOM_OPERATORS = re.compile(
    r"rand|normal|uniform|bernoulli|binomial|dropout|multinomial|poisson|exponential|cauchy|geometric"
)


@dataclass(frozen=True)
class TorchModes:
    """TorchModes are the settings of torch's that change what a callable does, which a worker adopts."""

    grad: bool
    dtype: torch.dtype
    allocate_on_gpu: bool
    tf32: bool
    autocast: dict[str, torch.dtype]  # by device type

    @classmethod
    def current(cls) -> "TorchModes":
        """Return the modes of the calling thread."""
        return cls(
            grad=torch.is_grad_enabled(),
            dtype=torch.get_default_dtype(),
            allocate_on_gpu=torch.get_default_device().type == "cuda",
            tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
            autocast={
                kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
            },
        )

    def set_again(self) -> None:
        """Set the switches that the user's code can change with a plain call, and may have left changed."""
        torch.set_default_dtype(self.dtype)
        torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
        torch.set_grad_enabled(self.grad)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put these modes into effect for a block."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            self.set_again()
            if self.allocate_on_gpu and torch.cuda.is_available():
                stack.enter_context(torch.device("cuda"))
            for kind, dtype in self.autocast.items():
                # A cached cast would outlive the restoring of its tensor.
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured, so that nothing may wait for the GPU or read its memory."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def outside_torch_modes() -> Iterator[None]:
    """Suspend this thread's dispatch and function modes, except the one that sets the default device.

    Selective checkpointing, for example, records the operators that it sees and replays their results by position.
    """
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    kept = [mode for mode in modes if isinstance(mode, DeviceContext)]
    try:
        for mode in kept:
            _push_mode(mode)
        # `_disable_current_modes` imports torch's tracing stack, which takes a second.
        has_dispatch_modes = torch._C._len_torch_dispatch_stack() > 0
        with _disable_current_modes() if has_dispatch_modes else nullcontext():
            yield
    finally:
        for _ in kept:
            _pop_mode()
        for mode in modes:
            _push_mode(mode)


@contextmanager
def without_traces() -> Iterator[None]:
    """Run the user's hooks or heuristics without affecting an activation checkpoint or the random generators.

    The grad mode stays the caller's, since a heuristic may choose the kernel's variant by it.
    """
    with ExitStack() as cleanup, _RestoreRandomState(cleanup):
        # A checkpoint counts the tensors that its hooks save. `torch.func` refuses hooks, so none is added otherwise.
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            cleanup.enter_context(saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        yield


class _RestoreRandomState(TorchFunctionMode):
    """This mode saves the random generators when this thread first uses them, and has `cleanup` restore them.

    Restoring them in any case would make other threads repeat their numbers.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup: ExitStack | None = cleanup  # None once the generators are saved

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._cleanup is not None and _RANDOM_OPERATORS.search(getattr(function, "__name__", "")):
            gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            self._cleanup.enter_context(torch.random.fork_rng(gpus))
            self._cleanup = None
        return function(*args, **(kwargs or {}))
