"""The searches of `torch.compile` go through the pool. Without a GPU, Inductor's kernels run in the interpreter."""

import gc
import json
import math
import re
import sys
import weakref

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional

import simulated_gpu
import tunepool
from kernels import CRASHER, SIZE, add_one, blocks, grid
from support import run_script, tunepool_command
from tunepool.runtime.triton.kernels import is_interpreted


@pytest.fixture
def compiled(device, default_pool, monkeypatch, tmp_path):
    """Return the module `compiled`, with Inductor set up on empty caches and an empty store."""
    if is_interpreted(tl.zeros) != (device == "cpu"):
        pytest.skip("Inductor's kernels call Triton's own, which `make test-inductor` has interpreted from the start")
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
    from torch._inductor.utils import fresh_cache

    import compiled
    from tunepool.api.inductor import fallback, first_launch

    tunepool_command(default_pool._home, "results", "clear", "--all", status=None)
    monkeypatch.setattr(first_launch, "demand", first_launch.Demand())
    monkeypatch.setattr(fallback, "_announced", set())
    torch.compiler.reset()
    kernel_side_table.reset_table()  # older versions of torch keep the autotuners of earlier tests
    torch.manual_seed(0)
    with compiled.set_up(monkeypatch.setattr, device), fresh_cache(dir=tmp_path, delete=False):
        yield compiled
    tunepool.uninstall()


def forget_compiled_code():
    """Leave only tunepool's store, as in a new process with an empty cache of Inductor's."""
    from torch._inductor.utils import fresh_cache

    torch.compiler.reset()
    return fresh_cache()


def summaries(caplog):
    return [message for message in caplog.messages if ": best is " in message]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tunepool" and record.levelno > 20]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


# Templates.

