"""The part of `versus_triton.py` that splits a warm search's time, and times the same launches in a bare loop."""

import functools
import statistics
import time
from contextlib import suppress

import torch
import triton

import tunepool
from harness import DEVICE, ON_GPU
from searches import Launch, event_pair, precompile, prepare_workload, synchronize, wait_for_standby, wait_for_workers
from workloads import Inputs, Workload

BEFORE = "before the device's first work"
LOADING = "loading inputs and finding each config's kernel"
SCREENING = "screening"
RACE = "the race and the winner's checks"
IDLE = "the device worker is idle"
AFTER = "after the last trial"
PARTS = (BEFORE, LOADING, SCREENING, RACE, IDLE, AFTER)
# These are the kinds of a timeline's activities that occupy the device worker.
PART_OF_ACTIVITY = {"load": LOADING, "trial": SCREENING, "race": RACE}

# The bare loop takes as many samples and checks as a search does, if its race has one round.
SCREENING_SAMPLES = 3
FINALISTS = 8
FINALIST_SAMPLES = 30
WINNER_CHECKS = 80


def warm_search_parts(name: str, tiny: bool) -> dict:
    """Return the seconds of each part of a warm search, and of the bare loop. This runs in a child."""
    workload, inputs = prepare_workload(name, tiny)
    return {"search": time_search_parts(workload, inputs), "bare_loop": time_bare_loop(workload, inputs)}


def time_search_parts(workload: Workload, inputs: Inputs) -> dict[str, float]:
    """Time a process's first search. It goes through `tunepool.tune`, since an autotuner returns no timeline."""
    kernel = workload.fresh_kernel()
    grid = inputs.grid
    space = [config.all_kwargs() for config in workload.configs()]

    def launch(config: dict, *args: object) -> None:
        kernel[grid](*args, **config)

    with tunepool.Pool():
        wait_for_workers()
        wait_for_standby()
        synchronize()
        began = time.time()  # the timeline's clock
        result = tunepool.tune(launch, space, inputs.args, key="warm parts")
        ended = time.time()
    assert result.verified, "the winner was not verified"
    return split_timeline(result, began, ended)


def split_timeline(result: tunepool.Result, began: float, ended: float) -> dict[str, float]:
    """Split the seconds between two times by what the one device worker was doing. The parts add up to the whole."""
    activities = [each for each in result.timeline if each.kind.value in PART_OF_ACTIVITY]
    activities.sort(key=lambda each: each.ended)
    seconds = dict.fromkeys(PARTS, 0.0)
    counted_until = activities[0].began
    seconds[BEFORE] = counted_until - began
    for activity in activities:
        start = max(activity.began, counted_until)  # work may be sent before the last has ended
        seconds[IDLE] += start - counted_until
        seconds[PART_OF_ACTIVITY[activity.kind.value]] += activity.ended - start
        counted_until = activity.ended
    seconds[AFTER] = ended - counted_until
    return seconds


def time_bare_loop(workload: Workload, inputs: Inputs) -> dict[str, float]:
    """Time screening, one round of a race and the winner's checks, as a loop in this process.

    The loop has no worker, store, copy of the inputs, guard band or hold, and Triton has read its cache beforehand.
    """
    kernel = workload.fresh_kernel()
    configs = workload.configs()
    expected = inputs.reference()
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size if ON_GPU else 0
    flush = torch.empty(2 * l2_bytes // 4, dtype=torch.int32, device=DEVICE)
    precompile(kernel, inputs, configs)

    def check(launch: Launch) -> None:
        launch()
        (inputs.output - expected).abs().max().item()  # only its cost matters here

    def median_ms(launch: Launch, samples: int) -> float:
        pairs = [event_pair() for _ in range(samples)]
        for start, end in pairs:
            flush.zero_()
            start.record()
            launch()
            end.record()
        synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairs)

    launches = [functools.partial(kernel[inputs.grid], *inputs.args, **config.all_kwargs()) for config in configs]
    check(lambda: median_ms(lambda: None, 1))  # loads torch's kernels

    began = time.perf_counter()
    screened = {}
    for launch in launches:
        with suppress(triton.OutOfResources):
            check(launch)
            screened[launch] = median_ms(launch, SCREENING_SAMPLES)
    screened_at = time.perf_counter()

    finalists = sorted(screened, key=screened.get)[:FINALISTS]
    winner = min(finalists, key=lambda launch: median_ms(launch, FINALIST_SAMPLES))
    for _ in range(WINNER_CHECKS):
        check(winner)
    return {SCREENING: screened_at - began, RACE: time.perf_counter() - screened_at}
