"""The outputs that a callable leaves on its arguments: gradients, and new tensors in their lists, dicts and objects."""

import operator
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from tunepool.protocol.output_names import numbered
from tunepool.protocol.payload.views import is_plain_tensor
from tunepool.worker.device.leaves import Leaves, is_plain_object
from tunepool.worker.device.workspace import Workspace

_LONGEST = 10_000  # items; a longer list or dict is data, and is not watched


class _Container:
    """A list, a dict or an object's attributes, beside what it held at first."""

    def __init__(self, name: str, items: Any, has_attributes: bool) -> None:
        self._name, self._items, self._has_attributes = name, items, has_attributes
        self._at_first = items.copy()

    def name_of(self, key: object) -> str:
        return f"{self._name}.{key}" if self._has_attributes else f"{self._name}[{key!r}]"

    def new_items(self) -> Iterator[tuple[str, object]]:
        now, at_first = _by_key(self._items), _by_key(self._at_first)
        if len(now) != len(at_first) or not all(map(operator.is_, now.values(), at_first.values())):
            yield from ((self.name_of(key), item) for key, item in now.items() if item is not at_first.get(key))

    def restore(self) -> None:
        self._items.clear()
        if isinstance(self._items, list):
            self._items.extend(self._at_first)
        else:
            self._items.update(self._at_first)


def _by_key(items: Any) -> Mapping[Any, Any]:
    return items if isinstance(items, dict) else dict(enumerate(items))


class Attached:
    def __init__(self, workspace: Workspace, arguments: Mapping[str, object], ignored: Collection[str]) -> None:
        self.names: set[str] = set()  # of those that any launch has left
        self._ignored = ignored
        self._gradients = {name: (tensor, _copy(tensor.grad)) for name, tensor in _named_leaves(workspace)}
        seen: set[int] = set()
        self._containers = [each for name, value in arguments.items() for each in _containers(value, name, seen)]
        self._changed: set[_Container] = set()

    def remove(self) -> None:
        """Take away what earlier launches have left, so that the next one neither adds to it nor gets its credit."""
        for tensor, at_first in self._gradients.values():
            if tensor.grad is not None or at_first is not None:
                tensor.grad = _copy(at_first)
        for container in self._changed:
            container.restore()

    def find(self) -> Leaves:
        leaves = Leaves(self._ignored)
        for name, (tensor, _) in self._gradients.items():
            if tensor.grad is not None:
                leaves.add(tensor.grad, name)
        for container in self._containers:
            known = len(leaves.found)
            for name, item in container.new_items():
                leaves.add(item, name, arrays_only=True)
            if len(leaves.found) > known:
                self._changed.add(container)
        self.names |= leaves.found.keys()
        return leaves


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


def _containers(value: Any, name: str, seen: set[int]) -> Iterator[_Container]:
    has_attributes = not isinstance(value, list | tuple | dict)
    items = getattr(value, "__dict__", None) if has_attributes and is_plain_object(value) else value
    if not isinstance(items, list | tuple | dict) or len(items) > _LONGEST or id(items) in seen:
        return
    seen.add(id(items))
    container = _Container(name, list(items) if isinstance(items, tuple) else items, has_attributes)
    if not isinstance(items, tuple):
        yield container
    for key, item in _by_key(items).items():
        yield from _containers(item, container.name_of(key), seen)
