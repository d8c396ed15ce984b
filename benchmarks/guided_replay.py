"""Measure how near `guided` and `random` come to the best config, and at what cost, in simulated sweeps.

Needs no GPU.
"""

import argparse
import statistics
import sys

from harness import ROOT, argument_parser, print_table
from tunepool.options import SearchPolicy

sys.path.insert(0, str(ROOT / "tests"))
from replay import Landscape, gemm, replay, valley, workloads

STRATEGIES = ("guided", "random")
NEAR = 0.02
LARGEST_SUMMED_SPACE = 100_000  # the compile time of a larger space is not added up
SUITES = {
    "sweep": lambda: {"gemm, 4 shapes": gemm()},
    "shapes": lambda: {f"gemm, shape {shape}": gemm([shape]) for shape in range(4)},
    "subsets": lambda: {f"gemm, {share:.0%} of configs": gemm(share=share) for share in (0.6, 0.3)},
    "h100": workloads,
    "made-up": lambda: {f"million points {seed}": valley(seed) for seed in range(3)},
    "made-up-sweep": lambda: {"7,776 points, 18 cases": valley(values=6, axes=5, cases=18)},
}


def measure(landscape: Landscape, strategy: str, options: argparse.Namespace) -> dict[str, str]:
    """Replay the sweep once for each seed, and return the table's cells by their headings."""
    policy = SearchPolicy(strategy, options.max_trials or None)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs = [replay(landscape, policy, seed, options.workers, options.noise) for seed in seeds]
    misses = [miss for run in runs for miss in run.misses(landscape)]
    trials = sum(len(asked) for run in runs for asked in run.asked)
    compile_seconds = [sum(run.compiled.values()) for run in runs]
    seconds = sum(run.seconds for run in runs)

    mean_share = max_share = "-"
    if landscape.space.size <= LARGEST_SUMMED_SPACE:
        whole_space = sum(map(landscape.compile_seconds, landscape.space.positions()))
        mean_share = f"{statistics.mean(compile_seconds) / whole_space:.1%}"
        max_share = f"{max(compile_seconds) / whole_space:.1%}"
    return {
        f"Within {NEAR:.0%}": f"{statistics.mean(miss <= NEAR for miss in misses):.1%}",
        "Median miss": f"{statistics.median(misses):.1%}",
        "Worst miss": f"{max(misses):.1%}",
        "Trials a case": f"{trials / len(misses):.0f}",
        "Compile s": f"{statistics.mean(compile_seconds):.0f}",
        "Share, mean": mean_share,
        "Share, max": max_share,
        "Sweep s": f"{seconds / len(runs):.1f}",
        "Compilers busy": f"{sum(run.busy_seconds for run in runs) / seconds / options.workers:.0%}",
        "CPU ms a trial": f"{1000 * sum(run.cpu_seconds for run in runs) / trials:.2f}",
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["sweep"])
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--seeds", type=int, default=20, help="how many seeds each sweep is replayed with")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--max-trials", type=int, default=250, help="0 for no budget, which only guided can do without")
    parser.add_argument("--workers", type=int, default=16, help="how many compile workers serve the one device")
    parser.add_argument("--noise", type=float, default=0, help="the relative deviation of each time, such as 0.02")
    options = parser.parse_args()
    if options.tiny:
        options.seeds = 1
        options.max_trials = 30
    rows = []
    for suite in options.suites:
        for name, landscape in SUITES[suite]().items():
            for strategy in options.strategies:
                rows.append({"Space": name, "Strategy": strategy} | measure(landscape, strategy, options))
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
