"""A program that uses kernel libraries and knows nothing of tunepool: `library_job.py OP FILE` saves an op's results.

Every op runs in bf16, forward and, where the library has it, backward.
"""

import importlib.util
import sys

import torch
import torch.nn.functional as F

SHAPE = 2, 2048, 8, 128  # fla's batch, tokens, heads and features


def normal(*shape, scale=1.0):
    return torch.randn(shape or SHAPE, dtype=torch.bfloat16, device="cuda") * scale


def gate(*shape):
    return F.logsigmoid(normal(*shape)) / 16


def with_gradients(op, *inputs):
    """Return the op's output, and the gradient of each of its float inputs."""
    floats = [each.requires_grad_() for each in inputs if each.is_floating_point()]
    output = op(*inputs)
    return [output, *torch.autograd.grad(output, floats, torch.randn_like(output))]


def fla_op(name):
    import fla.ops

    return lambda *inputs: getattr(fla.ops, name)(*inputs)[0]


def delta_inputs():
    return normal(), F.normalize(normal(), dim=-1), normal()


def fla_gla():
    return with_gradients(fla_op("chunk_gla"), normal(), normal(), normal(), gate())


def fla_retention():
    return with_gradients(fla_op("chunk_retention"), normal(), normal(), normal())


def fla_delta_rule():
    return with_gradients(fla_op("chunk_delta_rule"), *delta_inputs(), normal(*SHAPE[:3]).sigmoid())


def fla_gated_delta_rule():
    # fla refuses this op's backward pass on Hopper with Triton 3.6.
    return [fla_op("chunk_gated_delta_rule")(*delta_inputs(), gate(*SHAPE[:3]), normal(*SHAPE[:3]).sigmoid())]


def fla_hgrn():
    from fla.ops.hgrn import chunk_hgrn

    return with_gradients(lambda *inputs: chunk_hgrn(*inputs)[0], normal().flatten(2), gate().flatten(2))


def mamba_scan():
    # The package's __init__.py imports a CUDA extension, which its Triton kernels do not need.
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def scan(x, dt, A, B, C, D):
        return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size=256, D=D, dt_softplus=True)

    batch, tokens, heads, features, state = 2, 2048, 32, 64, 128
    x, dt = normal(batch, tokens, heads, features), normal(batch, tokens, heads) - 4
    A, D = -torch.rand(heads, device="cuda").exp(), torch.randn(heads, device="cuda")
    return with_gradients(scan, x, dt, A, normal(batch, tokens, 1, state), normal(batch, tokens, 1, state), D)


def liger_dyt():
    from liger_kernel.ops import LigerDyTFunction

    alpha = torch.full((1,), 0.5, dtype=torch.bfloat16, device="cuda")
    return with_gradients(LigerDyTFunction.apply, normal(4096, 2048), alpha, normal(2048), normal(2048))


def liger_mlp():
    from liger_kernel.ops.mlp import LigerMLPFunction

    gate_weight, up_weight = normal(2816, 2048, scale=0.02), normal(2816, 2048, scale=0.02)
    down_weight = normal(2048, 2816, scale=0.02)
    return with_gradients(LigerMLPFunction.apply, normal(2, 2048, 2048), gate_weight, up_weight, down_weight)


def liger_moe():
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    tokens, hidden, inner, experts = 2048, 1024, 512, 8
    scores, chosen = normal(tokens, experts).softmax(-1).topk(2)
    gate_up, down = normal(experts, 2 * inner, hidden, scale=0.02), normal(experts, hidden, inner, scale=0.02)
    return with_gradients(LigerFusedMoEFunction.apply, normal(tokens, hidden), gate_up, down, chosen.int(), scores)


def flaggems_mm():
    import flag_gems

    a, b = normal(2048, 1024), normal(1024, 2048)
    with flag_gems.use_gems():  # which replaces torch's own operators, as FlagGems is meant to be used
        return [torch.mm(a, b)]


def flaggems_addmm():
    import flag_gems

    bias, a, b = normal(2048), normal(2048, 1024), normal(1024, 2048)
    with flag_gems.use_gems():
        return [torch.addmm(bias, a, b)]


OPS = {
    op.__name__: op
    for op in (
        *(fla_gla, fla_retention, fla_delta_rule, fla_gated_delta_rule, fla_hgrn),
        *(mamba_scan, liger_dyt, liger_mlp, liger_moe, flaggems_mm, flaggems_addmm),
    )
}

if __name__ == "__main__":
    name, file = sys.argv[1:]
    torch.manual_seed(0)
    torch.save([each.detach().cpu() for each in OPS[name]()], file)
