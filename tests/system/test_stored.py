"""What a second run remembers."""

import subprocess

import pytest
import torch

import tunepool
from support import Journal, act, raise_value_error, segfault, spin, statuses


@pytest.fixture
def search(cpu_pool, tmp_path):
    """Run a search, and also return the configs that it launched."""
    journal = Journal(tmp_path)

    def fn(config, *args):
        journal.add(getattr(config, "__name__", config))
        if args and args[0].any():
            segfault()
        act(config)

    def run(space, args=(), **options):
        before = len(journal.read())
        result = tunepool.tune(fn, space, args, **{"key": "k", "pool": cpu_pool} | options)
        return result, set(journal.read()[before:])

    return run


def test_a_second_run_is_a_hit_in_any_order(search):
    first, _ = search([1, segfault, 30])
    second, launched = search([30, segfault, 1])
    assert (first.cache_hit, second.cache_hit, launched) == (False, True, set())
    assert second.trials == first.trials[::-1]
    assert second.best == first.best


def test_what_makes_a_miss(search, monkeypatch):
    assert not search([0], (torch.zeros(2),))[0].cache_hit
    assert search([0], (torch.zeros(2),))[0].cache_hit
    assert not search([0], (torch.zeros(3),))[0].cache_hit
    assert not search([0], (torch.zeros(2),), key="other")[0].cache_hit
    assert not search([0], (torch.zeros(2),), force=True)[0].cache_hit
    assert not any(search([0], key=None)[0].cache_hit for _ in range(2))
    monkeypatch.setenv("TUNEPOOL_FORCE", "1")
    assert not search([0], (torch.zeros(2),))[0].cache_hit


def test_an_added_config_runs_with_the_finalists_alone(search):
    search([1, 30, 40])
    result, launched = search([1, 30, 40, 50])
    assert launched == {"1", "50"}
    assert result.best.config == 1


def test_errors_are_tried_again_and_timeouts_only_with_more_time(search):
    space = [0, raise_value_error, spin]
    search(space, timeout=1)
    assert search(space, timeout=1)[1] == {"raise_value_error"}
    assert "spin" in search(space, timeout=1.5)[1]
    result, launched = search(space, timeout=1.5)
    assert (statuses(result), launched) == (["ok", "error", "timeout"], {"raise_value_error"})


def test_inputs_that_crash_every_config_leave_no_verdict(search):
    with pytest.raises(tunepool.NoValidConfig):
        search([0, 1], (torch.ones(1),))
    assert statuses(search([0, 1], (torch.zeros(1),))[0]) == ["ok", "ok"]


def test_configs_that_differ_only_in_their_order_keep_their_own_trials(cpu_pool):
    space = [{"slow": 30, "fast": 1}, {"fast": 1, "slow": 30}]
    for hit in (False, True):
        result = tunepool.tune(lambda config: act(next(iter(config.values()))), space, key=0, pool=cpu_pool)
        assert (result.best.config is space[1], result.cache_hit) == (True, hit)


def test_stored_failures_say_so_and_a_missing_tool_is_not_one(cpu_pool):
    def message(command):
        with pytest.raises(tunepool.NoValidConfig) as caught:
            tunepool.tune(act, [command], build=lambda c: subprocess.check_call(c, shell=True), key=0, pool=cpu_pool)
        return str(caught.value)

    assert ["force=True" in message("false") for _ in range(2)] == [False, True]
    assert ["force=True" in message("no-such-compiler") for _ in range(2)] == [False, False]
