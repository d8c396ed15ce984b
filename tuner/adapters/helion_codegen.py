"""Helion's code generation for many configs at once. A bound kernel cannot be pickled, so forks of the caller do it."""

import gc
import os
import pickle
import select
import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from tunepool.log import logger

_LEAST_CONFIGS_PER_PROCESS = 8  # a fork costs about as much as generating one or two
_READ_BYTES = 1 << 20


def generate_code(kernel: Any, config: Any) -> str | Exception:
    """Return the code of one config, or the error with which Helion rejects it."""
    try:
        # Helion's comments would bring the kernel's file and line numbers into its identity.
        return str(kernel.to_code(config, output_origin_lines=False))
    except Exception as error:
        return error


def generate_all(kernel: Any, configs: Sequence[Any]) -> list[str | Exception]:
    """Return each config's code or error, with forks doing a share of the work.

    Whatever a fork does not deliver is generated here, so only this process's errors count.
    """
    if not configs:
        return []
    name = kernel.kernel.name
    cores = kernel.settings.autotune_precompile_jobs or len(os.sched_getaffinity(0))
    processes = max(1, min(cores, len(configs) // _LEAST_CONFIGS_PER_PROCESS))
    codes = {0: generate_code(kernel, configs[0])}  # this warms Helion's caches, which the forks inherit
    own_share, *other_shares = (range(1 + process, len(configs), processes) for process in range(processes))
    with ExitStack() as cleanup:
        pipes = []
        try:
            for share in other_shares:
                pipes.append(_start_fork(kernel, {index: configs[index] for index in share}, cleanup))
        except OSError as error:
            logger.warning("%s: cannot fork, so code is generated in one process: %s", name, error)
        for index in own_share:
            codes[index] = generate_code(kernel, configs[index])
        for pipe in pipes:
            codes.update(_receive(pipe, kernel.settings.autotune_compile_timeout))
    missing = [index for index in range(len(configs)) if index not in codes]
    for index in missing:
        codes[index] = generate_code(kernel, configs[index])
    lost = sum(isinstance(codes[index], str) for index in missing)
    if lost:
        logger.warning("%s: forks failed to generate the code of %d configs, so this did", name, lost)
    return [codes[index] for index in range(len(configs))]


def _start_fork(kernel: Any, configs: dict[int, Any], cleanup: ExitStack) -> int:
    """Start a fork that generates the code of these configs, and return the pipe on which it answers."""
    gpus = []
    if torch.cuda.is_initialized():
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    current_gpu = torch.cuda.current_device() if gpus else None
    read_end, write_end = os.pipe()
    cleanup.callback(os.close, read_end)
    try:
        with warnings.catch_warnings():
            # Python warns that a fork of a process with threads may hang. `_receive` has a deadline for that.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            os.close(read_end)
            _run_fork(kernel, configs, write_end, gpus, current_gpu)
    finally:
        os.close(write_end)
    # The stack calls these in reverse order.
    cleanup.callback(os.waitpid, pid, 0)
    cleanup.callback(os.kill, pid, signal.SIGKILL)
    return read_end


def _run_fork(kernel: Any, configs: dict[int, Any], pipe: int, gpus: list[Any], current_gpu: int | None) -> NoReturn:
    """Write the code of the configs that have any to the pipe, and exit."""
    try:
        gc.disable()  # a collection would copy every page, and might free the parent's GPU memory
        if current_gpu is not None:
            _replace_gpu_queries(gpus, current_gpu)
        codes = {}
        for index, config in configs.items():
            code = generate_code(kernel, config)
            if isinstance(code, str):
                codes[index] = code
        with open(pipe, "wb") as stream:
            pickle.dump(codes, stream)
    finally:
        os._exit(0)


def _replace_gpu_queries(gpus: list[Any], current_gpu: int) -> None:
    """Answer Helion's questions about the GPU from what the parent has read, since a fork must not use the driver."""

    def get_device_properties(device: Any = None) -> Any:
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return gpus[current_gpu if index is None else index]

    vars(torch.cuda).update(current_device=lambda: current_gpu, get_device_properties=get_device_properties)


def _receive(pipe: int, timeout_seconds: float) -> dict[int, str]:
    """Return a fork's code by the configs' indices. It is empty if the fork has died, or stays silent for too long."""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    chunks = []
    while poll.poll(timeout_seconds * 1000):
        chunk = os.read(pipe, _READ_BYTES)
        if not chunk:
            break
        chunks.append(chunk)
    try:
        codes: dict[int, str] = pickle.loads(b"".join(chunks))
    except (EOFError, pickle.UnpicklingError):
        return {}
    return codes
