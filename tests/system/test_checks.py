"""Output checks and guard bands: a wrong config never wins, and a right one is never rejected."""

import ctypes
import time

import numpy
import pytest
import torch
import triton
import triton.language as tl

import tunepool
from kernels import SIZE, blocks, failed, grid, tuned
from support import Journal, segfault, statuses
from tunepool import Check

OK = "ok"
WRONG = "wrong_result"


def spend(milliseconds, tensor):
    """Keep the tensor's device busy for about this long."""
    if tensor.is_cuda:
        torch.cuda._sleep(int(milliseconds * 200_000))
    elif milliseconds:  # Even a sleep of 0 gives the core away, on a busy host for longer than 1 ms.
        time.sleep(milliseconds / 1000)


def double(config, x, out):
    """Double `x` into `out`. Config 0 is by far the fastest, and leaves out the last element."""
    spend(config, x)
    done = len(x) if config else -1
    out[:done] = 2 * x[:done]


def doubled(x, out):
    """Compute the right output of `double`."""
    out.copy_(2 * x)


@pytest.fixture
def pair(device):
    """Return the arguments `x` and `out`."""
    return torch.arange(1.0, 101, device=device), torch.zeros(100, device=device)


def test_the_majority_rejects_the_fastest_config_and_both_groups_are_named(pool, pair, caplog):
    result = tunepool.tune(double, [5, 0, 1, 6], pair, pool=pool)
    assert statuses(result) == [OK, WRONG, OK, OK]
    assert result.best.config == 1
    assert result.verified == "majority"
    assert "majority of 3 of 4 configs on out: 1 of 100 elements differ" in result.trials[1].detail
    assert "element 99 is 0, not 200" in result.trials[1].detail
    (warning,) = (record for record in caplog.records if "configs disagree on out" in record.message)
    assert warning.levelname == "WARNING"
    lines = [line.strip() for line in warning.message.splitlines()]
    assert lines[1] == "3 agree:"
    assert sorted(lines[2:5]) == ["1", "5", "6"]
    assert lines[5:7] == ["1 do not:", "0"]


def test_a_reference_overrules_a_majority(pool, pair):
    result = tunepool.tune(double, [0, 0, 0, 1], pair, check=Check(doubled), pool=pool)
    assert statuses(result) == [WRONG, WRONG, WRONG, OK]
    assert result.verified == "reference"
    with pytest.raises(tunepool.NoValidConfig, match="disagrees with the reference"):
        tunepool.tune(double, [0], pair, check=Check(doubled), pool=pool)


