"""This module compares ranges of memory byte for byte. On a GPU, one launch of `differences.ptx` compares many.

A worker compares all inputs and guard bands for each config. With torch's operators that takes two launches and a wait
for each range, which together is longer than a small kernel's samples take.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tunepool.runtime.backends import cuda_driver

PTX = Path(__file__).with_name("differences.ptx")
PAIRS_PER_LAUNCH = 64  # the kernel's parameter has room for this many
_THREADS = 512
_LEAST_BYTES_PER_BLOCK = 2048
_MOST_BLOCKS = 512  # for each pair; these fill a large GPU
_COMPARED_AT_ONCE = 16 << 20  # elements; on a GPU, `torch.equal` allocates a byte for each
# These codes are from cuda.h: out of memory; PTX that is too new for the GPU (two codes) or for the driver; no PTX
# compiler; PTX compiler turned off.
_CANNOT_LOAD = (2, 209, 218, 222, 221, 223)

Pair = tuple[torch.Tensor, torch.Tensor]  # two contiguous tensors of equally many bytes, on one device


def differences(pairs: Sequence[Pair]) -> list[bool]:
    """Return whether each pair differs. Its tensors must be flat, and of the dtype uint8."""
    on_the_gpu = [pair for pair in pairs if pair[0].is_cuda]
    kernel = loaded_kernel() if on_the_gpu else None
    if kernel is None:
        return [_differ_by_torch(*pair) for pair in pairs]
    found = iter(kernel.differences(on_the_gpu))
    return [next(found) if one.is_cuda else _differ_by_torch(one, other) for one, other in pairs]


def _differ_by_torch(one: torch.Tensor, other: torch.Tensor) -> bool:
    places = len(one), one.storage_offset(), other.storage_offset(), one.data_ptr(), other.data_ptr()
    has_whole_words = all(each % 8 == 0 for each in places)
    dtype = torch.int64 if has_whole_words else torch.uint8  # words are quicker to compare
    pieces = [each.view(dtype).split(_COMPARED_AT_ONCE) for each in (one, other)]
    return not all(map(torch.equal, *pieces))


@functools.cache
def loaded_kernel() -> "DifferenceKernel | None":
    """Return the kernel, or None if the driver cannot load it. torch's operators then give the same answers."""
    try:
        return DifferenceKernel()
    except cuda_driver.DriverError as error:
        if error.code not in _CANNOT_LOAD:
            raise
        return None


class DifferenceKernel:
    """A DifferenceKernel is the kernel in the context of a worker's one GPU. Its launches allocate nothing."""

    def __init__(self) -> None:
        # The GPU writes these flags straight into pinned host memory, which spares a copy.
        self._flags = torch.zeros(PAIRS_PER_LAUNCH, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        self._flags_address = ctypes.c_uint64(self._flags.ctypes.data)
        self._pairs = (ctypes.c_uint64 * (3 * PAIRS_PER_LAUNCH))()
        self._parameters = (ctypes.c_void_p * 2)(ctypes.addressof(self._flags_address), ctypes.addressof(self._pairs))

        module = ctypes.c_void_p()
        self._function = ctypes.c_void_p()
        cuda_driver.call("cuModuleLoadData", ctypes.byref(module), PTX.read_bytes())
        cuda_driver.call("cuModuleGetFunction", ctypes.byref(self._function), module, b"flag_differences")

    def differences(self, pairs: Sequence[Pair]) -> list[bool]:
        """Return whether the bytes of each pair differ, after the work that is queued on the current stream.

        This waits for the whole GPU, so it must not be called while a graph is being captured.
        """
        found = []
        for first in range(0, len(pairs), PAIRS_PER_LAUNCH):
            found += self._launch_and_wait(pairs[first : first + PAIRS_PER_LAUNCH])
        return found

    def _launch_and_wait(self, pairs: Sequence[Pair]) -> list[bool]:
        numbers: list[Any] = []
        for one, other in pairs:
            assert one.nbytes == other.nbytes
            numbers += one.data_ptr(), other.data_ptr(), one.nbytes
        self._pairs[: len(numbers)] = numbers
        self._flags.fill(0)

        largest = max(one.nbytes for one, _ in pairs)
        blocks = min(math.ceil(largest / _LEAST_BYTES_PER_BLOCK), _MOST_BLOCKS) or 1
        grid = blocks, len(pairs), 1
        block = _THREADS, 1, 1
        shared_bytes = 0
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(0))  # as Triton does; the public way is slow
        cuda_driver.call("cuLaunchKernel", self._function, *grid, *block, shared_bytes, stream, self._parameters, None)
        cuda_driver.synchronize()
        return [flag != 0 for flag in self._flags[: len(pairs)].tolist()]
