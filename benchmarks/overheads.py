"""Measure what tunepool costs: host time for a launch, GPU memory, output checks, faults and start-up. Needs a GPU."""

import functools
import logging
import os
import random
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch
import triton
import triton.language as tl

import tunepool
from faults import LAUNCH_FAULTS
from harness import (
    DEVICE,
    ON_GPU,
    argument_parser,
    describe_machine,
    empty_store_environment,
    print_table,
    require_gpu,
    scratch_folder,
    using_environment,
)
from searches import FaultCosts, Launch, synchronize, time_search, triton_autotune
from workloads import TINY_WORKLOADS, WORKLOADS, Workload

GPU_FAULTS = ("misaligned", "assertion", "past the end", "segfault", "spins")
CPU_FAULTS = ("past the end",)
TIMEOUT_SECONDS = 1 if ON_GPU else 30  # in the interpreter, a sound config can take a second on a busy host


@dataclass(frozen=True)
class Size:
    """A Size says how much each part of this benchmark does."""

    workloads: dict[str, Workload]
    bursts: int
    launches_per_burst: int
    repeats: int  # of each search whose median is taken
    idle_seconds: float
    cache_shape: tuple[int, int, int]  # rows, layers and columns
    small_spaces: tuple[int, ...]  # how many configs each small search has


FULL = Size(
    workloads=WORKLOADS,
    bursts=200,
    launches_per_burst=100,
    repeats=3,
    idle_seconds=10,
    cache_shape=(1536, 128, 16384),
    small_spaces=(2, 4, 8, 16, 32),
)
TINY = Size(
    workloads={name: TINY_WORKLOADS[name] for name in ("gemm_4096", "rms_norm")},
    bursts=2,
    launches_per_burst=2,
    repeats=1,
    idle_seconds=0,
    cache_shape=(16, 2, 2048),
    small_spaces=(2,),
)


def launch_cost(size: Size) -> None:
    """Time tuned launches. The sides take turns in bursts, so the GPU's queue never fills and drift affects both."""
    workload = size.workloads["rms_norm"]
    inputs = workload.make_inputs()
    kernels = {
        side: autotune(workload.configs()[:2], key=["M", "N"])(workload.fresh_kernel())
        for side, autotune in (("Triton", triton_autotune), ("tunepool", tunepool.autotune))
    }
    with tunepool.Pool():
        for kernel in kernels.values():
            kernel[inputs.grid](*inputs.args)
    samples = {side: [] for side in kernels}
    for _ in range(size.bursts):
        for side, kernel in kernels.items():
            synchronize()
            began = time.perf_counter()
            for _ in range(size.launches_per_burst):
                kernel[inputs.grid](*inputs.args)
            samples[side].append((time.perf_counter() - began) / size.launches_per_burst * 1e6)
    theirs = statistics.median(samples["Triton"])
    ours = statistics.median(samples["tunepool"])
    row = ["A tuned launch", f"{theirs:.2f} us", f"{ours:.2f} us", f"{ours / theirs - 1:+.1%}"]
    print_table(["Host time", "Triton", "tunepool", "Change"], [row])


def free_bytes() -> int:
    """Return the device's free memory. It counts every process, so nothing else may be using the device."""
    return torch.cuda.mem_get_info()[0] if ON_GPU else psutil.virtual_memory().available


