"""What tunepool costs: host time for a launch, GPU memory, output checks, faults and start-up. Needs a GPU."""

import argparse
import functools
import logging
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from measure import first_call, seconds_added

import tunepool
from bench import machine, require_gpu
from soak_faults import AT_LAUNCH
from workloads import WORKLOADS

ROUNDS, LAUNCHES = 200, 100
SIZES = 2, 4, 8, 16, 32
OTHER_FAULTS, TIMEOUT = ("misaligned", "assertion", "past the end", "segfault", "spins"), 1


def launch_cost() -> None:
    """The sides take turns in short bursts, so that the GPU's queue never fills and drift affects both."""
    workload = WORKLOADS["rms_norm"]
    inputs = workload.make_inputs()
    sides = {
        name: decorator(workload.configs()[:2], key=["M", "N"])(triton.jit(workload.kernel.fn))
        for name, decorator in (("Triton", triton.autotune), ("tunepool", tunepool.autotune))
    }
    with tunepool.Pool():
        for kernel in sides.values():
            kernel[inputs.grid](*inputs.args)
    samples = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, kernel in sides.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(LAUNCHES):
                kernel[inputs.grid](*inputs.args)
            samples[name].append((time.perf_counter() - began) / LAUNCHES * 1e6)
    theirs, ours = map(statistics.median, samples.values())
    print(f"host time of a tuned launch: Triton {theirs:.2f} us, tunepool {ours:.2f} us ({ours / theirs - 1:+.1%})")


def _free_bytes() -> int:
    """Return the driver's count, so nothing else may be using the GPU."""
    return torch.cuda.mem_get_info()[0]


def _least_free_during(launch: Callable[[], object]) -> int:
    def watch():
        while not done.wait(0.005):
            seen.append(_free_bytes())

    seen, done = [], threading.Event()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    launch()
    done.set()
    watcher.join()
    return min(seen)


def memory() -> None:
    workload = WORKLOADS["gemm_4096"]
    inputs = workload.make_inputs()
    kernel = tunepool.autotune(workload.configs()[:16], key=[])(triton.jit(workload.kernel.fn))
    before = _free_bytes()
    with tunepool.Pool():
        peak = (before - _least_free_during(lambda: kernel[inputs.grid](*inputs.args))) >> 20
        time.sleep(1)
        waiting = (before - _free_bytes()) >> 20
        time.sleep(10)
        idle = (before - _free_bytes()) >> 20
    arguments = sum(each.nbytes for each in inputs.args if isinstance(each, torch.Tensor)) >> 20
    print(f"GPU memory for {arguments} MiB of arguments, {inputs.output.nbytes >> 20} of them output:", end=" ")
    print(f"{peak} MiB at the peak, {waiting} MiB after the search, {idle} MiB once idle")


def _halve_rows(state, rows, stride, BLOCK: tl.constexpr):
    cells = state + tl.load(rows + tl.program_id(0)) * stride + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(cells, tl.load(cells) / 2)


def large_storage() -> None:
    """Measure a search whose kernel updates three rows of one layer of a cache."""
    cache = torch.ones(1536, 128, 16384, device="cuda")
    state, rows = cache[:, 1], torch.tensor([3, 9, 5], device="cuda")
    configs = [triton.Config({"BLOCK": block}) for block in (256, 512, 1024, 2048)]
    launch = tunepool.autotune(configs, key=[])(triton.jit(_halve_rows))[lambda meta: (3, 16384 // meta["BLOCK"])]
    before = _free_bytes()
    with tunepool.Pool():
        peak = before - _least_free_during(lambda: launch(state, rows, state.stride(0)))
    print(f"GPU memory for a view of a cache of {cache.nbytes >> 30} GiB: {peak / 2**30:.1f} GiB at the peak")


def checks() -> None:
    """Warm searches with and without output checks, in turn: the medians of three."""
    with tunepool.Pool():
        for name, workload in WORKLOADS.items():
            inputs = workload.make_inputs()
            times = [
                first_call(tunepool.autotune, workload, inputs, workload.configs(), check=check, force=True)["seconds"]
                for check in (None, *(tunepool.Check(), None) * 3)  # the first one compiles
            ]
            checked, unchecked = statistics.median(times[1::2]), statistics.median(times[2::2])
            print(f"{name}, warm: {checked:.2f} s with checks, {unchecked:.2f} s without", flush=True)


def _strike(fault: str, arguments: dict) -> None:
    AT_LAUNCH[fault][1](arguments["x"], arguments["y"])


def other_faults() -> None:
    """Each is in the hook of one more config. Its first search compiles the hook's kernel, and its second counts."""
    workload = WORKLOADS["rms_norm"]
    inputs, sound = workload.make_inputs(), workload.configs()[0]
    hooks = (functools.partial(_strike, fault) for fault in OTHER_FAULTS for _ in range(2))
    faulty = [[triton.Config(sound.kwargs, pre_hook=hook)] for hook in hooks]
    with tunepool.Pool():
        _, *added = seconds_added(workload, inputs, *faulty, timeout=TIMEOUT)
    for fault, seconds in zip(OTHER_FAULTS, added[1::2], strict=True):
        print(f"{fault}: adds {seconds:.2f} s", f"with a timeout of {TIMEOUT} s" * (fault == "spins"))


def small_searches() -> None:
    workload = WORKLOADS["rms_norm"]
    inputs = workload.make_inputs()

    def seconds(decorator, size, cache):
        os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["TUNEPOOL_HOME"], f"{cache}-{size}")
        configs = random.Random(0).sample(workload.configs(), size)
        options = {"force": True} if decorator is tunepool.autotune else {}
        return first_call(decorator, workload, inputs, configs, **options)["seconds"]

    def with_start_up(size):
        began = time.perf_counter()
        with tunepool.Pool():
            return time.perf_counter() - began + seconds(tunepool.autotune, size, "pooled")

    print("configs  Triton cold  tunepool cold  Triton warm  tunepool warm   (with the pool's start-up)")
    for size in SIZES:
        row = [
            side for _ in ("cold", "warm") for side in (seconds(triton.autotune, size, "stock"), with_start_up(size))
        ]
        print(f"{size:7}", *(f"{each:11.2f} s" for each in row), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (launch_cost, memory, large_storage, checks, other_faults, small_searches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    chosen = parser.parse_args().only
    require_gpu()
    print(machine())
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TUNEPOOL_HOME=scratch, TRITON_CACHE_DIR=os.path.join(scratch, "cache"))
        for name in chosen:
            parts[name]()


if __name__ == "__main__":
    main()
