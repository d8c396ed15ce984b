"""The part of `versus_triton.py` that times a warm search's launches and comparisons in a bare loop, as its floor.

The loop has no worker, message, store or guard page, and Triton has read its cache and chosen each binary beforehand.
"""

import functools
import statistics
import time
from contextlib import suppress
from typing import Any

import torch
import triton

from harness import DEVICE, ON_GPU
from searches import Launch, precompile, prepare_workload
from tunepool.coordinator.race import SCREENING, Race, Reading
from tunepool.coordinator.vote import WINNER_CHECKS
from tunepool.runtime.timers import FIRST_KERNEL_HOLD_US, EventTimer, LaunchTimer, WallClockTimer, flush_buffer
from tunepool.runtime.triton.load import reuse_launchers, warm_up
from tunepool.worker.device.guard_bands import GUARD_BYTES
from tunepool.worker.device.search import LONGEST_BURST
from workloads import Inputs

BURSTS = 60  # for comparing their samples with as many single ones


class BareLoop:
    """A BareLoop checks and times launches on one workload's inputs, with as few of torch's operators as will do."""

    def __init__(self, inputs: Inputs) -> None:
        tensors = [value for value in inputs.args if torch.is_tensor(value)]
        bands = torch.zeros(2 * len(tensors) * GUARD_BYTES, dtype=torch.uint8, device=DEVICE)
        self._output = inputs.output
        self._pristine_output = inputs.output.clone()
        self._expected = inputs.reference()
        self._inputs = [(words(each), words(each).clone()) for each in tensors if each is not inputs.output]
        self._bands = bands, bands.clone()
        self._flush = flush_buffer() if ON_GPU else torch.empty(0)

    def check(self, launch: Launch) -> None:
        """Launch on a restored output, and compare the output and the inputs. Only the cost matters here."""
        self._restore()
        launch()
        torch.equal(words(self._output), words(self._expected))
        for pair in self._inputs:
            torch.equal(*pair)

    def timer(self, launch: Launch) -> LaunchTimer:
        return EventTimer(launch, self._flush, FIRST_KERNEL_HOLD_US) if ON_GPU else WallClockTimer(launch)

    def time(self, timer: LaunchTimer, samples: int) -> Reading:
        """Take so many samples in bursts, each on a restored output. Then compare the guard bands."""
        microseconds = []
        while len(microseconds) < samples:
            microseconds += timer.burst(self._restore, min(samples, LONGEST_BURST))
        torch.equal(*self._bands)
        return Reading(tuple(microseconds), DEVICE)

    def medians_by_position(self, timer: LaunchTimer, bursts: int) -> dict[str, float]:
        """Return the median microseconds of single samples, and of those at two positions in a burst."""
        single = [timer.sample(self._restore) for _ in range(bursts * LONGEST_BURST)]
        first, _, third, *_ = zip(*(timer.burst(self._restore, LONGEST_BURST) for _ in range(bursts)), strict=True)
        samples = {"Single samples": single, "A burst's first sample": first, "Its third": third}
        return {position: statistics.median(each) for position, each in samples.items()}

    def _restore(self) -> None:
        self._output.copy_(self._pristine_output)


def words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int64)


def bare_loop_parts(name: str, tiny: bool) -> dict:
    """Return the seconds of each part of the bare loop. This runs in a child that has launched no Triton kernel."""
    workload, inputs = prepare_workload(name, tiny)
    began = time.perf_counter()
    warm_up()
    seconds = {"Triton's imports at a first launch": time.perf_counter() - began}

    kernel = workload.fresh_kernel()
    configs = workload.configs()
    precompile(kernel, inputs, configs)
    binaries = [compiled(kernel, inputs, config) for config in configs]
    loop = BareLoop(inputs)
    loop.check(lambda: loop.time(loop.timer(lambda: None), 1))  # loads torch's kernels
    reuse_launchers()

    launches = {}
    timers = {}
    readings = {}
    seconds["screening"] = 0
    for index, (binary, config) in enumerate(zip(binaries, configs, strict=True)):
        began = time.perf_counter()
        with suppress(triton.OutOfResources):  # not counted, since a search's compile worker refuses such a config
            launches[index] = load(binary, kernel, inputs, config)
            loop.check(launches[index])
            timers[index] = loop.timer(launches[index])
            readings[index] = loop.time(timers[index], SCREENING.samples)
            seconds["screening"] += time.perf_counter() - began

    began = time.perf_counter()
    race = Race()
    step = race.next_round(readings)
    while isinstance(step, list):
        for batch in step:
            for index in batch.jobs:
                for _ in range(batch.sampling.checks):
                    loop.check(launches[index])
                if batch.sampling.samples:
                    readings[index] = loop.time(timers[index], batch.sampling.samples)
        step = race.next_round(readings)
    for _ in range(WINNER_CHECKS.checks):
        loop.check(launches[step])
    seconds["the race and the winner's checks"] = time.perf_counter() - began
    return {"parts": seconds, "winner_us": loop.medians_by_position(timers[step], 1 if tiny else BURSTS)}


def compiled(kernel: triton.JITFunction, inputs: Inputs, config: triton.Config) -> Any:
    """Return the config's binary, which is not loaded yet. Under the interpreter there is none."""
    return kernel.warmup(*inputs.args, grid=inputs.grid, **config.all_kwargs()) if ON_GPU else None


def load(binary: Any, kernel: triton.JITFunction, inputs: Inputs, config: triton.Config) -> Launch:
    """Load a config's binary, and return a launch of it that does without Triton's JIT."""
    if binary is None:
        return functools.partial(kernel[inputs.grid], *inputs.args, **config.all_kwargs())
    x, y, z, *_ = *inputs.grid(config.kwargs), 1, 1
    constants = [config.kwargs[name] for name in kernel.arg_names[len(inputs.args) :]]
    return functools.partial(binary[x, y, z], *inputs.args, *constants)
