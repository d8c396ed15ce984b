"""The decorator, in Triton's interpreter on a cpu worker and on a GPU."""

import inspect
import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tunepool
from kernels import SIZE, add_one, blocks, grid, tuned
from support import FAR, Journal, run_script, statuses

pytestmark = pytest.mark.seam
VALUE = tl.constexpr(0.0)


def test_the_signature_begins_with_tritons():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    theirs = parameters(triton.autotune)
    assert parameters(tunepool.autotune)[: len(theirs)] == theirs


def test_a_wild_store_is_survived_and_the_winner_runs_once(device, pool, caplog):
    stray = triton.Config({"BLOCK": 256, "STRAY": FAR})
    configs = [*blocks(128, 256, 512), stray, *blocks(128, 256, 512, 1024, num_warps=2)]
    kernel = tuned(pool, configs)
    x = torch.arange(SIZE, dtype=torch.float32, device=device)
    kernel[grid](x, SIZE)
    assert torch.equal(x.cpu(), torch.arange(SIZE) + 1.0)
    assert [config for config in configs if kernel.configs_timings[config][0] == float("inf")] == [stray]
    assert any(kernel.best_config is config for config in configs if config is not stray)
    assert "7 of 8 configs timed" in caplog.text
    assert "1 x crashed" in caplog.text
    assert ("illegal memory access" if device == "cuda" else "SIGSEGV") in caplog.text


def test_each_key_is_searched_once_and_cached_under_tritons_own_key(device, pool, caplog):
    kernel = tuned(pool, blocks(256, 512))
    x = torch.zeros(SIZE, device=device)
    for size in (SIZE, SIZE, 500):
        kernel[grid](x, size=size)
    assert caplog.text.count("best is") == 2
    assert list(kernel.cache) == [(SIZE, "torch.float32"), (500, "torch.float32")]
    assert x.tolist() == [3] * 500 + [2] * 500


def test_a_second_run_is_a_cache_hit_and_the_crasher_is_not_launched_again(device, pool, tmp_path, caplog):
    journal = Journal(tmp_path)
    configs = [*blocks(256, 512), triton.Config({"BLOCK": 256, "STRAY": FAR})]

    def hook(arguments, reset_only=False):
        if not reset_only:
            journal.add("launch")

    def run():
        kernel = tuned(pool, configs, pre_hook=hook, force=False)
        x = torch.zeros(SIZE, device=device)
        kernel[grid](x, SIZE)
        assert x.tolist() == [1] * SIZE
        return kernel.best_config, len(journal.read())

    winner, launches = run()
    assert launches > 0
    assert "stored result" not in caplog.text
    assert run() == (winner, launches)
    assert "stored result" in caplog.text


def test_an_edited_constant_is_not_a_cache_hit(device, pool, caplog, monkeypatch):
    def fill(x, size, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), VALUE, mask=tl.arange(0, BLOCK) < size)

    x = torch.zeros(16, device=device)
    for value, hits in ((1.0, 0), (2.0, 0), (1.0, 1)):
        caplog.clear()
        monkeypatch.setitem(globals(), "VALUE", tl.constexpr(value))
        tuned(pool, blocks(16, 32), fill, force=False)[(1,)](x, 16)
        assert x.tolist() == [value] * 16
        assert caplog.text.count("stored result") == hits


def test_reset_to_zero_and_restore_value_leave_what_triton_leaves(device, pool):
    for option, expected in (("reset_to_zero", 1), ("restore_value", 6)):
        x = torch.full((SIZE,), 5.0, device=device)
        tuned(pool, blocks(256, 512), **{option: ["x"]})[grid](x, SIZE)
        assert x.tolist() == [expected] * SIZE


def test_hooks_run_on_the_workers_copies_and_once_on_the_callers(device, pool, tmp_path):
    journal = Journal(tmp_path)

    def double(arguments):
        journal.add(f"before {arguments['x'][0].item()}")
        arguments["x"].mul_(2)

    def after(arguments, exception):
        journal.add(f"after {arguments['x'][0].item()} {exception}")

    x = torch.full((SIZE,), 3.0, device=device)
    tuned(pool, blocks(512, 1024, pre_hook=double), post_hook=after)[grid](x, SIZE)
    assert x.tolist() == [7] * SIZE
    assert set(journal.read()) == {"before 3.0", "after 7.0 None"}