OPERATORS = {
    "mm": (lambda a, b: (a @ b).relu(), [(32, 32), (32, 32)]),
    "addmm": (torch.addmm, [(32,), (32, 32), (32, 32)]),
    "bmm": (torch.bmm, [(2, 32, 32), (2, 32, 32)]),
    "convolution": (lambda x, weight: functional.conv2d(x, weight, padding=1), [(2, 16, 8, 8), (16, 16, 3, 3)]),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_templates_choices_are_checked_against_the_library_call(compiled, device, name, caplog, monkeypatch):
    if device == "cpu" and name in ("bmm", "convolution"):
        pytest.skip("this template needs a GPU")
    function, shapes = OPERATORS[name]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    seen = compiled.watch_templates(monkeypatch.setattr)
    tunepool.install()
    assert_close(torch.compile(function, mode=compiled.MAX_AUTOTUNE)(*inputs), function(*inputs))
    (timings,) = seen
    assert name in timings and len(timings) >= 3 and all(map(math.isfinite, timings.values()))
    assert "as fast as the baseline" in summaries(caplog)[0] and "verified by reference" in summaries(caplog)[0]
    assert warnings(caplog) == []


def test_a_choice_that_crashes_hangs_or_is_wrong_is_skipped_and_remembered(
    compiled, device, default_pool, caplog, monkeypatch
):
    compiled.plant_in_templates(
        monkeypatch.setattr,
        crashes=lambda source: compiled.with_statement(source, compiled.CRASH),
        hangs=lambda source: compiled.with_statement(source, compiled.HANG[device]),
        is_wrong=lambda source: source.replace("acc = tl.zeros(", "acc = 1 + tl.zeros("),
        is_no_python=lambda source: compiled.with_statement(source, "tl.no_such_function()"),
    )
    seen = compiled.watch_templates(monkeypatch.setattr)
    a, b = torch.randn(2, 32, 32, device=device)
    tunepool.install(timeout=2)
    assert_close(torch.compile(torch.mm, mode=compiled.MAX_AUTOTUNE)(a, b), a @ b)
    assert {name for name, time in seen[0].items() if math.isinf(time)} == {
        "crashes",
        "hangs",
        "is_wrong",
        "is_no_python",
    }
    (stored,) = json.loads(tunepool_command(default_pool._home, "results", "show", "--json"))
    assert stored["origin"] == "inductor"
    assert {trial["status"] for trial in stored["trials"]} >= {"ok", "crashed", "timeout", "wrong_result"}


def test_the_store_answers_for_a_template_that_inductor_has_forgotten(compiled, device, caplog, monkeypatch):
    compiled.plant_in_templates(monkeypatch.setattr, crashes=lambda text: compiled.with_statement(text, compiled.CRASH))
    seen = compiled.watch_templates(monkeypatch.setattr)
    a, b = torch.randn(2, 32, 32, device=device)
    tunepool.install()
    torch.compile(torch.mm, mode=compiled.MAX_AUTOTUNE)(a, b)
    monkeypatch.setattr("tunepool.search.session.Session.run", None)
    with forget_compiled_code():
        assert_close(torch.compile(torch.mm, mode=compiled.MAX_AUTOTUNE)(a, b), a @ b)
    assert "stored result" in summaries(caplog)[-1]
    assert [timings["crashes"] for timings in seen] == [math.inf, math.inf]


def test_a_templates_times_are_on_the_scale_of_inductors_own_timer(compiled, device, monkeypatch):
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    timed = []
    monkeypatch.setattr(AlgorithmSelectorCache, "benchmark_choice", lambda choice, _: timed.append(choice.name) or 7.0)
    seen = compiled.watch_templates(monkeypatch.setattr)
    tunepool.install()
    torch.compile(torch.mm, mode=compiled.MAX_AUTOTUNE)(*torch.randn(2, 32, 32, device=device))
    (timings,) = seen
    fastest = min(timings, key=timings.get)
    assert [name.removesuffix("_0") for name in timed] == [fastest]
    assert timings[fastest] == pytest.approx(7.0)


def test_a_template_is_left_to_inductor_if_the_pool_fails(compiled, device, caplog, monkeypatch):
    def fail(*_, **__):
        raise OSError("no space left")

    monkeypatch.setattr("tunepool.search.session.Session.run", fail)
    seen = compiled.watch_templates(monkeypatch.setattr)
    a, b = torch.randn(2, 32, 32, device=device)
    tunepool.install()
    assert_close(torch.compile(lambda a, b: (a @ b, a[:16] @ b), mode=compiled.MAX_AUTOTUNE)(a, b)[0], a @ b)
    assert len(seen) == 2 and all(math.isfinite(time) for timings in seen for time in timings.values())
    assert warnings(caplog) == [
        "triton_mm is left to Inductor, unprotected and unchecked: the pool cannot be used: no space left"
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_flex_attention_is_tuned_on_the_inputs_of_inductors_generators(compiled, device, caplog, monkeypatch):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    inputs = [torch.randn(2, 4, 256, 64, device=device, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 256, 256)
    tunepool.install()
    actual = torch.compile(flex_attention, mode=compiled.MAX_AUTOTUNE)(*inputs, block_mask=mask)
    expected = functional.scaled_dot_product_attention(*inputs, is_causal=True)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))
    forward, backward = [line for line in summaries(caplog) if line.startswith("triton_flex_attention")]
    assert "verified by majority" in forward and "verified by majority" in backward
    assert warnings(caplog) == []


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_templates_with_a_workspace_and_cuda_graphs_work(compiled, device, caplog, monkeypatch):
    seen = compiled.watch_templates(monkeypatch.setattr)
    a, b = torch.randn(2, 256, 256, device=device, dtype=torch.float16) / 16

    def function(a, b):
        return compiled.three_kernels((a @ b).flatten())

    tunepool.install()
    options = torch._inductor.list_mode_options("max-autotune") | {"triton.enable_persistent_tma_matmul": True}
    graphed = torch.compile(function, options=options)
    for _ in range(3):  # a warm-up, a capture and a replay
        assert_close(graphed(a, b), function(a, b))
    assert any("tma" in name and math.isfinite(time) for name, time in seen[0].items())
    assert len(summaries(caplog)) >= 3
    assert warnings(caplog) == []


# Pointwise kernels and reductions.


def test_a_descent_passes_over_neighbours_that_crash_or_are_wrong(compiled, device, default_pool, caplog, monkeypatch):
    # The kernels of 128 and 64 elements start with one block, so each has a neighbour with two.
    crash = f"if XBLOCK == 64 and tl.num_programs(0) == 2: {compiled.CRASH}"
    skip = "if XBLOCK == 32 and tl.num_programs(0) == 2 and tl.program_id(0) == 1: return"
    compiled.plant_in_pointwise_kernels(monkeypatch.setattr, f"{crash}\n    {skip}")
    # With the other tests' input, an output's recycled memory could hold the answer, and hide the skipped block.
    x = torch.rand(256, device=device)
    tunepool.install()
    assert_close(torch.compile(compiled.three_kernels, mode=compiled.MAX_AUTOTUNE)(x), compiled.three_kernels(x))
    assert len(summaries(caplog)) == 3 and all("verified by majority" in line for line in summaries(caplog))
    stored = json.loads(tunepool_command(default_pool._home, "results", "show", "--json"))
    assert {trial["status"] for each in stored for trial in each["trials"]} == {"ok", "crashed", "wrong_result"}


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_kernel_that_inductor_times_for_a_fusion_is_searched_in_the_pool(compiled, device, caplog):
    tunepool.install()
    torch.compile(lambda a, b: (a @ b).relu(), mode=compiled.MAX_AUTOTUNE)(*torch.randn(2, 32, 32))
    # Inductor names a kernel only once it is part of the graph.
    assert any(line.startswith("triton_ (x=1024)") for line in summaries(caplog))


def test_reductions_and_updates_in_place_happen_once(compiled, device, caplog):
    def function(x, total):
        total += x.sum(1)
        return x.sum(0), x.flatten()[:8].cumsum(0)

    x = torch.randn(4, 16, device=device)
    totals = torch.ones(2, 4, device=device).unbind()
    expected = function(x, totals[0].clone())
    total = totals[1].clone()
    tunepool.install()
    assert_close(torch.compile(function, mode=compiled.MAX_AUTOTUNE)(x, total), expected)
    assert_close(total, 1 + x.sum(1))
    assert len(summaries(caplog)) == 3
    assert warnings(caplog) == []


def test_a_search_keeps_none_of_the_programs_tensors_alive(compiled, device, caplog):
    x = torch.randn(256, device=device)
    tunepool.install()
    gc.disable()  # CUDA graphs refuse to be recorded while a tensor of theirs waits for a collection
    try:
        outputs = [weakref.ref(each) for each in torch.compile(compiled.three_kernels, mode=compiled.MAX_AUTOTUNE)(x)]
        assert [each() for each in outputs] == [None] * 3
    finally:
        gc.enable()
    assert len(summaries(caplog)) == 3


def test_a_descents_pick_is_saved_and_later_launches_run_nothing_of_ours(compiled, device, caplog, monkeypatch):
    saved = compiled.watch_saved_picks(monkeypatch.setattr)
    tunepool.install()
    torch.compile(compiled.three_kernels, mode=compiled.MAX_AUTOTUNE)(torch.randn(256, device=device))
    assert len(saved) == 3
    for (kernel, (config, is_final)), line in zip(saved.items(), summaries(caplog), strict=True):
        assert is_final and config.found_by_coordesc
        assert f"'XBLOCK': {config.kwargs['XBLOCK']}, 'num_warps': {config.num_warps}," in line
        assert (kernel.configs or [kernel.launchers[0].config]) == [config]
        assert "run" not in vars(kernel)


@pytest.mark.parametrize(("mode", "function"), [("default", "three_kernels"), ("max-autotune-no-cudagraphs", None)])
def test_little_work_starts_no_search(compiled, device, mode, function, caplog, monkeypatch):
    monkeypatch.setattr("tunepool.search.session.Session.run", None)
    function = getattr(compiled, function) if function else lambda x: x.sin() + 1
    x = torch.randn(256, device=device)
    tunepool.install()
    assert_close(torch.compile(function, mode=mode)(x), function(x))
    assert summaries(caplog) == warnings(caplog) == []


def test_little_work_still_gets_its_stored_winners(compiled, device, caplog, monkeypatch):
    from tunepool.api.inductor import first_launch

    x = torch.randn(256, device=device)
    tunepool.install()
    first_launch.demand.note_that_a_pool_pays()
    torch.compile(torch.sin, mode=compiled.MAX_AUTOTUNE)(x)
    monkeypatch.setattr(first_launch, "demand", first_launch.Demand())
    monkeypatch.setattr("tunepool.search.session.Session.run", None)
    with forget_compiled_code():
        assert_close(torch.compile(torch.sin, mode=compiled.MAX_AUTOTUNE)(x), x.sin())
    assert ["stored result" in line for line in summaries(caplog)] == [False, True]


def test_a_descent_that_fails_does_not_leave_inductor_its_bad_configs(compiled, device, caplog, monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    # This spoils the first config of the largest kernel.
    skip = "if XBLOCK == 256 and tl.num_programs(0) == 1: return"
    compiled.plant_in_pointwise_kernels(monkeypatch.setattr, skip)
    monkeypatch.setattr("tunepool.search.search.Search._conclude", fail)
    x = torch.randn(256, device=device)
    tunepool.install()
    assert_close(torch.compile(compiled.three_kernels, mode=compiled.MAX_AUTOTUNE)(x), compiled.three_kernels(x))
    assert any(line.endswith("the pool cannot be used: no space left") for line in warnings(caplog))


@pytest.mark.parametrize("wrapper", ["cpp_wrapper", "fx_wrapper"])
def test_a_graph_with_another_wrapper_is_left_to_inductor(compiled, device, wrapper, caplog, monkeypatch):
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    ((name, source),) = compiled.sources_of(torch.sin, torch.zeros(256, device=device)).items()
    tunepool.install()
    with config.patch({wrapper: True}):
        assert "run" not in vars(AsyncCompile().triton(name, source))
    (warning,) = warnings(caplog)
    assert warning.endswith(f"its graph is compiled with {wrapper}")


def test_a_kernel_that_precompile_saves_is_left_to_inductor(compiled, device, caplog):
    from torch._inductor.async_compile import AsyncCompile

    runtime_cache = pytest.importorskip("torch.compiler._runtime_cache", reason="needs torch 2.16")
    ((name, source),) = compiled.sources_of(torch.sin, torch.zeros(256, device=device)).items()
    tunepool.install()
    with runtime_cache.capture_scope():
        assert "run" not in vars(AsyncCompile().triton(name, source))
    (warning,) = warnings(caplog)
    assert "torch.compiler.precompile" in warning


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_suppress_errors_still_turns_to_eager_code(compiled, device, caplog, monkeypatch):
    x = torch.randn(256, device=device)
    tunepool.install()
    with torch._dynamo.config.patch(suppress_errors=True):
        torch.compile(compiled.three_kernels, mode=compiled.MAX_AUTOTUNE)(x)
        assert len(summaries(caplog)) == 3
        compiled.plant_in_pointwise_kernels(monkeypatch.setattr, "tl.no_such_function()")
        assert_close(torch.compile(torch.tanh, mode=compiled.MAX_AUTOTUNE)(x), x.tanh())
    assert "its first config does not compile" in warnings(caplog)[-1]


def test_a_settings_file_reaches_generated_kernels(compiled, device, caplog, monkeypatch, tmp_path):
    settings = tmp_path / "settings.toml"
    settings.write_text('[kernels."triton_mm"]\nskip = true\n[kernels."triton_poi_*"]\ncheck = false\n')
    monkeypatch.setenv("TUNEPOOL_SETTINGS", str(settings))
    a = torch.randn(16, 16, device=device)
    tunepool.install()
    torch.compile(lambda a, x: (a @ a, compiled.three_kernels(x)), mode=compiled.MAX_AUTOTUNE)(a, a.flatten().clone())
    assert [line.startswith("triton_poi") and "checks are off" in line for line in summaries(caplog)] == [True] * 3


def test_a_pool_compiles_ahead_the_very_binaries_that_inductor_would(cpu_pool, monkeypatch, tmp_path):
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.utils import fresh_cache

    import compiled
    from tunepool.api.inductor import first_launch

    x, out = torch.zeros(2, 256)
    with fresh_cache(dir=tmp_path, delete=False), config.patch(compile_threads=1):
        ((name, source),) = compiled.sources_for_an_h100(lambda x: x.sin(), x).items()
        simulated_gpu.be_inductors_caller(monkeypatch, cpu_pool)
        monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
        monkeypatch.setattr(first_launch.demand, "repays_a_pool", True)
        tunepool.install(force=True, check=simulated_gpu.CHECK_THAT_PLUGS_IN)
        try:
            monkeypatch.delenv("TRITON_INTERPRET", raising=False)
            with config.patch(compile_threads=2):  # with these, loading a graph compiles what is left
                scope = {name: AsyncCompile().triton(name, source)}
                AsyncCompile().wait(scope)
            kernel = scope[name]
            assert kernel.compile_results == []
            _, descent, _ = kernel.run.args
            descent._ahead.run()
            hits = []
            monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
            starts = [kernel._precompile_config(each) for each in kernel.configs]
            winner = descent.winner((x, out, 256), may_use_a_pool=True)
            kernel._precompile_config(winner)
        finally:
            tunepool.uninstall()
    assert hits == [True] * (len(starts) + 1)
    assert winner.num_warps == 1  # which is the fastest on the simulated GPU, and no config at the start has it


# The user's own kernels.


def launching(kernel):
    def twice_plus_one(x):
        y = 2 * x
        kernel[grid](y, SIZE)
        return y

    return twice_plus_one


@pytest.mark.parametrize("autotune", [triton.autotune, tunepool.autotune], ids=["installed", "decorator"])
def test_a_users_kernel_survives_a_crash_and_shares_its_result_with_eager_code(
    compiled, device, autotune, caplog, monkeypatch
):
    def new_kernel():
        configs = [triton.Config({"BLOCK": size, "STRAY": 0}) for size in (512, 1024)]
        return autotune([*configs, CRASHER], ["size"])(triton.jit(add_one))

    if autotune is triton.autotune:
        tunepool.install()
    kernel = new_kernel()
    x = torch.ones(SIZE, device=device)
    assert compiled.compile_with_users_kernel(launching(kernel), kernel, monkeypatch.setattr)(x).tolist() == [3] * SIZE
    assert "add_one: 1 x crashed" in caplog.text
    assert launching(new_kernel())(x).tolist() == [3] * SIZE
    searched, stored = summaries(caplog)
    assert "verified by majority" in searched and "stored result" in stored


def scale(x, out, bias, size, stride, FACTOR: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets * stride, mask=offsets < size) * FACTOR
    if bias is not None:
        values += tl.load(bias)
    tl.store(out + offsets, values + (BLOCK > 256) + EVEN, mask=offsets < size)


def test_a_users_reference_and_heuristics_hold_inside_a_graph(compiled, device, caplog, monkeypatch):
    check = tunepool.Check(lambda x, out, FACTOR, **_: out.copy_(x * FACTOR))
    heuristics = triton.heuristics({"EVEN": lambda args: args["size"] % args["BLOCK"] == 0})
    # Most configs are wrong alike, so only the reference can find the sound one.
    kernel = tunepool.autotune(blocks(256, 512, 1024), ["size"], check=check)(heuristics(triton.jit(scale)))

    def function(x):
        out = torch.empty_like(x)
        kernel[grid](x, out, None, SIZE, 1, FACTOR=3)
        return out

    x = torch.randn(SIZE, device=device)
    assert_close(compiled.compile_with_users_kernel(function, kernel, monkeypatch.setattr)(x), 3 * x)
    assert re.search("best is BLOCK: 256.*verified by reference", summaries(caplog)[0])


def triple(x, out, size, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 3):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, mask=offsets < size) * FACTOR + (BLOCK > 512), mask=offsets < size)


