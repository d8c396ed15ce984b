"""A kernel's resources, compared with what NVIDIA's own `cuobjdump` and `cuda_occupancy.h` say of them."""

import itertools
import pickle
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton

from resource_kernels import normalize
from simulated_gpu import H100
from tunepool.protocol.types import Blob, Resources, Target
from tunepool.runtime.backends.cuda_occupancy import LIMITS, occupancy
from tunepool.runtime.triton.compile import compile_binary
from tunepool.runtime.triton.launch import Hooks
from tunepool.runtime.triton.record import Recorder
from tunepool.runtime.triton.resources import resources_of

KIB = 1024
# The shared memory of one multiprocessor, in KiB. The other architectures have 228.
SHARED_MEMORY = {70: 96, 72: 96, 75: 64, 80: 164, 86: 100, 87: 164, 89: 100, 120: 100, 121: 100}
CALCULATOR = r"""
#include <stdio.h>
#include "cuda_occupancy.h"

int main() {
    int arch, most_warps, per_block, reserved, warps, registers, shared;
    while (scanf("%d %d %d %d %d %d %d", &arch, &most_warps, &per_block, &reserved, &warps, &registers, &shared) == 7) {
        cudaOccDeviceProp gpu;
        gpu.computeMajor = arch / 10;
        gpu.computeMinor = arch % 10;
        gpu.maxThreadsPerBlock = 1024;
        gpu.maxThreadsPerMultiprocessor = 32 * most_warps;
        gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
        gpu.warpSize = 32;
        gpu.numSms = 1;
        gpu.sharedMemPerBlock = 49152;
        gpu.sharedMemPerBlockOptin = per_block;
        gpu.reservedSharedMemPerBlock = reserved;
        gpu.sharedMemPerMultiprocessor = per_block + reserved;
        cudaOccFuncAttributes kernel;
        kernel.maxThreadsPerBlock = 1024;
        kernel.numRegs = registers;
        kernel.numBlockBarriers = 1;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        kernel.maxDynamicSharedSizeBytes = per_block;
        cudaOccDeviceState state;
        cudaOccResult result;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, 32 * warps, shared)) return 1;
        printf("%d\n", result.activeBlocksPerMultiprocessor);
    }
}
"""


@pytest.fixture
def artifact_of(monkeypatch):
    """Return a function that compiles a config of `normalize` for a target, in this process."""
    monkeypatch.setattr(triton.runtime.driver, "_active", triton.runtime.driver._active)  # a compile replaces it

    def artifact_of(target, **config):
        x = torch.zeros(16, dtype=torch.float16)
        launch = Recorder(normalize, target).record((x, x), {"grid": (1,), "warmup": False} | config, Hooks())
        return compile_binary(normalize, launch.specialization)

    return artifact_of


@pytest.mark.seam
@pytest.mark.parametrize(
    ("arch", "config", "has_local_memory"),
    [
        (80, {"BLOCK": 4096, "CALL": False, "num_warps": 2, "maxnreg": 32}, True),
        (90, {"BLOCK": 128, "CALL": True, "num_warps": 2}, True),
        (100, {"BLOCK": 1024, "CALL": False, "num_warps": 4}, False),
    ],
)
def test_registers_and_spills_are_those_that_cuobjdump_prints(artifact_of, tmp_path, arch, config, has_local_memory):
    target = replace(H100, arch=arch)
    artifact = artifact_of(target, **config)
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(pickle.loads(artifact.data).files["normalize.cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack_bytes = map(int, re.search(r"Function normalize:\s+REG:(\d+) STACK:(\d+)", usage).groups())

    resources = resources_of(artifact, target)
    assert (resources.registers, resources.spills) == (registers, stack_bytes // 4)
    assert bool(resources.spills) == has_local_memory
    assert resources.occupancy == occupancy(target, config["num_warps"], registers, resources.shared_memory)


@pytest.mark.seam
def test_a_binary_that_is_no_elf_file_has_only_its_shared_memory(artifact_of):
    artifact = artifact_of(H100, BLOCK=128, CALL=True, num_warps=2)
    binary = pickle.loads(artifact.data)
    binary.files["normalize.cubin"] = b"what a compiler hook has made"
    shared_memory = resources_of(artifact, H100).shared_memory
    assert resources_of(Blob(pickle.dumps(binary)), H100) == Resources(shared_memory=shared_memory)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_occupancy_is_that_of_cudas_own_calculator(tmp_path):
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    (tmp_path / "calculator.cpp").write_text(CALCULATOR)
    subprocess.run(["g++", f"-I{headers}", "calculator.cpp", "-o", "calculator"], cwd=tmp_path, check=True)
    knows_thor = "case 11:" in (headers / "cuda_occupancy.h").read_text()  # older ones differ for sm_101 and sm_110
    lines = []
    expected = []
    for arch, warps, registers, shared in itertools.product(
        [arch for arch in LIMITS if knows_thor or arch < 100],
        (1, 2, 4, 8, 12, 16, 32, 64),
        (16, 32, 33, 41, 64, 65, 100, 128, 129, 168, 169, 255),
        (0, 8, 3000, 6145, 16 * KIB, 32 * KIB, 48 * KIB, 49 * KIB + 1, 64 * KIB, 113 * KIB, 227 * KIB),
    ):
        reserved = KIB if arch >= 80 else 0
        target = Target(arch, SHARED_MEMORY.get(arch, 228) * KIB - reserved)
        most_warps, _ = LIMITS[arch]
        lines.append(f"{arch} {most_warps} {target.shared_memory} {reserved} {warps} {registers} {shared}")
        expected.append(round(occupancy(target, warps, registers, shared) * most_warps / warps))
    blocks = subprocess.check_output([tmp_path / "calculator"], input="\n".join(lines), text=True).split()
    assert [line for line, ours, cudas in zip(lines, expected, blocks, strict=True) if ours != int(cudas)] == []


def test_occupancy_is_unknown_on_an_unknown_architecture():
    assert occupancy(H100, warps=8, registers=208, shared_memory=144 * KIB) == 8 / 64
    assert occupancy(replace(H100, arch=990), warps=8, registers=208, shared_memory=144 * KIB) is None
