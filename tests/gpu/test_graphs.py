"""The timer "graph" takes each sample from the replay of a CUDA graph."""

import ctypes

import pytest
import torch

import tunepool
from kernels import SIZE, blocks, grid, tuned
from support import statuses

pytestmark = pytest.mark.gpu


def test_a_graph_ranks_configs_by_their_work_on_pristine_inputs(gpu_pool):
    def fn(rounds, x, weights):
        torch._assert_async(x[0, 0] == 1)
        for _ in range(rounds):
            product = x @ weights
        x += product

    x = torch.ones(512, 512, device="cuda")
    result = tunepool.tune(fn, [8, 1, 32], (x, torch.eye(512, device="cuda")), timer="graph", pool=gpu_pool)
    assert statuses(result) == ["ok"] * 3
    assert result.best.config == 1
    assert result.timer == "graph"
    assert result.trials[2].time_us > 2 * result.trials[0].time_us


def test_work_that_cannot_be_captured_says_so_and_affects_no_other_config(gpu_pool):
    def fn(config, x):
        with torch.cuda.stream(torch.cuda.default_stream() if config == "elsewhere" else None):
            x += 1
        if config == "waits":
            x.item()
        if config == "waits behind torch's back":
            ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()

    space = ["waits", "sound", "elsewhere", "waits behind torch's back", "sound too"]
    result = tunepool.tune(fn, space, (torch.ones(1, device="cuda"),), timer="graph", pool=gpu_pool)
    assert statuses(result) == ["error", "ok", "error", "error", "ok"]
    assert all("CUDA graph" in trial.detail for trial in result.trials if trial.status == "error")


def test_work_that_is_partly_outside_the_capture_cannot_win(gpu_pool):
    def fn(config, x, out):
        out.zero_()
        with torch.cuda.stream(torch.cuda.default_stream() if config == "half captured" else None):
            out += x

    x = torch.ones(8, device="cuda")
    check = tunepool.Check(lambda x, out: out.copy_(x))
    result = tunepool.tune(fn, ["half captured", "sound"], (x, x * 5), timer="graph", check=check, pool=gpu_pool)
    assert statuses(result) == ["wrong_result", "ok"]
    assert "the replay of its CUDA graph disagrees" in result.trials[0].detail


def test_the_decorator_times_graphs_and_launches_once(gpu_pool):
    x = torch.zeros(SIZE, device="cuda")
    tuned(gpu_pool, blocks(128, 256, 512), timer="graph")[grid](x, SIZE)
    assert x.tolist() == [1] * SIZE
