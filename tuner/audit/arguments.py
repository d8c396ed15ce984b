"""These functions tell one launch from another by its arguments, and describe it for people."""

from collections.abc import Mapping
from typing import Any

import torch

from tunepool.protocol.types import CUT_SHORT
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.tables.loader import plain

_ALIGNMENT = 16
_LONGEST_TEXT = 600
_NO_ARGUMENTS = ("grid", "warmup")


def signature_of(arguments: Mapping[str, Any]) -> str:
    """Return a hash of a launch's dtypes, shapes, strides, alignment and scalars, and of a fixed grid."""
    grid = arguments.get("grid")
    return fingerprint((_without_options(arguments), None if callable(grid) else grid))


def text_of(arguments: Mapping[str, Any]) -> str:
    """Return a launch's arguments in one line, such as "x=float16[4, 1000], n=1000"."""
    # The tensors show their own strides, so those arguments are the first to be cut off.
    named = sorted(_without_options(arguments).items(), key=lambda item: "stride" in item[0])
    text = ", ".join(f"{name}={_text_of(value)}" for name, value in named)
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - len(CUT_SHORT)] + CUT_SHORT


def _without_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _NO_ARGUMENTS}


def _text_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text_of, value))})"
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)  # as a descriptor has
    if not isinstance(tensor, torch.Tensor):
        return str(plain(value))
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if not tensor.is_contiguous():
        text += f" strides {list(tensor.stride())}"
    misalignment = int(tensor.storage_offset()) * tensor.element_size() % _ALIGNMENT
    return f"{text} at +{misalignment} bytes" if misalignment else text
