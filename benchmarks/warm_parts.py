"""Where a warm search's time goes, and what a bare loop takes for its launches. `versus_triton.py` runs this."""

import functools
import json
import logging
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from unittest.mock import patch

import torch
import triton
from measure import precompile, settle, timed, wait_for_workers

import tunepool
from tunepool.api import kernel_search
from tunepool.coordinator.jury import AUDIT
from tunepool.coordinator.race import FINALISTS, SCREENING, SEMIFINAL
from tunepool.protocol.types import Activity, ActivityKind
from tunepool.runtime.timers import flush_buffer
from workloads import WORKLOADS, Inputs, Workload

BEFORE, SCREEN, RACE, IDLE, AFTER = PHASES = (
    "before the first trial",
    "screening",
    "the race and the leader's checks",
    "waiting for orders",
    "after the last trial",
)


def phases(timeline: list[Activity], began: float, ended: float) -> dict[str, float]:
    """The seconds between the two times, by what the one device worker was doing. They add up to the whole."""
    trials = sorted(
        (each for each in timeline if each.kind in (ActivityKind.TRIAL, ActivityKind.RACE)), key=lambda each: each.ended
    )
    seconds, reached = Counter({BEFORE: trials[0].began - began}), trials[0].began
    for each in trials:
        start = max(each.began, reached)  # an order may be sent ahead
        seconds[IDLE] += start - reached
        seconds[SCREEN if each.kind is ActivityKind.TRIAL else RACE] += each.ended - start
        reached = each.ended
    seconds[AFTER] = ended - reached
    return {phase: seconds[phase] for phase in PHASES}


def profile(workload: Workload, inputs: Inputs) -> dict[str, float]:
    """The coordinator's own timeline, which the decorator does not ask for by itself, of a process's first search."""
    tuned = tunepool.autotune(workload.configs(), key=[])(triton.jit(workload.kernel.fn))
    search, began = kernel_search.KernelSearch, []

    def launch():
        began.append(time.time())
        tuned[inputs.grid](*inputs.args)

    with (
        tunepool.Pool(),
        patch.object(kernel_search, "Plan", functools.partial(kernel_search.Plan, traced=True)),
        patch.object(search, "_loaded", autospec=True, side_effect=search._loaded) as loaded,
    ):
        wait_for_workers()
        settle()
        seconds = timed(launch, inputs)
    _, conclusion = loaded.call_args.args
    return phases(conclusion.result.timeline, began[0], began[0] + seconds)


def floor(workload: Workload, inputs: Inputs) -> dict[str, float]:
    """Screening, one round of a race and the leader's checks, as a bare loop in this process.

    It has no worker, store, copy of the inputs, guard band or hold, and Triton has read its cache beforehand.
    """
    kernel, expected, flush = triton.jit(workload.kernel.fn), inputs.reference(), flush_buffer()
    precompile(kernel, inputs, workload.configs())

    def check(launch: Callable[[], object]) -> None:
        launch()
        (inputs.output - expected).abs().max().item()  # only its cost matters here

    def median_ms(launch: Callable[[], object], samples: int) -> float:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(samples)]
        for start, end in pairs:
            flush.zero_()
            start.record()
            launch()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairs)

    launches = [functools.partial(kernel[inputs.grid], *inputs.args, **c.all_kwargs()) for c in workload.configs()]
    check(lambda: median_ms(lambda: None, 1))  # loads torch's kernels
    began, screened = time.perf_counter(), {}
    for launch in launches:
        with suppress(triton.OutOfResources):
            check(launch)
            screened[launch] = median_ms(launch, SCREENING.samples)
    screened_at = time.perf_counter()
    leader = min(sorted(screened, key=screened.get)[:FINALISTS], key=lambda each: median_ms(each, SEMIFINAL.samples))
    for _ in range(AUDIT.checks):
        check(leader)
    return {SCREEN: screened_at - began, RACE: time.perf_counter() - screened_at}


if __name__ == "__main__":
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    torch.manual_seed(0)
    triton.runtime.driver.active.get_current_target()  # a one-time build, as in measure.py
    chosen = WORKLOADS[sys.argv[1]]
    made = chosen.make_inputs()
    print(json.dumps({"profile": profile(chosen, made), "floor": floor(chosen, made)}))
