"""Ops for `checks.py`, each as a kernel would compute it, with sound variants and with bugs that kernels have.

An op is `op(variant, *inputs)`. It rounds where a kernel does: loads, stores and the operands of products are in the
inputs' dtype, and sums are in fp32. With float64 inputs, its first variant is the exact answer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F


def normal(*shape):
    return torch.randn(shape)


def outlier_channels(*shape):
    x = torch.randn(shape)
    x[..., torch.randperm(shape[-1])[: max(1, shape[-1] // 64)]] *= 60
    return x


def few_huge(*shape):
    x = torch.randn(shape)
    x.view(-1)[torch.randint(x.numel(), (4,))] = torch.tensor([800.0, -1500, 300, 2000])
    return x


def uneven_rows(*shape):
    return torch.randn(shape) * 10 ** torch.empty(*shape[:-1], 1).uniform_(-2.5, 1)


ACTIVATIONS = {each.__name__: each for each in (normal, outlier_channels, few_huge, uneven_rows)}


@dataclass(frozen=True)
class Op:
    run: Callable
    inputs: Callable  # takes one of ACTIVATIONS
    sound: tuple
    broken: tuple
    check: dict = field(default_factory=dict)  # what no default can know, such as which integers are rounded


OPS = {}


def op(inputs, sound, broken, **check):
    def register(run):
        OPS[run.__name__] = Op(run, inputs, sound, (*broken, *STORE_BUGS), check)
        return run

    return register


STORE_BUGS = "last row not stored", "last columns not stored", "one tile not stored", "two rows swapped"


def stored(variant, values, dtype):
    """Round the values as a store does, and plant the bugs that any kernel's store can have."""
    out = values.to(dtype).contiguous().clone()
    rows = out.view(-1, out.shape[-1]) if out.ndim > 1 else out.view(-1, 1)
    if variant == "last row not stored":
        rows[-1] = 0
    elif variant == "last columns not stored":
        (rows[:, -4:] if out.ndim > 1 else rows[-4:]).zero_()
    elif variant == "one tile not stored":
        rows[16:32, :16] = 0
    elif variant == "two rows swapped":
        rows[[5, 6]] = rows[[6, 5]]
    return out


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def tile_of(variant, default):
    return variant if isinstance(variant, int) else default


def summed(x, tile):
    """Sum along the last dimension, tile by tile."""
    return sum(part.sum(-1, keepdim=True) for part in x.split(tile, -1))


@op(
    lambda make: (make(192, 1000), normal(1000, 160) / 32),
    (64, 32, 256, "split-K", "atomics"),
    ("ragged K tile dropped", "K tile twice", "accumulator not reset", "scaled by 1.1"),
)
def matmul(variant, a, b):
    tile = {"split-K": 256, "atomics": 128}.get(variant, tile_of(variant, 64))
    parts = [wide(left) @ wide(right) for left, right in zip(a.split(tile, 1), b.split(tile), strict=True)]
    if variant == "ragged K tile dropped":
        parts.pop()
    elif variant == "K tile twice":
        parts.append(parts[3])
    elif variant in ("split-K", "atomics"):
        parts = [part.to(a.dtype) for part in reversed(parts)]
    out = sum(map(wide, parts)) if variant == "split-K" else sum(parts)
    if variant == "accumulator not reset":
        out[128:, 128:] += out[:64, :32]
    return stored(variant, out * 1.1 if variant == "scaled by 1.1" else out, a.dtype)


def causal_scores(variant, q, k):
    scores = wide(q) @ wide(k).mT * (q.shape[-1] ** -0.5 * (1.25 if variant == "wrong softmax scale" else 1))
    allowed = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(1 if variant == "mask off by one" else 0)
    return scores.masked_fill(~allowed, -torch.inf)


