"""Wrong configs that could pass for right, and right ones that could pass for wrong."""

import collections
import os
import types

import pytest
import torch
import triton
import triton.language as tl

import tunepool
from kernels import blocks, failed, tuned
from support import FAR, Journal, segfault, statuses
from tunepool import Check

OK = "ok"
WRONG = "wrong_result"
by_majority_and_by_reference = pytest.mark.parametrize("by_reference", [False, True])


def search(fn, space, args, pool, by_reference=False, **check):
    """Tune `fn` with these options of `Check`. If `by_reference`, the first config serves as the reference."""
    reference = (lambda *args: fn(space[0], *args)) if by_reference else None
    return tunepool.tune(fn, space, args, check=Check(reference, **check), pool=pool)


@by_majority_and_by_reference
def test_one_huge_value_does_not_hide_unwritten_rows(pool, device, by_reference):
    def fn(rows, x, out):
        out[:rows] = x[:rows] * 2

    torch.manual_seed(0)
    x = torch.randn(256, 64, device=device, dtype=torch.bfloat16)
    x[0, 0] = 3000
    result = search(fn, [256, 1, 300, 255, 400, 500], (x, torch.zeros_like(x)), pool, by_reference)
    assert statuses(result) == [OK, WRONG, OK, WRONG, OK, OK]


@by_majority_and_by_reference
def test_a_named_tolerance_loosens_only_its_output_and_rtol_loosens_no_integer(cpu_pool, by_reference):
    def fn(config, steps, indices):
        steps.fill_(100 + config[0])
        indices.fill_(100_000 + config[1])

    args = (torch.zeros(8, dtype=torch.int8), torch.zeros(8, dtype=torch.int64))
    space = [(0, 0), (1, 0), (0, 0), (0, 0), (0, 0), (3, 0), (0, 1)]
    result = search(fn, space, args, cpu_pool, by_reference, rtol=0.1, atol={"steps": 1})
    assert statuses(result) == [OK] * 5 + [WRONG] * 2


@by_majority_and_by_reference
@pytest.mark.parametrize("coarse", [torch.bfloat16, torch.float8_e5m2])
def test_a_coarser_dtype_than_the_others_loosens_nothing(cpu_pool, by_reference, coarse):
    space = [torch.float32, coarse, torch.float32, torch.float32]
    result = search(lambda dtype, x: x.cumsum(0).to(dtype), space, (torch.randn(640),), cpu_pool, by_reference)
    assert statuses(result) == [OK, WRONG, OK, OK]


def test_a_reference_may_be_more_precise_than_every_config(pool, device):
    x = torch.randn(64, 64, device=device, dtype=torch.bfloat16)
    result = tunepool.tune(lambda _, x: x * 3, [1, 2], (x,), check=Check(lambda x: x.double() * 3), pool=pool)
    assert statuses(result) == [OK, OK]
    assert result.verified == "reference"


def leaves_a_gradient(factor, x):
    y = x * x
    y.backward(torch.full_like(y, factor))
    return y


def returns_an_object(factor, x):
    return x + 1, types.SimpleNamespace(lse=x.detach() * factor)


@by_majority_and_by_reference
@pytest.mark.parametrize(("fn", "output"), [(leaves_a_gradient, "x.grad"), (returns_an_object, "[1].lse")])
def test_gradients_and_tensors_in_objects_are_outputs(pool, device, by_reference, fn, output):
    x = torch.randn(64, device=device, requires_grad=True)
    result = search(fn, [1, 3, 1, 1], (x,), pool, by_reference)
    assert statuses(result) == [OK, WRONG, OK, OK]
    assert result.verified
    assert output in result.trials[1].detail


def test_a_tensor_that_is_left_on_an_argument_is_an_output(cpu_pool):
    def fn(factor, x, state):
        state["total"] = x * factor

    assert statuses(search(fn, [1, 3, 1, 1], (torch.randn(8), {}), cpu_pool)) == [OK, WRONG, OK, OK]


