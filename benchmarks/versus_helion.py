"""Run Helion's FiniteSearch over one matmul's configs, with its own provider and with tunepool's. Needs a GPU.

Helion's side has its defaults: it compiles in forks, and times in a subprocess. Starting that is part of its time, so
tunepool is timed both with its own start-up and without.
"""

import argparse
import itertools
import logging
import os
import statistics
import time
from importlib.metadata import version
from pathlib import Path

import helion
import helion.language as hl
import torch
from helion.autotuner import EnumFragment, FiniteSearch
from helion.autotuner.benchmark_provider import LocalBenchmarkProvider

from harness import (
    DEVICE,
    ON_GPU,
    argument_parser,
    describe_machine,
    fresh_environment,
    print_table,
    require_gpu,
    run_child,
    scratch_folder,
)

ILLEGAL_OFFSET = 1 << 40
SIDES = {"helion": "Helion", "pooled": "tunepool, pool running", "starting": "tunepool, with start-up"}
# The axes are the three block sizes, num_warps and num_stages.
AXES = ((64, 128), (64, 128), (16, 32, 64), (4, 8), (1, 2, 3, 4))
TINY_AXES = ((32,), (32,), (16, 32), (4,), (2,))
FAULTS = 4


# This is the example's kernel. Importing that would bring tunepool into Helion's side, and into its timed subprocesses.
@helion.kernel(static_shapes=True, autotune_progress_bar=False, autotune_log_level=logging.WARNING)
def matmul(a, b):
    offset = hl.register_tunable("offset", EnumFragment((0, 1 << 40)))
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for depths in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, depths], b[depths, columns])
        out[rows, columns.index.to(torch.int64) + offset] = total.to(out.dtype)
    return out


def make_configs(tiny: bool, faults: int) -> list[helion.Config]:
    """Return the sound configs, with so many faulting ones spread evenly among them."""
    configs = [
        helion.Config(block_sizes=blocks, num_warps=warps, num_stages=stages, offset=0)
        for *blocks, warps, stages in itertools.product(*(TINY_AXES if tiny else AXES))
    ]
    if faults:
        for position in reversed(range(1, len(configs), len(configs) // faults)):
            configs.insert(position, helion.Config(**{**configs[position], "offset": ILLEGAL_OFFSET}))
    return configs


def provider_options(side: str) -> dict:
    """Return the side's options for FiniteSearch. For the side whose pool is running, start that pool."""
    if side == "helion":
        return {}
    import tunepool
    from tunepool.adapters.helion import TunepoolProvider

    logging.getLogger("tunepool").setLevel(logging.ERROR)
    if side == "pooled":
        os.environ["TRITON_LOCAL_BUILD"] = "1"  # as in any search of Helion's; a change would replace the workers
        tunepool.tune(abs, [0], build=abs)  # waits for a compile worker and a device worker
    return {"benchmark_provider_cls": TunepoolProvider}


def record_results(search: FiniteSearch) -> list:
    """Return a list to which the search will add each config's result."""
    results = []
    benchmark_batch = search.benchmark_batch

    def benchmark_and_record(*args: object, **options: object) -> list:
        batch = benchmark_batch(*args, **options)
        results.extend(batch)
        return batch

    search.benchmark_batch = benchmark_and_record
    return results


def time_search(side: str, tiny: bool, faults: int = 0, most_configs: int | None = None) -> dict:
    """Time one search until it has named its winner, and check that winner. This runs in a child."""
    size = 32 if tiny else 2048
    torch.manual_seed(0)
    a, b = (torch.randn(size, size, dtype=torch.float16, device=DEVICE) for _ in range(2))
    bound = matmul.bind((a, b))
    configs = make_configs(tiny, faults)[:most_configs]
    bound.settings.autotune_precompile = "fork"
    bound.settings.autotune_benchmark_subprocess = True
    if not ON_GPU:  # Helion's forks and its usual timer need a GPU
        bound.settings.autotune_precompile = None
        LocalBenchmarkProvider._subprocess_benchmark_uses_wall_clock = lambda _: True
        bound.settings.autotune_benchmark_timeout = 300  # it includes the subprocess's imports, on a busy host too
    search = FiniteSearch(bound, (a, b), configs, **provider_options(side))
    results = record_results(search)

    began = time.perf_counter()
    winner = search.autotune()
    seconds = time.perf_counter() - began

    failed = [result.config for result in results if result.status != "ok"]
    assert sum(config["offset"] == ILLEGAL_OFFSET for config in failed) == faults, "a fault went unnoticed"
    expected = a.float() @ b.float()
    error = float((bound.compile_config(winner)(a, b).float() - expected).norm() / expected.norm())
    assert error < 1e-2, f"the winner's result is off by {error}"
    values = [winner[name] for name in ("block_sizes", "num_warps", "num_stages")]
    return {"seconds": seconds, "side": side, "configs": len(configs), "failed": len(failed), "winner": values}


def search_seconds(scratch: Path, cache: str, **arguments: object) -> float:
    environment = fresh_environment(scratch, cache) | {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor")}
    return run_child(time_search, environment, **arguments)["seconds"]


def measure_side(side: str, options: argparse.Namespace, scratch: Path) -> dict[str, float]:
    """Return the side's seconds by the table's headings. It has its own Triton cache, which its first search fills."""

    def seconds(faults: int = 0) -> float:
        return search_seconds(scratch, cache=side, side=side, tiny=options.tiny, faults=faults)

    if options.tiny:  # Helion is slow to import, so one search has to cover everything
        return {"Cold, with a faulting config": seconds(faults=1)}
    figures = {"Cold": seconds()}
    figures["Warm"] = statistics.median(seconds() for _ in range(options.repeats))
    if not options.no_faults:  # only the faulting configs are yet to be compiled
        figures["Each faulting config adds"] = (seconds(FAULTS) - figures["Warm"]) / FAULTS
    return figures


def report(sides: dict[str, dict[str, float]]) -> None:
    print(f"{describe_machine()}, Helion {version('helion')}")
    headings = list(next(iter(sides.values())))
    rows = []
    for side, seconds in sides.items():
        rows.append([SIDES[side], *(f"{seconds[heading]:.2f} s" for heading in headings)])
        if side != "helion" and "helion" in sides:
            # What a fault adds is a difference of times, and may be lost in their noise.
            ratios = [
                f"{sides['helion'][each] / seconds[each]:.1f}x" if seconds[each] > 0 else "-" for each in headings
            ]
            rows.append(["  sooner by", *ratios])
    print_table(["Search", *headings], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--repeats", type=int, default=1, help="how many warm searches the median is taken of")
    options = parser.parse_args()
    require_gpu(options.tiny)
    with scratch_folder() as scratch:
        if not options.tiny:  # this run only fills the bytecode and page caches, for all sides
            search_seconds(scratch, cache="warm-up", side="starting", tiny=False, most_configs=2)
        sides = {side: measure_side(side, options, scratch) for side in options.only}
    report(sides)


if __name__ == "__main__":
    main()
