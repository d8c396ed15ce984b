"""This module writes the files in which vLLM looks up its fused-MoE and block-FP8 kernels' configs."""

import re
from collections.abc import Sequence
from pathlib import Path

from tunepool.reports.batch_table import BatchTable, block_sides, flag, integer, write_table
from tunepool.reports.cases import Results
from tunepool.reports.files import AnyPath
from tunepool.runtime.host.env import own_versions

_DTYPES = ["fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32"]


def to_vllm(
    results: Results,
    folder: AnyPath,
    *,
    experts: int,
    size: int,
    dtype: str | None = None,
    block_shape: Sequence[int] | None = None,
    down: bool = False,
) -> Path:
    """Write each batch size's winner to a file in `folder` for vLLM's fused MoE, and return its path.

    The labels of `results` must be the batch sizes. With `down`, the file is that of the down projection.
    """
    table = BatchTable("vLLM", results)
    device = _device_name(table.gpu)
    if "H200" in device.split("_"):  # The fused MoE has one file for all kinds of H200.
        device = "NVIDIA_H200"
    name = f"E={integer(experts, 'experts')},N={integer(size, 'size')},device_name={device}"
    if dtype is not None:
        name += f",dtype={table.dtype_name(dtype, _DTYPES)}"
    block = None if block_shape is None else block_sides(block_shape)
    if block is not None:
        name += f",block_shape=[{block[0]},{block[1]}]"

    required = []
    optional = []
    if dtype == "int4_w4a16":  # vLLM sets SPLIT_K itself, except for its 4-bit kernel.
        required.append("SPLIT_K")
    else:
        optional.append("SPLIT_K")
    if flag(down, "down"):
        if dtype != "fp8_w8a8" or block != (128, 128):
            raise ValueError("vLLM reads a down projection's file only for dtype='fp8_w8a8' and block_shape=(128, 128)")
        name += "_down"
        required.append("USE_TMA")  # vLLM ignores an entry without it.
    elif dtype == "fp8_w8a8" and block is not None:  # Other schemes ignore USE_TMA, or fail to launch with it.
        optional.append("USE_TMA")
    entries = table.entries(required, optional)
    return write_table(Path(folder, f"{name}.json"), {"triton_version": own_versions().triton, **entries})


def to_vllm_block_fp8(
    results: Results, folder: AnyPath, *, n: int, k: int, block_shape: Sequence[int] = (128, 128)
) -> Path:
    """Write each batch size's winner to a file in `folder` for vLLM's dense block-FP8 GEMM, and return its path.

    The labels of `results` must be the batch sizes, and the weight has the shape `(n, k)`.
    """
    table = BatchTable("vLLM", results)
    block_n, block_k = block_sides(block_shape)
    name = (
        f"N={integer(n, 'n')},K={integer(k, 'k')},device_name={_device_name(table.gpu)},"
        f"dtype=fp8_w8a8,block_shape=[{block_n},{block_k}].json"
    )
    entries = table.entries()
    table.check_block_size_k(entries, block_k)
    return write_table(Path(folder, name), entries)  # This loader would take "triton_version" for a batch size.


def _device_name(gpu: str) -> str:
    return re.sub(r"[\s/]+", "_", gpu)
