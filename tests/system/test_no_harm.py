"""An autotuner runs whatever Triton's would: subclasses, odd timers, other vendors, and tunepool's own errors."""

import logging
import math
import os
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner

import tunepool
from kernels import CRASHER, SIZE, add_one, blocks, grid, launch_on_zeros, tuned
from support import FAR, run_script

pytestmark = pytest.mark.seam


def make_autotuner(kind, configs, **options):
    """Return an autotuner of this class around `add_one`."""
    kernel = triton.jit(add_one)
    return kind(kernel, kernel.arg_names, configs, ["size"], None, None, **options)


class Table:
    """A Table is a cache with only the methods that Triton calls."""

    def __init__(self):
        self._rows = {}

    def __contains__(self, key):
        return repr(key) in self._rows

    def __getitem__(self, key):
        return self._rows[repr(key)]

    def __setitem__(self, key, config):
        self._rows[repr(key)] = config


class Strict(Autotuner):
    """This autotuner is unhashable, has no attributes beyond its own, and counts how often it prunes."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.cache = Table()
        self.prunings = 0

    def __eq__(self, other):
        return True

    def __getattr__(self, name):
        assert not name.startswith("tunepool"), "Triton does not read that"
        raise AttributeError(name)

    def prune_configs(self, kwargs):
        self.prunings += 1
        return self.configs


class StrictWithBench(Strict):
    """This autotuner overrides `_bench`, only to call Triton's."""

    def _bench(self, *args, **kwargs):
        return super()._bench(*args, **kwargs)


class OnAnotherThread(Strict):
    """This autotuner times each config on another thread."""

    def _bench(self, *args, **kwargs):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(super()._bench, *args, **kwargs).result()


class OwnLoop(Strict):
    """This autotuner times its configs without calling `Autotuner.run`."""

    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.timings = {config: self._bench(*args, config=config, **kwargs) for config in self.configs}
        self.best_config = min(self.timings, key=self.timings.get)
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())


class Unpruned(OwnLoop):
    """This autotuner fails if it is asked to prune."""

    def prune_configs(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [Strict, StrictWithBench, OnAnotherThread, OwnLoop, Unpruned])
