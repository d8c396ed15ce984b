"""Tune a CUDA C++ transpose through `build=`. This example needs a GPU, and `nvcc` on the PATH.

`build` runs in the compile workers, which see no GPU, and returns a cubin. `transpose` runs in the device workers, and
launches it through the CUDA driver, so nothing is compiled against torch or linked. The largest tiles need more static
shared memory than a kernel may have: they end as `compile_error`, and the search goes on.
"""

import ctypes
import functools
import math
import subprocess
import tempfile
from pathlib import Path

import torch

import tunepool

SOURCE = r"""
extern "C" __global__ void __launch_bounds__(TILE * THREAD_ROWS)
transpose(const float* __restrict__ x, float* __restrict__ y, long long rows, long long columns) {
    __shared__ float tile[TILE][TILE + PADDING];  // padding spreads a column over the memory banks
    const long long tiles_across = (columns + TILE - 1) / TILE;
    const long long top = blockIdx.x / tiles_across * TILE, left = blockIdx.x % tiles_across * TILE;
    const int lane = threadIdx.x;
#pragma unroll
    for (int step = 0; step < TILE; step += THREAD_ROWS) {
        const int row = step + threadIdx.y;
        if (top + row < rows && left + lane < columns) tile[row][lane] = x[(top + row) * columns + left + lane];
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < TILE; step += THREAD_ROWS) {
        const int column = step + threadIdx.y;
        if (left + column < columns && top + lane < rows) y[(left + column) * rows + top + lane] = tile[lane][column];
    }
}
"""
SPACE = tunepool.Space(
    {"TILE": [16, 32, 64, 128], "THREAD_ROWS": [4, 8, 16], "PADDING": [0, 1]},
    where=lambda config: config["TILE"] * config["THREAD_ROWS"] <= 1024,
)


def build(config):
    """Compile one config, and return it with its cubin."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(SOURCE)
        macros = [f"-D{name}={value}" for name, value in config.items()]
        architecture = f"sm_{tunepool.build_target().arch}"
        command = ["nvcc", "--cubin", f"-arch={architecture}", *macros, "-o", "kernel.cubin", "kernel.cu"]
        # `check=True` lets tunepool tell an error from a killed compiler, and put stderr into the trial's detail.
        subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, check=True)
        return config, Path(folder, "kernel.cubin").read_bytes()


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call_driver(function, *arguments):
    code = getattr(driver(), function)(*arguments)
    if code != 0:
        raise RuntimeError(f"{function} failed with CUDA error {code}")


@functools.cache
def load(cubin):
    """Load a cubin into the current context, which is torch's once torch has used the GPU, and return its kernel."""
    module = ctypes.c_void_p()
    kernel = ctypes.c_void_p()
    call_driver("cuModuleLoadData", ctypes.byref(module), cubin)
    call_driver("cuModuleGetFunction", ctypes.byref(kernel), module, b"transpose")
    return kernel


def transpose(built, x, y):
    """Write the transpose of `x` into `y`. Both are contiguous fp32 matrices."""
    config, cubin = built
    rows, columns = x.shape
    tile = config["TILE"]
    grid = (math.ceil(rows / tile) * math.ceil(columns / tile), 1, 1)
    block = (tile, config["THREAD_ROWS"], 1)
    # ctypes passes a bare integer as 32 bits, so wider values need an explicit type.
    values = [
        ctypes.c_void_p(x.data_ptr()),
        ctypes.c_void_p(y.data_ptr()),
        ctypes.c_longlong(rows),
        ctypes.c_longlong(columns),
    ]
    parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    call_driver("cuLaunchKernel", load(cubin), *grid, *block, 0, stream, parameters, None)


def reference(x, y):
    y.copy_(x.T)


if __name__ == "__main__":
    x = torch.randn(5000, 7001, device="cuda")
    y = x.new_zeros(7001, 5000)
    check = tunepool.Check(reference, rtol=0, atol=0)
    result = tunepool.tune(transpose, SPACE, (x, y), build=build, check=check)
    transpose(result.built, x, y)
    assert torch.equal(y, x.T)
    gigabytes_per_second = 2 * x.nbytes / result.best.time_us / 1e3
    print(f"right, with {result.best.config} at {gigabytes_per_second:,.0f} GB/s")
