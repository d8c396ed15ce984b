"""This module writes the files in which SGLang looks up its fused-MoE and block-FP8 kernels' configs."""

import re
from collections.abc import Sequence
from pathlib import Path

from tunepool.reports.batch_table import BatchTable, block_sides, flag, integer, is_neutral, write_table
from tunepool.reports.cases import Results
from tunepool.reports.files import AnyPath
from tunepool.runtime.host.env import own_versions

_DTYPES = ["fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32"]
_HOPPER = re.compile(r"\bG?H\d+\b")  # such as H100, H20 and GH200
_HOPPER_PARAMETERS = ("SPLIT_K", "SWAP_AB")


def to_sglang(
    results: Results,
    folder: AnyPath,
    *,
    experts: int,
    size: int,
    dtype: str | None = None,
    block_shape: Sequence[int] | None = None,
    per_channel_quant: bool = False,
    down: bool = False,
) -> Path:
    """Write each batch size's winner to a file for SGLang's fused MoE, and return its path.

    The file goes into `folder/configs/triton_<x>_<y>_<z>/`, and the labels of `results` must be the batch sizes. With
    `down`, the file is that of the down projection.
    """
    table = BatchTable("SGLang", results)
    name = f"E={integer(experts, 'experts')},N={_stored_size(size, dtype)},device_name={_device_name(table.gpu)}"
    if dtype is not None:
        name += f",dtype={table.dtype_name(dtype, _DTYPES)}"
    entries = table.entries(optional=["USE_TMA"])
    if block_shape is not None:
        block_n, block_k = block_sides(block_shape)
        name += f",block_shape=[{block_n}, {block_k}]"
        if dtype in ("fp8_w8a8", "int8_w8a8"):
            table.check_block_size_k(entries, block_k)
    if flag(per_channel_quant, "per_channel_quant"):
        name += ",per_channel_quant=True"
    if flag(down, "down"):
        name += "_down"
    return write_table(Path(folder, "configs", _triton_folder(), f"{name}.json"), entries)


def to_sglang_block_fp8(
    results: Results, folder: AnyPath, *, n: int, k: int, block_shape: Sequence[int] = (128, 128)
) -> Path:
    """Write each batch size's winner to a file in `folder` for SGLang's dense block-FP8 GEMM, and return its path.

    The labels of `results` must be the batch sizes, and the weight has the shape `(n, k)`.
    """
    table = BatchTable("SGLang", results)
    block_n, block_k = block_sides(block_shape)
    name = (
        f"N={integer(n, 'n')},K={integer(k, 'k')},device_name={_device_name(table.gpu)},"
        f"dtype=fp8_w8a8,block_shape=[{block_n}, {block_k}].json"
    )
    entries = table.entries(optional=_HOPPER_PARAMETERS)
    table.check_block_size_k(entries, block_k)
    entries = {batch: _dense_entry(batch, entry, table.gpu) for batch, entry in entries.items()}
    return write_table(Path(folder, name), entries)


def _dense_entry(batch: str, entry: dict[str, int | bool], gpu: str) -> dict[str, int | bool]:
    """Return an entry as SGLang can launch it.

    SGLang takes its Hopper kernel if SPLIT_K or SWAP_AB is in use. Its other kernel refuses them, whatever their value.
    """
    entry = {name: value for name, value in entry.items() if not is_neutral(name, value)}
    in_use = [name for name in _HOPPER_PARAMETERS if name in entry]
    if in_use and not _HOPPER.search(gpu):
        raise ValueError(f"batch size {batch} has {' and '.join(in_use)}, which SGLang takes only on Hopper, not {gpu}")
    if entry.get("SPLIT_K", 1).bit_count() != 1:
        raise ValueError(f"SPLIT_K of batch size {batch} must be a power of two, not {entry['SPLIT_K']}")
    return entry


def _stored_size(size: int, dtype: str | None) -> int:
    """Return the last dimension of the down projection's weight, by which SGLang names the file."""
    size = integer(size, "size")
    if dtype != "int4_w4a16":
        return size
    if size % 2:
        raise ValueError(f"size must be even for 'int4_w4a16', which packs two weights into a byte, not {size}")
    return size // 2


def _device_name(gpu: str) -> str:
    if "/" in gpu:
        raise ValueError(f"SGLang has no file name for the GPU {gpu!r}, since it would take the slash for a folder")
    return gpu.replace(" ", "_")


def _triton_folder() -> str:
    """Return the name of the installed Triton's folder. SGLang fails on a name that has more than numbers."""
    release = re.match(r"\d+(\.\d+)*", own_versions().triton)
    if release is None:
        raise ValueError("SGLang's folder is named after Triton's version, but Triton is not installed")
    return "triton_" + release[0].replace(".", "_")
