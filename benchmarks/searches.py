"""Functions that time searches and launches of the four workloads, for the benchmarks that tune them.

`versus_checkout.py` runs this file against other checkouts, so it must use nothing but tunepool's public names.
"""

import logging
import logging.handlers
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

import tunepool
from harness import ON_GPU, count_cores
from workloads import Inputs, Workload, get_workload

Launch = Callable[[], object]


def prepare_process() -> None:
    """Quiet tunepool's log, seed torch, and do the one-time work that is charged to neither side."""
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    torch.manual_seed(0)
    if ON_GPU:
        triton.runtime.driver.active.get_current_target()  # builds Triton's driver module


def prepare_workload(name: str, tiny: bool) -> tuple[Workload, Inputs]:
    """Prepare a process that measures one workload, and return that workload with its inputs."""
    prepare_process()
    workload = get_workload(name, tiny)
    return workload, workload.make_inputs()


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


class HostEvent:
    """A HostEvent stands in for a CUDA event in Triton's interpreter, and reads the wall clock."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end.seconds - self.seconds)


def event_pair() -> tuple[Any, Any]:
    """Return the start event and the end event of one sample."""
    if ON_GPU:
        return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    return HostEvent(), HostEvent()


def triton_autotune(configs: list[triton.Config], key: list[str]) -> Callable:
    """Return `triton.autotune`'s decorator. In the interpreter it gets a timer, since its own needs a GPU."""
    if ON_GPU:
        return triton.autotune(configs, key=key)
    return triton.autotune(configs, key=key, do_bench=_bench_once)


def _bench_once(launch: Launch, quantiles: Sequence[float]) -> list[float]:
    began = time.perf_counter()
    launch()
    return [1000 * (time.perf_counter() - began)] * len(quantiles)


def time_checked_launch(launch: Launch, inputs: Inputs) -> float:
    """Return the seconds until the launch's output is there. The output is then checked against torch's."""
    inputs.output.zero_()
    synchronize()
    began = time.perf_counter()
    launch()
    synchronize()
    seconds = time.perf_counter() - began
    expected = inputs.reference().float()
    error = float((inputs.output.float() - expected).norm() / expected.norm())
    assert error < 1e-2, f"the winner's result is off by {error}"
    return seconds


def time_search(
    autotune: Callable, workload: Workload, inputs: Inputs, configs: list[triton.Config], **options: object
) -> dict[str, float]:
    """Time the first call of an autotuned kernel. Return its seconds, and the winner's index in the whole space."""
    tuned = autotune(configs, key=[], **options)(workload.fresh_kernel())
    seconds = time_checked_launch(lambda: tuned[inputs.grid](*inputs.args), inputs)
    return {"seconds": seconds, "winner": workload.configs().index(tuned.best_config)}


def precompile(kernel: triton.JITFunction, inputs: Inputs, configs: list[triton.Config]) -> None:
    """Compile the configs in this process, with a thread for each core."""
    with ThreadPoolExecutor(count_cores()) as threads, triton.AsyncCompileMode(threads):
        for config in configs:
            kernel.warmup(*inputs.args, grid=inputs.grid, **config.all_kwargs())


def wait_for_workers() -> None:
    """Return once a compile worker and a device worker of the default pool have each done something."""
    tunepool.tune(abs, [0], build=abs)


def wait_for_standby() -> None:
    """Give the standby worker time to start, which would otherwise slow the next search."""
    time.sleep(0.8)


class FaultCosts:
    """FaultCosts measures what faulting configs add to a warm search on the default pool."""

    def __init__(self, workload: Workload, inputs: Inputs, repeats: int, **options: object) -> None:
        self._workload = workload
        self._inputs = inputs
        self._options = options
        self._warnings = logging.handlers.BufferingHandler(capacity=1000)
        logging.getLogger("tunepool").addHandler(self._warnings)
        wait_for_standby()
        self.seconds_without_faults = statistics.median(self._time_search([]) for _ in range(repeats))

    def seconds_added_by(self, faulting: list[triton.Config]) -> float:
        return self._time_search(faulting) - self.seconds_without_faults

    def _time_search(self, faulting: list[triton.Config]) -> float:
        if self._warnings.buffer:  # the last search has had a worker replaced
            wait_for_standby()
        self._warnings.flush()
        configs = [*self._workload.configs(), *faulting]
        search = time_search(tunepool.autotune, self._workload, self._inputs, configs, force=True, **self._options)
        assert bool(self._warnings.buffer) == bool(faulting), "a fault went unnoticed, or a sound config has failed"
        return search["seconds"]
