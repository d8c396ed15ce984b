"""Tests of the TileLang adapter: whole searches on a cpu device or a GPU, and compiles for an H100 without one."""

import copy
import json
import logging
import os
import runpy
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import simulated_gpu
import tunepool
from support import FAR, PATIENCE, Journal, run_script, statuses
from tunepool.runtime.build import call_build
from tunepool.runtime.payload.fingerprint import fingerprint

tilelang = pytest.importorskip("tilelang")

import tvm_ffi  # noqa: E402

from tunepool.adapters.tilelang import load, tune  # noqa: E402
from tunepool.adapters.tilelang_build import Build  # noqa: E402
from tunepool.adapters.tilelang_factory import Factory  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples" / "tilelang_gemm.py"
needs_nvcc = pytest.mark.skipif(not tilelang.env.CUDA_HOME, reason="needs nvcc")

# The kernels below are run as a notebook runs its cells: from no file, and under a new name each time.
NOTEBOOK = """
import linecache, uuid

def run_cell(text):
    name, namespace = f"<cell {uuid.uuid4()}>", {"__name__": "__main__"}
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile("import tilelang, tilelang.language as T", name, "exec"), namespace)
    exec(compile(text, name, "exec"), namespace)
    return namespace
"""
LAZY = """
FACTOR = 2

@T.macro
def scaled(value):
    return value * FACTOR

@tilelang.jit(out_idx=-1)
def double(n, block, skipped=0, offset=0, dtype=T.float32):
    assert n % block == 0, "the block must divide n"

    @T.prim_func
    def kernel(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
        with T.Kernel(n // block - skipped) as b:
            for i in T.serial(block):
                y[b * block + i] = scaled(x[b * block + i])
            if offset:
                y[T.int64(offset) + b] = 0

    return kernel
"""
EAGER = """
INPUT = T.float32

@tilelang.autotune(configs=[{"block": 1}])
@tilelang.jit
def both(x, block=1):
    n = T.const("n")
    x: T.Tensor[[n], INPUT]
    more, less = T.empty([n], T.float32), T.empty([n], T.float32)
    with T.Kernel(n // block) as b:
        for i in T.serial(block):
            more[b * block + i] = x[b * block + i] + 1
            less[b * block + i] = x[b * block + i] - 1
    return more, less
"""
QUOTED = """
from __future__ import annotations

SIZE = 64

def filler(value):
    def fill(block):
        @T.prim_func
        def kernel(y: T.Tensor((SIZE,), T.float32)):
            with T.Kernel(64 // block) as b:
                for i in T.serial(block):
                    y[b * block + i] = value

        return kernel

    return fill
"""
READS_AN_ARRAY = """
import numpy, os

TABLE = numpy.array([2.0])  # a fingerprint has its layout, and not its contents

@tilelang.jit(out_idx=-1)
def constant(block, of_process=False):
    value = float(os.getpid() if of_process else TABLE[0])

    @T.prim_func
    def kernel(y: T.Tensor((1,), T.float32)):
        with T.Kernel(1):
            y[0] = value

    return kernel
"""
CORRECT = {"block": 8}
UNFINISHED = {"block": 8, "skipped": 1}
UNEVEN = {"block": 7}
FAULTY = {"block": 8, "offset": FAR, "__pass_configs__": {"tl.disable_safe_memory_legalize": True}}
SPACE = [UNFINISHED, CORRECT, UNEVEN, FAULTY]
# This is text, so that a new process can run the very same search.
SEARCH = f"""
import torch, tunepool
from tunepool.adapters.tilelang import tune

def search(cell, space={SPACE}, **options):
    check = tunepool.Check(lambda x: x * 2)
    return tune(run_cell(cell)["double"], space, (torch.arange(64.0),), fixed={{"n": 64}}, check=check, **options)
"""
_notebook = {"__name__": "__main__"}
exec(NOTEBOOK + SEARCH, _notebook)
run_cell = _notebook["run_cell"]
search = _notebook["search"]


@pytest.fixture(scope="module", autouse=True)
def private_tilelang_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tilelang")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILELANG_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="module")
def tuned(cpu_pool, private_tilelang_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tilelang.JITKernel, "_compile_and_create_adapter", None)  # the caller compiles nothing
        return search(LAZY, pool=cpu_pool)


def folder_of(name):
    """Return the folder of the only stored winner with this name."""
    results = Path(os.environ["TUNEPOOL_HOME"], "winners").glob("*/*/result.json")
    (found,) = (path.parent for path in results if json.loads(path.read_text())["name"] == name)
    return found