def multiplies_by(factor):
    return tunepool.Check(lambda x, out, **_: out.copy_(x * factor))


@pytest.fixture
def result_in_a_graph(compiled, device, monkeypatch):
    """Return a function that compiles a launch of `triple` on ones, and gives the set of the output's values."""

    def result(kernel, *args, **kwargs):
        def function(x):
            out = torch.empty_like(x)
            kernel[grid](x, out, *args, **kwargs)
            return out

        function = compiled.compile_with_users_kernel(function, kernel, monkeypatch.setattr)
        return set(function(torch.ones(SIZE, device=device)).tolist())

    return result


# On a GPU, torch 2.11 cannot compile a launch that relies on a default.
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_config_that_leaves_a_parameter_to_its_default_is_not_taken_for_another(result_in_a_graph, device):
    configs = [triton.Config({"BLOCK": 512, "FACTOR": 4}), triton.Config({"BLOCK": 512})]
    kernel = tunepool.autotune(configs, ["size"], check=multiplies_by(3))(triton.jit(triple))
    assert result_in_a_graph(kernel, SIZE) == {3}


ONE_STAGE = [triton.Config({"BLOCK": size}, num_stages=1) for size in (1024, 2048, 512)]


def with_one_stage(configs, positional, **keywords):
    assert keywords["size"] == SIZE  # as the program has passed it, which the graph does not say
    return ONE_STAGE


