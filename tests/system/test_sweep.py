"""Sweeps, strategies and budgets, on real workers."""

import functools
import io
import itertools
import logging
import os
import signal
import sys
import threading
import types
import uuid
import weakref

import psutil
import pytest
import torch
import triton
import triton.language as tl

import simulated_gpu
import tunepool
from kernels import SIZE, blocks, grid, tuned
from support import PATIENCE, Doorbell, Journal, act, run_script, segfault, spin, start_script, statuses, survivors

pytestmark = pytest.mark.usefixtures("default_cpu_pool")


@pytest.fixture
def default_cpu_pool(cpu_pool, monkeypatch):
    """Make the shared cpu pool the default."""
    monkeypatch.setattr("tunepool.pool.pool._entered", [cpu_pool])


def nearest(config, target):
    """Take longer the further the config is from the target."""
    act(40 * abs(config - target))
    return target + 1


def configs(result):
    """Return the config of each trial, in order."""
    return [trial.config for trial in result.trials]


class Descent(tunepool.Strategy):
    """This strategy tries the neighbours of the best config so far. It is the manual's example."""

    def start(self, scope):
        super().start(scope)
        self.best = {}

    def ask(self, case, count):
        space = self.scope.space
        return space.neighbours(self.best[case].config) if case in self.best else space.shuffled(self.scope.seed)

    def tell(self, case, trial):
        if trial.status == "ok" and (case not in self.best or trial.time_us < self.best[case].time_us):
            self.best[case] = trial


@pytest.fixture(scope="module")
def mixed_sweep(tmp_path_factory, private_caches):
    """Run one sweep on two devices, and return its results, the configs that were built, and its log.

    Two of its cases succeed. The case "typo" cannot make its arguments, and the case "x" crashes every config.
    """
    journal = Journal(tmp_path_factory.mktemp("sweep"))
    caller = os.getpid()

    def build(config):
        journal.add(config)
        return config

    def fn(config, target):
        if target == "fatal" or config == 9:
            segfault()
        return nearest(config, target)

    def made_in_a_worker(target):
        assert os.getpid() != caller
        return (target,)

    cases = {"low": (0,), (2, "high"): functools.partial(made_in_a_worker, 2), "typo": lambda: 1 / 0, "x": ("fatal",)}
    log = io.StringIO()
    handler = logging.StreamHandler(log)
    logging.getLogger().addHandler(handler)
    try:
        with tunepool.Pool(["cpu", "cpu"]):
            results = tunepool.sweep(fn, [0, 2, 9], cases, build=build, baseline=1)
    finally:
        logging.getLogger().removeHandler(handler)
    return types.SimpleNamespace(results=results, built=journal.read(), log=log.getvalue())


def test_each_case_gets_its_own_winner(mixed_sweep):
    assert list(mixed_sweep.results) == ["low", (2, "high"), "typo", "x"]
    for case, best in {"low": 0, (2, "high"): 2}.items():
        result = mixed_sweep.results[case]
        assert result.best.config == best
        assert result.verified == "majority"
        assert result.error == ""
        assert configs(result) == [0, 2, 9, 1]
        assert statuses(result) == ["ok", "ok", "crashed", "ok"]


def test_each_case_reports_its_gain_over_the_baseline(mixed_sweep):
    for case in ("low", (2, "high")):
        result = mixed_sweep.results[case]
        assert result.baseline is result.trials[3]
        assert result.gain == result.baseline.time_us / result.best.time_us > 1
    assert "x as fast as the baseline" in mixed_sweep.log


def test_cases_share_each_build(mixed_sweep):
    assert sorted(mixed_sweep.built) == ["0", "1", "2", "9"]
    for case in ("low", (2, "high")):
        assert all(trial.compile_seconds > 0 for trial in mixed_sweep.results[case].trials)


def test_a_case_that_fails_has_an_error_and_no_winner(mixed_sweep):
    without_arguments = mixed_sweep.results["typo"]
    assert without_arguments.best is None
    assert without_arguments.gain is None
    assert "ZeroDivisionError" in without_arguments.error

    all_crashed = mixed_sweep.results["x"]
    assert all_crashed.best is None
    assert all_crashed.error.startswith("No valid config for fn['x']")
    assert statuses(all_crashed) == ["crashed"] * 4


