"""Tests of the cuTile adapter with the real cuTile and its compiler, on a GPU or on a simulated CUDA driver."""

import dataclasses
import gc
import json
import logging
import os
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import numpy
import pytest
import torch

import simulated_cutile
import tunepool
from simulated_cutile import ADDS_TWO, HANGS, NO_FLAW, OUT_OF_BOUNDS
from support import PATIENCE, run_script, tunepool_command
from tunepool.compat import autotune_launch, clear_autotune_cache, exhaustive_search

ct = pytest.importorskip("cuda.tile")
EXAMPLE = Path(__file__).parents[2] / "examples" / "cutile_matmul.py"
SIZE = 256
NO_POWER_OF_TWO = (24, NO_FLAW)  # a config is a tile size and a flaw
simulated = pytest.param("cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="cuTile loads one driver"))
only_simulated = pytest.mark.parametrize("device", [simulated], indirect=True)


@pytest.fixture(scope="session")
def tile_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cutile"))


@pytest.fixture(params=[simulated, pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, tile_cache):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", tile_cache)
    if request.param == "cpu":
        simulated_cutile.install_in_caller(monkeypatch.setattr)
    return request.param


@pytest.fixture
def x(device, default_pool):
    clear_autotune_cache()
    return torch.zeros(SIZE, device=device)


def kernel_of(function, **hints):
    """Return a cuTile kernel that brings the simulated driver to the workers, unless there is a GPU."""
    if not torch.cuda.is_available():
        function.driver_installer = simulated_cutile.DriverInstaller()
    return ct.kernel(function, **hints)


@ct.function
def increment(flaw):
    return 2 if flaw == ADDS_TWO else 1


@kernel_of
def add_one(x, TILE: ct.Constant[int], FLAW: ct.Constant[int]):
    tile = ct.load(x, (ct.bid(0),), (TILE,))
    if FLAW == OUT_OF_BOUNDS:
        x.get_raw_memory().store_offset(ct.arange(TILE, dtype=ct.int64) + (1 << 40), tile)
    ct.store(x, (ct.bid(0),), tile + increment(FLAW))


def tuner_args(x, **changes):
    """Return the arguments of either tuner that launch `add_one` on `x`, with these changes."""
    usual = {
        "grid_fn": lambda config: (ct.cdiv(SIZE, config[0]),),
        "kernel": add_one,
        "args_fn": lambda config: (x, *config),
    }
    return usual | changes


def failures_of(result):
    """Return the config, error type and status of each failure in a `TuningResult`."""
    return [(config, error_type, message.partition(":")[0]) for config, error_type, message in result.failures]


def test_the_winner_is_launched_once_despite_configs_that_fail_in_every_way(x, device, caplog, monkeypatch):
    monkeypatch.setattr("cuda.tile._compile.compile_cubin", None)  # the caller compiles nothing
    correct = [(tile, NO_FLAW) for tile in (8, 16, 128)]
    space = [(256, OUT_OF_BOUNDS), (256, ADDS_TWO), NO_POWER_OF_TWO, *correct]
    with caplog.at_level(logging.INFO, "tunepool"):
        result = autotune_launch(None, **tuner_args(x), search_space=space)
    assert x.tolist() == [1] * SIZE
    assert [config for config, _ in result.tuning_record] == correct
    assert result.tuned_config in correct
    if device == "cpu":
        assert result.tuned_config == (128, NO_FLAW)
    assert "1 x crashed" in caplog.text
    assert "1 x wrong_result" in caplog.text
    assert "1 x compile_error" in caplog.text


def test_the_tuned_kernel_has_its_hints_and_is_reused_without_a_compile(x, monkeypatch):
    monkeypatch.setattr("cuda.tile._compile.compile_cubin", None)  # the caller compiles nothing
    arguments = tuner_args(x, hints_fn=lambda config: {"occupancy": ct.ByTarget(sm_90=2)})
    space = [(128, NO_FLAW)]
    result = autotune_launch(None, **arguments, search_space=space)
    assert result.kernel._compiler_options.occupancy == ct.ByTarget(sm_90=2)
    ct.launch(torch.cuda.current_stream().cuda_stream, result.grid, result.kernel, (x, *result.tuned_config))
    again = autotune_launch(None, **arguments, search_space=space)
    assert again.cache_hit
    assert again.kernel is result.kernel
    assert x.tolist() == [3] * SIZE


def test_the_tuned_kernel_compiles_for_arguments_that_it_has_no_binary_for(x):
    result = autotune_launch(None, **tuner_args(x), search_space=[(128, NO_FLAW)])
    unaligned = torch.zeros(SIZE + 1, device=x.device)
    ct.launch(torch.cuda.current_stream().cuda_stream, result.grid, result.kernel, (unaligned[1:], 128, NO_FLAW))
    assert unaligned.tolist() == [0] + [1] * SIZE


def test_exhaustive_search_gives_cutiles_own_result(x, device, capsys):
    def grid_fn(config):
        tile = config[0]
        return (1, 70_000) if tile == 32 else (SIZE // tile,)

    def hints_fn(config):
        tile = config[0]
        return {"num_ctas": 3 if tile == 64 else None}

    space = [
        (8, NO_FLAW),
        (128, OUT_OF_BOUNDS),
        (128, NO_FLAW),
        NO_POWER_OF_TWO,
        (16, NO_FLAW),
        (32, NO_FLAW),  # its grid is too large
        (64, NO_FLAW),  # its hint is invalid
    ]
    result = exhaustive_search(space, None, grid_fn, add_one, lambda config: (x.clone(), *config), hints_fn)
    assert type(result) is ct.tune.TuningResult is tunepool.compat.TuningResult
    assert [each.config for each in result.successes] == [space[0], space[2], space[4]]
    assert any(each is result.best for each in result.successes)
    assert result.best.mean_us == min(each.mean_us for each in result.successes)  # a GPU's times can be equal
    assert result.best.num_samples > 1
    assert 0 <= result.best.error_margin_us < result.best.mean_us
    assert failures_of(result) == [
        (space[1], RuntimeError, "crashed"),
        (space[3], ct.TileTypeError, "compile_error"),
        (space[5], RuntimeError, "too_large"),
        (space[6], ValueError, "error"),
    ]
    assert capsys.readouterr().out.startswith("3 succeeded, 4 failed")
    assert not x.any()


def test_a_stored_timing_holds_only_for_the_same_launch(x):
    def best(blocks):
        arguments = tuner_args(x, grid_fn=lambda config: (blocks,))
        return exhaustive_search([(16, NO_FLAW), NO_POWER_OF_TWO], None, **arguments, quiet=True).best

    first = best(blocks=1)
    assert best(blocks=1) == first
    assert best(blocks=2) != first


def test_a_quiet_search_neither_prints_nor_logs(x, capsys, caplog):
    arguments = tuner_args(x, grid_fn=lambda config: (3,))  # no other test has this grid, so the first search runs
    with caplog.at_level(logging.INFO, "tunepool"):
        for _ in range(2):
            exhaustive_search([(16, NO_FLAW), NO_POWER_OF_TWO], None, **arguments, quiet=True)
    assert capsys.readouterr() == ("", "")
    assert not caplog.records


@pytest.mark.skipif(ct.__version__.startswith(("1.7.", "1.8.")), reason="this cuTile takes no dataclasses")
def test_each_config_may_have_its_own_kernel_with_its_own_containers_of_arguments(x):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        source: object
        scale: float

    def listed(out, pair, arrays, dtype: ct.Constant):
        ct.store(out, (0,), (ct.load(pair.source, (0,), (SIZE,)) * pair.scale).astype(dtype))

    def plain(out):
        ct.store(out, (0,), ct.ones((SIZE,), ct.float32))

    kernels = {"listed": kernel_of(listed, occupancy=2), "plain": kernel_of(plain)}

    def args_fn(name):
        if name == "plain":
            return (x,)
        pair = Pair(torch.full_like(x, 2), 0.5)
        return x, pair, (x + 1, x + 2), ct.float32

    result = exhaustive_search(list(kernels), None, lambda name: (1,), kernels.get, args_fn, quiet=True)
    assert not result.failures
    assert len(result.successes) == 2


def test_another_librarys_arrays_are_copied_and_keyed_like_tensors(x, device):
    class Array:
        base = None  # as in CuPy

        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, **options):
            asked_by_cutile = device == "cpu" and options.get("stream") is not None
            if asked_by_cutile:  # the simulated driver has patched this to claim that the memory is the GPU's
                return torch._C._to_dlpack(x)
            return x.__dlpack__(**options)

    result = autotune_launch(None, **tuner_args(Array()), search_space=[(16, NO_FLAW), (128, NO_FLAW)])
    assert result.key == (((SIZE,), (1,), "torch.float32"), "int", "int")
    assert x.tolist() == [1] * SIZE


@only_simulated
def test_deadlines_and_a_dying_compiler_have_cutiles_error_types(x, tmp_path, monkeypatch):
    from cuda.tile import _compile
    from cuda.tile.tune._tune_utils import TileLaunchTimeoutError

    # cuTile prefers the compiler of its own packages, so the kernel itself has to bring this one.
    compiler = tmp_path / "tileiras"
    compiler.write_text(f"""#!/bin/sh
    case "$*" in *-O1*) exec sleep 600;; *-O2*) kill -SEGV $$;; esac
    exec {_compile._find_compiler_bin().path} "$@"
    """)
    compiler.chmod(0o755)
    # This looks like a setting of the compiler's, so the workers that it reaches serve no other test.
    monkeypatch.setenv("CUDA_TILE_REPLACED", "1")

    class Replacement:
        def __reduce__(self):
            return exec, (f"from cuda.tile import _compile; _compile._find_compiler_bin().path = '{compiler}'",)

    monkeypatch.setattr(add_one._pyfunc, "replacement", Replacement(), raising=False)
    space = [(128, NO_FLAW, 3), (128, NO_FLAW, 1), (128, NO_FLAW, 2), (128, HANGS, 3)]  # with an optimization level
    arguments = tuner_args(x, args_fn=lambda config: (x, *config[:2]), hints_fn=lambda config: {"opt_level": config[2]})
    with ct.compiler_timeout(7):
        result = exhaustive_search(space, None, **arguments, single_run_timeout_sec=0.5, quiet=True)
    assert failures_of(result) == [
        (space[1], ct.TileCompilerTimeoutError, "compile_timeout"),
        (space[2], ct.TileCompilerExecutionError, "compile_crash"),
        (space[3], TileLaunchTimeoutError, "timeout"),
    ]


def test_an_edit_to_a_helper_or_an_annotation_misses_the_store(x):
    def is_stored(helper, annotation):
        def store(x, TILE, FLAW):
            ct.store(x, (0,), ct.full((16,), helper(), ct.float32))

        store.__annotations__["TILE"] = annotation
        return autotune_launch(None, **tuner_args(x, kernel=kernel_of(store)), search_space=[(16, NO_FLAW)]).cache_hit

    def one():
        return 1

    def two():
        return 2

    assert not is_stored(one, int)
    assert is_stored(one, int)
    assert not is_stored(two, int)
    assert not is_stored(one, ct.Constant[int])


def test_a_stored_cubin_is_not_launched_once_the_kernel_compiles_to_other_code(x, caplog):
    def launch(value):
        table = numpy.full(10_000, value)  # a fingerprint has a large array's layout, and not its contents

        def store(x):
            ct.store(x, (0,), ct.full((16,), ct.static_eval(float(table[0])), ct.float32))

        result = autotune_launch(None, lambda _: (1,), kernel_of(store), lambda _: (x,), search_space=[0])
        return result.cache_hit, result.kernel.files["kernel.cubin"]

    with caplog.at_level(logging.INFO, "tunepool"):
        _, old_cubin = launch(2.0)
        cache_hit, new_cubin = launch(3.0)
        assert not cache_hit
        assert new_cubin != old_cubin
        assert launch(3.0) == (True, new_cubin)
    assert caplog.text.count("searching again") == 1
    assert not x.is_cuda or x[0] == 3


@only_simulated
def test_a_kernel_that_compiles_differently_in_every_process_is_tuned_in_the_caller(x, caplog, monkeypatch):
    def store(x):
        ct.store(x, (0,), ct.full((16,), ct.static_eval(os.getpid()), ct.int32).astype(ct.float32))

    monkeypatch.setattr("triton.knobs.runtime.interpret", True)
    result = autotune_launch(None, lambda _: (1,), kernel_of(store), lambda _: (x,), search_space=[0])
    assert type(result.kernel) is ct.kernel  # and not the subclass that holds a worker's cubin
    assert "other code in this process" in caplog.text
    assert "tuning in this process" in caplog.text


Size = ct.Constant[int]


def test_a_kernel_may_have_a_list_argument_and_a_quoted_annotation_that_names_a_global(x):
    def first_of(out, arrays, TILE: "Size"):
        ct.store(out, (0,), ct.load(arrays[0], (0,), (TILE,)))

    args = (x, [x + 1, x + 2], SIZE)
    autotune_launch(None, lambda _: (1,), kernel_of(first_of), lambda _: args, search_space=[0])
    assert not x.is_cuda or x.tolist() == [1] * SIZE


def tuned_occupancy(x, kernel, **hints):
    arguments = tuner_args(x, kernel=kernel, hints_fn=lambda config: hints)
    result = autotune_launch(None, **arguments, search_space=[(128, NO_FLAW)])
    return result.kernel._compiler_options.occupancy


def test_a_kernel_keeps_its_own_hints_unless_the_config_replaces_them(x):
    hinted = add_one.replace_hints(occupancy=2)
    assert tuned_occupancy(x, add_one) is None
    assert tuned_occupancy(x, hinted) == 2
    assert tuned_occupancy(x, hinted, occupancy=4) == 4


def test_tuning_does_not_keep_a_kernel_alive(x):
    kernel = add_one.replace_hints(occupancy=8)  # no other test has this hint, so a search runs
    tuned_occupancy(x, kernel)
    tuned_occupancy(x, kernel, occupancy=4)
    reference = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert reference() is None


def test_a_reference_overrules_the_majority(x):
    space = [(8, NO_FLAW), (16, NO_FLAW), (128, ADDS_TWO)]
    check = tunepool.Check(lambda x, tile, flaw: x.add_(2))
    result = exhaustive_search(space, None, **tuner_args(x), check=check, quiet=True)
    assert result.best.config == space[2]
    assert failures_of(result) == [(space[0], RuntimeError, "wrong_result"), (space[1], RuntimeError, "wrong_result")]


def test_an_error_in_args_fn_fails_only_its_config(x):
    def args_fn(config):
        tile, flaw = config
        blocks = SIZE // tile
        return x, SIZE // blocks, flaw

    space = [(0, NO_FLAW), (128, NO_FLAW)]
    result = exhaustive_search(space, None, **tuner_args(x, args_fn=args_fn), quiet=True)
    assert result.best.config == space[1]
    assert failures_of(result) == [(space[0], ZeroDivisionError, "error")]


def test_a_new_process_launches_the_stored_cubin_with_no_pool_and_no_compile(device, tmp_path):
    source = f"""
        import cuda.tile as ct, cuda.tile._compile, simulated_cutile, psutil, torch
        from tunepool.compat import autotune_launch

        def add_one(x, TILE: ct.Constant[int], FLAW: ct.Constant[int]):
            ct.store(x, (0,), ct.load(x, (0,), (TILE,)) + 1)

        if {device!r} == "cpu":
            simulated_cutile.install_in_caller()
            add_one.driver_installer = simulated_cutile.DriverInstaller()
        cuda.tile._compile.compile_cubin = None
        x = torch.zeros(64, device={device!r})
        result = autotune_launch(None, lambda _: (1,), ct.kernel(add_one), lambda c: (x, c, 0), search_space=[64])
        has_children = bool(psutil.Process().children())
        print(f"cache_hit={{result.cache_hit}} has_children={{has_children}} sum={{int(x.sum())}}")
    """
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    environment = {"TUNEPOOL_HOME": str(tmp_path / "home"), "TMPDIR": str(temporary)}
    first, _ = run_script(tmp_path, source, env=environment)
    second, _ = run_script(tmp_path, source, env=environment)
    assert first.strip() == "cache_hit=False has_children=True sum=64"
    assert second.strip() == "cache_hit=True has_children=False sum=64"
    assert not list(temporary.glob("tmp*"))

    (shown,) = json.loads(tunepool_command(tmp_path / "home", "results", "show", "--json"))
    folder = Path(shown["best"]["folder"])
    assert (folder / "build-kernel.cubin").read_bytes().startswith(b"\x7fELF")
    assert (folder / "build-arch.txt").read_text() == ("90" if device == "cpu" else this_gpus_arch())
    assert "def add_one(" in (folder / "source.py").read_text()
    assert json.loads((folder / "launch.json").read_text())["arguments"]["TILE"] == 64


def this_gpus_arch():
    major, minor = torch.cuda.get_device_capability()
    return f"{major}{minor}"


@pytest.fixture
def cannot_isolate(device, monkeypatch):
    """Make every search fall back to this process."""
    if device == "cpu":
        monkeypatch.setattr("triton.knobs.runtime.interpret", True)  # the timer then uses the wall clock
    monkeypatch.setattr("tunepool.workloads.kernel.find_raw_pointer", lambda leaves, on_gpu: "x")


def test_in_the_fallback_each_call_applies_the_kernel_once(x, cannot_isolate, caplog):
    space = [(128, NO_FLAW), NO_POWER_OF_TWO]
    first = autotune_launch(None, **tuner_args(x), search_space=space)
    second = autotune_launch(None, **tuner_args(x), search_space=space)
    assert x.tolist() == [2] * SIZE
    assert "tuning in this process" in caplog.text
    assert first.kernel is second.kernel


def test_in_the_fallback_a_compile_error_keeps_cutiles_type(x, cannot_isolate):
    result = exhaustive_search([NO_POWER_OF_TWO, (128, NO_FLAW)], None, **tuner_args(x), quiet=True)
    ((_, error_type, message),) = result.failures
    assert result.best.config == (128, NO_FLAW)
    assert error_type is ct.TileTypeError
    assert "power of two" in message


@only_simulated
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"search_space": []}, ValueError, "empty"),
        ({"search_space": [NO_POWER_OF_TWO]}, ValueError, "^No valid config(?s:.*)power of two"),
        ({"kernel": 3}, TypeError, "must be under @cuda.tile.kernel"),
        ({"kernel": lambda config: add_one._pyfunc}, TypeError, r"kernel\(config\) must give"),
        ({"args_fn": None}, TypeError, "args_fn must be a function"),
        ({"args_fn": lambda config: (1, 2, 3, 4)}, TypeError, "4 arguments, and the kernel takes x, TILE, FLAW"),
        ({"args_fn": lambda config: (object(), *config)}, ValueError, "^No valid config(?s:.*)object"),
        ({"hints_fn": lambda config: {"num_warps": 4}}, ValueError, "^No valid config(?s:.*)num_warps"),
        ({"args_fn": lambda config: 1 / 0}, ValueError, "^No valid config(?s:.*)ZeroDivisionError in args_fn"),
        ({"check": True}, TypeError, "check must be"),
        ({"check": tunepool.Check(ignore="y")}, ValueError, "ignore names 'y'"),
        ({"single_run_timeout_sec": 0}, ValueError, "single_run_timeout_sec"),
        ({"stream": "default"}, TypeError, "stream must be"),
    ],
)
def test_bad_input_is_refused_with_its_cause(x, changes, error, message):
    arguments = tuner_args(x, search_space=[(16, NO_FLAW)], stream=None) | changes
    with pytest.raises(error, match=message):
        exhaustive_search(**arguments)


