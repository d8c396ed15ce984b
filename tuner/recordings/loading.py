"""This module turns a saved launch back into a workload, whose inputs are in host memory."""

import pickle
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tunepool.options import Options
from tunepool.protocol import tags
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Blob, MemoryKind
from tunepool.recordings.folder import ALIGNMENT, Recording, SavedLaunch, SavedRegion
from tunepool.runtime.host import env
from tunepool.runtime.payload import user_code
from tunepool.runtime.payload.entries import UserTimer
from tunepool.runtime.payload.fingerprint import pin
from tunepool.runtime.payload.tensors import LayoutUnpickler, stand_for
from tunepool.runtime.torch_modes import TorchModes
from tunepool.runtime.triton.compile import StagesHook
from tunepool.runtime.triton.kernels import KernelSnapshot
from tunepool.runtime.triton.launch import Launch
from tunepool.strategies.space import Listed
from tunepool.workloads.kernel import DECORATOR, AutotunerKey
from tunepool.workloads.saved_call import SavedCall, SavedWorkload

_RESTORE_KERNEL = "protocol.triton.kernels:_put_together"
_LOAD_CODE = "protocol.payload.code:_load_code"

# Launches are loaded side by side, and Python raises if two threads begin to import one package by different modules.
import_lock = threading.Lock()


@dataclass(frozen=True)
class LoadedLaunch:
    """A loaded launch is a saved one in memory, with the options and buckets that its kernel had in the program."""

    kernel: Any
    call: SavedCall
    space: Listed
    options: Options
    buckets: Mapping[str, Callable[[Any], Any]]
    user_timer: UserTimer | None
    stages_hook: StagesHook | None
    modes: TorchModes

    def workload(self, options: Options, buckets: Mapping[str, Callable[[Any], Any]]) -> SavedWorkload:
        """Return the workload that the program's autotuner would make with these options and buckets."""
        key = self.call.key
        return SavedWorkload(
            fn=self.kernel,
            convention=self.call,
            key=key.as_tuple(buckets) + ((key.launch_hash,) if key.launch_hash else ()),
            origin=DECORATOR,
            check=options.check,
            timing=options.timing_with(self.user_timer),
            stages_hook=self.stages_hook,
            modes=self.modes,
        )


def load(recording: Recording, launch: SavedLaunch) -> LoadedLaunch:
    """Read a launch's inputs and unpickle its code, which may import packages and run anything."""
    data = bytearray(launch.pickle.size)
    recording.read_into(launch.pickle, data)
    user_code.recorded_modules.update(launch.own_modules)
    memory = _HostMemory(recording, launch.regions)
    with import_lock:
        saved = _Unpickler(Blob(bytes(data)), memory, launch).load()
    call = SavedCall(
        args=saved["args"],
        inputs=saved["inputs"],
        key=AutotunerKey(**saved["key"]),
        launches=[each if isinstance(each, str) else Launch(**each) for each in saved["launches"]],
    )
    if launch.triton == env.own_versions().triton:  # a fingerprint may count Triton's version
        for value, original, contents in saved["fingerprints"]:
            pin(value, original, contents=contents)
    return LoadedLaunch(
        kernel=saved["kernel"],
        call=call,
        space=Listed(saved["configs"]),
        options=Options.from_keywords(**saved["options"]),
        buckets=saved["buckets"],
        user_timer=saved["user_timer"],
        stages_hook=saved["stages_hook"],
        modes=saved["modes"],
    )


class _HostMemory:
    """This memory holds a launch's regions on the host. Each storage stands for the kind of memory that it was in."""

    def __init__(self, recording: Recording, regions: list[SavedRegion]) -> None:
        self._regions = regions
        self._storages = []
        for region in regions:
            size = region.size
            room = torch.empty(size + ALIGNMENT, dtype=torch.uint8)
            start = (region.offset - room.data_ptr()) % ALIGNMENT
            if region.data is not None:
                recording.read_into(region.data, room.numpy()[start : start + size])
            self._storages.append(room.untyped_storage()[start : start + size])

    def view(self, region: int, offset: int, size: int) -> torch.UntypedStorage:
        return _standing_for(self._storages[region][offset : offset + size], self._regions[region].kind)

    def upload(self, place: MemoryKind, data: bytes) -> torch.UntypedStorage:
        storage = torch.UntypedStorage.from_buffer(data, dtype=torch.uint8) if data else torch.UntypedStorage()
        return _standing_for(storage, place)

    def cuda_view(self, pinned: torch.UntypedStorage) -> torch.UntypedStorage:
        return stand_for(pinned, MemoryKind.PINNED, "cuda")


def _standing_for(storage: torch.UntypedStorage, kind: MemoryKind) -> torch.UntypedStorage:
    return stand_for(storage, kind, "cuda" if kind is MemoryKind.GPU else "cpu")


class _Unpickler(LayoutUnpickler):
    """This unpickler fits kernels that another Triton or Python has saved to those of this process."""

    def __init__(self, blob: Blob, memory: _HostMemory, launch: SavedLaunch) -> None:
        super().__init__(blob, memory)
        self._launch = launch
        self._has_other_python = launch.python != env.own_versions().python

    def find_class(self, module: str, name: str) -> Any:
        found = pickle.Unpickler.find_class(self, module, name)
        return self._find_tagged if found is tags.find else found

    def _find_tagged(self, tag: str) -> Any:
        if tag == _LOAD_CODE and self._has_other_python:
            raise BadValue(
                f"it has a hook or other code of the program's, as bytecode of Python {self._launch.python}, "
                f"and this is Python {env.own_versions().python}"
            )
        return self._restore_kernel if tag == _RESTORE_KERNEL else tags.find(tag)

    def _restore_kernel(self, kernel: Any, snapshot: KernelSnapshot) -> None:
        if self._launch.triton != env.own_versions().triton:
            snapshot = replace(snapshot, hash=None)
        if self._has_other_python:
            snapshot = snapshot.for_this_python()
        tags.find(_RESTORE_KERNEL)(kernel, snapshot)