@op(
    lambda make: (normal(4, 200, 64), normal(4, 200, 64), make(4, 200, 64)),
    (64, 16, 128, 200),
    ("mask off by one", "no rescaling", "ragged key tile dropped", "wrong softmax scale"),
)
def attention(variant, q, k, v):
    tile = tile_of(variant, 64)
    scores = causal_scores(variant, q, k)
    tiles = list(zip(scores.split(tile, -1), v.split(tile, -2), strict=True))
    top, total, out = torch.full_like(scores[..., :1], -torch.inf), 0, 0
    for part, values in tiles[:-1] if variant == "ragged key tile dropped" else tiles:
        new_top = torch.maximum(top, part.amax(-1, keepdim=True))
        p, rescale = (part - new_top).exp(), (top - new_top).exp()
        total = total * rescale + p.sum(-1, keepdim=True)
        out = out * (1 if variant == "no rescaling" else rescale) + wide(p.to(v.dtype)) @ wide(values)
        top = new_top
    return stored(variant, out / total, v.dtype)


@op(
    lambda make: (normal(8, 128, 32), normal(8, 128, 32), normal(8, 128, 32), make(8, 128, 32)),
    (32, 16, 128, "delta in fp32"),
    ("mask off by one", "delta left out", "wrong softmax scale"),
)
def attention_backward(variant, q, k, v, grad):
    """The gradient of the queries. That of each first token is zero, and is computed as rounding noise."""
    p = causal_scores(variant, q, k).softmax(-1)
    dp = wide(grad) @ wide(v).mT
    out = wide((wide(p.to(v.dtype)) @ wide(v)).to(v.dtype))
    delta = (p * dp if variant == "delta in fp32" else out * wide(grad)).sum(-1, keepdim=True)
    ds = wide((p * (dp if variant == "delta left out" else dp - delta)).to(q.dtype))
    tiles = zip(ds.split(tile_of(variant, 32), -1), k.split(tile_of(variant, 32), -2), strict=True)
    return stored(variant, sum(part @ wide(keys) for part, keys in tiles) * q.shape[-1] ** -0.5, q.dtype)


@op(
    lambda make: (make(128, 1000), 1 + normal(1000) / 4),
    (1024, 64, 256, "rounded before the weight"),
    ("padded length", "last tile not summed", "weight shifted", "epsilon too large"),
)
def rms_norm(variant, x, weight):
    squares = wide(x)[:, : 768 if variant == "last tile not summed" else None].square()
    mean = summed(squares, tile_of(variant, 256)) / (2048 if variant == "padded length" else x.shape[1])
    y = wide(x) * (mean + (0.25 if variant == "epsilon too large" else 1e-6)).rsqrt()
    y = wide(y.to(x.dtype)) if variant == "rounded before the weight" else y
    return stored(variant, y * wide(weight.roll(1) if variant == "weight shifted" else weight), x.dtype)


@op(
    lambda make: (make(128, 768) + 0.5, 1 + normal(768) / 4, normal(768) / 4),
    (768, 64, 256),
    ("mean not subtracted", "bias left out", "statistics of one tile"),
)
def layer_norm(variant, x, weight, bias):
    seen = wide(x)[:, : 64 if variant == "statistics of one tile" else None]
    mean = summed(seen, tile_of(variant, 256)) / seen.shape[1]
    variance = summed((seen - mean).square(), tile_of(variant, 256)) / seen.shape[1]
    y = (wide(x) - (0 if variant == "mean not subtracted" else mean)) * (variance + 1e-5).rsqrt() * wide(weight)
    return stored(variant, y if variant == "bias left out" else y + wide(bias), x.dtype)


@op(
    lambda make: (make(1000, 512), normal(1000, 512)),
    (1000, 16, 128, "atomics"),
    ("ragged tile dropped", "tile twice"),
)
def weight_gradient(variant, x, grad):
    parts = [part.sum(0) for part in (wide(x) * wide(grad)).split(tile_of(variant, 128))]
    parts = {"ragged tile dropped": parts[:-1], "tile twice": [*parts, parts[0]]}.get(variant, parts)
    return stored(variant, sum(part.to(x.dtype) if variant == "atomics" else part for part in parts), x.dtype)


