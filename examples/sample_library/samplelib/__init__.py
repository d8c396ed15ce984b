"""A few Triton kernels for contiguous fp32 tensors. Four of them have planted bugs, which the README lists."""

from .bias import add_bias
from .bias_grad import accumulate_bias_grad
from .relu import relu
from .resample import resample
from .squares import sum_squares

__all__ = ["accumulate_bias_grad", "add_bias", "relu", "resample", "sum_squares"]
