"""The four fp16 workloads that the benchmarks tune: two GEMMs, RMSNorm and attention.

Each kernel adds OFFSET to the address of its store, so a config with a large one makes an illegal access.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from harness import DEVICE

ILLEGAL_OFFSET = 1 << 40


@triton.jit
def gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OFFSET: tl.constexpr):
    GROUP: tl.constexpr = 8
    tiles_in_group = GROUP * tl.cdiv(N, BN)
    first_row = tl.program_id(0) // tiles_in_group * GROUP
    group_rows = min(tl.cdiv(M, BM) - first_row, GROUP)
    within = tl.program_id(0) % tiles_in_group
    rows = (first_row + within % group_rows) * BM + tl.arange(0, BM)
    columns = within // group_rows * BN + tl.arange(0, BN)
    depths = tl.arange(0, BK)
    a_tile = a + (rows % M)[:, None] * K + depths[None, :]
    b_tile = b + depths[:, None] * N + (columns % N)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        left = tl.load(a_tile, mask=depths[None, :] < K - done, other=0.0)
        right = tl.load(b_tile, mask=depths[:, None] < K - done, other=0.0)
        total = tl.dot(left, right, total)
        a_tile += BK
        b_tile += BK * N
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + OFFSET + rows[:, None] * N + columns[None, :], total.to(tl.float16), mask=inside)


@triton.jit
def rms_norm(x, weight, y, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + rows * N + columns, mask=(rows < M) & (columns < N), other=0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares, axis=1) / N + 1e-6)[:, None]
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        inside = (rows < M) & (columns < N)
        values = tl.load(x + rows * N + columns, mask=inside).to(tl.float32)
        scaled = values * scale * tl.load(weight + columns, mask=columns < N).to(tl.float32)
        tl.store(y + OFFSET + rows * N + columns, scaled.to(tl.float16), mask=inside)


@triton.jit
def attention(q, k, v, out, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, OFFSET: tl.constexpr):
    head = tl.program_id(1) * S * D
    features = tl.arange(0, D)[None, :]
    tile = head + (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D + features
    queries = tl.load(q + tile)
    highest = tl.full((BM,), float("-inf"), tl.float32)
    weight = tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, D), tl.float32)
    for start in range(0, S, BN):
        others = head + (start + tl.arange(0, BN))[:, None] * D + features
        scores = tl.dot(queries, tl.trans(tl.load(k + others))) * (scale * 1.44269504)
        new_highest = tl.maximum(highest, tl.max(scores, axis=1))
        shares = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        weight = weight * decay + tl.sum(shares, axis=1)
        total = tl.dot(shares.to(tl.float16), tl.load(v + others), total * decay[:, None])
        highest = new_highest
    tl.store(out + OFFSET + tile, (total / weight[:, None]).to(tl.float16))


@dataclass(frozen=True)
class Inputs:
    """Inputs holds the arguments and the grid of a launch, and what its output should be."""

    args: tuple
    grid: Callable[[dict], tuple[int, ...]]
    output: torch.Tensor  # one of args
    reference: Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """A Workload is a kernel, its space of configs, and a function that makes its inputs."""

    kernel: triton.JITFunction
    axes: dict[str, list[int]]
    make_inputs: Callable[[], Inputs]

    def configs(self, offset: int = 0) -> list[triton.Config]:
        configs = []
        for point in itertools.product(*self.axes.values()):
            values = dict(zip(self.axes, point, strict=True), OFFSET=offset)
            options = {name: values.pop(name) for name in ("num_warps", "num_stages") if name in values}
            configs.append(triton.Config(values, **options))
        return configs

    def fresh_kernel(self) -> triton.JITFunction:
        """Return a copy of the kernel that has no binary in memory yet."""
        return triton.jit(self.kernel.fn)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.float16)


def _gemm_inputs(m: int, n: int, k: int) -> Inputs:
    a = _random(m, k)
    b = _random(k, n)
    c = _random(m, n)

    def grid(meta: dict) -> tuple[int]:
        return (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]),)

    return Inputs((a, b, c, m, n, k), grid, output=c, reference=lambda: a @ b)


def _rms_norm_inputs(m: int, n: int) -> Inputs:
    x = _random(m, n)
    weight = _random(n)
    y = _random(m, n)

    def grid(meta: dict) -> tuple[int]:
        return (triton.cdiv(m, meta["ROWS"]),)

    def reference() -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, (n,), weight, 1e-6)

    return Inputs((x, weight, y, m, n), grid, output=y, reference=reference)


def _attention_inputs(heads: int, length: int, width: int) -> Inputs:
    q, k, v, out = (_random(heads, length, width) for _ in range(4))

    def grid(meta: dict) -> tuple[int, int]:
        return length // meta["BM"], heads

    def reference() -> torch.Tensor:
        return torch.softmax(q @ k.mT * width**-0.5, dim=-1) @ v

    return Inputs((q, k, v, out, length, width**-0.5, width), grid, output=out, reference=reference)


WORKLOADS = {
    "gemm_4096": Workload(
        gemm,
        {"BM": [64, 128, 256], "BN": [64, 128, 256], "BK": [32, 64, 128], "num_warps": [4, 8], "num_stages": [3, 4]},
        functools.partial(_gemm_inputs, 4096, 4096, 4096),
    ),
    "gemm_16": Workload(
        gemm,
        {"BM": [16, 32], "BN": [16, 32, 64, 128], "BK": [64, 128, 256], "num_warps": [2, 4], "num_stages": [3, 5]},
        functools.partial(_gemm_inputs, 16, 4096, 4096),
    ),
    "rms_norm": Workload(
        rms_norm,
        {"ROWS": [1, 2, 4], "BLOCK": [256, 512, 1024, 2048, 4096], "num_warps": [2, 4, 8, 16]},
        functools.partial(_rms_norm_inputs, 256, 4096),
    ),
    "attention": Workload(
        attention,
        {"BM": [64, 128], "BN": [32, 64, 128], "num_warps": [4, 8], "num_stages": [1, 2, 3, 4]},
        functools.partial(_attention_inputs, 32, 2048, 128),
    ),
}

# Each has two configs, of which one launches twice the programs of the other, so that the interpreter's race is short.
TINY_WORKLOADS = {
    "gemm_4096": Workload(gemm, {"BM": [16, 32], "BN": [32], "BK": [32]}, functools.partial(_gemm_inputs, 32, 32, 32)),
    "gemm_16": Workload(gemm, {"BM": [16], "BN": [16, 32], "BK": [32]}, functools.partial(_gemm_inputs, 16, 32, 32)),
    "rms_norm": Workload(rms_norm, {"ROWS": [1, 2], "BLOCK": [32]}, functools.partial(_rms_norm_inputs, 2, 32)),
    "attention": Workload(attention, {"BM": [16, 32], "BN": [32]}, functools.partial(_attention_inputs, 1, 32, 16)),
}


def get_workload(name: str, tiny: bool) -> Workload:
    return TINY_WORKLOADS[name] if tiny else WORKLOADS[name]
