"""`tunepool results prune` keeps the fewest configs that serve every key, and says what it cannot tell."""

import itertools
import json
import math
import random

import pytest
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

import tunepool
from stores_by_hand import H100
from strategies import seeded
from support import act, tunepool_command
from timed_stores import add_audit, add_times
from tunepool.reports.measured import Timing
from tunepool.reports.set_cover import smallest_cover, union
from tunepool.runtime.host import env


def prune(home, *arguments, status=0):
    return tunepool_command(home, "results", "prune", *arguments, status=status)


def lists(home, *arguments, kernel="scale"):
    """Return the command's JSON, which follows any warnings."""
    output = prune(home, kernel, "--json", *arguments)
    return json.loads(output[output.index("[\n") :])


def kept(home, *arguments, **options):
    """Return the BLOCK of each kept config, for each list."""
    found = lists(home, *arguments, **options)
    return [sorted(config["config_values"]["BLOCK"] for config in each["kept"]) for each in found]


def pasted(text):
    names = {"triton": triton}
    exec(text, names)
    return names["configs"]


@seeded
@given(st.lists(st.integers(0, 2**10 - 1), max_size=9))
def test_a_cover_is_as_small_as_any(sets):
    cover = smallest_cover(sets)
    assert cover.is_smallest
    assert union([sets[index] for index in cover.chosen]) == union(sets)
    if cover.chosen:
        assert all(union(fewer) != union(sets) for fewer in itertools.combinations(sets, len(cover.chosen) - 1))


def test_a_search_that_is_cut_short_still_covers_and_says_so():
    sets = [0b000111, 0b111000, 0b011110]
    assert smallest_cover(sets) == ([0, 1], True)
    assert smallest_cover(sets, most_steps=1) == ([0, 1, 2], False)


@pytest.mark.parametrize("count", [6, 10, 30, 90])
def test_the_bounds_of_a_median_hold_the_true_one_19_times_in_20(count):
    rng = random.Random(count)
    bounds = [Timing([rng.expovariate(1) for _ in range(count)]).bounds for _ in range(1000)]
    assert 935 <= sum(low <= math.log(2) <= high for low, high in bounds) < 995


def test_it_keeps_fewer_configs_than_a_greedy_choice_or_the_winners(tmp_path):
    for size in range(6):
        times = {16: 10.2 if size < 3 else 20, 32: 20 if size < 3 else 10.3, 64: 10 if 0 < size < 5 else 20}
        add_times(tmp_path, size, times | {100 + size: 10})
    assert kept(tmp_path, "--within", "3") == [[16, 32]]
    assert kept(tmp_path, "--within", "0") == [[64, 100, 105]]
    assert len(kept(tmp_path, "--within", "100")[0]) == 1
    (found,) = lists(tmp_path)
    assert (found["tried"], found["is_smallest"], found["remarks"]) == (9, True, [])
    assert [round(key["slower_percent"]) for key in found["keys"]] == [2, 2, 2, 3, 3, 3]


def test_of_lists_that_are_as_short_it_prefers_the_faster(tmp_path):
    add_times(tmp_path, 1, {16: 10.2, 32: 10.1, 64: 10, 8: 10.3})
    add_times(tmp_path, 2, {16: 10, 32: 10.05, 64: 10.2, 8: 10.3})
    assert kept(tmp_path) == [[32]]


def test_a_config_serves_no_key_that_pruned_it_or_that_it_is_too_large_for(tmp_path):
    add_times(tmp_path, 1, {16: 20, 32: 20, 64: 10})
    add_times(tmp_path, 2, {16: 10, 64: "too_large"})
    add_times(tmp_path, 3, {32: 10})
    assert kept(tmp_path) == [[16, 32, 64]]


FAILURES = {
    "another key": lambda home: add_times(home, 2, {16: "wrong_result", 32: 5}),
    "another GPU": lambda home: add_times(home, 1, {16: "crashed", 32: 5}, model="NVIDIA A10"),
    "another Triton": lambda home: add_times(home, 1, {16: "timeout", 32: 5}, triton="3.5.0"),
    "an undescribed key": lambda home: add_times(home, 2, {16: "crashed", 32: 5}, is_described=False),
    "an audit": lambda home: add_audit(home, 7, {16: "out_of_bounds", 32: "ok"}),
    "an audit, by raising": lambda home: add_audit(home, 7, {16: "error", 32: "ok"}),
    "a compile for another GPU": lambda home: add_audit(home, 7, {16: "compile_crash", 32: "ok"}, model="sm_80"),
}


