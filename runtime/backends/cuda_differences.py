"""This module compares many ranges of a GPU's memory in one launch of `differences.ptx`.

A worker compares all inputs and guard bands for each config. With torch's operators that takes several launches and a
wait for each range, which is longer than a small kernel's samples take.
"""

import ctypes
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.backends.base import Pair

PTX = Path(__file__).with_name("differences.ptx")
PAIRS_PER_LAUNCH = 64  # the kernel's parameter has room for this many
_THREADS = 512
_LEAST_BYTES_PER_BLOCK = 2048
_MOST_BLOCKS = 512  # for each pair; these fill a large GPU


class DifferenceKernel:
    """A DifferenceKernel is the kernel as the current context has loaded it. It allocates nothing on the GPU."""

    def __init__(self) -> None:
        self._flags = torch.zeros(PAIRS_PER_LAUNCH, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        self._flags_address = ctypes.c_uint64(self._flags.ctypes.data)
        self._pairs = (ctypes.c_uint64 * (3 * PAIRS_PER_LAUNCH))()
        self._parameters = (ctypes.c_void_p * 2)(ctypes.addressof(self._flags_address), ctypes.addressof(self._pairs))

        module = ctypes.c_void_p()
        self._function = ctypes.c_void_p()
        cuda_driver.call("cuModuleLoadData", ctypes.byref(module), PTX.read_bytes())
        cuda_driver.call("cuModuleGetFunction", ctypes.byref(self._function), module, b"flag_differences")

    def differences(self, pairs: Sequence[Pair]) -> list[bool]:
        """Return whether the bytes of each pair differ, once the current stream has finished."""
        found = []
        for first in range(0, len(pairs), PAIRS_PER_LAUNCH):
            found += self._launch_and_wait(pairs[first : first + PAIRS_PER_LAUNCH])
        return found

    def _launch_and_wait(self, pairs: Sequence[Pair]) -> list[bool]:
        numbers: list[Any] = []
        for one, other in pairs:
            numbers += one.data_ptr(), other.data_ptr(), one.nbytes
        self._pairs[: len(numbers)] = numbers
        self._flags.fill(0)

        largest = max(one.nbytes for one, _ in pairs)
        blocks = min(math.ceil(largest / _LEAST_BYTES_PER_BLOCK), _MOST_BLOCKS) or 1
        grid = blocks, len(pairs), 1
        block = _THREADS, 1, 1
        stream = ctypes.c_void_p(torch.cuda.current_stream(0).cuda_stream)
        cuda_driver.call("cuLaunchKernel", self._function, *grid, *block, 0, stream, self._parameters, None)
        cuda_driver.synchronize()
        return [flag != 0 for flag in self._flags[: len(pairs)].tolist()]
