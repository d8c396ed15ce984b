"""A worker launches a kernel without Triton's JIT if the caller, or Inductor, has specialized it already."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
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
    arguments: dict[str, Any]  # of all parameters in their order, with the constants among them
    grid: tuple[int, int, int]

    def bind(self, shared: Any, args: Sequence[Any], artifacts: Mapping[str, Blob]) -> "Work":
        from tunepool.runtime.triton.load import Interceptor, bare_launch

        source = types.SimpleNamespace(signature=self.signature)  # all that Triton's launcher needs of an `ASTSource`

        @functools.cache  # an error in loading it belongs to the job's first launch
        def loaded() -> Callable[[], None]:
            compiled = Interceptor.of_this_process.loaded(self.artifact, artifacts[self.artifact], source)
            return bare_launch(compiled, self.grid, tuple(self.arguments.values()))

        def work() -> nullcontext[None]:
            launch = loaded()
            launch()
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
