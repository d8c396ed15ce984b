"""A library call, such as one of cuBLAS or cuDNN, can be a search's reference and also one of its timed jobs."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from tunepool.protocol.types import Blob

if TYPE_CHECKING:
    from tunepool.runtime.payload.entries import Work

# These switches under `torch.backends` trade precision for speed. The reference runs with these values.
_PRECISE = {
    "cudnn.conv.fp32_precision": "ieee",
    "cuda.matmul.allow_bf16_reduced_precision_reduction": False,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": False,
    "cuda.matmul.allow_fp16_accumulation": False,
}
_SWITCHES = (*_PRECISE, "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic")


def current_switches() -> dict[str, object]:
    """Return this process's switches that decide which kernel a library launches, by their paths."""
    return _read_switches(_SWITCHES)


@dataclass(frozen=True)
class LibraryCall:
    """A LibraryCall is the Runnable of a torch function that computes one tensor. It is timed, and never checked."""

    function: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    out: torch.Tensor
    takes_out: bool  # if False, the function returns a new tensor
    switches: dict[str, object] = field(default_factory=current_switches)

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> "Work":
        own = current_switches()
        differing = {path: value for path, value in self.switches.items() if value != own[path]}

        def work() -> nullcontext[None]:
            with _switched(differing):
                self._call()
            return nullcontext()

        return work

    def as_reference(self) -> None:
        """Write the function's result to `out`, at full precision."""
        with _switched(_PRECISE):
            result = self._call()
        if not self.takes_out:
            self.out.copy_(result)

    def _call(self) -> Any:
        if self.takes_out:
            return self.function(*self.inputs, out=self.out)
        return self.function(*self.inputs)


@contextmanager
def _switched(values: Mapping[str, object]) -> Iterator[None]:
    before = _read_switches(values)
    _set_switches(values)
    try:
        yield
    finally:
        _set_switches(before)


def _read_switches(paths: Iterable[str]) -> dict[str, object]:
    return {path: operator.attrgetter(path)(torch.backends) for path in paths}


def _set_switches(values: Mapping[str, object]) -> None:
    for path, value in values.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, torch.backends), name, value)
