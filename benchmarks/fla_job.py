"""A program that uses fla-core and knows nothing of tunepool: `fla_job.py FILE OP...` saves each op's results."""

import sys

import torch
import torch.nn.functional as F
from fla.ops import chunk_delta_rule, chunk_gated_delta_rule, chunk_gla, chunk_retention
from fla.ops.hgrn import chunk_hgrn

SHAPE = 2, 2048, 8, 128  # batch, tokens, heads, features


def normal(*shape):
    return torch.randn(shape or SHAPE, dtype=torch.bfloat16, device="cuda")


def gate(*shape):
    return F.logsigmoid(normal(*shape)) / 16


def delta_inputs():
    return normal(), F.normalize(normal(), dim=-1), normal()


INPUTS = {
    chunk_gla: lambda: (normal(), normal(), normal(), gate()),
    chunk_retention: lambda: (normal(), normal(), normal()),
    chunk_delta_rule: lambda: (*delta_inputs(), normal(*SHAPE[:3]).sigmoid()),
    chunk_gated_delta_rule: lambda: (*delta_inputs(), gate(*SHAPE[:3]), normal(*SHAPE[:3]).sigmoid()),
    chunk_hgrn: lambda: (normal().flatten(2), gate().flatten(2)),
}
FORWARD_ONLY = (chunk_gated_delta_rule,)  # fla refuses its backward pass on Hopper with Triton 3.6


def results(op):
    torch.manual_seed(0)
    inputs = [each.requires_grad_(op not in FORWARD_ONLY) for each in INPUTS[op]()]
    output, _ = op(*inputs)
    gradients = () if op in FORWARD_ONLY else torch.autograd.grad(output, inputs, torch.randn_like(output))
    return [each.detach().cpu() for each in (output, *gradients)]


if __name__ == "__main__":
    file, *names = sys.argv[1:]
    torch.save({op.__name__: results(op) for op in INPUTS if op.__name__ in names}, file)
