"""Real faults on a real GPU are blamed on the configs that cause them."""

import os

import psutil
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

import tunepool
from support import FAR, Journal, statuses

pytestmark = pytest.mark.gpu


@triton.jit
def store_at(x, BYTES: tl.constexpr, TAG: tl.constexpr = 0):
    target = (x.to(tl.int64, bitcast=True) + BYTES).to(tl.pointer_type(tl.float32), bitcast=True)
    tl.store(target, 1.0 + TAG)


def check(x, LIMIT: tl.constexpr, PLAIN: tl.constexpr):
    if PLAIN:
        assert tl.load(x) < LIMIT, "plain says no"
    else:
        tl.device_assert(tl.load(x) < LIMIT, "device_assert says no")


@pytest.mark.parametrize(("offset", "words"), [(FAR, "illegal memory access"), (1, "misaligned address")])
def test_a_fault_is_reported_with_the_drivers_message(gpu_pool, offset, words):
    x = torch.zeros(64, device="cuda")
    space = [0, 4, 8, offset, 12, 16, 20, 24]
    result = tunepool.tune(lambda config, x: store_at[(1,)](x, config), space, (x,), pool=gpu_pool)
    assert statuses(result) == ["ok"] * 3 + ["crashed"] + ["ok"] * 4
    assert words in result.trials[3].detail
    assert (x + 1).sum().item() == 64


@pytest.mark.parametrize("plain", [False, True])
def test_an_assertion_is_blamed_and_the_next_kernel_is_timed(gpu_pool, plain):
    kernel = triton.jit(check, debug=True)
    x = torch.full((1,), 5.0, device="cuda")
    result = tunepool.tune(lambda limit, x: kernel[(1,)](x, limit, plain), [9, 1, 8], (x,), pool=gpu_pool)
    assert statuses(result) == ["ok", "crashed", "ok"]
    assert result.trials[1].detail.count(f"{'plain' if plain else 'device_assert'} says no") == 1


@pytest.mark.parametrize(
    ("caller_debug", "callee_debug", "launch_options"),
    [(True, None, {}), (True, False, {}), (None, True, {}), (None, None, {"debug": True}), (None, None, {})],
)
def test_a_nested_assertion_fires_where_tritons_would(gpu_pool, caplog, caller_debug, callee_debug, launch_options):
    callee = triton.jit(check, debug=callee_debug)

    @triton.jit(debug=caller_debug)
    def caller(x, LIMIT: tl.constexpr):
        callee(x, LIMIT, False)

    x = torch.full((1,), 5.0, device="cuda")
    stock = triton.jit(caller.fn, debug=caller_debug).warmup(x, 1, grid=(1,), **launch_options)
    fires = "__assertfail" in stock.asm["ptx"]
    configs = [triton.Config({"LIMIT": limit}) for limit in (1, 9)]
    kernel = tunepool.autotune(configs, key=[], pool=gpu_pool, force=True)(caller)
    kernel[(1,)](x, **launch_options)
    assert (kernel.configs_timings[configs[0]][0] == float("inf")) == fires
    assert ("device_assert says no" in caplog.text) == fires


def test_configs_that_cannot_compile_or_launch_need_no_restart(gpu_pool, tmp_path):
    @triton.jit
    def square(x, size, TILE: tl.constexpr):
        tl.static_assert(TILE != 32, "not 32")
        tile = x + tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]
        total = tl.zeros((TILE, TILE), tl.float32)
        for step in range(size):
            total = tl.dot(tl.load(tile + step * 16), tl.load(tile + step * 32), total)
        tl.store(tile, total.to(tl.float16))

    journal = Journal(tmp_path)

    def fn(config, x):
        journal.add(os.getpid())
        tile, stages, height = config
        square[(1, height)](x, 8, tile, num_stages=stages, num_warps=8)

    space = [(16, 1, 1), (32, 1, 1), (128, 8, 1), (16, 1, 70_000), (16, 2, 1)]
    result = tunepool.tune(fn, space, (torch.zeros(1 << 16, dtype=torch.float16, device="cuda"),), pool=gpu_pool)
    assert statuses(result) == ["ok", "compile_error", "too_large", "too_large", "ok"]
    for trial, words in zip(result.trials[1:4], ("not 32", "shared memory", "grid"), strict=True):
        assert words in trial.detail
    assert len(set(journal.read())) == 1


def test_a_spinning_kernel_is_gone_before_anything_else_is_timed(gpu_pool, tmp_path):
    @triton.jit
    def wait(x, nanoseconds):
        end = globaltimer() + nanoseconds
        while globaltimer() < end:
            tl.store(x, 1.0)

    spinners = Journal(tmp_path)

    def fn(nanoseconds, x):
        assert not any(psutil.pid_exists(int(pid)) for pid in spinners.read())
        wait[(1,)](x, nanoseconds)
        if nanoseconds > 1e9:
            spinners.add(os.getpid())

    space = [20_000, 6_000_000_000, 200_000]
    result = tunepool.tune(fn, space, (torch.zeros(1, device="cuda"),), timeout=1, pool=gpu_pool)
    assert statuses(result) == ["ok", "timeout", "ok"]
    assert result.best.config == 20_000


def test_running_out_of_memory_is_not_stored_as_a_result(gpu_pool):
    def fn(size):
        torch.empty(size, dtype=torch.uint8, device="cuda")

    for _ in range(2):
        result = tunepool.tune(fn, [16, 1 << 45], key="memory", pool=gpu_pool)
        assert statuses(result) == ["ok", "out_of_memory"]
        assert not result.cache_hit