@pytest.mark.parametrize("fail", FAILURES.values(), ids=FAILURES)
def test_a_config_that_was_bad_anywhere_is_not_kept(tmp_path, fail):
    where = fail(tmp_path)
    add_times(tmp_path, 1, {16: 10, 32: 15, 64: 30})
    (found,) = lists(tmp_path, "--gpu", "h100")
    assert [each["config_values"]["BLOCK"] for each in found["kept"]] == [32]
    assert [(each["config_values"]["BLOCK"], each["result"]) for each in found["bad"]] == [(16, where)]
    assert found["keys"][0]["best_us"] == 15
    assert f"{where[:8]}: BLOCK: 16," in prune(tmp_path, "scale")


@pytest.mark.parametrize("other", [{"source": "before the fix"}, {"module": "lib.other"}])
def test_a_failure_of_other_code_with_the_same_name_does_not_count(tmp_path, other):
    add_times(tmp_path, 1, {16: "crashed", 32: 5}, **other)
    add_audit(tmp_path, 1, {16: "crashed", 32: "ok"}, **other)
    add_times(tmp_path, 1, {16: 10, 32: 15})
    assert kept(tmp_path, kernel="lib.ops.scale") == [[16]]


def test_a_bug_that_every_config_has_counts_against_none(tmp_path):
    add_audit(tmp_path, 7, {16: "out_of_bounds", 32: "out_of_bounds"})
    add_audit(tmp_path, 8, {16: "ok", 32: "ok"}, disagree=True)
    add_times(tmp_path, 1, {16: 10, 32: 15})
    assert kept(tmp_path) == [[16]]


def test_each_module_and_gpu_model_has_a_list_of_its_own(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: 20, 64: 10.2})
    add_times(tmp_path, 1, {16: 20, 32: 10, 64: 10.2}, model="NVIDIA H200")
    add_times(tmp_path, 1, {128: 10}, module="lib.other")
    assert kept(tmp_path) == [[16], [32], [128]]
    assert kept(tmp_path, "--gpu", "H200") == [[32]]
    assert kept(tmp_path, "--one-list", kernel="lib.ops.scale") == [[64]]


def test_results_that_cannot_be_used_are_left_out_with_the_reason(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: 20}, triton="3.5.0")
    add_times(tmp_path, 4, {16: 10}, is_described=False)
    add_times(tmp_path, 2, {16: 20, 32: 10})
    add_times(tmp_path, 3, {16: "too_large", 32: [math.inf]})
    assert kept(tmp_path) == [[32]]
    output = prune(tmp_path, "scale")
    for reason in ("for an earlier Triton", "no configs as objects", "no sound config has a time"):
        assert output.count(reason) == 1


def test_the_winner_is_the_best_even_if_a_loser_read_lower(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: [9.0, 9.0, 14.0], 64: 10.2}, winner=16)
    add_times(tmp_path, 2, {16: 20, 32: 20, 64: 10})
    assert kept(tmp_path) == [[64]]


def test_pruning_again_after_a_run_with_the_short_list_does_not_lower_the_bar(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: 10.25, 64: 10.5})
    add_times(tmp_path, 1, {32: 10.25, 64: 10.5})
    assert lists(tmp_path)[0]["keys"][0]["best_us"] == 10


def test_it_says_where_the_samples_are_too_few(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: [10.1, 10.2, 10.2], 64: [13.0] * 3})
    add_times(tmp_path, 2, {16: [14.0] * 3, 32: 10, 64: [13.0] * 3})
    assert [key["is_certain"] for key in lists(tmp_path)[0]["keys"]] == [False, True]
    assert prune(tmp_path, "scale").count("too few samples to tell (3)") == 1

    add_times(tmp_path, 3, {16: [20.0] * 3, 32: [10.6] * 3, 64: 10})
    (found,) = lists(tmp_path)
    assert (len(found["kept"]), found["fewest_possible"]) == (2, 1)
    assert "too few to rule out that 1 would do" in prune(tmp_path, "scale")


