"""What a compile worker reads from a binary is what Triton and the CUDA driver say once it is loaded."""

import ctypes

import pytest
import torch

import tunepool
from resource_kernels import ELEMENTS, multiply, normalize
from support import statuses
from tunepool.runtime.backends import cuda_driver

pytestmark = pytest.mark.gpu
CONFIGS = [
    {"BLOCK": 128, "CALL": False, "num_warps": 1},  # the number of blocks limits its occupancy
    {"BLOCK": 1024, "CALL": False, "num_warps": 32},
    {"BLOCK": 128, "CALL": True, "num_warps": 2},
    {"BLOCK": 8192, "CALL": False, "num_warps": 4},
    {"BLOCK": 4096, "CALL": False, "num_warps": 2, "maxnreg": 32},  # it spills
    {"BLOCK": 16384, "CALL": False, "num_warps": 2},  # it spills without a limit on its registers
    {"TILE": 32, "num_warps": 2, "num_stages": 4},
    {"TILE": 64, "num_warps": 4, "num_stages": 2},
    {"TILE": 64, "num_warps": 8, "num_stages": 5},  # over 48 KiB of shared memory
]


def launch(config, x, out):
    if "TILE" in config:
        return multiply[(1,)](x, out, 8, **config)
    return normalize[(1,)](x, out, **config)


def drivers_occupancy(compiled):
    threads = compiled.metadata.num_warps * 32
    blocks = ctypes.c_int()
    cuda_driver.call(
        "cuOccupancyMaxActiveBlocksPerMultiprocessor",
        ctypes.byref(blocks),
        ctypes.c_void_p(compiled.function),
        ctypes.c_int(threads),
        ctypes.c_size_t(compiled.metadata.shared),
    )
    return blocks.value * threads / torch.cuda.get_device_properties(0).max_threads_per_multi_processor


def test_each_trials_resources_are_tritons_and_the_drivers(gpu_pool):
    x = torch.full((ELEMENTS,), 0.01, dtype=torch.float16, device="cuda")
    out = torch.zeros_like(x)
    result = tunepool.tune(launch, CONFIGS, (x, out), check=None, pool=gpu_pool)
    assert statuses(result) == ["ok"] * len(CONFIGS), [trial.detail for trial in result.trials]

    loaded = [launch(config, x, out) for config in CONFIGS]
    expected = [(each.n_regs, each.n_spills, each.metadata.shared, drivers_occupancy(each)) for each in loaded]
    found = [(trial.registers, trial.spills, trial.shared_memory, trial.occupancy) for trial in result.trials]
    assert found == expected, (found, expected)
    assert any(trial.spills for trial in result.trials)
    assert len({trial.occupancy for trial in result.trials}) >= 3
