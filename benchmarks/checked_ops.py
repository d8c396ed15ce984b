"""The ops of `checks.py`, each as a kernel would compute it, with sound variants and with bugs that kernels have.

An op is `op(variant, *inputs)`. It rounds where a kernel does: loads, stores and the operands of products are in the
inputs' dtype, and sums are in fp32. With float64 inputs, its first variant is the exact answer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Variant = int | str  # a tile's size, or the name of a way to compute the op


def normal(*shape: int) -> Tensor:
    return torch.randn(shape)


def outlier_channels(*shape: int) -> Tensor:
    x = torch.randn(shape)
    x[..., torch.randperm(shape[-1])[: max(1, shape[-1] // 64)]] *= 60
    return x


def few_huge(*shape: int) -> Tensor:
    x = torch.randn(shape)
    x.view(-1)[torch.randint(x.numel(), (4,))] = torch.tensor([800.0, -1500, 300, 2000])
    return x


def uneven_rows(*shape: int) -> Tensor:
    return torch.randn(shape) * 10 ** torch.empty(*shape[:-1], 1).uniform_(-2.5, 1)


ACTIVATIONS = {each.__name__: each for each in (normal, outlier_channels, few_huge, uneven_rows)}


@dataclass(frozen=True)
class Op:
    """An Op is a function with its inputs, and its sound and broken variants."""

    run: Callable
    make_inputs: Callable  # takes one of ACTIVATIONS
    sound: tuple[Variant, ...]
    broken: tuple[Variant, ...]
    check_options: dict  # what no default can know, such as which integers are rounded


OPS: dict[str, Op] = {}
STORE_BUGS = ("last row not stored", "last columns not stored", "one tile not stored", "two rows swapped")


def op(inputs: Callable, sound: tuple[Variant, ...], broken: tuple[Variant, ...], **check_options: object) -> Callable:
    """Add the decorated function to OPS. The bugs of a store are added to its broken variants."""

    def register(run: Callable) -> Callable:
        OPS[run.__name__] = Op(run, inputs, sound, (*broken, *STORE_BUGS), check_options)
        return run

    return register


def store(variant: Variant, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round the values as a store does, and plant the bugs that any kernel's store can have."""
    out = values.to(dtype).contiguous().clone()
    rows = out.view(-1, out.shape[-1]) if out.ndim > 1 else out.view(-1, 1)
    if variant == "last row not stored":
        rows[-1] = 0
    elif variant == "last columns not stored":
        out[..., -4:] = 0
    elif variant == "one tile not stored":
        rows[16:32, :16] = 0
    elif variant == "two rows swapped":
        rows[[5, 6]] = rows[[6, 5]]
    return out


