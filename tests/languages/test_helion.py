"""Tests of the Helion adapter with the real Helion: in Triton's interpreter, on a simulated H100, or on a GPU."""

import importlib
import inspect
import logging
import os
import re
import runpy
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.interpreter import InterpretedFunction

import simulated_gpu
import tunepool
from support import FAR, PATIENCE, Doorbell, Journal, segfault

helion = pytest.importorskip("helion")

import helion.language as hl  # noqa: E402
from helion.autotuner import EnumFragment, FiniteSearch  # noqa: E402

from tunepool.adapters import helion_candidate  # noqa: E402
from tunepool.adapters.helion import TunepoolProvider, autotuner  # noqa: E402
from tunepool.adapters.helion_codegen import generate_all, generate_code  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples" / "helion_matmul.py"
SIZE = 32
STEP = 100
only_on_a_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("HELION_KEEP_CACHE", "1")  # a Triton cache for each search would mean new workers for each
    monkeypatch.setenv("HELION_CACHE_DIR", str(tmp_path / "helion"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    caplog.set_level(logging.INFO, "tunepool")


@pytest.fixture
def x(device, default_pool):
    return torch.arange(1.0, SIZE + 1, device=device)


@pytest.fixture
def watch(monkeypatch, tmp_path):
    """Give a function that has the workers log each call of a candidate, and then call `hook(source)`.

    It returns the log. It also changes the stored ids, so that a test finds no other test's trials.
    """

    def start(hook):
        journal = Journal(tmp_path)

        class WatchedRunner(helion_candidate.Runner):
            def __call__(self, candidate, *args):
                has_helion = "helion" in sys.modules
                out_of_bounds = str(FAR) in candidate.source
                journal.add(f"pid={os.getpid()} helion={has_helion} out_of_bounds={out_of_bounds}")
                hook(candidate.source)
                return super().__call__(candidate, *args)

        monkeypatch.setattr("tunepool.adapters.helion_linking.Runner", WatchedRunner)
        return journal

    return start


def sleep_by_source(source):
    """Give each candidate a time of its own. The interpreter ignores most options, and a race of ties takes long."""
    time.sleep(zlib.crc32(source.encode()) % 8 / 400)


@pytest.fixture
def launched_here(monkeypatch):
    """Give the list of the Triton kernels that this process launches."""
    calls = []
    for kernel_class in (InterpretedFunction, triton.JITFunction):

        def run(kernel, *args, run=kernel_class.run, **kwargs):
            calls.append(kernel)
            return run(kernel, *args, **kwargs)

        monkeypatch.setattr(kernel_class, "run", run)
    return calls


def add_step(x):
    # A config with an offset crashes, and one with an excess is wrong. Helion's own searches choose neither.
    offset = hl.register_tunable("offset", EnumFragment((0, 1 << 40), search_choices=(0,)))
    excess = hl.register_tunable("excess", EnumFragment((0, 50), search_choices=(0,)))
    for tile in hl.tile(x.size(0)):
        x[tile.index.to(torch.int64) + offset] = x[tile] + STEP + excess
    return x


def config(block, **others):
    usual = {"block_sizes": [block], "offset": 0, "excess": 0}
    return helion.Config(**(usual | others))


def kernel_of(fn=add_step, **settings):
    # A persistent kernel asks for the number of SMs, which a cpu lacks.
    usual = {"autotuner_fn": autotuner(), "autotune_config_overrides": {"pid_type": "flat"}}
    return helion.kernel(fn, **(usual | settings))


def choice_of(kernel, x):
    """Call a kernel, check that `x` is as one launch of a correct config leaves it, and return the chosen config."""
    expected = x + STEP
    assert kernel(x) is x
    assert torch.equal(x, expected)
    return kernel.bind((x,))._config


@only_on_a_cpu
def test_the_example_survives_its_faulting_config(default_pool, monkeypatch, caplog, capsys):
    monkeypatch.delenv("HELION_KEEP_CACHE")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(tl, "cdiv", triton.jit(tl.cdiv.fn))  # Triton was imported before it was told to interpret
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == "right\n"
    assert re.search(rf"1 x crashed\n.*stray={FAR}\n.*SIGSEGV", caplog.text)


@pytest.mark.gpu
def test_on_a_gpu_the_example_survives_its_faulting_config_and_is_stored(monkeypatch):
    monkeypatch.delenv("HELION_KEEP_CACHE")
    first = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=PATIENCE)
    second = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=PATIENCE)
    assert first.stdout == second.stdout == "right\n", first.stderr + second.stderr
    assert re.search(rf"1 x crashed\n.*stray={FAR}\n.*illegal", first.stderr), first.stderr
    assert "stored result" in second.stderr


