"""Finding a launch's outputs: what it returned, and the arguments that it changed."""

import dataclasses
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy
import torch

from tunepool.protocol.payload.check import RETURN
from tunepool.protocol.payload.memory import elements_of, is_all_zeros, is_plain_array
from tunepool.protocol.payload.views import Layout, View, is_plain_tensor
from tunepool.worker.device.comparison import Output, bits, identical
from tunepool.worker.device.workspace import Copy, Workspace

RETURNED = "the return value"
_MOST_LEAVES = 256
_MOST_UNFOLDED_BYTES = 64 << 20  # of a sparse or expanded tensor


class Unreadable(Exception):
    """A return value that cannot be compared. That is no fault of the config's."""


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Have torch fill what it allocates with NaNs, lest recycled memory hold an earlier config's answer."""
    # The public setter imports the compiler stack, which takes seconds.
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=before[1] or not before[0])
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


@dataclass(frozen=True)
class _Storage:
    copy: Copy
    compared: dict[str, Output]
    views: list[View]
    surroundings: str | None  # a name for what no view covers, which a kernel can reach all the same


class Outputs:
    def __init__(self, workspace: Workspace, ignored: set[str]) -> None:
        self._ignored = ignored
        self._storages: list[_Storage] = []
        self._names: Counter[str] = Counter()
        for region, copy in enumerate(workspace.copies):
            self._add(copy, [view for view in workspace.views if view.region == region])
        self._float_zeros = {
            name: is_all_zeros(output.before)
            for storage in self._storages
            for name, output in storage.compared.items()
            if output.values.is_floating_point() or output.values.is_complex()
        }

    def _add(self, copy: Copy, views: list[View]) -> None:
        seen = {(view.offset, view.layout) for view in views if view.argument in self._ignored}
        compared = {}
        for view in views:
            if (view.offset, view.layout) not in seen:
                seen.add((view.offset, view.layout))
                compared[self._unique(view.argument)] = _output(copy, view.offset, view.layout)
        covered = any(view.layout.size == len(copy.working) and view.layout.is_dense for view in views)
        surroundings = None if covered or not compared else f"the storage around {next(iter(compared))}"
        self._storages.append(_Storage(copy, compared, views, surroundings))

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"tensor {self._names[name]} of {name}"

    def changed(self) -> dict[str, Output]:
        """They are views of the workspace, which hold until it is restored."""
        found: dict[str, Output] = {}
        for storage in self._storages:
            if storage.copy.changed:
                found |= storage.compared
                if storage.surroundings is not None:
                    found[storage.surroundings] = _surroundings(storage)
        return {
            name: each for name, each in found.items() if each.before is None or not identical(each.values, each.before)
        }

    def others_are_zeros(self, changed: Mapping[str, Output]) -> bool:
        """Whether there are float arguments besides these, and all of them hold nothing but zeros."""
        others = [zeros for name, zeros in self._float_zeros.items() if name not in changed]
        return bool(others) and all(others)

    def returned(self, value: object) -> dict[str, Output]:
        try:
            leaves = [] if RETURN in self._ignored else list(islice(_leaves(value, RETURNED), _MOST_LEAVES + 1))
        except (RecursionError, AttributeError, TypeError, ValueError, NotImplementedError) as error:
            raise Unreadable(f"{type(error).__name__}: {error}") from error
        if len(leaves) > _MOST_LEAVES:
            raise Unreadable(f"it has more than {_MOST_LEAVES} parts")
        return {name: self._with_its_past(leaf) for name, leaf in leaves}

    def _with_its_past(self, values: torch.Tensor) -> Output:
        """An argument that is handed back was there before the launch, too."""
        if is_plain_tensor(values):
            span, layout = elements_of(values)
            for storage in self._storages:
                working = storage.copy.working
                offset = span.address - working.data_ptr()
                if working.device == values.device and 0 <= offset <= len(working) - span.size:
                    return Output(values, layout.over(storage.copy.pristine, offset).expand(values.shape))
        return Output(values, None)


def _output(copy: Copy, offset: int, layout: Layout) -> Output:
    return Output(layout.over(copy.working, offset), layout.over(copy.pristine, offset))


def _surroundings(storage: _Storage) -> Output:
    """The whole storage, in the dtype of its first view, with every view zeroed."""
    copy = Copy(storage.copy.working.clone(), storage.copy.pristine.clone())
    for view in storage.views:
        for memory in (copy.working, copy.pristine):
            bits(view.layout.over(memory, view.offset)).zero_()
    dtype = storage.views[0].layout.dtype
    if len(copy.working) % dtype.itemsize or storage.views[0].offset % dtype.itemsize:
        dtype = torch.uint8
    return _output(copy, 0, Layout(dtype, (len(copy.working) // dtype.itemsize,), (1,)))


def _leaves(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The data in a return value. Other objects, such as a launch's compiled kernel, are no output."""
    if isinstance(value, torch.Tensor):
        if not (value.is_meta or value.is_nested):
            held = value.untyped_storage().nbytes() if is_plain_tensor(value) else 0
            folded = value.layout is not torch.strided or held > 0
            if folded and value.numel() * value.itemsize > max(held, _MOST_UNFOLDED_BYTES):
                raise Unreadable(f"{name} is too large to make dense")
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            yield name, dense.resolve_conj().resolve_neg()
    elif isinstance(value, str | bytes):
        yield from _leaves(numpy.frombuffer(ascii(value).encode(), numpy.uint8), name)
    elif (array := _as_array(value)) is not None:
        yield name, _as_tensor(array)
    elif isinstance(value, numbers.Number):
        yield from _leaves(hex(value) if isinstance(value, int) else str(value), name)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _leaves(getattr(value, field.name), f"{name}.{field.name}")


def _as_array(value: Any) -> Any:
    """An array, a number or a list of numbers of one type, if torch has a dtype for it."""
    if isinstance(value, list) and len(set(map(type, value))) == 1 and isinstance(value[0], numbers.Number):
        value = numpy.array(value)
    if not isinstance(value, numpy.ndarray | numpy.generic | numbers.Number):
        return None
    array = numpy.asarray(value)
    return array if is_plain_array(array) and isinstance(getattr(torch, array.dtype.name, None), torch.dtype) else None


def _as_tensor(array: Any) -> torch.Tensor:
    shareable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    if not shareable or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
