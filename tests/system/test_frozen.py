"""A frozen process, and one with a table, launch kernels without searching."""

import json
import logging

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner

import tunepool
import tunepool.compat
from ahead import choice_of, config_for, named, tuner_of
from support import tunepool_command
from tunepool.pool import local
from tunepool.search import misses, session


@pytest.fixture
def freeze(monkeypatch, default_pool):
    """Return a function that freezes this process, after which any search in a pool fails the test."""

    def start():
        monkeypatch.setenv("TUNEPOOL_FROZEN", "1")
        monkeypatch.setattr(session.Session, "run", lambda *_: pytest.fail("it has searched"))

    yield start
    misses.summarize()


def summary(caplog):
    caplog.clear()
    misses.summarize()
    return caplog.text


def test_a_key_gets_its_winner_or_that_of_the_nearest_key_which_pruning_leaves(device, freeze, caplog):
    kernel = named("nearest")
    configs = [config_for(size, device) for size in (7, 10, 1000)]
    searching = tuner_of(kernel, configs)
    assert [choice_of(searching, size, device) for size in (10, 1000)] == [10, 1000]

    freeze()
    frozen = tuner_of(kernel, configs)
    # Sizes are compared by their ratios: 200 is 5 times too small for one key, and 20 times too large for the other.
    assert [choice_of(frozen, size, device) for size in (1000, 30, 200, 30)] == [1000, 10, 1000, 10]
    listed = summary(caplog)
    assert "2 keys had no result" in listed
    assert "nearest (size=200): used the winner for size=1000 (FOR: 1000" in listed
    assert "(size=1000)" not in listed
    assert summary(caplog) == ""

    pruned = tuner_of(kernel, configs, prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:2]})
    assert [choice_of(pruned, size, device) for size in (1000, 200)] == [10, 10]


def test_without_any_result_the_first_config_that_compiles_is_used(device, freeze, caplog):
    freeze()
    assert choice_of(tuner_of(named("first"), [config_for(size, device) for size in (0, 3, 5)]), 5, device) == 3
    assert "first (size=5): used the first config that fits (FOR: 3" in summary(caplog)
    with pytest.raises(tunepool.NoValidConfig, match="2 x compile_error"):
        choice_of(tuner_of(named("first"), [config_for(size, device) for size in (0, -1)]), 5, device)


@pytest.mark.parametrize("is_described", [True, False], ids=["described", "from an earlier release"])
def test_a_config_that_was_wrong_on_any_key_is_not_used(device, freeze, is_described, monkeypatch):
    if not is_described:
        monkeypatch.setattr("tunepool.store.store.ProblemStore.describe", lambda *_: None)
    kernel = named(f"wrong_{is_described}")
    wrong = config_for(9, device, adds=2.0)
    sound = [config_for(size, device) for size in (8, 10, 11)]
    assert choice_of(tuner_of(kernel, [wrong, *sound]), 10, device) == 10

    freeze()
    assert choice_of(tuner_of(kernel, [wrong, *sound]), 10, device) == 10
    without_the_winner = tuner_of(kernel, [wrong, sound[0]])
    assert [choice_of(without_the_winner, size, device) for size in (10, 9)] == [8, 8]
    with pytest.raises(tunepool.NoValidConfig, match="wrong, crashed or hung on another key"):
        choice_of(tuner_of(kernel, [wrong, config_for(0, device)]), 9, device)


def add_another(arguments):
    arguments["x"].add_(1)


def test_configs_that_differ_only_in_a_hook_are_told_apart(device, freeze):
    kernel = named("twins")
    wrong, *sound = [config_for(size, device) for size in (10, 10, 11, 12)]
    wrong.pre_hook = add_another
    assert choice_of(tuner_of(kernel, [wrong, *sound]), 10, device) == 10
    freeze()
    assert [choice_of(tuner_of(kernel, [wrong, *sound]), size, device) for size in (10, 9)] == [10, 11]


def test_the_fastest_of_a_keys_winners_is_used_and_not_the_latest(device, freeze):
    kernel = named("subsets")
    # The two searches' times are compared, and the host's load may have changed between them.
    configs = [config_for(size, device, slow_on_a_cpu=400) for size in (1, 2, 3)]
    assert choice_of(tuner_of(kernel, configs), 3, device) == 3
    assert choice_of(tuner_of(kernel, configs[:2]), 3, device) != 3
    freeze()
    assert choice_of(tuner_of(kernel, configs), 3, device) == 3


