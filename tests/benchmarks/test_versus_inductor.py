"""The comparison with Inductor's gradients allows for rounding, and for nothing more."""

import importlib

import pytest
import torch

from benchmark_runs import BENCHMARKS


@pytest.fixture
def is_within_rounding(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("versus_inductor").is_within_rounding


def tensors(*values):
    return [torch.tensor([value]) for value in values]


@pytest.mark.parametrize(
    ("ours", "exact", "passes"),
    [
        pytest.param(1.01, 1.0, True, id="within the tolerance"),
        pytest.param(1.02, 1.0, False, id="over the tolerance"),
        pytest.param(0.98, 0.94, True, id="within Inductor's own error"),
        pytest.param(1.02, 0.94, False, id="within Inductor's own error, but less accurate"),
        pytest.param(1.07, 0.94, False, id="over Inductor's own error"),
        pytest.param(0.92, 0.94, False, id="over Inductor's own error, on the other side"),
        pytest.param(float("nan"), 0.94, False, id="not a number"),
    ],
)
def test_a_tensor_may_differ_by_the_tolerance_or_by_inductors_own_error(is_within_rounding, ours, exact, passes):
    assert is_within_rounding(tensors(ours), tensors(1.0), tensors(exact)) == passes


def test_the_error_of_one_tensor_does_not_widen_the_bound_of_another(is_within_rounding):
    assert not is_within_rounding(tensors(1.0, 1.02), tensors(1.0, 1.0), tensors(0.9, 1.0))


def test_a_wrong_tensor_does_not_pass_because_inductors_is_all_zeros(is_within_rounding):
    assert not is_within_rounding(tensors(1000.0), tensors(0.0), tensors(1.0))