def test_the_configs_that_pruning_gave_the_graph_are_searched(result_in_a_graph, caplog):
    pruning = {"early_config_prune": with_one_stage}
    autotune = tunepool.autotune(blocks(128, 256), ["size"], check=multiplies_by(3), prune_configs_by=pruning)
    assert result_in_a_graph(autotune(triton.jit(triple)), size=SIZE, FACTOR=3) == {3}
    assert re.search("num_stages: 1.*verified by reference", summaries(caplog)[0])


def test_autotuners_that_share_a_source_do_not_share_a_reference(result_in_a_graph, caplog):
    for factor in (3, 5):
        kernel = tunepool.autotune(blocks(256, 512), ["size"], check=multiplies_by(factor))(triton.jit(triple))
        assert result_in_a_graph(kernel, SIZE, FACTOR=factor) == {factor}
    (warning,) = warnings(caplog)
    assert warning.startswith("triple is searched without the key and options of its autotuner")


@pytest.mark.parametrize("autotune", [triton.autotune, tunepool.autotune], ids=["installed", "decorator"])
def test_a_users_kernel_that_inductor_has_renamed_is_still_checked(result_in_a_graph, autotune, caplog):
    if autotune is triton.autotune:
        tunepool.install()
    kernel = autotune(blocks(1024, 128, 256, 512), ["size"])(triton.jit(triple))
    with torch._inductor.config.patch({"triton.unique_user_kernel_names": True}):
        assert result_in_a_graph(kernel, SIZE, FACTOR=3) == {3}
    assert "triple_0: 1 x wrong_result" in caplog.text
    assert "no single autotuner has this copy's source" in warnings(caplog)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_winner_on_made_up_inputs_does_not_become_the_autotuners(result_in_a_graph, device, caplog):
    kernel = tunepool.autotune(blocks(1024, 128, 256, 512), ["size"])(triton.jit(triple))
    with torch._inductor.config.patch({"triton.autotune_at_compile_time": True}):
        assert result_in_a_graph(kernel, SIZE, FACTOR=3) == {3}
    assert kernel.cache == {}
    assert "Inductor has made up its inputs" in warnings(caplog)[0]