def test_only_the_winner_is_launched_here_and_bad_configs_are_remembered(x, watch, launched_here, caplog):
    called = set()

    def crash_at_the_second_call(source):
        """Let the config with two warps pass its check, and crash while it is timed."""
        if "num_warps=2" not in source:
            return
        if source in called:
            segfault()
        called.add(source)

    journal = watch(crash_at_the_second_call)
    correct = [config(8), config(32, num_warps=8)]
    wrong = config(32, excess=50)
    configs = [config(32, offset=FAR), wrong, config(32, num_warps=2), config(24), *correct]
    first = choice_of(kernel_of(configs=configs), x)
    assert first in correct
    assert len(launched_here) == 1
    assert "1 x wrong_result" in caplog.text
    assert "1 x compile_error" in caplog.text
    assert "power of two" in caplog.text
    assert re.search(rf"x crashed\n.*offset={FAR}", caplog.text)
    assert re.search(r"num_warps=2\n.*SIGSEGV", caplog.text)
    calls = journal.read()
    assert all("helion=False" in call for call in calls)
    assert any("out_of_bounds=True" in call for call in calls)

    # The same search runs nothing again. Only a config that was outvoted would get another vote.
    configs.remove(wrong)
    assert choice_of(kernel_of(configs=configs), x) == first
    assert journal.read() == calls

    # A search with one more config does run, but not the config that crashed.
    assert choice_of(kernel_of(configs=[*configs, config(4)]), x) in [*correct, config(4)]
    later_calls = journal.read()[len(calls) :]
    assert later_calls
    assert all("out_of_bounds=False" in call for call in later_calls)


def test_wrong_configs_do_not_win_by_being_most_of_the_list(x, monkeypatch, caplog):
    monkeypatch.setattr("tunepool.adapters.helion_provider._RANDOM_VOTERS", 2)
    wrong = [config(block, excess=50) for block in (32, 8, 4, 2)]
    assert choice_of(kernel_of(configs=[*wrong, config(16)]), x) == config(16)
    assert "4 x wrong_result" in caplog.text


def test_a_baseline_function_overrules_the_default_config(x, caplog):
    configs = [config(32), config(16), config(8, excess=50)]
    expected = x + STEP + 50
    kernel = kernel_of(configs=configs, autotune_baseline_fn=lambda x: x.add_(STEP + 50))
    assert torch.equal(kernel(x), expected)
    assert "2 x wrong_result" in caplog.text
    assert "verified by reference" in caplog.text


def test_if_no_config_matches_the_baseline_the_error_has_helions_configs_and_nothing_is_launched(x):
    configs = [config(32), config(16), config(8, excess=50)]
    before = x.clone()
    with pytest.raises(tunepool.NoValidConfig) as raised:
        kernel_of(configs=configs, autotune_baseline_fn=torch.Tensor.neg_)(x)
    assert [trial.config for trial in raised.value.trials] == configs
    assert all(trial.status == "wrong_result" for trial in raised.value.trials)
    assert torch.equal(x, before)


@only_on_a_cpu
def test_the_provider_alone_applies_the_users_tolerance_or_comparison(x, launched_here):
    configs = [config(32, excess=50), config(4, excess=50)]

    def search(**settings):
        bound = helion.kernel(add_step, autotune_baseline_fn=lambda x: x.add_(STEP), **settings).bind((x,))
        return FiniteSearch(bound, (x,), configs, benchmark_provider_cls=TunepoolProvider).autotune()

    assert search(autotune_baseline_atol=51) in configs
    for strict in ({"autotune_baseline_atol": 49}, {"autotune_baseline_accuracy_check_fn": torch.equal}):
        with pytest.raises(tunepool.NoValidConfig, match="2 x wrong_result"):
            search(**strict)
    assert not launched_here


