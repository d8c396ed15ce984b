"""Configs whose outputs are right, and which read or write outside their tensors."""

import ctypes
import time

import numpy
import pytest
import torch
import triton
import triton.language as tl

import tunepool
from kernels import failed, tuned
from support import segfault, spin, statuses

OK = "ok"
OUT_OF_BOUNDS = "out_of_bounds"
SIZE = 1100


def add(x, y, out, size, BLOCK: tl.constexpr, LOW: tl.constexpr = 0, HIGH: tl.constexpr = 0):
    """Add two vectors, and also read LOW cells before `y` and HIGH cells past it."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    extra = tl.load(y + offsets - LOW, offsets < size + HIGH, volatile=True)
    total = tl.load(x + offsets, inside) + tl.load(y + offsets, inside)
    tl.store(out + offsets, tl.where(offsets < 0, extra, total), inside)


def launch(kernel, device, size=SIZE):
    """Launch a tuned `add` on tensors with a storage each, and check its output."""
    x, y, out = torch.randn(3, size).to(device).unbind()
    x = x.clone()
    y = y.clone()
    out = out.clone()
    kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, y, out, size)
    torch.testing.assert_close(out, x + y)


def touch(buffer, offset, writes=False):
    """Read the byte at this offset from the buffer's start, as native code would. Write it back if `writes`."""
    address = (buffer.data_ptr() if isinstance(buffer, torch.Tensor) else buffer.ctypes.data) + offset
    byte = ctypes.string_at(address, 1)
    if writes:
        ctypes.memmove(address, byte, 1)


def first_is_fastest(fn):
    """Wrap `fn`, whose config is an offset to touch, so that offset 0, which is in bounds, is the slow one."""

    def run(offset, *args):
        if not offset:  # even a sleep of no time gives up the core, which a busy host returns milliseconds later
            time.sleep(0.002)
        return fn(offset, *args)

    return run


@pytest.mark.parametrize(("flaw", "where"), [("HIGH", "past the end"), ("LOW", "before the start")])
def test_a_kernel_that_reads_out_of_bounds_is_rejected_with_the_argument_named(pool, device, flaw, where, caplog):
    stray = triton.Config({"BLOCK": 2048, flaw: 8})
    kernel = tuned(pool, [stray, triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 1024})], add, race=False)
    launch(kernel, device)
    assert failed(kernel) == [stray]
    assert f"out of bounds, {where} of the storage of y" in caplog.text


def test_an_access_out_of_bounds_by_every_config_is_warned_of_once_for_all_keys(pool, device, caplog, monkeypatch):
    monkeypatch.setattr("tunepool.search.session._warned_once", set())
    kernel = tuned(pool, [triton.Config({"BLOCK": block, "HIGH": 8}) for block in (512, 2048)], add)
    for size in (SIZE, SIZE + 16):
        launch(kernel, device, size)
        assert failed(kernel) == []
    assert caplog.text.count("every config that was tried reads or writes out of bounds") == 1
    assert "out of bounds: past the end of the storage of y. The fault" in caplog.text


def test_a_config_that_is_out_of_bounds_on_one_shape_of_a_key_cannot_win_on_another(pool, device):
    def copy(x, out, size, name: tl.constexpr, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(x + offsets, volatile=True), offsets < size)

    def winner(size, key):
        configs = [triton.Config({"BLOCK": block}) for block in (64, 16, 32)]
        kernel = tunepool.autotune(configs, ["name"], do_bench=lambda launch, quantiles: 1.0, pool=pool)
        kernel = kernel(triton.jit(copy))
        x = torch.randn(size, device=device)
        kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, torch.empty_like(x), size, key)
        return kernel.best_config.kwargs["BLOCK"]

    assert [winner(96, "a"), winner(128, "a"), winner(128, "b")] == [16, 16, 64]


def test_an_access_past_a_callables_own_output_is_found(pool, device):
    @triton.jit
    def double(x, y, size, EXTRA: tl.constexpr, STORES: tl.constexpr):
        offsets = tl.arange(0, 2048)
        inside = offsets < size
        touched = offsets < size + EXTRA
        values = tl.load(x + offsets, inside) * 2
        if STORES:
            tl.store(y + offsets, values, touched)
        else:
            tl.load(y + offsets, touched)
            tl.store(y + offsets, values, inside)

    def fn(extra, x):
        y = torch.empty_like(x)
        # On the host such a store would corrupt the heap, and end the worker before the guarded launch.
        double[(1,)](x, y, len(x), extra, STORES=x.is_cuda)
        return y

    result = tunepool.tune(fn, [0, 4], (torch.randn(1028, device=device),), pool=pool, race=False)
    assert statuses(result) == [OK, OUT_OF_BOUNDS]
    assert "past the end of a tensor that it allocates" in result.trials[1].detail


