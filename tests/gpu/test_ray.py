"""A pool whose node Ray places tunes on a real GPU.

Ray listens on every interface and looks beyond its host, so it runs in namespaces where there is only loopback.
"""

import fcntl
import importlib.util
import shutil
import socket
import struct
import subprocess
import tempfile
import uuid

import pytest
import torch
import triton

import tunepool
from cluster import until
from kernels import CRASHER, add_one, blocks, failed, launch_on_zeros, tuned
from support import start_script, statuses

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

_SET_INTERFACE_FLAGS = 0x8914
_UP = 1
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")


def test_a_pool_on_ray_reserves_the_gpu_survives_a_fault_and_gives_the_gpu_back():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        pytest.skip("needs network and process namespaces")
    source = f"import runpy; runpy.run_path({__file__!r})['tune_on_ray']()"
    # tmp_path is too long to hold Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        variables = {"HOME": folder, "TMPDIR": folder, "RAY_TMPDIR": folder, "TUNEPOOL_STRICT": "1"}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
        # A shell is process 1, because it reaps orphans.
        wrapper = (*_UNSHARE, "sh", "-c", '"$@"; exit $?', "-")
        with start_script(folder, source, env=variables, wrapper=wrapper) as process:
            try:
                _, errors = process.communicate()
            finally:
                process.kill()
    assert process.returncode == 0, errors


def tune_on_ray():
    """Start a Ray cluster with one GPU, and tune on it. This runs inside the namespaces, whose end stops Ray."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    import ray

    cluster = ray.init(num_cpus=2, num_gpus=1, include_dashboard=False, object_store_memory=100 << 20)
    with tunepool.Pool(ray_address=cluster.address_info["gcs_address"]) as pool:
        kernel = tuned(pool, [CRASHER, *blocks(256, 512, 1024)])
        assert launch_on_zeros(kernel, "cuda") == [1]
        assert failed(kernel) == [CRASHER]

        plain = triton.jit(add_one)

        def launch(block, x):
            plain[(triton.cdiv(len(x), block),)](x, len(x), block)

        result = tunepool.tune(launch, [1, 256, 1024], (torch.zeros(1 << 20, device="cuda"),))
        assert statuses(result) == ["ok"] * 3
        assert result.verified == "majority"
        assert result.gpu == torch.cuda.get_device_name()
        assert result.best.config != 1
        until(lambda: "GPU" not in ray.available_resources())
    until(lambda: ray.available_resources().get("GPU") == 1)
