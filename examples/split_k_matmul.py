"""Tune a split-K matmul that adds its partial products to `c` with atomics. This example needs a GPU.

Trials run on copies of `c`, so the first call adds exactly once, even without `restore_value`. The configs sum in
different orders, and a reference checks each of them.
"""

import itertools

import torch
import triton
import triton.language as tl

import tunepool

CONFIGS = [
    triton.Config({"BM": 32, "BN": columns, "BK": depth, "SPLITS": splits})
    for columns, depth, splits in itertools.product((32, 64), (64, 128), (1, 4, 16, 64))
]


def reference(a, b, c, M, N, K):
    c += a.float() @ b.float()


@tunepool.autotune(CONFIGS, key=["M", "N", "K"], check=tunepool.Check(reference))
@triton.jit
def split_k_matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLITS: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.program_id(2) * BK, K, SPLITS * BK):
        depths = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + depths[None, :], mask=(rows < M) & (depths[None, :] < K), other=0.0)
        right = tl.load(b + depths[:, None] * N + columns, mask=(depths[:, None] < K) & (columns < N), other=0.0)
        total = tl.dot(left, right, total)
    tl.atomic_add(c + rows * N + columns, total, mask=(rows < M) & (columns < N), sem="relaxed")


def add_product(a, b, c):
    """Add `a @ b` to `c`. All three matrices are contiguous."""
    M, K = a.shape
    N = b.shape[1]

    def grid(meta):
        return triton.cdiv(M, meta["BM"]), triton.cdiv(N, meta["BN"]), meta["SPLITS"]

    split_k_matmul[grid](a, b, c, M, N, K)


if __name__ == "__main__":
    a = torch.randn(50, 32768, dtype=torch.float16, device="cuda")
    b = torch.randn(32768, 240, dtype=torch.float16, device="cuda")
    c = torch.randn(50, 240, device="cuda")
    expected = c + a.double() @ b.double()
    add_product(a, b, c)
    torch.testing.assert_close(c.double(), expected, rtol=1e-3, atol=5e-2)
    print("right, with", split_k_matmul.best_config)