ARGUMENTS = {
    "tensor": (lambda: torch.ones(100), lambda x: x),
    "array": (lambda: numpy.ones(100, numpy.float32), lambda x: x),
    "array in a list": (lambda: [numpy.ones(3), numpy.ones(100, numpy.float32)], lambda x: x[1]),
    "parameter": (lambda: torch.nn.Linear(10, 10), lambda x: x.weight),
    "inference tensor": (torch.inference_mode()(lambda: torch.ones(100)), lambda x: x),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
@pytest.mark.parametrize("made_in_the_worker", [False, True])
def test_the_fastest_callable_loses_if_it_reads_past_any_kind_of_argument(cpu_pool, kind, made_in_the_worker):
    make, buffer_of = ARGUMENTS[kind]
    fn = first_is_fastest(lambda offset, x: touch(buffer_of(x), offset))
    args = (lambda: (make(),)) if made_in_the_worker else (make(),)
    result = tunepool.tune(fn, [400, 0], args, check=None, pool=cpu_pool)
    assert statuses(result) == [OUT_OF_BOUNDS, OK]
    assert result.best.config == 0


def test_a_read_outside_a_view_and_inside_its_storage_is_in_bounds(cpu_pool):
    whole = torch.ones(100)
    fn = first_is_fastest(lambda offset, a, b: touch(a, offset))
    result = tunepool.tune(fn, [-40, 359, 360, 0], (whole[10:20], whole[50:]), check=None, pool=cpu_pool, race=False)
    assert statuses(result) == [OK, OK, OUT_OF_BOUNDS, OK]
    assert "past the end of the storage of" in result.trials[2].detail


def test_moved_arguments_keep_their_values_and_aliasing(cpu_pool, caplog):
    whole = torch.arange(64.0)

    def fn(config, left, right, array):
        left[5] += 100
        if (left[5], right[3], array[5], left.data_ptr() % 16) != (106, 106, 106, 4):
            segfault()

    result = tunepool.tune(fn, [1, 2], (whole[1:], whole[3:], whole.numpy()[1:]), pool=cpu_pool)
    assert statuses(result) == [OK, OK]
    assert "guard pages" not in caplog.text


@torch.library.custom_op("tunepool_tests::padded", mutates_args=())
def padded(x: torch.Tensor, offset: int) -> torch.Tensor:
    """Add one, and touch a byte of a buffer that the operator allocates."""
    scratch = torch.zeros(100)
    touch(scratch, offset)
    return x + 1


def through_backward(offset, x):
    """Touch a byte of a buffer that is allocated during a backward pass."""
    y = x.detach().requires_grad_() * 2
    y.register_hook(lambda gradient: touch(torch.zeros(100), offset))
    y.sum().backward()


ALLOCATIONS = {
    "empty": lambda offset, x: touch(torch.empty(100), offset),
    "result of an operator": lambda offset, x: touch(x * 2, offset),
    "from a list": lambda offset, x: touch(torch.tensor([0.5] * 100), offset),
    "resized": lambda offset, x: touch(torch.empty(1).resize_(50).resize_as_(x), offset),
    "filled as out": lambda offset, x: touch(torch.mul(x, 2, out=torch.empty(0)), offset),
    "in a custom operator": lambda offset, x: padded(x, offset),
    "in a backward pass": through_backward,
}


@pytest.mark.parametrize(("kind", "offset"), [*((kind, 400) for kind in ALLOCATIONS), ("empty", -1)])
def test_the_fastest_callable_loses_if_it_reads_outside_what_it_allocates(cpu_pool, kind, offset):
    result = tunepool.tune(first_is_fastest(ALLOCATIONS[kind]), [offset, 0], (torch.ones(100),), pool=cpu_pool)
    assert statuses(result) == [OUT_OF_BOUNDS, OK]
    assert "of a tensor that it allocates" in result.trials[0].detail


def test_ordinary_torch_code_runs_against_guard_pages(pool, device, caplog):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True, device=device)

    def fn(config, layer, x):
        y = layer(x)
        best, where = y.topk(3)
        sparse = y[0].detach().to_sparse().to_dense()
        (y.square().mean() + best.sum()).backward()
        return y.detach(), sparse, torch.cat([where, where]).unique()

    result = tunepool.tune(fn, [1, 2], (layer, torch.randn(2, 5, 32, device=device)), pool=pool)
    assert statuses(result) == [OK, OK]
    assert result.verified == "majority"
    assert "guard pages" not in caplog.text


