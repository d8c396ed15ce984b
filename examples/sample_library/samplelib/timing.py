"""The timer that the autotuners use."""

import timeit

import triton


def wall_clock(launch, quantiles):
    """Return the shortest of three launches in milliseconds, once for each quantile."""
    return [1000 * min(timeit.repeat(launch, number=1, repeat=3))] * len(quantiles)


# Triton's own timer, which None selects, needs a GPU.
DO_BENCH = wall_clock if triton.knobs.runtime.interpret else None
