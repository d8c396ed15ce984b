"""Finding a launch's outputs: what it returned, and the arguments that it changed."""

import dataclasses
import functools
import itertools
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from tunepool.protocol.payload.check import RETURN
from tunepool.protocol.payload.contents import elements_of
from tunepool.protocol.payload.memory import is_plain_array
from tunepool.protocol.payload.views import Layout, View, is_plain_tensor
from tunepool.worker.device.comparison import Output, bits, identical
from tunepool.worker.device.copies import BlockCopy, WholeCopy
from tunepool.worker.device.workspace import Workspace

RETURNED = "the return value"
_MOST_LEAVES = 256
_SMALL_SHARE = 1 / 32
_MOST_UNFOLDED_BYTES = 64 << 20  # of a sparse or expanded tensor


class Unreadable(Exception):
    """A return value that cannot be compared. That is no fault of the config's."""


class _Storage:
    """The outputs in one region: each view that is not ignored, and the rest, which a kernel can reach all the same."""

    def __init__(self, workspace: Workspace, region: int, compared: dict[str, View], needs_shapes: bool) -> None:
        self._workspace, self._region, self.compared = workspace, region, compared
        self._views = [view for view in workspace.views if view.region == region]
        self._surroundings = f"the storage around {next(iter(compared), '')}"
        self._befores: dict[View, torch.Tensor] = {}
        self._cached: dict[str, Output] = {}
        self._small, self._large = _split_by_size(self._views, len(self.copy.working))
        if isinstance(self.copy, BlockCopy) and self._large:
            # The written blocks can stand for large views only if those are all to be compared alike, cell by cell.
            kinds = {(view.layout.dtype, view.offset % view.layout.dtype.itemsize) for view in self._large}
            are_compared = {self._is_compared(view) for view in self._large}
            is_aligned = all(misalignment == 0 for _, misalignment in kinds)
            is_simple = len(kinds) == 1 and is_aligned and False not in are_compared and not needs_shapes
            self.copy.must_be_whole = True in are_compared and not is_simple

    @property
    def copy(self) -> WholeCopy | BlockCopy:
        return self._workspace.copies[self._region]

    def outputs(self) -> dict[str, Output]:
        if not self.compared:
            return {}
        return self._in_blocks(self.copy) if isinstance(self.copy, BlockCopy) else self._in_whole(self.copy)

    def _is_compared(self, view: View) -> bool:
        return any((each.offset, each.layout) == (view.offset, view.layout) for each in self.compared.values())

    def _before(self, view: View) -> torch.Tensor:
        if view not in self._befores:
            self._befores[view] = self.copy.before(view.layout, view.offset)
        return self._befores[view]

    def _output(self, name: str) -> Output:
        if name not in self._cached:
            view = self.compared[name]
            self._cached[name] = Output(view.layout.over(self.copy.working, view.offset), self._before(view))
        return self._cached[name]

    def _in_whole(self, copy: WholeCopy) -> dict[str, Output]:
        found = {name: self._output(name) for name in self.compared}
        if not any(view.layout.size == len(copy.working) and view.layout.is_dense for view in self._views):
            found[self._surroundings] = Output(self._without_views(copy.working), self._without_views(copy.pristine))
        return found

    def _without_views(self, memory: torch.Tensor) -> torch.Tensor:
        memory = memory.clone()
        for view in self._views:
            bits(view.layout.over(memory, view.offset)).zero_()
        return memory.view(self._dtype_around(self._views[0]))

    def _in_blocks(self, copy: BlockCopy) -> dict[str, Output]:
        found = {name: self._output(name) for name, view in self.compared.items() if view in self._small}
        large = [name for name, view in self.compared.items() if view in self._large]
        if self._large and not large:  # an ignored view cannot be told from its surroundings
            return found
        dtype = self._large[0].layout.dtype if large else self._dtype_around(self._views[0])
        values = copy.written_blocks(dtype, hidden=[(view, self._before(view)) for view in self._small])
        before = functools.partial(copy.pristine_blocks, dtype)
        if not large:
            return found | {self._surroundings: Output(values, before(), before)}
        address = copy.working.data_ptr() + self.compared[large[0]].offset
        return found | {large[0]: Output(values, before(), before, address)}

    def is_judged_by_blocks(self, layout: Layout, offset: int) -> bool:
        """Return whether these cells are a large argument, for which the written blocks stand."""
        views = (view for view in self._large if (view.layout, view.offset) == (layout, offset))
        return isinstance(self.copy, BlockCopy) and any(map(self._is_compared, views))

    def _dtype_around(self, view: View) -> torch.dtype:
        dtype = view.layout.dtype
        return torch.uint8 if len(self.copy.working) % dtype.itemsize or view.offset % dtype.itemsize else dtype


def _split_by_size(views: list[View], region_bytes: int) -> tuple[list[View], list[View]]:
    """Return the views of which several copies are still little beside their region, and the others."""
    ascending = sorted(views, key=lambda view: view.layout.cell_bytes)
    totals = itertools.accumulate(view.layout.cell_bytes for view in ascending)
    count = sum(total <= region_bytes * _SMALL_SHARE for total in totals)
    return ascending[:count], ascending[count:]


class Outputs:
    def __init__(self, workspace: Workspace, ignored: set[str], needs_shapes: bool = False) -> None:
        """With `needs_shapes` each argument is compared in its own shape, however large it is."""
        self._ignored = ignored
        self._names: Counter[str] = Counter()
        self._storages = [
            _Storage(workspace, region, self._compared(workspace, region), needs_shapes)
            for region in range(len(workspace.copies))
        ]
        self._float_zeros = {
            name: not storage.copy.working[view.offset : view.offset + view.layout.size].any()
            for storage in self._storages
            for name, view in storage.compared.items()
            if view.layout.dtype.is_floating_point or view.layout.dtype.is_complex
        }

    def _compared(self, workspace: Workspace, region: int) -> dict[str, View]:
        views = [view for view in workspace.views if view.region == region]
        seen = {(view.offset, view.layout) for view in views if view.argument in self._ignored}
        compared = {}
        for view in views:
            if (view.offset, view.layout) not in seen:
                seen.add((view.offset, view.layout))
                compared[self._unique(view.argument)] = view
        return compared

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"tensor {self._names[name]} of {name}"

    def changed(self) -> dict[str, Output]:
        """Return the arguments that differ from before the launch. They hold until the workspace is restored."""
        found: dict[str, Output] = {}
        for storage in self._storages:
            if storage.copy.changed:
                found |= storage.outputs()
        return {
            name: each for name, each in found.items() if each.before is None or not identical(each.values, each.before)
        }

    def others_are_zeros(self, changed: Mapping[str, Output]) -> bool:
        """Whether there are float arguments besides these, and all of them hold nothing but zeros."""
        others = [zeros for name, zeros in self._float_zeros.items() if name not in changed]
        return bool(others) and all(others)

    def returned(self, value: object) -> dict[str, Output]:
        try:
            leaves = (
                [] if RETURN in self._ignored else list(itertools.islice(_leaves(value, RETURNED), _MOST_LEAVES + 1))
            )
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
                    if storage.is_judged_by_blocks(layout, offset):
                        return Output(values, None, large_view_at=span.address)
                    return Output(values, storage.copy.before(layout, offset).expand(values.shape))
        return Output(values, None)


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
