"""ReLU, with a fixed block size."""

import torch
import triton
import triton.language as tl


@triton.jit
def relu_kernel(x, out, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    tl.store(out + offsets, tl.maximum(tl.load(x + offsets, mask=inside), 0.0), mask=inside)


def relu(x):
    """Return `x` with zeros in place of its negative elements."""
    out = torch.empty_like(x)
    relu_kernel[(triton.cdiv(x.numel(), 512),)](x, out, x.numel(), BLOCK=512)
    return out
