"""A kernel library with one op, which stands in for the real ones in a tiny run of `libraries.py`."""

import time

import torch
import triton
import triton.language as tl


def bench_once(launch, quantiles):
    began = time.perf_counter()
    launch()
    return [1000 * (time.perf_counter() - began)] * len(quantiles)


@triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (128, 256)],
    key=["n"],
    do_bench=bench_once if triton.knobs.runtime.interpret else None,  # Triton's own timer needs a GPU
)
@triton.jit
def double_kernel(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n).to(tl.float32)
    tl.store(y + at, 2 * values, mask=at < n)


def launch_double(x):
    y = torch.empty_like(x)
    n = x.numel()
    double_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
    return y


class Double(torch.autograd.Function):
    """Double multiplies a contiguous tensor by two."""

    @staticmethod
    def forward(ctx, x):
        return launch_double(x)

    @staticmethod
    def backward(ctx, grad):
        return launch_double(grad)
