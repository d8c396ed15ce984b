"""A program for `audit.py`: `audited_job.py LIBRARY...` runs some ops of each library at even and ragged lengths."""

import sys

import torch

from library_job import fla_gla, liger_dyt, mamba_scan, normal, stand_in, with_gradients

LENGTHS = (2048, 1999, 333)


def liger_without_autotuners(tokens: int) -> None:
    from liger_kernel import ops

    width = 3000
    x = normal(tokens, width)
    with_gradients(lambda *inputs: ops.LigerRMSNormFunction.apply(*inputs, 1e-6), x, normal(width))
    with_gradients(lambda *inputs: ops.LigerLayerNormFunction.apply(*inputs, 1e-6), x, normal(width), normal(width))
    with_gradients(ops.LigerSiLUMulFunction.apply, normal(tokens, width), normal(tokens, width))


OPS = {"fla": [fla_gla], "mamba": [mamba_scan], "liger": [liger_dyt, liger_without_autotuners], "stand_in": [stand_in]}


def main() -> None:
    for library in sys.argv[1:]:
        for op in OPS[library]:
            for tokens in LENGTHS[-1:] if library == "stand_in" else LENGTHS:
                torch.manual_seed(0)
                op(tokens)


if __name__ == "__main__":
    main()