def test_a_sweeps_timeline_has_both_devices_and_each_restart(mixed_sweep):
    activities = [each for result in mixed_sweep.results.values() for each in result.timeline]
    assert {each.place for each in activities if each.kind == "trial"} == {"cpu:0", "cpu:1"}
    assert sum(each.kind == "restart" for each in activities) == 6


def test_a_sweeps_report_has_its_restarts_compiles_and_errors(mixed_sweep, tmp_path):
    page = tunepool.export.to_html(mixed_sweep.results, tmp_path / "page.html").read_text()
    for words in ("6 restarts", "4 compiles", "SIGSEGV", "ZeroDivisionError"):
        assert words in page


@pytest.mark.seam
@pytest.mark.slow
def test_a_triton_binary_is_compiled_once_for_all_cases_and_devices(tmp_path):
    output, _ = run_script(
        tmp_path,
        """
        import functools, simulated_gpu, torch, triton.language as tl, tunepool

        @simulated_gpu.jit
        def kernel(x, size):
            tl.store(x, size)

        def fn(warps, x):
            kernel[(1,)](x, len(x), num_warps=warps)

        cases = {size: functools.partial(lambda size: (torch.zeros(size),), size) for size in (16, 32, 48, 7)}
        with tunepool.Pool(["cpu", "cpu"]):
            results = tunepool.sweep(fn, [1, 2], cases, check=None).values()
        print([each.best.config for each in results], sum(a.kind == "compile" for r in results for a in r.timeline))
        """,
    )
    assert output.strip() == "[1, 1, 1, 1] 4"  # A multiple of 16 is another specialization.


@pytest.mark.seam
def test_a_binary_is_loaded_once_for_all_cases(tmp_path):
    def store(x):
        tl.store(x, 1)

    kernel = simulated_gpu.jit(store)
    loaded = Journal(tmp_path)

    def fn(warps, x):
        compiled = kernel[(1,)](x, num_warps=warps)
        loaded.add(vars(compiled).setdefault("token", uuid.uuid4().hex))

    cases = {size: functools.partial(lambda size: (torch.zeros(size),), size) for size in (1, 2, 3)}
    with tunepool.Pool(["cpu"]):
        results = tunepool.sweep(fn, [1, 2], cases, check=None)
    assert [result.best.config for result in results.values()] == [1, 1, 1]
    assert len(set(loaded.read())) == 2


def test_cases_are_loaded_and_unloaded_in_a_worker_that_has_no_room_for_them_all():
    class Weights:
        def __init__(self):
            loaded = vars(sys).setdefault("weights", weakref.WeakSet())
            if len(loaded) == 2:
                raise MemoryError
            loaded.add(self)

    cases = {n: functools.partial(lambda n: (n % 2, Weights()), n) for n in range(5)}
    results = tunepool.sweep(lambda config, target, _: nearest(config, target), [0, 1], cases)
    assert [result.best.config for result in results.values()] == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("options", ["", "strategy=Shuffle(), max_trials=9"])
@pytest.mark.slow
def test_a_killed_sweep_resumes_and_a_finished_one_is_a_hit(tmp_path, options):
    bell = Doorbell(tmp_path)
    journal = Journal(tmp_path)
    source = f"""
        import os, psutil, random, support, tunepool

        class Shuffle(tunepool.Strategy):
            def ask(self, case, count):
                return random.SystemRandom().sample(list(self.scope.space), count)

        def fn(config, case):
            journal = support.Journal(".")
            if journal.first_time((case, config)) and len(set(journal.read())) == 10:
                with open("bell", "w") as bell:
                    bell.write("half\\n")
                support.spin()

        space = range(9 if {not options} else 500)
        results = tunepool.sweep(fn, space, {{"a": (1,), "b": (2,)}}, key=1, check=None, {options}).values()
        print([(len(each.trials), each.cache_hit) for each in results], bool(psutil.Process().children()))
    """
    environment = {"TUNEPOOL_HOME": str(tmp_path / "home"), "TUNEPOOL_DEVICES": "cpu"}
    first = start_script(tmp_path, source, env=environment)
    bell.wait()
    family = psutil.Process(first.pid).children(recursive=True)
    first.kill()
    first.communicate()
    assert survivors(family) == []
    assert run_script(tmp_path, source, env=environment)[0].strip() == "[(9, False), (9, False)] True"
    assert len(set(journal.read())) == 18
    if options:
        assert run_script(tmp_path, source, env=environment)[0].strip() == "[(9, True), (9, True)] False"