def shell_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def build_of(factory, fixed=None, compile_flags=None):
    factory = Factory(factory, fixed or {}, args=())
    return Build(factory, out_idx=None, pass_configs=None, compile_flags=compile_flags, key=None)


def test_each_bad_config_has_its_status_and_cause(tuned):
    result = tuned.result
    assert statuses(result) == ["wrong_result", "ok", "compile_error", "crashed"]
    assert "nan" in result.trials[0].detail  # what it left unwritten was poisoned
    assert "the block must divide n" in result.trials[2].detail
    assert "SIGSEGV" in result.trials[3].detail


def test_the_winner_is_a_verified_kernel_that_can_be_called(tuned):
    kernel, result = tuned
    assert result.name == "double"
    assert result.best.config == CORRECT
    assert result.verified == "reference"
    assert isinstance(kernel, tilelang.JITKernel)
    x = torch.rand(64)
    assert torch.equal(kernel(x), x * 2)


def test_the_winners_folder_has_its_sources_library_and_parameters(tuned):
    folder = folder_of("double")
    assert (folder / "build-device.cu").read_text() == tuned.kernel.get_kernel_source()
    assert (folder / "build-host.cc").read_text() == tuned.kernel.get_host_source()
    assert (folder / "build-library.so").read_bytes().startswith(b"\x7fELF")
    assert [(str(each.dtype), each.shape) for each in load(folder).params] == [("float32", [64])] * 2
    assert json.loads((folder / "launch.json").read_text())["config"] == CORRECT


def test_a_new_process_has_the_winner_without_a_pool_or_a_compiler(tuned, tmp_path):
    compiler = tilelang.contrib.cc.get_cplus_compiler()
    source = f"""
import psutil
kernel, result = search({LAZY!r})
print(result.cache_hit, psutil.Process().children(), kernel(torch.ones(64)).sum().item())
"""
    only_tells_its_version = shell_script(tmp_path / "c++", f'[ "$1" = --version ] && exec {compiler} --version')
    environment = {
        "CXX": only_tells_its_version,
        "TILELANG_CACHE_DIR": str(tmp_path / "empty"),
        "TUNEPOOL_DEVICES": "cpu",
    }
    output, _ = run_script(tmp_path, NOTEBOOK + SEARCH + source, env=environment)
    assert output == "True [] 128.0\n"


def test_a_truncated_folder_is_refused_and_then_replaced(tuned, cpu_pool):
    library = folder_of("double") / "build-library.so"
    library.write_bytes(library.read_bytes()[:1000])
    with pytest.raises(Exception, match=r"build-library\.so does not match its checksum"):
        load(library.parent)
    assert not search(LAZY, pool=cpu_pool).result.cache_hit
    assert load(folder_of("double"))(torch.ones(64)).sum() == 128


def test_the_eager_style_is_tuned_while_a_kernel_with_the_same_symbols_is_loaded(tuned, cpu_pool):
    x = torch.rand(64)
    check = tunepool.Check(lambda x: [x + 1, x - 1])
    kernel, result = tune(run_cell(EAGER)["both"], {"block": [8]}, (x,), check=check, pool=cpu_pool)
    assert result.verified == "reference"
    torch.testing.assert_close([*kernel(x), tuned.kernel(x)], [x + 1, x - 1, x * 2])


def test_a_stored_kernel_is_not_returned_once_the_factory_makes_another(cpu_pool, caplog):
    def tune_once(factory):
        return tune(factory, iter([CORRECT]), pool=cpu_pool)  # a second search must not need the iterator again

    cell = run_cell(READS_AN_ARRAY)
    first = tune_once(cell["constant"])
    assert not first.result.cache_hit
    assert first.kernel().item() == 2

    cell["TABLE"][0] = 3
    second = tune_once(cell["constant"])
    assert not second.result.cache_hit
    assert second.kernel().item() == 3

    third = tune_once(copy.deepcopy(cell["constant"]))
    assert third.result.cache_hit
    assert third.kernel is second.kernel  # its library is not loaded again
    assert third.kernel().item() == 3
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_factory_that_differs_in_every_process_gives_the_workers_kernel_with_a_warning(cpu_pool, caplog):
    factory = run_cell(READS_AN_ARRAY)["constant"]
    kernel, _ = tune(factory, iter([CORRECT]), fixed={"of_process": True}, pool=cpu_pool)
    assert kernel().item() != os.getpid()
    assert "makes another kernel in this process" in caplog.text
    assert "The worker's is returned" in caplog.text


