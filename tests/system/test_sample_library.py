"""The sample library has bad configs, and its own tests pass under Triton all the same."""

import subprocess
import sys

import pytest

from sample_bugs import BUGS, LIBRARY, bad_configs, configs_of
from support import PATIENCE


@pytest.mark.slow
def test_its_own_tests_pass_under_triton(device):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    process = subprocess.run(command, cwd=LIBRARY, capture_output=True, text=True, timeout=PATIENCE)
    assert process.returncode == 0, process.stdout + process.stderr
    assert ("9 passed, 1 skipped" if device == "cpu" else "10 passed") in process.stdout


def test_each_bug_is_met_by_a_clear_minority_of_configs():
    on_a_gpu = bad_configs("cuda")
    assert on_a_gpu.keys() == BUGS.keys()
    for kernel, bad in on_a_gpu.items():
        assert 3 * len(bad) <= len(configs_of(kernel))
    del on_a_gpu["bias_grad_kernel"]
    assert bad_configs("cpu") == on_a_gpu
