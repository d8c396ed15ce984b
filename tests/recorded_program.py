"""This program made `data/recording_format_1.zip`, under `tunepool run --record` with Triton 3.6's interpreter.

Its kernel reads through indices, so it is sound only on the recorded values.
"""

import torch
import triton
import triton.language as tl

SCALE = tl.constexpr(2)


def gather_kernel():
    @triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], key=["size"])
    @triton.heuristics({"IS_EVEN": lambda arguments: arguments["size"] % arguments["BLOCK"] == 0})
    @triton.jit
    def gather(x, indices, out, size, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = (offsets < size) | IS_EVEN
        tl.store(out + offsets, tl.load(x + tl.load(indices + offsets, mask=inside), mask=inside) * SCALE, mask=inside)

    return gather


def main():
    x = torch.arange(100.0)[1:]
    indices = torch.arange(48) * 2
    out = torch.zeros(48)
    gather_kernel()[lambda meta: (triton.cdiv(48, meta["BLOCK"]),)](x, indices, out, 48)
    assert torch.equal(out, 2 * x[indices])


if __name__ == "__main__":
    main()
