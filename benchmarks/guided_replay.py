"""How near `guided` and `random` come to the best config, and at what cost, in simulated sweeps. Needs no GPU."""

import argparse
import statistics
import sys
from pathlib import Path

from tunepool.options import GUIDED, RANDOM, SearchPolicy

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from replay import Landscape, gemm, replay, valley, workloads

NEAR = 0.02
MOST_SUMMED = 100_000  # configs, for the compile time of a whole space
SUITES = {
    "sweep": lambda: {"gemm, 4 shapes": gemm()},
    "shapes": lambda: {f"gemm, shape {n}": gemm([n]) for n in range(4)},
    "subsets": lambda: {f"gemm, {share:.0%} of configs": gemm(share=share) for share in (0.6, 0.3)},
    "h100": workloads,
    "made-up": lambda: {f"million points {n}": valley(n) for n in range(3)},
    "made-up-sweep": lambda: {"7,776 points, 18 cases": valley(values=6, axes=5, cases=18)},
}
HEADINGS = (
    "Space | Strategy | Within 2% | Median miss | Worst miss | Trials a case | Compile s | Share, mean | Share, max"
    " | Sweep s | Compilers busy | CPU ms a trial"
)


def figures(landscape: Landscape, strategy: str, options: argparse.Namespace) -> list[str]:
    policy, space = SearchPolicy(strategy, options.max_trials or None), landscape.space
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs = [replay(landscape, policy, seed, options.workers, options.noise) for seed in seeds]
    misses = [miss for run in runs for miss in run.misses(landscape)]
    trials = sum(len(asked) for run in runs for asked in run.asked)
    costs, seconds = [sum(run.compiled.values()) for run in runs], sum(run.seconds for run in runs)
    whole = sum(map(landscape.compile_seconds, space.positions())) if space.size <= MOST_SUMMED else None
    return [
        f"{statistics.mean(miss <= NEAR for miss in misses):.1%}",
        f"{statistics.median(misses):.1%}",
        f"{max(misses):.1%}",
        f"{trials / len(misses):.0f}",
        f"{statistics.mean(costs):.0f}",
        *(f"{cost / whole:.1%}" if whole else "-" for cost in (statistics.mean(costs), max(costs))),
        f"{seconds / len(runs):.1f}",
        f"{sum(run.busy_seconds for run in runs) / seconds / options.workers:.0%}",
        f"{1000 * sum(run.cpu_seconds for run in runs) / trials:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["sweep"])
    parser.add_argument("--strategies", nargs="+", choices=(GUIDED, RANDOM), default=[GUIDED, RANDOM])
    parser.add_argument("--seeds", type=int, default=20, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--max-trials", type=int, default=250, help="0 for no budget, which only guided can do without")
    parser.add_argument("--workers", type=int, default=16, help="compilers, beside the one device")
    parser.add_argument("--noise", type=float, default=0, help="relative deviation of the told times, such as 0.02")
    options = parser.parse_args()
    print(f"| {HEADINGS} |\n{'|---' * len(HEADINGS.split('|'))}|")
    for suite in options.suites:
        for name, landscape in SUITES[suite]().items():
            for strategy in options.strategies:
                print(f"| {' | '.join([name, strategy, *figures(landscape, strategy, options)])} |", flush=True)


if __name__ == "__main__":
    main()