def wide(x: Tensor) -> Tensor:
    """Return the values in fp32, or in fp64 if they are so already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def tile_of(variant: Variant, default: int) -> int:
    return variant if isinstance(variant, int) else default


def summed(x: Tensor, tile: int) -> Tensor:
    """Sum along the last dimension, tile by tile."""
    return sum(part.sum(-1, keepdim=True) for part in x.split(tile, -1))


@op(
    inputs=lambda make: (make(192, 1000), normal(1000, 160) / 32),
    sound=(64, 32, 256, "split-K", "atomics"),
    broken=("ragged K tile dropped", "K tile twice", "accumulator not reset", "scaled by 1.1"),
)
def matmul(variant: Variant, a: Tensor, b: Tensor) -> Tensor:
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
    elif variant == "scaled by 1.1":
        out = out * 1.1
    return store(variant, out, a.dtype)


def causal_scores(variant: Variant, q: Tensor, k: Tensor) -> Tensor:
    scale = q.shape[-1] ** -0.5
    if variant == "wrong softmax scale":
        scale *= 1.25
    scores = wide(q) @ wide(k).mT * scale
    diagonal = 1 if variant == "mask off by one" else 0
    allowed = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal)
    return scores.masked_fill(~allowed, -torch.inf)


@op(
    inputs=lambda make: (normal(4, 200, 64), normal(4, 200, 64), make(4, 200, 64)),
    sound=(64, 16, 128, 200),
    broken=("mask off by one", "no rescaling", "ragged key tile dropped", "wrong softmax scale"),
)
def attention(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    tile = tile_of(variant, 64)
    scores = causal_scores(variant, q, k)
    tiles = list(zip(scores.split(tile, -1), v.split(tile, -2), strict=True))
    if variant == "ragged key tile dropped":
        tiles.pop()
    top = torch.full_like(scores[..., :1], -torch.inf)
    total = 0
    out = 0
    for part, values in tiles:
        new_top = torch.maximum(top, part.amax(-1, keepdim=True))
        p = (part - new_top).exp()
        rescale = (top - new_top).exp()
        total = total * rescale + p.sum(-1, keepdim=True)
        if variant != "no rescaling":
            out = out * rescale
        out = out + wide(p.to(v.dtype)) @ wide(values)
        top = new_top
    return store(variant, out / total, v.dtype)


@op(
    inputs=lambda make: (normal(8, 128, 32), normal(8, 128, 32), normal(8, 128, 32), make(8, 128, 32)),
    sound=(32, 16, 128, "delta in fp32"),
    broken=("mask off by one", "delta left out", "wrong softmax scale"),
)
def attention_backward(variant: Variant, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> Tensor:
    """Return the gradient of the queries. That of each first token is zero, and is computed as rounding noise."""
    p = causal_scores(variant, q, k).softmax(-1)
    dp = wide(grad) @ wide(v).mT
    out = wide((wide(p.to(v.dtype)) @ wide(v)).to(v.dtype))
    delta = (p * dp if variant == "delta in fp32" else out * wide(grad)).sum(-1, keepdim=True)
    if variant != "delta left out":
        dp = dp - delta
    ds = wide((p * dp).to(q.dtype))
    tile = tile_of(variant, 32)
    tiles = zip(ds.split(tile, -1), k.split(tile, -2), strict=True)
    return store(variant, sum(part @ wide(keys) for part, keys in tiles) * q.shape[-1] ** -0.5, q.dtype)


@op(
    inputs=lambda make: (make(128, 1000), 1 + normal(1000) / 4),
    sound=(1024, 64, 256, "rounded before the weight"),
    broken=("padded length", "last tile not summed", "weight shifted", "epsilon too large"),
)
def rms_norm(variant: Variant, x: Tensor, weight: Tensor) -> Tensor:
    seen = wide(x)[:, :768] if variant == "last tile not summed" else wide(x)
    length = 2048 if variant == "padded length" else x.shape[1]
    epsilon = 0.25 if variant == "epsilon too large" else 1e-6
    mean = summed(seen.square(), tile_of(variant, 256)) / length
    y = wide(x) * (mean + epsilon).rsqrt()
    if variant == "rounded before the weight":
        y = wide(y.to(x.dtype))
    elif variant == "weight shifted":
        weight = weight.roll(1)
    return store(variant, y * wide(weight), x.dtype)


@op(
    inputs=lambda make: (make(128, 768) + 0.5, 1 + normal(768) / 4, normal(768) / 4),
    sound=(768, 64, 256),
    broken=("mean not subtracted", "bias left out", "statistics of one tile"),
)
def layer_norm(variant: Variant, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    seen = wide(x)[:, :64] if variant == "statistics of one tile" else wide(x)
    mean = summed(seen, tile_of(variant, 256)) / seen.shape[1]
    variance = summed((seen - mean).square(), tile_of(variant, 256)) / seen.shape[1]
    centered = wide(x) if variant == "mean not subtracted" else wide(x) - mean
    y = centered * (variance + 1e-5).rsqrt() * wide(weight)
    if variant != "bias left out":
        y = y + wide(bias)
    return store(variant, y, x.dtype)


@op(
    inputs=lambda make: (make(1000, 512), normal(1000, 512)),
    sound=(1000, 16, 128, "atomics"),
    broken=("ragged tile dropped", "tile twice"),
)
def weight_gradient(variant: Variant, x: Tensor, grad: Tensor) -> Tensor:
    parts = [part.sum(0) for part in (wide(x) * wide(grad)).split(tile_of(variant, 128))]
    if variant == "ragged tile dropped":
        parts.pop()
    elif variant == "tile twice":
        parts.append(parts[0])
    elif variant == "atomics":
        parts = [part.to(x.dtype) for part in parts]
    return store(variant, sum(parts), x.dtype)


def softmax_of(variant: Variant, logits: Tensor) -> Tensor:
    exps = (wide(logits) - wide(logits).amax(-1, keepdim=True)).exp()
    seen = exps[:, : logits.shape[1] * 3 // 4] if variant == "last tile not summed" else exps
    return exps / summed(seen, tile_of(variant, 256))


@op(inputs=lambda make: (make(96, 1000),), sound=(1024, 32, 256), broken=("last tile not summed", "exp2 for exp"))
def softmax(variant: Variant, x: Tensor) -> Tensor:
    if variant == "exp2 for exp":
        x = x * 0.693
    return store(variant, softmax_of(variant, x), x.dtype)


@op(
    inputs=lambda make: (make(48, 8000), torch.randint(8000, (48,))),
    sound=(8192, 512, 2048),
    broken=("last tile not summed", "probabilities left out", "target shifted"),
)
def cross_entropy_backward(variant: Variant, logits: Tensor, target: Tensor) -> Tensor:
    p = softmax_of(variant, logits)
    one_hot = F.one_hot(target, logits.shape[1])
    if variant == "probabilities left out":
        p = torch.zeros_like(p)
    elif variant == "target shifted":
        one_hot = one_hot.roll(1, 1)
    return store(variant, p - one_hot, logits.dtype)


@op(
    inputs=lambda make: (make(256, 2000), torch.randint(2000, (256,))),
    sound=(2048, 128, 512),
    broken=("target shifted", "half not summed"),
)
def cross_entropy(variant: Variant, logits: Tensor, target: Tensor) -> Tensor:
    top = wide(logits).amax(-1, keepdim=True)
    exps = (wide(logits) - top).exp()
    if variant == "half not summed":
        exps = exps[:, :1000]
    elif variant == "target shifted":
        target = target.roll(1)
    chosen = wide(logits).gather(1, target[:, None])
    loss = summed(exps, tile_of(variant, 512)).log() + top - chosen
    return store(variant, loss[:, 0], logits.dtype)


@op(
    inputs=lambda make: (make(64, 1000),),
    sound=(1024, 32, 256),
    broken=("carry dropped", "exclusive", "carry of one tile only"),
)
def cumsum(variant: Variant, x: Tensor) -> Tensor:
    carry = 0
    parts = []
    for part in wide(x).split(tile_of(variant, 256), 1):
        parts.append(part.cumsum(1) + carry)
        if variant == "carry of one tile only":
            carry = part.sum(1, keepdim=True)
        elif variant != "carry dropped":
            carry = part.sum(1, keepdim=True) + carry
    out = torch.cat(parts, 1)
    if variant == "exclusive":
        out = out - wide(x)
    return store(variant, out, x.dtype)


@op(
    inputs=lambda make: (
        normal(4, 192, 32) / 4,
        normal(4, 192, 32) / 4,
        make(4, 192, 64),
        F.logsigmoid(normal(4, 192) + 3),
    ),
    sound=(64, 16, 32),
    broken=("state not decayed", "state dropped", "diagonal masked"),
)
def gated_scan(variant: Variant, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """Compute linear attention with a decay, chunk by chunk."""
    dtype = q.dtype
    diagonal = -1 if variant == "diagonal masked" else 0
    chunks = [wide(each).split(tile_of(variant, 32), 1) for each in (q, k, v, gate)]
    state = wide(q.new_zeros(len(q), q.shape[-1], v.shape[-1]))
    parts = []
    for qs, ks, vs, gs in zip(*chunks, strict=True):
        decay = gs.cumsum(1)[..., None]
        scores = (qs @ ks.mT * (decay - decay.mT).clamp(max=0).exp()).tril(diagonal)
        earlier = 0 if variant == "state dropped" else qs @ wide(state.to(dtype)) * decay.exp()
        parts.append(wide(scores.to(dtype)) @ vs + earlier)
        kept = 1 if variant == "state not decayed" else decay[:, -1:].exp()
        state = state * kept + wide((ks * (decay[:, -1:] - decay).exp()).to(dtype)).mT @ vs
    return store(variant, torch.cat(parts, 1), dtype)


@op(
    inputs=lambda make: (make(1024, 96), torch.randint(128, (1024,))),
    sound=("in order", "reversed", "shuffled", "atomics"),
    broken=("stores in place of adds", "last tokens dropped", "index off by one"),
)
def scatter_add(variant: Variant, x: Tensor, index: Tensor) -> Tensor:
    order = torch.arange(len(x))
    if variant == "last tokens dropped":
        order = order[:-8]
    elif variant in ("shuffled", "atomics"):
        order = order[order.mul(389).remainder(len(order))]
    elif variant == "reversed":
        order = order.flip(0)
    elif variant == "index off by one":
        index = (index + 1) % 128
    out = wide(x.new_zeros(128, x.shape[1]))
    if variant == "stores in place of adds":
        out[index] = wide(x)
    elif variant == "atomics":
        for token in order.tolist():
            out[index[token]] = (out[index[token]] + x[token]).to(x.dtype)
    else:
        out.index_add_(0, index[order], wide(x)[order])
    return store(variant, out, x.dtype)


@op(
    inputs=lambda make: (make(64, 4000),),
    sound=(4096, 128, 1024),
    broken=("last tile dropped", "indices within the tile"),
)
def top_k(variant: Variant, x: Tensor) -> tuple[Tensor, Tensor]:
    tile = tile_of(variant, 1024)
    parts = x.split(tile, 1)
    if variant == "last tile dropped":
        parts = parts[:-1]
    values = []
    indices = []
    for number, part in enumerate(parts):
        best, where = part.sort(dim=1, descending=True, stable=True)
        values.append(best[:, :8])
        start = 0 if variant == "indices within the tile" else number * tile
        indices.append(where[:, :8] + start)
    best, where = torch.cat(values, 1).sort(dim=1, descending=True, stable=True)
    return store(variant, best[:, :8], x.dtype), torch.cat(indices, 1).gather(1, where[:, :8])


@op(
    inputs=lambda make: (make(128, 512),),
    sound=("divide", "reciprocal"),
    broken=("scale of half the row", "maximum without abs", "scale of the row before"),
    atol={"return[0]": 1},
)
def int8_quantizer(variant: Variant, x: Tensor) -> tuple[Tensor, Tensor]:
    seen = wide(x)[:, :256] if variant == "scale of half the row" else wide(x)
    if variant != "maximum without abs":
        seen = seen.abs()
    scale = seen.amax(1, keepdim=True) / 127
    if variant == "scale of the row before":
        scale = scale.roll(1, 0)
    steps = wide(x) * scale.reciprocal() if variant == "reciprocal" else wide(x) / scale
    return store(variant, steps.round().clamp(-128, 127), torch.int8), scale.float()


@op(
    inputs=lambda make: (make(128, 512),),
    sound=("divide", "reciprocal"),
    broken=("scale spans two blocks", "scale of the row before"),
)
def fp8_quantizer(variant: Variant, x: Tensor) -> Tensor:
    blocks = wide(x).view(len(x), -1, 256 if variant == "scale spans two blocks" else 128)
    scale = blocks.abs().amax(2, keepdim=True) / 448
    if variant == "scale of the row before":
        scale = scale.roll(1, 0)
    steps = blocks * scale.reciprocal() if variant == "reciprocal" else blocks / scale
    return store(variant, steps.clamp(-448, 448).view(x.shape), torch.float32).to(torch.float8_e4m3fn)


def block_fp8_inputs(make: Callable) -> tuple[Tensor, ...]:
    """Return two matrices whose values fit fp8, and the scales of their blocks."""
    blocks = make(96, 512).view(96, 4, 128)
    scales = blocks.abs().amax(2, keepdim=True) / 448
    a = (blocks / scales).view(96, 512).to(torch.float8_e4m3fn)
    b = (normal(512, 128) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    b_scales = (1 + torch.rand(4) / 4) / 2000
    return a.float(), b.float(), scales[..., 0], b_scales


@op(inputs=block_fp8_inputs, sound=(128, 32, 64), broken=(256,))
def block_fp8_matmul(variant: Variant, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    """Each K tile takes the scales of the block in which it begins, so a tile of two blocks is wrong."""
    tile = tile_of(variant, 128)
    out = 0
    for start in range(0, a.shape[1], tile):
        scale = wide(a_scales[:, start // 128, None]) * wide(b_scales[start // 128])
        out = out + wide(a[:, start : start + tile]) @ wide(b[start : start + tile]) * scale
    return store(variant, out, a.dtype)


@op(
    inputs=lambda make: (make(128, 512), normal(128, 512)),
    sound=("fused", "rounded between"),
    broken=("relu for silu", "operands swapped"),
)
def swiglu(variant: Variant, up: Tensor, gate: Tensor) -> Tensor:
    if variant == "operands swapped":
        up, gate = gate, up
    activation = F.relu(wide(gate)) if variant == "relu for silu" else F.silu(wide(gate))
    if variant == "rounded between":
        activation = wide(activation.to(up.dtype))
    return store(variant, activation * wide(up), up.dtype)
