"""A callable may leave outputs on its arguments: gradients, and new tensors in their lists, dicts and objects."""

import enum
import operator
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from tunepool.runtime.output_names import numbered
from tunepool.runtime.payload.arguments import DICT, OBJECT, SEQUENCE, ContainerKind, kind_of
from tunepool.runtime.payload.tensors import is_plain_tensor
from tunepool.worker.device.checks.comparison import Expected, Output, Rules
from tunepool.worker.device.checks.leaves import TensorCollector, is_plain_object
from tunepool.worker.device.workspace import Workspace

_LONGEST = 10_000  # items; a longer list or dict is data, and is not watched


_PLAIN_OBJECT = replace(OBJECT, matches=lambda value: is_plain_object(value) and OBJECT.matches(value))
_CONTAINERS = (SEQUENCE, DICT, _PLAIN_OBJECT)


class _Role(enum.Enum):
    """A tensor that a launch leaves on its arguments has one of these roles. Only outputs are compared."""

    OUTPUT = enum.auto()  # each launch leaves the same value
    CACHE = enum.auto()  # only the first launch leaves it
    STATE = enum.auto()  # each launch leaves another value


class _WatchedContainer:
    """A _WatchedContainer compares a list, a dict or an object's attributes with what it held before a launch."""

    def __init__(self, name: str, items: Any, kind: ContainerKind) -> None:
        self.name = name
        self._items = items
        self._kind = kind
        self._before = dict(_by_key(items))

    def name_of(self, key: Any) -> str:
        if self._kind is SEQUENCE and key >= len(self._before):
            key -= len(self._items)  # what each launch appends has the same name that way
        return self._kind.path(self.name, key)

    def new_items(self) -> Iterator[tuple[str, object]]:
        now = _by_key(self._items)
        before = self._before
        if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
            yield from ((self.name_of(key), item) for key, item in now.items() if item is not before.get(key))


def _by_key(items: Any) -> Mapping[Any, Any]:
    return items if isinstance(items, dict) else dict(SEQUENCE.children(items))


class AttachedOutputs:
    """AttachedOutputs finds what a launch leaves on its arguments.

    It resets only gradients, since other state has unknown parts.
    """

    def __init__(self, workspace: Workspace, arguments: Mapping[str, object], ignored: Collection[str]) -> None:
        self.names: set[str] = set()  # all that any launch has left
        self._arguments = arguments
        self._ignored = ignored
        self._gradients = {name: (tensor, _copy(tensor.grad)) for name, tensor in _gradient_holders(workspace)}
        self._containers: list[_WatchedContainer] = []
        self._roles = dict.fromkeys(self._gradients, _Role.OUTPUT)

    def prepare(self) -> None:
        """Get ready for a launch, so that it neither adds to earlier gradients nor is credited with old outputs."""
        for tensor, original in self._gradients.values():
            if tensor.grad is not None or original is not None:
                tensor.grad = _copy(original)
        watched = {each.name for each in self._containers}
        seen = set[int]()
        self._containers = [
            each for name, value in self._arguments.items() for each in _containers(value, name, seen, watched)
        ]

    def find(self) -> TensorCollector:
        """Return what the launch since `prepare` has left, without caches and running state."""
        collector = TensorCollector(self._ignored)
        for name, (tensor, _) in self._gradients.items():
            if tensor.grad is not None:
                collector.add(tensor.grad, name)
        for container in self._containers:
            for name, item in container.new_items():
                collector.add(item, name, arrays_only=True)
        for name in list(collector.found):
            role = self._roles.get(name)
            if role is _Role.STATE:
                collector.unreadable[name] = "each launch leaves another value"
            if role in (_Role.CACHE, _Role.STATE):
                del collector.found[name]
        self.names |= collector.found.keys()
        return collector

    def unclassified(self, names: Collection[str]) -> set[str]:
        """Return those of the names that are not yet known to be outputs."""
        return {name for name in names if self._roles.get(name) is not _Role.OUTPUT}

    def classify(self, first: Mapping[str, Expected], second: Mapping[str, Output], rules: Rules) -> None:
        """Tell outputs from caches and running state, by whether the same job's next launch leaves the same again."""
        for name, expected in first.items():
            if name not in second:
                self._roles[name] = _Role.CACHE
            elif expected.agrees(second[name].values, rules.of(name)):
                self._roles[name] = _Role.OUTPUT
            else:
                self._roles[name] = _Role.STATE


def _copy(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.detach().clone()


def _gradient_holders(workspace: Workspace) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the inputs that autograd can leave a gradient on, each after that gradient's name."""
    addresses: dict[int, str] = {}
    for view in workspace.views:
        addresses.setdefault(workspace.copies[view.region].working.data_ptr() + view.offset, view.argument)
    counts: Counter[str] = Counter()
    for tensor in {id(each): each for each in workspace.tensors}.values():
        if is_plain_tensor(tensor) and tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex()):
            name = addresses.get(tensor.data_ptr(), "an input") + ".grad"
            counts[name] += 1
            yield numbered(name, counts[name]), tensor


def _containers(value: Any, name: str, seen: set[int], watched: set[str]) -> Iterator[_WatchedContainer]:
    """Yield the containers in a value. One that is `watched` already stays so, however long the launches make it."""
    kind = kind_of(value, _CONTAINERS)
    if kind is None:
        return
    items = vars(value) if kind is _PLAIN_OBJECT else value
    if id(items) in seen or (len(items) > _LONGEST and name not in watched):
        return
    seen.add(id(items))
    if not isinstance(items, tuple):
        yield _WatchedContainer(name, items, kind)
    for key, child in kind.children(value):
        yield from _containers(child, kind.path(name, key), seen, watched)
