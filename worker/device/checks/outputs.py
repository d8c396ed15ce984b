"""This module finds a launch's outputs: what it has returned, and the arguments that it has changed."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from tunepool.runtime.output_names import RETURNED, numbered, surroundings_of
from tunepool.runtime.payload.tensors import Layout, View, elements_of, is_plain_tensor
from tunepool.worker.device.checks.comparison import Output, bits, identical, is_all, is_float
from tunepool.worker.device.checks.leaves import TensorCollector
from tunepool.worker.device.copies import BlockCopy, WholeCopy
from tunepool.worker.device.workspace import Workspace

_SMALL_SHARE = 1 / 32  # the views that count as small together fill at most this much of their region


class _RegionOutputs:
    """The outputs in one region are each view that is not ignored, and the rest, which a kernel can reach too."""

    def __init__(self, workspace: Workspace, region: int, compared: dict[str, View], needs_shapes: bool) -> None:
        self._workspace = workspace
        self._region = region
        self.compared = compared
        self._views = workspace.views_of(region)
        self._surroundings = surroundings_of(next(iter(compared), ""))
        size = len(self.copy.working)
        self._has_surroundings = not any(view.layout.size == size and view.layout.is_dense for view in self._views)
        self._befores: dict[View, torch.Tensor] = {}
        self._cached: dict[str, Output] = {}
        self._small, self._large = _split_by_size(self._views, size)
        if isinstance(self.copy, BlockCopy) and self._large:
            # The written blocks can stand for large views only if those are all to be compared alike, cell by cell.
            kinds = {(view.layout.dtype, view.offset % view.layout.dtype.itemsize) for view in self._large}
            are_compared = [self._is_compared(view) for view in self._large]
            is_aligned = all(misalignment == 0 for _, misalignment in kinds)
            is_simple = len(kinds) == 1 and is_aligned and all(are_compared) and not needs_shapes
            self.copy.must_be_whole = any(are_compared) and not is_simple

    @property
    def copy(self) -> WholeCopy | BlockCopy:
        return self._workspace.copies[self._region]

    def all(self) -> dict[str, Output]:
        if not self.compared:
            return {}
        return self._in_blocks(self.copy) if isinstance(self.copy, BlockCopy) else self._in_whole(self.copy)

    def _is_compared(self, view: View) -> bool:
        return any((each.offset, each.layout) == (view.offset, view.layout) for each in self.compared.values())

    def _before(self, view: View) -> torch.Tensor:
        if view not in self._befores:
            self._befores[view] = self.copy.before(view.layout, view.offset)
        return self._befores[view]

    def values(self, name: str) -> torch.Tensor:
        view = self.compared[name]
        return view.layout.over(self.copy.working, view.offset)

    def _output(self, name: str) -> Output:
        if name not in self._cached:
            self._cached[name] = Output(self.values(name), self._before(self.compared[name]))
        return self._cached[name]

    def _in_whole(self, copy: WholeCopy) -> dict[str, Output]:
        found = {name: self._output(name) for name in self.compared}
        if self._has_surroundings:
            found[self._surroundings] = Output(self._without_views(copy.working), self._without_views(copy.pristine))
        return found

    def _without_views(self, memory: torch.Tensor) -> torch.Tensor:
        """Return a copy of the region's bytes in which all views are zeroed, which leaves their surroundings."""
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
            return found | {self._surroundings: Output(values, before(), latest_before=before)}
        address = copy.working.data_ptr() + self.compared[large[0]].offset
        return found | {large[0]: Output(values, before(), latest_before=before, large_view_at=address)}

    def is_compared_by_blocks(self, layout: Layout, offset: int) -> bool:
        """Return whether these cells are a large argument, for which the written blocks stand."""
        views = (view for view in self._large if (view.layout, view.offset) == (layout, offset))
        return isinstance(self.copy, BlockCopy) and any(map(self._is_compared, views))

    def _dtype_around(self, view: View) -> torch.dtype:
        """Return the dtype in which a view's surroundings are compared: its own if that fits, or else bytes."""
        dtype = view.layout.dtype
        return torch.uint8 if len(self.copy.working) % dtype.itemsize or view.offset % dtype.itemsize else dtype


