"""These tests run the fused-MoE and CUDA C++ examples, in full on a GPU and as far as they go without one."""

import csv
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import simulated_gpu
import tunepool
from support import PATIENCE, run_script, statuses

EXAMPLES = Path(__file__).parents[2] / "examples"
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run_example(name, *arguments):
    """Run an example as a script, and return its stdout and stderr."""
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert process.returncode == 0, process.stderr
    return process.stdout, process.stderr


def run_with_examples(folder, source):
    """Run a script that may import the examples, and return the JSON that it prints.

    The script gets a process of its own, because Triton decides at import whether it interprets.
    """
    folders = [str(EXAMPLES), str(EXAMPLES.parent / "tests"), os.environ.get("PYTHONPATH")]
    output, _ = run_script(folder, source, env={"PYTHONPATH": os.pathsep.join(filter(None, folders))})
    return json.loads(output)


@pytest.mark.slow
def test_the_moe_layer_equals_its_reference(device, tmp_path):
    source = """
        import json, torch
        import fused_moe_sweep as moe
        from tunepool.worker.device.checks.poison import deterministic_mode

        def error(layer, tokens, config, reroute=lambda choices: choices):
            *tensors, choices, shares = moe.make_arguments(layer, tokens, moe.DEVICE)
            arguments = *tensors, reroute(choices), shares
            with deterministic_mode():
                found = moe.fused_moe(dict(zip(moe.AXES, (*config, 4, 3))), *arguments).float()
            expected = moe.reference(*arguments).float()
            return float((found - expected).abs().max() / expected.abs().max())

        torch.manual_seed(0)
        moe.CHUNK = 32  # small sizes then span several chunks
        print(json.dumps({
            "one token": error(moe.Layer(8, 2, 64, 32), 1, (16, 32, 64, 1)),
            "ragged": error(moe.Layer(5, 3, 70, 37), 23, (16, 32, 32, 4)),
            "a block larger than all": error(moe.Layer(3, 2, 24, 8), 7, (128, 64, 64, 16)),
            "an idle expert": error(moe.Layer(3, 1, 32, 16), 33, (16, 32, 64, 2), lambda choices: choices // 2 * 2),
            "full blocks of one expert": error(moe.Layer(4, 1, 32, 16), 32, (16, 32, 64, 1), torch.ones_like),
            "the most padding": error(
                moe.Layer(2, 1, 32, 16), 34, (16, 32, 64, 3), lambda choices: choices.new_tensor([[0], [1]] * 17)
            ),
        }))
    """
    errors = run_with_examples(tmp_path, source)
    assert len(errors) == 6
    assert {name: error for name, error in errors.items() if not error < 3e-3} == {}


@pytest.mark.seam
@pytest.mark.slow
def test_a_moe_config_takes_two_compiles_for_an_h100_whatever_the_batch_size(tmp_path):
    source = """
        import json, triton
        import fused_moe_sweep as moe
        from simulated_gpu import SimulatedDriver

        launched = {}
        triton.runtime.driver.set_active(SimulatedDriver(lambda binary: launched.setdefault(binary.hash, binary.name)))
        for config in (moe.BASELINE, moe.BASELINE | {"BLOCK_SIZE_M": 16}):
            for tokens in (*moe.FULL.batch_sizes, 3):
                moe.fused_moe(config, *moe.make_arguments(moe.FULL.layer, tokens, "meta"))
        print(json.dumps(sorted(launched.values())))
    """
    names = run_with_examples(tmp_path, source)
    assert names == ["align_routes", *["grouped_matmul"] * 4, "silu_and_multiply", "weighted_sum"]


def check_moe_sweep(folder, batch_sizes, trials, *options):
    """Run the example's sweep, and check its log and each of its exports."""
    budget = "--strategy", "random", "--max-trials", str(trials)
    output, log = run_example("fused_moe_sweep", *budget, "--batch-sizes", *batch_sizes, "--output", folder, *options)
    assert log.count("verified by reference") == output.count("as fast as the baseline") == len(batch_sizes)
    (table,) = folder.glob("E=*,N=*,device_name=*.json")
    assert json.loads(table.read_text()).keys() == {"triton_version", *batch_sizes}
    (table,) = folder.glob("configs/triton_*/E=*,N=*,device_name=*.json")
    assert list(json.loads(table.read_text())) == batch_sizes
    with open(folder / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) >= trials * len(batch_sizes)
    assert {row["status"] for row in rows} <= {"ok", "too_large"}
    assert "BLOCK_SIZE_M" in (folder / "report.html").read_text()
    assert "BLOCK_SIZE_M" in (folder / "results.json").read_text()


@pytest.mark.slow
def test_the_tiny_moe_sweep_writes_its_exports(device, tmp_path):
    check_moe_sweep(tmp_path, ["1", "3"], 2, "--tiny")


@pytest.mark.gpu
def test_the_moe_sweep_is_right_at_full_size(tmp_path):
    check_moe_sweep(tmp_path, ["1", "100", "4096"], 24)


@needs_nvcc
def test_build_gives_a_cubin_or_the_compilers_error(cpu_pool, monkeypatch):
    def is_cubin(built):
        _, cubin = built
        assert cubin.startswith(b"\x7fELF")
        assert b".text.transpose" in cubin

    simulated_gpu.name_the_gpu(monkeypatch)
    build = runpy.run_path(str(EXAMPLES / "cuda_cpp_build.py"))["build"]
    configs = [{"TILE": tile, "THREAD_ROWS": 8, "PADDING": 1} for tile in (32, 128)]
    result = tunepool.tune(is_cubin, configs, build=build, check=None, pool=cpu_pool)
    assert statuses(result) == ["ok", "compile_error"]
    assert "too much shared data" in result.trials[1].detail


@needs_nvcc
@pytest.mark.gpu
def test_the_cuda_cpp_example_is_tuned_and_right():
    output, log = run_example("cuda_cpp_build")
    assert output.startswith("right")
    assert "18 of 22 configs timed" in log
    assert "verified by reference" in log
    assert "4 x compile_error" in log
