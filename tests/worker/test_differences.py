"""The kernel that compares a worker's memory finds every changed byte, and reads none outside its ranges."""

import math
import random
import re
import subprocess

import pytest
import torch
import triton

from support import run_script
from tunepool.worker.device import differences
from tunepool.worker.device.checks.comparison import identical
from tunepool.worker.device.differences import PAIRS_PER_LAUNCH, PTX, DifferenceKernel

SIZES = [0, 1, 15, 16, 17, 2047, 64 << 10, (4 << 20) + 5, (20 << 20) + 16]


@pytest.mark.parametrize("gpu", ["sm_75", "sm_80", "sm_90"])
def test_it_assembles(tmp_path, gpu):
    subprocess.run([triton.knobs.nvidia.ptxas.path, f"-arch={gpu}", PTX, "-o", tmp_path / "cubin"], check=True)
    assert b"flag_differences" in (tmp_path / "cubin").read_bytes()


def test_its_parameter_has_the_size_that_is_passed():
    assert int(re.search(r"pairs\[(\d+)\]", PTX.read_text())[1]) == PAIRS_PER_LAUNCH * 3 * 8


@pytest.fixture(scope="module")
def kernel():
    torch.zeros(1, device="cuda")  # makes the context
    return DifferenceKernel()


def equal_pair(rng, size):
    """Return equal ranges at any alignment, between bytes that differ."""
    values = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    pair = []
    for filler in (1, 2):
        start = rng.choice([16, 16, 16, 17, 24])
        memory = torch.full((size + 64,), filler, dtype=torch.uint8, device="cuda")
        pair.append(memory[start : start + size].copy_(values))
    return tuple(pair)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("count", [1, 7, 2 * PAIRS_PER_LAUNCH + 1])
def test_exactly_the_pairs_with_a_changed_bit_differ(kernel, count, seed):
    rng = random.Random(seed)
    sizes = SIZES if count < PAIRS_PER_LAUNCH else SIZES[:-1]
    pairs = [equal_pair(rng, rng.choice(sizes)) for _ in range(count)]
    for _ in range(10):
        changed = [len(one) > 0 and rng.random() < 0.5 for one, _ in pairs]
        flips = []
        for pair, is_changed in zip(pairs, changed, strict=True):
            if is_changed:
                memory = rng.choice(pair)
                flips.append((memory[rng.choice([0, -1, rng.randrange(len(memory))])], 1 << rng.randrange(8)))
        for byte, bit in flips:
            byte ^= bit
        assert kernel.differences(pairs) == changed
        for byte, bit in flips:
            byte ^= bit
    assert not any(kernel.differences(pairs))


@pytest.mark.gpu
@pytest.mark.parametrize("misalignment", [0, 1])
def test_every_position_is_compared(kernel, monkeypatch, misalignment):
    # Each thread then takes several turns through its loop.
    monkeypatch.setattr(differences, "_THREADS", 3)
    monkeypatch.setattr(differences, "_LEAST_BYTES_PER_BLOCK", 200)
    size = 397
    changed = torch.eye(size, 416, dtype=torch.uint8, device="cuda").roll(misalignment, 1)
    zeros = torch.zeros(size, dtype=torch.uint8, device="cuda")
    assert all(kernel.differences([(row[misalignment : misalignment + size], zeros) for row in changed]))


@pytest.mark.gpu
def test_a_change_beyond_four_gibibytes_is_found(kernel):
    memory = torch.zeros((4 << 30) + 64, dtype=torch.uint8, device="cuda")
    pair = memory[:-32], memory[32:]
    assert kernel.differences([pair]) == [False]
    memory[-10] = 1
    assert kernel.differences([pair]) == [True]
    del memory, pair
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_it_waits_for_the_work_on_the_current_stream(kernel):
    pair = equal_pair(random.Random(0), 1000)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        pair[0][5:6].bitwise_not_()
        assert kernel.differences([pair]) == [True]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.complex64, torch.float4_e2m1fn_x2])
@pytest.mark.parametrize("shape", [(), (3,), (5, 7)])
def test_outputs_of_any_dtype_and_shape_are_compared_by_their_bits(device, dtype, shape):
    memories = [torch.zeros(400, dtype=torch.uint8, device=device) for _ in range(2)]
    size = math.prod(shape) * dtype.itemsize
    one, other = (memory[8 : 8 + size].view(dtype).view(shape) for memory in memories)
    memories[0][7] = memories[0][8 + size] = 1
    assert identical(one, other)
    memories[0][7 + size] = 1
    assert not identical(one, other)


def test_outputs_are_compared_by_their_elements_however_those_lie_in_memory(device):
    square = torch.arange(9.0, device=device).view(3, 3)
    assert identical(square.T, square.T.contiguous())
    assert not identical(square.T, square)
    assert identical(square[0].expand(3, 3), square[0].repeat(3, 1))
    assert identical(square[1:2, 0], square[1, :1])


def test_a_gradient_of_zeros_that_has_no_memory_is_not_read(device):
    first, second = (torch.ones(4, device=device, requires_grad=True) for _ in range(2))
    torch.cat([first, second]).sgn().sum().backward()
    assert second.grad._is_zerotensor()
    assert identical(second.grad, torch.zeros(4, device=device))
    assert not identical(second.grad, torch.ones(4, device=device))


COMPARE_GPU_AND_HOST_MEMORY = """
import torch
from tunepool.worker.device.differences import differences, loaded_kernel

pairs = []
for device in ("cuda", "cpu", "cpu", "cuda"):
    zeros = torch.zeros(100, dtype=torch.uint8, device=device)
    pairs.append((zeros, zeros + len(pairs) % 2))
misaligned = torch.zeros(20, dtype=torch.uint8, device="cuda").untyped_storage()[4:]
as_tensor = torch.empty(0, dtype=torch.uint8, device="cuda").set_(misaligned)
assert differences([(as_tensor, as_tensor.clone())]) == [False]
print(differences(pairs), loaded_kernel() is not None)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("compiles_ptx", [True, False])
def test_gpu_and_host_memory_are_compared_whether_or_not_the_driver_compiles_ptx(tmp_path, compiles_ptx):
    variables = {"CUDA_CACHE_DISABLE": "1", "CUDA_DISABLE_PTX_JIT": str(int(not compiles_ptx))}
    output, _ = run_script(tmp_path, COMPARE_GPU_AND_HOST_MEMORY, env=variables)
    assert f"[False, True, False, True] {compiles_ptx}" in output