def softmax_of(variant, logits):
    exps = (wide(logits) - wide(logits).amax(-1, keepdim=True)).exp()
    seen = exps[:, : logits.shape[1] * 3 // 4 if variant == "last tile not summed" else None]
    return exps / summed(seen, tile_of(variant, 256))


@op(lambda make: (make(96, 1000),), (1024, 32, 256), ("last tile not summed", "exp2 for exp"))
def softmax(variant, x):
    return stored(variant, softmax_of(variant, x * 0.693 if variant == "exp2 for exp" else x), x.dtype)


@op(
    lambda make: (make(48, 8000), torch.randint(8000, (48,))),
    (8192, 512, 2048),
    ("last tile not summed", "probabilities left out", "target shifted"),
)
def cross_entropy_backward(variant, logits, target):
    p = softmax_of(variant, logits) * (variant != "probabilities left out")
    hot = F.one_hot(target, logits.shape[1])
    return stored(variant, p - (hot.roll(1, 1) if variant == "target shifted" else hot), logits.dtype)


@op(
    lambda make: (make(256, 2000), torch.randint(2000, (256,))),
    (2048, 128, 512),
    ("target shifted", "half not summed"),
)
def cross_entropy(variant, logits, target):
    top = wide(logits).amax(-1, keepdim=True)
    exps = (wide(logits) - top).exp()[:, : 1000 if variant == "half not summed" else None]
    chosen = wide(logits).gather(1, (target.roll(1) if variant == "target shifted" else target)[:, None])
    return stored(variant, (summed(exps, tile_of(variant, 512)).log() + top - chosen)[:, 0], logits.dtype)


@op(lambda make: (make(64, 1000),), (1024, 32, 256), ("carry dropped", "exclusive", "carry of one tile only"))
def cumsum(variant, x):
    carry, parts = 0, []
    for part in wide(x).split(tile_of(variant, 256), 1):
        parts.append(part.cumsum(1) + (0 if variant == "carry dropped" else carry))
        carry = part.sum(1, keepdim=True) + (0 if variant == "carry of one tile only" else carry)
    out = torch.cat(parts, 1)
    return stored(variant, out - wide(x) if variant == "exclusive" else out, x.dtype)


@op(
    lambda make: (normal(4, 192, 32) / 4, normal(4, 192, 32) / 4, make(4, 192, 64), F.logsigmoid(normal(4, 192) + 3)),
    (64, 16, 32),
    ("state not decayed", "state dropped", "diagonal masked"),
)
def gated_scan(variant, q, k, v, gate):
    """Linear attention with a decay, chunk by chunk."""
    state, parts, dtype = wide(q.new_zeros(len(q), q.shape[-1], v.shape[-1])), [], q.dtype
    for qs, ks, vs, gs in zip(*(wide(each).split(tile_of(variant, 32), 1) for each in (q, k, v, gate)), strict=True):
        decay = gs.cumsum(1)[..., None]
        scores = (qs @ ks.mT * (decay - decay.mT).clamp(max=0).exp()).tril(-1 if variant == "diagonal masked" else 0)
        earlier = qs @ wide(state.to(dtype)) * decay.exp() * (variant != "state dropped")
        parts.append(wide(scores.to(dtype)) @ vs + earlier)
        kept = 1 if variant == "state not decayed" else decay[:, -1:].exp()
        state = state * kept + wide((ks * (decay[:, -1:] - decay).exp()).to(dtype)).mT @ vs
    return stored(variant, torch.cat(parts, 1), dtype)


@op(
    lambda make: (make(1024, 96), torch.randint(128, (1024,))),
    ("in order", "reversed", "shuffled", "atomics"),
    ("stores in place of adds", "last tokens dropped", "index off by one"),
)
def scatter_add(variant, x, index):
    order = torch.arange(len(x) - (8 if variant == "last tokens dropped" else 0))
    if variant in ("shuffled", "atomics"):
        order = order[order.mul(389).remainder(len(order))]
    order = order.flip(0) if variant == "reversed" else order
    index = (index + 1) % 128 if variant == "index off by one" else index
    out = wide(x.new_zeros(128, x.shape[1]))
    if variant == "stores in place of adds":
        out[index] = wide(x)
    elif variant == "atomics":
        for token in order.tolist():
            out[index[token]] = (out[index[token]] + x[token]).to(x.dtype)
    else:
        out.index_add_(0, index[order], wide(x)[order])
    return stored(variant, out, x.dtype)


@op(lambda make: (make(64, 4000),), (4096, 128, 1024), ("last tile dropped", "indices within the tile"))
def top_k(variant, x):
    values, indices = [], []
    for number, part in enumerate(x.split(tile := tile_of(variant, 1024), 1)):
        best, where = part.sort(dim=1, descending=True, stable=True)
        values.append(best[:, :8])
        indices.append(where[:, :8] + number * tile * (variant != "indices within the tile"))
    kept = slice(-1 if variant == "last tile dropped" else None)
    best, where = torch.cat(values[kept], 1).sort(dim=1, descending=True, stable=True)
    return stored(variant, best[:, :8], x.dtype), torch.cat(indices[kept], 1).gather(1, where[:, :8])


@op(
    lambda make: (make(128, 512),),
    ("divide", "reciprocal"),
    ("scale of half the row", "maximum without abs", "scale of the row before"),
    atol={"return[0]": 1},
)
def int8_quantizer(variant, x):
    seen = wide(x)[:, : 256 if variant == "scale of half the row" else None]
    scale = (seen if variant == "maximum without abs" else seen.abs()).amax(1, keepdim=True) / 127
    scale = scale.roll(1, 0) if variant == "scale of the row before" else scale
    steps = wide(x) * scale.reciprocal() if variant == "reciprocal" else wide(x) / scale
    return stored(variant, steps.round().clamp(-128, 127), torch.int8), scale.float()


@op(lambda make: (make(128, 512),), ("divide", "reciprocal"), ("scale spans two blocks", "scale of the row before"))
def fp8_quantizer(variant, x):
    blocks = wide(x).view(len(x), -1, 256 if variant == "scale spans two blocks" else 128)
    scale = blocks.abs().amax(2, keepdim=True) / 448
    scale = scale.roll(1, 0) if variant == "scale of the row before" else scale
    steps = blocks * scale.reciprocal() if variant == "reciprocal" else blocks / scale
    return stored(variant, steps.clamp(-448, 448).view(x.shape), torch.float32).to(torch.float8_e4m3fn)


def block_fp8_inputs(make):
    blocks = make(96, 512).view(96, 4, 128)
    scales = blocks.abs().amax(2, keepdim=True) / 448
    a, b = (blocks / scales).view(96, 512), (normal(512, 128) * 100).clamp(-448, 448)
    b_scales = (1 + torch.rand(4) / 4) / 2000
    return *(each.to(torch.float8_e4m3fn).float() for each in (a, b)), scales[..., 0], b_scales


@op(block_fp8_inputs, (128, 32, 64), (256,))
def block_fp8_matmul(variant, a, b, a_scales, b_scales):
    """Each K tile takes the scales of the block in which it begins, so a tile of two blocks is wrong."""
    out, tile = 0, tile_of(variant, 128)
    for start in range(0, a.shape[1], tile):
        scale = wide(a_scales[:, start // 128, None]) * wide(b_scales[start // 128])
        out = out + wide(a[:, start : start + tile]) @ wide(b[start : start + tile]) * scale
    return stored(variant, out, a.dtype)


@op(
    lambda make: (make(128, 512), normal(128, 512)),
    ("fused", "rounded between"),
    ("relu for silu", "operands swapped"),
)
def swiglu(variant, up, gate):
    up, gate = (gate, up) if variant == "operands swapped" else (up, gate)
    activation = (F.relu if variant == "relu for silu" else F.silu)(wide(gate))
    activation = wide(activation.to(up.dtype)) if variant == "rounded between" else activation
    return stored(variant, activation * wide(up), up.dtype)