def test_after_an_error_in_tunepool_a_bad_config_is_still_avoided(device, freeze, monkeypatch, caplog):
    kernel = named("last_resort")
    configs = [config_for(9, device, adds=2.0), *(config_for(size, device) for size in (8, 10, 11))]
    choice_of(tuner_of(kernel, configs), 10, device)
    freeze()
    monkeypatch.setattr("tunepool.search.frozen.Chooser.choose", lambda _: 1 / 0)
    assert choice_of(tuner_of(kernel, configs), 10, device) == 8
    assert "ZeroDivisionError" in caplog.text
    assert "used the first config that has never failed" in summary(caplog)


def test_an_empty_grid_launches_nothing(device, freeze, caplog):
    freeze()
    tuner_of(named("empty"), [config_for(size, device) for size in (1, 2)])[(0,)](torch.zeros(0, device=device), 0)
    assert "empty (size=0)" in summary(caplog)


def test_a_miss_is_an_error_under_strict_and_a_hit_is_none(device, freeze, monkeypatch):
    kernel = named("strict")
    configs = [config_for(size, device) for size in (1, 2)]
    choice_of(tuner_of(kernel, configs), 2, device)
    freeze()
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")
    tuner = tuner_of(kernel, configs)
    assert choice_of(tuner, 2, device) == 2
    x = torch.zeros(1, device=device)
    with pytest.raises(RuntimeError, match="strict has no result for size=3"):
        tuner[(1,)](x, 3)
    assert x.item() == 0


class OwnBench(Autotuner):
    def _bench(self, *args, **kwargs):
        pytest.fail("it has timed a config")


class OwnLoop(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.best_config = min(self.configs, key=lambda config: self._bench(*args, config=config, **kwargs))
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())


def test_subclasses_of_tritons_autotuner_time_nothing(device, freeze, request):
    kernel = named("subclassed")
    configs = [config_for(size, device) for size in (1, 50)]
    tunepool.install()
    request.addfinalizer(tunepool.uninstall)
    assert choice_of(OwnLoop(kernel, kernel.arg_names, configs, ["size"], None, None), 50, device) == 50
    freeze()
    for kind in (OwnLoop, OwnBench):
        tuner = kind(kernel, kernel.arg_names, configs, ["size"], None, None)
        assert [choice_of(tuner, size, device) for size in (50, 60)] == [50, 50]


def test_autotune_launch_takes_the_nearest_keys_winner(device, freeze):
    kernel = named("launched")
    slow = config_for(1, device).kwargs["SLOW"]

    def launch(size):
        x = torch.zeros(1, device=device)
        arguments = {"args_fn": lambda config: (x, size, config, slow, 1.0), "search_space": [0, 3, 100]}
        result = tunepool.compat.autotune_launch(None, lambda _: (1,), kernel, key=("size", size), **arguments)
        assert x.item() == 1
        return result.tuned_config

    assert launch(100) == 100
    freeze()
    assert launch(90) == 100


def test_tune_gives_a_stored_result_and_refuses_to_search(cpu_pool, monkeypatch):
    def work(config):
        return None

    tunepool.tune(work, [1], key="frozen", pool=cpu_pool)
    monkeypatch.setenv("TUNEPOOL_FROZEN", "1")
    monkeypatch.setattr(local, "PrivatePoolProcesses", lambda *_, **__: pytest.fail("it has started a pool"))
    with tunepool.Pool(["cpu"]):
        assert tunepool.tune(work, [1], key="frozen").cache_hit
        with pytest.raises(RuntimeError, match="has no stored result, and this process is frozen"):
            tunepool.tune(work, [1], key="another")


class Unprintable:
    def __str__(self):
        raise KeyError("no text")

    def __repr__(self):
        return "Unprintable"


def test_no_value_in_a_config_keeps_a_search_from_its_result(cpu_pool, caplog):
    endless = {}
    endless["again"] = endless
    for config in ({"value": Unprintable()}, endless, {"table": list(range(1000))}):
        assert tunepool.tune(lambda config: None, [config], key="odd", pool=cpu_pool).best.config is config
    assert caplog.text.count("cannot be stored for exports") == 1


@pytest.mark.slow
def test_a_guess_that_faults_is_not_guessed_again(program):
    program.write({"sound": 1}, crashers=["crasher"], body="CONFIGS.reverse(); main()")
    program.environment["TUNEPOOL_FROZEN"] = "1"
    assert program.run()[0] != 0
    assert "marked bad" in program.errors
    assert program.run() == (0, "sound, 1, no pool")
    assert program.launches == ["sound"]
    assert "1 key had no result" in program.errors


# Tables.


