"""Tune a Helion matmul over three configs. One stores far out of bounds, and the summary shows it as `crashed`.

This example needs Helion, and a GPU or TRITON_INTERPRET=1. If you remove `configs`, Helion's own search chooses what to
try.
"""

import helion
import helion.language as hl
import torch
from helion.autotuner import EnumFragment

from tunepool.adapters.helion import autotuner

FAR = 1 << 40
CONFIGS = [
    helion.Config(block_sizes=[32, 32, 32], stray=0),
    helion.Config(block_sizes=[64, 64, 32], stray=FAR),
    helion.Config(block_sizes=[64, 64, 64], stray=0, num_warps=8),
]


@helion.kernel(configs=CONFIGS, autotuner_fn=autotuner())
def matmul(a, b):
    stray = hl.register_tunable("stray", EnumFragment((0, FAR)))
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for depths in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, depths], b[depths, columns])
        out[rows, columns.index.to(torch.int64) + stray] = total.to(out.dtype)
    return out


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 1024 if device == "cuda" else 32
    a, b = torch.randn(2, size, size, dtype=torch.float16, device=device)
    torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), rtol=1e-2, atol=1e-1)
    print("right")
