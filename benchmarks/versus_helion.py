"""Run Helion's FiniteSearch over one matmul's configs, with its own provider and with tunepool's. Needs a GPU.

Helion's side has its defaults: it compiles in forks, and times in a subprocess. Starting that is part of its time, so
tunepool is timed both with its own start-up and without. `--tiny` only tries the plumbing, in Triton's interpreter.
"""

import argparse
import itertools
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import helion
import helion.language as hl
import torch
from helion.autotuner import EnumFragment, FiniteSearch
from helion.autotuner.benchmark_provider import LocalBenchmarkProvider

from bench import fresh_environment, machine, require_gpu

FAR, FAULTS = 1 << 40, 4
SIDES = {"helion": "Helion", "pooled": "tunepool, pool running", "starting": "tunepool, with start-up"}


# The example's kernel. Importing that would bring tunepool into Helion's side, and into its timed subprocesses.
@helion.kernel(static_shapes=True, autotune_progress_bar=False, autotune_log_level=logging.WARNING)
def matmul(a, b):
    stray = hl.register_tunable("stray", EnumFragment((0, 1 << 40)))
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for depths in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, depths], b[depths, columns])
        out[rows, columns.index.to(torch.int64) + stray] = total.to(out.dtype)
    return out


def configs_of(tiny: bool, with_faults: bool) -> list[helion.Config]:
    axes = (
        ((32,), (32,), (16, 32), (4, 8), (2, 3)) if tiny else ((64, 128), (64, 128), (16, 32, 64), (4, 8), range(1, 5))
    )
    configs = [
        helion.Config(block_sizes=blocks, num_warps=warps, num_stages=stages, stray=0)
        for *blocks, warps, stages in itertools.product(*axes)
    ]
    for position in reversed(range(1, len(configs), len(configs) // FAULTS)) if with_faults else ():
        configs.insert(position, helion.Config(**{**configs[position], "stray": FAR}))
    return configs


def search(side: str, state: str, tiny: bool) -> dict:
    """Time from the start of the search until it has named its winner."""
    device, size = ("cpu", 32) if tiny else ("cuda", 2048)
    torch.manual_seed(0)
    args = tuple(torch.randn(size, size, dtype=torch.float16, device=device) for _ in range(2))
    bound, configs, provider = matmul.bind(args), configs_of(tiny, state == "faults"), {}
    configs = configs[:2] if state == "rehearsal" else configs
    bound.settings.autotune_precompile, bound.settings.autotune_benchmark_subprocess = "fork", True
    if tiny:  # Helion's forks and its usual timer need a GPU
        bound.settings.autotune_precompile = None
        LocalBenchmarkProvider._subprocess_benchmark_uses_wall_clock = lambda _: True
    if side != "helion":
        import tunepool
        from tunepool.adapters.helion import TunepoolProvider

        provider = {"benchmark_provider_cls": TunepoolProvider}
        logging.getLogger("tunepool").setLevel(logging.ERROR)
    if side == "pooled":  # it is up once a compile worker and a device worker have each done something
        os.environ["TRITON_LOCAL_BUILD"] = "1"  # as in any search of Helion's; a change would replace the workers
        tunepool.tune(abs, [0], build=abs)
    finite, results = FiniteSearch(bound, args, configs, **provider), []
    benchmark_batch = finite.benchmark_batch
    finite.benchmark_batch = lambda *batch, **how: results.extend(benchmark_batch(*batch, **how)) or results
    began = time.perf_counter()
    winner = finite.autotune()
    seconds = time.perf_counter() - began
    failed = [result.config for result in results if result.status != "ok"]
    assert sum(config["stray"] == FAR for config in failed) == FAULTS * (state == "faults"), "a fault went unnoticed"
    expected = args[0].float() @ args[1].float()
    error = float((bound.compile_config(winner)(*args).float() - expected).norm() / expected.norm())
    assert error < 1e-2, f"the winner's result is off by {error}"
    pick = [winner[name] for name in ("block_sizes", "num_warps", "num_stages")]
    return {"seconds": seconds, "configs": len(configs), "failed": len(failed), "pick": pick}


def measure(scratch: Path, side: str, state: str, tiny: bool) -> float:
    """In a process of its own. Each side has a Triton cache, which its first search fills."""
    cache = state if state == "rehearsal" else side
    environment = fresh_environment(scratch, cache) | {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor")}
    command = [sys.executable, __file__, "--search", side, state]
    if tiny:
        command, environment = [*command, "--tiny"], environment | {"TRITON_INTERPRET": "1", "TUNEPOOL_DEVICES": "cpu"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(side, state, "->", output.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(output.splitlines()[-1])["seconds"]


def run(side: str, options: argparse.Namespace, scratch: Path) -> dict[str, float]:
    seconds = {"cold": measure(scratch, side, "cold", options.tiny)}
    seconds["warm"] = statistics.median(measure(scratch, side, "warm", options.tiny) for _ in range(options.repeats))
    if not options.no_faults:  # only the faulting configs are yet to be compiled
        seconds["per fault"] = (measure(scratch, side, "faults", options.tiny) - seconds["warm"]) / FAULTS
    return seconds


def report(runs: dict[str, dict[str, float]], where: str) -> None:
    print(f"{where}, Helion {version('helion')}")
    print(f"{'':34}", *(f"{state:>11}" for state in next(iter(runs.values()))))
    for side, seconds in runs.items():
        print(f"{SIDES[side]:34}", *(f"{each:>9.2f} s" for each in seconds.values()))
        if side != "helion" and "helion" in runs:
            # What a fault adds is a difference of times, and may be lost in their noise.
            ratios = (f"{runs['helion'][state] / each:.1f}x" if each > 0 else "-" for state, each in seconds.items())
            print(f"{'  sooner by':34}", *(f"{each:>11}" for each in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--repeats", type=int, default=1, help="of each warm search; the median counts")
    parser.add_argument("--tiny", action="store_true", help="eight configs on a cpu device")
    parser.add_argument("--search", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.search:
        print(json.dumps(search(*options.search, options.tiny)))
        return
    if not options.tiny:
        require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        measure(scratch, "starting", "rehearsal", options.tiny)  # fills the bytecode and page caches, for all sides
        runs = {side: run(side, options, scratch) for side in options.only}
    report(runs, "Triton's interpreter" if options.tiny else machine())


if __name__ == "__main__":
    main()
