"""Compiled kernels on their way through the store, on a fake GPU."""

import json
from pathlib import Path

import pytest
from triton.backends.nvidia.compiler import get_ptxas

from simulated_gpu import H100
from support import PATIENCE, Journal, contents, start_script, tunepool_command

pytestmark = pytest.mark.seam
PRELUDE = """
import simulated_gpu, psutil, torch, triton, triton.language as tl, tunepool, tunepool.compat
SCALE = tl.constexpr(3)

@triton.jit
def scaled(value):
    return value * SCALE

@simulated_gpu.jit
def kernel(x, BLOCK: tl.constexpr):
    tl.store(x, scaled(tl.load(x)))
"""


def run(folder, body, home="home", **variables):
    """Run `body` after the prelude, with the store `home`, and return its stdout and stderr."""
    environment = {"TUNEPOOL_HOME": home, "TUNEPOOL_DEVICES": "cpu", "TRITON_CACHE_DIR": str(folder / f"{home} cache")}
    process = start_script(folder, PRELUDE + body, env=environment | variables)
    output, errors = process.communicate(timeout=PATIENCE)
    return output.strip(), errors


@pytest.mark.slow
def test_a_winner_loads_elsewhere_with_no_compile_and_no_pool_until_it_faults(tmp_path):
    body = """
simulated_gpu.plug_in(faulty_warps={})
configs = [triton.Config({{"BLOCK": 8}}, num_warps=warps) for warps in (4, 1, 2)]
tunepool.autotune(configs, key=[])(kernel)[(5,)](torch.zeros(2))
print("pool" if psutil.Process().children() else "no pool")
"""
    output, errors = run(tmp_path, body.format(None))
    assert output == "pool", errors

    # The winner's folder has its launch, its source and its binary.
    (shown,) = json.loads(tunepool_command(tmp_path / "home", "results", "show", "--json"))
    files = {str(name): data for name, data in contents(Path(shown["best"]["folder"])).items()}
    launch = json.loads(files["launch.json"])
    assert launch["grid"] == [5]
    assert launch["arguments"]["BLOCK"] == 8
    assert launch["arguments"]["num_warps"] == 1
    assert all(part in files["source.py"] for part in (b"SCALE = 3", b"def scaled(", b"def kernel("))
    assert files["binary0-kernel.cubin"].startswith(b"\x7fELF")

    # Another store that imports it needs neither a pool nor a compile.
    tunepool_command(tmp_path / "home", "results", "export", tmp_path / "archive")
    tunepool_command(tmp_path / "image", "results", "import", tmp_path / "archive")
    assert run(tmp_path, body.format(None), "image")[0] == "no pool"
    assert not list((tmp_path / "image cache").rglob("*.cubin"))

    # Once the winner has faulted there, the next run searches again.
    assert "faulted in this process, and is marked bad" in run(tmp_path, body.format(1), "image")[1]
    assert "CUDA error 700" in tunepool_command(tmp_path / "image", "results", "show")
    assert run(tmp_path, body.format(1), "image")[0] == "pool"
    assert Journal(tmp_path).read() == ["1", "1", "1", "2"]


@pytest.mark.slow
def test_autotune_launch_skips_a_slow_compile_for_that_call_alone(tmp_path):
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(f"""#!/bin/sh
    case "$*" in *--opt-level=1*) test -e {tmp_path}/fixed || exec sleep 600;; esac
    exec {get_ptxas(H100.arch).path} "$@"
    """)
    ptxas.chmod(0o755)
    body = """
simulated_gpu.plug_in()

def launch(space, **options):
    hints = lambda warps: {"num_warps": warps, "ptx_options": f"--opt-level={min(warps, 3)}"}
    result = tunepool.compat.autotune_launch(
        None, lambda _: (1,), kernel, lambda warps: (torch.zeros(2), 8), None, hints, search_space=space, **options
    )
    print([config for config, _ in result.tuning_record], result.cache_hit)

launch([2], key="warm", compiler_time_limit_sec=100)
launch([1, 2], compiler_time_limit_sec=2)
open("fixed", "w")
launch([1, 2], compiler_time_limit_sec=100, key="another")
"""
    output, errors = run(tmp_path, body, TRITON_PTXAS_PATH=str(ptxas), TRITON_PTXAS_BLACKWELL_PATH=str(ptxas))
    assert output.splitlines() == ["[2] False", "[2] False", "[1, 2] False"], errors
    assert "compilation timeout" in errors
    assert Journal(tmp_path).read() == ["2", "2", "1"]


