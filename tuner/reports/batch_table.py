"""vLLM and SGLang look up a kernel's config in a JSON file by batch size. This module has what their files share."""

import json
import numbers
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tunepool.log import logger
from tunepool.reports.cases import Results, by_label
from tunepool.reports.files import write_export
from tunepool.results import Result
from tunepool.strategies.space import parameters_of

Entries = dict[str, dict[str, int | bool]]  # each config's parameters, by batch size

_IN_EVERY_FILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_FLAGS = ("USE_TMA", "SWAP_AB")
# Leaving out a parameter that has this value changes nothing. Every triton.Config has num_ctas.
_NEUTRAL = {"num_ctas": 1, "SPLIT_K": 1, "SWAP_AB": False, "USE_TMA": False}
_HALF_PRECISION = re.compile(r"(torch\.)?(b?float16|bf16|fp16|half)")


class BatchTable:
    """A BatchTable holds a sweep's winner for each batch size. Its errors name the engine that the file is for."""

    def __init__(self, engine: str, results: Results) -> None:
        self._engine = engine
        cases = self._by_batch_size(results)
        self._winners = {batch: parameters_of(cases[batch].best.config) for batch in sorted(cases)}
        self.gpu = self._one_model(cases.values())

    def entries(self, required: Sequence[str] = (), optional: Sequence[str] = ()) -> Entries:
        """Return the parameters of each winner that the engine reads, and warn of those that it does not.

        The block sizes, `GROUP_SIZE_M`, `num_warps` and `num_stages` are always required.
        """
        entries = {}
        unused = set()
        for batch, config in self._winners.items():
            names = [*_IN_EVERY_FILE, *required, *(name for name in optional if name in config)]
            missing = [name for name in names if name not in config]
            if missing:
                raise ValueError(f"the winner of batch size {batch} lacks {', '.join(missing)}: it has {list(config)}")
            entries[str(batch)] = {name: _parameter(name, config[name], batch) for name in names}
            unused |= {name for name in config.keys() - names if not is_neutral(name, config[name])}
        if unused:
            logger.warning("%s's file leaves out %s, so its kernel may time differently.", self._engine, sorted(unused))
        return entries

    def dtype_name(self, dtype: object, known: Sequence[str]) -> str:
        """Return `dtype`, and raise unless it is a word that the engine could look for in a file's name."""
        if _HALF_PRECISION.fullmatch(str(dtype)):
            raise ValueError(
                f"{self._engine} would not find a file for dtype={dtype!r}: its files for 16-bit floats have dtype=None"
            )
        if not isinstance(dtype, str) or not re.fullmatch(r"\w+", dtype, re.ASCII):
            raise ValueError(
                f"dtype goes into the file's name, so it must be a word like 'fp8_w8a8' or 'float32', not {dtype!r}"
            )
        if dtype not in known:  # This is no error, since another release of the engine may have more.
            logger.warning("%s may never look for dtype=%r. It is known to look for %s.", self._engine, dtype, known)
        return dtype

    def check_block_size_k(self, entries: Entries, block_k: int) -> None:
        """Raise if a winner's tile would span two blocks of scales. The kernel loads one scale for each tile."""
        for batch, entry in entries.items():
            if block_k % entry["BLOCK_SIZE_K"]:
                raise ValueError(
                    f"BLOCK_SIZE_K of batch size {batch} is {entry['BLOCK_SIZE_K']}, but {self._engine}'s kernel "
                    f"is right only if it divides {block_k}, the second side of block_shape"
                )

    def _by_batch_size(self, results: Results) -> dict[int, Result]:
        """Return the results by batch size, and raise unless each has a winner."""
        if isinstance(results, Result):
            raise ValueError(f"{self._engine} needs the batch size of a result: pass {{batch_size: result}}")
        cases = {integer(label, "a label, being a batch size,"): result for label, result in by_label(results).items()}
        failed = [batch for batch, result in cases.items() if result.best is None]
        if failed:
            raise ValueError(
                f"the batch sizes {failed} have no winner: tune them again, or leave them out. "
                f"The first failed with: {cases[failed[0]].error}"
            )
        return cases

    def _one_model(self, results: Collection[Result]) -> str:
        """Return the one GPU model on which all of the results were timed."""
        models = sorted({result.gpu for result in results})
        if len(models) > 1:
            raise ValueError(f"{self._engine}'s file is for one model of GPU, but the results are from {models}")
        if not models[0]:
            raise ValueError("the results do not name their GPU")
        return models[0]


def write_table(path: Path, content: dict[str, Any]) -> Path:
    """Write a file in the layout of the engines' own, and return its path."""
    return write_export(path, f"{json.dumps(content, indent=4)}\n".encode())


def is_neutral(name: str, value: object) -> bool:
    """Return whether a parameter has the value that a kernel gets without it."""
    return name in _NEUTRAL and bool(value == _NEUTRAL[name])


def block_sides(block_shape: Sequence[int]) -> tuple[int, int]:
    """Return the sides of a quantization block along N and K, or raise if they are not two positive integers."""
    if not isinstance(block_shape, Sequence) or len(block_shape) != 2:
        raise ValueError(f"block_shape must be two numbers, such as (128, 128), not {block_shape!r}")
    block_n, block_k = (integer(side, "a side of block_shape") for side in block_shape)
    return block_n, block_k


def integer(value: object, what: str, minimum: int = 1) -> int:
    """Return the value as an `int`, or raise an error that calls it `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{what} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def flag(value: object, what: str) -> bool:
    """Return the value as a `bool`, or raise an error that calls it `what`. NumPy's truth values, 0 and 1 count."""
    if value not in (False, True):
        raise ValueError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def _parameter(name: str, value: object, batch: int) -> int | bool:
    what = f"{name} of batch size {batch}"
    if name in _FLAGS:
        return flag(value, what)
    return integer(value, what, minimum=0 if name == "num_stages" else 1)
