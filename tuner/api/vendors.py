"""Telling NVIDIA's GPUs, which a pool can use, from those that are left to Triton."""

import functools
from typing import Any

from triton.backends import backends
from triton.runtime import Autotuner, driver

from tunepool.api.fallback import refuse_if_strict
from tunepool.log import logger
from tunepool.runtime.host import env
from tunepool.runtime.triton.kernels import is_interpreted


def is_for_another_vendor(tuner: Autotuner) -> bool:
    """Return whether the kernel runs on such a device, and say so the first time."""
    kernel: Any = tuner
    while hasattr(kernel, "fn") and not is_interpreted(kernel):
        kernel = kernel.fn
    backend = None if is_interpreted(kernel) else _active_backend()
    if backend in (None, "cuda"):
        return False
    refuse_if_strict(tuner.base_fn.__name__, f"Triton's backend is {backend}, and a pool needs an NVIDIA GPU")
    _warn_once(backend)
    return True


def _active_backend() -> str | None:
    """Return the name of the one that launches kernels, or None without any GPU."""
    if getattr(driver, "_active", None) is None and env.tritons_chosen_backend() is None:
        # Asking NVIDIA's driver would build it, which the workers do while the kernels compile.
        active = [name for name, backend in backends.items() if backend.driver.is_active()]
        if active in ([], ["nvidia"]):
            return "cuda" if active else None
    return str(driver.active.get_current_target().backend)


@functools.cache
def _warn_once(backend: str) -> None:
    logger.warning("Triton's backend is %s, and a pool needs an NVIDIA GPU: all kernels are left to Triton", backend)
