"""Recording and compiling for an H100, with real compile workers and no GPU."""

import collections
import contextlib
import os
import pickle
import types
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas
from triton.language import target_info
from triton.language.extra import libdevice

import tunepool
from simulated_gpu import H100, SimulatedDriver
from support import Journal, statuses
from tunepool.options import Options, Timing
from tunepool.runtime.triton import load
from tunepool.runtime.triton.background import preparing_triton
from tunepool.runtime.triton.compile import (
    NamedGpu,
    StagesHook,
    binary_from_files,
    compile_binary,
    gpu_target,
    pack_kernel,
    short_formats,
)
from tunepool.runtime.triton.launch import Hooks, Launch, ZeroArguments
from tunepool.runtime.triton.record import Recorder, install_binary
from tunepool.runtime.triton.specialized import BinaryLaunch
from tunepool.search.search import Search
from tunepool.strategies.space import Listed
from tunepool.worker.device.checks.partial_sums import Match, follows_a_size, sizes_in
from tunepool.workloads.callable import CallableWorkload, PreparedCallable
from tunepool.workloads.triton import RecordedTritonKernel, _SharedKernel

pytestmark = pytest.mark.seam
FACTOR = tl.constexpr(3)
Strides = collections.namedtuple("Strides", "rows columns")
total = torch.ones(1)  # A local of the kernel `square` has this name too, and must not be taken for it.


@triton.constexpr_function
def squared(n):
    return n * n


@triton.jit
def scaled(value):
    return libdevice.exp(value) * FACTOR


library = types.ModuleType("library")
library.scaled = scaled
library.unpicklable = (n for n in "")


@triton.jit
def square(
    x: torch.Tensor,
    size,
    strides,
    TILE: tl.constexpr,
    KIND: tl.constexpr = tl.float16,
    THEN: tl.constexpr = scaled,
):
    tl.static_assert(TILE != 32, "not 32")
    tl.static_assert(target_info.cuda_capability_geq(9))
    tl.static_assert(KIND is tl.float16)
    tile = x + tl.arange(0, TILE)[:, None] * strides.rows + tl.arange(0, TILE)[None, :] * strides.columns
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(size):
        total = tl.dot(tl.load(tile + step * squared(4)), tl.load(tile + step * 32), total)
    tl.store(tile, THEN(library.scaled(total)).to(KIND))


@triton.jit
def checked(x, TAG: tl.constexpr):
    tl.device_assert(tl.load(x) < TAG, "too high")
    tl.store(x, TAG)


def record(kernel, *args, grid=(1,), **kwargs):
    """Record a launch for an H100, without compiling or running it."""
    return Recorder(kernel, H100).record(args, {"grid": grid, "warmup": False} | kwargs, Hooks())


def record_square(tile, **options):
    """Record a launch of `square` with this tile size."""
    return record(square, torch.zeros(16, dtype=torch.float16), 8, Strides(128, 1), TILE=tile, **options)


@dataclass(frozen=True)
class HasCubin:
    """This runnable only checks that its binary has a cubin, since a cpu worker cannot launch one."""

    compile_id: str

    def bind(self, shared, args, artifacts):
        binary = pickle.loads(artifacts[self.compile_id].data)
        return lambda: contextlib.nullcontext(binary.files[f"{binary.name}.cubin"].index(b"\x7fELF"))


@dataclass(frozen=True, kw_only=True, eq=False)
class CompileOnly(CallableWorkload):
    """This workload's configs are a kernel's recorded launches, which are compiled and never launched."""

    kernel: object

    def prepare(self, device, configs, planned):
        return PreparedCompiles(self, device, configs, planned)


class PreparedCompiles(PreparedCallable):
    """This is a `CompileOnly` workload that gives each config its one compile task."""

    def record(self, position):
        self.has_winner_files = True
        launch = super().record(position)
        kernel = self.workload.kernel
        task = self.configs.config_at(position).specialization.task(kernel, pack_kernel(kernel))
        launch.compiles = lambda: (task,)
        launch.runnable = lambda: HasCubin(task.id)
        return launch


