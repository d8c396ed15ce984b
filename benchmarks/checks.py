"""Tune sound and broken variants of 17 ops, and count how many the default checks judge rightly. Needs no GPU.

It fails if a sound variant is rejected, or if fewer than 99% of the broken ones are caught.
"""

import itertools
import logging
import sys
from collections import Counter
from collections.abc import Callable

import torch

import tunepool
from checked_ops import ACTIVATIONS, OPS, Op, Variant
from harness import argument_parser, print_table

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
CHECKS = ("majority", "reference")
LEAST_SHARE_CAUGHT = 0.99

Tensors = tuple[torch.Tensor, ...]


def cast_floats(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return tuple(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors)


def exact_reference(op: Op) -> Callable:
    def reference(*inputs: torch.Tensor) -> object:
        return op.run(op.sound[0], *cast_floats(inputs, torch.float64))

    return reference


def outputs_of(op: Op, variant: Variant, inputs: Tensors) -> list[torch.Tensor]:
    output = op.run(variant, *inputs)
    tensors = output if isinstance(output, tuple) else (output,)
    return [tensor.float() for tensor in tensors]


def changes_the_output(op: Op, variant: Variant, inputs: Tensors) -> bool:
    """Return whether a bug shows at all. Leaving zeros unwritten, for one, is no fault."""
    pairs = zip(outputs_of(op, variant, inputs), outputs_of(op, op.sound[0], inputs), strict=True)
    return not all(torch.equal(broken, sound) for broken, sound in pairs)


def judge(op: Op, inputs: Tensors, by: str, title: str) -> Counter[str]:
    """Tune the op's variants with one kind of check. Print each that is judged wrongly, and return the counts."""
    broken = [variant for variant in op.broken if changes_the_output(op, variant, inputs)]
    if by == "reference":
        check = tunepool.Check(exact_reference(op), **op.check_options)
        copies = 1
    else:
        check = tunepool.Check(**op.check_options)
        # As in a real space, where warps and stages multiply the tiles, the sound configs are the majority.
        copies = len(broken) // len(op.sound) + 1
    trials = tunepool.tune(op.run, [*op.sound * copies, *broken], inputs, check=check).trials
    rejected = {trial.config for trial in trials if trial.config in op.sound and trial.status != "ok"}
    missed = [trial.config for trial in trials if trial.config in broken and trial.status != "wrong_result"]
    for variant in rejected:
        print(f"rejected by {by}: {title}: {variant}", flush=True)
    for variant in missed:
        print(f"missed by {by}: {title}: {variant}", flush=True)
    return Counter(sound=len(op.sound), rejected=len(rejected), broken=len(broken), caught=len(broken) - len(missed))


def report(totals: dict[str, Counter[str]]) -> None:
    rows = []
    for by, counts in totals.items():
        caught = f"{counts['caught']:,} of {counts['broken']:,} ({counts['caught'] / counts['broken']:.1%})"
        rows.append([by, caught, f"{counts['rejected']} of {counts['sound']}"])
    print_table(["Judged by", "Broken variants caught", "Sound variants rejected"], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"among {', '.join(OPS)}")
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args()
    unknown = set(options.ops) - OPS.keys()
    if unknown:
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    if options.tiny:
        cases = itertools.product(options.ops or ["swiglu"], [torch.float16], ["normal"])
    else:
        cases = itertools.product(options.ops or OPS, DTYPES, ACTIVATIONS)
    logging.getLogger("tunepool").setLevel(logging.ERROR)
    torch.manual_seed(options.seed)
    totals = {by: Counter() for by in CHECKS}
    with tunepool.Pool(["cpu"]):
        for name, dtype, activations in cases:
            op = OPS[name]
            inputs = cast_floats(op.make_inputs(ACTIVATIONS[activations]), dtype)
            for by in CHECKS:
                totals[by].update(judge(op, inputs, by, title=f"{name}, {dtype}, {activations}"))
    report(totals)
    overall = sum(totals.values(), Counter())
    passed = not overall["rejected"] and overall["caught"] >= LEAST_SHARE_CAUGHT * overall["broken"]
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