class Listener(tunepool.Strategy):
    """This strategy draws at random, and logs "asked" for each ask and the case for each tell."""

    def start(self, scope):
        super().start(scope)
        self.calls = []

    def ask(self, case, count):
        self.calls.append("asked")
        return self.scope.space.shuffled(os.urandom(8).hex())

    def tell(self, case, trial):
        self.calls.append(case)


def sweep_with_a_listener(key, case_count, max_trials):
    """Return the sweep's results, and its strategy."""
    strategy = Listener()
    cases = {n: (n,) for n in range(case_count)}
    results = tunepool.sweep(
        lambda *_: None, range(1000), cases, strategy=strategy, max_trials=max_trials, key=key, check=None
    )
    return results, strategy


def test_a_stored_search_goes_on_under_a_larger_budget_and_tells_a_new_case_of_its_winners(tmp_path):
    search = functools.partial(sweep_with_a_listener, str(tmp_path))
    small, _ = search(case_count=1, max_trials=3)
    larger, _ = search(case_count=1, max_trials=5)
    assert len(larger[0].trials) == 5
    assert set(configs(small[0])) < set(configs(larger[0]))

    small_again, _ = search(case_count=1, max_trials=3)
    assert small_again[0].trials[0].config == small[0].trials[0].config

    results, strategy = search(case_count=2, max_trials=5)
    assert results[0].cache_hit
    assert configs(results[0]) == configs(larger[0])
    assert not results[1].cache_hit
    assert strategy.calls[:6] == [0] * 5 + ["asked"]


def test_a_stored_search_is_identified_by_its_space_and_its_strategys_arguments(tmp_path):
    class Some(Descent):
        def __init__(self, count):
            self.count = count

        def ask(self, case, count):
            return itertools.islice(self.scope.space, self.count)

    def search(strategy, where=None):
        space = tunepool.Space({"n": range(9)}, where)
        result = tunepool.tune(lambda config: None, space, strategy=strategy, key=str(tmp_path), check=None)
        return [config["n"] for config in configs(result)], result.cache_hit

    used = Some(2)
    assert search(used, lambda config: config["n"] > 3) == ([4, 5], False)
    assert search(used) == ([0, 1], False)
    assert search(Some(3)) == ([0, 1, 2], False)
    assert search(used) == ([0, 1], True)


def test_guided_learns_from_real_failures_among_a_million_configs():
    def fn(config, least):
        if not least <= config["a"] < least + 3:
            raise ValueError("too odd")

    space = tunepool.Space({name: range(10) for name in "abcdef"})
    results = tunepool.sweep(fn, space, {0: (0,), 1: (1,)}, strategy="guided", max_trials=90, seed=0, check=None)
    for result in results.values():
        assert len(result.trials) <= 90
        assert statuses(result).count("ok") > 0.4 * len(result.trials)  # Only 0.3 of the space is valid.


def test_a_seed_repeats_a_draw_from_a_space_that_is_never_listed():
    space = tunepool.Space({name: range(100) for name in "abcde"}, where=lambda config: config["a"] < config["b"])

    def draw(seed):
        return configs(tunepool.tune(lambda config: None, space, strategy="random", max_trials=4, seed=seed))

    assert draw(1) == draw(1) != draw(2)
    assert all(config["a"] < config["b"] for config in draw(None))


def test_an_endless_iterator_is_read_only_as_far_as_the_budget():
    assert configs(tunepool.tune(lambda config: None, itertools.count(), max_trials=3, baseline=1)) == [0, 1, 2, 3]


def test_a_strategy_of_the_users_own_climbs_to_each_cases_best():
    results = tunepool.sweep(nearest, range(5), {1: (1,), 4: (4,)}, strategy=Descent(), seed=0, check=None)
    assert [result.best.config for result in results.values()] == [1, 4]


def test_a_time_budget_ends_a_search_that_has_no_other_end_without_waiting_for_a_compile(tmp_path, caplog):
    def search():
        options = {"build": lambda config: spin() if config["n"] == 1 else 0, "compile_timeout": 10 * PATIENCE}
        return tunepool.tune(act, {"n": range(10**9)}, time_budget=0.5, key=str(tmp_path), **options)

    result = search()
    assert set(statuses(result)) == {"ok"}
    assert {"n": 1} not in configs(result)
    assert "more not waited for" in caplog.text
    again = search()
    assert again.cache_hit
    assert again.trials == result.trials


