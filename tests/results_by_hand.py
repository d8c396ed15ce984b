"""Results with chosen times, for the exports."""

import statistics

from tunepool import Result, Trial
from tunepool.protocol.types import Activity, ActivityKind, Status

START = 1_700_000_000


def timed(config, *samples):
    return Trial(config, Status.OK, statistics.median(samples), tuple(map(float, samples)))


def failed(config, detail, status=Status.CRASHED):
    return Trial(config, status, detail=detail)


def result(*trials, baseline=None, **fields):
    """The first trial wins."""
    fields = {"name": "matmul", "gpu": "NVIDIA H100 80GB HBM3", "timer": "graph"} | fields
    return Result(trials[0], list(trials), False, baseline=None if baseline is None else trials[baseline], **fields)


def failed_case(error, *trials):
    return Result(None, list(trials), False, error=error, name="matmul", gpu="NVIDIA H100 80GB HBM3", timer="graph")


def did(doing, place, worker, began, ended, subject="", failure=""):
    return Activity(ActivityKind(doing), place, worker, START + began, START + ended, subject, failure)


def small_sweep():
    compiled = did("compile", "host", "compile-1", 0, 2, "BLOCK 64")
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
                did("load", "GPU-0", "device-1", 1, 2),
                did("trial", "GPU-0", "device-1", 2, 3, "BLOCK 256", "crashed"),
                did("restart", "GPU-0", "device-1", 3, 4),
                did("race", "GPU-0", "device-2", 4, 8, "3 configs"),
            ),
        ),
        (32, "causal"): result(
            timed({"BLOCK": 32, "warps": 4}, 20),
            timed({"BLOCK": 64, "warps": 4}, 30),
            failed({"BLOCK": 256, "warps": 4}, "illegal access at 0x7e10"),
            failed({"BLOCK": 512, "warps": 4}, "needs 300000 bytes", Status.TOO_LARGE),
            timeline=(compiled, did("trial", "GPU-1", "device-3", 8, 10, "BLOCK 32")),
        ),
        "größer": failed_case("the arguments did not fit\nsecond line"),
    }
