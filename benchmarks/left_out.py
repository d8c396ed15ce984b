"""See how often leaving out the configs that would spill costs the winner, on the recorded GEMM space. Needs no GPU.

Each config is lowered for an H100 as far as its register pressure. Its time, spills and compile time are the
recording's. Short lists are drawn at random, and the rule is applied to each at the first moment that it may be.
"""

import csv
import os
import random
import statistics
from dataclasses import dataclass

import torch

from harness import ROOT, argument_parser, print_rows, scratch_folder
from tunepool.coordinator.spills import cannot_beat
from tunepool.protocol.types import Resources, Target
from tunepool.runtime.triton.compile import compile_binary
from tunepool.runtime.triton.launch import Hooks
from tunepool.runtime.triton.lowering import LoweringPlan
from tunepool.runtime.triton.record import Recorder
from workloads import gemm

HOPPER = Target(90, 232_448)
AXES = ("BM", "BN", "BK", "num_warps", "num_stages")
LENGTHS = (4, 8, 16)
FEWEST_TIMED = 3
TOLERANCE = 1.01


@dataclass(frozen=True)
class Config:
    pressure: int | None
    resources: Resources
    compile_seconds: float
    times_us: list[float]  # by shape


class Estimated(Exception):
    """The compile has got as far as it needs to."""


def pressure_of(values: dict[str, int]) -> int | None:
    def stop(pressure: int) -> None:
        raise Estimated(pressure)

    matrix = torch.empty(16, dtype=torch.float16)
    arguments = {"grid": (1,), "warmup": False, "OFFSET": 0, **values}
    launch = Recorder(gemm, HOPPER).record((matrix, matrix, matrix, 4096, 4096, 4096), arguments, Hooks())
    try:
        compile_binary(gemm, launch.specialization, LoweringPlan(stop))
    except Estimated as estimated:
        return estimated.args[0]
    return None


def recorded_configs(count: int | None) -> list[Config]:
    """Return the configs that have run on every shape, or a random `count` of them."""
    with (ROOT / "tests/data/gemm_space_h200.csv").open() as file:
        rows = list(csv.DictReader(file))
    shapes = [name for name in rows[0] if name.startswith("us_")]
    rows = [row for row in rows if all(row[shape] for shape in shapes)]
    return [
        Config(
            pressure_of({axis: int(row[axis]) for axis in AXES}),
            Resources(int(row["registers"]), int(row["spills"])),
            float(row["compile_s"]),
            [float(row[shape]) for shape in shapes],
        )
        for row in random.Random(0).sample(rows, count or len(rows))
    ]


def waited_for(configs: list[Config], shape: int) -> list[Config]:
    """Return the configs that are timed if all compile at once, and each trial takes no time."""
    in_order = sorted(configs, key=lambda config: config.compile_seconds)
    for count in range(max(FEWEST_TIMED, (len(configs) + 1) // 2), len(configs)):
        winner = min(in_order[:count], key=lambda config: config.times_us[shape])
        if all(cannot_beat(config.pressure, winner.pressure, winner.resources) for config in in_order[count:]):
            return in_order[:count]
    return in_order


def row_for(configs: list[Config], length: int, lists: int) -> dict[str, object]:
    rng = random.Random(length)
    slowdowns = []
    waits = []
    full_waits = []
    for _ in range(lists):
        drawn = rng.sample(configs, length)
        shape = rng.randrange(len(drawn[0].times_us))
        timed = waited_for(drawn, shape)
        slowdowns.append(min(each.times_us[shape] for each in timed) / min(each.times_us[shape] for each in drawn))
        waits.append(timed[-1].compile_seconds)
        full_waits.append(max(each.compile_seconds for each in drawn))
    return {
        "Configs in a list": length,
        "Longest compile": f"{statistics.mean(full_waits):.2f} s",
        "Longest that is waited for": f"{statistics.mean(waits):.2f} s",
        "Picks over 1% behind": f"{sum(each > TOLERANCE for each in slowdowns) / lists:.2%}",
        "Worst pick": f"{max(slowdowns) - 1:.0%}",
    }


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    with scratch_folder() as scratch:
        os.environ["TRITON_CACHE_DIR"] = str(scratch)
        configs = recorded_configs(max(LENGTHS) if options.tiny else None)
    print_rows([row_for(configs, length, lists=10 if options.tiny else 10_000) for length in LENGTHS])


if __name__ == "__main__":
    main()
