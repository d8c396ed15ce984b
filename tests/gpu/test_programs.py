"""Programs use an autotuned kernel in ways that only a GPU can show: TF32, FP8, streams, graphs and torch.compile."""

import runpy
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import tunepool
from kernels import SIZE, add_one, blocks, failed, grid, tuned

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "cuda"


@pytest.mark.parametrize(("name", "verified"), [("persistent_tma_matmul", "majority"), ("split_k_matmul", "reference")])
def test_the_examples_are_tuned_and_right(default_pool, name, verified, capsys, caplog):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("right")
    assert f"verified by {verified}" in caplog.text
    assert all(record.levelname == "INFO" for record in caplog.records)


def test_a_tf32_product_passes_an_fp32_reference(pool):
    def product(a, b, c, BLOCK: tl.constexpr):
        tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(c + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)) * BLOCK)

    a, b, c = torch.randn(3, 64, 64, device="cuda")
    kernel = tuned(pool, blocks(1, 2), product, check=tunepool.Check(lambda a, b, c: c.copy_(a @ b)))
    kernel[(1,)](a, b, c)
    assert failed(kernel) == blocks(2)


def test_reinterpreted_bytes_are_compared_as_fp8(pool):
    def narrow(x, out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, 256), tl.load(x + tl.arange(0, 256)) * (BLOCK / 100))

    x = torch.rand(256, device="cuda") + 1
    out = torch.zeros(256, dtype=torch.int8, device="cuda")
    kernel = tuned(pool, blocks(100, 101, 102, 200), narrow)
    kernel[(1,)](x, triton.reinterpret(out, tl.float8e4nv))
    assert failed(kernel) == blocks(200)


