"""One measurement of one workload, in a process of its own. `versus_triton.py` runs these."""

import json
import logging
import logging.handlers
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import triton

import tunepool
from workloads import WORKLOADS, Inputs, Workload

FAULT_REPEATS, FAULTS_IN_A_ROW = 3, 10


def timed(launch: Callable[[], object], inputs: Inputs) -> float:
    """The seconds until its result is there, which is then checked."""
    inputs.output.zero_()
    torch.cuda.synchronize()
    began = time.perf_counter()
    launch()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    expected = inputs.reference().float()
    error = float((inputs.output.float() - expected).norm() / expected.norm())
    assert error < 1e-2, f"the winner's result is off by {error}"
    return seconds


def first_call(decorator, workload: Workload, inputs: Inputs, configs: list[triton.Config], **options) -> dict:
    tuned = decorator(configs, key=[], **options)(triton.jit(workload.kernel.fn))
    seconds = timed(lambda: tuned[inputs.grid](*inputs.args), inputs)
    return {"seconds": seconds, "pick": workload.configs().index(tuned.best_config)}


def precompile(kernel: triton.JITFunction, inputs: Inputs, configs: list[triton.Config]) -> None:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads, triton.AsyncCompileMode(threads):
        for config in configs:
            kernel.warmup(*inputs.args, grid=inputs.grid, **config.all_kwargs())


def configs_of(workload: Workload, variant: str) -> list[triton.Config]:
    return random.Random(0).sample(workload.configs(), 2) if variant == "pair" else workload.configs()


def stock(workload: Workload, inputs: Inputs, variant: str = "") -> dict:
    return first_call(triton.autotune, workload, inputs, configs_of(workload, variant))


def threaded(workload: Workload, inputs: Inputs) -> dict:
    tuned = triton.autotune(configs := workload.configs(), key=[])(triton.jit(workload.kernel.fn))

    def launch():
        precompile(tuned.fn, inputs, configs)
        tuned[inputs.grid](*inputs.args)

    return {"seconds": timed(launch, inputs), "pick": configs.index(tuned.best_config)}


def script(workload: Workload, inputs: Inputs) -> dict:
    return first_call(tunepool.autotune, workload, inputs, workload.configs())


def stored(workload: Workload, inputs: Inputs) -> dict:
    """Loading tunepool's modules, and decorating, are part of the time."""
    kernel, configs = triton.jit(workload.kernel.fn), workload.configs()
    seconds = timed(lambda: tunepool.autotune(configs, key=[])(kernel)[inputs.grid](*inputs.args), inputs)
    assert not psutil.Process().children(), "a pool has started"
    return {"seconds": seconds}


def plain(workload: Workload, inputs: Inputs, pick: str) -> dict:
    kernel, values = triton.jit(workload.kernel.fn), workload.configs()[int(pick)].all_kwargs()
    return {"seconds": timed(lambda: kernel[inputs.grid](*inputs.args, **values), inputs)}


def pooled(workload: Workload, inputs: Inputs, variant: str = "") -> dict:
    began = time.perf_counter()
    with tunepool.Pool():
        wait_for_workers()
        start_up = time.perf_counter() - began
        settle()
        result = first_call(tunepool.autotune, workload, inputs, configs_of(workload, variant)) | {"start_up": start_up}
        if variant == "faults":
            faulty = workload.configs(stray=1 << 40)[:FAULTS_IN_A_ROW]
            precompile(triton.jit(workload.kernel.fn), inputs, faulty)
            one, ten = [faulty[:1]] * FAULT_REPEATS, [faulty]
            clean, *added = seconds_added(workload, inputs, *one, *ten)
            result |= {"again": clean, "fault": statistics.median(added[:-1]), "in a row": added[-1] / len(faulty)}
    return result


def wait_for_workers() -> None:
    """The pool is up once a compile worker and a device worker have each done something."""
    tunepool.tune(abs, [0], build=abs)


def settle() -> None:
    time.sleep(0.8)  # a standby that is still starting would slow the next search


def seconds_added(workload: Workload, inputs: Inputs, *faulty: list, **options) -> list[float]:
    """The median of three warm searches, and then what each list of faulting configs adds to it."""

    def seconds(extra):
        if log.buffer:  # a worker has been replaced
            settle()
        log.flush()
        configs = [*workload.configs(), *extra]
        taken = first_call(tunepool.autotune, workload, inputs, configs, force=True, **options)["seconds"]
        assert bool(log.buffer) == bool(extra), "a fault went unnoticed, or a sound config has failed"
        return taken

    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("tunepool").addHandler(log)
    settle()
    clean = statistics.median(seconds([]) for _ in range(3))
    return [clean, *(seconds(extra) - clean for extra in faulty)]


def retime(workload: Workload, inputs: Inputs, *picks: str) -> dict:
    """The judge, which shares no code with tunepool: 15 samples of all, then 1,000 of the picks and the close."""
    launches = {}
    for index, config in enumerate(workload.configs()):

        def launch(values=config.all_kwargs()):  # noqa: B008
            workload.kernel[inputs.grid](*inputs.args, **values)

        try:
            launch()
        except triton.OutOfResources:
            continue
        launches[index] = launch
    rough = interleaved_medians(launches, 15)
    close = {i: launches[i] for i in launches if rough[i] < 1.15 * min(rough.values()) or str(i) in picks}
    return {str(index): median for index, median in interleaved_medians(close, 1000).items()}


def interleaved_medians(launches: dict, rounds: int) -> dict[int, float]:
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda").view(torch.int32)
    events = {index: [torch.cuda.Event(enable_timing=True) for _ in range(2)] for index in launches}
    samples = {index: [] for index in launches}
    shuffler = random.Random(1)
    for _ in range(rounds):
        for index in shuffler.sample(list(launches), len(launches)):
            torch.cuda._sleep(300_000)  # keeps the host ahead of the GPU
            flush.zero_()
            events[index][0].record()
            launches[index]()
            events[index][1].record()
        torch.cuda.synchronize()
        for index, (start, end) in events.items():
            samples[index].append(start.elapsed_time(end) * 1000)
    return {index: statistics.median(taken) for index, taken in samples.items()}


if __name__ == "__main__":
    measurement, name, *extra = sys.argv[1:]
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    torch.manual_seed(0)
    triton.runtime.driver.active.get_current_target()  # a one-time build, which is charged to neither side
    measure = {each.__name__: each for each in (stock, threaded, script, stored, plain, pooled, retime)}[measurement]
    print(json.dumps(measure(WORKLOADS[name], WORKLOADS[name].make_inputs(), *extra)))
