"""How a stored sweep's time and memory grow with its configs, its cases and its arguments. Needs no GPU."""

import argparse
import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

import tunepool
from bench import fresh_environment

# The sweep that each axis starts from.
USUAL = {
    "configs": {"configs": 200, "cases": 1, "mib": 0},
    "cases": {"configs": 100, "cases": 6, "mib": 0},
    "mib": {"configs": 20, "cases": 1, "mib": 32},
}
ROLES = "client", "coordinator", "workers"


def work(config: int, x: torch.Tensor, out: torch.Tensor) -> None:
    torch.add(x, 1, out=out)
    if config > 0:  # a clear winner, so that the race is as long at every size
        time.sleep(0.001 + x.nbytes / (1 << 30))


def processes() -> dict[psutil.Process, str]:
    client = psutil.Process()
    pool = {
        each: "coordinator" if "tunepool.coordinator" in each.cmdline() else "workers" for each in client.children(True)
    }
    return pool | {client: "client"}


def peak_mib(process: psutil.Process) -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def measure(configs: int, cases: int, mib: int) -> dict[str, float]:
    """The sweep's seconds, those of a second that finds it stored, and the most that a process of each role grows."""

    def arguments(case, mib=mib):
        return tuple(torch.ones((mib << 17) + 8 + case) for _ in range(2))

    def seconds(space, all_cases):
        began = time.perf_counter()
        results = tunepool.sweep(work, space, all_cases, build=int, key="growth")
        assert all(trial.status == "ok" for result in results.values() for trial in result.trials)
        return time.perf_counter() - began

    logging.getLogger("tunepool").setLevel(logging.WARNING)
    with tunepool.Pool(["cpu"]):
        seconds(range(8), {"warm-up": arguments(-1, 0)})
        all_cases = {case: arguments(case) for case in range(cases)}
        before = {process: peak_mib(process) for process in processes()}
        figures = {"seconds": seconds(range(configs), all_cases)}
        growth = Counter()
        for process, role in processes().items():
            growth[role] = max(growth[role], peak_mib(process) - before.get(process, peak_mib(process)))
        return figures | {"stored": seconds(range(configs), all_cases)} | growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(USUAL), default=list(USUAL))
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10], help="the usual size")
    parser.add_argument("--sweep", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sweep:
        print(json.dumps(measure(**options.sweep)))
        return
    print(*(f"{title:>12}" for title in ("configs", "cases", "MiB", "search", "stored", *ROLES)))
    with tempfile.TemporaryDirectory() as scratch:
        for axis in options.only:
            for times in options.times:
                sizes = USUAL[axis] | {axis: USUAL[axis][axis] * times}
                command = [sys.executable, __file__, "--sweep", json.dumps(sizes)]
                got = json.loads(subprocess.check_output(command, env=fresh_environment(Path(scratch), "unused")))
                cells = [*sizes.values(), *(f"{got[each]:.2f} s" for each in ("seconds", "stored"))]
                cells += [f"+{got[role]:.0f} MiB" for role in ROLES]
                print(*(f"{cell:>12}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