@only_on_a_cpu
def test_a_search_cannot_choose_a_wrong_config_that_it_never_measured(x, caplog):
    class WrongSearch(FiniteSearch):
        def _autotune(self):
            super()._autotune()
            return config(32, excess=50)

    correct = [config(4), config(32)]
    kernel = kernel_of(autotuner_fn=autotuner(WrongSearch, configs=correct))
    assert choice_of(kernel, x) in correct
    assert "Helion's choice failed its last checks" in caplog.text


def test_helions_default_search_runs_in_the_pool_and_resumes(x, device, watch, launched_here, monkeypatch, caplog):
    def search():
        options = {"initial_population": 3, "copies": 1, "max_generations": 1, "num_neighbors": 20, "polish_rounds": 0}
        kernel = kernel_of(autotuner_fn=autotuner(**options), autotune_effort="quick")
        choice = kernel.autotune((x,))
        assert choice_of(kernel, x) == choice
        return choice

    monkeypatch.setattr("tunepool.adapters.helion_provider._RANDOM_VOTERS", 2)
    if device == "cpu":  # Helion's cache, which wraps its default search, does not support a cpu
        monkeypatch.setattr("helion.autotuner.local_cache.extract_device", lambda args: torch.device("mps"))
        monkeypatch.setattr("helion.autotuner.local_cache.get_device_name", str)
    journal = watch(sleep_by_source if device == "cpu" else lambda source: None)
    first = search()
    calls = journal.read()
    assert len(launched_here) == 1
    assert caplog.text.count("configs timed") > 2  # the first population, a generation, and re-timings
    (cached,) = Path(os.environ["HELION_CACHE_DIR"]).glob("*.best_config")
    cached.unlink()  # it would seed the next search, and an interrupted one leaves none
    assert search() == first
    assert journal.read() == calls


@only_on_a_cpu
def test_two_devices_share_a_search(device, watch, tmp_path):
    bell = Doorbell(tmp_path)
    arrivals = Journal(tmp_path, "arrivals")

    def wait_for_the_other_worker(source):
        pid = str(os.getpid())
        if pid in arrivals.read():
            return
        arrivals.add(pid)
        if arrivals.read()[0] == pid:
            bell.wait()
        else:
            bell.ring()

    watch(wait_for_the_other_worker)
    configs = [config(8), config(32)]
    with tunepool.Pool(["cpu", "cpu"]) as pool:
        kernel = kernel_of(configs=configs, autotuner_fn=autotuner(pool=pool), autotune_accuracy_check=False)
        assert choice_of(kernel, torch.ones(SIZE)) in configs
    assert len(arrivals.read()) == 2


def row_peaks_of_a_product(a, b):
    out = torch.empty([a.size(0)], dtype=torch.float32, device=a.device)
    for rows in hl.tile(a.size(0)):
        total = hl.zeros([rows, b.size(1)], dtype=torch.float32)
        for depths in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, depths], b[depths, :])
        out[rows] = torch.tanh(total / 64).amax(1).relu()
    return out


@pytest.fixture
def dying_compiler(monkeypatch, tmp_path):
    """Install a ptxas that crashes its compile worker at two warps, and copies all other PTX to `tmp_path`."""
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(f"""#!/bin/sh
    for file; do case $file in *.ptx)
        grep -q "reqntid 64" $file && kill -SEGV $PPID && exit
        cp $file {tmp_path}
    esac; done
    exec {get_ptxas(simulated_gpu.H100.arch).path} "$@"
    """)
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))


def two_warps():
    return helion.Config(block_sizes=[64, 32], num_warps=2)


def persistent():
    return helion.Config(block_sizes=[64, 32], pid_type="persistent_interleaved", indexing="tensor_descriptor")