def block_scaled_product(a, b, c, a_scales, b_scales, K, BM: tl.constexpr, BK: tl.constexpr):
    """Multiply FP8 matrices with one scale for each 128 steps of K. Each K tile takes the scale of its first step."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((BM, 64), tl.float32)
    for start in range(0, K, BK):
        steps = start + tl.arange(0, BK)
        product = tl.dot(tl.load(a + rows[:, None] * K + steps), tl.load(b + columns * K + steps[:, None]))
        a_scale = tl.load(a_scales + rows * (K // 128) + start // 128)
        b_scale = tl.load(b_scales + columns // 128 * (K // 128) + start // 128)
        total += product * a_scale[:, None] * b_scale
    tl.store(c + rows[:, None] * tl.num_programs(1) * 64 + columns, total)


def in_fp8_blocks(values, block_rows):
    """Return the values in FP8, the scale of each block of 128 columns, and what the two stand for."""
    blocks = values.unflatten(1, (-1, 128)).unflatten(0, (-1, block_rows))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    narrow = (blocks / scales).to(torch.float8_e4m3fn)
    return narrow.view(values.shape), scales.flatten(), (narrow.float() * scales).view(values.shape)


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_k_tile_that_spans_two_blocks_of_fp8_scales_is_rejected(pool, has_reference, caplog):
    torch.manual_seed(0)
    a, a_scales, wide_a = in_fp8_blocks(torch.randn(256, 4096, device="cuda"), 1)
    b, b_scales, wide_b = in_fp8_blocks(torch.randn(1024, 4096, device="cuda"), 128)
    c = torch.empty(256, 1024, dtype=torch.bfloat16, device="cuda")
    expected = wide_a @ wide_b.T
    configs = [triton.Config({"BM": rows, "BK": steps}) for rows in (16, 64, 128) for steps in (64, 128, 256)]
    check = tunepool.Check((lambda a, b, c, *_: c.copy_(expected)) if has_reference else None)
    kernel = tuned(pool, configs, block_scaled_product, check=check)
    kernel[lambda meta: (256 // meta["BM"], 1024 // 64)](a, b, c, a_scales, b_scales, 4096)
    assert failed(kernel) == [config for config in configs if config.kwargs["BK"] == 256]
    assert "3 x wrong_result" in caplog.text
    assert (c - expected).norm() < 0.005 * expected.norm()


@pytest.mark.alone
def test_with_200_mb_free_the_search_is_in_process_and_stores_no_failure(caplog):
    kernel = tuned(None, blocks(512, 1024), force=False)
    x = torch.zeros(SIZE, device="cuda")
    torch.cuda.empty_cache()
    with tunepool.Pool(["cuda:0"]):
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - 200_000_000, dtype=torch.uint8, device="cuda")
        try:
            kernel[grid](x, SIZE)
        finally:
            del ballast
            torch.cuda.empty_cache()
        assert x.tolist() == [1] * SIZE
        assert failed(kernel) == []
        assert "tuning in this process" in caplog.text
        assert "out of memory" in caplog.text
        kernel.cache.clear()
        kernel[grid](x, SIZE)
    assert "2 of 2 configs timed" in caplog.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{"warmup": 1, "rep": 2}, {"use_cuda_graph": True, "rep": 2}])
def test_tritons_older_timing_options_work(pool, options):
    kernel = tuned(pool, blocks(512, 1024), restore_value=["x"], **options)
    x = torch.zeros(SIZE, device="cuda")
    kernel[grid](x, SIZE)
    assert x.tolist() == [1] * SIZE
    assert failed(kernel) == []


def test_a_gluon_kernel_is_tuned(pool):
    @tunepool.autotune([triton.Config({"WARPS": n}, num_warps=n) for n in (1, 2, 4)], [], pool=pool)
    @gluon.jit
    def increment(x, WARPS: gl.constexpr):
        offsets = gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [WARPS], [0]))
        gl.store(x + offsets, gl.load(x + offsets) + 1)

    x = torch.zeros(128, device="cuda")
    increment[(1,)](x)
    assert x.tolist() == [1] * 128
    assert failed(increment) == []


def test_a_descriptor_made_on_the_device_takes_the_callers_allocator(pool):
    def increment(x, BLOCK: tl.constexpr):
        rows = tl.make_tensor_descriptor(x, [64, 32], [32, 1], [BLOCK, 32])
        rows.store([tl.program_id(0) * BLOCK, 0], rows.load([tl.program_id(0) * BLOCK, 0]) + 1)

    def allocate(size, alignment, stream):
        sizes.append(size)
        return torch.empty(size, dtype=torch.int8, device="cuda")

    sizes = []
    x = torch.zeros(64, 32, device="cuda")
    triton.set_allocator(allocate)
    kernel = tuned(pool, blocks(16, 32), increment)
    kernel[lambda meta: (64 // meta["BLOCK"],)](x)
    assert x.unique().tolist() == [1]
    assert failed(kernel) == []
    assert len(sizes) == 1


def test_a_side_streams_pending_work_reaches_the_search(pool):
    def arrived(arguments, reset_only=False):
        assert arguments["x"][0] == 5

    kernel = tuned(pool, blocks(512, 1024), pre_hook=arrived)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(SIZE, device="cuda")
        torch.cuda._sleep(500_000_000)
        x.fill_(5)
        kernel[grid](x, SIZE)
        assert x.tolist() == [6] * SIZE


def test_a_tuned_key_is_captured_and_a_cold_one_is_a_clear_error(pool):
    kernel = tuned(pool, blocks(512, 1024))
    x = torch.zeros(SIZE, device="cuda")
    kernel[grid](x, SIZE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="while a CUDA graph is captured: call it once before"):
            kernel[grid](x, 10)
        kernel[grid](x, SIZE)
    graph.replay()
    assert x.tolist() == [2] * SIZE


@pytest.mark.parametrize("installed", [False, True])
def test_a_kernel_under_a_backend_without_inductor_gives_the_right_result(default_pool, installed, caplog, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_FORCE", "1")
    autotune = triton.autotune if installed else tunepool.autotune
    kernel = autotune(blocks(512, 1024), ["size"])(triton.jit(add_one))

    def twice_plus_one(x):
        y = 2 * x
        kernel[grid](y, SIZE, STRAY=0)
        return y

    torch.compiler.reset()
    if installed:
        tunepool.install()
    try:
        y = torch.compile(twice_plus_one, backend="aot_eager", fullgraph=True)(torch.ones(SIZE, device="cuda"))
    finally:
        tunepool.uninstall()
    assert y.tolist() == [3] * SIZE
    assert "best is" in caplog.text


def test_an_fp32_update_is_not_held_to_the_precision_of_its_bf16_input(pool):
    def step(weights, gradients, BLOCK: tl.constexpr):
        offsets = tl.arange(0, BLOCK)
        inside = offsets < 64
        change = 0.003 * tl.load(gradients + offsets, mask=inside).to(tl.float32)
        tl.store(weights + offsets, tl.load(weights + offsets, mask=inside) - change, mask=inside)

    kernel = tuned(pool, blocks(32, 64, 128), step)
    kernel[(1,)](torch.randn(64, device="cuda"), torch.ones(64, dtype=torch.bfloat16, device="cuda"))
    assert failed(kernel) == blocks(32)


def test_a_custom_op_in_compiled_code_is_isolated(pool, caplog):
    kernel = tuned(pool, blocks(512, 1024))

    @torch.library.custom_op("tunepool_tests::add_one", mutates_args=["x"])
    def op(x: torch.Tensor) -> None:
        kernel[grid](x, SIZE)

    x = torch.ones(SIZE, device="cuda")
    torch.compile(lambda x: op(x), fullgraph=True, options={"compile_threads": 1})(x)
    assert x.tolist() == [2] * SIZE
    assert "best is" in caplog.text