def test_a_pick_whose_first_launch_fails_stays_out_of_inductors_cache(compiled, result_in_a_graph, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("it has failed")

    saved = compiled.watch_saved_picks(monkeypatch.setattr)
    monkeypatch.setattr("torch._inductor.runtime.triton_heuristics.CachingAutotuner.run", fail)
    with pytest.raises(RuntimeError, match="it has failed"):
        result_in_a_graph(tunepool.autotune(blocks(256, 512), ["size"])(triton.jit(triple)), SIZE)
    assert saved == {}


# Turning the adapter on and off.


def inductors_methods():
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.triton import TritonScheduling
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    return [dict(vars(owner)) for owner in (AlgorithmSelectorCache, AsyncCompile, TritonScheduling)]


@pytest.fixture
def uninstalled():
    tunepool.uninstall()
    yield
    tunepool.uninstall()


def test_uninstall_gives_inductor_its_methods_back(uninstalled):
    before = inductors_methods()
    tunepool.install()
    tunepool.install()
    assert inductors_methods() != before
    tunepool.uninstall()
    assert inductors_methods() == before


def test_a_variable_turns_the_adapter_off(uninstalled, monkeypatch):
    before = inductors_methods()
    monkeypatch.setenv("TUNEPOOL_INDUCTOR", "0")
    tunepool.install()
    assert inductors_methods() == before
    monkeypatch.setenv("TUNEPOOL_INDUCTOR", "never")
    with pytest.raises(ValueError, match="TUNEPOOL_INDUCTOR must be 1 or 0, not 'never'"):
        tunepool.install()


@pytest.mark.parametrize("version", ["2.9.1", "2.99.0a0+git1234567"])
def test_an_unknown_torch_is_left_alone_with_one_warning(uninstalled, version, caplog, monkeypatch):
    before = inductors_methods()
    monkeypatch.setattr(torch, "__version__", version)
    tunepool.install()
    tunepool.install()
    assert inductors_methods() == before
    (warning,) = warnings(caplog)
    assert f"this is torch {version}, and tunepool knows 2.10 to" in warning


def test_a_torch_that_lacks_a_method_is_left_alone(uninstalled, caplog, monkeypatch):
    monkeypatch.delattr("torch._inductor.codegen.triton.TritonScheduling.benchmark_codegened_module")
    before = inductors_methods()
    tunepool.install()
    assert inductors_methods() == before
    (warning,) = warnings(caplog)
    assert "lacks one of the methods that tunepool replaces: KeyError('benchmark_codegened_module')" in warning


@pytest.mark.slow
def test_install_imports_nothing_of_inductors_and_hooks_it_once_it_is_imported(tmp_path):
    source = """
        import importlib.util, sys, tunepool
        tunepool.install()
        print("torch" in sys.modules)
        importlib.util.find_spec("torch._inductor.select_algorithm")
        import torch._inductor.select_algorithm
        from tunepool.api.inductor import hooks
        print("triton" in hooks.displaced, hooks._watcher in sys.meta_path, "tunepool.search.search" in sys.modules)
    """
    assert run_script(tmp_path, source)[0].split() == ["False", "True", "False", "False"]


@pytest.mark.gpu
@pytest.mark.slow
def test_a_second_run_needs_neither_a_pool_nor_the_store(tmp_path):
    source = """
        import compiled, kernels, torch, triton, tunepool.pool.job
        from torch._inductor.runtime.hints import DeviceProperties
        torch._inductor.config.test_configs.max_mm_configs = 3
        # With so few registers, Inductor would try a smaller block beside any reduction's config.
        real = DeviceProperties.create(torch.device("cuda", 0))
        DeviceProperties.create = lambda device: real._replace(regs_per_multiprocessor=4096)
        configs = [triton.Config({"BLOCK": size, "STRAY": 0}) for size in (512, 1024)]
        kernel = triton.autotune([*configs, kernels.CRASHER], ["size"])(triton.jit(kernels.add_one))

        def function(a, wide):
            y = (a @ a).flatten()
            kernel[kernels.grid](y, kernels.SIZE)
            return y, compiled.three_kernels(y), wide.sum(1)

        inputs = torch.eye(32, device="cuda"), torch.randn(4096, 4096, device="cuda")
        y, _, _ = torch.compile(function, mode=compiled.MAX_AUTOTUNE)(*inputs)
        own_searches = [name for name in torch._dynamo.utils.compilation_time_metrics if "CachingAutotuner." in name]
        print(y.sum().item(), len(own_searches), bool(tunepool.pool.job._sockets))
    """
    run = (sys.executable, "-m", "tunepool", "run", "--")
    outputs = []
    for store in ("first", "second"):
        variables = {"TUNEPOOL_HOME": str(tmp_path / store), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
        output, errors = run_script(tmp_path, source, env=variables, wrapper=run)
        outputs.append((output.split(), errors.count("best is")))
    assert outputs == [(["1032.0", "0", "True"], 6), (["1032.0", "0", "False"], 0)]
