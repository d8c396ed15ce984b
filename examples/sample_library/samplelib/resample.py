"""Stretching or shrinking a signal to another length."""

import triton
import triton.language as tl

from .timing import DO_BENCH

# Positions in the input are fixed-point numbers with this many bits after the point.
FRACTION_BITS = tl.constexpr(20)

# A program writes one chunk of the output, a block at a time.
CONFIGS = [
    triton.Config({"CHUNK": 512, "BLOCK": 512}, num_warps=2),
    triton.Config({"CHUNK": 512, "BLOCK": 512}, num_warps=4),
    triton.Config({"CHUNK": 1024, "BLOCK": 1024}, num_warps=4),
    triton.Config({"CHUNK": 1024, "BLOCK": 1024}, num_warps=8),
    triton.Config({"CHUNK": 2048, "BLOCK": 128}, num_warps=1),
    triton.Config({"CHUNK": 2048, "BLOCK": 128}, num_warps=4),
]


@triton.autotune(CONFIGS, key=["new_length"], do_bench=DO_BENCH)
@triton.jit
def resample_kernel(x, out, length, new_length, step, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0) * CHUNK
    origin = first.to(tl.int64) * step
    for start in range(0, CHUNK, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        sources = (origin + offsets * step) >> FRACTION_BITS
        sources = tl.minimum(tl.maximum(sources, 0), length - 1)
        targets = first + offsets
        tl.store(out + targets, tl.load(x + sources), mask=targets < new_length)


def resample(x, new_length):
    """Return a signal of `new_length` samples, each a copy of the input's sample at or just before its position."""
    out = x.new_empty(new_length)
    step = (len(x) << FRACTION_BITS.value) // new_length
    resample_kernel[lambda meta: (triton.cdiv(new_length, meta["CHUNK"]),)](x, out, len(x), new_length, step)
    return out