def search_of_compiles(pool, kernel, recordings, compile_timeout=120):
    workload = CompileOnly(fn=print, kernel=kernel, key=None, check=None, timing=Timing())
    return Search(workload, Listed(recordings), Options(pool=pool, compile_timeout=compile_timeout))


def compile_through(pool, kernel, recordings, compile_timeout=120):
    """Compile the recorded launches in the pool, and return the search's result."""
    return search_of_compiles(pool, kernel, recordings, compile_timeout).run()


def binary_of(pool, kernel, recording):
    """Compile one recorded launch in the pool, and return its binary."""
    search = search_of_compiles(pool, kernel, [recording])
    search.run()
    return binary_from_files(search.winner_files)


@pytest.fixture
def named_gpu(monkeypatch):
    """Let Triton compile for an H100 in this process."""
    monkeypatch.setattr(triton.runtime.driver, "_active", NamedGpu(H100))


def test_a_compile_succeeds_or_says_why_it_failed_or_that_the_kernel_is_too_large(cpu_pool):
    recordings = [record_square(16), record_square(32), record_square(128, num_stages=8, num_warps=8)]
    result = compile_through(cpu_pool, square, recordings)
    assert statuses(result) == ["ok", "compile_error", "too_large"]
    assert "not 32" in result.trials[1].detail
    assert "shared memory" in result.trials[2].detail

    sound, refused, too_large = result.trials
    assert 0 < sound.registers < 256 and sound.spills == 0 and sound.shared_memory > 0 and 0 < sound.occupancy <= 1
    assert (refused.registers, refused.spills, refused.shared_memory, refused.occupancy) == (None,) * 4
    assert f"Required: {too_large.shared_memory}," in too_large.detail
    assert (too_large.registers, too_large.spills, too_large.occupancy) == (None,) * 3


def test_a_kernel_that_is_too_large_never_reaches_ptxas_and_is_refused_from_the_cache(named_gpu, tmp_path, monkeypatch):
    specialization = record_square(128, num_stages=8, num_warps=8).specialization
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CUDABackend, "make_ptx", lambda *_: pytest.fail("it was lowered to the end"))
    with pytest.raises(triton.OutOfResources) as first:
        compile_binary(square, specialization)
    monkeypatch.setattr(CUDABackend, "make_ttgir", lambda *_: pytest.fail("it was compiled again"))
    with pytest.raises(triton.OutOfResources) as second:
        compile_binary(square, specialization)
    assert first.value.required == second.value.required > H100.shared_memory


def test_a_kernel_that_just_fits_is_not_refused_and_has_tritons_own_binary(named_gpu, tmp_path, monkeypatch):
    specialization = record_square(16, num_stages=3).specialization
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "stock"))
    options = vars(specialization.options)
    stock = triton.compile(specialization.source(square), target=gpu_target(H100), options=options)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "ours"))
    snug = replace(specialization, target=replace(H100, shared_memory=stock.metadata.shared))
    assert stock.metadata.shared > 0
    assert pickle.loads(compile_binary(square, snug).data).files["square.cubin"] == stock.asm["cubin"]


def test_the_hash_from_another_process_is_tritons_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    own = triton.runtime.cache.triton_key()
    monkeypatch.setattr(triton.runtime.cache, "triton_key", None)
    with preparing_triton():
        pass
    assert triton.runtime.cache.triton_key() == own


