"""Tune sound and broken variants of 17 ops, and count how many the default checks judge rightly. Needs no GPU.

It fails if a sound variant is refused, or if fewer than 99% of the broken ones are caught.
"""

import argparse
import itertools
import logging
import sys
from collections import Counter

import torch

import tunepool
from checked_ops import ACTIVATIONS, OPS

DTYPES = torch.float32, torch.float16, torch.bfloat16
GOAL = 0.99


def exact_answer(op):
    def reference(*inputs):
        return op.run(op.sound[0], *(each.double() if each.is_floating_point() else each for each in inputs))

    return reference


def parts_of(output):
    return [each.float() for each in (output if isinstance(output, tuple) else [output])]


def changes_the_output(op, variant, inputs):
    """Return whether a bug shows at all. Leaving zeros unwritten, for one, is no fault."""
    pairs = zip(parts_of(op.run(variant, *inputs)), parts_of(op.run(op.sound[0], *inputs)), strict=True)
    return not all(torch.equal(ours, theirs) for ours, theirs in pairs)


def judge(op, inputs, by_reference, pool):
    """Return the sound variants that are refused, the broken ones that pass, and how many broken ones there are."""
    broken = [variant for variant in op.broken if changes_the_output(op, variant, inputs)]
    # As in a real space, where warps and stages multiply the tiles, the sound configs are the majority.
    copies = 1 if by_reference else len(broken) // len(op.sound) + 1
    space = [*op.sound * copies, *broken]
    check = tunepool.Check(exact_answer(op) if by_reference else None, **op.check)
    trials = tunepool.tune(op.run, space, inputs, check=check, pool=pool).trials
    refused = {trial.config for trial in trials if trial.config in op.sound and trial.status != "ok"}
    missed = [trial.config for trial in trials if trial.config in broken and trial.status != "wrong_result"]
    return refused, missed, len(broken)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"among {', '.join(OPS)}")
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    if unknown := set(arguments.ops) - OPS.keys():
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    logging.getLogger("tunepool").setLevel(logging.ERROR)
    torch.manual_seed(arguments.seed)
    totals = {"majority": Counter(), "reference": Counter()}
    with tunepool.Pool(["cpu"]) as pool:
        for name, dtype, activations in itertools.product(arguments.ops or OPS, DTYPES, ACTIVATIONS):
            op = OPS[name]
            made = op.inputs(ACTIVATIONS[activations])
            inputs = tuple(each.to(dtype) if each.is_floating_point() else each for each in made)
            for way, counts in totals.items():
                refused, missed, broken = judge(op, inputs, way == "reference", pool)
                counts.update(sound=len(op.sound), refused=len(refused), broken=broken, caught=broken - len(missed))
                for verdict, variants in (("refused", refused), ("missed", missed)):
                    for variant in variants:
                        print(f"{verdict} by {way}: {name}, {dtype}, {activations}: {variant}", flush=True)
    for way, counts in totals.items():
        caught = f"{counts['caught']} of {counts['broken']} broken caught ({counts['caught'] / counts['broken']:.1%})"
        print(f"by {way}: {caught}, {counts['refused']} of {counts['sound']} sound refused")
    overall = sum(totals.values(), Counter())
    sys.exit(0 if not overall["refused"] and overall["caught"] >= GOAL * overall["broken"] else 1)


if __name__ == "__main__":
    main()
