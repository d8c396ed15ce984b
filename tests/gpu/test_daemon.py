"""A daemon serves its clients from a node on a real GPU, over loopback TCP."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
import triton

import tunepool
from cluster import Cluster
from kernels import SIZE, blocks, failed, grid, tuned
from support import FAR, PATIENCE, Doorbell, run_script, start_script, statuses, tunepool_command

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cluster_with_gpu(tmp_path_factory, private_caches):
    with closing(Cluster(tmp_path_factory.mktemp("team"))) as cluster:
        cluster.serve()
        cluster.node(devices="cuda:0", cores=2)
        yield cluster


def test_a_client_without_a_gpu_and_one_whose_configs_fault_are_served_at_once(cluster_with_gpu, tmp_path):
    source = """
    import sys, torch, triton, triton.language as tl, tunepool

    @triton.jit
    def double(x, y, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, 2 * tl.load(x + offsets))

    def fn(block, x, y):
        double[(len(x) // block,)](x, y, block)

    def args():
        return torch.rand(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")

    assert not torch.cuda.is_available()
    print("ready", flush=True)
    for _ in range(2):
        result = tunepool.tune(fn, [16, 256, 1024], args, gpu=MODEL, key=0)
        print([trial.status for trial in result.trials], result.best.config > 16, result.verified, result.cache_hit)
    """.replace("MODEL", repr(torch.cuda.get_device_name().split()[-1]))
    variables = cluster_with_gpu.variables() | {"CUDA_VISIBLE_DEVICES": "", "TUNEPOOL_HOME": str(tmp_path / "home")}
    with start_script(tmp_path, source, env=variables) as client_without_gpu, cluster_with_gpu.connect():
        client_without_gpu.stdout.readline()
        faulting = [triton.Config({"BLOCK": block, "STRAY": FAR}) for block in (256, 512, 1024)]
        kernel = tuned(None, [*faulting, *blocks(512, 1024)])
        x = torch.zeros(SIZE, device="cuda")
        kernel[grid](x, SIZE)
        output, errors = client_without_gpu.communicate(timeout=PATIENCE)
    assert x.unique().tolist() == [1]
    assert failed(kernel) == faulting
    assert output.splitlines() == [f"['ok', 'ok', 'ok'] True majority {hit}" for hit in (False, True)], errors


LIBRARY = """
target triple = "nvptx64-nvidia-cuda"
define float @scale(float %x) alwaysinline {
  %y = fmul float %x, 1234.5
  ret float %y
}
"""


def test_a_kernel_links_a_library_whose_path_only_the_client_can_open(cluster_with_gpu, tmp_path):
    source = """
    import os, torch, triton, triton.language as tl, tunepool

    @tl.core.extern
    def scale(value, _semantic=None):
        symbols = {(tl.float32,): ("scale", tl.float32)}
        return tl.core.extern_elementwise("", "", [value], symbols, is_pure=True, _semantic=_semantic)

    @tunepool.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2, 4)], key=[])
    @triton.jit
    def scaled(x):
        offsets = tl.arange(0, 128)
        tl.store(x + offsets, scale(tl.load(x + offsets)))

    descriptor = os.dup2(os.open("library.ll", os.O_RDONLY), 900)
    x = torch.ones(128, device="cuda")
    scaled[(1,)](x, extern_libs={"own": f"/proc/self/fd/{descriptor}"})
    print(x.unique().tolist())
    """
    (tmp_path / "library.ll").write_text(LIBRARY)
    variables = cluster_with_gpu.variables() | {"TUNEPOOL_STRICT": "1", "PTXAS_OPTIONS": "--opt-level=2"}
    output, errors = run_script(tmp_path, source, env=variables)
    assert output.strip() == "[1234.5]"
    assert "3 of 3 configs timed" in errors


def test_cancelling_a_search_frees_the_gpu_in_the_middle_of_a_launch(cluster_with_gpu, tmp_path, monkeypatch):
    bell = Doorbell(tmp_path)

    def holds_the_gpu(config):
        torch.cuda._sleep(8 * 10**9)  # It ends by itself within a few seconds.
        bell.ring()
        signal.pause()

    for name, value in cluster_with_gpu.variables().items():
        monkeypatch.setenv(name, value)
    with ThreadPoolExecutor() as threads:
        search = threads.submit(tunepool.tune, holds_the_gpu, [0], timeout=600)
        bell.wait()
        tunepool_command(tmp_path, "cancel", "holds_the_gpu")
        with pytest.raises(tunepool.SearchCancelled):
            search.result(PATIENCE)
    result = tunepool.tune(lambda config, x: x * 2, [0], (torch.ones(8, device="cuda"),))
    assert statuses(result) == ["ok"]