def _split_by_size(views: list[View], region_bytes: int) -> tuple[list[View], list[View]]:
    """Return the views of which several copies are still little beside their region, and the others."""
    ascending = sorted(views, key=lambda view: view.layout.cell_bytes)
    totals = itertools.accumulate(view.layout.cell_bytes for view in ascending)
    count = sum(total <= region_bytes * _SMALL_SHARE for total in totals)
    return ascending[:count], ascending[count:]


class OutputFinder:
    """An OutputFinder names the outputs in a workspace, and finds those that a launch has produced."""

    def __init__(self, workspace: Workspace, ignored: set[str], needs_shapes: bool = False) -> None:
        """Name the workspace's views. With `needs_shapes`, each is compared in its own shape, however large."""
        self._ignored = ignored
        self._names: Counter[str] = Counter()
        self._regions = [
            _RegionOutputs(workspace, region, self._compared(workspace, region), needs_shapes)
            for region in range(len(workspace.copies))
        ]
        self._float_zeros = {
            name: not outputs.copy.working[view.offset : view.offset + view.layout.size].any()
            for outputs in self._regions
            for name, view in outputs.compared.items()
            if view.layout.dtype.is_floating_point or view.layout.dtype.is_complex
        }

    def _compared(self, workspace: Workspace, region: int) -> dict[str, View]:
        """Return the distinct views of a region that are not ignored, each under a name of its own."""
        views = workspace.views_of(region)
        seen = {(view.offset, view.layout) for view in views if view.argument in self._ignored}
        compared = {}
        for view in views:
            if (view.offset, view.layout) not in seen:
                seen.add((view.offset, view.layout))
                compared[self._unique(view.argument)] = view
        return compared

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return numbered(name, self._names[name])

    def changed(self) -> dict[str, Output]:
        """Return the arguments that differ from before the launch. They hold until the workspace is restored."""
        found: dict[str, Output] = {}
        for outputs in self._regions:
            if outputs.copy.changed:
                found |= outputs.all()
        return {
            name: each for name, each in found.items() if each.before is None or not identical(each.values, each.before)
        }

    def others_are_zeros(self, changed: Mapping[str, Output]) -> bool:
        """Return whether there are float arguments besides these, and all of them hold nothing but zeros."""
        others = [zeros for name, zeros in self._float_zeros.items() if name not in changed]
        return bool(others) and all(others)

    def others_are_finite(self, changed: Mapping[str, Output]) -> bool:
        """Return whether the other float arguments are finite. If there are none, test what these held before."""
        others = [outputs.values(name) for outputs in self._regions for name in outputs.compared.keys() - changed]
        inputs = [each for each in others if is_float(each.dtype)]
        inputs = inputs or [each.before for each in changed.values() if each.before is not None]
        return all(is_all(torch.isfinite, each) for each in inputs)

    def arguments(self) -> Iterator[tuple[str, WholeCopy, View]]:
        """Yield each argument that is not ignored or in a large storage, with its name and the copy that holds it."""
        for outputs in self._regions:
            copy = outputs.copy
            if isinstance(copy, WholeCopy):
                yield from ((name, copy, view) for name, view in outputs.compared.items())

    def argument_named(self, name: str) -> tuple[WholeCopy | BlockCopy, torch.Tensor] | None:
        """Return the copy that holds an argument, and the argument. It is None for any other output."""
        return next(((each.copy, each.values(name)) for each in self._regions if name in each.compared), None)

    def returned(self, value: object, unreadable: dict[str, str] | None = None) -> dict[str, Output]:
        """Return the parts of a return value, and add to `unreadable` those that cannot be compared."""
        if value is None:
            return {}
        collector = TensorCollector(self._ignored)
        collector.add(value, RETURNED)
        if unreadable is not None:
            unreadable |= collector.unreadable
        return {name: self._with_previous_values(leaf) for name, leaf in collector.found.items()}

    def _with_previous_values(self, values: torch.Tensor) -> Output:
        """Return a returned tensor as an Output. If it is part of an argument, add what that held before."""
        if is_plain_tensor(values):
            span, layout = elements_of(values)
            for outputs in self._regions:
                working = outputs.copy.working
                offset = span.address - working.data_ptr()
                if working.device == values.device and 0 <= offset <= len(working) - span.size:
                    if outputs.is_compared_by_blocks(layout, offset):
                        return Output(values, None, large_view_at=span.address)
                    return Output(values, outputs.copy.before(layout, offset).expand(values.shape))
        return Output(values, None)
