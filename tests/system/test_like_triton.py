"""Differential tests: the same kernel and call through Triton's autotuner, through ours, and under `install`."""

import collections
import os

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

import tunepool
from kernels import SIZE, add_one, blocks, failed, grid, tuned
from support import Journal, run_script

pytestmark = pytest.mark.seam


def once(launch, quantiles):
    """Launch once, as a `do_bench` that needs no GPU. All configs tie, so the first wins."""
    launch()
    return [2.0, 1.0, 3.0]


def attributes(tuner):
    """Return the attributes that libraries read. Configs are given by position, since each side makes its own."""

    def position(config):
        return next(index for index, each in enumerate(tuner.configs) if each is config)

    return {
        "best": position(tuner.best_config),
        "cache": {key: position(config) for key, config in tuner.cache.items()},
        "timings": {position(config): timing for config, timing in getattr(tuner, "configs_timings", {}).items()},
        "timed": hasattr(tuner, "bench_time"),
        "fn": (type(tuner.fn), tuner.base_fn.__name__, tuner.arg_names, tuner.keys),
        "nargs": getattr(tuner, "nargs", None),
        "is an Autotuner": isinstance(tuner, Autotuner),
    }


@pytest.fixture
def compare_with_triton(device, default_pool, monkeypatch):
    """Return a function that runs `scenario(autotune)` in all three ways, and checks that they agree.

    A scenario returns its autotuner and its observations. The function returns the observations.
    """
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    monkeypatch.setenv("TUNEPOOL_FORCE", "1")

    def compare(scenario):
        def outcome(autotune):
            def autotune_without_a_gpu(*args, **options):
                return autotune(*args, **{"do_bench": once} | options)

            torch.manual_seed(0)
            tuner, observations = scenario(autotune_without_a_gpu)
            return attributes(tuner), observations

        tritons = outcome(triton.autotune)
        assert outcome(tunepool.autotune) == tritons
        tunepool.install()
        try:
            assert outcome(triton.autotune) == tritons
        finally:
            tunepool.uninstall()
        return tritons[1]

    return compare


def fill(x, size, value, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, value, mask=offsets < size)


