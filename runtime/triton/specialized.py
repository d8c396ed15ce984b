"""A compiler such as Inductor specializes its Triton kernels itself. A worker launches those without Triton's JIT."""

import functools
import types
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunepool.protocol.types import Blob

if TYPE_CHECKING:
    from tunepool.runtime.payload.entries import Work


@dataclass(frozen=True)
class BinaryLaunch:
    """A BinaryLaunch is the Runnable of one compiled kernel. The kernel's source does not travel with it."""

    artifact: str  # the artifact's id
    signature: dict[str, Any]  # as in a Specialization
    constants: dict[tuple[int, ...], Any]
    arguments: dict[str, Any]  # of all parameters in their order, with the constants among them
    grid: tuple[int, int, int]

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> "Work":
        from tunepool.runtime.triton.load import Interceptor

        # This is all that Triton's launcher reads of an `ASTSource`.
        kernel = types.SimpleNamespace(arg_names=list(self.arguments))
        source = types.SimpleNamespace(fn=kernel, signature=self.signature, constants=self.constants)

        @functools.cache  # an error in loading it belongs to the job's first launch
        def launcher() -> Any:
            return Interceptor.of_this_process.loaded(self.artifact, artifacts[self.artifact], source)[self.grid]

        def work() -> nullcontext[None]:
            launcher()(*self.arguments.values())
            return nullcontext()

        return work


@dataclass(frozen=True)
class InterpretedLaunch:
    """An InterpretedLaunch takes the place of a BinaryLaunch under Triton's interpreter, which has no binaries."""

    kernel: Any
    arguments: dict[str, Any]
    grid: tuple[int, int, int]

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> "Work":
        def work() -> nullcontext[None]:
            self.kernel[self.grid](**self.arguments)
            return nullcontext()

        return work