@pytest.mark.parametrize("check", ["majority", "reference"])
def test_a_kernel_that_skips_part_of_its_work_is_rejected(device, pool, check, caplog):
    def scale(x, out, size, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, 2 * tl.load(x + offsets, mask=offsets < size), mask=offsets < size)

    def reference(x, out):  # It need not take every keyword argument.
        out.copy_(2 * x)

    x = torch.rand(1536, device=device)
    out = torch.zeros(1536, device=device)
    configs = blocks(128, 256, 512, 1024)
    kernel = tuned(pool, configs, scale, check=Check(reference if check == "reference" else None))
    kernel[lambda meta: (1536 // meta["BLOCK"],)](x, out=out, size=1536)
    assert failed(kernel) == configs[3:]
    assert torch.equal(out, 2 * x)
    assert f"verified by {check}" in caplog.text


def test_with_checks_off_the_wrong_config_wins(pool, pair):
    result = tunepool.tune(double, [5, 0, 6], pair, check=None, pool=pool)
    assert result.best.config == 0
    assert result.verified is None


@pytest.mark.parametrize("space", [[0, 3], [3], [0, 0, 3, 3]])
def test_without_a_clear_majority_no_config_is_rejected_or_verified(cpu_pool, space):
    result = tunepool.tune(double, space, (torch.ones(4), torch.zeros(4)), pool=cpu_pool)
    assert set(statuses(result)) == {OK}
    assert result.verified is None


def test_the_vote_spans_devices_and_dead_workers():
    def fn(config, x, out):
        if config == "crash":
            segfault()
        else:
            double(config, x, out)

    with tunepool.Pool(["cpu", "cpu"]):
        result = tunepool.tune(fn, [4, "crash", 0, 5, "crash", 1, 6], (torch.ones(4), torch.zeros(4)))
    assert statuses(result) == [OK, "crashed", WRONG, OK, "crashed", OK, OK]
    assert result.best.config == 1
    assert result.verified == "majority"


def test_the_majority_is_found_behind_many_different_wrong_answers(cpu_pool):
    result = tunepool.tune(lambda n: torch.full((4,), float(max(n, 6))), [*range(13, 6, -1), *[0] * 8], pool=cpu_pool)
    assert statuses(result) == [WRONG] * 7 + [OK] * 8


@pytest.mark.parametrize("reference", [None, doubled])
@pytest.mark.parametrize(("space", "wrong_at"), [([0, 3], 0), ([0, 3], 9), ([3, 0, 12, 15], 7)])
def test_a_config_that_is_wrong_on_one_launch_in_ten_does_not_win(pool, pair, reference, space, wrong_at):
    launches = {"count": -1}

    def fn(config, x, out):
        spend(config, x)
        out.copy_(2 * x)
        if config == 0:
            launches["count"] += 1
            out[50] += 1000 if launches["count"] % 10 == wrong_at else 0

    result = tunepool.tune(fn, space, pair, check=Check(reference), pool=pool)
    assert [trial.config for trial in result.trials if trial.status != OK] == [0]
    assert result.trials[space.index(0)].status == WRONG
    assert result.best.config == 3
    assert result.verified == ("reference" if reference else "majority")


def test_a_vote_never_rejects_every_config(cpu_pool, caplog):
    launches = {}

    def fn(config, out):
        launches[config] = launches.get(config, 0) + 1
        out.fill_(1 + (launches[config] % 10 == 0))

    result = tunepool.tune(fn, [1, 2, 3], (torch.zeros(4),), pool=cpu_pool)
    assert statuses(result) == [OK] * 3
    assert result.verified is None
    assert "out differs from launch to launch" in caplog.text


def test_a_config_that_corrupts_an_input_is_wrong(cpu_pool):
    def fn(config, x, out):
        out.copy_(2 * x)
        x.mul_(config)

    for check in (Check(), Check(doubled)):
        result = tunepool.tune(fn, [1, 0, 1], (torch.ones(4), torch.zeros(4)), check=check, pool=cpu_pool)
        assert statuses(result) == [OK, WRONG, OK]


def test_fresh_allocations_do_not_hold_an_earlier_answer(pool, pair):
    def fn(config, x, _):
        out = torch.empty_like(x)
        double(config, x, out)
        return {"out": out, "kernel": object()}

    result = tunepool.tune(fn, [1, 2, 0, 3], pair, pool=pool)
    assert statuses(result) == [OK, OK, WRONG, OK]
    assert "the return value['out']" in result.trials[2].detail
    assert "is nan" in result.trials[2].detail


def gradient_without_memory():
    """Return zeros as autograd gives them for a step function."""
    x = torch.ones(4, requires_grad=True)
    (gradient,) = torch.autograd.grad(x.sgn().sum(), x)
    assert gradient._is_zerotensor()
    return gradient


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: 1.5 * n,
        lambda n: f"text {n}",
        lambda n: 10**5000 + n,
        lambda n: [1, 2, n],
        lambda n: (None, {"a": numpy.arange(6.0)[::-2] * n}),
        lambda n: torch.tensor([1j * n]),
        lambda n: torch.tensor([2**62 + n]),
        lambda n: torch.ones(n),
        lambda n: torch.ones(2) if n == 1 else None,
        lambda n: torch.tensor([0.0, n]).to_sparse(),
        lambda n: (torch.ones(2), gradient_without_memory() if n == 1 else torch.ones(4)),
    ],
)
def test_each_kind_of_return_value_is_compared(cpu_pool, make):
    result = tunepool.tune(make, [1, 2, 1], pool=cpu_pool)
    assert statuses(result) == [OK, WRONG, OK]
    assert result.verified == "majority"


def test_a_reference_may_return_zeros_that_have_no_memory(cpu_pool):
    check = Check(lambda: (torch.ones(2), gradient_without_memory()))
    result = tunepool.tune(lambda n: (torch.ones(2), torch.full((4,), n)), [0.0, 1.0], check=check, pool=cpu_pool)
    assert statuses(result) == [OK, WRONG]