def test_a_config_that_several_keys_compile_counts_once_for_the_time_saved(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: 20, 64: "too_large", 128: 30})
    assert "compile time that this saves is unknown" in prune(tmp_path, "scale")
    add_times(tmp_path, 2, {16: 10, 32: 20, 64: "too_large"}, compile_seconds={16: 1.5, 32: 2, 64: 4})
    add_times(tmp_path, 3, {16: 10, 32: 20}, compile_seconds={16: 0.01, 32: 0.01})
    assert lists(tmp_path)[0]["compile_s"] == {"tried": 7.5, "kept": 1.5, "unknown": 1}
    assert "1.5 s in place of 7.5 s, which saves 6.0 s. That leaves out 1 config " in prune(tmp_path, "scale")


def test_all_that_it_prints_is_python_that_makes_the_same_configs(tmp_path):
    hostile = "'\"\nraise SystemExit\r\x1b[2J"
    configs = {
        1: triton.Config({"BLOCK": 16, "MODE": hostile, "ORDER": (1, 0), "EVEN": True}, num_warps=8, maxnreg=128),
        2: triton.Config({}, num_stages=1, num_ctas=2),
    }
    add_times(tmp_path, hostile, {1: 10, 2: 20}, config_of=configs.get, model=hostile)
    add_times(tmp_path, 2, {1: 20, 2: 10}, config_of=configs.get, model=hostile)
    output = prune(tmp_path, "scale")
    assert pasted(output) == list(configs.values())
    assert "\x1b" not in output


def test_it_remarks_on_what_the_store_does_not_hold(tmp_path):
    def config_of(block):
        return triton.Config({"BLOCK": block, "ACC": tl.float32})

    add_times(tmp_path, 1, {16: 10}, config_of=config_of, is_plain=False, has_pre_hook=True)
    output = prune(tmp_path, "scale")
    assert "have a pre_hook" in output
    assert "# Check ACC:" in output


@pytest.mark.parametrize(
    "config", [{"BLOCK": 1, "num_warps": 4, "num_ctas": 1, "num_stages": 2}, (1, 2), 5, triton.Config({"BLOCK": 1})]
)
def test_the_configs_of_tune_are_printed_as_they_were_given(tmp_path, config):
    add_times(tmp_path, 1, {1: 10}, config_of=lambda _: config, origin="tune")
    assert pasted(prune(tmp_path, "scale")) == [config]


def test_calls_of_tune_with_one_key_all_count(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: 20}, origin="tune", call="small")
    add_times(tmp_path, 1, {16: 20, 32: 10}, origin="tune", call="large")
    assert kept(tmp_path) == [[16, 32]]


def test_it_prunes_what_a_sweep_has_stored(cpu_pool):
    def to_prune(config, best):
        act(2 if config["BLOCK"] in (best, 64) else 60)

    tunepool.sweep(to_prune, {"BLOCK": [16, 32, 64]}, {16: (16,), 32: (32,)}, key="v1", check=None, pool=cpu_pool)
    assert pasted(prune(env.home(), "to_prune", "--within", "700")) == [{"BLOCK": 64}]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["other"], 1, "no kernel called 'other'"),
        (["lib.wrong.scale"], 1, "It has lib.ops.scale"),
        (["failing"], 1, "nothing to prune"),
        (["scale", "--gpu", "A10"], 2, H100),
        (["scale", "--within", "nan"], 2, "a number of percent"),
        (["scale", "--within", "-1"], 2, "0 or more"),
    ],
)
def test_bad_arguments_get_a_clear_error(tmp_path, arguments, status, message):
    add_times(tmp_path, 1, {16: 10})
    add_times(tmp_path, 1, {16: "crashed"}, name="failing")
    assert message in prune(tmp_path, *arguments, status=status)


def test_the_count_of_too_few_samples_is_that_of_the_config_that_lacks_them(tmp_path):
    add_times(tmp_path, 1, {16: 10, 32: [10.1, 10.2, 10.2, 10.3], 64: [50.0]})
    assert "too few samples to tell (4)" in prune(tmp_path, "scale")


def test_a_key_whose_configs_are_all_bad_elsewhere_names_the_results(tmp_path):
    first = add_times(tmp_path, 1, {16: 10, 32: "wrong_result"})
    second = add_audit(tmp_path, 2, {16: "crashed", 32: "ok"})
    assert f"was bad in audit {second[:8]}" in prune(tmp_path, "scale", status=1)
    add_times(tmp_path, 3, {16: 10, 32: 20})
    assert f"was bad in audit {second[:8]} or result {first[:8]}" in prune(tmp_path, "scale", status=1)
