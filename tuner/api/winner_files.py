"""A front end's part of a winner's folder: source, launch parameters and binaries."""

import inspect
import json
import math
import numbers
import pickle
import textwrap
from collections.abc import Mapping
from typing import Any

import torch

from tunepool.protocol.types import Blob
from tunepool.results import label
from tunepool.runtime.build import build_to_files
from tunepool.runtime.triton.compile import Binary
from tunepool.runtime.triton.kernels import full_source
from tunepool.runtime.triton.launch import Launch
from tunepool.store.winners import FolderContents

_SOURCE, _LAUNCH = "source.py", "launch.json"


def of_kernel(kernel: Any, launch: Launch, artifacts: Mapping[str, Blob]) -> FolderContents:
    named = dict(zip(kernel.arg_names, launch.args, strict=False)) | launch.kwargs
    return _described(full_source(kernel), {"grid": launch.grid, "arguments": named}) | _binaries(artifacts)


def of_callable(
    fn: Any, config: object, named: Mapping[str, object], artifacts: Mapping[str, Blob], built: str
) -> FolderContents:
    """`built` is the id of the artifact that holds the result of `build`, if there is one."""
    files = _described(_source_of(fn), {"config": config, "arguments": named})
    files |= _binaries({name: artifact for name, artifact in artifacts.items() if name != built})
    return files | (build_to_files(artifacts[built].data) if built in artifacts else {})


def of_built_kernel(function: Any, launch: Mapping[str, object], artifact: Blob) -> FolderContents:
    return _described(_source_of(function), launch) | build_to_files(artifact.data)


def binary_in(files: FolderContents) -> Binary:
    """That of a kernel's folder."""
    own = {name.removeprefix(_prefix(0)): data for name, data in files.items() if name.startswith(_prefix(0))}
    metadata = json.loads(next(data for name, data in own.items() if name.endswith(".json")))
    return Binary(metadata["hash"], metadata["name"], own, frozenset())


def _source_of(fn: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(fn))
    except Exception as error:  # the file may be in the middle of an edit
        return f"# Python has no source of this callable: {label(str(error))}\n"


def _prefix(number: int) -> str:
    return f"binary{number}-"


def _binaries(artifacts: Mapping[str, Blob]) -> FolderContents:
    binaries: list[Binary] = [pickle.loads(artifact.data) for artifact in artifacts.values()]
    return {_prefix(n) + name: data for n, binary in enumerate(binaries) for name, data in binary.files.items()}


def _described(source: str, launch: Mapping[str, object]) -> FolderContents:
    return {_SOURCE: source.encode(errors="backslashreplace"), _LAUNCH: json.dumps(_plain(launch), indent=2).encode()}


def _plain(value: Any, depth: int = 5) -> object:
    """For JSON. A tensor's values are no part of a result, and may be private."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided and not value.is_nested else None
        return {"dtype": str(value.dtype), "shape": strides and list(value.shape), "strides": strides}
    if depth and isinstance(value, Mapping) and len(value) <= 256:
        return {str(name): _plain(item, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list | tuple) and len(value) <= 256:
        return [_plain(item, depth - 1) for item in value]
    if hasattr(value, "all_kwargs"):  # a triton.Config
        return _plain(value.all_kwargs(), depth - 1)
    if isinstance(value, numbers.Number) or type(value).__module__ in ("torch", "triton.language.core"):
        return str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