def test_what_each_launch_appends_to_an_argument_is_an_output_that_can_be_ignored(cpu_pool):
    def fn(factor, x, results):
        results.append(x * factor)
        return x + 1

    args = (torch.randn(8), [])
    assert statuses(search(fn, [1, 3, 1, 1], args, cpu_pool)) == [OK, WRONG, OK, OK]
    assert statuses(search(fn, [1, 3, 1, 1], args, cpu_pool, ignore=["results[-1]"])) == [OK] * 4


def caches_a_table(config, x, state):
    if config and not state.has_table:
        state.has_table = True
        state.tables["cos"] = torch.arange(8.0).cos()
    return x * (state.tables["cos"] if config else torch.arange(8.0).cos())


def logs_each_step(config, x, state):
    state.tables[len(state.tables)] = x * config
    return x + 1


def keeps_a_running_total(config, x, state):
    state.tables["total"] = state.tables.get("total", 0) + x
    return x + 1


class Tables(collections.OrderedDict):
    """Tables is a dict whose own `copy` method fails, as do the outputs of some model libraries."""

    def copy(self):
        raise TypeError("it needs arguments")


@by_majority_and_by_reference
@pytest.mark.parametrize(
    ("fn", "is_verified"), [(caches_a_table, True), (logs_each_step, True), (keeps_a_running_total, False)]
)
def test_state_that_a_callable_keeps_on_its_arguments_rejects_no_config(cpu_pool, by_reference, fn, is_verified):
    args = (torch.randn(8), types.SimpleNamespace(has_table=False, tables=Tables()))
    result = search(fn, [0, 1, 2], args, cpu_pool, by_reference)
    assert statuses(result) == [OK] * 3
    assert bool(result.verified) == is_verified


@pytest.mark.parametrize(("space", "expected"), [([False, False], [OK, OK]), ([False, True], [WRONG, OK])])
def test_a_gradient_that_the_reference_leaves_is_required_only_if_some_config_leaves_it(cpu_pool, space, expected):
    def fn(by_autograd, x, dx):
        if by_autograd:
            (x * x).sum().backward()
        dx.copy_(2 * x.detach())

    args = (torch.randn(64, requires_grad=True), torch.zeros(64))
    result = tunepool.tune(fn, space, args, check=Check(lambda *args: fn(True, *args)), pool=cpu_pool)
    assert statuses(result) == expected
    assert result.verified == "reference"


@by_majority_and_by_reference
def test_an_output_that_cannot_be_compared_leaves_the_others_judged_and_nothing_verified(cpu_pool, by_reference):
    result = search(lambda f, x: (x * f, iter([f])), [1, 3, 1, 1], (torch.randn(8),), cpu_pool, by_reference)
    assert statuses(result) == [OK, WRONG, OK, OK]
    assert result.verified is None


def returns_its_output(works, x, out):
    return x * 2 if works else torch.empty_like(x)


def fills_its_output(works, x, out):
    if works:
        out.copy_(x * 2)


@pytest.mark.parametrize("fn", [returns_its_output, fills_its_output])
@pytest.mark.parametrize("space", [[False, True], [False, False, False, True]])
def test_nans_and_unwritten_outputs_neither_beat_nor_outvote_a_real_one(pool, device, fn, space):
    result = search(fn, space, (torch.randn(64, device=device), torch.zeros(64, device=device)), pool)
    assert result.best.config is True
    assert result.verified is None


def test_nans_from_inputs_that_have_them_are_a_result_like_any_other(cpu_pool):
    x = torch.full((8,), torch.nan)
    result = search(lambda cleans, x: x.nan_to_num(1) if cleans else x * 2, [0, 0, 0, 1], (x,), cpu_pool)
    assert statuses(result) == [OK, OK, OK, WRONG]


@by_majority_and_by_reference
def test_a_compare_that_raises_ends_the_search(cpu_pool, by_reference):
    with pytest.raises(RuntimeError, match=r"(?s)compare failed.*NameError"):
        search(lambda f, x: x * f, [1, 1, 1], (torch.ones(4),), cpu_pool, by_reference, compare=lambda a, b: eval("c"))