@pytest.mark.slow
def test_a_callables_folder_has_the_kernels_that_its_winner_shares_with_earlier_configs(tmp_path):
    body = """
def fn(config, x):
    kernel[(1,)](x, config, num_warps=1 if config == 12 else 2)
    kernel[(1,)](x, 0, num_warps=1)

print(tunepool.tune(fn, range(1, 13), (torch.zeros(2),), key=0, check=None).best.config)
"""
    output, errors = run(tmp_path, body)
    assert output == "12", errors
    (shown,) = json.loads(tunepool_command(tmp_path / "home", "results", "show", "--json"))
    assert len(list(Path(shown["best"]["folder"]).glob("*.cubin"))) == 2


BINARY_LOGGING = """
import os, support
from simulated_gpu import SimulatedDriver

def note_binaries():
    '''Make each process that loads a binary log its ptxas options, and whether the user's pass has run.'''
    def launcher(source, metadata):
        role = "worker" if "_TUNEPOOL_IN_WORKER" in os.environ else "caller"
        support.Journal(".", "binaries").add((role, metadata.ptx_options, getattr(metadata, "marked", None)))
        return lambda *_: None

    triton.runtime.driver.active.launcher_cls = launcher

kernel.add_pre_run_hook(lambda *args, **kwargs: note_binaries())

def hook_of(mark):
    def hook(backend=None, stages=None, *rest):
        if stages is None:
            return "the same key", "1"
        to_ptx = stages["ptx"]
        stages["ptx"] = lambda source, metadata: metadata.update(marked=mark) or to_ptx(source, metadata)
    return hook

def binaries():
    found = sorted(set(support.Journal(".", "binaries").read()))
    os.remove("binaries")
    return found

configs = [triton.Config({"BLOCK": 8}, num_warps=warps) for warps in (1, 2)]
"""


@pytest.mark.slow
def test_a_compiler_hook_and_ptxas_options_reach_the_timed_and_the_launched_binary(tmp_path):
    body = """
simulated_gpu.plug_in()
del os.environ["PTXAS_OPTIONS"]  # Triton has read it by now, and the pool has not.
for mark in (None, 1, 2):
    triton.knobs.runtime.add_stages_inspection_hook = mark and hook_of(mark)
    kernel.device_caches.clear()
    tunepool.autotune(configs, key=[])(kernel)[(1,)](torch.zeros(2))
    print(binaries())
"""
    output, errors = run(tmp_path, BINARY_LOGGING + body, PTXAS_OPTIONS="--opt-level=2", TUNEPOOL_STRICT="1")
    expected = [[str((role, "--opt-level=2", mark)) for role in ("caller", "worker")] for mark in (None, 1, 2)]
    assert output.splitlines() == list(map(str, expected)), errors


@pytest.mark.slow
def test_a_compiler_hook_reaches_a_callables_kernels(tmp_path):
    body = """
import pytest
simulated_gpu.name_the_gpu(pytest.MonkeyPatch())
for mark in (1, 2):
    triton.knobs.runtime.add_stages_inspection_hook = hook_of(mark)
    tunepool.tune(lambda warps, x: kernel[(1,)](x, 8, num_warps=warps), [1, 2], (torch.zeros(2),), key=1)
    print(binaries())
"""
    output, errors = run(tmp_path, BINARY_LOGGING + body)
    assert output.splitlines() == [str([str(("worker", None, mark))]) for mark in (1, 2)], errors


@pytest.mark.slow
def test_a_replaced_function_of_tritons_language_is_compiled_in_and_a_replaced_stage_falls_back(tmp_path):
    body = """
from triton.backends.nvidia.compiler import CUDABackend
simulated_gpu.plug_in()

@triton.jit
def five(x):
    return x * 5.0

@simulated_gpu.jit
def absolute(x, BLOCK: tl.constexpr):
    tl.store(x, tl.abs(tl.load(x)))

tl.abs = five
configs = [triton.Config({"BLOCK": 8}, num_warps=warps) for warps in (1, 2)]
print("0f40A00000" in tunepool.autotune(configs, key=[])(absolute)[(1,)](torch.zeros(2)).asm["ptx"])
CUDABackend.make_ptx = lambda *arguments: None
tunepool.autotune(configs, key=[])(kernel)[(1,)](torch.zeros(2))
"""
    output, errors = run(tmp_path, body, TUNEPOOL_STRICT="1")
    assert output == "True", errors
    assert "TUNEPOOL_STRICT is set: this process has replaced CUDABackend.make_ptx" in errors
