"""The sum of the squares of each row."""

import triton
import triton.language as tl

from .timing import DO_BENCH

CONFIGS = [
    # Small blocks are unrolled, to keep several loads in flight.
    triton.Config({"BLOCK": 128, "UNROLL": 4}, num_warps=1),
    triton.Config({"BLOCK": 128, "UNROLL": 2}, num_warps=1),
    triton.Config({"BLOCK": 512, "UNROLL": 1}, num_warps=2),
    triton.Config({"BLOCK": 1024, "UNROLL": 1}, num_warps=4),
    triton.Config({"BLOCK": 2048, "UNROLL": 1}, num_warps=4),
    triton.Config({"BLOCK": 4096, "UNROLL": 1}, num_warps=8),
]


@triton.autotune(CONFIGS, key=["rows"], do_bench=DO_BENCH)
@triton.jit
def sum_squares_kernel(x, out, rows, length, BLOCK: tl.constexpr, UNROLL: tl.constexpr):
    row = tl.program_id(0)
    x += row * length
    columns = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    blocks_left = (length + BLOCK - 1) // BLOCK
    while blocks_left >= UNROLL:
        for _ in tl.static_range(UNROLL):
            values = tl.load(x + columns, mask=columns < length, other=0.0)
            total += values * values
            columns += BLOCK
        blocks_left -= UNROLL
    tl.store(out + row, tl.sum(total))


def sum_squares(x):
    """Return the sum of the squares of each row of a matrix."""
    rows, length = x.shape
    out = x.new_empty(rows)
    sum_squares_kernel[(rows,)](x, out, rows, length)
    return out