def test_a_compare_that_raises_is_no_reason_for_a_kernel_to_fall_back(device, pool):
    kernel = tuned(pool, blocks(512, 1024), check=Check(compare=lambda actual, expected: 1 / 0))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        kernel[(2,)](torch.zeros(1000, device=device), 1000)


def test_a_reference_that_returns_its_result_is_no_reason_for_a_kernel_to_fall_back(device, pool):
    kernel = tuned(pool, blocks(512, 1024), check=Check(lambda x, size: x + 1))
    x = torch.zeros(1000, device=device)
    with pytest.raises(tunepool.NoValidConfig, match="have it write into the same arguments"):
        kernel[(2,)](x, 1000)
    assert not x.any()


def with_a_padding_slot(config, x, cache):
    """Fill a cache whose slot 0 gets another value at each launch, as if many programs raced for it."""
    cache[1:] = x * (3 if config == "wrong" else 2)
    cache[0].normal_()
    if config == "flaky" and torch.rand(()) < 0.3:
        cache[5] = 0


@by_majority_and_by_reference
def test_cells_that_race_in_most_configs_are_left_out_and_the_rest_is_judged(pool, device, by_reference, caplog):
    args = (torch.randn(31, 64, device=device), torch.zeros(32, 64, device=device))
    result = search(with_a_padding_slot, [1, 2, "wrong", 3, 4], args, pool, by_reference)
    assert statuses(result) == [OK, OK, WRONG, OK, OK]
    assert result.verified
    assert "64 cells of cache, from element 0 on, differ from launch to launch" in caplog.text


@by_majority_and_by_reference
def test_a_config_that_alone_varies_elsewhere_still_loses(cpu_pool, by_reference):
    check = Check((lambda *args: with_a_padding_slot(1, *args)) if by_reference else None)
    args = (torch.randn(31, 64), torch.zeros(32, 64))
    result = tunepool.tune(with_a_padding_slot, [1, "flaky", 2, 3], args, check=check, race=False, pool=cpu_pool)
    assert statuses(result) == [OK, WRONG, OK, OK]


def test_a_config_that_matches_the_reference_everywhere_beats_those_that_race(cpu_pool):
    def fn(races, x, out):
        out.copy_(x * 2)
        if races:
            out[:24].normal_()
        else:
            torch.ones(1 << 20).cumsum(0)

    args = (torch.randn(64, 64), torch.zeros(64, 64))
    check = Check(lambda x, out: out.copy_(x * 2))
    assert tunepool.tune(fn, [1, 2, 3, 0], args, check=check, pool=cpu_pool).best.config == 0


def column_sums(x, parts, ROWS: tl.constexpr, BUG: tl.constexpr):
    """Write the column sums of each tile of rows into `parts`, with the named bug if there is one."""
    tile = tl.program_id(0)
    columns = tl.arange(0, 32)
    total = tl.full([32], 0, tl.float32)
    for row in range(1 if BUG == "drops" else 0, ROWS):
        total += tl.load(x + (tile * ROWS + row) * 32 + columns)
    if BUG == "shifts columns":
        columns = (columns + 1) % 32
    if BUG == "reverses tiles":
        tile = tl.num_programs(0) - 1 - tile
    tl.store(parts + tile * 32 + columns, total)


