"""A pool chooses the GPU, gets data to it, times work on it, and gives it back."""

import itertools
import math
import os
import signal
import statistics
import sys
import time

import psutil
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tunepool
from support import Doorbell, Journal, run_script, start_script, statuses, survivors
from tunepool.runtime.payload.tensors import Exporter
from tunepool.runtime.timers import EventTimer, can_join_streams, flush_buffer

pytestmark = pytest.mark.gpu


@triton.jit
def scale(x, FACTOR: tl.constexpr):
    tl.store(x, tl.load(x) * FACTOR)


def test_the_caller_compiles_nothing_and_gets_a_whole_kernel(gpu_pool, monkeypatch):
    monkeypatch.setattr(triton.compiler, "compile", lambda *_, **__: pytest.fail("compiled in the caller"))
    configs = [triton.Config({"FACTOR": 3}, num_warps=warps) for warps in (1, 2)]
    for force in (True, False):
        x = torch.ones(1, device="cuda")
        compiled = tunepool.autotune(configs, [], pool=gpu_pool, force=force)(triton.jit(scale.fn))[(1,)](x)
        assert x.item() == 3
        assert {"ttir", "ptx", "cubin"} <= compiled.asm.keys()


@triton.jit
def add_rows(source, targets, stride, unused, ROWS: tl.constexpr, STEP: tl.constexpr = 2.5):
    first = tl.program_id(1) * ROWS
    for row in range(first, first + ROWS):
        values = source.load([row, 0]) + STEP
        for target in tl.static_range(2):
            tl.store(targets[target] + row * 64 + tl.arange(0, 64)[None, :] * stride, values)


def test_every_kind_of_argument_reaches_a_binary_that_is_launched_without_the_jit(gpu_pool):
    def reference(source, targets, stride, unused):
        for target in targets:
            target.copy_(source.base + 2.5)

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the GPU has no TMA")
    x = torch.randn(8, 64, device="cuda")
    targets = torch.zeros_like(x), torch.zeros(x.numel() + 1, device="cuda")[1:].view_as(x)  # the second is unaligned
    configs = [triton.Config({"ROWS": rows}) for rows in (1, 2, 3)]  # 3 leaves out the last rows
    tuned = tunepool.autotune(configs, [], pool=gpu_pool, check=tunepool.Check(reference=reference))(add_rows)
    tuned[lambda meta: (1, 8 // meta["ROWS"])](TensorDescriptor.from_tensor(x, [1, 64]), targets, 1, None)
    assert [math.isfinite(tuned.configs_timings[config][0]) for config in configs] == [True, True, False]
    assert all(torch.equal(target, x + 2.5) for target in targets)


def test_a_callables_kernels_are_compiled_by_the_compile_workers(gpu_pool):
    def fn(factor, x):
        triton.knobs.compilation.listener = lambda **_: os.abort()
        try:
            scale[(1,)](x, factor)
            scale[(1,)](x, factor + 100)
        finally:
            triton.knobs.compilation.listener = None
        assert x.item() == factor * (factor + 100)

    result = tunepool.tune(fn, [2, 3, 4], (torch.ones(1, device="cuda"),), pool=gpu_pool)
    assert statuses(result) == ["ok"] * 3


def test_samples_leave_out_the_hosts_launch_cost(gpu_pool):
    def fn(config):
        host_seconds, gpu_cycles = config
        time.sleep(host_seconds)
        torch.cuda._sleep(gpu_cycles)

    assert tunepool.tune(fn, [(0, 400_000), (0.002, 40_000)], pool=gpu_pool).best.config == (0.002, 40_000)


def test_a_burst_leaves_out_the_hosts_launch_cost_and_restores_the_inputs_before_each_launch():
    x = torch.zeros(1, device="cuda")
    host_seconds = itertools.cycle([0, 0, 0.01])

    def launch():
        time.sleep(next(host_seconds))
        x.add_(1)

    timer = EventTimer(launch, flush_buffer())
    timer.sample(x.zero_)  # loads the kernels
    # The median is unmoved by other processes on the GPU, and a sample with the sleep would take 10,000 µs.
    assert statistics.median(max(timer.burst(x.zero_, 5)) for _ in range(9)) < 9000
    assert x.item() == 1


@pytest.mark.parametrize("waits_before", [False, True])
@pytest.mark.parametrize("waits_after", [False, True])
def test_work_on_another_stream_is_timed_in_full(gpu_pool, waits_before, waits_after):
    def fn(config):
        is_elsewhere, cycles = config
        current = torch.cuda.current_stream()
        stream = torch.cuda.Stream() if is_elsewhere else current
        if waits_before:
            stream.wait_stream(current)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)
        if waits_after:
            current.wait_stream(stream)

    if not can_join_streams():
        pytest.skip("the driver is older than CUDA 12.5")
    assert tunepool.tune(fn, [(True, 200_000), (False, 100_000)], pool=gpu_pool).best.config == (False, 100_000)
    assert tunepool.tune(fn, [(True, 100_000), (False, 200_000)], pool=gpu_pool).best.config == (True, 100_000)


def test_inputs_are_copied_by_ipc_with_their_layout(gpu_pool, monkeypatch):
    monkeypatch.setattr(Exporter, "contents", lambda _: pytest.fail("copied through the host"))
    whole = torch.arange(1000, device="cuda")
    views = whole[3::7], whole[1:].view(9, 111).T, whole[5:6].expand(4), whole.view(torch.float8_e4m3fn)

    def layout(views):
        return [(v.stride(), v.data_ptr() - views[0].data_ptr(), v.data_ptr() % 256, v.is_cuda) for v in views]

    expected = layout(views)

    def fn(config, views):
        assert layout(views) == expected
        assert views[0].tolist() == list(range(3, 1000, 7))
        views[1].add_(1)

    assert statuses(tunepool.tune(fn, [1, 2], (views,), pool=gpu_pool)) == ["ok", "ok"]
    assert whole.tolist() == list(range(1000))


def test_arguments_are_made_on_the_gpu_and_restored(gpu_pool):
    def fn(config, x, pinned):
        assert x.is_cuda and pinned.is_pinned()
        assert x.add_(1).sum().item() == 16

    def make():
        return torch.ones(8, device="cuda"), torch.ones(4).pin_memory()

    assert statuses(tunepool.tune(fn, [1, 2], make, pool=gpu_pool)) == ["ok", "ok"]
    assert statuses(tunepool.tune(fn, [1, 2], make(), pool=gpu_pool)) == ["ok", "ok"]


def test_inputs_arrive_without_ipc_on_a_gpu_that_is_chosen_by_uuid(tmp_path):
    source = """
    import os, torch, tunepool
    from tunepool.runtime.payload.tensors import Exporter

    x = torch.arange(30_000_000, device="cuda")
    assert Exporter({"x": x}).regions()[0].ipc is None
    mine = os.environ["CUDA_VISIBLE_DEVICES"]

    def fn(config, x):
        assert f"GPU-{torch.cuda.get_device_properties(0).uuid}" == mine
        assert x.is_cuda and x[-1].item() == 29_999_999

    print(tunepool.tune(fn, [1, 2], (x,)).best.status)
    """
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "CUDA_VISIBLE_DEVICES": uuid}
    assert run_script(tmp_path, source, env=environment)[0] == "ok\n"


