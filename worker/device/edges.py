"""Launching a job with one argument's storages at a time against guard pages, so that a stray access faults."""

import functools
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from tunepool.protocol.types import GuardPages, MemoryKind
from tunepool.runtime.payload.arguments import leaves, map_leaves
from tunepool.runtime.payload.tensors import array_span, as_bytes, is_plain_array, is_plain_tensor
from tunepool.worker.device.allocations import GuardedAllocations
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.pages import MOST_STORAGES, copy_to_edge, over_storage
from tunepool.worker.device.workspace import LARGE_BYTES, Workspace

_SIDES = {"past the end": True, "before the start": False}
_LONGEST_NAMES = 400


@dataclass(frozen=True)
class Edge:
    """One side of the storages of an argument, or of the tensors that a callable allocates."""

    name: str  # the same in every worker; it completes "out of bounds, ..."
    guarded: Callable[[GuardPages], AbstractContextManager[object]]  # a launch within this has guard pages there
    has_zeros: bool = False  # they stand in for the middle of a large storage


@dataclass(frozen=True)
class _Move:
    """A working copy, and the storage that stands in for it during one launch."""

    original: torch.Tensor
    storage: torch.UntypedStorage

    def counterpart(self, address: int, size: int) -> torch.UntypedStorage | None:
        """Return what stands in for these bytes, if they are part of the working copy."""
        start = address - self.original.data_ptr()
        return self.storage[start : start + size] if 0 <= start <= len(self.original) - size else None


class Edges:
    def __init__(
        self, backend: Backend, workspace: Workspace, tensors: Sequence[torch.Tensor], args: list[Any]
    ) -> None:
        """Prepare the edges of a job that may use `tensors`, and that takes its arguments from the list `args`."""
        self._backend, self._workspace, self._args = backend, workspace, args
        self._tensors = list({id(each): each for each in tensors if is_plain_tensor(each)}.values())

    def to_try(self, plan: GuardPages, is_callable: bool) -> list[Edge]:
        edges = []
        regions_by_argument = self._regions_by_argument()
        for side, at_end in _SIDES.items():
            for names, regions in regions_by_argument.items():
                name = f"{side} of the storage of {names}"
                has_zeros = name not in plan.whole and any(map(self._is_large, regions))
                edges.append(Edge(name, functools.partial(self._moved, regions, at_end, has_zeros), has_zeros))
            if is_callable:
                allocations = functools.partial(GuardedAllocations, self._backend, at_end)
                edges.append(Edge(f"{side} of a tensor that it allocates", allocations))
        if plan.control:
            return [edge for edge in edges if edge.name == plan.control]
        return sorted((edge for edge in edges if edge.name not in plan.skipped), key=lambda edge: edge.name)

    def _regions_by_argument(self) -> dict[str, list[int]]:
        arguments: defaultdict[int, dict[str, None]] = defaultdict(dict)
        integers = set()
        for view in self._workspace.views:
            arguments[view.region][view.argument] = None
            if view.layout.dtype in (torch.int32, torch.int64):
                integers.add(view.region)
        regions: defaultdict[str, list[int]] = defaultdict(list)
        for region, names in arguments.items():
            # The middle of a large storage is replaced by zeros, which would break a table of offsets.
            if region not in integers or not self._is_large(region):
                regions[textwrap.shorten(" and ".join(names), _LONGEST_NAMES)].append(region)
        return {names: each[:MOST_STORAGES] for names, each in regions.items()}

    def _is_large(self, region: int) -> bool:
        return len(self._workspace.copies[region].working) >= LARGE_BYTES

    @contextmanager
    def _moved(self, regions: list[int], at_end: bool, has_zeros: bool, plan: GuardPages) -> Iterator[None]:
        moves = []
        for region in regions:
            working = self._workspace.copies[region].working
            place: MemoryKind = self._workspace.places[region]
            if (pages := self._backend.pages(place)) is not None:
                ends_only = has_zeros and self._is_large(region)
                moves.append(_Move(working, copy_to_edge(working, pages, at_end, plan, ends_only)))
        with ExitStack() as stack:
            for tensor in self._tensors:
                storage = tensor.untyped_storage()
                if (moved := _counterpart(moves, storage.data_ptr(), storage.nbytes())) is not None:
                    stack.enter_context(_over_other_storage(tensor, moved))
            stack.callback(self._args.__setitem__, slice(None), list(self._args))
            self._args[:] = [_with_moved_arrays(argument, moves) for argument in self._args]
            yield


def _counterpart(moves: list[_Move], address: int, size: int) -> torch.UntypedStorage | None:
    found = (move.counterpart(address, size) for move in moves)
    return next((storage for storage in found if storage is not None), None)


@contextmanager
def _over_other_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> Iterator[None]:
    """Change the tensor itself for a while, since hooks, descriptors and modules hold it too."""

    @contextmanager
    def allowed_to_set_data() -> Iterator[None]:
        with torch._C.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()):
            yield

    with allowed_to_set_data():
        original = tensor.data
        tensor.data = over_storage(tensor, storage)
    try:
        yield
    finally:
        with allowed_to_set_data():
            tensor.data = original


def _with_moved_arrays(argument: Any, moves: list[_Move]) -> Any:
    """Return the argument with new arrays in place of those that are moved, since an array cannot change its memory."""

    def moved(value: Any) -> Any:
        if not is_plain_array(value):
            return value
        span = array_span(value)
        if (storage := _counterpart(moves, span.address, span.size)) is None:
            return value
        offset = value.ctypes.data - span.address
        return numpy.ndarray(value.shape, value.dtype, as_bytes(storage).numpy(), offset, value.strides)

    return map_leaves(moved, argument) if any(moved(leaf) is not leaf for leaf in leaves(argument)) else argument