def test_arguments_of_every_origin_are_outputs(cpu_pool):
    captured = torch.zeros(4)

    def fill(config, target):
        (captured if target is None else target[0])[...] = config

    for args in (
        (None,),
        ([numpy.zeros(8)[::-2]],),
        lambda: ([numpy.zeros(4, numpy.int16)],),
        lambda: ([torch.zeros(3, 4).T],),
        ([torch.zeros(4, dtype=torch.bool)],),
    ):
        assert statuses(tunepool.tune(fill, [1, 0, 1], args, pool=cpu_pool)) == [OK, WRONG, OK]


def test_a_post_hook_that_restores_does_not_hide_the_output(device, pool):
    def fill(x, size, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 1.0, mask=tl.arange(0, BLOCK) < size)

    kernel = tuned(pool, blocks(16, 32, 64), fill, post_hook=lambda arguments, exception: arguments["x"].zero_())
    kernel[(1,)](torch.zeros(32, device=device), 32)
    assert failed(kernel) == blocks(16)


@pytest.mark.parametrize(
    ("stray", "words"), [(3, "up to 12 bytes past the end"), (-1, "up to 4 bytes before the start")]
)
def test_a_store_just_out_of_bounds_names_the_argument(device, pool, stray, words, caplog):
    def copy(source, target, size, BLOCK: tl.constexpr, STRAY: tl.constexpr = 0):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = offsets < size
        tl.store(target + offsets + STRAY, tl.load(source + offsets + STRAY, mask=inside), mask=inside)

    culprit = triton.Config({"BLOCK": 512, "STRAY": stray})
    kernel = tuned(pool, [culprit, *blocks(256, 1024)], copy, check=None)
    source = torch.rand(SIZE, device=device)
    target = torch.zeros(SIZE, device=device)
    kernel[grid](source, target, SIZE)
    assert failed(kernel) == [culprit]
    assert "1 x out_of_bounds" in caplog.text
    assert f"{words} of the storage of target" in caplog.text
    assert torch.equal(source, target)


def test_a_store_one_byte_out_of_bounds_is_noticed_and_the_worker_is_replaced(cpu_pool):
    def fn(config, first, odd):
        ctypes.memset(odd.data_ptr(), 0, len(odd) + config)

    for args in (lambda: (torch.ones(3), torch.ones(5, dtype=torch.uint8)), (0, torch.ones(5, dtype=torch.uint8))):
        result = tunepool.tune(fn, [0, 1, 0], args, pool=cpu_pool)
        assert statuses(result) == [OK, "out_of_bounds", OK]
        assert "up to 1 bytes past the end of the storage of odd" in result.trials[1].detail


def test_a_store_past_a_view_but_inside_its_storage_is_a_wrong_result(pool, device):
    def fn(config, out):
        out.as_strided((len(out) + config,), (1,)).fill_(1)

    result = tunepool.tune(fn, [0, 2, 0], (torch.zeros(20, device=device)[4:12],), pool=pool)
    assert statuses(result) == [OK, WRONG, OK]
    assert "the storage around out: this config changes it" in result.trials[1].detail


@pytest.mark.parametrize("positive", [False, True])
def test_a_long_fp16_sum_in_any_order_passes_and_half_of_it_does_not(pool, device, positive):
    def fn(chunks, x, out):
        parts = x.view(len(x), abs(chunks), -1).sum(2).cpu()
        total = torch.zeros(len(x), dtype=torch.float16)
        for part in parts.T[: chunks if chunks > 0 else 1]:
            total += part
        out.copy_(total)

    torch.manual_seed(0)
    x = (torch.rand if positive else torch.randn)(32, 32768, device=device).half()
    for check in (Check(), Check(lambda x, out: out.copy_(x.double().sum(1)))):
        result = tunepool.tune(fn, [1, 8, 64, 256, -2], (x, x.new_empty(32)), check=check, pool=pool)
        assert statuses(result) == [OK] * 4 + [WRONG]
        assert result.verified


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float32])
def test_nans_unwritten_cells_and_one_step_of_rounding_pass(pool, device, dtype):
    def fn(factor, x):
        out = torch.empty(len(x) + 10, dtype=dtype, device=x.device)
        out[: len(x)] = x * factor
        return out

    x = torch.randn(4096, device=device)
    x[::7] = torch.nan
    nudge = torch.finfo(dtype).eps / 2
    result = tunepool.tune(fn, [1, 1 + nudge, 1 - nudge / 2, 3], (x,), pool=pool)
    assert statuses(result) == [OK, OK, OK, WRONG]
    assert result.verified == "majority"


