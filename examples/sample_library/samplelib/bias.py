"""Adding a bias to each row."""

import torch
import triton
import triton.language as tl

from .timing import DO_BENCH

CONFIGS = [
    triton.Config({"ROWS": 8, "BLOCK": 64}, num_warps=1),
    triton.Config({"ROWS": 8, "BLOCK": 64}, num_warps=2),
    triton.Config({"ROWS": 16, "BLOCK": 64}, num_warps=2),
    triton.Config({"ROWS": 32, "BLOCK": 64}, num_warps=4),
    triton.Config({"ROWS": 8, "BLOCK": 128}, num_warps=4),
    triton.Config({"ROWS": 16, "BLOCK": 256}, num_warps=4),
]


@triton.autotune(CONFIGS, key=["width"], do_bench=DO_BENCH)
@triton.jit
def add_bias_kernel(x, bias, out, height, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = rows[:, None] * width + columns[None, :]
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    shift = tl.load(bias + columns)
    tl.store(out + offsets, tl.load(x + offsets, mask=inside) + shift[None, :], mask=inside)


def add_bias(x, bias):
    """Return `x + bias`. The width must be a multiple of 64."""
    height, width = x.shape
    if width % 64:
        raise ValueError(f"the width must be a multiple of 64, and is {width}")
    out = torch.empty_like(x)

    def grid(meta):
        return triton.cdiv(height, meta["ROWS"]), triton.cdiv(width, meta["BLOCK"])

    add_bias_kernel[grid](x, bias, out, height, width)
    return out
