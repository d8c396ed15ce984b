"""The outputs that a callable leaves on its arguments: gradients, and new tensors in their lists, dicts and objects."""

import operator
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from tunepool.runtime.output_names import numbered
from tunepool.runtime.payload.tensors import is_plain_tensor
from tunepool.worker.device.comparison import Expected, Output, Rules
from tunepool.worker.device.leaves import Leaves, is_plain_object
from tunepool.worker.device.workspace import Workspace

_LONGEST = 10_000  # items; a longer list or dict is data, and is not watched


class _Container:
    """A list, a dict or an object's attributes, beside what it held before a launch."""

    def __init__(self, name: str, items: Any, has_attributes: bool) -> None:
        self.name, self._items, self._has_attributes = name, items, has_attributes
        self._before = dict(_by_key(items))

    def name_of(self, key: Any) -> str:
        if not isinstance(self._items, dict) and key >= len(self._before):
            key -= len(self._items)  # what each launch appends has the same name that way
        return f"{self.name}.{key}" if self._has_attributes else f"{self.name}[{key!r}]"

    def new_items(self) -> Iterator[tuple[str, object]]:
        now, before = _by_key(self._items), self._before
        if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
            yield from ((self.name_of(key), item) for key, item in now.items() if item is not before.get(key))


def _by_key(items: Any) -> Mapping[Any, Any]:
    return items if isinstance(items, dict) else dict(enumerate(items))


class Attached:
    """Finds what a launch leaves on its arguments. Only gradients are reset, since other state has unknown parts."""

    def __init__(self, workspace: Workspace, arguments: Mapping[str, object], ignored: Collection[str]) -> None:
        self.names: set[str] = set()  # of those that any launch has left
        self._arguments, self._ignored = arguments, ignored
        self._gradients = {name: (tensor, _copy(tensor.grad)) for name, tensor in _named_leaves(workspace)}
        self._containers: list[_Container] = []
        self._outputs = set(self._gradients)
        self._caches: set[str] = set()
        self._states: set[str] = set()  # each launch leaves another value

    def prepare(self) -> None:
        """Call this before each launch, so that it neither adds to an earlier one's gradients nor gets its credit."""
        for tensor, at_first in self._gradients.values():
            if tensor.grad is not None or at_first is not None:
                tensor.grad = _copy(at_first)
        watched, seen = {each.name for each in self._containers}, set[int]()
        self._containers = [
            each for name, value in self._arguments.items() for each in _containers(value, name, seen, watched)
        ]

    def find(self) -> Leaves:
        leaves = Leaves(self._ignored)
        for name, (tensor, _) in self._gradients.items():
            if tensor.grad is not None:
                leaves.add(tensor.grad, name)
        for container in self._containers:
            for name, item in container.new_items():
                leaves.add(item, name, arrays_only=True)
        leaves.unreadable |= dict.fromkeys(self._states & leaves.found.keys(), "each launch leaves another value")
        for name in self._caches | self._states:
            leaves.found.pop(name, None)
        self.names |= leaves.found.keys()
        return leaves

    def unclassified(self, names: Collection[str]) -> set[str]:
        """Return those of the names that are not yet known to be outputs."""
        return set(names) - self._outputs

    def classify(self, first: Mapping[str, Expected], second: Mapping[str, Output], rules: Rules) -> None:
        """Tell outputs from caches and running state, by whether the same job's next launch leaves the same again."""
        for name, expected in first.items():
            if name not in second:
                self._caches.add(name)
            elif expected.agrees(second[name].values, rules.of(name)):
                self._outputs.add(name)
            else:
                self._states.add(name)


def _copy(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.detach().clone()


def _named_leaves(workspace: Workspace) -> Iterator[tuple[str, torch.Tensor]]:
    """Give the inputs that autograd can leave a gradient on, each with that gradient's name."""
    addresses = {workspace.copies[v.region].working.data_ptr() + v.offset: v.argument for v in workspace.views[::-1]}
    counts: Counter[str] = Counter()
    for tensor in {id(each): each for each in workspace.tensors}.values():
        if is_plain_tensor(tensor) and tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex()):
            name = addresses.get(tensor.data_ptr(), "an input") + ".grad"
            counts[name] += 1
            yield numbered(name, counts[name]), tensor


def _containers(value: Any, name: str, seen: set[int], watched: set[str]) -> Iterator[_Container]:
    """Give the containers in a value. One that is `watched` already stays so, however long the launches make it."""
    has_attributes = not isinstance(value, list | tuple | dict)
    items = getattr(value, "__dict__", None) if has_attributes and is_plain_object(value) else value
    if not isinstance(items, list | tuple | dict) or id(items) in seen:
        return
    if len(items) > _LONGEST and name not in watched:
        return
    seen.add(id(items))
    container = _Container(name, list(items) if isinstance(items, tuple) else items, has_attributes)
    if not isinstance(items, tuple):
        yield container
    for key, item in _by_key(items).items():
        yield from _containers(item, container.name_of(key), seen, watched)