@pytest.mark.parametrize("seed", range(2))
def test_a_strategy_that_chases_fast_wrong_configs_is_outvoted_by_a_random_draw(seed):
    class Drawn(Descent):
        def ask(self, case, count):
            return range(60)

    def fn(config):
        act(0 if config < 60 else 1)
        return 2.0 if config < 60 else 1.0

    result = tunepool.tune(fn, range(500), strategy=Drawn(), seed=seed)
    assert [trial.config for trial in result.trials if trial.status == "wrong_result"] == list(range(60))
    assert result.verified == "majority"
    assert result.best.config >= 60


def test_without_a_race_every_config_is_timed_and_checked_in_full(tmp_path):
    launches = Journal(tmp_path)

    def fn(config):
        launches.add(config)
        act(2 if config != "fast" else 0)
        return 2.0 if config == "flaky" and launches.read().count(config) % 15 == 0 else 1.0

    def search(race):
        check = tunepool.Check(reference=lambda: 1.0)
        return tunepool.tune(fn, ["fast", "slow", "flaky"], race=race, check=check, key=str(tmp_path))

    search(race=True)
    result = search(race=False)
    assert statuses(result) == ["ok", "ok", "wrong_result"]
    assert result.cache_hit is False
    assert len(result.trials[1].samples) >= 20


def test_a_baseline_that_fails_has_no_gain(caplog):
    result = tunepool.tune(act, [1], baseline=segfault)
    assert result.baseline.status == "crashed"
    assert result.gain is None
    assert "no gain to report, since the baseline is crashed" in caplog.text


def test_a_baseline_that_is_added_to_a_stored_search_is_raced(tmp_path):
    search = functools.partial(tunepool.tune, act, [5, 15], key=str(tmp_path))
    assert search().baseline is None
    assert search(baseline=15).cache_hit is False
    assert search(baseline=15).cache_hit is True


THREE_CASES = {n: (n,) for n in range(3)}


def assert_the_sweep_has_ended(threads_before):
    """Check that the pool is free for another search, and that every thread of the sweep ends."""
    assert tunepool.tune(act, [1]).best.config == 1
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_an_error_of_the_strategy_ends_every_case_and_frees_the_pool():
    class Fatal(Descent):
        def tell(self, case, trial):
            raise KeyError("the strategy's own")

    threads = set(threading.enumerate())
    with pytest.raises(KeyError, match="the strategy's own"):
        tunepool.sweep(nearest, range(4), THREE_CASES, strategy=Fatal())
    assert_the_sweep_has_ended(threads)


def test_an_interrupt_ends_every_case_and_frees_the_pool(tmp_path):
    caller = os.getpid()
    journal = Journal(tmp_path)

    def interrupt(config, case):
        if journal.first_time("signal"):
            os.kill(caller, signal.SIGUSR1)
        spin()

    threads = set(threading.enumerate())
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tunepool.sweep(interrupt, [0], THREE_CASES, timeout=10 * PATIENCE)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_the_sweep_has_ended(threads)


def test_an_interrupt_that_is_delivered_to_another_thread_ends_the_sweep(tmp_path):
    bell = Doorbell(tmp_path)

    def ring_and_spin(config, case):
        bell.ring()
        spin()

    def take_the_signal():
        bell.wait()
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    threads = set(threading.enumerate())
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=take_the_signal).start()
        with pytest.raises(KeyboardInterrupt):
            tunepool.sweep(ring_and_spin, [0], THREE_CASES, timeout=10 * PATIENCE)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_the_sweep_has_ended(threads)


@pytest.mark.slow
def test_a_sweep_with_a_time_budget_survives_its_coordinator(tmp_path):
    def fn(config, case, journal=Journal(tmp_path), caller=os.getpid()):  # noqa: B008
        if journal.first_time((case, config)) and len(set(journal.read())) == 7:
            children = psutil.Process(caller).children()
            node = next(each for each in children if each in psutil.Process().parents())
            older = [each for each in children if "tunepool.coordinator" in each.cmdline() and each.cwd() == node.cwd()]
            older[0].kill()

    with tunepool.Pool(["cpu"]):
        results = tunepool.sweep(fn, range(8), {1: (1,), 2: (2,)}, time_budget=10 * PATIENCE)
    assert [statuses(result) for result in results.values()] == [["ok"] * 8] * 2


