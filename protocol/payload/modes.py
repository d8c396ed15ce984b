"""The switches of torch's that change what a callable does, carried from the caller to the worker."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TorchModes:
    grad: bool
    dtype: torch.dtype
    allocate_on_gpu: bool
    tf32: bool
    autocast: dict[str, torch.dtype]  # by device type

    @classmethod
    def current(cls) -> "TorchModes":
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
        """Set those switches that a program turns with a plain call, and may leave turned."""
        torch.set_default_dtype(self.dtype)
        torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
        torch.set_grad_enabled(self.grad)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            self.set_again()
            if self.allocate_on_gpu and torch.cuda.is_available():
                stack.enter_context(torch.device("cuda"))
            for kind, dtype in self.autocast.items():
                # A cached cast would outlive the restoring of its tensor.
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield
