"""Tune a matmul on some sizes of M, and see how well the nearest key's pick does on others. Needs a GPU.

It also counts the timing launches of plain `triton.autotune` with the exported loader.
"""

import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
import triton

from harness import (
    DEVICE,
    ON_GPU,
    TUNEPOOL,
    argument_parser,
    describe_machine,
    fresh_environment,
    print_rows,
    require_gpu,
    run_child,
    scratch_folder,
)
from library_job import count_timings
from workloads import gemm

TUNED = (32, 64, 128, 256, 512, 1024, 2048, 4096)
OTHERS = (20, 50, 100, 200, 400, 800, 1500, 3000)
WIDTH = 4096  # both N and K
AXES = ((16, 32, 64, 128), (64, 128, 256), (64, 128), (4, 8), (3, 4))
TINY_AXES = ((16, 32), (16,), (16,), (4,), (3,))
ROUNDS = 5


def all_configs(tiny: bool) -> list[triton.Config]:
    return [
        triton.Config({"BM": rows, "BN": columns, "BK": depth, "OFFSET": 0}, num_warps=warps, num_stages=stages)
        for rows, columns, depth, warps, stages in itertools.product(*(TINY_AXES if tiny else AXES))
    ]


def launcher(kernel: triton.KernelInterface, size: int, tiny: bool) -> Callable[..., object]:
    """Return a function that launches the kernel for this M, with any values of a config that it is given."""
    width = 16 if tiny else WIDTH
    a = torch.randn(size, width, dtype=torch.float16, device=DEVICE)
    b = torch.randn(width, width, dtype=torch.float16, device=DEVICE)
    c = torch.empty_like(a)

    def grid(meta: dict) -> tuple[int]:
        return (triton.cdiv(size, meta["BM"]) * triton.cdiv(width, meta["BN"]),)

    return lambda **values: kernel[grid](a, b, c, size, width, width, **values)


def choose(sizes: list[int], tiny: bool, loader_folder: str = "") -> dict:
    """Return the config that each size gets: from tunepool, or from Triton with the loader in that folder."""
    timed = {}
    if loader_folder:
        timed = count_timings()
        sys.modules["tunepool"] = None
        sys.path.append(loader_folder)
        import tuned

        autotune = triton.autotune(
            all_configs(tiny), ["M", "N", "K"], prune_configs_by={"early_config_prune": tuned.prune("gemm")}
        )
    else:
        import tunepool

        autotune = tunepool.autotune(all_configs(tiny), ["M", "N", "K"])
    kernel = autotune(gemm)
    chosen = []
    for size in sizes:
        launcher(kernel, size, tiny)()
        chosen.append(kernel.best_config.all_kwargs())
    return {"timed": sum(timed.values()), "configs": chosen}


def time_in_turn(launch: Callable[..., object], configs: list[dict]) -> list[float]:
    """Return each config's median time in microseconds, by Triton's own timer."""
    if not ON_GPU:
        return [1.0] * len(configs)
    rounds = [
        [triton.testing.do_bench(lambda each=each: launch(**each), rep=30, return_mode="median") for each in configs]
        for _ in range(ROUNDS)
    ]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def describe(config: dict) -> str:
    return "{BM}x{BN}x{BK}, {num_warps} warps, {num_stages} stages".format(**config)


def main() -> None:
    tiny = argument_parser(__doc__).parse_args().tiny
    require_gpu(tiny)
    print(describe_machine())
    tuned, others = ([32], [20]) if tiny else (TUNED, OTHERS)
    with scratch_folder() as scratch:
        environment = fresh_environment(scratch, "triton")
        run_child(choose, environment, sizes=tuned, tiny=tiny)
        export = ["export", scratch / "table.json", "--format", "table", "--loader", scratch / "tuned.py"]
        subprocess.run([*TUNEPOOL, "results", *export], env=environment, stdout=sys.stderr, check=True)
        picks = run_child(choose, environment | {"TUNEPOOL_FROZEN": "1"}, sizes=others, tiny=tiny)["configs"]
        loaded = run_child(choose, environment, sizes=others, tiny=tiny, loader_folder=str(scratch))
        winners = run_child(choose, environment, sizes=others, tiny=tiny)["configs"]
    rows = []
    losses = []
    for size, pick, winner in zip(others, picks, winners, strict=True):
        ours, best = time_in_turn(launcher(gemm, size, tiny), [pick, winner])
        losses.append(0 if pick == winner else max(0, ours / best - 1))
        rows.append(
            {
                "M": size,
                "Nearest key's pick": describe(pick),
                "Its time": f"{ours:.1f} us",
                "Its own winner": describe(winner),
                "Winner's time": f"{best:.1f} us",
                "Slower by": f"{losses[-1]:.1%}",
            }
        )
    print_rows(rows)
    same_picks = sum(ours == theirs for ours, theirs in zip(picks, loaded["configs"], strict=True))
    summary = {
        "Mean": f"{statistics.mean(losses):.1%}",
        "Worst": f"{max(losses):.1%}",
        "Loader's picks that are the same": f"{same_picks} of {len(picks)}",
        "Loader's timings": loaded["timed"],
    }
    print_rows([summary])


if __name__ == "__main__":
    main()
