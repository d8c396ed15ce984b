"""`tunepool demo` tunes this kernel. In one config, `STRAY` moves its stores far out of bounds."""

import torch
import triton
import triton.language as tl

from tunepool.api.autotune import autotune

_CONFIGS = [triton.Config({"BLOCK": 1 << power, "STRAY": 0}) for power in range(7, 14)]
_CONFIGS.insert(3, triton.Config({"BLOCK": 1024, "STRAY": 1 << 40}))


@autotune(_CONFIGS, key=["size"], force=True)
@triton.jit  # type: ignore[untyped-decorator]
def demo_add(total: tl.tensor, addend: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, STRAY: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    result = tl.load(total + offsets, mask=inside) + tl.load(addend + offsets, mask=inside)
    tl.store(total + STRAY + offsets, result, mask=inside)


def add_in_place(total: torch.Tensor, addend: torch.Tensor) -> None:
    demo_add[lambda meta: (triton.cdiv(total.numel(), meta["BLOCK"]),)](total, addend, total.numel())