def test_ptxas_runs_with_the_compilers_malloc_and_the_callers_own_tunables(cpu_pool, tmp_path, monkeypatch):
    ptxas = tmp_path / "ptxas"
    seen = tmp_path / "seen"
    ptxas.write_text(f'#!/bin/sh\necho "$GLIBC_TUNABLES" >{seen}\nexec {get_ptxas(H100.arch).path} "$@"\n')
    ptxas.chmod(0o755)
    # Triton's version decides which of these variables applies to an H100.
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(name, str(ptxas))
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    compile_through(cpu_pool, square, [record_square(16)])
    tunables = seen.read_text().strip().split(":")
    assert [each for each in tunables if "hugetlb" in each] == ["glibc.malloc.hugetlb=1", "glibc.malloc.hugetlb=0"]


def test_compile_workers_do_not_import_torch(cpu_pool):
    compile_through(cpu_pool, square, [record_square(16)])
    workers = [each for each in psutil.Process().children(recursive=True) if "compile" in each.cmdline()]
    assert len(workers) > 1
    assert not any("libtorch" in mapping.path for worker in workers for mapping in worker.memory_maps())


def test_the_binary_is_the_one_triton_would_build_and_its_launch_finds_it(cpu_pool, named_gpu, monkeypatch):
    kernel = triton.jit(checked.fn)
    x = torch.zeros(1)
    recording = record(kernel, x, TAG=7, num_warps=2)
    binary = binary_of(cpu_pool, kernel, recording)
    stock = triton.jit(checked.fn).warmup(x, TAG=7, num_warps=2, grid=(1,))

    monkeypatch.setattr(triton.compiler, "compile", lambda *_, **__: pytest.fail("compiled in the caller"))
    install_binary(kernel, recording.key, recording.specialization, binary)
    ours = kernel.warmup(x, TAG=7, num_warps=2, grid=(1,))
    assert ours.hash == stock.hash
    assert ours.asm["cubin"] == stock.asm["cubin"]
    assert ours.asm.keys() == stock.asm.keys()
    assert ".target sm_90" in ours.asm["ptx"]

    cubin = Path(ours.metadata_group["checked.cubin"])
    cubin.write_bytes(b"damaged")
    again = triton.jit(checked.fn)
    install_binary(again, recording.key, recording.specialization, binary)
    cubin.write_bytes(stock.asm["cubin"])
    assert again.warmup(x, TAG=7, num_warps=2, grid=(1,)).asm["cubin"] == stock.asm["cubin"]


def test_a_constant_that_tritons_hash_misses_still_gives_a_new_binary(cpu_pool):
    def kernel(x):
        tl.store(x, library.LIMIT)

    cubins = []
    for limit in (1, 2, 1):
        library.LIMIT = tl.constexpr(limit)
        jitted = triton.jit(kernel)
        cubins.append(binary_of(cpu_pool, jitted, record(jitted, torch.zeros(1))).files["kernel.cubin"])
    assert cubins[0] == cubins[2] != cubins[1]


def test_a_workers_kernels_hold_what_tritons_own_hold(cpu_pool, named_gpu):
    def comparable(compiled):
        return vars(compiled) | {"asm": compiled.asm["cubin"], "metadata_group": None}

    x = torch.zeros(1)
    unpacker = load.Unpacker()
    pairs = []
    for kernel, args, options in [
        (checked, (x,), {"TAG": 1, "num_warps": 2}),
        (checked, (x,), {"TAG": 2, "num_warps": 8, "launch_pdl": True}),
        (square, (x.half(), 8, Strides(128, 1)), {"TILE": 16}),
    ]:
        binary = binary_of(cpu_pool, kernel, record(kernel, *args, **options))
        stock = triton.jit(kernel.fn).warmup(*args, grid=(1,), **options)
        pairs.append((unpacker.kernel(stock.src, binary), stock))
    for ours, stock in pairs:
        assert comparable(ours) == comparable(stock)


@pytest.mark.parametrize(
    ("on_kernel", "at_launch"), [(None, {}), (True, {}), (None, {"debug": True}), (True, {"debug": False})]
)
def test_debug_is_chosen_as_triton_chooses_it(named_gpu, on_kernel, at_launch):
    kernel = triton.jit(checked.fn, debug=on_kernel)
    stock = kernel.warmup(torch.zeros(1), TAG=1, grid=(1,), **at_launch)
    assert record(kernel, torch.zeros(1), TAG=1, **at_launch).specialization.options.debug == stock.metadata.debug


