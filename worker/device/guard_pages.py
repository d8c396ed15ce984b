"""A job is launched with one argument's storages at a time against guard pages, so that an access out of bounds faults.

A GPU's fault has no address, so only the choice of the launch can name the argument. The tensors that a callable
allocates count as one more argument.
"""

import enum
import functools
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tunepool.protocol.types import GuardPages, MemoryKind
from tunepool.runtime.backends.base import UNMAPPED_BYTES, Backend, PageAllocator
from tunepool.runtime.payload.arguments import leaves, map_leaves
from tunepool.runtime.payload.tensors import (
    array_span,
    as_bytes,
    has_own_storage,
    is_plain_array,
    is_plain_tensor,
    over_storage,
)
from tunepool.worker.device.workspace import LARGE_BYTES, Workspace

_MOST_STORAGES = 256  # in one launch, since on a GPU each takes a page of 2 MiB
_LONGEST_NAMES = 400
# The storage of a single tensor has two users: that tensor, and the Python object through which it is asked.
_ONLY_USERS = 2
_RESIZES = torch.ops.aten.resize_.default, torch.ops.aten.resize_as_.default
_FROM_A_LIST = torch.ops.aten.lift_fresh.default  # `torch.tensor` passes its result through this


class Side(enum.Enum):
    """A Side is the end of a storage that touches a guard page. Its value is how messages say so."""

    END = "past the end"
    START = "before the start"


def copy_to_edge(
    original: torch.Tensor, allocator: PageAllocator, side: Side, plan: GuardPages, ends_only: bool = False
) -> torch.UntypedStorage:
    """Return a copy of some bytes that lies as near to a guard page as its alignment allows."""
    size = len(original)
    misalignment = original.data_ptr() % plan.alignment
    pages = allocator.allocate(misalignment + size, guards_are_mapped=bool(plan.control), ends_only=ends_only)
    start = misalignment
    if side is Side.END:
        start += (len(pages) - misalignment - size) // plan.alignment * plan.alignment
    copy = pages[start : start + size]
    parts = [slice(UNMAPPED_BYTES), slice(-UNMAPPED_BYTES, None)] if ends_only else [slice(None)]
    for part in parts:
        copy[part].copy_(original[part])
    storage: torch.UntypedStorage = pages.untyped_storage()[start : start + size]
    return storage


@dataclass(frozen=True)
class Edge:
    """An Edge is one side of the storages of an argument, or of the tensors that a callable allocates."""

    name: str  # the same in every worker; it completes "out of bounds, ..."
    guarded: Callable[[GuardPages], AbstractContextManager[object]]  # a launch within this has guard pages there
    has_zeros: bool = False  # zeros stand in for the middle of a large storage


@dataclass(frozen=True)
class _Move:
    """A _Move pairs a working copy with the storage that stands in for it during one launch."""

    original: torch.Tensor
    storage: torch.UntypedStorage

    def counterpart(self, address: int, size: int) -> torch.UntypedStorage | None:
        """Return what stands in for these bytes, if they are part of the working copy."""
        start = address - self.original.data_ptr()
        return self.storage[start : start + size] if 0 <= start <= len(self.original) - size else None


class Edges:
    """Edges lists the edges of one job, each with the means to move its storages against guard pages."""

    def __init__(
        self, backend: Backend, workspace: Workspace, tensors: Sequence[torch.Tensor], args: list[Any]
    ) -> None:
        """Prepare the edges of a job that may use `tensors`, and that takes its arguments from the list `args`."""
        self._backend = backend
        self._workspace = workspace
        self._args = args
        self._tensors = list({id(each): each for each in tensors if is_plain_tensor(each)}.values())

    def to_try(self, plan: GuardPages, is_callable: bool) -> list[Edge]:
        """Return the edges that the plan asks for, in the order of their names."""
        edges = []
        regions_by_argument = self._regions_by_argument()
        for side in Side:
            for names, regions in regions_by_argument.items():
                name = f"{side.value} of the storage of {names}"
                has_zeros = name not in plan.whole and any(map(self._is_large, regions))
                edges.append(Edge(name, functools.partial(self._moved, regions, side, has_zeros), has_zeros))
            if is_callable:
                allocations = functools.partial(GuardedAllocations, self._backend, side)
                edges.append(Edge(f"{side.value} of a tensor that it allocates", allocations))
        if plan.control:
            return [edge for edge in edges if edge.name == plan.control]
        return sorted((edge for edge in edges if edge.name not in plan.skipped), key=lambda edge: edge.name)

    def can_move_at_once(self) -> bool:
        """Return whether all the storages are few and small enough to be against guard pages in one launch."""
        regions = range(len(self._workspace.copies))
        return len(regions) <= _MOST_STORAGES and not any(map(self._is_large, regions))

    def all_at_once(self, side: Side, plan: GuardPages) -> AbstractContextManager[Callable[[], None]]:
        """Put every storage against a guard page within a block, which is given a function that restores them."""
        return self._moved(list(range(len(self._workspace.copies))), side, False, plan)

    def _regions_by_argument(self) -> dict[str, list[int]]:
        """Return the regions that can be moved, by the names of the arguments that view them."""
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
        return {names: each[:_MOST_STORAGES] for names, each in regions.items()}

    def _is_large(self, region: int) -> bool:
        return len(self._workspace.copies[region].working) >= LARGE_BYTES

    @contextmanager
    def _moved(self, regions: list[int], side: Side, has_zeros: bool, plan: GuardPages) -> Iterator[Callable[[], None]]:
        """Point the job's tensors and arrays at guarded copies of these regions, within the block."""
        moves = []
        written: list[tuple[torch.Tensor, torch.Tensor]] = []  # the guarded copies that launches write to

        def restore() -> None:
            for guarded, working in written:
                guarded.copy_(working)

        for region in regions:
            working = self._workspace.copies[region].working
            allocator = self._backend.page_allocator(self._workspace.memory_kinds[region])
            if allocator is not None:
                ends_only = has_zeros and self._is_large(region)
                storage = copy_to_edge(working, allocator, side, plan, ends_only)
                moves.append(_Move(working, storage))
                if self._workspace.copies[region].changed:
                    written.append((as_bytes(storage), working))
        with ExitStack() as stack:
            for tensor in self._tensors:
                storage = tensor.untyped_storage()
                moved = _counterpart(moves, storage.data_ptr(), storage.nbytes())
                if moved is not None:
                    stack.enter_context(_over_other_storage(tensor, moved))
            original_args = list(self._args)
            self._args[:] = [_with_moved_arrays(argument, moves) for argument in original_args]
            try:
                yield restore
            finally:
                self._args[:] = original_args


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
        storage = _counterpart(moves, span.address, span.size)
        if storage is None:
            return value
        offset = value.ctypes.data - span.address
        return numpy.ndarray(value.shape, value.dtype, as_bytes(storage).numpy(), offset, value.strides)

    has_moved_arrays = any(moved(leaf) is not leaf for leaf in leaves(argument))
    return map_leaves(moved, argument) if has_moved_arrays else argument