def test_a_hook_sets_a_descriptors_block_shape(device, pool):
    def copy_rows(source, target, size, BLOCK: tl.constexpr):
        target.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]) + 1)

    def set_blocks(arguments):
        arguments["source"].block_shape = arguments["target"].block_shape = [arguments["BLOCK"], 32]
        arguments["target"].base.add_(100)

    x = torch.rand(128, 32, device=device)
    y = torch.zeros(160, 32, device=device)
    kernel = tuned(pool, blocks(16, 32, 64, pre_hook=set_blocks), copy_rows)
    descriptors = [TensorDescriptor.from_tensor(each, [1, 4]) for each in (x, y)]
    kernel[lambda meta: (128 // meta["BLOCK"],)](*descriptors, 128)
    assert all(timing[0] < float("inf") for timing in kernel.configs_timings.values())
    assert torch.equal(y[:128], x + 1)
    assert y[128:].unique().tolist() == [100]


def test_heuristics_see_the_config_and_pruning_comes_first(device, pool):
    inner = triton.heuristics({"STRAY": lambda a: FAR if a["BLOCK"] == 256 else 0})(triton.jit(add_one))
    prune = {
        "early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["BLOCK"] < named["size"]]
    }
    kernel = tunepool.autotune(blocks(256, 512, 1024), ["size"], prune, pool=pool, force=True)(inner)
    x = torch.zeros(SIZE, device=device)
    kernel[grid](x, SIZE)
    was_timed = {config.kwargs["BLOCK"]: timing[0] < float("inf") for config, timing in kernel.configs_timings.items()}
    assert was_timed == {256: False, 512: True}
    assert x.tolist() == [1] * SIZE


def test_indices_views_and_tuples_reach_the_kernel_unchanged(device, pool):
    def gather(pair, indices, stride, size, BLOCK: tl.constexpr):
        offsets = tl.arange(0, BLOCK)
        # Any other index, or a lost stride, sends the store a terabyte away.
        index = tl.load(indices + offsets * stride, mask=offsets < size, other=7)
        values = tl.load(pair[0] + offsets, mask=offsets < size)
        tl.store(pair[1] + offsets + (index - 7) * (1 << 40), values, mask=offsets < size)

    whole = torch.arange(40.0, device=device)
    indices = torch.tensor([0, 7, 0], device=device)[1:2].expand(16)
    kernel = tuned(pool, blocks(16, 32), gather)
    kernel[(1,)]((whole[1:17], whole[21:37]), indices, indices.stride(0), 16)
    assert whole[21:37].tolist() == list(range(1, 17))


def test_a_typo_gives_one_error_and_the_message_once(device, pool):
    def typo(x, size, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), offsetz)  # noqa: F821

    x = torch.zeros(SIZE, device=device)
    with pytest.raises(tunepool.NoValidConfig, match=r"^No valid config") as caught:
        tuned(pool, blocks(16, 32, 64, 128), typo)[(1,)](x, SIZE)
    assert str(caught.value).count("is not defined") == 1
    assert len(caught.value.trials) == 4
    assert not x.any()


def test_threads_that_reach_a_cold_kernel_share_one_search(device, pool, caplog):
    kernel = tuned(pool, blocks(256, 512))
    x = torch.zeros(SIZE, device=device)
    launching = threading.Lock()  # Triton's interpreter is not thread-safe.
    real_run = kernel.fn.run

    def run(*args, **kwargs):
        with launching:
            return real_run(*args, **kwargs)

    kernel.fn.run = run
    threads = [threading.Thread(target=kernel[grid], args=(x, SIZE)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert caplog.text.count("best is") == 1
    assert x.tolist() == [3] * SIZE


def test_an_autotuner_inside_a_tuned_callable_tunes_in_place(device, pool):
    kernel = tuned(pool, blocks(512, 1024))

    def fn(size, x):
        kernel[grid](x, size)

    result = tunepool.tune(fn, [100, SIZE], (torch.zeros(SIZE, device=device),), pool=pool)
    assert statuses(result) == ["ok", "ok"]
    assert not kernel.cache


def test_a_launch_that_passes_a_tuned_parameter_is_refused(device, pool):
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        tuned(pool, blocks(16, 32))[grid](torch.zeros(SIZE, device=device), SIZE, BLOCK=16)


def test_a_function_without_triton_jit_is_refused(device):
    with pytest.raises(TypeError, match=r"under @triton\.jit"):
        tunepool.autotune(blocks(16, 32), key=[])(add_one)


def test_a_bad_check_is_named(device, pool):
    x = torch.zeros(SIZE, device=device)
    with pytest.raises(ValueError, match="ignore names 'y', and the arguments are: x, size, BLOCK, STRAY"):
        tuned(pool, blocks(16, 32), check=tunepool.Check(ignore="y"))
    with pytest.raises(TypeError, match=r"check cannot be pickled.*lock"):
        tuned(pool, blocks(16, 32), check=tunepool.Check(threading.Lock().acquire))[grid](x, SIZE)


def test_bad_buckets_are_named(device, pool):
    with pytest.raises(ValueError, match="buckets names 'x', which is not in the key"):
        tuned(pool, blocks(16, 32), buckets={"x": [1]})
    with pytest.raises(TypeError, match="must be a list of upper bounds or a function"):
        tuned(pool, blocks(16, 32), buckets={"size": "powers"})


KERNEL = """
    @triton.jit
    def twice(value):
        return value * FACTOR

    @tunepool.autotune([triton.Config({"STRAY": s}, num_warps=w) for s, w in ((0, 1), (1 << 40, 1), (0, 2))], key=[])
    @triton.jit
    def kernel(x, STRAY: tl.constexpr):
        tl.store(x + STRAY, twice(tl.load(x)))
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_and_a_notebook_cell_run_once(device, tmp_path):
    """The default pool starts by itself, and a module of the user's may be called worker.py."""
    for name in ("worker", "protocol", "tuner"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('not ours')")
    source = f"""
    import linecache, textwrap, torch, triton, triton.language as tl, tunepool
    open("runs", "a").write("run ")
    FACTOR = tl.constexpr(2)
    x = torch.ones(1, device={device!r})
    {KERNEL}
    kernel[(1,)](x)

    FACTOR = tl.constexpr(5)
    cell = textwrap.dedent({KERNEL!r})
    linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(True), "<cell 1>")
    exec(compile(cell, "<cell 1>", "exec"))
    kernel[(1,)](x)
    print(x.item())
    """
    output, errors = run_script(tmp_path, source, env={"TUNEPOOL_HOME": str(tmp_path / "home")})
    assert output == "10.0\n"
    assert errors.count("2 of 3 configs timed") == 2
    assert (tmp_path / "runs").read_text() == "run "
