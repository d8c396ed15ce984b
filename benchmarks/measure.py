"""One measurement of one workload, in a process of its own. `versus_triton.py` runs these."""

import json
import logging
import logging.handlers
import random
import statistics
import sys
import time

import torch
import triton

import tunepool
from workloads import WORKLOADS, Inputs, Workload

FAULT_REPEATS = 3


def first_call(decorator, workload: Workload, inputs: Inputs, configs: list[triton.Config], **options) -> dict:
    """Time from the first call of a freshly decorated kernel until its result is there."""
    tuned = decorator(configs, key=[], **options)(triton.jit(workload.kernel.fn))
    inputs.output.zero_()
    torch.cuda.synchronize()
    began = time.perf_counter()
    tuned[inputs.grid](*inputs.args)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    expected = inputs.reference().float()
    error = float((inputs.output.float() - expected).norm() / expected.norm())
    assert error < 1e-2, f"the winner's result is off by {error}"
    return {"seconds": seconds, "pick": workload.configs().index(tuned.best_config)}


def stock(workload: Workload, inputs: Inputs) -> dict:
    return first_call(triton.autotune, workload, inputs, workload.configs())


def pooled(workload: Workload, inputs: Inputs, with_faults: str = "") -> dict:
    began = time.perf_counter()
    with tunepool.Pool():
        # The pool is up once a compile worker and a device worker have each done something.
        tunepool.tune(abs, [0], build=abs)
        start_up = time.perf_counter() - began
        result = first_call(tunepool.autotune, workload, inputs, workload.configs()) | {"start_up": start_up}
        if with_faults:
            result["fault"] = fault_cost(workload, inputs)
    return result


def fault_cost(workload: Workload, inputs: Inputs) -> float:
    """Warm searches with and without one illegal access, in turn: the medians' difference."""
    clean = workload.configs()
    faulty = [*clean, workload.configs(stray=1 << 40)[0]]

    def seconds(configs):
        time.sleep(1.5)  # so that replacing the last standby does not slow the clean search
        return first_call(tunepool.autotune, workload, inputs, configs, force=True)["seconds"]

    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("tunepool").addHandler(log)
    seconds(faulty)  # compiles the faulting config
    pairs = [(seconds(clean), seconds(faulty)) for _ in range(FAULT_REPEATS)]
    assert sum("illegal memory access" in record.getMessage() for record in log.buffer) == FAULT_REPEATS + 1
    without, with_fault = map(statistics.median, zip(*pairs, strict=True))
    return with_fault - without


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
    measure = {"stock": stock, "pooled": pooled, "retime": retime}[measurement]
    print(json.dumps(measure(WORKLOADS[name], WORKLOADS[name].make_inputs(), *extra)))
