"""The gradient of a bias, which is the sum of each column."""

import triton
import triton.language as tl

from .timing import DO_BENCH

CONFIGS = [
    triton.Config({"ROWS": 128, "BLOCK": 16, "SPLITS": 1}, num_warps=4),
    triton.Config({"ROWS": 256, "BLOCK": 16, "SPLITS": 1}, num_warps=4),
    triton.Config({"ROWS": 256, "BLOCK": 32, "SPLITS": 1}, num_warps=8),
    triton.Config({"ROWS": 512, "BLOCK": 16, "SPLITS": 1}, num_warps=8),
    # With short tiles, several programs share the rows.
    triton.Config({"ROWS": 4, "BLOCK": 32, "SPLITS": 2}, num_warps=1),
    triton.Config({"ROWS": 4, "BLOCK": 32, "SPLITS": 4}, num_warps=1),
]


@triton.autotune(CONFIGS, key=["height", "width"], restore_value=["sums"], do_bench=DO_BENCH)
@triton.jit
def bias_grad_kernel(grad, sums, height, width, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(sums + columns, mask=columns < width)
    start = tl.program_id(1) * ROWS
    while start < height:
        rows = start + tl.arange(0, ROWS)
        inside = (rows[:, None] < height) & (columns[None, :] < width)
        tile = tl.load(grad + rows[:, None] * width + columns[None, :], mask=inside, other=0.0)
        total += tl.sum(tile, axis=0)
        start += SPLITS * ROWS
    tl.store(sums + columns, total, mask=columns < width)


def accumulate_bias_grad(grad, sums):
    """Add the sum of each column of `grad` to `sums`."""
    height, width = grad.shape

    def grid(meta):
        return triton.cdiv(width, meta["BLOCK"]), min(meta["SPLITS"], triton.cdiv(height, meta["ROWS"]))

    bias_grad_kernel[grid](grad, sums, height, width)