def test_heuristics_may_wrap_the_autotuner_and_be_nested_inside_it(compare_with_triton, device):
    def kernel(x, size, BLOCK: tl.constexpr, EVEN: tl.constexpr, HALF: tl.constexpr, QUARTER: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + offsets, EVEN + BLOCK // HALF + BLOCK // QUARTER, mask=offsets < size)

    def scenario(autotune):
        inner = triton.heuristics({"QUARTER": lambda a: a["HALF"] // 2})(triton.jit(kernel))
        tuner = autotune(blocks(256, 512), ["EVEN"])(triton.heuristics({"HALF": lambda a: a["BLOCK"] // 2})(inner))
        outer = triton.heuristics({"EVEN": lambda a: 1 - a["size"] % 2})(tuner)
        x = torch.zeros(SIZE, device=device)
        for size in (SIZE, 501):
            outer[grid](x, size)
        return tuner, x.tolist()

    assert compare_with_triton(scenario) == [6] * 501 + [7] * 499


def test_a_configs_pre_hook_runs_in_each_trial_and_each_real_launch(compare_with_triton, device, tmp_path):
    def scenario(autotune):
        journal = Journal(tmp_path, f"journal-{len(os.listdir(tmp_path))}")

        def zero(arguments):
            journal.add(f"{arguments['BLOCK']} {sorted(arguments)}")
            arguments["x"].zero_()

        tuner = autotune(blocks(512, 1024, pre_hook=zero), ["size"])(triton.jit(add_one))
        x = torch.full((SIZE,), 5.0, device=device)
        tuner[grid](x, SIZE)
        searched = len(journal.read())
        tuner[grid](x, SIZE)
        return tuner, (x.tolist(), set(journal.read()), len(journal.read()) - searched)

    values, calls, later = compare_with_triton(scenario)
    assert values == [1] * SIZE
    assert len(calls) == 2
    assert later == 1


def test_a_descriptors_block_shape_is_set_for_a_stored_winner_too(compare_with_triton, device, monkeypatch, caplog):
    def copy_rows(source, target, BLOCK: tl.constexpr):
        target.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]) + 1)

    def set_blocks(arguments):
        arguments["source"].block_shape = arguments["target"].block_shape = [arguments["BLOCK"], 32]

    def scenario(autotune):
        x = torch.rand(64, 32, device=device)
        y = torch.zeros(64, 32, device=device)
        tuner = autotune(blocks(16, 32, pre_hook=set_blocks), [])(triton.jit(copy_rows))
        source, target = (TensorDescriptor.from_tensor(each, [1, 4]) for each in (x, y))
        tuner[lambda meta: (64 // meta["BLOCK"],)](source, target)
        return tuner, (torch.equal(y, x + 1), target.block_shape)

    assert compare_with_triton(scenario) == (True, [16, 32])
    monkeypatch.delenv("TUNEPOOL_FORCE")
    assert compare_with_triton(scenario) == (True, [16, 32])
    assert caplog.text.count("stored result") == 2


def test_the_autotuners_pre_hook_and_post_hook_get_the_same_calls(compare_with_triton, device, tmp_path):
    def scenario(autotune):
        journal = Journal(tmp_path, f"journal-{len(os.listdir(tmp_path))}")

        def before(arguments, reset_only=False):
            journal.add(f"before {arguments['BLOCK']} {reset_only}")
            arguments["x"].fill_(3)

        def after(arguments, exception):
            journal.add(f"after {arguments['x'][0].item()} {exception}")

        tuner = autotune(blocks(512, 1024), ["size"], pre_hook=before, post_hook=after)(triton.jit(add_one))
        x = torch.zeros(SIZE, device=device)
        tuner[grid](x, SIZE)
        return tuner, (x.tolist(), set(journal.read()), journal.read()[-1])

    calls = {"before 512 False", "before 1024 False", "after 4.0 None", "before 512 True"}
    assert compare_with_triton(scenario) == ([4] * SIZE, calls, "before 512 True")


@pytest.mark.parametrize(
    "options",
    [
        {"reset_to_zero": ["x"]},
        {"restore_value": ["x"]},
        {"restore_value": ["x"], "configs": blocks(256)},
        {"reset_to_zero": ["x"], "configs": blocks(256)},
        {"reset_to_zero": ["x"], "prune_configs_by": {"early_config_prune": lambda configs, named, **_: configs[2:]}},
        {"restore_value": ["x"], "prune_configs_by": {"perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}},
        {"restore_value": ["x"], "configs": [*blocks(256, maxnreg=64), *blocks(512, num_ctas=2)]},
    ],
)
def test_resets_pruning_and_config_options_have_the_same_effect(compare_with_triton, device, options):
    def scenario(autotune):
        tuner = autotune(**{"configs": blocks(256, 512, 1024), "key": ["size"]} | options)(triton.jit(add_one))
        x = torch.full((SIZE,), 5.0, device=device)
        tuner[grid](x, SIZE)
        return tuner, set(x.tolist())

    assert compare_with_triton(scenario) in ({1}, {6})


def test_an_empty_list_of_configs_launches_with_the_defaults(compare_with_triton, device):
    def scenario(autotune):
        tuner = autotune([], [])(triton.jit(add_one))
        x = torch.zeros(SIZE, device=device)
        tuner[grid](x, SIZE, 512)
        return tuner, (x.tolist(), tuner.best_config.num_warps)

    assert compare_with_triton(scenario) == ([1] * SIZE, 4)


def test_reset_to_zero_may_name_an_argument_that_is_none(device, pool):
    def kernel(x, absent, size, BLOCK: tl.constexpr):
        tl.atomic_add(x + tl.arange(0, BLOCK), 1.0, mask=tl.arange(0, BLOCK) < size)

    x = torch.ones(16, device=device)
    tuned(pool, blocks(16, 32), kernel, reset_to_zero=["absent", "x"])[(1,)](x, None, 16)
    assert x.tolist() == [1] * 16


def test_pruning_comes_before_a_stored_winner(device, pool):
    def run(most):
        prune = {"early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["BLOCK"] <= most]}
        kernel = tuned(pool, blocks(1024, 512, 256), prune_configs_by=prune, do_bench=once, force=False)
        kernel[grid](torch.zeros(SIZE, device=device), SIZE)
        return kernel.best_config.kwargs["BLOCK"]

    assert [run(1024), run(512), run(1024)] == [1024, 512, 1024]


def test_do_bench_runs_in_the_worker_picks_the_winner_and_is_part_of_the_stored_id(device, pool, tmp_path, caplog):
    journal = Journal(tmp_path)

    def note(arguments):
        journal.add(arguments["BLOCK"])

    def preferring(block):
        def do_bench(launch, quantiles):
            assert os.getpid() != caller
            assert quantiles == (0.5, 0.2, 0.8)
            launch()
            return 1.0 if journal.read()[-1] == str(block) else 2.0

        kernel = tuned(pool, blocks(256, 512, 1024, pre_hook=note), do_bench=do_bench, force=False)
        kernel[grid](torch.zeros(SIZE, device=device), SIZE)
        return kernel.best_config.kwargs["BLOCK"]

    caller = os.getpid()
    assert [preferring(512), preferring(256), preferring(512)] == [512, 256, 512]
    assert caplog.text.count("stored result") == 1


def test_a_do_bench_that_returns_no_time_is_named(device, pool):
    kernel = tuned(pool, blocks(256, 512), do_bench=lambda launch, quantiles: launch())
    with pytest.raises(tunepool.NoValidConfig, match="do_bench must return milliseconds, not None"):
        kernel[grid](torch.zeros(SIZE, device=device), SIZE)


def test_under_do_bench_restore_value_restores_before_each_launch(device, pool):
    def thrice(launch, quantiles):
        return min(once(launch, quantiles) for _ in range(3))

    def untouched(arguments):
        assert not arguments["x"].any()

    kernel = tuned(pool, blocks(512, 1024, pre_hook=untouched), do_bench=thrice, restore_value=["x"])
    kernel[grid](torch.zeros(SIZE, device=device), SIZE)
    assert not failed(kernel)


def test_named_tuples_nones_functions_dtypes_and_defaults_work_as_arguments(compare_with_triton, device):
    Pair = collections.namedtuple("Pair", "source target")

    def negate(value):
        return -value

    def kernel(pair, bias, size, OP: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, shift=3):
        offsets = tl.arange(0, BLOCK)
        values = OP(tl.load(pair.source + offsets, mask=offsets < size)).to(KIND) + shift
        if bias is not None:
            values += 100
        tl.store(pair.target + offsets, values, mask=offsets < size)

    def scenario(autotune):
        tuner = autotune(blocks(16, 32), ["size", "KIND"])(triton.jit(kernel, do_not_specialize=["size"]))
        x = torch.arange(16, device=device) + 0.5
        y = torch.zeros(16, device=device)
        for size in (16, 1):
            tuner[(1,)](Pair(x, y), None, size, triton.jit(negate), KIND=tl.int32)
        return tuner, y.tolist()

    assert compare_with_triton(scenario) == [3 - n for n in range(16)]


def test_warmup_launches_nothing_and_a_launch_returns_the_compiled_kernel(compare_with_triton, device):
    def scenario(autotune):
        tuner = autotune(blocks(256, 512), ["size"])(triton.jit(fill))
        x = torch.zeros(SIZE, device=device)
        warmed = tuner.warmup(x, SIZE, 1.0, grid=grid)
        untouched = not x.any() and not tuner.cache
        returned = tuner[grid](x, SIZE, 1.0)
        return tuner, (untouched, len(warmed), returned is warmed[0], type(returned))

    assert compare_with_triton(scenario)[:3] == (True, 2, True)


def test_warmup_through_outer_heuristics_chooses_nothing(device, pool):
    tuner = tuned(pool, blocks(256, 512), fill)
    compiled = triton.heuristics({"value": lambda _: 1.0})(tuner).warmup(torch.float32, SIZE, grid=grid)
    assert not tuner.cache
    assert device == "cpu" or "cubin" in compiled.asm


def test_the_best_config_has_the_lowest_timing(device, pool):
    kernel = tuned(pool, [config for warps in range(3) for config in blocks(512, 1024, num_warps=1 << warps)])
    kernel[grid](torch.zeros(SIZE, device=device), SIZE)
    assert min(kernel.configs_timings, key=kernel.configs_timings.get) is kernel.best_config
    assert list(kernel.configs_timings) == kernel.configs


def test_triton_print_autotuning_prints_the_winner(compare_with_triton, device, monkeypatch, capsys):
    def scenario(autotune):
        tuner = autotune(blocks(256, 512), ["size"])(triton.jit(fill))
        tuner[grid](torch.zeros(SIZE, device=device), SIZE, 1.0)
        return tuner, capsys.readouterr().out.splitlines()[-1]

    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    assert compare_with_triton(scenario).startswith("best config selected: BLOCK: 256")


@pytest.mark.skipif(not hasattr(triton.knobs.autotuning, "listener"), reason="Triton has it from 3.8")
def test_tritons_listener_is_called_for_a_search_and_for_a_hit(device, pool, monkeypatch):
    heard = []
    monkeypatch.setattr(triton.knobs.autotuning, "listener", lambda **facts: heard.append(facts))
    for force in (True, False):
        kernel = tuned(pool, blocks(256, 512), force=force)
        kernel[grid](torch.zeros(SIZE, device=device), SIZE)
        assert heard[-1]["fn"] == kernel.fn
        assert heard[-1]["best_config"] == kernel.best_config
    assert [(facts["cache_hit"], facts["duration"] is None) for facts in heard] == [(False, False), (True, True)]


@pytest.mark.slow
def test_a_search_works_on_autograds_thread_and_in_a_forked_child(device, tmp_path):
    source = f"""
    import os, torch, tunepool
    from kernels import SIZE, blocks, grid, tuned

    kernel = tuned(None, blocks(512, 1024))

    class Plus(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            gradient = gradient.clone()
            kernel[grid](gradient, SIZE)
            return gradient

    x = torch.zeros(SIZE, device={device!r}, requires_grad=True)
    Plus.apply(x).sum().backward()
    assert x.grad.tolist() == [2] * SIZE
    child = os.fork()
    if child == 0:
        if not x.is_cuda:  # CUDA does not survive a fork.
            for size in (SIZE, 10):
                kernel[grid](x.grad, size)
            assert x.grad.tolist() == [4] * 10 + [3] * (SIZE - 10)
        raise SystemExit
    assert os.waitpid(child, 0)[1] == 0
    kernel[grid](x.grad, 20)
    assert x.grad.tolist() == [3] * 20 + [2] * (SIZE - 20)
    """
    assert run_script(tmp_path, source)[1].count("best is") == (3 if device == "cpu" else 2)


def test_a_key_that_keeps_changing_is_named_once(device, pool, caplog):
    kernel = tuned(pool, blocks(512, 1024), do_bench=once, check=None)
    x = torch.zeros(SIZE, device=device)
    for size in range(2, 14):
        kernel[grid](x, size)
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "the key argument size has had 10 values" in warning
    assert 'buckets={"size"' in warning


@pytest.mark.parametrize(
    ("buckets", "keys"), [([100, 10], [10, 100, float("inf")]), (lambda size: size > 150, [False, True])]
)
def test_buckets_limit_the_number_of_searches(device, pool, buckets, keys, caplog):
    kernel = tuned(pool, blocks(512, 1024), buckets={"size": buckets})
    x = torch.zeros(SIZE, device=device)
    for size in range(1, 201):
        kernel[grid](x, size)
    assert [key[0] for key in kernel.cache] == keys
    assert caplog.text.count("best is") == len(keys)
    assert "key argument" not in caplog.text
    assert x[:201].tolist() == list(range(200, -1, -1))