def with_scratch(config, x, out, scratch):
    """Do as `double` does, and leave different values in `scratch` for each config."""
    scratch.copy_(x.roll(config))
    double(config, x, out)


def test_differing_scratch_rejects_no_config_and_does_not_hide_a_wrong_one(pool, pair, caplog):
    args = (*pair, torch.zeros_like(pair[0]))
    space = [0, 1, 2, 3, 4, 5]
    result = tunepool.tune(with_scratch, space, args, pool=pool)
    assert statuses(result) == [WRONG] + [OK] * 5
    assert result.verified is None
    assert "configs disagree on scratch" in caplog.text
    for ignore in ("scratch", [2]):
        result = tunepool.tune(with_scratch, space, args, check=Check(ignore=ignore), pool=pool)
        assert statuses(result) == [WRONG] + [OK] * 5
        assert result.verified == "majority"


def test_ignored_scratch_may_share_its_storage_with_the_output(cpu_pool):
    x, out, scratch = torch.arange(16.0).split([5, 5, 5, 1])[:3]
    check = Check(lambda x, out, _: doubled(x, out), ignore=["scratch"])
    result = tunepool.tune(with_scratch, [0, 1, 2], (x, out, scratch), check=check, pool=cpu_pool)
    assert statuses(result) == [WRONG, OK, OK]
    assert result.verified == "reference"


@pytest.mark.parametrize("reference", [None, lambda x, out: out.copy_(2 * x)])
@pytest.mark.parametrize(("x", "out"), [(1.0, 2.0), (0.0, 0.0), (0.0, 7.0), (1.0, 2.000001), (float("nan"), 0.0)])
def test_nothing_is_verified_on_inputs_where_doing_nothing_would_pass(pool, device, reference, x, out, caplog):
    args = (torch.full((8,), x, device=device), torch.full((8,), out, device=device))
    result = tunepool.tune(lambda _, x, out: out.copy_(2 * x), [1, 2, 3], args, check=Check(reference), pool=pool)
    assert statuses(result) == [OK] * 3
    assert result.verified is None
    assert "not verified: on these inputs, doing nothing" in caplog.text


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, 2),
        ({"rtol": 0, "atol": 0}, 1),
        ({"rtol": 0.02}, 3),
        ({"atol": 5}, 4),
        ({"compare": lambda actual, expected: bool((actual - expected).abs().max() < 0.1)}, 3),
        ({"compare": lambda actual, expected: torch.testing.assert_close(actual, expected)}, 2),
    ],
)
def test_tolerances_and_compare_decide_which_configs_pass(cpu_pool, options, passes):
    check = Check(lambda x: x.clone(), **options)
    result = tunepool.tune(lambda f, x: x * f, [1, 1 + 1e-6, 1.01, 2], (torch.ones(4),), check=check, pool=cpu_pool)
    assert statuses(result) == [OK] * passes + [WRONG] * (4 - passes)


def test_a_config_may_fill_and_return_what_the_reference_only_returns(cpu_pool):
    args = (torch.ones(4), torch.zeros(4))
    result = tunepool.tune(
        lambda f, x, out: out.copy_(f * x), [2, 3], args, check=Check(lambda x, _: 2 * x), pool=cpu_pool
    )
    assert statuses(result) == [OK, WRONG]
    assert result.verified == "reference"


def test_a_check_that_does_not_fit_the_search_is_named(cpu_pool):
    args = (torch.ones(4), torch.zeros(4))

    def search(check, args=args):
        tunepool.tune(double, [1], args, check=check, pool=cpu_pool)

    with pytest.raises(RuntimeError, match=r"(?s)the reference failed.*ZeroDivisionError"):
        search(Check(lambda x, out: 1 / 0))
    with pytest.raises(RuntimeError, match=r"cannot load the inputs or run the reference: .*SIGSEGV"):
        search(Check(lambda x, out: segfault()))
    with pytest.raises(tunepool.NoValidConfig, match="the reference returns a value and the config does not"):
        search(Check(lambda x, out: 2 * x))
    with pytest.raises(ValueError, match="ignore names 2, and the arguments are: x, out"):
        search(Check(ignore=[2]))
    with pytest.raises(RuntimeError, match="ignore names 'y'"):
        search(Check(ignore="y"), lambda: (torch.ones(4), torch.zeros(4)))
    with pytest.raises(TypeError, match=r"check must be a tunepool\.Check"):
        search(True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": torch.ones(1)}, "reference must be callable"),
        ({"rtol": -1}, "rtol must be finite and not negative"),
        ({"atol": "0"}, "atol must be a number"),
        ({"ignore": torch.ones(1)}, "names or positions"),
        ({"rtol": 1, "compare": max}, "no effect beside compare"),
    ],
)
def test_a_bad_option_of_check_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Check(**options)