@pytest.mark.parametrize("blank", [0.0, pytest.param(7.0, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bug", ["drops", "shifts columns", "reverses tiles"])
def test_partial_sums_follow_the_tile_and_are_still_judged(pool, device, blank, bug, caplog):
    tiles = (16, 4), (8, 4), (8, 2), (8, 1), (4, 4), (2, 4)
    correct = [triton.Config({"ROWS": rows, "BUG": ""}, num_warps=warps) for rows, warps in tiles]
    broken = triton.Config({"ROWS": 8, "BUG": bug})
    kernel = tuned(pool, [broken, *correct], column_sums)
    x = torch.randn(32, 32, device=device)
    parts = torch.full((16, 32), blank, device=device)
    kernel[lambda meta: (32 // meta["ROWS"],)](x, parts)
    assert failed(kernel) == [broken]
    assert "verified by majority" in caplog.text


def test_values_that_are_added_into_too_few_cells_do_not_pass_as_partial_sums(cpu_pool):
    def fn(config, x, out):
        cells = 4 if config["folds"] else 8
        out[:cells] = x.view(-1, cells).sum(0)

    space = [{"tile": tile, "folds": folds} for tile, folds in [(8, False), (16, False), (32, False), (32, True)]]
    assert statuses(search(fn, space, (torch.randn(64), torch.zeros(8)), cpu_pool)) == [OK, OK, OK, WRONG]


def test_a_softmax_whose_tile_is_too_short_does_not_pass_as_partial_sums(cpu_pool):
    def fn(config, x, out):
        out[:, : config["tile"]] = x[:, : config["tile"]].softmax(1)

    space = [{"tile": 256, "num_warps": warps} for warps in (1, 2, 4)] + [{"tile": 64}]
    assert statuses(search(fn, space, (torch.randn(4, 256), torch.zeros(4, 256)), cpu_pool)) == [OK, OK, OK, WRONG]


def test_a_reference_may_give_the_totals_of_partial_sums_but_a_misplaced_row_is_wrong(cpu_pool):
    def fn(config, x, parts):
        tiles, first = config
        parts[first : first + tiles] = x.view(tiles, -1, 32).sum(1)

    args = (torch.randn(64, 32), torch.zeros(16, 32))
    assert statuses(search(fn, [(1, 0), (4, 0), (1, 5), (4, 1)], args, cpu_pool, by_reference=True)) == [
        OK,
        OK,
        WRONG,
        WRONG,
    ]


def test_what_a_post_hook_writes_is_an_output(pool, device):
    def finish(arguments, exception=None):
        arguments["out"].copy_(arguments["parts"][: 128 // arguments["ROWS"]].sum(0))
        if arguments["ROWS"] == 8:
            arguments["out"].mul_(2)

    def first_rows(x, parts, out, ROWS: tl.constexpr):
        offsets = tl.program_id(0) * 32 + tl.arange(0, 32)
        tl.store(parts + offsets, tl.load(x + tl.arange(0, 32)) * ROWS)

    configs = [triton.Config({"ROWS": rows}) for rows in (8, 16, 32, 64)]
    kernel = tuned(pool, configs, first_rows, post_hook=finish, check=Check(ignore="parts"))
    parts = torch.zeros(16, 32, device=device)
    out = torch.zeros(32, device=device)
    kernel[lambda meta: (128 // meta["ROWS"],)](torch.randn(32, device=device), parts, out)
    assert failed(kernel) == configs[:1]


@by_majority_and_by_reference
@pytest.mark.parametrize("copies", [False, True])
def test_a_result_that_is_handed_back_from_an_earlier_call_is_refused(pool, device, by_reference, copies):
    seen = []

    def fn(config, x):
        if config == "memoizes" and seen:
            return seen[0].clone() if copies else seen[0]
        seen.append(x.softmax(1))
        return x.softmax(1)

    check = Check((lambda x: x.softmax(1)) if by_reference else None)
    args = (torch.randn(16, 64, device=device),)
    result = tunepool.tune(fn, ["a", "memoizes", "b"], args, check=check, race=False, pool=pool)
    assert statuses(result) == [OK, WRONG, OK]
    assert "handed back from an earlier call" in result.trials[1].detail


def test_an_earlier_result_is_refused_on_a_worker_that_has_seen_no_other_config(cpu_pool):
    seen = {}

    def fn(config, x):
        if config == "crashes":
            os.abort()
        if config != "memoizes" or not seen:
            seen[config] = x.softmax(1)
        return seen.pop(config) if config != "memoizes" else seen[config]

    space = ["memoizes", "a", "b", "crashes"]
    args = (torch.randn(256, 1024),)
    assert statuses(tunepool.tune(fn, space, args, race=False, pool=cpu_pool)) == [WRONG, OK, OK, "crashed"]


def test_a_constant_that_is_kept_and_returned_is_not_taken_for_an_earlier_result(cpu_pool):
    tables = {}

    def fn(keeps, x):
        if not (keeps and keeps in tables):
            tables[keeps] = torch.arange(1e5).cos()
        return x * 2, tables[keeps]

    result = tunepool.tune(fn, [True, False], (torch.randn(8),), pool=cpu_pool)
    assert statuses(result) == [OK, OK]
    assert result.verified == "majority"


def test_a_crash_on_scaled_inputs_is_no_configs_fault(cpu_pool, caplog):
    def fn(config, probabilities):
        if probabilities.sum() < 0.9:
            os.abort()
        return probabilities.cumsum(0)

    result = tunepool.tune(fn, [1, 2, 3], (torch.rand(64).softmax(0),), pool=cpu_pool)
    assert statuses(result) == [OK] * 3
    assert caplog.text.count("a launch on scaled inputs failed") == 1


def test_a_buffer_that_is_reused_and_written_anew_is_not_taken_for_an_earlier_result(pool, device):
    buffers = {}

    def fn(config, x):
        return torch.mul(x, 2, out=buffers.setdefault(config, torch.empty_like(x)))

    result = tunepool.tune(fn, [1, 2], (torch.randn(64, device=device),), race=False, pool=pool)
    assert statuses(result) == [OK, OK]
    assert result.verified == "majority"


def replace_softmax():
    torch.nn.functional.softmax = lambda x, dim: x.exp()


def change_the_default_dtype():
    torch.set_default_dtype(torch.bfloat16)


@by_majority_and_by_reference
@pytest.mark.parametrize("corrupt", [replace_softmax, change_the_default_dtype])
def test_a_config_that_corrupts_its_worker_gets_no_other_blamed(cpu_pool, by_reference, corrupt):
    def fn(config, x):
        if config == "corrupts":
            corrupt()
        return torch.nn.functional.softmax(x, 1).to(torch.get_default_dtype())

    result = search(fn, ["a", "corrupts", "b", "c"], (torch.randn(16, 64),), cpu_pool, by_reference)
    assert statuses(result) == [OK, WRONG, OK, OK]


def test_a_function_that_is_replaced_once_as_set_up_stays_for_every_config():
    done = []

    def fn(config, x):
        if not done:
            torch.nn.functional.softsign = lambda x: x * 2
            done.append(True)
        return torch.nn.functional.softsign(x)

    with tunepool.Pool(["cpu"]) as own_pool:  # The worker keeps the replacement, so it must not be shared.
        result = tunepool.tune(fn, [1, 2, 3], (torch.randn(64),), pool=own_pool)
    assert statuses(result) == [OK] * 3
    assert result.verified == "majority"


def test_a_search_with_an_outvoted_config_is_a_hit(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def fn(factor, x):
        journal.add(factor)
        return x * factor

    first = tunepool.tune(fn, [2, 3, 2.0], (torch.ones(4),), key="outvoted", pool=cpu_pool)
    launches = journal.read()
    second = tunepool.tune(fn, [2, 3, 2.0], (torch.ones(4),), key="outvoted", pool=cpu_pool)
    assert statuses(first) == statuses(second) == [OK, WRONG, OK]
    assert second.cache_hit is True
    assert second.verified == "majority"
    assert journal.read() == launches


@pytest.mark.parametrize("fault", ["is wrong", "crashes"])
def test_a_config_that_failed_on_one_shape_of_a_key_cannot_win_on_another(device, pool, fault):
    def fill(x, length, name: tl.constexpr, BLOCK: tl.constexpr, STRAY: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + offsets + (length % BLOCK != 0).to(tl.int64) * STRAY, 1.0)

    def winner(length, key):
        configs = [triton.Config({"BLOCK": block, "STRAY": FAR * (fault == "crashes")}) for block in (64, 8, 4, 2)]
        kernel = tunepool.autotune(configs, ["name"], do_bench=in_order, pool=pool)(triton.jit(fill))
        x = torch.zeros(length, device=device)
        kernel[lambda meta: (length // meta["BLOCK"],)](x, length, f"{fault} {key}")
        return kernel.best_config.kwargs["BLOCK"]

    def in_order(launch, quantiles):
        return 1.0

    # 72 is no multiple of 16, so its binaries are not those of 128.
    assert [winner(72, "a"), winner(128, "a"), winner(128, "b")] == [8, 8, 64]


def test_a_lock_that_some_launches_leave_set_is_seen_although_the_next_one_clears_it(pool, device):
    launches = collections.Counter()

    def leave_the_lock(arguments):
        launches[arguments["BLOCK"]] += 1
        count = launches[arguments["BLOCK"]]
        arguments["lock"].fill_(arguments["BLOCK"] == 16 and count > 50 and count % 10 == 3)

    @triton.jit
    def double(x, lock, out, BLOCK: tl.constexpr):
        for _ in range(BLOCK * BLOCK // 256):  # the first config is by far the fastest
            tl.store(out + tl.arange(0, 16), tl.load(x + tl.arange(0, 16), volatile=True) * 2)

    configs = [triton.Config({"BLOCK": block}, pre_hook=leave_the_lock) for block in (16, 64, 80, 96)]
    kernel = tunepool.autotune(configs, key=[], pool=pool, force=True)(double)
    kernel[(1,)](torch.rand(16, device=device), torch.zeros(1, device=device), torch.zeros(16, device=device))
    assert [kernel.configs_timings[config][0] == float("inf") for config in configs] == [True, False, False, False]


# Outputs whose memory holds the answer before the launch.


def doubles(x, out, size, BLOCK: tl.constexpr, SKIPS: tl.constexpr = False):
    """Write twice `x`. With SKIPS, the second half is left out."""
    for start in range(0, size // 2 if SKIPS else size, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(out + offsets, 2 * tl.load(x + offsets))


@by_majority_and_by_reference
def test_a_kernel_that_skips_stores_loses_although_its_output_held_the_answer(pool, device, by_reference):
    x = torch.randn(4096, device=device)
    skipper = triton.Config({"BLOCK": 2048, "SKIPS": True})
    check = Check(reference=lambda x, out, size: out.copy_(2 * x)) if by_reference else Check()
    kernel = tuned(pool, [skipper, *blocks(64, 128)], doubles, check=check)
    kernel[(1,)](x, 2 * x, len(x))
    assert failed(kernel) == [skipper]

    out = torch.zeros_like(x)
    kernel[(1,)](x, out, len(x))
    assert torch.equal(out, 2 * x)


def writes_rows(config, x, out, scratch):
    """Write the first rows of `2 * x`. Only a slow config needs scratch."""
    rows, is_slow = config
    out[:rows] = 2 * x[:rows]
    for _ in range(500 * is_slow):
        scratch.copy_(x)


@pytest.mark.parametrize("error", [0, 1e-6], ids=["exactly", "within the tolerance"])
@pytest.mark.parametrize(
    ("fastest_rows", "others_rows", "expected"),
    [(0, 64, WRONG), (63, 64, WRONG), (64, 64, OK), (48, 48, OK), (64, 32, OK)],
    ids=["nothing", "all but a row", "all", "as much as the others", "more than the others"],
)
def test_a_winner_must_write_as_much_of_the_answer_as_the_others(cpu_pool, error, fastest_rows, others_rows, expected):
    x = torch.randn(64, 64)
    space = [(fastest_rows, False), (others_rows, 1), (others_rows, 2)]
    result = search(writes_rows, space, (x, 2 * x * (1 + error), x.clone()), cpu_pool)
    assert [trial.status for trial in result.trials] == [expected, OK, OK]
    assert result.verified is None
    if expected == WRONG:
        unwritten = "cells of out" if fastest_rows else "out and scratch"
        assert result.trials[0].detail.startswith(f"leaves {unwritten} unwritten, which held the answer already")


@pytest.mark.parametrize(("rows", "expected", "needs_peers"), [(64, OK, False), (63, WRONG, True)])
def test_stored_configs_are_built_again_only_to_judge_one_that_restores_less(
    cpu_pool, tmp_path, rows, expected, needs_peers
):
    def build(config):
        builds.add(config)
        return config

    def tune(space):
        return tunepool.tune(writes_rows, space, args, build=build, key=str(tmp_path), pool=cpu_pool)

    x = torch.randn(64, 64)
    args = (x, 2 * x, x.clone())
    stored = [(64, 20), (64, 40), (64, 60)]
    builds = Journal(tmp_path)
    tune(stored)
    earlier = len(builds.read())

    result = tune([(rows, 0), *stored])
    assert statuses(result) == [expected, OK, OK, OK]
    assert (str(stored[-1]) in builds.read()[earlier:]) == needs_peers


@by_majority_and_by_reference
def test_one_config_that_writes_too_much_of_an_earlier_answer_does_not_overrule_the_others(cpu_pool, by_reference):
    x = torch.randn(64, 64)
    result = search(writes_rows, [(48, 0), (48, 1), (64, 2)], (x, 2 * x, x.clone()), cpu_pool, by_reference)
    assert result.best.config == (48, 0)


def test_a_reference_that_rewrites_more_than_every_config_rejects_none(cpu_pool):
    x = torch.randn(64, 64)
    check = Check(reference=lambda *args: writes_rows((64, 0), *args))
    result = tunepool.tune(writes_rows, [(48, 0), (48, 1), (48, 2)], (x, 2 * x, x.clone()), check=check, pool=cpu_pool)
    assert [trial.status for trial in result.trials] == [OK, OK, OK]


def test_zeros_that_configs_write_over_other_values_are_no_earlier_answer(cpu_pool):
    x = torch.zeros(64, 64)
    result = search(writes_rows, [(8, 0), (64, 1), (64, 2)], (x, torch.randn(64, 64), torch.randn(64, 64)), cpu_pool)
    assert "held the answer" not in "".join(trial.detail for trial in result.trials)


def test_scratch_that_only_the_slow_configs_fill_on_inputs_of_zeros_is_no_skipped_store(cpu_pool):
    x = torch.zeros(64, 64)
    space = [(64, 0), (63, 0), (64, 1), (64, 2)]
    result = search(writes_rows, space, (x, x.clone(), torch.randn(64, 64)), cpu_pool)
    assert [trial.status for trial in result.trials] == [OK] * 4


@pytest.mark.parametrize("input_first", [False, True])
def test_an_input_that_may_not_be_scaled_does_not_hide_a_skipped_store(cpu_pool, input_first):
    def needs_ones(config, x, out, scratch):
        assert x[0, 0] == 1
        writes_rows(config, x, out, scratch)

    # The arguments are probed in the order of their addresses.
    x, out = sorted((torch.ones(64, 64) for _ in range(2)), key=torch.Tensor.data_ptr, reverse=not input_first)
    result = search(needs_ones, [(32, 0), (64, 1), (64, 2)], (x, out.mul_(2), x.clone()), cpu_pool)
    assert [trial.status for trial in result.trials] == [WRONG, OK, OK]


def test_an_update_in_place_that_is_lost_in_rounding_is_no_skipped_store(cpu_pool):
    def step(config, weights):
        for _ in range(config):
            weights += 4e-8 * weights.sign() * (config > 1)

    result = search(step, [1, 20, 30], (torch.randn(64, 64),), cpu_pool)
    assert [trial.status for trial in result.trials] == [OK, OK, OK]


def test_an_ignored_argument_is_not_scaled_and_a_crash_on_one_that_is_blames_no_config(cpu_pool, caplog):
    def crashes_on_other_values(config, x):
        if x[0] != 1:
            segfault()

    for ignore, crashes in ((["x"], False), ([], True)):
        result = search(crashes_on_other_values, [1, 2, 3], (torch.ones(4),), cpu_pool, ignore=ignore)
        assert [trial.status for trial in result.trials] == [OK, OK, OK]
        assert ("a launch on scaled inputs failed" in caplog.text) == crashes
