"""Each benchmark runs at its tiny size and prints its tables. Nothing here depends on speed.

A test that takes `device` runs in Triton's interpreter, and again on a GPU where there is one.
"""

import shutil

import pytest

from benchmark_runs import ROOT, column, number, numbers, run_tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_audit_checks_each_pair_of_the_stand_in(device):
    (row,) = run_tiny("audit")["Audit"]
    assert [row[name] for name in ("Launches", "Not audited", "Findings", "Pairs")] == ["1", "0", "0", "2"]


def test_checks_catch_each_bug_of_one_op():
    table = run_tiny("checks")["Judged by"]
    assert column(table, "Judged by") == ["majority", "reference"]
    assert column(table, "Broken variants caught") == ["6 of 6 (100.0%)"] * 2
    assert column(table, "Sound variants rejected") == ["0 of 2"] * 2


def test_daemon_gives_a_client_in_another_environment_a_private_pools_results(device, unshare):
    tables = run_tiny("daemon")
    (times,) = tables["Op"]
    assert min(number(times[name]) for name in ("Private pool", "Daemon", "Ratio")) > 0
    (results,) = tables["Against the first private pool"]
    assert results["Outcome"] == "passed"
    assert results["Same status"] == "2 of 2"
    assert results["Verified"] == "1 of 1"
    assert results["Largest difference"] == "0.00% in 2 tensors"


def test_growth_multiplies_one_size():
    (row,) = run_tiny("growth", "--only", "configs", "--times", 2)["Configs"]
    assert [row["Configs"], row["Cases"], row["Arguments"]] == ["4", "2", "1 MiB"]
    assert number(row["Search"]) > 0
    assert all(number(row[role]) >= 0 for role in ("Client", "Coordinator", "Workers"))


def test_guided_replay_compares_both_strategies():
    table = run_tiny("guided_replay")["Space"]
    assert column(table, "Strategy") == ["guided", "random"]
    assert all(0 < trials <= 30 for trials in numbers(table, "Trials a case"))
    assert all(0 < share < 100 for share in numbers(table, "Share, mean"))


def test_libraries_compares_the_stand_in_with_tritons_result(device):
    (row,) = run_tiny("libraries")["Op"]
    assert row == {
        "Op": "stand_in",
        "Outcome": "passed",
        "Searches": "1",
        "Verified": "1",
        "Configs timed": "2 of 2",
        "Not timed": "",
        "Largest difference": "0.00% in 2 tensors",
    }


def test_versus_inductor_compares_both_sides_of_a_tiny_model(device):
    table = run_tiny("versus_inductor")["Model"]
    assert column(table, "Side") == ["tunepool run", "Inductor"]
    assert column(table, "Outcome") == ["passed"] * 2
    assert min(numbers(table, "First step") + numbers(table, "Steady step")) > 0
    assert max(numbers(table, "From fp64")) < 5  # percent


def test_shipping_tunes_a_recording_whose_program_then_searches_and_compiles_nothing(device):
    tables = run_tiny("shipping")
    (tuning,) = tables["Op"]
    assert (tuning["Launches"], tuning["Configs"]) == ("1", "2")
    assert number(tuning["tunepool tune"]) > 0
    for heading, cell in [("Stored winners used", "1"), ("Searches", "0"), ("Tuned kernels compiled", "0")]:
        assert set(column(tables["Later run"], heading)) == {cell}


def test_nearest_key_gets_the_same_picks_from_the_store_and_from_the_loader(device):
    (summary,) = run_tiny("nearest_key")["Mean"]
    assert summary["Loader's picks that are the same"] == "1 of 1"
    assert summary["Loader's timings"] == "0"


def test_prune_keeps_the_shapes_that_it_is_given_within_the_limit():
    table = run_tiny("prune")["Shape left out"]
    assert len(table) == 5
    assert all(1 <= kept <= 4 for kept in numbers(table, "Configs kept"))
    assert max(numbers(table, "Worst given shape")) <= 3
    assert min(numbers(table[1:], "Shape left out, slower by")) >= 0


def test_left_out_has_a_row_for_each_length_of_list():
    table = run_tiny("left_out")["Configs in a list"]
    assert numbers(table, "Configs in a list") == [4, 8, 16]
    assert all(0 < number(row["Longest that is waited for"]) <= number(row["Longest compile"]) for row in table)


def test_small_script_times_each_way(device):
    table = run_tiny("small_script")["Way"]
    assert column(table, "Way") == ["triton.autotune", "tunepool.autotune", "tunepool run"]
    assert all(number(row["First launch"]) < number(row["Whole script"]) for row in table)


def test_libraries_times_all_sides(device):
    (row,) = run_tiny("libraries", "--time")["Op"]
    assert min(number(row[side]) for side in ("Triton", "tunepool run", "Untuned", "Over the untuned")) > 0
    assert row["Left out"] == "0 of 2"
    assert (number(row["Winners' compiles"]) > 0) == (device == "cuda")  # the interpreter compiles nothing
    assert number(row["Winners' compiles"]) <= number(row["Longest compiles"])


