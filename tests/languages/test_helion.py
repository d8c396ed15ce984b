"""The real Helion and its searches: in Triton's interpreter, for an H100 on paper, or on a GPU."""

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

import paper_gpu
import tunepool
from support import FAR, PATIENCE, Doorbell, Journal, segfault

helion = pytest.importorskip("helion")

import helion.language as hl  # noqa: E402
from helion.autotuner import EnumFragment, FiniteSearch  # noqa: E402

from tunepool.adapters import helion_candidate  # noqa: E402
from tunepool.adapters.helion import TunepoolProvider, autotuner  # noqa: E402
from tunepool.adapters.helion_rendering import render, render_all  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples" / "helion_matmul.py"
SIZE, STEP = 32, 100
only_on_a_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("HELION_KEEP_CACHE", "1")  # a Triton cache for each search would mean new workers for each
    monkeypatch.setenv("HELION_CACHE_DIR", str(tmp_path / "helion"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    caplog.set_level(logging.INFO, "tunepool")


@pytest.fixture
def x(device, default_pool):
    return torch.arange(1.0, SIZE + 1, device=device)


@pytest.fixture
def watch(monkeypatch, tmp_path):
    """Has workers note each call of a candidate, and then call `hook(source)`. That makes a test's trials its own."""

    def start(hook):
        journal = Journal(tmp_path)

        class Watched(helion_candidate.Runner):
            def __call__(self, candidate, *args):
                journal.add(f"pid={os.getpid()} helion={'helion' in sys.modules} strays={str(FAR) in candidate.source}")
                hook(candidate.source)
                return super().__call__(candidate, *args)

        monkeypatch.setattr("tunepool.adapters.helion_linking.Runner", Watched)
        return journal

    return start


def spread_out(source):
    """Work of its own length for each config. The interpreter ignores most options, and ties are raced at length."""
    time.sleep(zlib.crc32(source.encode()) % 8 / 400)


@pytest.fixture
def launched_here(monkeypatch):
    calls = []
    for kind in (InterpretedFunction, triton.JITFunction):

        def run(kernel, *args, run=kind.run, **kwargs):
            calls.append(kernel)
            return run(kernel, *args, **kwargs)

        monkeypatch.setattr(kind, "run", run)
    return calls


def add_step(x):
    stray = hl.register_tunable("stray", EnumFragment((0, 1 << 40), search_choices=(0,)))
    excess = hl.register_tunable("excess", EnumFragment((0, 50), search_choices=(0,)))
    for tile in hl.tile(x.size(0)):
        x[tile.index.to(torch.int64) + stray] = x[tile] + STEP + excess
    return x


def config(block, **others):
    return helion.Config(**{"block_sizes": [block], "stray": 0, "excess": 0} | others)


def kernel_of(fn=add_step, **settings):
    # A persistent kernel asks for the number of SMs, which a cpu lacks.
    usual = {"autotuner_fn": autotuner(), "autotune_config_overrides": {"pid_type": "flat"}}
    return helion.kernel(fn, **usual | settings)


def choice_of(kernel, x):
    """Calls it, and checks that `x` is as one launch of a right config leaves it."""
    expected = x + STEP
    assert kernel(x) is x and torch.equal(x, expected)
    return kernel.bind((x,))._config


@only_on_a_cpu
def test_the_example_survives_its_planted_config(default_pool, monkeypatch, caplog, capsys):
    monkeypatch.delenv("HELION_KEEP_CACHE")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(tl, "cdiv", triton.jit(tl.cdiv.fn))  # Triton was imported before it was told to interpret
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == "right\n"
    assert re.search(rf"1 x crashed\n.*stray={FAR}\n.*SIGSEGV", caplog.text)


@pytest.mark.gpu
def test_on_a_gpu_the_example_survives_its_planted_config_and_is_stored(monkeypatch):
    monkeypatch.delenv("HELION_KEEP_CACHE")
    first, second = (
        subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=PATIENCE) for _ in range(2)
    )
    assert first.stdout == second.stdout == "right\n", first.stderr + second.stderr
    assert re.search(rf"1 x crashed\n.*stray={FAR}\n.*illegal", first.stderr), first.stderr
    assert "stored result" in second.stderr


def test_only_the_winner_is_launched_here_and_bad_configs_are_remembered(x, watch, launched_here, caplog):
    timed = set()

    def fault_while_timing(source):
        if "num_warps=2" in source:
            segfault() if source in timed else timed.add(source)

    journal, sound = watch(fault_while_timing), [config(8), config(32, num_warps=8)]
    configs = [config(32, stray=FAR), config(32, excess=50), config(32, num_warps=2), config(24), *sound]
    first = choice_of(kernel_of(configs=configs), x)
    assert first in sound and len(launched_here) == 1
    assert all(words in caplog.text for words in ("1 x wrong_result", "1 x compile_error", "power of two"))
    assert re.search(rf"x crashed\n.*stray={FAR}", caplog.text) and re.search(r"num_warps=2\n.*SIGSEGV", caplog.text)
    calls = journal.read()
    assert all("helion=False" in call for call in calls) and any("strays=True" in call for call in calls)

    # A config that was outvoted would be voted on again.
    del configs[1]
    assert choice_of(kernel_of(configs=configs), x) == first
    assert journal.read() == calls
    assert choice_of(kernel_of(configs=[*configs, config(4)]), x) in [*sound, config(4)]
    assert (later := journal.read()[len(calls) :]) and all("strays=False" in call for call in later)


def test_wrong_configs_do_not_win_by_being_most_of_the_list(x, monkeypatch, caplog):
    monkeypatch.setattr("tunepool.adapters.helion_provider._VOTERS", 2)
    wrong = [config(block, excess=50) for block in (32, 8, 4, 2)]
    assert choice_of(kernel_of(configs=[*wrong, config(16)]), x) == config(16)
    assert "4 x wrong_result" in caplog.text


def test_a_baseline_function_overrules_the_default_config(x, caplog):
    configs, expected = [config(32), config(16), config(8, excess=50)], x + STEP + 50
    assert torch.equal(kernel_of(configs=configs, autotune_baseline_fn=lambda x: x.add_(STEP + 50))(x), expected)
    assert "2 x wrong_result" in caplog.text and "verified by reference" in caplog.text

    with pytest.raises(tunepool.NoValidConfig) as raised:
        kernel_of(configs=configs, autotune_baseline_fn=torch.Tensor.neg_)(x)
    assert [(trial.config, trial.status) for trial in raised.value.trials] == [(c, "wrong_result") for c in configs]
    assert torch.equal(x, expected)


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
def test_a_search_cannot_crown_a_wrong_config_that_it_never_measured(x, caplog):
    class Fickle(FiniteSearch):
        def _autotune(self):
            super()._autotune()
            return config(32, excess=50)

    sound = [config(4), config(32)]
    assert choice_of(kernel_of(autotuner_fn=autotuner(Fickle, configs=sound)), x) in sound
    assert "Helion's choice failed its last checks" in caplog.text


def test_helions_default_search_runs_in_the_pool_and_resumes(x, device, watch, launched_here, monkeypatch, caplog):
    def search():
        options = {"initial_population": 3, "copies": 1, "max_generations": 1, "num_neighbors": 20, "polish_rounds": 0}
        kernel = kernel_of(autotuner_fn=autotuner(**options), autotune_effort="quick")
        choice = kernel.autotune((x,))
        assert choice_of(kernel, x) == choice
        return choice

    monkeypatch.setattr("tunepool.adapters.helion_provider._VOTERS", 2)
    if device == "cpu":  # Helion's cache, which wraps its default search, refuses to name one
        monkeypatch.setattr("helion.autotuner.local_cache.extract_device", lambda args: torch.device("mps"))
        monkeypatch.setattr("helion.autotuner.local_cache.get_device_name", str)
    journal = watch(spread_out if device == "cpu" else len)
    first, calls = search(), journal.read()
    assert len(launched_here) == 1
    assert caplog.text.count("configs timed") > 2  # the first population, a generation, and re-timings
    (cached,) = Path(os.environ["HELION_CACHE_DIR"]).glob("*.best_config")
    cached.unlink()  # it would seed the next search, and an interrupted one leaves none
    assert search() == first and journal.read() == calls


@only_on_a_cpu
def test_two_devices_share_a_search(device, watch, tmp_path):
    bell, arrivals = Doorbell(tmp_path), Journal(tmp_path, "arrivals")

    def meet(source):
        if str(os.getpid()) not in arrivals.read():
            arrivals.add(os.getpid())
            bell.wait() if arrivals.read()[0] == str(os.getpid()) else bell.ring()

    watch(meet)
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
    """Takes its compile worker with it at two warps, and keeps all other PTX."""
    (ptxas := tmp_path / "ptxas").write_text(f"""#!/bin/sh
    for file; do case $file in *.ptx)
        grep -q "reqntid 64" $file && kill -SEGV $PPID && exit
        cp $file {tmp_path}
    esac; done
    exec {get_ptxas(paper_gpu.H100.arch).path} "$@"
    """)
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    persistent = {"pid_type": "persistent_interleaved", "indexing": "tensor_descriptor"}
    return [helion.Config(block_sizes=[64, 32], **each) for each in ({"num_warps": 2}, persistent)]


def test_a_persistent_kernel_compiles_for_an_h100_past_a_compiler_that_dies(
    cpu_pool, dying_compiler, watch, launched_here, monkeypatch, tmp_path, caplog
):
    launcher = inspect.getsource(helion.runtime.triton.launcher)
    binaries = Journal(tmp_path, "binaries")

    def plug_in(source):
        helion_candidate._runtime(launcher)["helion"].runtime.get_num_sm = lambda device: 132
        triton.runtime.driver.set_active(paper_gpu.PaperDriver(lambda metadata: binaries.add(metadata.target.arch)))

    journal = watch(plug_in)
    monkeypatch.setattr("helion._compat._supports_tensor_descriptor", lambda: True)
    args = torch.ones(128, 64).half(), torch.ones(64, 64).half()
    kernel = helion.kernel(row_peaks_of_a_product, autotuner_fn=autotuner(pool=cpu_pool), autotune_accuracy_check=False)
    assert FiniteSearch(kernel.bind(args), args, dying_compiler).autotune() == dying_compiler[1]
    assert re.search(r"1 x compile_crash\n.*num_warps=2\n.*SIGSEGV", caplog.text)
    (ptx,) = [file.read_text() for file in tmp_path.glob("*.ptx")]
    assert all(words in ptx for words in (".target sm_90a", "wgmma", "cp.async.bulk.tensor"))
    assert set(binaries.read()) == {"90"} and not launched_here
    assert all("helion=False" in call for call in journal.read())


@pytest.mark.gpu
def test_on_a_gpu_a_persistent_kernel_is_right_past_a_compiler_that_dies(gpu_pool, dying_compiler, caplog):
    a, b = torch.randn(1024, 64, device="cuda").half(), torch.randn(64, 64, device="cuda").half()
    kernel = helion.kernel(row_peaks_of_a_product, configs=dying_compiler, autotuner_fn=autotuner(pool=gpu_pool))
    expected = torch.tanh(a.float() @ b.float() / 64).amax(1).relu()
    torch.testing.assert_close(kernel(a, b), expected, rtol=1e-2, atol=1e-2)
    assert "1 x compile_crash" in caplog.text and kernel.bind((a, b))._config == dying_compiler[1]


def test_forks_generate_the_same_code_and_their_deaths_lose_none(device, monkeypatch, caplog):
    bound = kernel_of(autotune_precompile_jobs=2).bind((torch.ones(SIZE, device=device),))
    configs = [config(block, num_stages=stages) for stages in range(1, 5) for block in (8, 16, 24, 32)]
    expected = [str(render(bound, each)) for each in configs]
    assert list(map(str, render_all(bound, configs))) == expected
    assert "forks failed" not in caplog.text

    caller, to_code = os.getpid(), bound.to_code
    monkeypatch.setattr(bound, "to_code", lambda *a, **k: to_code(*a, **k) if os.getpid() == caller else os._exit(1))
    assert list(map(str, render_all(bound, configs))) == expected
    assert "forks failed to generate the code" in caplog.text


@only_on_a_cpu
@pytest.mark.parametrize(
    ("settings", "error", "words"),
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
def test_what_would_run_candidates_here_is_refused(x, launched_here, settings, error, words):
    with pytest.raises(error, match=words):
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
