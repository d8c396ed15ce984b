"""A reproducer's comparison accepts rounding and finds real errors, and its guard pages follow cuda.h."""

import ctypes
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import triton

from tunepool.repros import harness


def outputs_of(values, sizes=None, storage=None):
    """Return the outputs of a launch that has left these values in `out`."""
    inputs = harness.Inputs({"out": (values.clone() if storage is None else storage).flatten().view(torch.uint8)})
    inputs.tensor("out", values.dtype, values.shape, values.stride())
    return harness._Outputs(inputs, sizes or {"BLOCK": 1}, epsilon=0)


def differences(found, expected, sizes=(None, None), **check):
    comparison = harness._Comparison(harness.Check(**check), outputs_of(torch.zeros_like(found)).inputs)
    return list(comparison.differences(outputs_of(found, sizes[0]), outputs_of(expected, sizes[1])))


def attention(dtype, tile, skipped=0):
    """Return causal attention, whose probabilities and running sums are rounded as a kernel's are."""
    q, k, v = torch.randn(3, 128, 32, generator=torch.Generator().manual_seed(0))
    scores = (q @ k.T / 32**0.5).masked_fill(torch.ones(128, 128).triu(1) > 0, -torch.inf)
    total = torch.zeros(128, 32)
    for start in range(0, 128 - skipped, tile):
        total += (scores.softmax(-1)[:, start : start + tile] @ v[start : start + tile]).to(dtype)
    return total.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_passes_and_a_dropped_tile_does_not(dtype):
    assert not torch.equal(attention(dtype, 8), attention(dtype, 64))
    assert differences(attention(dtype, 8), attention(dtype, 64)) == []
    (difference,) = differences(attention(dtype, 8, skipped=8), attention(dtype, 64))
    assert "cells are wrong. out[12" in difference


@pytest.mark.parametrize("wrong", [0.0, torch.nan, torch.inf, 9.0])
def test_one_wrong_cell_is_named_beside_mask_values(wrong):
    expected = torch.full((32, 32), 2.0).to(torch.bfloat16)
    expected[:, 0] = -1e30
    found = expected.clone()
    found[3, 4] = wrong
    assert differences(found, expected) == [f"out: 1 of 1024 cells are wrong. out[3, 4] is {wrong} and should be 2.0"]


def test_the_users_tolerances_and_compare_decide():
    expected = torch.arange(1, 9)
    assert len(differences(expected + 1, expected)) == 1
    assert differences(expected + 1, expected, atol={"out": 1}) == []
    assert differences(expected * 1.05, expected * 1.0, rtol={"out": 0.1}) == []
    assert differences(expected + 1, expected, compare=lambda found, wanted: True) == []
    assert len(differences(expected + 1, expected, compare=torch.testing.assert_close)) == 1


def test_equal_totals_pass_only_if_the_filled_cells_follow_the_tiles():
    coarse, fine = torch.tensor([3.0, 7, 0, 0]), torch.tensor([1.0, 2, 3, 4])
    assert differences(coarse, fine, sizes=({"BLOCK": 64}, {"BLOCK": 32})) == []
    assert len(differences(coarse, fine, sizes=({"BLOCK": 2}, {"BLOCK": 4}))) == 1  # as a softmax with a short tile


def test_partial_sums_of_zero_pass_over_uninitialized_memory():
    before, coarse, fine = torch.tensor([[5.0, 6, 7, 8], [0, 0, 7, 8], [0, 0, 0, 0]])
    comparison = harness._Comparison(harness.Check(), outputs_of(before).inputs)
    assert not list(comparison.differences(outputs_of(coarse, {"BLOCK": 64}), outputs_of(fine, {"BLOCK": 32})))


def test_a_write_between_the_rows_of_a_view_is_found():
    storages = torch.zeros(3, 4, 8)
    storages[0, 1, 6] = 1
    found, expected, before = (outputs_of(storage[:, :5], storage=storage) for storage in storages)
    comparison = harness._Comparison(harness.Check(), before.inputs)
    assert list(comparison.differences(found, expected)) == [
        "the storage of out differs outside the tensors that view it"
    ]


def is_readable(address):
    reader, writer = os.pipe()
    with open(reader), open(writer):
        return ctypes.CDLL(None).write(writer, ctypes.c_void_p(address), 1) == 1


def test_a_gpus_guard_pages_are_made_and_freed_as_the_driver_requires(tmp_path, monkeypatch):
    source = Path(__file__).parents[1] / "simulated_vmm.c"
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, "-o", tmp_path / "libcuda.so", source], check=True)
    driver = ctypes.CDLL(tmp_path / "libcuda.so")
    monkeypatch.setattr(harness, "_driver", lambda: driver)

    def on_host(address, size):
        return torch.frombuffer((ctypes.c_ubyte * size).from_address(address), dtype=torch.uint8)

    monkeypatch.setattr(harness, "_gpu_tensor", on_host)
    for side, edge, outwards in [(harness.START, 0, -1), (harness.END, 999, 1)]:
        with ExitStack() as undo:
            memory, _ = harness._surrounded(harness.Storage(1000, "cuda", misalignment=260), side, undo)
            assert (memory.data_ptr() % 16, int(memory.fill_(1).sum())) == (4, 1000)
            assert not any(is_readable(memory.data_ptr() + edge + outwards * far) for far in (16, 1 << 33))
    assert ctypes.c_size_t.in_dll(driver, "reserved_ranges").value == 0
    assert ctypes.c_size_t.in_dll(driver, "free_bytes").value == 1 << 40
