"""The file in which vLLM looks up its fused-MoE kernel's config for a batch size."""

import json
import logging
import numbers
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunepool.reports.files import AnyPath, publish
from tunepool.reports.records import Results, labelled
from tunepool.results import Result
from tunepool.runtime.host.env import own_versions
from tunepool.strategies.space import parameters_of

_PARAMETERS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_SPLIT = "SPLIT_K"  # vLLM sets it itself, but not for its 4-bit kernel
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
    """Write each batch size's winner into `folder`, under the name that vLLM looks for. Labels are batch sizes."""
    if isinstance(results, Result):
        raise ValueError("vLLM needs the batch size of a result: pass {batch_size: result}")
    cases = {_whole(label, "a label, being a batch size,"): result for label, result in labelled(results).items()}
    if failed := [batch for batch, result in cases.items() if result.best is None]:
        raise ValueError(
            f"the batch sizes {failed} have no winner: tune them again, or leave them out. "
            f"The first failed with: {cases[failed[0]].error}"
        )
    parts = [f"E={_whole(experts, 'experts')}", f"N={_whole(size, 'size')}", f"device_name={_device(cases)}"]
    if dtype is not None:
        parts.append(f"dtype={_scheme(dtype)}")
    if block_shape is not None:
        if not isinstance(block_shape, Sequence) or len(block_shape) != 2:
            raise ValueError(f"block_shape must be two numbers, such as (128, 128), not {block_shape!r}")
        parts.append("block_shape=[{},{}]".format(*(_whole(side, "a side of block_shape") for side in block_shape)))
    winners = {batch: parameters_of(cases[batch].best.config) for batch in sorted(cases)}
    table = {str(batch): _entry(batch, config, dtype) for batch, config in winners.items()}
    # Every triton.Config has num_ctas, and 1 is what vLLM's launch gets anyway.
    given = {name for config in winners.values() for name in config if name != "num_ctas" or config[name] != 1}
    if others := sorted(given - {*_PARAMETERS, _SPLIT}):
        logging.getLogger("tunepool").warning("vLLM's file leaves out %s, so its kernel may time differently.", others)
    text = json.dumps({"triton_version": own_versions().triton} | table, indent=4)
    return publish(Path(folder, ",".join(parts) + ".json"), f"{text}\n".encode())


def _whole(value: object, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _device(cases: dict[int, Result]) -> str:
    models = sorted({result.gpu for result in cases.values()})
    if len(models) > 1:
        raise ValueError(f"vLLM's file is for one model of GPU, but the results are from {models}")
    if not models[0]:
        raise ValueError("the results do not name their GPU")
    name = re.sub(r"[\s/]+", "_", models[0])
    return "NVIDIA_H200" if "H200" in name.split("_") else name  # vLLM has one file for all kinds of H200


def _scheme(dtype: object) -> str:
    if _HALF_PRECISION.fullmatch(str(dtype)):
        raise ValueError(f"vLLM would not find a file for dtype={dtype!r}: its files for 16-bit floats have dtype=None")
    if not isinstance(dtype, str) or not re.fullmatch(r"\w+", dtype, re.ASCII):
        raise ValueError(
            f"dtype goes into the file's name, so it must be a word like 'fp8_w8a8' or 'float32', not {dtype!r}"
        )
    return dtype


def _entry(batch: int, config: dict[str, Any], dtype: str | None) -> dict[str, int]:
    names = (*_PARAMETERS, _SPLIT) if _SPLIT in config or dtype == "int4_w4a16" else _PARAMETERS
    if missing := [name for name in names if name not in config]:
        raise ValueError(f"the winner of batch size {batch} lacks {', '.join(missing)}: it has {list(config)}")
    return {
        name: _whole(config[name], f"{name} of batch size {batch}", least=0 if name == "num_stages" else 1)
        for name in names
    }