class GuardedAllocations(TorchDispatchMode):
    """This dispatch mode puts the storage of each new tensor that an operator returns against a guard page."""

    supports_higher_order_operators = True

    def __init__(self, backend: Backend, side: Side, plan: GuardPages) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend = backend
        self._side = side
        self._plan = plan
        self._moves_left = _MOST_STORAGES
        self._own: set[int] = set()  # torch's handles of the storages that it has moved, and of new empty ones

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep compiled functions compiled. torch would otherwise run them eagerly from then on."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Decline torch's wrapper, which imports the compiler stack and takes seconds."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handle: Callable[..., Any] = self._call
        if "torch._dynamo" in sys.modules:
            handle = torch.compiler.disable(handle)
        return handle(operator, args, kwargs or {})

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = [each for each in leaves([args, list(kwargs.values())]) if isinstance(each, torch.Tensor)]
        kept = [each for each in inputs if not self._gets_new_memory(operator, each)]
        if operator in _RESIZES and self._is_own(args[0]):
            _move_back(args[0])
        if _is_custom(operator) and inputs and all(map(has_own_storage, inputs)):
            # torch suspends a mode while it handles a call, and the operator's own body is where it allocates.
            key = torch.DispatchKey.CUDA if any(each.is_cuda for each in inputs) else torch.DispatchKey.CPU
            with self:
                result = operator.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        for output in leaves(result):
            if any(output is each for each in kept):
                continue
            if _is_new(output):
                self._move(output)
            elif _has_no_memory(output):
                self._own.add(output.untyped_storage()._cdata)
        return result

    def _is_own(self, tensor: torch.Tensor) -> bool:
        """Return whether this launch has made the tensor's storage, and no other tensor views it."""
        return has_own_storage(tensor) and tensor.untyped_storage()._cdata in self._own and _is_alone(tensor)

    def _gets_new_memory(self, operator: object, argument: torch.Tensor) -> bool:
        """Return whether the argument counts as an allocation if the operator returns it."""
        may_grow = operator in _RESIZES or _has_no_memory(argument)  # the latter as an `out=`
        return operator is _FROM_A_LIST or (may_grow and self._is_own(argument))

    def _move(self, tensor: torch.Tensor) -> None:
        """Move a new tensor's storage against a guard page, if that is possible."""
        if not self._moves_left or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        allocator = self._backend.page_allocator(_memory_kind(tensor))
        if allocator is not None:
            storage = copy_to_edge(as_bytes(tensor.untyped_storage()), allocator, self._side, self._plan)
            tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            self._own.add(storage._cdata)
            self._moves_left -= 1


def _memory_kind(tensor: torch.Tensor) -> MemoryKind:
    if tensor.is_cuda:
        return MemoryKind.GPU
    return MemoryKind.PINNED if tensor.is_pinned() else MemoryKind.HOST


def _is_custom(operator: object) -> bool:
    """Return whether the operator is a library's own, and not one of torch's."""
    return isinstance(operator, torch._ops.OpOverload) and operator.namespace not in ("aten", "prim", "prims")


def _is_new(value: Any) -> bool:
    """Return whether the value is a tensor with a storage from torch's allocator that no other tensor views."""
    return is_plain_tensor(value) and bool(value.untyped_storage().resizable()) and _is_alone(value)


def _is_alone(tensor: torch.Tensor) -> bool:
    """Return whether no other tensor views this tensor's storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= _ONLY_USERS


def _has_no_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and has_own_storage(value) and not value.untyped_storage().nbytes()


def _move_back(tensor: torch.Tensor) -> None:
    """Give the tensor a storage from torch's allocator again, since only those can be resized."""
    storage = as_bytes(tensor.untyped_storage()).clone().untyped_storage()
    tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