@only_simulated
def test_the_example_compiles_for_an_h100(x):
    example = runpy.run_path(str(EXAMPLE))
    example["matmul"]._pyfunc.driver_installer = simulated_cutile.DriverInstaller()
    a = torch.zeros(256, 256, dtype=torch.float16)
    space = example["SPACE"][-2:]
    result = exhaustive_search(space, None, **example["launch_of"](a, a + 1, a + 2), quiet=True)
    assert [each.config for each in result.successes] == space


@pytest.mark.gpu
def test_the_example_survives_its_faulting_config(tmp_path):
    environment = os.environ | {"TUNEPOOL_HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, EXAMPLE], env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stderr
    assert "16 succeeded, 1 failed" in run.stdout
    assert "right, with" in run.stdout
    assert "1 x crashed" in run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_both_tuners_take_cupys_arrays_and_streams(x):
    cupy = pytest.importorskip("cupy")
    array = cupy.zeros(SIZE, "float32")
    space = [(16, NO_FLAW), (128, NO_FLAW)]
    with cupy.cuda.Stream() as stream:
        autotune_launch(stream, **tuner_args(array), search_space=space)
        assert array.tolist() == [1] * SIZE
        result = exhaustive_search(space, stream, **tuner_args(array), flush_l2=False)  # this replays a CUDA graph
        assert len(result.successes) == 2