def test_a_killed_client_leaves_no_process(tmp_path):
    bell = Doorbell(tmp_path)
    source = f"""
    import os, signal, torch, tunepool

    def fn(config, x):
        open({bell.path!r}, "w").write("running\\n")
        signal.pause()

    tunepool.tune(fn, [1], (torch.ones(1 << 20, device="cuda"),))
    """
    with start_script(tmp_path, source) as client:
        bell.wait()
        descendants = psutil.Process(client.pid).children(recursive=True)
        client.send_signal(signal.SIGKILL)
    assert len(descendants) >= 5
    assert survivors(descendants) == []


def test_when_memory_is_short_the_workers_are_gone_before_the_call_returns(tmp_path):
    def pretend_memory_is_short():
        """Make the worker take any amount of free memory for too little, since others may be using this GPU."""
        sys.modules["tunepool.runtime.backends.cuda"]._SHORT_FRACTION = 1
        return ()

    journal = Journal(tmp_path)
    with tunepool.Pool(["cuda:0"]):
        tunepool.tune(lambda config: journal.add(os.getpid()), [1, 2], pretend_memory_is_short)
        assert not psutil.pid_exists(int(journal.read()[0]))


def test_a_callable_that_synchronizes_has_the_deadline_for_each_call(gpu_pool):
    def fn(cycles):
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()

    result = tunepool.tune(fn, [1_000_000_000, 100_000], timeout=1.2, pool=gpu_pool)
    assert statuses(result) == ["ok", "ok"]
    assert result.best.config == 100_000


def test_the_worker_takes_the_callers_default_device(gpu_pool):
    def fn(config):
        assert torch.empty(1).is_cuda

    with torch.device("cuda"):
        assert statuses(tunepool.tune(fn, [0], pool=gpu_pool)) == ["ok"]