@pytest.mark.slow
def test_a_compiled_callable_stays_compiled_after_its_guarded_launches(caplog):
    def fn(config, x, compiled):
        compiled[:] = compiled or [torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="aot_eager")]
        assert compiled[0](x).sum() == len(x)
        return x + 1

    with tunepool.Pool(["cpu"]) as pool:
        result = tunepool.tune(fn, [1, 2], (torch.zeros(8), []), pool=pool, timeout=120)
    assert statuses(result) == [OK, OK]
    assert "guard pages" not in caplog.text


def refuse():
    raise ValueError("it has moved")


@pytest.mark.parametrize("react", [segfault, refuse])
@pytest.mark.parametrize(("offset", "status"), [(1, OK), (4000, OUT_OF_BOUNDS)])
def test_a_config_that_needs_the_allocators_alignment_is_judged_with_it(cpu_pool, react, offset, status, caplog):
    def fn(offset, x):
        if offset and x.data_ptr() % 64:
            react()
        touch(x, offset)

    result = tunepool.tune(first_is_fastest(fn), [offset, 0], (torch.ones(100),), check=None, pool=cpu_pool)
    assert statuses(result) == [status, OK]
    assert "guard pages" not in caplog.text


def test_an_access_out_of_bounds_that_all_configs_share_hides_no_other(cpu_pool):
    def fn(config, a, b):
        offset, own = config
        if not offset:
            time.sleep(0.002)
        touch({"a": b, "b": a}[own], offset)
        touch({"a": a, "b": b}[own], 400)

    for own in "ab":
        args = (torch.ones(100), torch.ones(100))
        assert statuses(tunepool.tune(fn, [(400, own), (0, own)], args, check=None, pool=cpu_pool)) == [
            OUT_OF_BOUNDS,
            OK,
        ]


def test_a_buffer_that_outlasts_the_launch_is_not_moved_when_it_is_resized(cpu_pool, caplog):
    def fn(config, x, state):
        buffer = state.setdefault("buffer", torch.empty(0))
        buffer.resize_(100).untyped_storage().resize_(0)
        return x + 1

    result = tunepool.tune(fn, [1, 2], (torch.ones(100), {}), check=None, pool=cpu_pool, race=False)
    assert statuses(result) == [OK, OK]
    assert "guard pages" not in caplog.text


@pytest.mark.slow
def test_a_config_is_judged_on_the_real_values_of_a_large_storage(cpu_pool, caplog):
    def fn(offset, x):
        if not x[len(x) // 2]:
            segfault()
        time.sleep(0.05 if offset == 1 else 0)  # so that both lead in turn
        touch(x, offset)

    result = tunepool.tune(fn, [1 << 30, 1], (torch.ones(1 << 30, dtype=torch.uint8),), check=None, pool=cpu_pool)
    assert statuses(result) == [OUT_OF_BOUNDS, OK]
    assert "guard pages" not in caplog.text


def test_guard_pages_can_be_turned_off(cpu_pool, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_NO_GUARD_PAGES", "1")
    fn = first_is_fastest(lambda offset, x: touch(x, offset))
    assert statuses(tunepool.tune(fn, [400, 0], (torch.ones(100),), check=None, pool=cpu_pool)) == [OK, OK]


@pytest.mark.parametrize(("react", "cause"), [(refuse, "ValueError: it has moved"), (spin, "timeout")])
def test_a_config_that_cannot_run_on_moved_memory_is_kept_with_a_warning(cpu_pool, react, cause, caplog):
    def fn(config, x, first_address):
        if first_address.setdefault("x", x.data_ptr()) != x.data_ptr():
            react()

    result = tunepool.tune(fn, [1, 2], (torch.ones(100), {}), check=None, pool=cpu_pool, timeout=2)
    assert statuses(result) == [OK, OK]
    assert f"an access out of bounds may pass: {cause}" in caplog.text
