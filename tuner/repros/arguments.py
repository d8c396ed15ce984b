"""This module writes a launch's arguments as expressions over a reproducer's `Inputs`."""

import ctypes
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tunepool.protocol.types import ALLOCATORS_ALIGNMENT, MemoryKind
from tunepool.repros.function_text import CannotWrite
from tunepool.repros.source import Source
from tunepool.runtime.payload.arguments import leaves_of
from tunepool.runtime.payload.tensors import Span, device_type_of, is_plain_tensor, locate, merge_spans, storage_span

_HOST_ALIGNMENT = 64  # torch aligns host memory to this many bytes
_DEVICES = {MemoryKind.GPU: "cuda", MemoryKind.HOST: "cpu", MemoryKind.PINNED: "pinned"}


class Arguments:
    """Arguments names the tensors and storages of some launches, each after the first argument that has it."""

    def __init__(self, source: Source, launches: Iterable[Mapping[str, Any]]) -> None:
        self._source = source
        tensors = [(name, leaf) for named in launches for name, leaf in leaves_of(named) if is_plain_tensor(leaf)]
        self._kept_alive = tensors
        self._spans = merge_spans([storage_span(tensor.untyped_storage()) for _, tensor in tensors])
        self._storages: dict[str, Span] = {}
        self._tensors: dict[tuple[object, ...], str] = {}
        self.arguments_of: dict[str, set[str]] = {}  # for each tensor, the arguments that are or hold it
        for argument, tensor in tensors:
            name = self._tensors.get(_identity_of(tensor)) or self._add(tensor, argument)
            self.arguments_of.setdefault(name, set()).add(argument)

    def _add(self, tensor: torch.Tensor, argument: str) -> str:
        """Name a new tensor after its argument, and its storage too if that is new. Return the name."""
        names = itertools.chain([argument], (f"{argument} ({number})" for number in itertools.count(2)))
        name = next(name for name in names if name not in self.arguments_of)
        self._tensors[_identity_of(tensor)] = name
        span = self._span_of(tensor)
        if span not in self._storages.values():
            self._storages[name] = span
        return name

    def expression(self, name: str, value: object) -> str:
        try:
            return self._source.expression(value, self._tensor)
        except CannotWrite as error:
            raise CannotWrite(f"the argument {name} cannot be written: {error}") from None

    def storages(self) -> dict[str, str]:
        """Return the expression that describes each storage, by its name."""
        written = {}
        for name, span in self._storages.items():
            alignment = ALLOCATORS_ALIGNMENT if span.kind_in_a_worker is MemoryKind.GPU else _HOST_ALIGNMENT
            misalignment = span.address % alignment
            extra = f", misalignment={misalignment}" if misalignment else ""
            written[name] = f"harness.Storage({span.size}, {_DEVICES[span.kind_in_a_worker]!a}{extra})"
        return written

    def values(self) -> dict[str, torch.Tensor]:
        """Return the bytes of each storage, without copying them."""
        return {name: _bytes_of(span) for name, span in self._storages.items()}

    def _span_of(self, tensor: torch.Tensor) -> Span:
        position = locate(storage_span(tensor.untyped_storage()), self._spans)
        assert position is not None
        return self._spans[position[0]]

    def _tensor(self, tensor: torch.Tensor) -> str:
        shape = tuple(tensor.shape)
        if not tensor.numel():  # its address is 0 wherever it is, and Triton passes that on
            return f"inputs.empty({tensor.dtype}, shape={shape}, device={device_type_of(tensor)!a})"
        if _identity_of(tensor) not in self._tensors:
            raise CannotWrite("it holds a tensor where a kernel cannot take one")
        name = self._tensors[_identity_of(tensor)]
        span = self._span_of(tensor)
        parts = [ascii(name), str(tensor.dtype), f"shape={shape}", f"strides={tensor.stride()}"]
        if name not in self._storages:
            parts.append(f"of={next(each for each in self._storages if self._storages[each] == span)!a}")
        if tensor.data_ptr() != span.address:
            parts.append(f"offset={tensor.data_ptr() - span.address}")
        return f"inputs.tensor({', '.join(parts)})"


def _identity_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _bytes_of(span: Span) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_ubyte * span.size).from_address(span.address), dtype=torch.uint8)