def test_a_daemon_ends_a_sweep_at_its_limit_of_configs_and_the_client_stores_it(cluster, monkeypatch, caplog):
    cluster.serve(devices="cpu", cores=1)
    monkeypatch.setattr("tunepool.protocol.limits.CONFIGS_PER_SEARCH", 12)
    options = {"time_budget": 10 * PATIENCE, "key": 1, "pool": cluster.connect(home=cluster.folder / "client")}
    for hit in (False, True):
        for result in tunepool.sweep(lambda *_: None, range(99), {1: (1,), 2: (2,)}, **options).values():
            assert 0 < len(result.trials) <= 12
            assert result.cache_hit == hit
            assert bool(result.timeline) != hit
    assert "the search ends early, since a daemon takes at most" in caplog.text


def test_cases_that_are_the_same_are_pointed_out(tmp_path, caplog):
    results = tunepool.sweep(nearest, [0, 1], {n: lambda: (n,) for n in (0, 1)}, key=str(tmp_path))  # noqa: B023
    assert "nearest[0] and nearest[1] are the same case" in caplog.text
    assert sorted(result.cache_hit for result in results.values()) == [False, True]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"cases": [(1,)]}, TypeError, "cases must be a dict"),
        ({"cases": {}}, ValueError, "cases is empty"),
        ({"cases": {"a": 1}}, TypeError, "the case 'a' must be a tuple or a function"),
        ({"cases": {"a": (threading.Lock(),)}}, TypeError, "target, in the case 'a', cannot be pickled"),
        ({"strategy": "bayes"}, ValueError, "strategy must be 'exhaustive', 'random', 'guided', 'descent' or an"),
        ({"strategy": Descent}, TypeError, "or an instance of a tunepool.Strategy"),
        ({"strategy": "random"}, ValueError, "needs max_trials or time_budget"),
        ({"max_trials": 0}, ValueError, "max_trials must be at least 1"),
        ({"max_trials": 2.5}, TypeError, "max_trials must be a whole number"),
        ({"time_budget": -1}, ValueError, "time_budget must be a positive"),
        ({"seed": "x"}, TypeError, "seed must be a whole number"),
        ({"timer": "cupti"}, ValueError, "timer must be 'events' or 'graph'"),
        ({"timer": "graph"}, ValueError, "needs a GPU"),
        ({"race": None}, TypeError, "race must be True or False"),
        ({"space": tunepool.Space({"a": [1]}, lambda config: False)}, ValueError, "where allows no config"),
        ({"space": {"a": range(10**5), "b": range(10**5)}}, ValueError, "give max_trials or time_budget"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, words):
    with pytest.raises(error, match=words):
        tunepool.sweep(**{"fn": nearest, "space": [1], "cases": {1: (1,)}} | options)


@pytest.mark.parametrize("isolated", [True, False], ids=["in a pool", "in the fallback"])
def test_the_decorator_takes_a_strategy_and_gives_it_the_winners_of_other_keys(device, pool, isolated, caplog):
    class Follower(Descent):
        def ask(self, case, count):
            others = [config for config in self.scope.space.shuffled(len(self.scope.leads)) if config.num_warps > 1]
            return [*self.scope.leads, *others]

    space = [config for warps in (1, 2, 4, 8) for config in blocks(128, 256, 512, 1024, num_warps=warps)]
    lock = None if isolated else threading.Lock()
    kernel = tuned(
        pool, space, strategy=Follower(), max_trials=3, check=None, baseline=space[0], pre_hook=lambda *_, **__: lock
    )
    x = torch.zeros(SIZE, device=device)
    kernel[grid](x, SIZE)
    first = kernel.best_config
    kernel[grid](x, 500)
    assert x.tolist() == [2] * 500 + [1] * 500
    assert len(kernel.configs_timings) == 4
    assert {first, space[0], kernel.best_config} <= kernel.configs_timings.keys()
    assert ("tuning in this process" not in caplog.text) == isolated


def test_the_decorator_refuses_options_that_would_have_no_effect():
    with pytest.raises(ValueError, match="baseline must be one of the configs"):
        tunepool.autotune(blocks(8), [], baseline=triton.Config({"BLOCK": 9}))
    with pytest.raises(ValueError, match="timer and race have no effect beside do_bench"):
        tunepool.autotune(blocks(8), [], do_bench=print, race=False)