def test_recording_evaluates_heuristics_and_the_grid_and_changes_nothing():
    wrapped = triton.heuristics({"TAG": lambda arguments: arguments["x"].numel()})(triton.jit(checked.fn))
    recording = record(wrapped, torch.zeros(5), grid=lambda meta: (meta["TAG"], 2))
    assert recording.launch.grid == (5, 2)
    assert recording.launch.kwargs == {"TAG": 5}
    assert isinstance(wrapped.fn, triton.JITFunction)
    assert not wrapped.fn.device_caches


@pytest.mark.parametrize("grid", [(3,), (3, 2), (3, 2, 5), lambda meta: (meta["TILE"], meta["size"])])
def test_a_launch_without_the_jit_gives_the_launcher_what_the_jit_does(monkeypatch, grid):
    launches = []

    class NotingDriver(SimulatedDriver):
        def launcher_cls(self, source, metadata):
            def launch(x, y, z, stream, cubin, packed, lazy_metadata, on_enter, on_exit, *arguments):
                launches.append((source.signature, x, y, z, cubin, packed, arguments))

            return launch

    def loaded(artifact_id, artifact, source):
        return load.Unpacker().kernel(source, pickle.loads(artifact.data))

    kernel = triton.jit(square.fn)
    wrapped = triton.heuristics({"TILE": lambda arguments: 16})(kernel)
    x = torch.zeros(16, dtype=torch.float16)
    options = {"strides": Strides(128, 1), "size": 1, "num_warps": 2}  # Triton makes a constant of each 1
    dry_run = record(wrapped, x, grid=grid, **options)
    runnable = RecordedTritonKernel(_SharedKernel(kernel), dry_run).runnable()
    assert isinstance(runnable, BinaryLaunch)

    monkeypatch.setattr(triton.runtime.driver, "_active", None)  # the compile sets it
    artifact = compile_binary(kernel, dry_run.specialization)
    triton.runtime.driver.set_active(NotingDriver())
    # Without a module, a kernel has nothing to unload when it is collected, by which time this driver is gone.
    monkeypatch.setattr(NotingDriver.utils, "load_binary", lambda name, cubin, *_: (None, cubin, 0, 0, 1024))
    monkeypatch.setattr(load.Interceptor, "of_this_process", types.SimpleNamespace(loaded=loaded), raising=False)
    runnable.bind(None, (), {runnable.artifact: artifact})()
    wrapped[grid](x, **options)
    ours, tritons = launches
    assert ours == tritons


def runnable(kernel, hooks, tag=1):
    """Return what a worker runs for a launch of a kernel like `checked`."""
    dry_run = Recorder(kernel, H100).record((torch.zeros(1),), {"TAG": tag, "grid": (1,), "warmup": False}, hooks)
    return RecordedTritonKernel(_SharedKernel(kernel), dry_run).runnable()


def test_partial_sums_follow_a_tile_though_only_some_configs_have_a_hook():
    with_hook = sizes_in(runnable(checked, Hooks(after=print), tag=16))
    without = sizes_in(runnable(checked, Hooks(), tag=32))
    assert follows_a_size(Match(extents=[(8, 4)], is_nested=False), [with_hook], [without])
    assert not follows_a_size(Match(extents=[(4, 8)], is_nested=False), [with_hook], [without])


def test_a_launch_keeps_the_jit_if_a_hook_or_a_subclass_takes_part_in_it():
    class Counting(triton.JITFunction):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    hooked = triton.jit(checked.fn)
    hooked.add_pre_run_hook(print)
    assert isinstance(runnable(checked, Hooks()), BinaryLaunch)
    assert isinstance(runnable(checked, Hooks(before=(ZeroArguments(("x",)),))), Launch)
    assert isinstance(runnable(checked, Hooks(after=print)), Launch)
    assert isinstance(runnable(hooked, Hooks()), Launch)
    assert isinstance(runnable(Counting(checked.fn), Hooks()), Launch)


