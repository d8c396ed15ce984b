"""Launches that cannot be isolated are tuned in the caller's process, and never silently."""

import os
import threading

import pytest
import torch
import triton
import triton.language as tl

import tunepool
from kernels import SIZE, add_one, blocks, failed, grid, tuned
from support import FAR

pytestmark = pytest.mark.seam


def through_table(table, size, BLOCK: tl.constexpr, STRAY: tl.constexpr = 0):
    """Store sevens at the address that is in the table's first element."""
    target = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(target + STRAY + tl.arange(0, BLOCK), 7.0, mask=tl.arange(0, BLOCK) < size)


def warnings(caplog):
    """Return the logged warnings that announce a fallback."""
    return [record.message for record in caplog.records if "tuning in this process" in record.message]


def test_a_tensor_of_addresses_falls_back_with_one_warning_or_raises_if_strict(device, pool, caplog, monkeypatch):
    x = torch.zeros(16, device=device)
    table = torch.tensor([x.data_ptr(), 16], device=device)
    kernel = tuned(pool, blocks(16, 32), through_table, force=False)
    for size in (8, 16):
        kernel[(1,)](table, size)
    assert x.tolist() == [7] * 16
    assert not failed(kernel)
    (warning,) = warnings(caplog)
    assert "the argument table holds raw addresses" in warning
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    with pytest.raises(RuntimeError, match="TUNEPOOL_STRICT is set: the argument table holds raw addresses"):
        kernel[(1,)](table, 4)


def test_an_address_passed_as_a_number_falls_back(device, pool, caplog):
    def kernel(address, size, BLOCK: tl.constexpr):
        tl.store(address.to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK), 7.0, mask=tl.arange(0, BLOCK) < size)

    x = torch.zeros(16, device=device)
    tuned(pool, blocks(16, 32), kernel)[(1,)](x.data_ptr(), 16)
    assert x.tolist() == [7] * 16
    assert "the argument address holds raw addresses" in warnings(caplog)[0]


def test_large_integers_are_not_addresses(device, pool, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")

    def kernel(seeds, size, BLOCK: tl.constexpr):
        tl.store(seeds, size)

    seeds = torch.tensor([1 << 33, (1 << 40) + 12345, -1, 1 << 62], device=device)
    tuned(pool, blocks(16, 32), kernel)[(1,)](seeds, 1 << 35)
    assert seeds[0] == 1 << 35


def test_the_fallback_skips_what_the_store_knows_to_be_bad(device, pool, caplog):
    def kernel(x, table, size, BLOCK: tl.constexpr, STRAY: tl.constexpr = 0):
        tl.store(x + STRAY, 7.0)

    wild = triton.Config({"BLOCK": 16, "STRAY": FAR})
    x = torch.zeros(1, device=device)
    for entry in (0, x.data_ptr()):
        tuner = tuned(pool, [wild, *blocks(16, 32)], kernel, force=False)
        tuner[(1,)](x, torch.tensor([entry], device=device), 1)
        assert failed(tuner) == [wild]
    assert len(warnings(caplog)) == 1


def test_a_hook_that_cannot_be_pickled_runs_in_the_caller(device, pool, caplog):
    lock = threading.Lock()
    calls = []
    kernel = tuned(pool, blocks(512, 1024, pre_hook=lambda _: calls.append(lock)))
    x = torch.zeros(SIZE, device=device)
    kernel[grid](x, SIZE)
    assert x.tolist() == [1] * SIZE
    assert len(calls) > 2
    assert "one of its hooks, cannot be pickled" in warnings(caplog)[0]


def test_a_worker_without_memory_falls_back_and_marks_no_config_bad(device, pool, caplog, monkeypatch):
    def run():
        kernel = tuned(pool, blocks(512, 1024, pre_hook=exhaust), force=False)
        x = torch.zeros(SIZE, device=device)
        kernel[grid](x, SIZE)
        assert x.tolist() == [1] * SIZE
        assert failed(kernel) == []

    def exhaust(arguments):
        if os.getpid() != caller and os.environ["EXHAUST"]:
            arguments["x"].new_empty(1 << 58)

    caller = os.getpid()
    monkeypatch.setenv("EXHAUST", "yes")
    run()
    assert "a worker ran out of memory" in warnings(caplog)[0]
    monkeypatch.setenv("EXHAUST", "")
    run()
    assert "2 of 2 configs timed" in caplog.text


def test_crashing_configs_are_no_reason_to_fall_back(device, pool, caplog):
    kernel = tuned(pool, [triton.Config({"BLOCK": block, "STRAY": FAR}) for block in (512, 1024)])
    with pytest.raises(tunepool.NoValidConfig):
        kernel[grid](torch.zeros(SIZE, device=device), SIZE)
    assert not warnings(caplog)


def test_a_failing_reference_is_no_reason_to_fall_back(device, pool):
    kernel = tuned(pool, blocks(512, 1024), check=tunepool.Check(lambda x, size: 1 / 0))
    with pytest.raises(RuntimeError, match="the reference failed"):
        kernel[grid](torch.zeros(SIZE, device=device), SIZE)


def test_a_wrapper_that_launches_in_its_own_way_falls_back(device, pool, caplog):
    class Private(triton.runtime.KernelInterface):
        def __init__(self, fn):
            self.fn = fn
            self.arg_names = fn.arg_names
            self._run = fn.run

        def run(self, *args, **kwargs):
            return self._run(*args, **kwargs)

    x = torch.zeros(SIZE, device=device)
    tunepool.autotune(blocks(512, 1024), [], pool=pool)(Private(triton.jit(add_one)))[grid](x, SIZE)
    assert "does not launch the kernel through" in warnings(caplog)[0]


def test_arguments_too_large_to_restore_are_named(device, pool, caplog, monkeypatch):
    monkeypatch.setattr("tunepool.workloads.preserve._MOST_BYTES_KEPT", 100)
    lock = threading.Lock()
    tuned(pool, blocks(512, 1024, pre_hook=lambda _: lock))[grid](torch.zeros(SIZE, device=device), SIZE)
    assert "x is too large to put back" in caplog.text


@pytest.mark.parametrize("option", ["pre_hook", "post_hook", "do_bench"])
def test_a_hook_or_timer_that_needs_the_callers_process_falls_back(device, pool, caplog, option):
    def hook(*args, **kwargs):
        assert os.getpid() == caller, "no process group here"
        return 1.0

    caller = os.getpid()
    x = torch.zeros(SIZE, device=device)
    tuned(pool, blocks(512, 1024), **{option: hook})[grid](x, SIZE)
    assert x.tolist() == [1] * SIZE
    assert "hook failed in the worker" in warnings(caplog)[0]
    assert "no process group here" in warnings(caplog)[0]


class ReadOnce(tunepool.Strategy):
    """This strategy gives each config once in its life, since `start` does not rewind it."""

    def __init__(self):
        self.given = 0

    def ask(self, case, count):
        configs = list(self.scope.space)[self.given : self.given + count]
        self.given += len(configs)
        return configs


def test_the_fallback_gets_a_strategy_that_the_pools_search_has_not_used_up(device, pool, caplog):
    caller = os.getpid()

    def only_in_the_caller(arguments):
        assert os.getpid() == caller

    x = torch.zeros(SIZE, device=device)
    kernel = tuned(pool, blocks(256, 512, 1024, pre_hook=only_in_the_caller), strategy=ReadOnce())
    kernel[grid](x, SIZE)
    assert len(warnings(caplog)) == 1
    assert len(kernel.configs_timings) == 3
    assert x.tolist() == [1] * SIZE
