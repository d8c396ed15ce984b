"""The default tolerances forgive rounding, and neither masks nor outliers can inflate them."""

import math
import random

import pytest
import torch

from tunepool import Check
from tunepool.worker.device.checks import comparison
from tunepool.worker.device.checks.comparison import Expected, Output, Rules


def differs(actual, expected, before=None, epsilon=0.0, check=None):
    return Expected(Output(expected, before)).difference(actual, Rules(check or Check(), epsilon))


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    """Make the comparison split even these small outputs into several pieces."""
    torch.manual_seed(0)
    monkeypatch.setattr(comparison, "_AT_ONCE", 300)
    monkeypatch.setattr(comparison, "_EQUAL_AT_ONCE", 700)


@pytest.mark.parametrize("dtype", comparison.ORDINARY_FLOATS)
@pytest.mark.parametrize("check", [Check(), Check(rtol=1e-2), Check(rtol=1e-3, atol=1e-3), Check(rtol=1e6)])
def test_the_quick_tests_pass_nothing_that_the_full_comparison_refuses(dtype, check, monkeypatch):
    rules = Rules(check, 0)
    wanted = torch.randn(32, 32).to(dtype)
    rtol = min(rules.tolerance(dtype).rtol, 1)
    candidates = [(wanted * (1 + rtol * factor)).to(dtype) for factor in torch.linspace(0, 4, 41).tolist()]
    for index in range(40):
        candidates.append(wanted.clone())
        candidates[-1][index % 32, 7] += rtol * index / 4
    expected = Expected(Output(wanted, None))
    verdicts = [expected.difference(each, rules) for each in [*candidates, wanted]]
    monkeypatch.setattr(comparison, "_widest_gap", lambda *_: math.inf)
    assert verdicts == [Expected(Output(wanted, None)).difference(each, rules) for each in [*candidates, wanted]]
    assert any(verdicts) == (rtol < 1)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize(("dtype", "forgiven", "caught"), [(torch.float32, 1e-4, 1e-3), (torch.float64, 1e-9, 1e-7)])
def test_the_tolerance_follows_the_dtype_and_the_scale(scale, dtype, forgiven, caught):
    expected = torch.randn(1000, dtype=dtype) * scale
    assert not differs(expected + forgiven * scale, expected)
    assert differs(expected + caught * scale, expected)


def test_a_coarser_float_in_the_work_widens_the_tolerance():
    expected = torch.randn(1000)
    assert not differs(expected + 0.01, expected, epsilon=torch.finfo(torch.bfloat16).eps)
    assert differs(expected + 0.2, expected, epsilon=torch.finfo(torch.float8_e5m2).eps)


@pytest.mark.parametrize(
    "filler",
    [
        -1e30,
        torch.randn(500) - 1e4,
        torch.tensor([-1e30, -2e30, -1e9, -1e4] * 125),
        float("-inf"),
        float("nan"),
        "never written",
    ],
)
def test_masks_and_garbage_do_not_hide_an_error(filler):
    before = torch.randn(1000) * 1e30
    expected = torch.randn(1000)
    expected[::2] = before[::2] if isinstance(filler, str) else filler
    actual = expected.clone()
    assert not differs(actual, expected, before)
    actual[701] += 0.01
    assert "1 of 1000 elements differ" in differs(actual, expected, before)
    assert "element 701" in differs(actual, expected, before)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.uint64, torch.float4_e2m1fn_x2])
def test_dtypes_other_than_floats_must_be_equal(dtype):
    expected = torch.ones(64, dtype=torch.uint8)
    actual = expected.clone()
    actual[0] = 0
    assert not differs(expected.clone().view(dtype), expected.view(dtype))
    assert differs(actual.view(dtype), expected.view(dtype))


def test_noise_beside_exact_ones_is_not_the_scale():
    assert not differs(torch.eye(30) + torch.randn(30, 30) * 1e-9, torch.eye(30) + torch.randn(30, 30) * 1e-9)


def test_an_error_of_five_percent_is_caught_in_bf16():
    expected = (torch.rand(64) / 10 + 1).bfloat16()
    assert differs(expected * 0.95, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_quick_test_gives_the_verdict_of_a_comparison_of_every_cell(dtype):
    rng = random.Random(0)
    verdicts = set()
    special_values = [math.nan, math.inf, -math.inf, 0.0, -0.0, torch.finfo(dtype).max, -torch.finfo(dtype).max]
    for _ in range(300):
        rtol = rng.choice([0, 1e-3])
        atol = rng.choice([0, 2**-6, 0.1, 1])
        expected = torch.randn(rng.choice([1, 700]), dtype=dtype)
        actual = expected.clone()
        cell = rng.randrange(len(expected))
        actual[cell] += atol * rng.choice([-1.01, -1, 0.5, 0.99, 1, 1.001, 1.01, 2])
        for each in (actual, expected):
            if rng.random() < 0.3:
                each[rng.choice([cell, -1])] = rng.choice(special_values)
        wide = torch.promote_types(dtype, torch.float32)
        close = bool(torch.isclose(actual.to(wide), expected.to(wide), rtol, atol, equal_nan=True).all())
        rules = Rules(Check(rtol=rtol, atol=atol), 0)
        assert (Expected(Output(expected, None)).difference(actual, rules) == "") == close
        verdicts.add(close)
    assert verdicts == {True, False}


def activations(kind):
    x = torch.randn(64, 48)
    if kind == "outlier channels":
        x[:, ::16] *= 100
    elif kind == "huge values":
        x[[3, 40], [5, 20]] = 3000
    else:
        x *= 10 ** torch.empty(64, 1).uniform_(-3, 1)
    return x


@pytest.mark.parametrize("kind", ["outlier channels", "huge values", "uneven rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_part_of_an_output_is_compared_on_its_own_scale(device, kind, dtype):
    exact = activations(kind).to(device)
    expected = exact.to(dtype)
    smallest_row = int(exact.abs().median(1).values.argmin())
    rounded_otherwise = (exact * (1 + torch.finfo(dtype).eps * torch.empty_like(exact).uniform_(-1, 1))).to(dtype)
    assert not differs(rounded_otherwise, expected)
    unwritten_row = expected.clone()
    scaled_column = expected.clone()
    unwritten_row[smallest_row] = 0
    scaled_column[:, 7] *= 1.5
    assert "not written" in differs(unwritten_row, expected)
    assert differs(scaled_column, expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64])
def test_rtol_loosens_no_integer_and_atol_no_boolean(dtype):
    expected = torch.full((4,), 100).to(dtype)
    actual = torch.tensor([100, 100, 100, 0 if dtype is torch.bool else 101]).to(dtype)
    assert differs(actual, expected, check=Check(rtol=5))
    assert bool(differs(actual, expected, check=Check(atol=1))) == (dtype is torch.bool)