def test_lookup_has_a_row_for_each_size_of_key():
    table = run_tiny("lookup")["Configs for each key"]
    assert numbers(table, "Configs for each key") == [20, 100, 500]
    assert numbers(table, "Keys") == [25, 5, 1]
    assert min(numbers(table, "Median")) > 0


def test_moe_sweep_runs_every_part(device):
    tables = run_tiny("moe_sweep")
    assert column(tables["Sweep"], "Sweep") == ["serial loop", "exhaustive", "guided"]
    assert numbers(tables["Sweep"], "Trials") == [3, 3, 3]
    (winners,) = tables["Batch size"]
    assert all(number(winners[name]) > 0 for name in ("baseline", "exhaustive", "guided"))
    (resumed,) = tables["Resumed"]
    assert number(resumed["Trials stored by then"]) >= 2
    assert resumed["Timed again"] == "0"


def test_moe_sweep_resumes_through_a_daemon(device):
    tables = run_tiny("moe_sweep", "--only", "resume", "--daemon", "--resumed", "guided")
    (resumed,) = tables["Resumed"]
    assert resumed["Through"] == "a daemon"
    assert number(resumed["Trials stored by then"]) >= 2
    assert resumed["Timed again"] == "0"
    assert column(tables["Resumed winner"], "Batch size") == ["1"]


def test_neighbours_compares_both_periods_with_the_first(device):
    table = run_tiny("neighbours")["Neighbour"]
    assert column(table, "Neighbour") == ["Beside the faults", "Alone again"]
    assert min(numbers(table, "Searches")) >= 1
    assert all(cell.endswith(" of 2") for cell in column(table, "Over 2%"))


def test_overheads_runs_every_part(device):
    tables = run_tiny("overheads")
    assert list(tables) == ["Host time", "Memory", "Large storage", "Warm search", "Fault", "Configs"]
    assert min(numbers(tables["Host time"], "tunepool")) > 0
    assert column(tables["Warm search"], "Warm search") == ["gemm_4096", "rms_norm"]
    assert "past the end" in column(tables["Fault"], "Fault")
    assert numbers(tables["Configs"], "Configs") == [2]


def test_scaling_compares_two_workers_with_one():
    table = run_tiny("scaling")["Workers"]
    assert numbers(table, "Workers") == [1, 2]
    assert table[0]["Sooner by"] == "1.00x"


def test_soak_passes_with_faults_and_kills(device):
    tables = run_tiny("soak", "--device", device)
    assert column(tables["Client"], "Client") == ["daemon-client-1", "private-client-1", "All"]
    assert min(numbers(tables["Client"], "Failed on purpose")) >= 1
    assert numbers(tables["Killed"], "Times")[-1] >= 1
    # The soak tells a pool's processes by their command lines, so this fails if one of those changes.
    spared = set(column(tables["Spared process"], "Spared process"))
    assert {"private-client-1's private coordinator", "private-client-1's private node"} <= spared
    assert {"worker", "fork server"} & set(column(tables["Killed"], "Killed"))


@pytest.mark.parametrize("options", [[], ["--compiles"]], ids=["without compiles", "with compiles"])
def test_throughput_finishes_every_trial(options):
    (row,) = run_tiny("throughput", *options)["Trials"]
    assert row["Trials"] == "200"
    assert len(row["Its resident MiB after each tenth"].split(",")) == 10


def test_versus_checkout_takes_a_checkout_without_a_runtime_folder(device, tmp_path):
    for folder in ("tuner", "protocol", "worker"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copytree(ROOT / "runtime", tmp_path / "tuner" / "runtime")  # where it ends up in any case
    tables = run_tiny("versus_checkout", tmp_path)
    first = tables["A process's first search"]
    later = tables["A later search"]
    assert column(later, "A later search") == ["The other checkout", "This checkout", "Change"]
    assert min(numbers(first[:2], "gemm_4096")) > 0
    assert all(min(numbers(later[:2], name)) > 0 for name in ("gemm_16", "rms_norm", "attention"))


def test_versus_triton_runs_every_measurement(device):
    tables = run_tiny("versus_triton", "--only", "rms_norm")
    assert column(tables["Search"], "Search").count("sooner by") == 7
    assert {"One illegal access adds", "Cold, its compiles on all cores"} <= set(column(tables["Search"], "Search"))

    # A warm search's five parts follow its total, and then comes the bare loop with its three.
    total, *parts, bare_loop, _, _, _ = numbers(tables["Where the time goes"], "rms_norm")
    assert len(parts) == 5
    assert min(parts) >= 0
    assert sum(parts) == pytest.approx(total, abs=0.01)
    assert bare_loop > 0

    best, *behind = numbers(tables["Winners, re-timed"], "rms_norm")
    assert best > 0
    assert len(behind) == 7
    assert min(behind) >= 0
    assert min(numbers(tables["Samples in bursts"], "rms_norm")) > 0
