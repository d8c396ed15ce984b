"""The real cuTile and its compiler: on a GPU, or over a driver on paper."""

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

import paper_cutile
import tunepool
from paper_cutile import ADDS_TWO, SOUND, SPINS, STRAYS
from support import PATIENCE, run_script, tunepool_command
from tunepool.compat import autotune_launch, clear_autotune_cache, exhaustive_search

ct = pytest.importorskip("cuda.tile")
EXAMPLE = Path(__file__).parents[2] / "examples" / "cutile_matmul.py"
SIZE = 256
NO_POWER_OF_TWO = 24, SOUND
paper = pytest.param("cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="cuTile loads one driver"))
only_on_paper = pytest.mark.parametrize("device", [paper], indirect=True)


@pytest.fixture(scope="session")
def tile_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cutile"))


@pytest.fixture(params=[paper, pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, tile_cache):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", tile_cache)
    if request.param == "cpu":
        paper_cutile.be_the_caller(monkeypatch.setattr)
    return request.param


@pytest.fixture
def x(device, default_pool):
    clear_autotune_cache()
    return torch.zeros(SIZE, device=device)


def kernel_of(function, **hints):
    if not torch.cuda.is_available():
        function.stowaway = paper_cutile.Stowaway()
    return ct.kernel(function, **hints)


@ct.function
def increment(flaw):
    return 2 if flaw == ADDS_TWO else 1


@kernel_of
def add_one(x, TILE: ct.Constant[int], FLAW: ct.Constant[int]):
    tile = ct.load(x, (ct.bid(0),), (TILE,))
    if FLAW == STRAYS:
        x.get_raw_memory().store_offset(ct.arange(TILE, dtype=ct.int64) + (1 << 40), tile)
    ct.store(x, (ct.bid(0),), tile + increment(FLAW))


def functions(x, kernel=add_one):
    return {"grid_fn": lambda config: (ct.cdiv(SIZE, config[0]),), "kernel": kernel, "args_fn": lambda c: (x, *c)}


def test_the_winner_is_launched_once_past_configs_that_fail_in_every_way(x, device, caplog, monkeypatch):
    monkeypatch.setattr("cuda.tile._compile.compile_cubin", None)  # nothing is compiled here
    sound = [(tile, SOUND) for tile in (8, 16, 128)]
    space = [(256, STRAYS), (256, ADDS_TWO), NO_POWER_OF_TWO, *sound]
    hints = {"hints_fn": lambda config: {"occupancy": ct.ByTarget(sm_90=2)}}
    with caplog.at_level(logging.INFO, "tunepool"):
        result = autotune_launch(None, **functions(x), **hints, search_space=space)
    assert x.tolist() == [1] * SIZE
    assert [config for config, _ in result.tuning_record] == sound
    assert result.tuned_config in (sound[-1:] if device == "cpu" else sound)
    assert all(words in caplog.text for words in ("1 x crashed", "1 x wrong_result", "1 x compile_error"))

    assert result.kernel._compiler_options.occupancy == ct.ByTarget(sm_90=2)
    ct.launch(torch.cuda.current_stream().cuda_stream, result.grid, result.kernel, (x, *result.tuned_config))
    again = autotune_launch(None, **functions(x), **hints, search_space=space)
    assert again.cache_hit and again.kernel is result.kernel
    assert x.tolist() == [3] * SIZE


def test_the_tuned_kernel_compiles_for_arguments_that_it_has_no_binary_for(x):
    result = autotune_launch(None, **functions(x), search_space=[(128, SOUND)])
    unaligned = torch.zeros(SIZE + 1, device=x.device)
    ct.launch(torch.cuda.current_stream().cuda_stream, result.grid, result.kernel, (unaligned[1:], 128, SOUND))
    assert unaligned.tolist() == [0] + [1] * SIZE


def test_exhaustive_search_gives_cutiles_own_result(x, device, capsys):
    space = [(8, SOUND), (128, STRAYS), (128, SOUND), NO_POWER_OF_TWO, (16, SOUND), (32, SOUND), (64, SOUND)]
    given = functions(x) | {"args_fn": lambda config: (x.clone(), *config)}
    given["grid_fn"] = lambda config: (1, 70_000) if config[0] == 32 else (SIZE // config[0],)
    given["hints_fn"] = lambda config: {"num_ctas": 3 if config[0] == 64 else None}
    result = exhaustive_search(space, None, **given)
    assert type(result) is ct.tune.TuningResult is tunepool.compat.TuningResult
    assert [each.config for each in result.successes] == [space[0], space[2], space[4]]
    assert result.best is min(result.successes, key=lambda each: each.mean_us)
    assert result.best.num_samples > 1 and 0 <= result.best.error_margin_us < result.best.mean_us
    assert [(config, kind, message.partition(":")[0]) for config, kind, message in result.failures] == [
        (space[1], RuntimeError, "crashed"),
        (space[3], ct.TileTypeError, "compile_error"),
        (space[5], RuntimeError, "too_large"),
        (space[6], ValueError, "error"),
    ]
    assert capsys.readouterr().out.startswith("3 succeeded, 4 failed")
    assert not x.any()


def test_a_stored_timing_holds_only_for_the_same_launch_and_quiet_is_quiet(x, capsys, caplog):
    def best(blocks):
        given = functions(x) | {"grid_fn": lambda config: (blocks,)}
        return exhaustive_search([(16, SOUND), NO_POWER_OF_TWO], None, **given, quiet=True).best

    with caplog.at_level(logging.INFO, "tunepool"):
        assert best(1) == best(1) != best(2)
    assert capsys.readouterr() == ("", "") and not caplog.records


@pytest.mark.skipif(ct.__version__.startswith(("1.7.", "1.8.")), reason="this cuTile takes no dataclasses")
def test_each_config_may_have_its_own_kernel_and_arguments_may_be_in_containers(x):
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
        pair = Pair(torch.full_like(x, 2), 0.5)
        return (x, pair, (x + 1, x + 2), ct.float32) if name == "listed" else (x,)

    result = exhaustive_search(list(kernels), None, lambda name: (1,), kernels.get, args_fn, quiet=True)
    assert not result.failures and len(result.successes) == 2


def test_another_librarys_arrays_are_copied_and_keyed_like_tensors(x, device):
    class Array:
        base = None  # as in CuPy

        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, **options):
            asked_by_cutile = device == "cpu" and options.get("stream") is not None
            return torch._C._to_dlpack(x) if asked_by_cutile else x.__dlpack__(**options)

    result = autotune_launch(None, **functions(Array()), search_space=[(16, SOUND), (128, SOUND)])
    assert result.key == (((SIZE,), (1,), "torch.float32"), "int", "int")
    assert x.tolist() == [1] * SIZE


@only_on_paper
def test_deadlines_and_a_dying_compiler_have_cutiles_error_types(x, tmp_path, monkeypatch):
    from cuda.tile import _compile
    from cuda.tile.tune._tune_utils import TileLaunchTimeoutError

    # cuTile prefers the compiler of its own packages, so the kernel itself has to bring this one.
    (compiler := tmp_path / "tileiras").write_text(f"""#!/bin/sh
    case "$*" in *-O1*) exec sleep 600;; *-O2*) kill -SEGV $$;; esac
    exec {_compile._find_compiler_bin().path} "$@"
    """)
    compiler.chmod(0o755)
    monkeypatch.setenv("CUDA_TILE_REPLACED", "1")  # a compiler's setting, so these workers serve no other test

    class Replacement:
        def __reduce__(self):
            return exec, (f"from cuda.tile import _compile; _compile._find_compiler_bin().path = '{compiler}'",)

    monkeypatch.setattr(add_one._pyfunc, "replacement", Replacement(), raising=False)
    space = [(128, SOUND, 3), (128, SOUND, 1), (128, SOUND, 2), (128, SPINS, 3)]
    given = functions(x) | {"args_fn": lambda c: (x, *c[:2]), "hints_fn": lambda c: {"opt_level": c[2]}}
    with ct.compiler_timeout(7):
        result = exhaustive_search(space, None, **given, single_run_timeout_sec=0.5, quiet=True)
    assert [(kind, message.partition(":")[0]) for _, kind, message in result.failures] == [
        (ct.TileCompilerTimeoutError, "compile_timeout"),
        (ct.TileCompilerExecutionError, "compile_crash"),
        (TileLaunchTimeoutError, "timeout"),
    ]


def test_an_edit_to_a_helper_or_an_annotation_is_another_kernel(x):
    def is_stored(helper, annotation):
        def store(x, TILE, FLAW):
            ct.store(x, (0,), ct.full((16,), helper(), ct.float32))

        store.__annotations__["TILE"] = annotation
        return autotune_launch(None, **functions(x, kernel_of(store)), search_space=[(16, SOUND)]).cache_hit

    def one():
        return 1

    def two():
        return 2

    calls = [(one, int), (one, int), (two, int), (one, ct.Constant[int])]
    assert [is_stored(*each) for each in calls] == [False, True, False, False]


def test_a_stored_cubin_is_not_launched_once_the_kernel_compiles_to_other_code(x, caplog):
    def launch(value):
        table = numpy.full(10_000, value)  # a fingerprint has a large array's layout, and not its contents

        def store(x):
            ct.store(x, (0,), ct.full((16,), ct.static_eval(float(table[0])), ct.float32))

        result = autotune_launch(None, lambda _: (1,), kernel_of(store), lambda _: (x,), search_space=[0])
        return result.cache_hit, result.kernel.files["kernel.cubin"]

    with caplog.at_level(logging.INFO, "tunepool"):
        (_, old), (hit, new), again = launch(2.0), launch(3.0), launch(3.0)
    assert not hit and new != old and again == (True, new)
    assert caplog.text.count("searching again") == 1
    assert not x.is_cuda or x[0] == 3


@only_on_paper
def test_a_kernel_that_is_another_in_every_worker_is_tuned_here(x, caplog, monkeypatch):
    def store(x):
        ct.store(x, (0,), ct.full((16,), ct.static_eval(os.getpid()), ct.int32).astype(ct.float32))

    monkeypatch.setattr("triton.knobs.runtime.interpret", True)
    result = autotune_launch(None, lambda _: (1,), kernel_of(store), lambda _: (x,), search_space=[0])
    assert type(result.kernel) is ct.kernel  # which holds no worker's cubin
    assert "other code in this process" in caplog.text and "tuning in this process" in caplog.text


Size = ct.Constant[int]


def test_a_quoted_annotation_may_name_a_global_and_an_argument_may_be_a_list(x):
    def first_of(out, arrays, TILE: "Size"):
        ct.store(out, (0,), ct.load(arrays[0], (0,), (TILE,)))

    arguments = x, [x + 1, x + 2], SIZE
    autotune_launch(None, lambda _: (1,), kernel_of(first_of), lambda _: arguments, search_space=[0])
    assert not x.is_cuda or x.tolist() == [1] * SIZE


def test_a_kernel_keeps_its_own_hints_and_is_not_kept_alive(x):
    def occupancy_of(kernel, **hints):
        given = functions(x, kernel) | {"hints_fn": lambda config: hints}
        return autotune_launch(None, **given, search_space=[(128, SOUND)]).kernel._compiler_options.occupancy

    other = add_one.replace_hints(occupancy=2)
    assert [occupancy_of(add_one), occupancy_of(other), occupancy_of(other, occupancy=4)] == [None, 2, 4]
    alive = weakref.ref(other)
    del other
    gc.collect()
    assert alive() is None


def test_a_reference_overrules_the_majority_and_args_fn_may_reject_a_config(x):
    space = [(0, SOUND), (8, SOUND), (16, SOUND), (128, ADDS_TWO)]
    given = functions(x) | {"args_fn": lambda c: (x, SIZE // (SIZE // c[0]), c[1]), "quiet": True}
    result = exhaustive_search(space, None, **given, check=tunepool.Check(lambda x, tile, flaw: x.add_(2)))
    assert result.best.config == space[3]
    assert [(config, kind, message.partition(":")[0]) for config, kind, message in result.failures] == [
        (space[0], ZeroDivisionError, "error"),
        (space[1], RuntimeError, "wrong_result"),
        (space[2], RuntimeError, "wrong_result"),
    ]


def test_a_new_process_launches_the_stored_cubin_with_no_pool_and_no_compile(device, tmp_path):
    source = f"""
        import cuda.tile as ct, cuda.tile._compile, paper_cutile, psutil, torch
        from tunepool.compat import autotune_launch

        def add_one(x, TILE: ct.Constant[int], FLAW: ct.Constant[int]):
            ct.store(x, (0,), ct.load(x, (0,), (TILE,)) + 1)

        if {device!r} == "cpu":
            paper_cutile.be_the_caller()
            add_one.stowaway = paper_cutile.Stowaway()
        cuda.tile._compile.compile_cubin = None
        x = torch.zeros(64, device={device!r})
        result = autotune_launch(None, lambda _: (1,), ct.kernel(add_one), lambda c: (x, c, 0), search_space=[64])
        print(result.cache_hit, bool(psutil.Process().children()), int(x.sum()))
    """
    (temporary := tmp_path / "temporary").mkdir()
    environment = {"TUNEPOOL_HOME": str(tmp_path / "home"), "TMPDIR": str(temporary)}
    outputs = [run_script(tmp_path, source, env=environment)[0].strip() for _ in range(2)]
    assert outputs == ["False True 64", "True False 64"]
    assert not list(temporary.glob("tmp*"))
    (shown,) = json.loads(tunepool_command(tmp_path / "home", "results", "show", "--json"))
    folder = Path(shown["best"]["folder"])
    assert (folder / "build-kernel.cubin").read_bytes().startswith(b"\x7fELF")
    assert (folder / "build-arch.txt").read_text() == ("90" if device == "cpu" else _this_arch())
    assert "def add_one(" in (folder / "source.py").read_text()
    assert json.loads((folder / "launch.json").read_text())["arguments"]["TILE"] == 64


def _this_arch():
    return "{}{}".format(*torch.cuda.get_device_capability())


def test_where_it_cannot_be_isolated_it_is_still_applied_once(x, device, caplog, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("triton.knobs.runtime.interpret", True)  # times by the wall clock
    monkeypatch.setattr("tunepool.workloads.kernel.find_raw_pointer", lambda *_: "x")
    results = [autotune_launch(None, **functions(x), search_space=[(128, SOUND), NO_POWER_OF_TWO]) for _ in range(2)]
    assert x.tolist() == [2] * SIZE and "tuning in this process" in caplog.text
    assert results[0].kernel is results[1].kernel
    result = exhaustive_search([NO_POWER_OF_TWO, (128, SOUND)], None, **functions(x), quiet=True)
    ((_, kind, message),) = result.failures
    assert (result.best.config, kind) == ((128, SOUND), ct.TileTypeError) and "power of two" in message


@only_on_paper
@pytest.mark.parametrize(
    ("changes", "error", "words"),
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
def test_bad_input_is_named(x, changes, error, words):
    with pytest.raises(error, match=words):
        exhaustive_search(**{"search_space": [(16, SOUND)], "stream": None} | functions(x) | changes)


@only_on_paper
def test_the_example_compiles_for_an_h100(x):
    example = runpy.run_path(str(EXAMPLE))
    example["matmul"]._pyfunc.stowaway = paper_cutile.Stowaway()
    a, space = torch.zeros(256, 256, dtype=torch.float16), example["SPACE"][-2:]
    result = exhaustive_search(space, None, **example["launch_of"](a, a + 1, a + 2), quiet=True)
    assert [each.config for each in result.successes] == space


@pytest.mark.gpu
def test_the_example_is_right_past_its_faulting_config(tmp_path):
    environment = os.environ | {"TUNEPOOL_HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, EXAMPLE], env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stderr
    assert "16 succeeded, 1 failed" in run.stdout and "right, with" in run.stdout
    assert "1 x crashed" in run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cupys_arrays_and_streams_and_a_warm_cache(x):
    cupy = pytest.importorskip("cupy")
    array, space = cupy.zeros(SIZE, "float32"), [(16, SOUND), (128, SOUND)]
    with cupy.cuda.Stream() as stream:
        autotune_launch(stream, **functions(array), search_space=space)
        assert array.tolist() == [1] * SIZE
        assert len(exhaustive_search(space, stream, **functions(array), flush_l2=False).successes) == 2
