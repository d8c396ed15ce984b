"""A small in-place kernel, and short ways to tune it."""

import torch
import triton
import triton.language as tl

import tunepool
from support import FAR

SIZE = 1000
CRASHER = triton.Config({"BLOCK": 256, "STRAY": FAR})  # This config of `add_one` stores far out of bounds.


def add_one(x, size, BLOCK: tl.constexpr, STRAY: tl.constexpr = 0):
    """Add one to each element. STRAY moves every access by that many elements."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(x + STRAY + offsets, 1.0, mask=offsets < size)


def grid(meta):
    return (triton.cdiv(SIZE, meta["BLOCK"]),)


def blocks(*sizes, **options):
    """Return a config for each block size."""
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def tuned(pool, configs, fn=add_one, **options):
    """Return `fn` as a kernel under `tunepool.autotune`. It ignores stored results unless `force=False`."""
    kernel = triton.jit(fn)
    key = ["size"] if "size" in kernel.arg_names else []
    return tunepool.autotune(configs, key, **{"pool": pool, "force": True} | options)(kernel)


def failed(kernel):
    """Return the configs that got no timing in the kernel's last search."""
    return [config for config, timing in kernel.configs_timings.items() if timing[0] == float("inf")]


def launch_on_zeros(kernel, device):
    """Launch a tuned `add_one` on zeros, and return the distinct values that it leaves."""
    x = torch.zeros(SIZE, device=device)
    kernel[grid](x, SIZE)
    return x.unique().tolist()