def test_a_build_is_cached_unless_it_is_damaged(cpu_pool, tmp_path, private_tilelang_cache, monkeypatch):
    # The factory is a plain closure, whose annotations are strings. The wrapper logs each stage that g++ runs.
    journal = Journal(tmp_path)
    wrapper = shell_script(tmp_path / "stage", f'echo "$1" >> {journal.path}; exec "$@"')

    def compiles_after_a_search():
        main = types.ModuleType("__main__")
        vars(main).update(run_cell(QUOTED))
        monkeypatch.setitem(sys.modules, "__main__", main)  # TileLang looks up the annotations' names there
        factory = main.filler(3)
        y = torch.zeros(64)
        kernel, _ = tune(factory, [CORRECT], (y,), compile_flags=["-wrapper", wrapper], force=True, pool=cpu_pool)
        assert not y.any()
        kernel(y)
        assert y.sum() == 192
        return sum(stage.endswith("cc1plus") for stage in journal.read())

    older = set(private_tilelang_cache.rglob("*.files"))
    assert compiles_after_a_search() == 1
    assert compiles_after_a_search() == 1
    (entry,) = set(private_tilelang_cache.rglob("*.files")) - older
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiles_after_a_search() == 2


@pytest.mark.parametrize("pids", ["$PPID $$", "$$"], ids=["g++", "its stage"])
def test_a_killed_compiler_is_reported_as_killed_and_leaves_no_files(tmp_path, monkeypatch, pids):
    flags = ["-wrapper", shell_script(tmp_path / "stage", f"kill -9 {pids}")]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(subprocess.CalledProcessError) as raised:
        call_build(build_of(run_cell(LAZY)["double"], {"n": 64}, compile_flags=flags), (CORRECT, None))
    assert raised.value.returncode == -signal.SIGKILL  # a kill from outside is not blamed on the config
    assert os.listdir(tmp_path) == ["stage"]


