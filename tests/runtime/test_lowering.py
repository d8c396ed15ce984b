"""What a compile worker learns from a kernel's TTGIR, and which work it spares by that. No GPU is needed."""

import json
import pickle
import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

from resource_kernels import multiply, normalize
from simulated_gpu import H100
from tunepool.runtime.host import env
from tunepool.runtime.triton import launchers
from tunepool.runtime.triton.compile import NamedGpu, compile_binary, gpu_target
from tunepool.runtime.triton.launch import Hooks
from tunepool.runtime.triton.lowering import LoweringPlan, Postponed
from tunepool.runtime.triton.record import Recorder

pytestmark = pytest.mark.seam
X = torch.zeros(16, dtype=torch.float16)


@triton.jit
def scale_rows(x, steps, BLOCK: tl.constexpr):
    """Keep the weights through a loop, beside a total and one row."""
    columns = tl.arange(0, BLOCK)
    weights = tl.load(x + columns).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for step in range(steps):
        total *= weights
        total += tl.load(x + step * BLOCK + columns).to(tl.float32)
    tl.store(x + columns, total.to(tl.float16))


@pytest.fixture(autouse=True)
def as_a_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(triton.runtime.driver, "_active", NamedGpu(H100))
    monkeypatch.setattr(env, "worker_scratch", lambda: tmp_path / "node" / "worker")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


def specialize(kernel, *args, **config):
    return Recorder(kernel, H100).record(args, {"grid": (1,), "warmup": False} | config, Hooks()).specialization


def compile_normalize(plan=None, BLOCK=128, **config):
    specialization = specialize(normalize, X, X, BLOCK=BLOCK, CALL=False, **config)
    return pickle.loads(compile_binary(normalize, specialization, plan).data)


def stop_at(stage, monkeypatch):
    monkeypatch.setattr(CUDABackend, stage, lambda *_: pytest.fail(f"it has reached {stage}"))


class Estimated(Exception):
    pass


def stop_with(pressure):
    raise Estimated(pressure)


@pytest.mark.parametrize(
    ("kernel", "args", "config", "expected"),
    [
        (scale_rows, (X, 8), {"BLOCK": 1024, "num_warps": 8}, 3 * 4),
        (scale_rows, (X, 8), {"BLOCK": 4096, "num_warps": 4}, 3 * 32),
        (multiply, (X, X, 8), {"TILE": 128, "num_warps": 8}, 64),  # its operands are in shared memory
    ],
)
def test_the_pressure_is_a_threads_share_of_the_live_floats(kernel, args, config, expected):
    with pytest.raises(Estimated) as estimated:
        compile_binary(kernel, specialize(kernel, *args, **config), LoweringPlan(stop_with))
    assert estimated.value.args == (expected,)


def test_a_binary_from_the_cache_has_its_pressure_too(monkeypatch):
    pressures = []
    specialization = specialize(scale_rows, X, 8, BLOCK=128)
    compile_binary(scale_rows, specialization, LoweringPlan(pressures.append))
    stop_at("make_ttgir", monkeypatch)
    compile_binary(scale_rows, specialization, LoweringPlan(pressures.append))
    assert pressures == [3, 3]


def test_a_heavy_kernel_is_postponed_before_its_costly_stages(monkeypatch):
    pressures = []
    stop_at("make_llir", monkeypatch)
    with pytest.raises(Postponed):
        plan = LoweringPlan(pressures.append, may_postpone=True)
        compile_binary(scale_rows, specialize(scale_rows, X, 8, BLOCK=32768), plan)
    assert pressures == [768]


def test_a_twin_is_not_lowered_and_has_tritons_own_files(monkeypatch, tmp_path):
    twin = specialize(normalize, X, X, BLOCK=128, CALL=False, num_stages=4)
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path / "stock"))
        stock = triton.compile(twin.source(normalize), target=gpu_target(H100), options=vars(twin.options))
    compile_normalize(num_stages=2)
    for stage in ("make_llir", "make_ptx", "make_cubin"):
        stop_at(stage, monkeypatch)
    compile_normalize(num_stages=4)

    ours = triton.compile(twin.source(normalize), target=gpu_target(H100), options=vars(twin.options))
    assert ours.asm == stock.asm
    assert ours.metadata._asdict() == stock.metadata._asdict()
    assert not list((tmp_path / "node").glob("*.lock"))


def test_configs_with_other_code_or_options_are_no_twins():
    binaries = [compile_normalize(BLOCK=4096, **options) for options in ({}, {"maxnreg": 24}, {"ptx_options": "-O1"})]
    for stages in (2, 3):
        specialization = specialize(multiply, X, X, 8, TILE=64, num_stages=stages)
        binaries.append(pickle.loads(compile_binary(multiply, specialization).data))
    assert len({binary.files[f"{binary.name}.cubin"] for binary in binaries}) == len(binaries)


def test_a_twin_whose_files_a_cleaner_has_removed_is_lowered_again(tmp_path):
    first = compile_normalize(num_stages=2)
    (ptx,) = (tmp_path / "cache").rglob("*.ptx")
    ptx.unlink()
    second = compile_normalize(num_stages=3)
    assert second.files["normalize.cubin"] == first.files["normalize.cubin"]
    assert json.loads(second.files["normalize.json"])["num_stages"] == 3


def test_a_twin_is_postponed_while_another_is_lowered_and_takes_over_if_that_fails(monkeypatch):
    def fail_after_a_twin_has_come(*_):
        with pytest.raises(Postponed):
            compile_normalize(LoweringPlan(may_postpone=True), num_stages=3)
        raise RuntimeError("no ptxas")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="no ptxas"):
        patch.setattr(CUDABackend, "make_cubin", fail_after_a_twin_has_come)
        compile_normalize(num_stages=2)
    assert compile_normalize(LoweringPlan(may_postpone=True), num_stages=3).files["normalize.cubin"]


def test_a_device_worker_waits_for_the_launcher_that_a_compile_worker_is_building(monkeypatch):
    source = specialize(scale_rows, X, 8, BLOCK=128).source(scale_rows)
    events = []
    has_begun = threading.Event()
    may_end = threading.Event()

    def build(*_):
        has_begun.set()
        may_end.wait()
        events.append("built")

    monkeypatch.setattr(launchers, "_has_a_driver", lambda: True)
    monkeypatch.setattr(launchers, "BUILDS_LAUNCHERS", True)
    monkeypatch.setattr(launchers.nvidia, "CudaLauncher", build)
    with launchers.building_launcher(source):
        has_begun.wait()
        may_end.set()
        launchers.wait_for_launcher(source)
        events.append("loaded")
    assert events == ["built", "loaded"]