def test_stored_verdicts_are_reused_only_under_the_same_check(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def fn(config, x, out):
        journal.add(config)
        if config == "crash":
            segfault()
        else:
            double(config, x, out)

    def search(space, check):
        """Return the winner, how it was verified, and the configs that were launched."""
        before = len(journal.read())
        result = tunepool.tune(fn, space, (torch.ones(4), torch.zeros(4)), key=0, check=check, pool=cpu_pool)
        return result.best.config, result.verified, set(journal.read()[before:])

    space = [0, 1, 20, "crash"]
    assert search(space, None) == (0, None, {"0", "1", "20", "crash"})
    assert search(space, Check()) == (1, "majority", {"0", "1", "20"})
    assert search(space[1:], Check()) == (1, "majority", set())
    assert search([1, 20, 30], Check()) == (1, "majority", {"1", "30"})
    with pytest.raises(tunepool.NoValidConfig, match="disagrees with a majority"):
        search([0], Check())
    assert search(space, Check(doubled)) == (1, "reference", {"0", "1", "20"})
    assert search(space, Check(doubled)) == (1, "reference", set())
    assert search(space, Check(lambda x, out: double(0, x, out))) == (0, "reference", {"0", "1", "20"})


@pytest.mark.parametrize("check", [Check(), Check(doubled)])
def test_a_result_that_was_stored_on_zeros_is_checked_again_on_real_values(cpu_pool, check):
    def search(x):
        result = tunepool.tune(double, [3, 0, 15], (x, torch.zeros(4)), key="blank", check=check, pool=cpu_pool)
        return result.best.config, bool(result.verified), result.cache_hit

    assert search(torch.zeros(4)) == (0, False, False)
    assert search(torch.zeros(4)) == (0, False, True)
    assert search(torch.ones(4)) == (3, True, False)


def test_a_narrow_majority_rejects_no_config_and_supplies_the_winner(cpu_pool):
    for hit in (False, True):
        result = tunepool.tune(double, [0, 0, 1, 5, 6], (torch.ones(4), torch.zeros(4)), key="narrow", pool=cpu_pool)
        assert set(statuses(result)) == {OK}
        assert result.best.config == 1
        assert result.verified is None
        assert result.cache_hit == hit


@pytest.mark.parametrize("x", [0.0, 1e-6])
def test_one_informative_output_does_not_verify_the_others(cpu_pool, x):
    def fn(config, x, total, steps):
        spend(config, x)
        total += x if config else 0
        steps += 1

    args = (torch.full((4,), x), torch.full((4,), 1.0 if x else 0.0), torch.zeros(1))
    assert tunepool.tune(fn, [0, 2, 3], args, pool=cpu_pool).verified is None


def test_a_returned_flag_verifies_nothing(cpu_pool):
    assert tunepool.tune(lambda _: True, [1, 2, 3], pool=cpu_pool).verified is None


def test_what_cannot_be_compared_fails_no_config(cpu_pool, caplog):
    def cycle(config):
        loop = []
        loop.append(loop)
        return loop

    for fn in (cycle, lambda _: dict.fromkeys(range(20_000), 1), lambda _: torch.ones(1).expand(1 << 40)):
        caplog.clear()
        result = tunepool.tune(fn, [1, 2], pool=cpu_pool)
        assert statuses(result) == [OK, OK]
        assert result.verified is None
        assert "the return value cannot be compared" in caplog.text


def test_an_argument_whose_elements_overlap_can_be_compared(cpu_pool):
    windows = torch.zeros(1 << 19).unfold(0, 1 << 18, 1)
    assert tunepool.tune(lambda _, x: x[0].fill_(1).sum(), [1, 2], (windows,), pool=cpu_pool).verified


def test_the_time_that_a_check_takes_does_not_count_towards_the_timeout(cpu_pool):
    def slow_compare(actual, expected):
        time.sleep(0.6 if actual == 2 else 0)
        return actual == expected

    check = Check(lambda: 1, compare=slow_compare)
    assert statuses(tunepool.tune(int, [2, 1], check=check, timeout=0.3, pool=cpu_pool)) == [WRONG, OK]
