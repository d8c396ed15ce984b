"""Choosing devices, against a C library that answers as the CUDA driver does for several GPUs."""

import subprocess

import pytest

from support import run_script
from tunepool.pool import local
from tunepool.pool.remote import DaemonProvider
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.types import Device, Target

# This is what the driver shows under CUDA_VISIBLE_DEVICES=3,1, where GPU 1 is a MIG instance.
DRIVER = """
#include <string.h>
static const int physical[] = {3, 1};
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = physical[ordinal]; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    strcpy(name, device == 1 ? "NVIDIA H100 MIG 1g.10gb" : "NVIDIA H100");
    return 0;
}
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device * 0x11, 16); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 9 : which == 76 ? 0 : 232448;
    return 0;
}
"""


def test_the_callers_current_device_is_chosen_by_uuid_at_each_search(tmp_path):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    source = """
    import sys, types
    from tunepool.pool.pool import handle_for

    for index in (0, 1):
        cuda = types.SimpleNamespace(is_initialized=lambda: True, current_device=lambda: index)
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        print(*(device.id for device in handle_for(None, None).devices))
    """
    output, _ = run_script(tmp_path, source, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert output.split() == [
        "GPU-33333333-3333-3333-3333-333333333333",
        "MIG-11111111-1111-1111-1111-111111111111",
    ]


def test_one_search_uses_one_model(monkeypatch):
    models = ["NVIDIA H100", "NVIDIA H200", "NVIDIA H100", "NVIDIA H100 NVL"]
    pool = [Device(f"GPU-{n}", model, Target(90, 1)) for n, model in enumerate(models)]
    monkeypatch.setattr(local, "current_gpu", lambda: pool[1])
    assert local.of_one_model(pool, None) == (pool[1],)
    assert local.of_one_model(pool, "NVIDIA H100") == (pool[0], pool[2])
    assert local.of_one_model(pool, "nvl") == (pool[3],)
    with pytest.raises(ValueError, match="'H100' matches several models"):
        local.of_one_model(pool, "H100")


def test_a_client_that_names_no_model_leaves_its_own_gpu_alone(monkeypatch, tmp_path):
    daemons_gpu = Device("GPU-1", "NVIDIA H100", Target(90, 1))
    monkeypatch.setattr(local, "current_gpu", lambda: pytest.fail("CUDA was initialized in the client"))
    monkeypatch.setattr(DaemonProvider, "_wait_for_device", lambda provider, model: daemons_gpu)
    provider = DaemonProvider(Endpoint(f"ipc://{tmp_path}/socket"), tmp_path)
    handle = provider.handle(None)
    assert handle.devices == (daemons_gpu,)
    assert provider.coordinator_for(handle) is provider
