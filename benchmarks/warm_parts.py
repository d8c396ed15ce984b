"""The part of `versus_triton.py` that splits a warm search's time by the coordinator's timeline."""

import time
from unittest import mock

import tunepool
from searches import prepare_workload, synchronize, wait_for_standby, wait_for_workers
from tunepool.search.search import Search
from tunepool.workloads.kernel import KernelWorkload

BEFORE = "before the first screening"
SCREENING = "screening"
RACE = "the race and the winner's checks"
IDLE = "the device worker is idle"
AFTER = "after the last trial"
PARTS = (BEFORE, SCREENING, RACE, IDLE, AFTER)
# These are the kinds of a timeline's activities in which the device worker launches configs.
PART_OF_ACTIVITY = {"trial": SCREENING, "race": RACE}


def warm_search_parts(name: str, tiny: bool) -> dict:
    """Return the seconds of each part of a process's first search. This runs in a child."""
    workload, inputs = prepare_workload(name, tiny)
    results = []
    run = Search.run

    def run_and_keep(search: Search) -> tunepool.Result:
        results.append(run(search))
        return results[-1]

    with tunepool.Pool():
        wait_for_workers()
        wait_for_standby()
        tuned = tunepool.autotune(workload.configs(), key=[])(workload.fresh_kernel())
        inputs.output.zero_()  # as in the search that is compared with Triton's
        synchronize()
        # An autotuner neither asks for a timeline nor returns its result.
        with mock.patch.object(KernelWorkload, "has_timeline", True), mock.patch.object(Search, "run", run_and_keep):
            began = time.time()  # the timeline's clock
            tuned[inputs.grid](*inputs.args)
            synchronize()
            ended = time.time()
    (result,) = results
    assert result.verified, "the winner was not verified"
    return {"parts": split_timeline(result, began, ended)}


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
