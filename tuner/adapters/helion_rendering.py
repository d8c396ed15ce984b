"""Generating the code of many configs at once. A bound kernel cannot be pickled, so forks of the caller do it."""

import gc
import os
import pickle
import select
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from tunepool.log import logger

_CONFIGS_PER_FORK = 8  # a fork costs about as much as one or two of them


def render(kernel: Any, config: Any) -> str | Exception:
    try:
        # Comments would bring the kernel's file and line numbers into its identity.
        return str(kernel.to_code(config, output_origin_lines=False))
    except Exception as error:
        return error


def render_all(kernel: Any, configs: Sequence[Any]) -> list[str | Exception]:
    """Whatever a fork does not deliver is rendered here, so only this process's errors count."""
    done = dict(enumerate(render(kernel, config) for config in configs[:1]))  # it warms Helion's caches for all
    cores = kernel.settings.autotune_precompile_jobs or len(os.sched_getaffinity(0))
    shares = min(cores, len(configs) // _CONFIGS_PER_FORK)
    with ExitStack() as forks:
        pipes = []
        try:
            for first in range(2, shares + 1):
                pipes.append(_fork(kernel, dict(list(enumerate(configs))[first::shares]), forks))
        except OSError as error:
            logger.warning("%s: cannot fork, so code is generated in one process: %s", kernel.kernel.name, error)
        done |= {index: render(kernel, configs[index]) for index in range(1, len(configs), max(shares, 1))}
        for pipe in pipes:
            done.update(_received(pipe, kernel.settings.autotune_compile_timeout))
    late = {index: render(kernel, config) for index, config in enumerate(configs) if index not in done}
    if count := sum(isinstance(code, str) for code in late.values()):
        logger.warning("%s: forks failed to generate the code of %d configs, so this did", kernel.kernel.name, count)
    done |= late
    return [done[index] for index in range(len(configs))]


def _fork(kernel: Any, share: dict[int, Any], forks: ExitStack) -> int:
    gpus = [
        torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count()) if torch.cuda.is_initialized()
    ]
    current = torch.cuda.current_device() if gpus else None
    reading, writing = os.pipe()
    forks.callback(os.close, reading)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads: a fork that hangs has a deadline
            child = os.fork()
        if child == 0:
            os.close(reading)
            _work(kernel, share, writing, gpus, current)
    finally:
        os.close(writing)
    forks.callback(os.waitpid, child, 0)
    forks.callback(os.kill, child, signal.SIGKILL)
    return reading


def _work(kernel: Any, share: dict[int, Any], pipe: int, gpus: list[Any], current: int | None) -> NoReturn:
    try:
        gc.disable()  # a collection would copy every page, and might free the parent's GPU memory
        if current is not None:
            _answer_for_cuda(gpus, current)
        rendered = ((index, render(kernel, config)) for index, config in share.items())
        codes = [(index, code) for index, code in rendered if isinstance(code, str)]
        with open(pipe, "wb") as stream:
            pickle.dump(codes, stream)
    finally:
        os._exit(0)


def _answer_for_cuda(gpus: list[Any], current: int) -> None:
    """Helion asks for the GPU's properties, and a fork must not touch the driver."""

    def properties(device: Any = None) -> Any:
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return gpus[current if index is None else index]

    vars(torch.cuda).update(current_device=lambda: current, get_device_properties=properties)


def _received(pipe: int, patience: float) -> Iterator[tuple[int, str]]:
    """Nothing from a fork that has died, or that lags so far behind this process's own share."""
    chunks, poll = [], select.poll()
    poll.register(pipe, select.POLLIN)
    while poll.poll(patience * 1000) and (chunk := os.read(pipe, 1 << 20)):
        chunks.append(chunk)
    try:
        yield from pickle.loads(b"".join(chunks))
    except (EOFError, pickle.UnpicklingError):
        return
