"""Inputs may be in pinned host memory, or be views of storages that fill much of the GPU."""

import types

import pytest
import torch
import triton
import triton.language as tl

import tunepool
from kernels import failed, tuned
from support import Journal, statuses
from tunepool.runtime.backends import cuda_driver

pytestmark = pytest.mark.gpu


def cuda_view(host):
    interface = {"shape": tuple(host.shape), "typestr": "<f4", "version": 2, "data": (host.data_ptr(), False)}
    return torch.as_tensor(types.SimpleNamespace(host=host, __cuda_array_interface__=interface), device="cuda")


@pytest.mark.parametrize("made_in_the_worker", [False, True])
def test_a_cuda_view_of_host_memory_stays_one(gpu_pool, made_in_the_worker):
    def make():
        host = torch.ones(1024, pin_memory=True)
        return host, cuda_view(host)

    def fn(amount, host, view):
        assert view.is_cuda and cuda_driver.is_pinned(view.data_ptr()) and view.data_ptr() == host.data_ptr()
        view.add_(min(amount, 2))

    result = tunepool.tune(fn, [1, 2, 3], make if made_in_the_worker else make(), pool=gpu_pool)
    assert statuses(result) == ["wrong_result", "ok", "ok"]


def decay(state, rows, stride, size, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 2, SHIFT: tl.constexpr = 0):
    cells = state + tl.load(rows + tl.program_id(0)) * stride + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(cells, tl.load(cells) * FACTOR)
    if SHIFT:
        tl.store(cells + SHIFT, 9.0)


@pytest.mark.parametrize("layer", [1, slice(None)], ids=["a strided view", "the whole storage"])
def test_a_large_storage_is_held_once_and_still_checked(gpu_pool, tmp_path, layer, monkeypatch):
    def note_memory(arguments, reset_only=False):
        if not reset_only:
            journal.add(torch.cuda.max_memory_allocated())

    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    tunepool.tune(lambda config: torch.cuda.reset_peak_memory_stats(), [1], pool=gpu_pool)
    journal = Journal(tmp_path)
    storage = torch.ones(512, 128, 16384, device="cuda")
    state = storage[:, layer]
    rows = torch.tensor([3, 400, 5], device="cuda")
    correct = [triton.Config({"BLOCK": block}) for block in (256, 512, 1024, 2048)]
    wrong = [triton.Config({"BLOCK": 256, "FACTOR": 3}), triton.Config({"BLOCK": 256, "SHIFT": 1 << 20})]
    kernel = tuned(gpu_pool, correct + wrong, decay, pre_hook=note_memory)
    kernel[lambda meta: (3, 16384 // meta["BLOCK"])](state, rows, state.stride(0), 16384)
    assert failed(kernel) == wrong
    assert storage.sum(dtype=torch.float64) == storage.numel() + 3 * 16384
    assert max(map(int, journal.read())) < 1.25 * storage.nbytes


def test_a_large_output_that_is_all_written_is_checked(gpu_pool):
    out = torch.zeros(1 << 28, device="cuda")
    result = tunepool.tune(lambda value, out: out.add_(min(value, 2)), [1, 2, 3], (out,), pool=gpu_pool)
    assert statuses(result) == ["wrong_result", "ok", "ok"]
    assert result.verified == "majority"
