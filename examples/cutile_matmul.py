"""Tune a cuTile matmul with both of cuTile's calling conventions. One config stores far out of bounds.

python examples/cutile_matmul.py    # needs a GPU, and the extra `cutile`
"""

import itertools

import cuda.tile as ct
import torch

from tunepool.compat import autotune_launch, exhaustive_search

SPACE = [
    {"tm": tm, "tn": tn, "tk": tk, "occupancy": occupancy, "faulty": 0}
    for tm, tn, tk, occupancy in itertools.product((64, 128), (64, 128), (32, 64), (1, 2))
]
SPACE.append(SPACE[0] | {"faulty": 1})


@ct.kernel
def matmul(a, b, c, tm: ct.Constant[int], tn: ct.Constant[int], tk: ct.Constant[int], faulty: ct.Constant[int]):
    row = ct.bid(0)
    column = ct.bid(1)
    total = ct.zeros((tm, tn), ct.float32)
    for step in range(ct.cdiv(a.shape[1], tk)):
        left = ct.load(a, (row, step), (tm, tk), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (step, column), (tk, tn), padding_mode=ct.PaddingMode.ZERO)
        total = ct.mma(left, right, total)
    ct.store(c, (row, column), total.astype(c.dtype))
    if faulty:
        c.get_raw_memory().store_offset(ct.arange(32, dtype=ct.int64) + (1 << 40), ct.zeros((32,), c.dtype))


def launch_of(a, b, c):
    """Return the keyword arguments that tell both tuning functions how to launch a config."""
    return {
        "grid_fn": lambda config: (ct.cdiv(c.shape[0], config["tm"]), ct.cdiv(c.shape[1], config["tn"])),
        "kernel": matmul,
        "args_fn": lambda config: (a, b, c, config["tm"], config["tn"], config["tk"], config["faulty"]),
        "hints_fn": lambda config: {"occupancy": config["occupancy"]},
    }


def main():
    a = torch.randn(2048, 2048, device="cuda", dtype=torch.float16)
    b = torch.randn_like(a)
    c = torch.empty_like(a)
    stream = torch.cuda.current_stream()

    exhaustive_search(SPACE, stream, **launch_of(a, b, c))  # prints the ranking, and launches nothing

    result = autotune_launch(stream, **launch_of(a, b, c), search_space=SPACE)
    torch.testing.assert_close(c, a @ b, rtol=1e-2, atol=1e-1)
    print(f"right, with {result.tuned_config}")


if __name__ == "__main__":
    main()