def test_a_persistent_kernel_compiles_for_an_h100_despite_a_compiler_that_dies(
    cpu_pool, dying_compiler, watch, launched_here, monkeypatch, tmp_path, caplog
):
    launcher = inspect.getsource(helion.runtime.triton.launcher)
    binaries = Journal(tmp_path, "binaries")

    def simulate_an_h100(source):
        helion_candidate._helion_substitutes(launcher)["helion"].runtime.get_num_sm = lambda device: 132
        triton.runtime.driver.set_active(
            simulated_gpu.SimulatedDriver(lambda metadata: binaries.add(metadata.target.arch))
        )

    journal = watch(simulate_an_h100)
    monkeypatch.setattr("helion._compat._supports_tensor_descriptor", lambda: True)
    args = (torch.ones(128, 64).half(), torch.ones(64, 64).half())
    kernel = helion.kernel(row_peaks_of_a_product, autotuner_fn=autotuner(pool=cpu_pool), autotune_accuracy_check=False)
    assert FiniteSearch(kernel.bind(args), args, [two_warps(), persistent()]).autotune() == persistent()
    assert re.search(r"1 x compile_crash\n.*num_warps=2\n.*SIGSEGV", caplog.text)
    (ptx,) = [file.read_text() for file in tmp_path.glob("*.ptx")]
    assert ".target sm_90a" in ptx
    assert "wgmma" in ptx
    assert "cp.async.bulk.tensor" in ptx
    assert set(binaries.read()) == {"90"}
    assert not launched_here
    assert all("helion=False" in call for call in journal.read())


@pytest.mark.gpu
def test_on_a_gpu_a_persistent_kernel_is_right_despite_a_compiler_that_dies(gpu_pool, dying_compiler, caplog):
    a = torch.randn(1024, 64, device="cuda").half()
    b = torch.randn(64, 64, device="cuda").half()
    configs = [two_warps(), persistent()]
    kernel = helion.kernel(row_peaks_of_a_product, configs=configs, autotuner_fn=autotuner(pool=gpu_pool))
    expected = torch.tanh(a.float() @ b.float() / 64).amax(1).relu()
    torch.testing.assert_close(kernel(a, b), expected, rtol=1e-2, atol=1e-2)
    assert "1 x compile_crash" in caplog.text
    assert kernel.bind((a, b))._config == persistent()


@pytest.fixture
def codegen(device):
    """Give a bound kernel, enough configs for one fork, and the code or error that each has without a fork."""
    bound = kernel_of(autotune_precompile_jobs=2).bind((torch.ones(SIZE, device=device),))
    configs = [config(block, num_stages=stages) for stages in range(1, 5) for block in (8, 16, 24, 32)]
    return bound, configs, [str(generate_code(bound, each)) for each in configs]


def test_forks_generate_the_same_code_as_the_caller(codegen, caplog):
    bound, configs, expected = codegen
    assert [str(code) for code in generate_all(bound, configs)] == expected
    assert "forks failed" not in caplog.text


def test_the_caller_generates_the_code_of_a_fork_that_dies(codegen, monkeypatch, caplog):
    bound, configs, expected = codegen
    caller = os.getpid()
    to_code = bound.to_code

    def die_in_a_fork(*args, **kwargs):
        if os.getpid() != caller:
            os._exit(1)
        return to_code(*args, **kwargs)

    monkeypatch.setattr(bound, "to_code", die_in_a_fork)
    assert [str(code) for code in generate_all(bound, configs)] == expected
    assert "forks failed to generate the code" in caplog.text


@only_on_a_cpu
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (
            {"autotune_benchmark_fn": print, "configs": [config(8), config(16)]},
            ValueError,
            "autotune_benchmark_fn would launch candidates",
        ),
        ({"autotune_handoff": True}, ValueError, "autotune_handoff would launch candidates"),
        ({"autotuner_fn": autotuner, "configs": [config(8), config(16)]}, TypeError, r"autotuner\(\), not autotuner"),
    ],
)
def test_settings_that_would_launch_candidates_in_the_caller_are_refused(x, launched_here, settings, error, message):
    with pytest.raises(error, match=message):
        kernel_of(**settings)(x)
    assert not launched_here


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="search must be a search class"):
        autotuner("PatternSearch")
    with pytest.raises(TypeError, match=r"pool must be a tunepool\.Pool"):
        autotuner(pool=["cpu"])


@pytest.mark.parametrize("version", ["1.4.0", "1.6.2", None])
def test_a_missing_or_unsupported_helion_is_named(monkeypatch, version):
    def installed(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr("importlib.metadata.version", installed)
    monkeypatch.delitem(sys.modules, "tunepool.adapters.helion")
    with pytest.raises(ImportError, match=rf"{version or 'found for helion'}.* needs Helion 1\.5\.0 to .* extra"):
        importlib.import_module("tunepool.adapters.helion")
