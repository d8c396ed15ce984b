"""The benchmark that needs Helion runs at its tiny size. `make test-languages` runs this file."""

import importlib.util

import pytest

from benchmark_runs import column, numbers, run_tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(importlib.util.find_spec("helion") is None, reason="needs Helion"),
]


def test_versus_helion_compares_both_providers(device):
    table = run_tiny("versus_helion", "--only", "helion", "pooled")["Search"]
    assert column(table, "Search") == ["Helion", "tunepool, pool running", "sooner by"]
    assert min(numbers(table[:2], "Cold, with a faulting config")) > 0
