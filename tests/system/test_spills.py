"""Searches with real compiles leave out the config that would spill, unless they are told to wait for it."""

import json

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas

import simulated_gpu
import tunepool
from resource_kernels import ELEMENTS, normalize
from simulated_gpu import H100
from support import run_script, statuses, tunepool_command

SCRIPT = """
import os, simulated_gpu, psutil, torch, triton, triton.language as tl, tunepool
simulated_gpu.plug_in()

@simulated_gpu.jit
def kernel(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), values * 2)

configs = [triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (1, 2, 4)]
configs.append(triton.Config({"BLOCK": 32768}, num_warps=2, maxnreg=200))
skips = os.environ["SKIPS"] == "yes"
tuned = tunepool.autotune(configs, key=[], check=None, skip_spills=skips)(kernel)
tuned[(1,)](torch.zeros(2))
print(tuned.best_config.num_warps, "pool" if psutil.Process().children() else "no pool")
"""


@pytest.fixture
def slow_ptxas(tmp_path, monkeypatch):
    """Have `ptxas` hang on a kernel with `maxnreg`, for as long as SKIPS is "yes"."""
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(f"""#!/bin/sh
    for file; do case $file in *.ptx) grep -q maxnreg $file && test $SKIPS = yes && exec sleep 600;; esac; done
    exec {get_ptxas(H100.arch).path} "$@"
    """)
    ptxas.chmod(0o755)
    monkeypatch.setenv("SKIPS", "yes")
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(name, str(ptxas))


@pytest.mark.slow
def test_it_is_reported_as_left_out_until_a_search_is_exhaustive(tmp_path, slow_ptxas):
    home = tmp_path / "home"
    variables = {"TUNEPOOL_HOME": str(home), "TUNEPOOL_DEVICES": "cpu"}

    def stored():
        (result,) = json.loads(tunepool_command(home, "results", "show", "--json"))
        return result["failed"], result["trials"][-1]

    output, errors = run_script(tmp_path, SCRIPT, env=variables)
    assert output == "1 pool\n"
    assert "3 of 4 configs timed" in errors
    assert "and 1 left out that would spill" in errors
    failed, last = stored()
    assert (failed, last["status"], last["config_values"]["BLOCK"]) == (0, "left_out", 32768)
    assert "about 512 registers" in last["detail"]
    tunepool_command(home, "report", "--output", tmp_path / "report.html")
    assert "No config failed" in (tmp_path / "report.html").read_text()

    assert run_script(tmp_path, SCRIPT, env=variables)[0] == "1 no pool\n"
    assert run_script(tmp_path, SCRIPT, env=variables | {"SKIPS": "no"})[0] == "1 pool\n"
    assert stored()[1]["status"] == "ok"


@pytest.mark.slow
def test_a_client_stores_what_a_daemon_has_left_out(tmp_path, slow_ptxas, cluster):
    cluster.serve(devices="cpu", cores=2)
    homes = tmp_path / "home", cluster.home
    variables = cluster.variables() | {"TUNEPOOL_HOME": str(homes[0])}
    assert "and 1 left out that would spill" in run_script(tmp_path, SCRIPT, env=variables)[1]
    assert "stored result" in run_script(tmp_path, SCRIPT, env=variables)[1]
    cluster.coordinator.end()
    for home in homes:
        (result,) = json.loads(tunepool_command(home, "results", "show", "--json"))
        assert [trial["status"] for trial in result["trials"]] == ["ok", "ok", "ok", "left_out"]


def test_tune_leaves_out_a_callable_whose_kernel_would_spill_if_it_is_asked_to(cpu_pool, slow_ptxas):
    @simulated_gpu.jit
    def double(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) * 2)

    def fn(config, x):
        double[(1,)](x, **config)
        return x + 1

    space = [{"BLOCK": block, "num_warps": 1} for block in (32, 64, 128)]
    space.append({"BLOCK": 32768, "num_warps": 2, "maxnreg": 200})
    result = tunepool.tune(fn, space, (torch.ones(2),), skip_spills=True, pool=cpu_pool)
    assert statuses(result) == ["ok", "ok", "ok", "left_out"]
    assert result.verified == "majority"


def launch(config, x, out):
    normalize[(1,)](x, out, CALL=False, **config)


@pytest.mark.gpu
def test_on_a_gpu_an_autotuner_leaves_it_out_and_tune_does_when_asked(gpu_pool, slow_ptxas):
    x = torch.rand(ELEMENTS, dtype=torch.float16, device="cuda")
    out = torch.zeros_like(x)
    configs = [triton.Config({}, num_warps=warps, num_stages=stages) for warps in (16, 32) for stages in (2, 3)]
    configs.append(triton.Config({}, num_warps=4, maxnreg=200))
    tuned = tunepool.autotune(configs, key=[], pool=gpu_pool)(normalize)
    tuned[(1,)](x, out, BLOCK=32768, CALL=False)
    assert tuned.configs_timings[configs[-1]] == [float("inf")] * 3
    torch.testing.assert_close(out[:32768], (x[:32768] / x[:32768].float().sum()).half())

    space = [{"BLOCK": 32768, "num_warps": warps} for warps in (8, 16, 32)]
    space.append({"BLOCK": 32768, "num_warps": 4, "maxnreg": 200})
    out.zero_()  # if doing nothing passed the check, the winner would not be verified, and nothing left out
    result = tunepool.tune(launch, space, (x, out), skip_spills=True, pool=gpu_pool)
    assert statuses(result) == ["ok", "ok", "ok", "left_out"]
    assert result.verified == "majority"
