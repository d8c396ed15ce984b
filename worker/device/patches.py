"""A config may monkey-patch a library's functions. This module keeps that from the other configs in its worker."""

import operator
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tunepool.runtime.payload.user_code import is_local, is_local_function

_DEEPEST = 3  # parts in a module's name; programs rarely call anything deeper
_ABSENT = object()


@dataclass(frozen=True)
class _Patch:
    """A _Patch is one attribute of a module, or of `torch.Tensor`, that a job has replaced."""

    owner: Any
    name: str
    original: object
    replacement: object

    @property
    def is_in_place(self) -> bool:
        return vars(self.owner).get(self.name, _ABSENT) is not self.original


class Patches:
    """Patches finds what a job's first launch has replaced, and from then on applies that to its own launches only."""

    def __init__(self) -> None:
        self._snapshots: dict[int, tuple[Any, dict[str, Any]]] = {}  # each module and its attributes, by its id
        self._module_count = 0
        self._by_job: dict[int, list[_Patch]] = {}
        self._confirmed: set[int] = set()

    def has_any(self, job: int) -> bool:
        return bool(self._by_job.get(job))

    @contextmanager
    def applied(self, job: int) -> Iterator[None]:
        """Apply the job's patches within the block. If this is its first launch, record those that it makes."""
        is_first = job not in self._by_job
        if is_first:
            self._watch_new_modules()
        for patch in self._by_job.get(job, ()):
            _set(patch.owner, patch.name, patch.replacement)
        try:
            yield
        finally:
            if is_first:
                self._by_job[job] = list(self._find_patches())
            for patch in self._by_job[job]:
                _set(patch.owner, patch.name, patch.original)

    def confirm(self, job: int, launch: Callable[[], None]) -> None:
        """Launch the job without its patches. Those that it does not make again are set-up, and stay for all jobs."""
        if job in self._confirmed or not self.has_any(job):
            return
        self._confirmed.add(job)
        patches = self._by_job[job]
        try:
            launch()
        finally:
            self._by_job[job] = [each for each in patches if each.is_in_place]
            for patch in patches:
                if patch.is_in_place:
                    _set(patch.owner, patch.name, patch.original)
                else:
                    _set(patch.owner, patch.name, patch.replacement)
                    self._snapshots[id(patch.owner)][1][patch.name] = patch.replacement

    def look_again(self, job: int) -> None:
        """Take the job's next launch for its first, since that one stopped early."""
        if not self.has_any(job):
            self._by_job.pop(job, None)

    def _watch_new_modules(self) -> None:
        """Take snapshots of the public modules, if any has been imported since the last ones."""
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        modules = [module for name, module in list(sys.modules.items()) if _is_public(name)]
        for owner in (torch.Tensor, *(each for each in modules if isinstance(each, types.ModuleType))):
            self._snapshots[id(owner)] = owner, dict(vars(owner))

    def _find_patches(self) -> Iterator[_Patch]:
        """Yield the functions that differ from the snapshots. Other changes are taken into the snapshots."""
        # A library may patch another as it is imported, and that is meant to last.
        has_imported = len(sys.modules) != self._module_count
        for owner, before in self._snapshots.values():
            now = vars(owner)
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for name, value in list(now.items()):
                original = before.get(name, _ABSENT)
                if value is original:
                    continue
                is_inherited = owner is torch.Tensor and hasattr(torch._C.TensorBase, name)
                is_users = isinstance(value, types.FunctionType) and is_local_function(value)
                is_lasting = has_imported or owner.__name__.startswith("triton")  # its interpreter patches itself
                if (callable(original) or is_inherited) and (is_users or not is_lasting):
                    yield _Patch(owner, name, original, value)
                else:
                    before[name] = value


def _is_public(module: str) -> bool:
    """Return whether a config is likely to patch it. Changes to the user's own modules are the program's logic."""
    parts = module.split(".")
    is_shallow = len(parts) <= _DEEPEST and not any(part.startswith("_") for part in parts)
    return is_shallow and parts[0] != "tunepool" and not is_local(module)


def _set(owner: Any, name: str, value: object) -> None:
    if value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)
