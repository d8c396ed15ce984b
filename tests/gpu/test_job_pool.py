"""The ranks of a job under `tunepool run` share one pool on a real GPU."""

import json

import psutil
import pytest

from support import Journal, torchrun, tunepool_run

pytestmark = pytest.mark.gpu

RANKS = 3
TRAINING = """
import json, os, psutil, support, torch, torch.distributed as dist, triton, triton.language as tl

journal = support.Journal(".")

def note_node(arguments):
    if "_TUNEPOOL_IN_WORKER" in os.environ:
        journal.add(psutil.Process(os.getppid()).ppid())  # A worker's parent is a fork server of the node.

configs = [
    triton.Config({"STRAY": stray}, num_warps=warps, pre_hook=note_node)
    for stray, warps in ((support.FAR, 1), (0, 1), (0, 2))
]

@triton.autotune(configs, key=["rank"])
@triton.jit
def add_one(x, rank, STRAY: tl.constexpr):
    offsets = tl.arange(0, 256)
    tl.store(x + offsets + STRAY, tl.load(x + offsets) + 1)

dist.init_process_group("gloo")  # NCCL refuses two ranks on one GPU.
rank = dist.get_rank()
x = torch.full((256,), float(rank), device="cuda")
add_one[(1,)](x, rank)
dist.barrier()
os.write(1, f"{json.dumps([rank, x.unique().tolist(), add_one.best_config.kwargs['STRAY']])}\\n".encode())
dist.destroy_process_group()
"""


def test_ranks_with_different_keys_are_tuned_by_one_pool_that_ends_with_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(TRAINING)
    status, output, errors = tunepool_run("--", *torchrun(RANKS), "train.py", cwd=tmp_path)
    assert status == 0, errors
    assert sorted(map(json.loads, output.splitlines())) == [[rank, [rank + 1], 0] for rank in range(RANKS)], errors
    assert errors.count("1 x crashed") == RANKS, errors
    assert "new pool" not in errors
    (node,) = set(Journal(tmp_path).read())
    assert not psutil.pid_exists(int(node))
