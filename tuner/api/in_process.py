"""Timing configs in the process that asked, on its own tensors, where a launch cannot be isolated."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from triton import Config, knobs
from triton.runtime import Autotuner

from tunepool.api.call import FAILED, KernelCall, Timings, own_do_bench, quantiles_ms
from tunepool.client.progress import logger
from tunepool.client.results import Trial, no_valid_config
from tunepool.protocol.jobs import Outcome, Status
from tunepool.protocol.payload.memory import bytes_of
from tunepool.protocol.payload.views import is_plain_tensor
from tunepool.protocol.stopwatch import HeldEvents, WallClock, flush_buffer

_SAMPLES, _SECONDS = 30, 0.1
_KEPT_BYTES = 2 << 30
_SKIPPED_BY_TRITON = Outcome(Status.ERROR, "it did not compile, or is too large; TRITON_PRINT_AUTOTUNING=1 says which")


def time_in_process(
    call: KernelCall, configs: Sequence[Config], known_bad: dict[int, Outcome], tritons_bench: Callable[..., Any]
) -> Timings:
    timings = {}
    with call.arguments_on_show(), _put_back_afterwards(call):
        tuner = with_a_timer(call.tuner)
        for index, config in enumerate(configs):
            skipped = index in known_bad
            timings[config] = (
                list(FAILED) if skipped else tritons_bench(tuner, *call.args, config=config, **call.kwargs)
            )
    if all(timing == list(FAILED) for timing in timings.values()):
        outcomes = [known_bad.get(index, _SKIPPED_BY_TRITON) for index in range(len(configs))]
        trials = [
            Trial(config, each.status, detail=each.detail) for config, each in zip(configs, outcomes, strict=True)
        ]
        raise no_valid_config(call.name, trials, stored=False)
    return timings


@contextmanager
def _put_back_afterwards(call: KernelCall) -> Iterator[None]:
    """An in-place kernel's first call must not depend on where it was tuned. The copies are on the host."""
    memory = [(name, bytes_of(leaf)) for name, leaf in call.leaves() if is_plain_tensor(leaf)]
    kept, room = [], _KEPT_BYTES
    for name, span in sorted(memory, key=lambda pair: len(pair[1])):
        if (room := room - len(span)) >= 0:
            kept.append((span, span.to("cpu", copy=True)))
        elif name not in (*call.tuner.restore_value, *call.tuner.reset_to_zero):
            logger.warning(
                "%s: %s is too large to put back: if it is updated in place, name it in restore_value", call.name, name
            )
    try:
        yield
    finally:
        for span, before in kept:
            if not torch.equal(span.cpu(), before):  # others may be reading an input
                span.copy_(before)


def with_a_timer(tuner: Autotuner) -> Autotuner:
    """Triton's own timer needs a GPU with 256 MB to spare."""
    if own_do_bench(tuner) is not None:
        return tuner
    timed = object.__new__(type(tuner))
    flush = None if knobs.runtime.interpret else flush_buffer(most_bytes=torch.cuda.mem_get_info()[0] // 2)
    vars(timed).update(vars(tuner), do_bench=functools.partial(_do_bench, flush))
    return timed


def _do_bench(flush: torch.Tensor | None, launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    launch()
    stopwatch = WallClock(launch) if flush is None else HeldEvents(launch, flush)
    samples: list[float] = []
    out_of_time = time.monotonic() + _SECONDS
    while len(samples) < _SAMPLES and (not samples or time.monotonic() < out_of_time):
        samples.append(stopwatch.sample(lambda: None))
    return quantiles_ms(tuple(samples))
