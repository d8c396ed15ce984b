"""A daemon serves its clients from a node on a real GPU, over loopback TCP."""

from contextlib import closing

import pytest
import torch
import triton

from cluster import Cluster
from kernels import SIZE, blocks, failed, grid, tuned
from support import FAR, PATIENCE, start_script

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
