"""Tune a persistent matmul that loads through host-side TMA descriptors. This example needs a Hopper or later GPU.

A descriptor's block shape depends on the config, so each config has a `pre_hook` that sets it.
"""

import itertools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tunepool


def set_block_shapes(arguments):
    rows = arguments["BM"]
    columns = arguments["BN"]
    depth = arguments["BK"]
    arguments["a"].block_shape = [rows, depth]
    arguments["b"].block_shape = [depth, columns]
    arguments["c"].block_shape = [rows, columns]


CONFIGS = [
    triton.Config({"BM": rows, "BN": columns, "BK": 64}, num_warps=warps, num_stages=stages, pre_hook=set_block_shapes)
    for rows, columns, warps, stages in itertools.product((64, 128), (128, 256), (4, 8), (3, 4))
]


@tunepool.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def persistent_matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    tiles_in_row = tl.cdiv(N, BN)
    for tile in range(tl.program_id(0), tl.cdiv(M, BM) * tiles_in_row, tl.num_programs(0)):
        row = tile // tiles_in_row * BM
        column = tile % tiles_in_row * BN
        total = tl.zeros((BM, BN), tl.float32)
        for depth in range(0, K, BK):
            total = tl.dot(a.load([row, depth]), b.load([depth, column]), total)
        c.store([row, column], total.to(c.dtype))


def matmul(a, b):
    M, K = a.shape
    N = b.shape[1]
    c = a.new_empty(M, N)
    # The hook replaces these block shapes before every launch.
    descriptors = [TensorDescriptor.from_tensor(each, [1, 8]) for each in (a, b, c)]
    programs = torch.cuda.get_device_properties(a.device).multi_processor_count
    persistent_matmul[(programs,)](*descriptors, M, N, K)
    return c


if __name__ == "__main__":
    a = torch.randn(4000, 2048, dtype=torch.float16, device="cuda")
    b = torch.randn(2048, 3000, dtype=torch.float16, device="cuda")
    torch.testing.assert_close(matmul(a, b), (a.float() @ b.float()).half(), rtol=2e-3, atol=1e-2)
    print("right, with", persistent_matmul.best_config)
