"""These functions tell one launch from another by its arguments, and describe it for people."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch

from tunepool.protocol.types import digest
from tunepool.recordings.outline import SPECIALIZED_ALIGNMENT
from tunepool.results import shortened
from tunepool.runtime.payload.arguments import leaves, leaves_of
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import Layout, is_plain_tensor
from tunepool.tables.loader import plain

_EMPTY_CELL = types.CellType()
_LONGEST_TEXT = 600
_NO_ARGUMENTS = ("grid", "warmup")


def signature_of(arguments: Mapping[str, Any]) -> str:
    """Return a hash of a launch's dtypes, shapes, strides, alignment and scalars, and where its tensors lie."""
    named = _without_options(arguments)
    return fingerprint((named, _places_in_memory(named)))


def grid_signature(grid: Any) -> str:
    """Return a hash of a grid. A function counts by its code and its own numbers, since the rest are arguments."""
    code = getattr(grid, "__code__", None)
    if code is None:
        return "" if callable(grid) else fingerprint(grid)
    cells = [cell for cell in grid.__closure__ or () if cell != _EMPTY_CELL]
    variables = [*(cell.cell_contents for cell in cells), *(grid.__defaults__ or ())]
    constants = [each for each in code.co_consts if not inspect.iscode(each)]
    numbers = [leaf for variable in variables for leaf in leaves(variable) if isinstance(leaf, int)]
    return digest(code.co_code.hex(), *code.co_names, repr(numbers), fingerprint(constants))


def _places_in_memory(arguments: Mapping[str, Any]) -> list[tuple[object, ...]]:
    """Return which earlier tensors each tensor shares memory with, and which of its ends are those of its storage.

    A kernel may be wrong only in place, and guard pages see a stray access only where it leaves the storage.
    """
    first_with: dict[tuple[str, int], int] = {}
    places: list[tuple[object, ...]] = []
    tensors = [leaf for _, leaf in leaves_of(arguments) if is_plain_tensor(leaf)]
    for index, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        start = tensor.storage_offset() * tensor.element_size()
        end = start + Layout(tensor.dtype, tuple(tensor.shape), tensor.stride()).size
        same_storage = first_with.setdefault(("storage", storage.data_ptr()), index)
        same_start = first_with.setdefault(("start", storage.data_ptr() + start), index)
        places.append((same_storage, same_start, start == 0, end == storage.nbytes()))
    return places


def text_of(arguments: Mapping[str, Any]) -> str:
    """Return a launch's arguments in one line, such as "x=float16[4, 1000], n=1000"."""
    # The tensors show their own strides, so those arguments are the first to be cut off.
    named = sorted(_without_options(arguments).items(), key=lambda item: "stride" in item[0])
    text = ", ".join(f"{name}={_text_of(value)}" for name, value in named)
    return shortened(text, _LONGEST_TEXT)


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
    misalignment = int(tensor.storage_offset()) * tensor.element_size() % SPECIALIZED_ALIGNMENT
    return f"{text} at +{misalignment} bytes" if misalignment else text
