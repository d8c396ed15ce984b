"""These kernels need as many registers and as much local and shared memory as their configs make them."""

import triton
import triton.language as tl

ELEMENTS = 1 << 16  # no config reaches beyond this


@triton.jit(noinline=True)
def take_sine(x):
    tl.store(x, tl.sin(tl.load(x).to(tl.float32)).to(tl.float16))


@triton.jit
def normalize(x, out, BLOCK: tl.constexpr, CALL: tl.constexpr):
    """Keep a whole block in registers. With CALL, the binary has a second function."""
    values = tl.load(x + tl.arange(0, BLOCK)).to(tl.float32)
    tl.store(out + tl.arange(0, BLOCK), (values / tl.sum(values)).to(tl.float16))
    if CALL:
        take_sine(out + BLOCK)


@triton.jit
def multiply(x, out, steps, TILE: tl.constexpr):
    """Keep tiles in shared memory, for each stage."""
    tile = tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(x + tile + step * 16), tl.load(x + tile + step * 32), total)
    tl.store(out + tile, total.to(tl.float16))
