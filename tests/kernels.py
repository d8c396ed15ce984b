"""A small in-place kernel, and short ways to tune it."""

import triton
import triton.language as tl

import tunepool

SIZE = 1000


def add_one(x, size, BLOCK: tl.constexpr, STRAY: tl.constexpr = 0):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(x + STRAY + offsets, 1.0, mask=offsets < size)


def grid(meta):
    return (triton.cdiv(SIZE, meta["BLOCK"]),)


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def tuned(pool, configs, fn=add_one, **options):
    kernel = triton.jit(fn)
    key = ["size"] if "size" in kernel.arg_names else []
    return tunepool.autotune(configs, key, **{"pool": pool, "force": True} | options)(kernel)


def failed(kernel):
    return [config for config, timing in kernel.configs_timings.items() if timing[0] == float("inf")]
