"""Measure how a stored sweep's time and memory grow with its configs, its cases and its arguments. Needs no GPU."""

import logging
import re
import time
from pathlib import Path

import psutil
import torch

import tunepool
from harness import argument_parser, fresh_environment, print_table, run_child, scratch_folder

# Each axis starts from a sweep of its own, and then that one size is multiplied.
BASE_SIZES = {
    "configs": {"configs": 200, "cases": 1, "mib": 0},
    "cases": {"configs": 100, "cases": 6, "mib": 0},
    "mib": {"configs": 20, "cases": 1, "mib": 32},
}
TINY_SIZES = {"configs": 2, "cases": 2, "mib": 1}
ROLES = ("client", "coordinator", "workers")


def work(config: int, x: torch.Tensor, out: torch.Tensor) -> None:
    torch.add(x, 1, out=out)
    if config > 0:  # config 0 wins clearly, so that the race is as long at every size
        time.sleep(0.001 + x.nbytes / (1 << 30))


def make_arguments(case: int, mib: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two tensors of `mib` MiB together. Their length differs from case to case."""
    length = (mib << 17) + 8 + case
    return torch.ones(length), torch.ones(length)


def time_sweep(configs: int, cases: dict) -> float:
    began = time.perf_counter()
    results = tunepool.sweep(work, range(configs), cases, build=int, key="growth")
    assert all(trial.status == "ok" for result in results.values() for trial in result.trials)
    return time.perf_counter() - began


def roles_of_processes() -> dict[psutil.Process, str]:
    client = psutil.Process()
    roles = {client: "client"}
    for process in client.children(recursive=True):
        roles[process] = "coordinator" if "tunepool.coordinator" in process.cmdline() else "workers"
    assert set(roles.values()) == set(ROLES), "the pool's processes were not recognized"
    return roles


def peak_mib(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def measure(configs: int, cases: int, mib: int) -> dict:
    """Time a sweep and the same call again, and find the most that a process of each role grows. Runs in a child."""
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    with tunepool.Pool(["cpu"]):
        time_sweep(8, {"warm-up": make_arguments(case=-1, mib=0)})
        arguments = {case: make_arguments(case, mib) for case in range(cases)}
        before = {process: peak_mib(process) for process in roles_of_processes()}
        seconds = time_sweep(configs, arguments)
        growth = dict.fromkeys(ROLES, 0.0)
        for process, role in roles_of_processes().items():
            if process in before:
                growth[role] = max(growth[role], peak_mib(process) - before[process])
        return {"seconds": seconds, "seconds_again": time_sweep(configs, arguments), "growth_mib": growth}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(BASE_SIZES), default=list(BASE_SIZES))
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10], help="the multiples of each base size")
    options = parser.parse_args()
    rows = []
    with scratch_folder() as scratch:
        for axis in options.only:
            base = TINY_SIZES if options.tiny else BASE_SIZES[axis]
            for times in options.times:
                sizes = base | {axis: base[axis] * times}
                figures = run_child(measure, fresh_environment(scratch, "triton"), **sizes)
                seconds = [f"{figures[name]:.2f} s" for name in ("seconds", "seconds_again")]
                growth = [f"{figures['growth_mib'][role]:.0f} MiB" for role in ROLES]
                rows.append([sizes["configs"], sizes["cases"], f"{sizes['mib']} MiB", *seconds, *growth])
    print_table(["Configs", "Cases", "Arguments", "Search", "The same call again", *map(str.title, ROLES)], rows)


if __name__ == "__main__":
    main()