@pytest.mark.parametrize(
    ("cell", "name", "before", "after"),
    [
        (LAZY, "double", "FACTOR = 2", "FACTOR = 3"),
        (LAZY, "double", "value * FACTOR", "value + FACTOR"),
        (LAZY, "double", "out_idx=-1", "out_idx=0"),
        (LAZY, "double", "out_idx=-1", "out_idx=-1, pass_configs={'tl.enable_fast_math': True}"),
        (LAZY, "double", "dtype=T.float32", "dtype=T.float64"),
        (EAGER, "both", "INPUT = T.float32", "INPUT = T.float16"),
        (EAGER, "both", "[[n], INPUT]", "[[n, 1], INPUT]"),
        (QUOTED, "filler", "SIZE = 64", "SIZE = 65"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_an_edit_changes_the_identity_and_a_comment_does_not(cell, name, before, after):
    def identity(text):
        return fingerprint(build_of(run_cell(text)[name]))

    original = identity(cell)
    assert identity(f"# moved\n{cell}") == original
    assert identity(cell.replace(before, after)) != original


@pytest.mark.parametrize(("name", "value"), [("NVCC_APPEND_FLAGS", "-G"), ("TILELANG_LAYOUT_COST_MODEL", "io-aware")])
def test_a_setting_that_changes_binaries_changes_the_identity(monkeypatch, name, value):
    factory = run_cell(LAZY)["double"]
    before = fingerprint(build_of(factory))
    monkeypatch.setenv(name, value)
    assert fingerprint(build_of(factory)) != before


def test_a_missing_nvcc_is_the_hosts_fault(monkeypatch):
    monkeypatch.setattr(tilelang.env, "CUDA_HOME", "")
    with pytest.raises(OSError, match="TileLang finds no nvcc"):
        call_build(build_of(run_cell(LAZY)["double"], {"n": 64}), (CORRECT, simulated_gpu.H100))


@needs_nvcc
def test_a_folder_that_nvcc_cannot_write_to_is_the_hosts_fault(tmp_path):
    (tmp_path / "file").touch()
    config = CORRECT | {"__pass_configs__": {"cuda.kernels_output_dir": str(tmp_path / "file" / "folder")}}
    with pytest.raises(OSError, match="Not a directory"):
        call_build(build_of(run_cell(LAZY)["double"], {"n": 64}), (config, simulated_gpu.H100))


@needs_nvcc
def test_too_many_threads_are_too_large():
    factory = run_cell(LAZY.replace("- skipped)", "- skipped, threads=2048)"))["double"]
    with pytest.raises(tunepool.TooLarge, match="2048 threads"):
        call_build(build_of(factory, {"n": 64}), (CORRECT, simulated_gpu.H100))


@pytest.mark.parametrize(
    ("cell", "config", "message"),
    [
        (LAZY, 8, "a config must be a dict"),
        (LAZY, CORRECT | {"n": 8}, "n is both in fixed= and in the config"),
        (LAZY.replace("out_idx=-1", "target='cuda'"), CORRECT, "the target is 'cuda', but the pool's devices need 'c'"),
        (LAZY.replace("out_idx=-1", "execution_backend='nvrtc'"), CORRECT, "execution_backend must be 'cython'"),
        ("def double(n, block): pass", CORRECT, "returned NoneType, not a T.prim_func"),
        ("def double(n, block): tilelang.carver.arch.driver.get_device_name()", CORRECT, "asks about the GPU"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_a_config_that_cannot_be_built_fails_with_its_cause(cpu_pool, cell, config, message):
    with pytest.raises(tunepool.NoValidConfig, match=message):
        search(cell, [config], pool=cpu_pool)


def test_bad_arguments_are_refused_at_once(tuned):
    with pytest.raises(TypeError, match="factory must be a function that makes a kernel, not JITKernel"):
        tune(tuned.kernel, [CORRECT])
    with pytest.raises(TypeError, match="fixed must be a dict"):
        tune(print, [CORRECT], fixed=(64,))


@pytest.mark.parametrize("name", ["build", "quiet", "keeps_sample", "timeuot"])
def test_an_option_that_is_not_public_is_refused(name):
    with pytest.raises(TypeError, match=rf"tune\(\) got an unexpected keyword argument '{name}'"):
        tune(print, [CORRECT], **{name: True})


def test_a_registered_callback_is_refused():
    tvm_ffi.register_global_func("tilelang_callback_cuda_postproc", print)
    try:
        with pytest.raises(ValueError, match="would not reach the compile workers"):
            search(LAZY)
    finally:
        tvm_ffi.remove_global_func("tilelang_callback_cuda_postproc")


def test_load_refuses_a_winner_that_is_no_tilelang_kernel(cpu_pool):
    tunepool.tune(abs, [0], key="no kernel", pool=cpu_pool)
    with pytest.raises(ValueError, match="is no TileLang kernel"):
        load(folder_of("abs"))


@needs_nvcc
def test_the_example_compiles_for_an_h100_and_its_library_loads(cpu_pool, monkeypatch):
    example = runpy.run_path(str(EXAMPLE))
    sizes = {"m": 256, "n": 256, "k": 512}
    a = torch.zeros(256, 512).half()
    b = torch.zeros(512, 256).half()
    simulated_gpu.name_the_gpu(monkeypatch)
    with pytest.raises(tunepool.NoValidConfig) as raised:
        tune(example["gemm"], [example["FAULTY"], example["SPACE"][-1]], (a, b), fixed=sizes, pool=cpu_pool)
    assert statuses(raised.value) == ["error", "too_large"]
    assert "device type" in raised.value.trials[0].detail  # the library's own host code has seen the cpu tensors
    assert "262144 bytes of shared memory" in raised.value.trials[1].detail

    # No cpu can launch the kernel, so a search with another `fn` stores it.
    build = build_of(example["gemm"], sizes)
    tunepool.tune(len, [example["FAULTY"]], build=build, key="unlaunched", pool=cpu_pool)
    kernel = load(folder_of("len"))
    assert kernel.target.attrs["arch"] == "sm_90a"
    assert kernel.out_idx == [2]
    assert "wgmma" in kernel.get_kernel_source()
    assert str(FAR) in kernel.get_kernel_source()


@pytest.mark.gpu
@needs_nvcc
def test_the_example_survives_its_faulting_config_and_is_stored():
    for stored in (False, True):
        process = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=PATIENCE)
        assert process.returncode == 0, process.stderr
        assert "the planted config: crashed\nright, with" in process.stdout
        assert ("stored result" in process.stderr) == stored, process.stderr


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.parametrize("timer", ["events", "graph"])
def test_on_a_gpu_unwritten_outputs_are_caught_by_either_timer(gpu_pool, timer):
    x = torch.rand(64, device="cuda")
    check = tunepool.Check(lambda x: x * 2)
    factory = run_cell(LAZY)["double"]
    space = [CORRECT, UNFINISHED]
    kernel, result = tune(factory, space, (x,), fixed={"n": 64}, check=check, timer=timer, pool=gpu_pool)
    assert statuses(result) == ["ok", "wrong_result"]
    assert torch.equal(kernel(x), x * 2)
