"""These functions build results with chosen times, for the tests of the exports."""

import statistics
from dataclasses import replace

from tunepool import Result, Trial
from tunepool.protocol.types import Activity, ActivityKind, Status

START = 1_700_000_000
DEFAULTS = {"name": "matmul", "gpu": "NVIDIA H100 80GB HBM3", "timer": "graph"}


def timed(config, *samples):
    return Trial(config, Status.OK, statistics.median(samples), tuple(map(float, samples)))


def needing(trial, registers, spills, shared_memory, occupancy):
    return replace(trial, registers=registers, spills=spills, shared_memory=shared_memory, occupancy=occupancy)


def failed(config, detail, status=Status.CRASHED):
    return Trial(config, status, detail=detail)


def result(*trials, baseline=None, **fields):
    """Return a result in which the first trial wins. `baseline` is an index into the trials."""
    baseline_trial = None if baseline is None else trials[baseline]
    return Result(trials[0], list(trials), cache_hit=False, baseline=baseline_trial, **DEFAULTS | fields)


def failed_case(error, *trials):
    return Result(None, list(trials), cache_hit=False, error=error, **DEFAULTS)


def activity(kind, place, worker, began, ended, subject="", failure=""):
    """Return an activity whose times are in seconds after START."""
    return Activity(ActivityKind(kind), place, worker, START + began, START + ended, subject, failure)


def triton_result():
    """Return a result whose trials have resources. Its baseline spills, and its last config is too large."""
    return result(
        needing(timed({"BLOCK": 128}, 10), 128, 0, 65536, 0.25),
        needing(timed({"BLOCK": 32}, 20), 32, 0, 8192, 1.0),
        needing(timed({"BLOCK": 256}, 40), 255, 100, 131072, 0.0625),
        needing(failed({"BLOCK": 512}, "too large", Status.TOO_LARGE), None, None, 262144, None),
        baseline=2,
    )


def small_sweep():
    """Return the sweep that tests/data/export_format_1.json holds. Its third case has failed."""
    compiled = activity("compile", "host", "compile-1", 0, 2, "BLOCK 64")
    return {
        16: result(
            timed({"BLOCK": 64, "warps": 4}, 9, 10, 11, 12, 8),
            timed({"BLOCK": 32, "warps": 4}, 25, 24, 26),
            timed({"BLOCK": 64, "warps": 8}, 9.9),
            failed({"BLOCK": 256, "warps": 8}, "illegal access at 0x7f00"),
            baseline=1,
            verified="majority",
            timeline=(
                compiled,
                activity("load", "GPU-0", "device-1", 1, 2),
                activity("trial", "GPU-0", "device-1", 2, 3, "BLOCK 256", "crashed"),
                activity("restart", "GPU-0", "device-1", 3, 4),
                activity("race", "GPU-0", "device-2", 4, 8, "3 configs"),
            ),
        ),
        (32, "causal"): result(
            timed({"BLOCK": 32, "warps": 4}, 20),
            timed({"BLOCK": 64, "warps": 4}, 30),
            failed({"BLOCK": 256, "warps": 4}, "illegal access at 0x7e10"),
            failed({"BLOCK": 512, "warps": 4}, "needs 300000 bytes", Status.TOO_LARGE),
            timeline=(compiled, activity("trial", "GPU-1", "device-3", 8, 10, "BLOCK 32")),
        ),
        "größer": failed_case("the arguments did not fit\nsecond line"),
    }
