"""Time the four warm searches with this checkout of tunepool and with another, taking turns. Needs a GPU."""

import argparse
import itertools
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import triton
from measure import first_call, settle, wait_for_workers

import tunepool
from bench import fresh_environment, machine, require_gpu
from workloads import WORKLOADS

FIRST, LATER = "a process's first search", "a later one"


def search_all(start: int) -> dict[str, float]:
    """Tune every workload in this process, beginning with the one at `start`, and return the seconds of each."""
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    sys.stdin.read()  # it is started early, so that its imports overlap with the last process's start-up
    torch.manual_seed(0)
    triton.runtime.driver.active.get_current_target()  # a one-time build, as in measure.py
    names = list(WORKLOADS)
    inputs = {name: WORKLOADS[name].make_inputs() for name in names[start:] + names[:start]}
    with tunepool.Pool():
        wait_for_workers()
        settle()
        return {
            name: first_call(tunepool.autotune, WORKLOADS[name], made, WORKLOADS[name].configs())["seconds"]
            for name, made in inputs.items()
        }


def install(checkout: Path, folder: Path) -> Path:
    """Lay out a checkout's packages in a folder, as installing it would."""
    shutil.copytree(checkout / "tuner", folder / "tunepool")
    for part in ("protocol", "runtime", "worker"):
        shutil.copytree(checkout / part, folder / "tunepool" / part)
    return folder


def start_process(scratch: Path, packages: Path, start: int) -> subprocess.Popen:
    environment = fresh_environment(scratch, "binaries")
    environment["PYTHONPATH"] = os.pathsep.join([str(packages), *filter(None, [environment.get("PYTHONPATH")])])
    command = [sys.executable, __file__, str(packages), "--start", str(start)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen, side: str) -> dict[str, float]:
    """Let a waiting process search, and return its seconds for each workload, in the order in which they ran."""
    output, _ = process.communicate("")
    if process.returncode:
        sys.exit(f"A search with {side} checkout has failed.")
    print(side, output.strip(), file=sys.stderr, flush=True)
    return json.loads(output)


def compare(other: Path, rounds: int, scratch: Path) -> dict[tuple[str, str, str], list[float]]:
    """Return the times by their kind, side and workload."""
    sides = {"other": install(other, scratch / "other"), "this": install(Path(__file__).parents[1], scratch / "this")}
    for side, packages in sides.items():  # these runs only fill the caches of binaries and bytecode
        finish(start_process(scratch, packages, 0), side)
    turns = list(itertools.product(range(len(WORKLOADS)), sides)) * rounds
    processes = (start_process(scratch, sides[side], start) for start, side in turns)
    times = defaultdict(list)
    waiting = next(processes)
    try:
        for _, side in turns:
            process, waiting = waiting, next(processes, None)
            for position, (name, seconds) in enumerate(finish(process, side).items()):
                times[LATER if position else FIRST, side, name].append(seconds)
    finally:
        if waiting is not None:
            waiting.kill()
    return times


def report(times: dict[tuple[str, str, str], list[float]]) -> None:
    print(machine())
    print(f"{'':28}", *(f"{name:>11}" for name in (*WORKLOADS, "mean")))
    for kind in (FIRST, LATER):
        print(kind)
        means = {}
        for side in ("other", "this"):
            medians = [statistics.median(times[kind, side, name]) for name in WORKLOADS]
            means[side] = [*medians, statistics.geometric_mean(medians)]
            print(f"  {side:26}", *(f"{each:>9.3f} s" for each in means[side]))
        changes = (ours / theirs - 1 for ours, theirs in zip(means["this"], means["other"], strict=True))
        print(f"  {'change':26}", *(f"{each:>+11.1%}" for each in changes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--rounds", type=int, default=3, help="how often each workload is a process's first")
    parser.add_argument("--start", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start is not None:
        print(json.dumps(search_all(options.start)))
        return
    if not (options.other / "tuner").is_dir():
        parser.error(f"{options.other} is not a checkout of tunepool")
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        report(compare(options.other, options.rounds, Path(scratch)))


if __name__ == "__main__":
    main()
