"""Tune a TileLang GEMM over its tiles and stages. This example needs a GPU, `nvcc`, and the extra `tilelang`.

One config has a planted bug: it stores far outside its output, so it ends as `crashed`. The largest tiles
need more shared memory than a block may use, and end as `too_large`. A second run finds the winner in the store.
"""

import tilelang
import tilelang.language as T
import torch

import tunepool
from tunepool.adapters.tilelang import tune

SPACE = [
    {"block_m": block_m, "block_n": 128, "block_k": block_k, "stages": stages}
    for block_m in (64, 128)
    for block_k in (32, 128)
    for stages in (2, 4)
]
# TileLang would drop the out-of-bounds store, so this config also turns off TileLang's bounds checks.
FAULTY = SPACE[0] | {"bad_offset": 1 << 40, "__pass_configs__": {"tl.disable_safe_memory_legalize": True}}


@tilelang.jit(out_idx=[-1])
def gemm(m, n, k, block_m, block_n, block_k, stages, bad_offset=0):
    @T.prim_func
    def kernel(a: T.Tensor((m, k), T.float16), b: T.Tensor((k, n), T.float16), c: T.Tensor((m, n), T.float16)):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=128) as (column, row):
            a_tile = T.alloc_shared((block_m, block_k), T.float16)
            b_tile = T.alloc_shared((block_k, block_n), T.float16)
            total = T.alloc_fragment((block_m, block_n), T.float32)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                T.copy(a[row * block_m, step * block_k], a_tile)
                T.copy(b[step * block_k, column * block_n], b_tile)
                T.gemm(a_tile, b_tile, total)
            T.copy(total, c[row * block_m, column * block_n])
            if bad_offset:
                c[0, T.int64(bad_offset) + row] = 0

    return kernel


if __name__ == "__main__":
    m, n, k = 4096, 4096, 2048
    a = torch.randn(m, k, device="cuda", dtype=torch.float16)
    b = torch.randn(k, n, device="cuda", dtype=torch.float16)
    check = tunepool.Check(torch.matmul)
    kernel, result = tune(gemm, [FAULTY, *SPACE], (a, b), fixed={"m": m, "n": n, "k": k}, check=check)
    torch.testing.assert_close(kernel(a, b).float(), a.float() @ b.float(), rtol=1e-2, atol=1e-1)
    print(f"the planted config: {result.trials[0].status}")
    teraflops = 2 * m * n * k / result.best.time_us / 1e6
    print(f"right, with {result.best.config} at {teraflops:,.0f} TFLOP/s")