def test_a_subclass_gets_only_the_calls_that_triton_makes(installed, device, kind, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    kernel = make_autotuner(kind, [CRASHER, *blocks(512, 1024)])
    assert launch_on_zeros(kernel, device) == [1]
    assert kernel.prunings == (kind is not Unpruned)


@pytest.mark.parametrize("kind", [Strict, StrictWithBench, OwnLoop])
def test_the_winner_of_the_search_is_launched_when_every_timing_is_infinite(installed, device, kind):
    kernel = make_autotuner(kind, [CRASHER, *blocks(512, 1024)], do_bench=lambda launch, quantiles: [math.inf] * 3)
    assert launch_on_zeros(kernel, device) == [1]
    assert kernel.best_config.kwargs == {"BLOCK": 512}


def test_infinite_timings_in_the_caller_launch_the_first_config_as_triton_does(device, pool):
    lock = threading.Lock()
    kernel = tuned(pool, blocks(512, 1024), do_bench=lambda launch, quantiles: lock and [math.inf] * 3)
    assert launch_on_zeros(kernel, device) == [1]
    assert kernel.best_config.kwargs == {"BLOCK": 512}


def test_a_subclass_that_makes_all_timings_equal_does_not_get_a_crasher_launched(installed, device):
    class Level(Autotuner):
        def _bench(self, *args, **kwargs):
            return min(super()._bench(*args, **kwargs)[0], 0)

    assert launch_on_zeros(make_autotuner(Level, [CRASHER, *blocks(512, 1024)]), device) == [1]


def test_a_config_may_be_of_any_class_that_triton_takes(installed, device):
    class Tile:
        pre_hook = None

        def __init__(self, size):
            self.kwargs = {"BLOCK": size}

        def all_kwargs(self):
            return self.kwargs

    assert launch_on_zeros(make_autotuner(Autotuner, [Tile(512), Tile(1024)]), device) == [1]


def test_bench_returns_infinity_for_a_config_that_a_budget_left_untried(device, pool, caplog):
    kernel = tuned(pool, blocks(256, 512, 1024), max_trials=2)
    x = torch.zeros(SIZE, device=device)
    timings = [kernel._bench(x, SIZE, config=config, grid=grid, warmup=False)[0] for config in kernel.configs]
    assert list(map(math.isinf, timings)) == [False, False, True]
    assert caplog.text.count("best is") == 1


def broken(*args, **kwargs):
    """Stand in for a function of tunepool's that has a bug."""
    raise KeyError("planted")


@pytest.mark.parametrize("kind", [Autotuner, OwnLoop])
@pytest.mark.parametrize(
    "place",
    [
        "tunepool.workloads.kernel.problem_on",
        "tunepool.search.session.Session._on_message",
        "tunepool.search.sweep.Sweep.trial_at",  # The fallback calls this too.
        "tunepool.runtime.payload.fingerprint._Walk.visit",
    ],
)
def test_an_error_in_tunepool_falls_back_and_asks_for_a_bug_report(installed, device, monkeypatch, caplog, place, kind):
    def once(launch, quantiles):
        return [1.0] * 3

    monkeypatch.setattr(place, broken)
    assert launch_on_zeros(make_autotuner(kind, blocks(512, 1024), do_bench=once), device) == [1]
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert all(words in warning for words in ("tuning in this process", "bug report", "KeyError: 'planted'"))
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    with pytest.raises(KeyError, match="planted"):
        launch_on_zeros(make_autotuner(kind, blocks(512, 1024), do_bench=once), device)


def test_after_an_error_in_tunepool_a_config_that_has_crashed_is_not_launched(device, pool, monkeypatch, caplog):
    monkeypatch.setattr("tunepool.workloads.triton.RecordedTritonKernel.load", broken)
    assert launch_on_zeros(tuned(pool, [CRASHER, *blocks(512, 1024)]), device) == [1]
    assert "bug report" in caplog.text


def test_an_error_in_tunepool_after_every_config_has_crashed_runs_none_in_the_caller(device, pool, monkeypatch):
    monkeypatch.setattr("tunepool.workloads.autotuner_call.find_pointer_distance", broken)
    with pytest.raises(tunepool.NoValidConfig):
        launch_on_zeros(tuned(pool, [CRASHER, triton.Config({"BLOCK": 512, "STRAY": FAR})]), device)


def test_a_daemon_that_is_out_of_reach_falls_back_only_under_install(device, monkeypatch, tmp_path_factory, caplog):
    monkeypatch.setenv("TUNEPOOL_ADDRESS", f"ipc://{tmp_path_factory.mktemp('s')}/nobody")
    with pytest.raises(ConnectionError):
        launch_on_zeros(tuned(None, blocks(512, 1024)), device)
    tunepool.install()
    try:
        assert launch_on_zeros(make_autotuner(Autotuner, blocks(128, 1024)), device) == [1]
    finally:
        tunepool.uninstall()
    assert "the pool cannot be used: no coordinator answers" in caplog.text
    assert "bug report" not in caplog.text


@pytest.mark.parametrize(("name", "value"), [("DEVICES", "gpu7"), ("FORCE", "maybe"), ("ADDRESS", "nowhere")])
def test_a_bad_environment_variable_is_an_error_and_does_not_fall_back(device, monkeypatch, name, value):
    monkeypatch.setenv(f"TUNEPOOL_{name}", value)
    with pytest.raises(ValueError, match=value):
        launch_on_zeros(tuned(None, blocks(512, 1024), force=False), device)


def test_an_error_of_the_users_strategy_is_raised(device, pool):
    class Fatal(tunepool.Strategy):
        def ask(self, *args):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        launch_on_zeros(tuned(pool, blocks(64, 128, 256, 512, 1024), strategy=Fatal(), max_trials=5), device)


def test_what_a_signal_handler_raises_during_a_search_is_raised(device, pool):
    def give_up(number, frame):
        raise TimeoutError("the program's own")

    def interrupt(arguments):
        os.kill(caller, signal.SIGUSR1)
        signal.pause()

    caller = os.getpid()
    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError, match="the program's own"):
            launch_on_zeros(tuned(pool, blocks(512, 1024, pre_hook=interrupt)), device)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_launch_that_raises_only_in_a_worker_falls_back(device, pool, caplog, monkeypatch):
    def only_here(*args, **kwargs):
        assert os.getpid() == caller, "not in this process"

    def run():
        kernel = triton.jit(add_one)
        kernel.add_pre_run_hook(only_here)
        return launch_on_zeros(tunepool.autotune(blocks(512, 1024), [], pool=pool)(kernel), device)

    caller = os.getpid()
    assert run() == [1]
    assert "it works here, but in a worker: AssertionError: not in this process" in caplog.text
    caller = None
    with pytest.raises(tunepool.NoValidConfig, match="not in this process"):
        run()
    assert caplog.text.count("tuning in this process") == 1


def test_another_vendors_gpu_is_left_to_triton_with_one_warning(monkeypatch, caplog):
    class Launcher(triton.runtime.KernelInterface):
        fn = triton.jit(add_one)
        arg_names = ["x", "size"]  # noqa: RUF012

        def run(self, *args, BLOCK, **kwargs):
            launches.append(BLOCK)

    def once(launch, quantiles):
        launch()
        return [1 / launches[-1]] * 3

    target = GPUTarget(f"hip{os.getpid()}", "gfx942", 64)
    monkeypatch.setattr(triton.runtime.driver, "_active", types.SimpleNamespace(get_current_target=lambda: target))
    launches = []
    kernel = tunepool.autotune(blocks(512, 1024), ["size"], do_bench=once)(Launcher())
    for size in (1, 2, 2):
        kernel[grid](torch.zeros(2), size)
    assert launches == [512, 1024, 1024] * 2 + [1024]
    (warning,) = caplog.messages
    assert f"Triton's backend is {target.backend}" in warning


def test_the_decorator_and_install_need_nothing_of_tritons_nvidia_backend(tmp_path):
    source = """
    import sys, triton, tunepool
    for name in [name for name in sys.modules if name.startswith("triton.backends.nvidia")]:
        sys.modules[name] = None
    tunepool.install()
    print(tunepool.autotune.__name__)
    """
    assert run_script(tmp_path, source)[0] == "autotune\n"