def least_free_bytes_during(launch: Launch) -> int:
    readings = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(free_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    launch()
    done.set()
    watcher.join()
    return min(readings)


def mib(nbytes: int) -> str:
    return f"{nbytes >> 20:,} MiB"


def memory(size: Size) -> None:
    """Measure the GPU memory that a pool takes during a search, just after it, and once it is idle."""
    workload = size.workloads["gemm_4096"]
    inputs = workload.make_inputs()
    kernel = tunepool.autotune(workload.configs()[:16], key=[])(workload.fresh_kernel())
    before = free_bytes()
    with tunepool.Pool():
        peak = before - least_free_bytes_during(lambda: kernel[inputs.grid](*inputs.args))
        time.sleep(1)
        after = before - free_bytes()
        time.sleep(size.idle_seconds)
        idle = before - free_bytes()
    arguments = sum(each.nbytes for each in inputs.args if isinstance(each, torch.Tensor))
    print_table(
        ["Memory", "Arguments", "Output", "At the peak", "After the search", "Once idle"],
        [["GEMM", *map(mib, (arguments, inputs.output.nbytes, peak, after, idle))]],
    )


@triton.jit
def halve_rows(state, rows, stride, BLOCK: tl.constexpr):
    cells = state + tl.load(rows + tl.program_id(0)) * stride + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(cells, tl.load(cells) / 2)


def large_storage(size: Size) -> None:
    """Measure the GPU memory of a search whose kernel updates three rows of one layer of a large cache."""
    cache = torch.ones(size.cache_shape, device=DEVICE)
    layer = cache[:, 1]
    rows = torch.tensor([3, 9, 5], device=DEVICE)
    columns = cache.shape[-1]
    configs = [triton.Config({"BLOCK": block}) for block in (256, 512, 1024, 2048)]
    kernel = tunepool.autotune(configs, key=[])(halve_rows)
    launch = kernel[lambda meta: (3, columns // meta["BLOCK"])]
    before = free_bytes()
    with tunepool.Pool():
        peak = before - least_free_bytes_during(lambda: launch(layer, rows, layer.stride(0)))
    row = ["A view of a cache", f"{cache.nbytes / 2**30:.1f} GiB", f"{peak / 2**30:.1f} GiB"]
    print_table(["Large storage", "Size", "At the peak"], [row])


def checks(size: Size) -> None:
    """Time warm searches with output checks and without, in turn."""
    rows = []
    with tunepool.Pool():
        for name, workload in size.workloads.items():
            inputs = workload.make_inputs()
            search = functools.partial(time_search, tunepool.autotune, workload, inputs, force=True)
            search(workload.configs(), check=None)  # compiles them
            checked = []
            unchecked = []
            for _ in range(size.repeats):
                checked.append(search(workload.configs(), check=tunepool.Check())["seconds"])
                unchecked.append(search(workload.configs(), check=None)["seconds"])
            rows.append([name, f"{statistics.median(checked):.2f} s", f"{statistics.median(unchecked):.2f} s"])
    print_table(["Warm search", "With checks", "Without"], rows)


def fault_in_hook(fault: str, arguments: dict) -> None:
    LAUNCH_FAULTS[fault].cause(arguments["x"], arguments["y"])


def other_faults(size: Size) -> None:
    """Time what one more config adds to a warm search, if its `pre_hook` faults."""
    workload = size.workloads["rms_norm"]
    inputs = workload.make_inputs()
    sound = workload.configs()[0]
    rows = []
    with tunepool.Pool():
        costs = FaultCosts(workload, inputs, size.repeats, timeout=TIMEOUT_SECONDS)
        for fault in GPU_FAULTS if ON_GPU else CPU_FAULTS:
            faulting = [triton.Config(sound.kwargs, pre_hook=functools.partial(fault_in_hook, fault))]
            costs.seconds_added_by(faulting)  # compiles the hook's kernel
            rows.append([fault, f"{costs.seconds_added_by(faulting):.2f} s", f"{TIMEOUT_SECONDS} s"])
    print_table(["Fault", "Adds", "Timeout"], rows)


def small_searches(size: Size) -> None:
    """Time searches of a few random configs. Each of tunepool's times includes starting a pool."""
    workload = size.workloads["rms_norm"]
    inputs = workload.make_inputs()

    def seconds(autotune: Callable, count: int, cache: str, **options: object) -> float:
        os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["TUNEPOOL_HOME"], f"{cache}-{count}")
        configs = random.Random(0).sample(workload.configs(), count)
        return time_search(autotune, workload, inputs, configs, **options)["seconds"]

    def seconds_with_new_pool(count: int) -> float:
        began = time.perf_counter()
        with tunepool.Pool():
            opening = time.perf_counter() - began
            return opening + seconds(tunepool.autotune, count, "tunepool", force=True)

    rows = []
    for count in size.small_spaces:
        times = []
        for _ in ("cold", "warm"):
            times.append(seconds(triton_autotune, count, "triton"))
            times.append(seconds_with_new_pool(count))
        rows.append([count, *(f"{each:.2f} s" for each in times)])
    print_table(["Configs", "Triton, cold", "tunepool, cold", "Triton, warm", "tunepool, warm"], rows)


PARTS = {part.__name__: part for part in (launch_cost, memory, large_storage, checks, other_faults, small_searches)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    options = parser.parse_args()
    require_gpu(options.tiny)
    print(describe_machine())
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    with scratch_folder() as scratch, using_environment(empty_store_environment(scratch, "triton")):
        for name in options.only:
            PARTS[name](TINY if options.tiny else FULL)


if __name__ == "__main__":
    main()