def test_a_recorder_takes_no_stages_hook_from_another_threads_compile():
    plain = record(checked, torch.zeros(1), TAG=1)
    with StagesHook(lambda *_: ("a key", "1"), "of another launch").installed():
        meanwhile = record(checked, torch.zeros(1), TAG=1)
    assert (meanwhile.key, meanwhile.specialization.stages_hook) == (plain.key, None)


def test_a_global_that_changed_is_refused_as_in_triton(monkeypatch):
    kernel = triton.jit(scaled.fn)
    record(kernel, 1.0)
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(4))
    with pytest.raises(RuntimeError, match="Global variable FACTOR has changed"):
        record(kernel, 1.0)


def test_a_callables_kernels_go_to_the_compile_workers(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def fn(tile):
        triton.runtime.driver.set_active(SimulatedDriver())
        triton.knobs.compilation.listener = lambda **_: os.abort()  # A compile in this process would abort it.
        try:
            first = checked.warmup(torch.zeros(1), tile, grid=(1,))
            second = square.warmup(torch.zeros(16, dtype=torch.float16), 8, Strides(128, 1), tile, grid=(1,))
        except Exception:
            os.abort()
        finally:
            triton.knobs.compilation.listener = None
            triton.runtime.driver.set_active(None)
        journal.add((tile, first.name, second.name))

    assert statuses(tunepool.tune(fn, [16, 32], pool=cpu_pool)) == ["ok", "compile_error"]
    assert set(journal.read()) == {"(16, 'checked', 'square')"}


def test_a_ptxas_that_hangs_aborts_or_is_killed_gets_the_matching_status(cpu_pool, tmp_path, monkeypatch):
    journal = Journal(tmp_path)
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(f"""#!/bin/sh
    case "$*" in
      *--hang*) echo $$ >> {journal.path}; printf '%s\\n' "$@" | grep '[.]ptx$' >> {journal.path}; exec sleep 600;;
      *--abort*) echo "out of luck" >&2; kill -ABRT $$;;
      *--killed*) kill -KILL $$;;
    esac
    exec {get_ptxas(H100.arch).path} "$@"
    """)
    ptxas.chmod(0o755)
    for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(variable, str(ptxas))
    flags = ["--hang", "--abort", "--killed", None]
    recordings = [record(checked, torch.zeros(1), TAG=1, ptx_options=flag) for flag in flags]
    result = compile_through(cpu_pool, checked, recordings, compile_timeout=5)
    assert statuses(result) == ["compile_timeout", "compile_crash", "error", "ok"]
    assert "out of luck" in result.trials[1].detail
    hung, its_input = journal.read()
    assert not psutil.pid_exists(int(hung))
    assert not os.path.exists(its_input)


def test_a_kernel_compiles_though_the_caller_has_triton_keep_only_binaries(cpu_pool, monkeypatch):
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    result = compile_through(cpu_pool, checked, [record(checked, torch.zeros(1), TAG=1, num_warps=2)])
    assert statuses(result) == ["ok"]


@pytest.mark.parametrize(("mode", "formats"), [("widen", set()), ("round", {"bf16"}), ("dot", {"tf32"})])
def test_a_binary_tells_which_short_floats_it_computes_in(named_gpu, mode, formats):
    def kernel(x, out, MODE: tl.constexpr):
        tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        values = tl.load(x + tile).to(tl.float32) * 1.1
        if MODE == "round":
            values = values.to(tl.bfloat16)
        if MODE == "dot":
            values = tl.dot(values, values)
        tl.store(out + tile, values)

    assert short_formats(triton.jit(kernel).warmup(torch.bfloat16, torch.float32, mode, grid=(1,))) == formats
