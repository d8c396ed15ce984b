"""Each function is compared with torch. Without a GPU, set TRITON_INTERPRET=1."""

import pytest
import samplelib
import torch
import triton

INTERPRETED = triton.knobs.runtime.interpret
LENGTH = 1024 if INTERPRETED else 32768


def random(*shape):
    """Return the same values between 1 and 2 on every run."""
    values = 1 + torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to("cpu" if INTERPRETED else "cuda")


@pytest.mark.parametrize("length", [LENGTH, LENGTH + 120], ids=["even", "ragged"])
def test_sum_squares(length):
    x = random(2, length)
    torch.testing.assert_close(samplelib.sum_squares(x), x.square().sum(1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("width", [256, 192])
def test_add_bias(width):
    x = random(5, width)
    bias = random(width)
    torch.testing.assert_close(samplelib.add_bias(x, bias), x + bias)


@pytest.mark.parametrize("length", [1024, 3072], ids=["stretch", "shrink"])
def test_resample(length):
    x = random(length)
    sources = torch.arange(2048, device=x.device) * length // 2048
    torch.testing.assert_close(samplelib.resample(x, 2048), x[sources])


@pytest.mark.parametrize("height", [3, 8192])
def test_accumulate_bias_grad(height):
    if INTERPRETED and height > 100:
        pytest.skip("too slow without a GPU")
    grad = random(height, 32)
    sums = random(32)
    expected = sums + grad.sum(0)
    samplelib.accumulate_bias_grad(grad, sums)
    torch.testing.assert_close(sums, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("size", [1024, 1000])
def test_relu(size):
    x = random(size) - 1.5
    torch.testing.assert_close(samplelib.relu(x), x.relu())
