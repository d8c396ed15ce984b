"""A fake H100: compiles and binaries are real, but the driver only reports what it is asked to launch."""

import dataclasses
import hashlib
import os
import types
from pathlib import Path

import torch
import triton

from support import Journal
from tunepool.pool import local
from tunepool.pool.pool import handle_for
from tunepool.protocol.types import Target
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.check import Check
from tunepool.runtime.triton.compile import NamedGpu

H100 = Target(90, 232_448)


def _load_binary(name, cubin, *_):
    """Return what Triton's driver would, with the cubin itself as the handle of its function."""
    assert cubin.startswith(b"\x7fELF")
    return name, cubin, 0, 0, 1024


def _note_launch(cubin):
    """Save the cubin in the folder that SIMULATED_GPU_LAUNCHES names, if any, and add its name to the journal there."""
    folder = os.environ.get("SIMULATED_GPU_LAUNCHES")
    if folder:
        file = Path(folder, hashlib.sha256(cubin).hexdigest())
        if not file.exists():
            file.write_bytes(cubin)
        Journal(folder).add(file.name)


def launches_in(folder):
    """Return the cubin of each launch that was made while SIMULATED_GPU_LAUNCHES named this folder."""
    return [Path(folder, name).read_bytes() for name in Journal(folder).read()]


class SimulatedDriver(NamedGpu):
    """This Triton driver loads real binaries, and reports each launch in place of making it."""

    utils = types.SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": H100.shared_memory},
        load_binary=_load_binary,
        unload_module=lambda _: None,
    )

    def __init__(self, on_launch=None):
        super().__init__(H100)
        self._on_launch = on_launch

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, cubin, *_):
            _note_launch(cubin)
            self._on_launch(metadata)

        return launch


def _in_the_worker():
    import time

    def launch(metadata):
        warps = metadata.num_warps
        time.sleep(min((warps - 1) ** 2, 5 + warps) / 50)  # a descent may look ahead as far as 32 warps

    triton.runtime.driver.set_active(SimulatedDriver(launch))
    return _DriverInstaller()


class _DriverInstaller:
    """As a hook, it travels with the kernel."""

    def __call__(self, *_, **__):
        pass

    def __reduce__(self):
        return _in_the_worker, ()


# A kernel of Inductor's does not travel to the device worker, so the driver comes with the check.
CHECK_THAT_PLUGS_IN = Check(compare=_DriverInstaller())


def jit(fn):
    """Return a kernel that workers launch on the fake GPU, where fewer warps are faster."""
    kernel = triton.jit(fn)
    kernel.add_pre_run_hook(_DriverInstaller())
    return kernel


def _as_h100(handle):
    return dataclasses.replace(handle, devices=(dataclasses.replace(handle.devices[0], target=H100),))


def _handle_for_a_kernel(pool, model):
    return _as_h100(handle_for(None, None)) if model == "H100" else handle_for(pool, model)


def name_the_gpu(monkeypatch):
    """Make `build` compile for the fake GPU. `fn` still runs on a cpu device."""
    for module in ("search", "cases"):
        monkeypatch.setattr(f"tunepool.search.{module}.handle_for", lambda *choice: _as_h100(handle_for(*choice)))


def be_the_caller(patch):
    """Make this process tune its kernels for the fake GPU, in the default pool. `patch` is like `setattr`."""
    from tunepool.search import search
    from tunepool.workloads.kernel import KernelWorkload

    patch(KernelWorkload, "required_model", lambda workload: "H100")
    patch(KernelWorkload, "own_device", lambda workload: dataclasses.replace(local.cpu(0), target=H100))
    patch(search, "handle_for", _handle_for_a_kernel)
    patch(torch.cuda, "synchronize", lambda: None)
    patch(torch.cuda, "current_device", lambda: 0)
    patch(torch.cuda, "get_rng_state", lambda device: None)
    patch(torch.cuda, "set_rng_state", lambda state, device: None)


def be_inductors_caller(monkeypatch, pool):
    """Make this process tune Inductor's kernels for the fake GPU, in that pool."""
    handle = _as_h100(handle_for(pool, None))
    monkeypatch.setattr(local, "current_gpu", lambda: handle.devices[0])
    monkeypatch.setattr(triton.runtime.driver, "_active", SimulatedDriver())
    for module in ("search", "ahead"):
        monkeypatch.setattr(f"tunepool.search.{module}.handle_for", lambda *_: handle)


def plug_in(faulty_warps=None):
    """Give this process the fake GPU, and forbid it to compile.

    The number of warps of each launch goes into a journal. A launch with `faulty_warps` warps faults.
    """
    faults = []

    def launch(metadata):
        Journal(".").add(metadata.num_warps)
        if metadata.num_warps == faulty_warps:
            faults.append(cuda_driver.DriverError("CUDA error 700: an illegal memory access was encountered", 700))

    def synchronize():
        for fault in faults:
            raise fault

    event = types.SimpleNamespace(synchronize=synchronize)
    be_the_caller(setattr)
    triton.runtime.driver.set_active(SimulatedDriver(launch))
    triton.JITFunction._do_compile = None
    cuda_driver.synchronize = torch.cuda.synchronize = synchronize
    torch.cuda.current_stream = lambda: types.SimpleNamespace(record_event=lambda: event)
