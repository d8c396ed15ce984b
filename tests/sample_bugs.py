"""The configs of `examples/sample_library` that are bad on the launches of its tests.

Each bug's condition is worked out here from the kernel's source, and not from any run.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import triton

LIBRARY = Path(__file__).parents[1] / "examples" / "sample_library"
SOUND_KERNEL = "relu_kernel"


def _drops_the_tail(config, device):
    length = (1024 if device == "cpu" else 32768) + 120
    return triton.cdiv(length, config["BLOCK"]) % config["UNROLL"] != 0


def _reads_past_the_bias(config, device):
    return 192 % config["BLOCK"] != 0


def _overflows(config, device):
    step = (3072 << 20) // 2048
    return (config["CHUNK"] - 1) * step >= 1 << 31


def _races(config, device):
    return device != "cpu" and min(config["SPLITS"], triton.cdiv(8192, config["ROWS"])) > 1


@dataclass(frozen=True)
class Bug:
    module: str
    status: str  # of a trial that meets it
    test: str  # the only one of the library's tests whose launch shows it
    is_met_by: Callable


BUGS = {
    "sum_squares_kernel": Bug("squares", "wrong_result", "test_sum_squares[ragged]", _drops_the_tail),
    "add_bias_kernel": Bug("bias", "out_of_bounds", "test_add_bias[192]", _reads_past_the_bias),
    "resample_kernel": Bug("resample", "wrong_result", "test_resample[shrink]", _overflows),
    "bias_grad_kernel": Bug("bias_grad", "wrong_result", "test_accumulate_bias_grad[8192]", _races),
}


def configs_of(kernel):
    """Return all of a kernel's configs, each as a dict of its constants and `num_warps`."""
    with mock.patch.object(sys, "path", [str(LIBRARY), *sys.path]):
        module = importlib.import_module(f"samplelib.{BUGS[kernel].module}")
    return [config.kwargs | {"num_warps": config.num_warps} for config in module.CONFIGS]


def bad_configs(device):
    """Return the bad configs on "cpu" or "cuda" by kernel, without the kernels that have none there."""
    found = {
        kernel: [config for config in configs_of(kernel) if bug.is_met_by(config, device)]
        for kernel, bug in BUGS.items()
    }
    return {kernel: configs for kernel, configs in found.items() if configs}