@pytest.fixture
def write_table(tmp_path, device, monkeypatch):
    """Return a function that gives this process a table with one kernel's picks, each a size and a config's FOR."""

    def write(name, picks, **fields):
        model = (local.cpu(0) if device == "cpu" else local.current_gpu()).model
        entry = {"picks": [{"key": {"size": size}, "config": {"FOR": pick}} for size, pick in picks.items()], **fields}
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps({"kind": "tunepool table", "format": 1, "kernels": {name: {model: entry}}}))
        monkeypatch.setenv("TUNEPOOL_TABLE", str(path))

    return write


def test_a_tables_pick_spares_the_search_and_other_keys_are_searched(device, default_pool, write_table, caplog):
    write_table("tabled", {10: 20, 30: 77}, source="of another version")
    kernel = named("tabled")
    configs = [config_for(size, device) for size in (10, 20, 30)]
    tuner = tuner_of(kernel, configs)
    assert [choice_of(tuner, size, device) for size in (10, 20, 30)] == [20, 20, 30]
    assert caplog.text.count("its source has changed") == 1
    assert "the table's pick for size=30 is not used, since it is not among its configs" in caplog.text
    assert choice_of(tuner_of(kernel, configs, buckets={"size": [15]}), 12, device) == 20


def test_a_frozen_process_guesses_from_the_table_and_avoids_its_bad_configs(device, freeze, write_table):
    write_table("guessed", {10: 10, 100: 20, 1000: 30}, bad=[{"FOR": 20}])
    freeze()
    tuner = tuner_of(named("guessed"), [config_for(size, device) for size in (10, 20, 30)])
    assert [choice_of(tuner, size, device) for size in (100, 90, 110)] == [20, 10, 30]


@pytest.mark.parametrize("buckets", [None, {"size": [16]}], ids=["in the same result", "in another"])
def test_a_pick_that_has_failed_on_this_host_is_not_used(device, default_pool, write_table, caplog, buckets):
    name = "overruled_in_a_bucket" if buckets else "overruled"
    kernel = named(name)
    configs = [config_for(9, device, adds=2.0), *(config_for(size, device) for size in (8, 10, 11))]
    assert choice_of(tuner_of(kernel, configs, buckets=buckets), 10, device) == 10
    write_table(name, {10: 9})
    assert choice_of(tuner_of(kernel, configs), 10, device) == 10
    assert "since it has failed on this host" in caplog.text


def test_an_exported_table_serves_an_empty_store_without_a_warning(device, default_pool, tmp_path, monkeypatch, caplog):
    configs = [config_for(size, device) for size in (1, 2)]
    choice_of(tuner_of(named("exported"), configs), 2, device)
    table = tmp_path / "table.json"
    tunepool_command(default_pool._home, "results", "export", table, "exported", "--format", "table")
    monkeypatch.setattr("tunepool.pool.pool._entered", [])
    for name, value in {"HOME": tmp_path / "empty", "TABLE": table, "FROZEN": 1, "STRICT": 1}.items():
        monkeypatch.setenv(f"TUNEPOOL_{name}", str(value))
    caplog.clear()
    assert choice_of(tuner_of(named("exported"), configs), 2, device) == 2
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []
    assert not (tmp_path / "empty").exists()


def test_run_refuses_a_damaged_table_before_the_command_starts(tmp_path):
    (tmp_path / "table.json").write_text("{")
    output = tunepool_command(tmp_path, "run", "--table", tmp_path / "table.json", "--", "/no/command", status=2)
    assert "table.json" in output


# On a GPU.


@pytest.mark.gpu
def test_a_frozen_process_chooses_while_a_graph_is_captured(gpu_pool, monkeypatch):
    configs = [config_for(size, "cuda") for size in (1, 2)]
    choice_of(tuner_of(named("captured"), configs, pool=gpu_pool), 2, "cuda")
    monkeypatch.setenv("TUNEPOOL_FROZEN", "1")
    tuner = tuner_of(named("captured"), configs, pool=gpu_pool)
    x = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for size in (2, 32):
            tuner[(1,)](x, size)
            assert tuner.best_config is configs[1]
    graph.replay()
    assert x.item() == 2
    misses.summarize()


@pytest.mark.gpu
def test_a_frozen_process_takes_no_gpu_memory_even_for_a_descriptors_hook(monkeypatch):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def set_block(arguments):
        arguments["out"].block_shape = [arguments["BLOCK"]]

    @tunepool.autotune([triton.Config({"BLOCK": block}, pre_hook=set_block) for block in (64, 128)], key=[])
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        out.store([0], tl.full((BLOCK,), 1, tl.float32))

    monkeypatch.setenv("TUNEPOOL_FROZEN", "1")
    x = torch.zeros(1 << 20, device="cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    fill[(1,)](TensorDescriptor.from_tensor(x, [16]))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert x.sum().item() == 64
    misses.summarize()
