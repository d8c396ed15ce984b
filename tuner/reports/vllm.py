"""This module writes the file in which vLLM looks up its fused-MoE kernel's config for each batch size."""

import json
import logging
import numbers
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tunepool.reports.cases import Results, by_label
from tunepool.reports.files import AnyPath, write_export
from tunepool.results import Result
from tunepool.runtime.host.env import own_versions
from tunepool.strategies.space import parameters_of

logger = logging.getLogger("tunepool")
_PARAMETERS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_SPLIT_K = "SPLIT_K"  # vLLM sets this parameter itself, except for its 4-bit kernel.
_HALF_PRECISION = re.compile(r"(torch\.)?(b?float16|bf16|fp16|half)")


def to_vllm(
    results: Results,
    folder: AnyPath,
    *,
    experts: int,
    size: int,
    dtype: str | None = None,
    block_shape: Sequence[int] | None = None,
) -> Path:
    """Write each batch size's winner to a file in `folder`, under the name that vLLM looks for, and return its path.

    The labels of `results` must be the batch sizes.
    """
    cases = _by_batch_size(results)
    name = _file_name(cases.values(), experts, size, dtype, block_shape)
    winners = {batch: parameters_of(cases[batch].best.config) for batch in sorted(cases)}
    table = {str(batch): _entry(batch, config, dtype) for batch, config in winners.items()}
    _warn_of_unused_parameters(winners.values())
    text = json.dumps({"triton_version": own_versions().triton} | table, indent=4)
    return write_export(Path(folder, name), f"{text}\n".encode())


def _by_batch_size(results: Results) -> dict[int, Result]:
    """Return the results by batch size, and raise unless each has a winner."""
    if isinstance(results, Result):
        raise ValueError("vLLM needs the batch size of a result: pass {batch_size: result}")
    cases = {_integer(label, "a label, being a batch size,"): result for label, result in by_label(results).items()}
    failed = [batch for batch, result in cases.items() if result.best is None]
    if failed:
        raise ValueError(
            f"the batch sizes {failed} have no winner: tune them again, or leave them out. "
            f"The first failed with: {cases[failed[0]].error}"
        )
    return cases


def _file_name(
    results: Iterable[Result], experts: int, size: int, dtype: str | None, block_shape: Sequence[int] | None
) -> str:
    parts = [f"E={_integer(experts, 'experts')}", f"N={_integer(size, 'size')}", f"device_name={_device_name(results)}"]
    if dtype is not None:
        parts.append(f"dtype={_dtype_name(dtype)}")
    if block_shape is not None:
        if not isinstance(block_shape, Sequence) or len(block_shape) != 2:
            raise ValueError(f"block_shape must be two numbers, such as (128, 128), not {block_shape!r}")
        rows, columns = (_integer(side, "a side of block_shape") for side in block_shape)
        parts.append(f"block_shape=[{rows},{columns}]")
    return ",".join(parts) + ".json"


def _device_name(results: Iterable[Result]) -> str:
    """Return vLLM's name for the one GPU model on which all of the results were timed."""
    models = sorted({result.gpu for result in results})
    if len(models) > 1:
        raise ValueError(f"vLLM's file is for one model of GPU, but the results are from {models}")
    if not models[0]:
        raise ValueError("the results do not name their GPU")
    name = re.sub(r"[\s/]+", "_", models[0])
    return "NVIDIA_H200" if "H200" in name.split("_") else name  # vLLM has one file for all kinds of H200.


def _dtype_name(dtype: object) -> str:
    """Return `dtype`, and raise unless it is a word that vLLM could look for in a file's name."""
    if _HALF_PRECISION.fullmatch(str(dtype)):
        raise ValueError(f"vLLM would not find a file for dtype={dtype!r}: its files for 16-bit floats have dtype=None")
    if not isinstance(dtype, str) or not re.fullmatch(r"\w+", dtype, re.ASCII):
        raise ValueError(
            f"dtype goes into the file's name, so it must be a word like 'fp8_w8a8' or 'float32', not {dtype!r}"
        )
    return dtype


def _entry(batch: int, config: dict[str, Any], dtype: str | None) -> dict[str, int]:
    """Return the parameters of a winner that vLLM reads, and raise if one is missing."""
    names = list(_PARAMETERS)
    if _SPLIT_K in config or dtype == "int4_w4a16":
        names.append(_SPLIT_K)
    missing = [name for name in names if name not in config]
    if missing:
        raise ValueError(f"the winner of batch size {batch} lacks {', '.join(missing)}: it has {list(config)}")
    return {
        name: _integer(config[name], f"{name} of batch size {batch}", minimum=0 if name == "num_stages" else 1)
        for name in names
    }


def _warn_of_unused_parameters(configs: Iterable[dict[str, Any]]) -> None:
    # Every triton.Config has num_ctas, and vLLM's launch gets the value 1 anyway.
    given = {name for config in configs for name, value in config.items() if name != "num_ctas" or value != 1}
    unused = sorted(given - {*_PARAMETERS, _SPLIT_K})
    if unused:
        logger.warning("vLLM's file leaves out %s, so its kernel may time differently.", unused)


def _integer(value: object, what: str, minimum: int = 1) -> int:
    """Return the value as an `int`, or raise an error that calls it `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{what} must be an integer of at least {minimum}, not {value!r}")
    return int(value)
